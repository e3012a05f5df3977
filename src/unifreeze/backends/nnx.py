"""Flax NNX: modules, `State`s and variables."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze.backends import norms
from unifreeze.backends.linen import Linen
from unifreeze.backends.protocol import (
    Backend,
    Contents,
    Entry,
    Keys,
    NormLayers,
    axis_names_info,
    read_children,
    read_pytree,
)
from unifreeze.errors import SpecError
from unifreeze.view.leaf import EntryInfo, Kind


class NNX(Backend):
    name = "nnx"
    module = "flax.nnx"
    family, layout, weight_name = Linen.family, Linen.layout, Linen.weight_name
    transposed_axes = Linen.transposed_axes

    def types(self) -> tuple[type, ...]:
        from flax import nnx

        return (nnx.Pytree, nnx.State, nnx.Variable)

    def read(self, node: Any) -> Contents:
        from flax import nnx

        if isinstance(node, nnx.Variable):
            box, is_parameter = read_children(node), isinstance(node, nnx.Param)
            entry = Entry((), box.entries[0].value, state=not is_parameter)
            info = axis_names_info(node.get_metadata().get(_names_key(node)))
            return Contents([entry], box.rebuild, info=info, is_parameter=is_parameter)
        if isinstance(node, nnx.State):
            return read_pytree(node, _is_variable)
        return _read_module(node)

    def with_axis_names(self, node: Any, names: tuple[Any, ...]) -> Any:
        return node.replace(**{_names_key(node): names})

    def mark_norms(self, node: Any, keys: Keys, layers: NormLayers) -> Any:
        """The layers themselves change class, so that whatever else the call does stays done."""
        from flax import nnx

        if isinstance(node, nnx.State):
            raise SpecError(
                "hold_norms needs the NNX module, and an nnx.State has no layers. Wrap the part "
                "that comes after nnx.merge: hold_norms(lambda model, x: model(x), spec)(model, x)."
            )
        if self.unmark_norms(node) is None:
            return None
        for path, layer in list(nnx.iter_graph(node)):
            if isinstance(layer, nnx.BatchNorm) and (held := layers.held(keys + path)) is not False:
                if held is not True:
                    # As a parameter it is scanned along the same axis as the layer's own.
                    setattr(layer, norms.MARK, nnx.Param(jnp.asarray(held)))
                object.__setattr__(layer, "__class__", norms.held_class(type(layer), _holding()))
        return node

    def unmark_norms(self, node: Any) -> Any:
        from flax import nnx

        if not isinstance(node, (nnx.Pytree, nnx.Variable)):
            return None
        for _, layer in list(nnx.iter_graph(node)):
            if isinstance(layer, _holding()):
                object.__setattr__(layer, "__class__", layer.unheld)
                if hasattr(layer, norms.MARK):
                    delattr(layer, norms.MARK)
        return node

    def changes_in_place(self, node: Any) -> bool:
        from flax import nnx

        return isinstance(node, nnx.Pytree)

    def copy_objects(self, nodes: list[Any]) -> list[Any]:
        from flax import nnx

        return nnx.clone(nodes)

    def read_state(self, nodes: list[Any]) -> Mapping[Keys, Any]:
        from flax import nnx

        return dict(nnx.to_flat_state(nnx.state(nodes, nnx.Not(nnx.Param))))

    def write_state(self, nodes: list[Any], changes: Mapping[Keys, Any]) -> None:
        from flax import nnx

        by_object = nnx.from_flat_state(changes)
        _refuse_rival_changes(nodes, by_object)
        for i, state in by_object.items():
            nnx.update(nodes[i], state)


@dataclass(frozen=True)
class _Module:
    """A module without its values. Going through `nnx.split` keeps shared variables shared."""

    graphdef: Any
    treedef: Any
    paths: tuple[Keys, ...]

    def rebuild(self, values: list[Any]) -> Any:
        from flax import nnx

        return nnx.merge(self.graphdef, self.treedef.unflatten(values))

    def as_state(self, values: list[Any]) -> Any:
        from flax import nnx

        pairs = zip(self.paths, values, strict=True)
        return nnx.from_flat_state([pair for pair in pairs if jax.tree.leaves(pair[1])])


def _read_module(module: Any) -> Contents:
    from flax import nnx

    graphdef, state = nnx.split(module)
    layers = {path: _layer(node) for path, node in nnx.iter_graph(module)}
    kinds: dict[Keys, Kind | None] = {path: kind for path, (kind, _) in layers.items()}
    entries = [
        Entry(keys, value, kinds.get(keys[:-1]), state=not isinstance(value, nnx.Param))
        for keys, value, *_ in read_pytree(state, _is_variable).entries
    ]
    held = dict.fromkeys(entry.keys for entry in entries)
    ties = {}
    for paths in nnx.find_duplicates(module):
        holder = next((p for p in paths if p in held or p in kinds), paths[0])
        ties |= {path: holder for path in paths if path != holder}
    weights = (keys for keys in held if keys[-1] in ("kernel", "embedding") and keys[:-1] in layers)
    info = {keys: layers[keys[:-1]][1] for keys in weights}
    emptied = _Module(graphdef, jax.tree.structure(state, is_leaf=_is_variable), tuple(held))
    return Contents(entries, emptied.rebuild, ties, info=info, as_pytree=emptied.as_state)


def _layer(layer: Any) -> tuple[Kind | None, EntryInfo]:
    """Its kind, and how it stores its weight."""
    from flax import nnx

    if not isinstance(layer, nnx.Module):
        return None, EntryInfo()
    if isinstance(layer, nnx.Linear):
        return "linear", EntryInfo(("in", "out"))
    # A subclass with an `__init__` of its own may lack the settings of its base.
    if isinstance(layer, nnx.LinearGeneral) and not getattr(layer, "batch_axis", True):
        return "linear", EntryInfo(
            ("in",) * len(layer.in_features) + ("out",) * len(layer.out_features)
        )
    if isinstance(layer, (nnx.LinearGeneral, nnx.Einsum)):
        return "linear", EntryInfo()
    if isinstance(layer, (nnx.Conv, nnx.ConvTranspose)):
        transposed = isinstance(layer, nnx.ConvTranspose)
        flipped = transposed and getattr(layer, "transpose_kernel", False)
        axes = NNX.transposed_axes["conv_transpose_kernel" if flipped else "conv_transpose"]
        windows = np.size(getattr(layer, "kernel_size", ()))
        return "conv", EntryInfo(axes[:1] * windows + axes[1:] if windows else (), transposed)
    if isinstance(layer, nnx.Embed):
        return "embedding", EntryInfo(("out", "in"))
    types = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
    return "norm" if isinstance(layer, types) else None, EntryInfo()


def _is_variable(node: Any) -> bool:
    from flax import nnx

    return isinstance(node, nnx.Variable)


def _names_key(variable: Any) -> str:
    return "out_sharding" if variable.get_metadata().get("out_sharding") else "sharding_names"


@functools.cache
def _holding() -> Any:
    """The class that goes just above `nnx.BatchNorm` in a held layer."""
    from flax import nnx

    class Holding(nnx.BatchNorm):
        def __call__(self, x: Any, use_running_average: bool | None = None, **kwargs: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
            call = functools.partial(super().__call__, x, **kwargs)

            def asked(keep: Callable[[Any, Any], Any]) -> Any:
                before = [(variable, variable[...]) for variable in (self.mean, self.var)]
                output = call(use_running_average)
                for variable, old in before:
                    variable[...] = keep(old, variable[...])
                return output

            mark = getattr(self, norms.MARK, None)
            return norms.choose(
                norms.Always(True) if mark is None else mark[...], lambda: call(True), asked
            )

    return Holding


def _refuse_rival_changes(objects: list[Any], changes: Any) -> None:
    """Objects are copied one by one, so two that share an `Rngs` would draw the same numbers."""
    from flax import nnx

    changed: dict[int, str] = {}
    for i, state in changes.items():
        variables = dict(nnx.to_flat_state(nnx.state(objects[i])))
        for path, _ in nnx.to_flat_state(state):
            if not isinstance(variable := variables.get(path), nnx.Variable):
                continue
            name = ".".join(map(str, (type(objects[i]).__name__, *path)))
            if id(variable) in changed:
                raise SpecError(
                    f"'{changed[id(variable)]}' and '{name}' are one variable, which the function "
                    "changes through two NNX objects. Give each its own (for an Rngs, pass "
                    "rngs.fork()), or hold both in one module."
                )
            changed[id(variable)] = name
