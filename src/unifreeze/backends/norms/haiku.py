"""Holding `haiku.BatchNorm`."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import haiku as hk

from unifreeze.backends.norms.marks import MARK, choose, expecting_hold, is_free, warn_unmarked


def intercepting(names: Collection[str]) -> contextlib.AbstractContextManager[Any]:
    """`names` are the last segments of the marked layers' names."""
    return hk.intercept_methods(functools.partial(_intercept, names))


def _intercept(
    names: Collection[str], call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    if context.method_name != "__call__" or hk.running_init():
        return call(*args, **kwargs)
    name, standard = context.module.module_name, context.orig_class is hk.BatchNorm
    # Reading the marks copies all parameters' dicts, which is too slow for every module.
    if not standard and name.rpartition("/")[2] not in names:
        return call(*args, **kwargs)
    state = hk.get_current_state()
    mark = {**state.get(f"{name}/~/mean_ema", {}), **hk.get_params().get(name, {})}.get(MARK)
    if standard:
        return _batch_norm(name, mark, call, *args, **kwargs)
    if is_free(mark) or not any(f"{key}/".startswith(f"{name}/") for key in state):
        return call(*args, **kwargs)
    with expecting_hold(f"'{name}'"):
        return call(*args, **kwargs)


def _batch_norm(
    name: str,
    mark: Any,
    call: Callable[..., Any],
    /,
    inputs: Any,
    is_training: bool,
    test_local_stats: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if mark is None and is_training:
        warn_unmarked(name)
    if is_free(mark):
        return call(inputs, is_training, test_local_stats, *args, **kwargs)

    def asked(keep: Callable[[Any, Any], Any]) -> Any:
        def setter(store: Callable[..., Any], value: Any, context: Any) -> Any:
            return store(keep(hk.get_state(context.name), value))

        with hk.custom_setter(setter):
            return call(inputs, is_training, test_local_stats, *args, **kwargs)

    return choose(mark, lambda: call(inputs, False, False, *args, **kwargs), asked)
