"""Haiku: `{"net/~/linear_1": {"w": ...}}`, with state in a second dict of that form."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

from unifreeze.backends import norms
from unifreeze.backends.protocol import SETTLED, Backend, Keys, NormLayers, plain_keys
from unifreeze.view.leaf import Statistic

_MEAN = "/~/mean_ema"


class Haiku(Backend):
    name = "haiku"
    module = "haiku"
    layout = "in_out"
    bare_is_first = True
    weight_name = "w"
    transposed_axes = {"conv_transpose": ("window", "out", "in")}
    running_statistics = (
        Statistic(("mean_ema", "average"), "mean"),
        Statistic(("mean_ema", "hidden"), "mean", usable=False),
        Statistic(("mean_ema", "counter"), "mean", usable=False, constant=SETTLED),
        Statistic(("var_ema", "average"), "var"),
        Statistic(("var_ema", "hidden"), "var", usable=False),
        Statistic(("var_ema", "counter"), "var", usable=False, constant=SETTLED),
    )

    def recognises_dict(self, layer_keys: Collection[str], leaf_names: Collection[str]) -> bool:
        if "kernel" in leaf_names or "weight" in leaf_names:
            return False
        return any(name in leaf_names for name in ("w", "offset", "embeddings")) or any(
            "/" in key for key in layer_keys
        )

    def guess_state(self, layer: str, leaf_names: Collection[str]) -> Collection[str]:
        return leaf_names if set(leaf_names) == {"average", "hidden", "counter"} else ()

    def mark_norms(self, node: Any, keys: Keys, layers: NormLayers) -> Any:
        name = str(keys[-1]) if keys else ""
        owner = (*keys[:-2], "params", name.removesuffix(_MEAN)) if name.endswith(_MEAN) else None
        return norms.mark_dict(node, keys, layers, owner)

    def unmark_norms(self, node: Any) -> Any:
        return norms.unmark_dict(node)

    def intercept_norms(self, marked: Any) -> contextlib.AbstractContextManager[Any]:
        import haiku as hk

        names = {
            str(key).removesuffix(_MEAN).rpartition("/")[2]
            for path, node in jax.tree.leaves_with_path(marked, is_leaf=norms.is_marked_dict)
            if norms.is_marked_dict(node)
            for key in plain_keys(path[-1:])
        }
        return hk.intercept_methods(functools.partial(_intercept, names))


def _intercept(
    names: Collection[str], call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """Runs in place of each module's method. `names` are the last segments of marked layers."""
    import haiku as hk

    if context.method_name != "__call__" or hk.running_init():
        return call(*args, **kwargs)
    name, standard = context.module.module_name, context.orig_class is hk.BatchNorm
    # Reading the marks copies all parameters' dicts, which is too slow for every module.
    if not standard and name.rpartition("/")[2] not in names:
        return call(*args, **kwargs)
    state = hk.get_current_state()
    mark = {**state.get(name + _MEAN, {}), **hk.get_params().get(name, {})}.get(norms.MARK)
    if standard:
        return _batch_norm(name, mark, call, *args, **kwargs)
    if norms.is_free(mark) or not any(f"{key}/".startswith(f"{name}/") for key in state):
        return call(*args, **kwargs)
    with norms.expecting_hold(f"'{name}'"):
        return call(*args, **kwargs)


def _batch_norm(
    name: str, mark: Any, call: Any, /, inputs: Any, is_training: bool, *args: Any, **kwargs: Any
) -> Any:
    import haiku as hk

    as_asked = functools.partial(call, inputs, is_training, *args, **kwargs)
    if mark is None and is_training:
        norms.warn_unmarked(name)
    if norms.is_free(mark):
        return as_asked()

    def asked(keep: Callable[[Any, Any], Any]) -> Any:
        def setter(store: Callable[..., Any], value: Any, context: Any) -> Any:
            return store(keep(hk.get_state(context.name), value))

        with hk.custom_setter(setter):
            return as_asked()

    # The argument after `is_training` is `test_local_stats`, which would use the batch's own.
    others = {key: value for key, value in kwargs.items() if key != "test_local_stats"}
    return norms.choose(mark, lambda: call(inputs, False, False, *args[1:], **others), asked)
