"""Flax NNX: modules, `State`s and variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from unifreeze.backends.protocol import (
    Contents,
    Entry,
    Framework,
    FrameworkContents,
    Keys,
    read_children,
    read_pytree,
)
from unifreeze.view.leaf import Kind


class NNX(Framework):
    name = "nnx"
    module = "flax.nnx"
    layout = "in_out"

    def types(self) -> tuple[type, ...]:
        from flax import nnx

        return (nnx.Pytree, nnx.State, nnx.Variable)

    def read(self, node: Any) -> Contents:
        from flax import nnx

        if isinstance(node, nnx.Variable):
            box = read_children(node)
            state = not isinstance(node, nnx.Param)
            return Contents([Entry((), box.entries[0].value, state=state)], box.rebuild)
        if isinstance(node, nnx.State):
            return read_pytree(node, _is_variable)
        return _read_module(node)

    def is_parameter_object(self, node: Any) -> bool:
        from flax import nnx

        return isinstance(node, nnx.Param)

    def axis_names(self, node: Any) -> Sequence[Any] | None:
        if not _is_variable(node):
            return None
        metadata = node.get_metadata()
        return metadata.get("out_sharding") or metadata.get("sharding_names")

    def with_axis_names(self, node: Any, names: tuple[Any, ...]) -> Any:
        key = "out_sharding" if "out_sharding" in node.get_metadata() else "sharding_names"
        return node.replace(**{key: names})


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
    variables = read_pytree(state, _is_variable).entries
    kinds: dict[Keys, Kind | None] = {path: _kind(node) for path, node in nnx.iter_graph(module)}
    # An array that is not in a variable is no `Param`.
    entries = [
        Entry(keys, value, kinds.get(keys[:-1]), state=not _is_variable(value))
        for keys, value, *_ in variables
    ]
    held = {entry.keys for entry in entries}
    ties = {}
    for paths in nnx.find_duplicates(module):
        holder = next((p for p in paths if p in held or p in kinds), paths[0])
        ties |= {path: holder for path in paths if path != holder}
    treedef = jax.tree.structure(state, is_leaf=_is_variable)
    structure = _Module(graphdef, treedef, tuple(entry.keys for entry in entries))
    return FrameworkContents(entries, structure.rebuild, ties, as_pytree=structure.as_state)


def _is_variable(node: Any) -> bool:
    from flax import nnx

    return isinstance(node, nnx.Variable)


def _kind(layer: Any) -> Kind | None:
    from flax import nnx

    if isinstance(layer, (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)):
        return "linear"
    if isinstance(layer, (nnx.Conv, nnx.ConvTranspose)):
        return "conv"
    norms = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
    if isinstance(layer, norms):
        return "norm"
    return "embedding" if isinstance(layer, nnx.Embed) else None
