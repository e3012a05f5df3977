"""Flax linen: nested dicts or `FrozenDict`s, whose arrays may be in boxes."""

import contextlib
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from unifreeze.backends import norms
from unifreeze.backends.protocol import (
    Backend,
    Contents,
    Entry,
    Keys,
    NormLayers,
    axis_names_info,
    read_children,
)
from unifreeze.view.leaf import Axis, Statistic
from unifreeze.view.stack_names import NORM_LAYER

_STATISTICS = "batch_stats"
_BRIDGED_NAMES = "out_sharding"


class Linen(Backend):
    name = "linen"
    module = "flax.linen"
    family = "flax"
    layout = "in_out"
    weight_name = "kernel"
    transposed_axes: Mapping[str, tuple[Axis, ...]] = {
        "conv_transpose": ("window", "in", "out"),
        "conv_transpose_kernel": ("flipped", "out", "in"),
    }
    running_statistics = (Statistic(("mean",), "mean"), Statistic(("var",), "var"))

    def types(self) -> tuple[type, ...]:
        from flax.core.meta import AxisMetadata

        return (AxisMetadata,)

    def read(self, node: Any) -> Contents:
        box = read_children(node)
        if len(box.entries) != 1:
            return box
        info = axis_names_info(_axis_names(node, box.entries[0].value))
        return Contents([Entry((), box.entries[0].value)], box.rebuild, info=info)

    def recognises_dict(self, layer_keys: Collection[str], leaf_names: Collection[str]) -> bool:
        return "kernel" in leaf_names or (
            "weight" not in leaf_names and ("embedding" in leaf_names or "scale" in leaf_names)
        )

    def guess_state(self, layer: str, leaf_names: Collection[str]) -> Collection[str]:
        has_both = "mean" in leaf_names and "var" in leaf_names
        is_norm = has_both and ("scale" in leaf_names or NORM_LAYER.search(layer))
        return ("mean", "var") if is_norm else ()

    def with_axis_names(self, node: Any, names: tuple[Any, ...]) -> Any:
        if _bridged_names(node):
            return node.replace(metadata={**node.metadata, _BRIDGED_NAMES: names})
        return node.replace(names=names)

    def mark_norms(self, node: Any, keys: Keys, layers: NormLayers) -> Any:
        owner = None
        if _STATISTICS in keys and isinstance(node, Mapping) and "mean" in node:
            at = keys.index(_STATISTICS)
            owner = (*keys[:at], "params", *keys[at + 1 :])
        return norms.mark_dict(node, keys, layers, owner)

    def unmark_norms(self, node: Any) -> Any:
        return norms.unmark_dict(node)

    def intercept_norms(self, marked: Any) -> contextlib.AbstractContextManager[Any]:
        import flax.linen as nn

        return nn.intercept_methods(_intercept)


def _axis_names(box: Any, array: Any) -> Any:
    if not (names := _bridged_names(box)):
        return getattr(box, "names", None)
    # Such a box gains no name under `nn.scan`, and its names are then those of other axes.
    shape = getattr(array, "shape", ())
    return names if len(names) == len(shape) and math.prod(shape) > 1 else None


def _bridged_names(box: Any) -> Any:
    """The names in the box that `nnx.bridge` puts around a variable."""
    metadata = getattr(box, "metadata", None)
    names = metadata.get(_BRIDGED_NAMES) if isinstance(metadata, Mapping) else None
    return names if isinstance(names, (tuple, list, jax.sharding.PartitionSpec)) else None


def _intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    import flax.linen as nn

    layer = context.module
    if context.method_name != "__call__" or layer.scope is None:
        return call(*args, **kwargs)
    mark = layer.get_variable("params", norms.MARK, layer.get_variable(_STATISTICS, norms.MARK))
    if inspect.unwrap(context.orig_method.func) is inspect.unwrap(nn.BatchNorm.__call__):
        return _batch_norm(layer, mark, lambda: call(*args, **kwargs), *args, **kwargs)
    if norms.is_free(mark) or not _statistics(layer):
        return call(*args, **kwargs)
    with norms.expecting_hold(f"'{'.'.join(layer.path)}'"):
        return call(*args, **kwargs)


def _batch_norm(
    layer: Any,
    mark: Any,
    call: Callable[[], Any],
    /,
    x: Any,
    use_running_average: bool | None = None,
    **_: Any,
) -> Any:
    import flax.linen as nn

    if mark is None and not (
        use_running_average or layer.use_running_average or layer.is_initializing()
    ):
        norms.warn_unmarked(".".join(layer.path))
    if norms.is_free(mark):
        return call()
    before = _statistics(layer)

    def held() -> Any:
        # A copy, because the layer refuses the argument once its attribute is set.
        copy = layer.clone(use_running_average=True)
        variables = {"params": _own(layer, "params"), _STATISTICS: before}
        return copy.apply(variables, x, method=nn.BatchNorm.__call__)

    def asked(keep: Callable[[Any, Any], Any]) -> Any:
        output = call()
        for name, new in _statistics(layer).items():
            if new is not before[name]:
                layer.put_variable(_STATISTICS, name, keep(before[name], new))
        return output

    return norms.choose(mark, held, asked)


def _statistics(layer: Any) -> dict[str, Any]:
    return _own(layer, _STATISTICS)


def _own(layer: Any, collection: str) -> dict[str, Any]:
    variables = layer.variables.get(collection, {})
    return {k: v for k, v in variables.items() if k != norms.MARK and not isinstance(v, Mapping)}
