"""`before`, and then an optimizer for each group and stage, all on trained trees."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from unifreeze.errors import SpecError
from unifreeze.planning.plan import Plan
from unifreeze.spec.syntax import ALWAYS
from unifreeze.train import own_copies
from unifreeze.train.extra_arguments import restated
from unifreeze.train.groups import GroupStage, is_slice_mark, slice_marks
from unifreeze.train.stages import on_own_tree
from unifreeze.train.trained_trees import Division

Optimizer = optax.GradientTransformationExtraArgs


class StagedState(NamedTuple):
    """The state of an optimizer with stages or `before`. Others have `multi_transform`'s own."""

    step: jax.Array
    before: optax.OptState
    inner_states: Mapping[str, optax.MaskedState]

    __getattr__ = own_copies.missing_attribute


class ByGroup:
    def __init__(
        self, plan: Plan, inner: Mapping[GroupStage, Optimizer], before: Optimizer | None
    ) -> None:
        self._plan, self._inner, self._before = plan, inner, before
        self.is_staged = before is not None or any(part.stage != ALWAYS for part in inner)
        self._marks = slice_marks(plan)
        # Labelling whole trees, and not leaves, keeps the cost linear in the number of leaves.
        self._multi: Any = optax.multi_transform(
            {str(i): on_own_tree(str(i), transform, i.stage) for i, transform in inner.items()},
            {str(stage): str(stage) for stage in inner},
        )

    def on(self, of_grads: Division, of_params: Division) -> Optimizer:
        """The optimizer for trained trees that divide like this."""
        return Optimizer(
            functools.partial(self._init, of_params),
            functools.partial(self._update, of_grads, of_params),
        )

    def _init(self, division: Division, params: Any) -> Any:
        states: Any
        if is_placeholder(params):
            states = {str(i): optax.MaskedState(tx.init(params)) for i, tx in self._inner.items()}
        else:
            states = self._multi.init(division.parts(params)).inner_states
        states |= self._marks
        if self.is_staged:
            before = optax.EmptyState() if self._before is None else self._before.init(params)
            return StagedState(jnp.zeros((), jnp.int32), before, states)
        if own_copies.holds(states, optax.contrib.ScheduleFreeState):
            return own_copies.ScheduleFreeGroups(states)
        return optax.MultiTransformState(states)

    def _update(
        self,
        of_grads: Division,
        of_params: Division,
        updates: Any,
        state: Any,
        params: Any = None,
        **extra: Any,
    ) -> tuple[Any, Any]:
        grads = updates
        step, before = (state.step, state.before) if self.is_staged else (0, ())
        if self._before is not None:
            running = None if params is None else of_params.running(params, step)
            grads, before = self._before.update(
                of_grads.running(grads, step), before, running, **extra
            )

        def extra_of(stage: GroupStage) -> dict[str, Any]:
            to_outer = functools.partial(of_params.with_part, stage, params)
            to_inner = functools.partial(of_grads.part, stage)
            return restated(extra, to_inner, None if params is None else to_outer)

        moves, inner = self._multi.update(
            of_grads.parts(grads),
            optax.MultiTransformState(state.inner_states),
            None if params is None else of_params.parts(params),
            step=step,
            extras={str(stage): extra_of(stage) for stage in self._inner},
        )
        updates, states = of_grads.updates(moves, grads), inner.inner_states | self._marks
        if not self.is_staged:
            return updates, state._replace(inner_states=states)
        return updates, StagedState(optax.safe_increment(step), before, states)

    def check(self, state: Any) -> None:
        """Raise unless `state` has these groups, stages and slices."""
        names, found = sorted(map(str, self._inner)), getattr(state, "inner_states", None)
        parts = None if found is None else sorted(key for key in found if not is_slice_mark(key))
        if parts != names or hasattr(state, "step") != self.is_staged:
            raise self.wrong_state(f"which has the parts {names}")
        if set(filter(is_slice_mark, state.inner_states)) != set(self._marks):
            raise self.wrong_state("but of one for other slices of the arrays")

    def wrong_state(self, problem: str) -> SpecError:
        return SpecError(
            f"this is not the state of an optimizer for {str(self._plan.rules)!r}, {problem}. "
            "After changing a spec, convert the state with carry_state."
        )


def is_placeholder(params: Any) -> bool:
    """`optax.tree_map_params` finds the parameters in a state by passing a placeholder."""
    structure = jax.tree.structure(params)
    return (structure.num_nodes, structure.num_leaves) == (1, 0) and bool(params)
