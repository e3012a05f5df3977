"""Equinox: modules, and the `State` that goes with them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from unifreeze.backends import norms
from unifreeze.backends.protocol import (
    SETTLED,
    Backend,
    Contents,
    Keys,
    NormLayers,
    parts_info,
    plain_keys,
    read_children,
)
from unifreeze.errors import SpecError
from unifreeze.view.leaf import EntryInfo, Kind, Statistic
from unifreeze.view.paths import common_prefix, dotted, split_keys

_STATISTICS = (
    Statistic(("ema_state_index", "0"), "mean"),
    Statistic(("ema_state_index", "1"), "var"),
    Statistic(("ema_first_time_index",), "mean", usable=False, constant=0),
    Statistic(("batch_state_index", "0"), "mean", debiased=True),
    Statistic(("batch_state_index", "1"), "var", debiased=True),
    Statistic(("batch_counter",), "mean", usable=False, constant=SETTLED),
    # The usual names in a norm of one's own.
    *(Statistic((prefix + of,), of) for prefix in ("", "running_") for of in ("mean", "var")),
    Statistic(("moving_mean",), "mean"),
    Statistic(("moving_variance",), "var"),
    Statistic(("num_batches_tracked",), "mean", usable=False, constant=SETTLED),
)


class Equinox(Backend):
    name = "equinox"
    module = "equinox"
    layout = "out_in"
    weight_name = "weight"
    transposed_groups = True
    numbers_are_settings = True
    # Outside `make_with_state`, a layer holds its first statistics itself, under `init`.
    running_statistics = (
        *_STATISTICS,
        *(s._replace(name=(s.name[0], "init", *s.name[1:])) for s in _STATISTICS),
    )

    def types(self) -> tuple[type, ...]:
        import equinox as eqx

        return (eqx.Module, eqx.nn.State)

    def read(self, node: Any) -> Contents:
        import equinox as eqx

        fields = read_children(node)
        if isinstance(node, (eqx.nn.State, eqx.nn.StateIndex)):
            entries = [entry._replace(state=True) for entry in fields.entries]
            if isinstance(node, eqx.nn.StateIndex):
                return Contents(entries, fields.rebuild, anchors={(): node.marker})
            pairs = zip(entries, node.tree_flatten()[1], strict=True)
            return Contents(entries, fields.rebuild, homes={e.keys: marker for e, marker in pairs})
        kind, info = _layer(node)
        entries = [entry._replace(kind=kind) for entry in fields.entries]
        ties = _ties(node) if isinstance(node, eqx.nn.Shared) else {}
        return Contents(entries, fields.rebuild, ties, info=info | parts_info([((), node)]))

    def recognises_layer(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """The bias of a convolution is (channels, 1, 1)."""
        return shapes.get("bias", ())[1:][-1:] == (1,)

    def mark_norms(self, node: Any, keys: Keys, layers: NormLayers) -> Any:
        if (layer := self.unmark_norms(node)) is None:
            return None
        if layer.channelwise_affine and layer.weight is None and layer.bias is None:
            raise SpecError(
                f"hold_norms needs the whole model, and '{dotted(split_keys(keys))}' has lost its "
                "parameters. Wrap the part that comes after combine."
            )
        if norms.is_free(mark := norms.mark_for(keys, layers)):
            return layer
        return _instance(
            norms.held_class(type(layer), _holding()), {**vars(layer), norms.MARK: mark}
        )

    def unmark_norms(self, node: Any) -> Any:
        import equinox as eqx

        if isinstance(node, _holding()):
            return _instance(node.unheld, {k: v for k, v in vars(node).items() if k != norms.MARK})
        return node if isinstance(node, eqx.nn.BatchNorm) else None


def _layer(layer: Any) -> tuple[Kind | None, dict[Keys, EntryInfo]]:
    """Its kind, and what it knows about its fields."""
    from equinox import nn

    if isinstance(layer, (nn.Linear, nn.Embedding)):
        kind = "linear" if isinstance(layer, nn.Linear) else "embedding"
        return kind, {("weight",): EntryInfo(("out", "in"))}
    if isinstance(layer, (nn.Conv, nn.ConvTranspose)):
        axes = ("out", "in") + ("window",) * layer.num_spatial_dims
        transposed = isinstance(layer, nn.ConvTranspose)
        return "conv", {("weight",): EntryInfo(axes, transposed, groups=layer.groups)}
    if isinstance(layer, nn.BatchNorm) and layer.batch_state_index is not None:
        return "norm", {("batch_state_index",): EntryInfo(momentum=float(layer.momentum))}
    norm_types = (nn.BatchNorm, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
    return "norm" if isinstance(layer, norm_types) else None, {}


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
        ties[alias.keys] = common_prefix(place.keys for place in jax.tree.leaves(source))
    return ties


def _is_pair(node: Any) -> bool:
    return type(node) is tuple and len(node) == 2 and isinstance(node[0], _KeyPath)


@functools.cache
def _holding() -> Any:
    """The class that goes just above `eqx.nn.BatchNorm` in a held layer."""
    import equinox as eqx

    class Holding(eqx.nn.BatchNorm):
        unifreeze_held: Any = None

        def __call__(self, x: Any, state: Any, *, key: Any = None, inference: Any = None) -> Any:
            call = functools.partial(super().__call__, x, key=key)

            def asked(keep: Callable[[Any, Any], Any]) -> Any:
                nonlocal state
                before = state.substate(self)
                output, state = call(state, inference=inference)
                state = state.update(jax.tree.map(keep, before, state.substate(self)))
                return output

            output = norms.choose(
                self.unifreeze_held, lambda: call(state, inference=True)[0], asked
            )
            return output, state

    return Holding


def _instance(cls: Any, fields: dict[str, Any]) -> Any:
    layer = object.__new__(cls)
    vars(layer).update(fields)
    return layer
