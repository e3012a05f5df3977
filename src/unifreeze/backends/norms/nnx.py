"""Holding `flax.nnx.BatchNorm`.

The model's own layers change class for the length of the call, so whatever else the call does to
the model stays done.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx

from unifreeze.backends.norms.marks import (
    HELD,
    MARK,
    Always,
    Decide,
    choose,
    held_class,
    is_free,
)
from unifreeze.errors import SpecError
from unifreeze.view.leaf import Path


class _Held(nnx.BatchNorm):
    def __call__(self, x: Any, use_running_average: bool | None = None, **kwargs: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = functools.partial(super().__call__, x, **kwargs)

        def asked(keep: Callable[[Any, Any], Any]) -> Any:
            before = [(variable, variable[...]) for variable in (self.mean, self.var)]
            output = call(use_running_average)
            for variable, old in before:
                variable[...] = keep(old, variable[...])
            return output

        mark = getattr(self, MARK)[...] if hasattr(self, MARK) else HELD
        return choose(mark, lambda: call(True), asked)


def claims(node: Any) -> bool:
    return isinstance(node, (nnx.Pytree, nnx.Variable))


def refuse_state(node: Any) -> None:
    if isinstance(node, nnx.State):
        raise SpecError(
            "hold_norms needs the NNX module, and an nnx.State has no layers. Wrap the part that "
            "comes after nnx.merge: hold_norms(lambda model, x: model(x), spec)(model, x)."
        )


def mark(model: Any, keys: Path, decide: Decide) -> Any:
    for path, layer in list(nnx.iter_graph(model)):
        if isinstance(layer, nnx.BatchNorm):
            verdict = decide((*keys, *map(str, path)))
            _release(layer)
            if is_free(verdict):
                continue
            if not isinstance(verdict, Always):
                # As a parameter it is scanned along the same axis as the layer's own.
                setattr(layer, MARK, nnx.Param(jnp.asarray(verdict)))
            object.__setattr__(layer, "__class__", held_class(type(layer), _Held))
    return model


def unmark(model: Any) -> Any:
    for _, layer in list(nnx.iter_graph(model)):
        _release(layer)
    return model


def _release(layer: Any) -> None:
    if isinstance(layer, _Held):
        object.__setattr__(layer, "__class__", getattr(layer, "unheld"))  # noqa: B009
        if hasattr(layer, MARK):
            delattr(layer, MARK)
