"""Flax NNX: modules, `State`s and variables."""

import contextlib
import functools
import re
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
    parts_info,
    read_children,
    read_pytree,
)
from unifreeze.errors import SpecError
from unifreeze.view.leaf import Axis, EntryInfo, Kind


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
            _refuse_hijax(node, ())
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
                _hold(layer)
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

    def intercept_norms(self, marked: Any) -> contextlib.AbstractContextManager[Any]:
        import flax.linen as nn

        return nn.intercept_methods(_hold_under_linen)

    def changes_in_place(self, node: Any) -> bool:
        from flax import nnx

        return isinstance(node, nnx.Pytree) or (_is_variable(node) and not _is_shared(node))

    def copy_objects(self, nodes: list[Any]) -> list[Any]:
        from flax import nnx

        def copy(x: Any) -> Any:
            return x.copy() if _is_variable(x) and not _is_shared(x) else x

        graphdef, state = nnx.split(nodes)
        return nnx.merge(graphdef, jax.tree.map(copy, state, is_leaf=_is_variable))

    def read_state(self, nodes: list[Any]) -> Mapping[Keys, Any]:
        from flax import nnx

        return dict(nnx.to_flat_state(nnx.state(nodes)))

    def write_state(self, nodes: list[Any], changes: Mapping[Keys, Any]) -> None:
        from flax import nnx

        _refuse_rival_changes(nodes, changes)
        for i, state in nnx.from_flat_state(changes).items():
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
    nodes = list(nnx.iter_graph(module))
    layers = {path: _layer(node) for path, node in nodes}
    kinds: dict[Keys, Kind | None] = {path: kind for path, (kind, _) in layers.items()}
    entries = [
        Entry(keys, value, kinds.get(keys[:-1]), state=not isinstance(value, nnx.Param))
        for keys, value, *_ in read_pytree(state, _is_variable).entries
    ]
    for entry in entries:
        _refuse_hijax(entry.value, entry.keys)
    held = dict.fromkeys(entry.keys for entry in entries)
    ties = {}
    for paths in nnx.find_duplicates(module):
        holder = next((p for p in paths if p in held or p in kinds), paths[0])
        ties |= {path: holder for path in paths if path != holder}
    weights = (keys for keys in held if keys[-1] in ("kernel", "embedding") and keys[:-1] in layers)
    info = {keys: layers[keys[:-1]][1] for keys in weights} | parts_info(nodes)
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
    if isinstance(layer, nnx.Einsum):
        return "linear", EntryInfo(_einsum_axes(getattr(layer, "einsum_str", "")))
    if isinstance(layer, nnx.LinearGeneral):
        return "linear", EntryInfo()
    if isinstance(layer, (nnx.Conv, nnx.ConvTranspose)):
        transposed = isinstance(layer, nnx.ConvTranspose)
        flipped = transposed and getattr(layer, "transpose_kernel", False)
        axes = NNX.transposed_axes["conv_transpose_kernel" if flipped else "conv_transpose"]
        windows = np.size(getattr(layer, "kernel_size", ()))
        axes = axes[:1] * windows + axes[1:] if windows else ()
        return "conv", EntryInfo(axes, transposed, groups=getattr(layer, "feature_group_count", 1))
    if isinstance(layer, nnx.Embed):
        return "embedding", EntryInfo(("out", "in"))
    types = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
    return "norm" if isinstance(layer, types) else None, EntryInfo()


def _einsum_axes(equation: str) -> tuple[Axis, ...]:
    """What the kernel's axes count, or nothing if one of them is neither an input nor an output.

    Leading axes that the input and the output share, as experts do, count as layers.
    """
    found = re.fullmatch(r"([^,]*),(\w+)->(.*)", equation.replace(" ", ""))
    if found is None or len(set(found[2])) < len(found[2]):
        return ()
    given, kernel, output = found.groups()
    kernel = kernel.lstrip("".join(set(given) & set(output)))
    if any((letter in given) == (letter in output) for letter in kernel):
        return ()
    return tuple("in" if letter in given else "out" for letter in kernel)


def _refuse_hijax(value: Any, keys: Keys) -> None:
    if _is_variable(value) and jax.tree_util.all_leaves([value]):
        name = f"'{'.'.join(map(str, keys))}'" if keys else "a variable of the model"
        raise SpecError(
            f"{name} is a hijax variable, which hides its array from JAX's tree functions. Pass "
            "nnx.with_vars(model, hijax=False, ref=False)."
        )


def _is_shared(variable: Any) -> bool:
    """Whether JAX itself carries writes to it out of a transformation, so that no copy is due."""
    return jax.tree_util.all_leaves([variable]) or isinstance(variable.get_raw_value(), jax.Ref)


def _is_variable(node: Any) -> bool:
    from flax import nnx

    return isinstance(node, nnx.Variable)


def _names_key(variable: Any) -> str:
    return "out_sharding" if variable.get_metadata().get("out_sharding") else "sharding_names"


def _hold(layer: Any) -> None:
    object.__setattr__(layer, "__class__", norms.held_class(type(layer), _holding()))


def _hold_under_linen(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """`nnx.bridge.ToLinen` builds its module anew on each call, and then fills it from dicts."""
    from flax import nnx

    bridge = context.module
    is_call = context.method_name == "__call__" and bridge.scope is not None
    if not (is_call and isinstance(bridge, nnx.bridge.ToLinen)):
        return call(*args, **kwargs)
    build = bridge.nnx_class
    marks = {
        keys[1:-1]: (nnx.Param if keys[0] == "params" else nnx.BatchStat, mark)
        for keys, mark in nnx.traversals.flatten_mapping(bridge.variables).items()
        if keys[-1] == norms.MARK
    }

    def build_marked(*args: Any, **kwargs: Any) -> Any:
        module = build(*args, **kwargs)
        for path, layer in list(nnx.iter_graph(module)):
            if path in marks:
                variable, mark = marks[path]
                # Every mark needs a place, or the bridge warns of an unknown variable.
                setattr(layer, norms.MARK, variable(mark))
                if isinstance(layer, nnx.BatchNorm) and not norms.is_free(mark):
                    _hold(layer)
        return module

    object.__setattr__(bridge, "nnx_class", build_marked)
    try:
        return call(*args, **kwargs)
    finally:
        object.__setattr__(bridge, "nnx_class", build)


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
                norms.Always(True) if mark is None else mark.get_value(), lambda: call(True), asked
            )

    return Holding


def _refuse_rival_changes(objects: list[Any], changes: Mapping[Keys, Any]) -> None:
    """Objects are copied one by one, so two that share an `Rngs` would draw the same numbers."""
    from flax import nnx

    changed: dict[int, str] = {}
    for i in sorted({keys[0] for keys in changes}):
        for (_, *path), variable in nnx.to_flat_state(nnx.state([objects[i]])):
            if (i, *path) not in changes or not _is_variable(variable):
                continue
            name = ".".join(map(str, (type(objects[i]).__name__, *path)))
            if id(variable) in changed:
                raise SpecError(
                    f"'{changed[id(variable)]}' and '{name}' are one variable, which the function "
                    "changes through two NNX objects. Give each its own (for an Rngs, pass "
                    "rngs.fork()), or hold both in one module."
                )
            changed[id(variable)] = name
