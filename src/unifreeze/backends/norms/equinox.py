"""Holding `equinox.nn.BatchNorm`."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from unifreeze.backends.norms.marks import MARK, Decide, choose, held_class, is_free
from unifreeze.errors import SpecError
from unifreeze.view.leaf import Path, dotted


class _Held(eqx.nn.BatchNorm):
    unifreeze_held: Any = None

    def __call__(self, x: Any, state: Any, *, key: Any = None, inference: Any = None) -> Any:
        call = functools.partial(super().__call__, x, key=key)

        def asked(keep: Callable[[Any, Any], Any]) -> Any:
            nonlocal state
            before = state.substate(self)
            output, state = call(state, inference=inference)
            state = state.update(jax.tree.map(keep, before, state.substate(self)))
            return output

        output = choose(self.unifreeze_held, lambda: call(state, inference=True)[0], asked)
        return output, state


def claims(node: Any) -> bool:
    return isinstance(node, eqx.nn.BatchNorm)


def mark(layer: Any, keys: Path, decide: Decide) -> Any:
    if layer.channelwise_affine and layer.weight is None and layer.bias is None:
        raise SpecError(
            f"hold_norms needs the whole model, and '{dotted(keys)}' has lost its parameters. Wrap "
            "the part that comes after combine."
        )
    layer, verdict = unmark(layer), decide(keys)
    if is_free(verdict):
        return layer
    return _instance(held_class(type(layer), _Held), {**vars(layer), MARK: verdict})


def unmark(layer: Any) -> Any:
    if not hasattr(layer, MARK):
        return layer
    return _instance(layer.unheld, {k: v for k, v in vars(layer).items() if k != MARK})


def _instance(cls: Any, fields: dict[str, Any]) -> Any:
    layer = object.__new__(cls)
    vars(layer).update(fields)
    return layer
