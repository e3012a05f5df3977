"""Equinox: modules, and the `State` that goes with them."""

from dataclasses import dataclass
from typing import Any

import jax

from unifreeze.backends.protocol import (
    Contents,
    Framework,
    FrameworkContents,
    Keys,
    plain_keys,
    read_children,
)
from unifreeze.view.leaf import Kind


class Equinox(Framework):
    name = "equinox"
    module = "equinox"
    layout = "out_in"
    filters_leaves = True

    def types(self) -> tuple[type, ...]:
        import equinox as eqx

        return (eqx.Module, eqx.nn.State)

    def read(self, node: Any) -> Contents:
        import equinox as eqx

        fields = read_children(node)
        if isinstance(node, (eqx.nn.State, eqx.nn.StateIndex)):
            return _read_state(node, fields)
        kind = _kind(node)
        entries = [entry._replace(kind=kind) for entry in fields.entries]
        ties = _ties(node) if isinstance(node, eqx.nn.Shared) else {}
        return Contents(entries, fields.rebuild, ties)


def _read_state(node: Any, fields: Contents) -> Contents:
    import equinox as eqx

    entries = [entry._replace(state=True) for entry in fields.entries]
    if isinstance(node, eqx.nn.StateIndex):
        return FrameworkContents(entries, fields.rebuild, anchors={(): node.marker})
    _, markers = node.tree_flatten()
    homes = {entry.keys: marker for entry, marker in zip(entries, markers, strict=True)}
    return FrameworkContents(entries, fields.rebuild, homes=homes)


@dataclass(frozen=True)
class _KeyPath:
    keys: Keys

    @property
    def T(self) -> "_KeyPath":
        return self


def _ties(shared: Any) -> dict[Keys, Keys]:
    """Run the two functions of an `eqx.nn.Shared` on a tree of places, to see what they pick."""
    places = jax.tree_util.tree_map_with_path(
        lambda path, _: _KeyPath(("pytree", *plain_keys(path))),
        shared.pytree,
        is_leaf=lambda node: node is None,
    )
    try:
        pairs = jax.tree.map(
            lambda alias, source: (alias, source), shared.where(places), shared.get(places)
        )
    except (TypeError, AttributeError):
        return {}  # `get` computes with the array, so the second place is no second name for it.
    ties = {}
    for alias, source in jax.tree.leaves(pairs, is_leaf=_is_pair):
        keys = [place.keys for place in jax.tree.leaves(source)]
        depth = sum(len(set(column)) == 1 for column in zip(*keys, strict=False))
        ties[alias.keys] = keys[0][:depth]
    return ties


def _is_pair(node: Any) -> bool:
    return type(node) is tuple and len(node) == 2 and isinstance(node[0], _KeyPath)


def _kind(layer: Any) -> Kind | None:
    from equinox import nn

    if isinstance(layer, nn.Linear):
        return "linear"
    if isinstance(layer, (nn.Conv, nn.ConvTranspose)):
        return "conv"
    if isinstance(layer, (nn.BatchNorm, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)):
        return "norm"
    return "embedding" if isinstance(layer, nn.Embedding) else None
