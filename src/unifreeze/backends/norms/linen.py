"""Holding `flax.linen.BatchNorm`."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

from unifreeze.backends.norms.marks import MARK, choose, expecting_hold, is_free, warn_unmarked

_STATISTICS = "batch_stats"


def intercepting() -> contextlib.AbstractContextManager[Any]:
    return nn.intercept_methods(_intercept)


def _intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name != "__call__" or layer.scope is None:
        return call(*args, **kwargs)
    mark = layer.get_variable("params", MARK, layer.get_variable(_STATISTICS, MARK))
    if inspect.unwrap(context.orig_method.func) is inspect.unwrap(nn.BatchNorm.__call__):
        return _batch_norm(layer, mark, lambda: call(*args, **kwargs), *args, **kwargs)
    if is_free(mark) or not _statistics(layer):
        return call(*args, **kwargs)
    with expecting_hold(f"'{'.'.join(layer.path)}'"):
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
    if mark is None and not (
        use_running_average or layer.use_running_average or layer.is_initializing()
    ):
        warn_unmarked(".".join(layer.path))
    if is_free(mark):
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

    return choose(mark, held, asked)


def _statistics(layer: Any) -> dict[str, Any]:
    return _own(layer, _STATISTICS)


def _own(layer: Any, collection: str) -> dict[str, Any]:
    variables = layer.variables.get(collection, {})
    return {k: v for k, v in variables.items() if k != MARK and not isinstance(v, Mapping)}
