"""Optimizers that keep their own copy of the parameters, such as the schedule-free ones."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer

from unifreeze.errors import SpecError, warn
from unifreeze.planning.plan import Plan
from unifreeze.train.groups import Skeleton, group_stages

# Exact in every floating-point type of 16 bits or more, and no optimizer's default.
_PROBE = 13.5


def warn_of_rates(skeleton: Skeleton, plan: Plan, transforms: Mapping[str, Any]) -> None:
    """A rate multiplies the update, and such an optimizer's copy moves by the whole of it."""
    warned = set()
    for stage, parts in group_stages(plan).items():
        rates = {i: p.rate for i, part in parts.items() for p in part.pieces if p.rate != 1}
        if not rates or stage.group in warned:
            continue
        # Masks tell arrays apart by name and rank, so one of each sort is tried.
        ranks = {i: len(parts[i].region.joined_shape) for i in rates}
        sorts = {(plan.view.leaves[i].address[-1:], rank): i for i, rank in ranks.items()}
        ranks = {i: ranks[i] for i in sorts.values()}
        if _keeps_copy(transforms[stage.group], skeleton, ranks):
            warned.add(stage.group)
            i, rate = next(iter(rates.items()))
            warn(
                f"'{plan.view.path(i)}' has the rate {rate:g}, from the spec, but the "
                f"optimizer for {stage.group!r} keeps its own copy of the parameters, as a "
                "schedule-free one does. The factor scales the updates and not that copy, so it "
                "does not act as a learning rate, and training may stall. Remove it, and give "
                "each rate a group ('as slow') whose optimizer has that learning rate."
            )


def _keeps_copy(transform: Any, skeleton: Skeleton, ranks: Mapping[int, int]) -> bool:
    with jax.ensure_compile_time_eval():
        probes = {i: jnp.asarray(np.full((2,) * n, _PROBE, np.float32)) for i, n in ranks.items()}
        try:
            state = jax.tree.leaves(transform.init(skeleton.tree(probes)))
        except Exception:  # It needs the true shapes. A real mistake is raised by the real `init`.
            return False
    arrays = (x for x in state if isinstance(x, jax.Array) and not isinstance(x, Tracer))
    floats = (np.asarray(x) for x in arrays if jnp.issubdtype(x.dtype, jnp.floating))
    return any(x.size and (x == _PROBE).all() for x in floats)


def refuse_lookahead(state: Any) -> None:
    if holds(state, optax.LookaheadState):
        raise SpecError(
            "optax.lookahead needs a fast and a slow copy of the whole model, so it cannot go "
            "inside unifreeze.optimizer. Put it around: optax.lookahead(unifreeze.optimizer("
            "params, spec, fast_optimizer), sync_period, slow_step_size), and train "
            "optax.LookaheadParams.init_synced(params). That does not go with master=, which "
            "undoes what is done outside: give master= to partition, and train its half."
        )


def holds(state: Any, cls: type) -> bool:
    """Whether there is a `cls` anywhere in an optimizer's state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, cls))
    return any(isinstance(node, cls) for node in nodes)


class _NotScheduleFreeError(SpecError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` still answers."""


def missing_attribute(state: Any, name: str) -> Any:
    """The `__getattr__` of a state. `schedule_free_eval_params` asks for `b1` and `z`."""
    if name not in ("b1", "z"):
        return object.__getattribute__(state, name)
    raise _NotScheduleFreeError(
        "schedule_free_eval_params needs the state of one schedule-free optimizer, and the "
        "parameters that it trains. With one group and no stages:\n"
        "    trainable, frozen = unifreeze.partition(params, spec)\n"
        '    inner = state.inner_states["train"].inner_state\n'
        "    z = jax.tree.structure(trainable).unflatten(jax.tree.leaves(inner.z))\n"
        "    averaged = optax.contrib.schedule_free_eval_params(inner._replace(z=z), trainable)\n"
        "    for_evaluation = unifreeze.combine(averaged, frozen)\n"
        "With several, repeat this for each key of inner_states, with a spec that trains only "
        "that part."
    )


class ScheduleFreeGroups(optax.MultiTransformState):
    """`multi_transform`'s state where a group is schedule-free. Only its error differs."""

    __slots__ = ()
    __getattr__ = missing_attribute
