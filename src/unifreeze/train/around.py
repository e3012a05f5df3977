"""A user's wrapper around all the groups of an optimizer, such as `optax.MultiSteps`."""

from typing import Any, NamedTuple

import jax
import optax

from unifreeze.train.by_group import Optimizer, StagedState
from unifreeze.train.trained_trees import Division


class AroundState(NamedTuple):
    """The state of an optimizer with `around`. It marks the wrapper's as one of what trains."""

    inner_state: optax.OptState


def hiding_waiting_stages(wrapped: Optimizer, division: Division) -> Optimizer:
    """`wrapped`, which neither sees the gradients of a stage that is not running nor moves it."""

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        groups = state_of_groups(state)
        step = groups.step if isinstance(groups, StagedState) else 0
        grads = division.running(updates, step)
        updates, inner_state = wrapped.update(grads, state.inner_state, params, **extra)
        return division.running(updates, step), AroundState(inner_state)

    return Optimizer(lambda params: AroundState(wrapped.init(params)), update)


def state_of_groups(state: Any) -> Any:
    """What the wrappers in `state` are around, or `None`."""

    def is_of_groups(node: Any) -> bool:
        return isinstance(node, StagedState | optax.MultiTransformState)

    return next(filter(is_of_groups, jax.tree.leaves(state, is_leaf=is_of_groups)), None)
