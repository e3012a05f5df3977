"""Starting one group's optimizer afresh."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from unifreeze.errors import SpecError
from unifreeze.planning.plan import Plan, SpecLike, bind_whole_or_half
from unifreeze.regions.grid import union
from unifreeze.regions.region import Region
from unifreeze.spec.syntax import FROZEN
from unifreeze.text import did_you_mean
from unifreeze.train.read_state import Regions, StateReader, StateTuple
from unifreeze.train.trained_trees import put_part, take_part

State = TypeVar("State")


def reset_group(
    state: State,
    fresh: State,
    params: Any,
    spec: SpecLike,
    group: str,
    *,
    backend: str | None = None,
) -> State:
    """`state`, in which one group starts afresh and the others go on as they were.

    Use it after you have given that group's layers new weights, or to restart its schedule. Its
    master copies and accumulated gradients are reset too. The run's step is not. It works under
    `jit`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> spec = "train body; train head as new"
        >>> tx = unifreeze.optimizer(params, spec, dict.fromkeys(["train", "new"], optax.adam(0.1)))
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> state = unifreeze.reset_group(state, tx.init(params), params, spec, "new")
        >>> {name: int(optax.tree.get(x, "count")) for name, x in state.inner_states.items()}
        {'new': 0, 'train': 1}

    Args:
        state: The state of the run so far.
        fresh: What the same optimizer's `init` gives for the parameters as they are now.
        params: The model, in any framework. Only its shapes are read. With a `Plan`, its trainable
            half will do.
        spec: The spec of the optimizer.
        group: The group to reset, in all of its stages.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        The state, made of the arrays of `state` and of `fresh`.
    """
    plan = bind_whole_or_half(params, spec, backend, takes_lora=True)[1].of_factors
    regions = _regions_of(group, plan)
    if _layout(state) != _layout(fresh):
        raise SpecError(
            "state and fresh must be states of one optimizer: pass tx.init(params) as fresh, or "
            "where an object holds the state, that of a new such object. To change the spec or "
            "the optimizer, use carry_state."
        )
    # A jitted step sorts the keys of a state and `init` does not, so both are put in one order.
    state, fresh = jax.tree.map(lambda leaf: leaf, (state, fresh))
    kept, new = (StateReader(x, params, plan, ("state", "spec")) for x in (state, fresh))
    for record, fresh_record in zip(kept.all, new.all, strict=True):
        if record.scope.group == group:
            _reset_all(record, fresh_record)
        elif record.scope.group is None:
            _reset_share(record, fresh_record, group, regions, plan)
    return kept.rebuild()


def _regions_of(group: str, plan: Plan) -> Regions:
    if group not in plan.groups:
        groups = list(map(repr, plan.groups))
        raise SpecError(
            f"{group!r} is no group of this spec. It has: "
            f"{', '.join(groups) or 'none'}.{did_you_mean(repr(group), groups)}"
        )
    found = ([piece.region for piece in own if piece.label == group] for own in plan.pieces)
    return {i: union(regions) for i, regions in enumerate(found) if regions}


def _layout(state: Any) -> list[tuple[Any, tuple[int, ...]]]:
    return [(keys, jnp.shape(leaf)) for keys, leaf in jax.tree.leaves_with_path(state)]


def _reset_all(record: StateTuple, fresh: StateTuple) -> None:
    for name, cell in record.shared.items():
        cell.value = fresh.shared[name].value
    for i, cells in record.moments.items():
        for name, cell in cells.items():
            cell.value = fresh.moments[i][name].value


def _reset_share(
    record: StateTuple, fresh: StateTuple, group: str, regions: Regions, plan: Plan
) -> None:
    """For what serves all groups, such as the master copies."""
    reached = record.moments.keys() & regions.keys()
    if reached and ("count",) in record.shared:
        if any(piece.label not in (group, FROZEN) for own in plan.pieces for piece in own):
            raise SpecError(
                f"{record} has one step count for all groups, which would be wrong for the one "
                "that starts afresh. Put that transformation inside each group."
            )
        _reset_all(record, fresh)
        return
    for i in reached:
        held = record.scope.regions[i]
        for name, cell in record.moments[i].items():
            new = fresh.moments[i][name].value
            cell.value = _mixed(cell.value, new, regions[i], held, str(record), plan.view.path(i))


def _mixed(old: Any, new: Any, region: Region, held: Region, holder: str, path: str) -> Any:
    if region == held:
        return new
    if jnp.shape(old) != held.joined_shape:
        raise SpecError(
            f"{holder} serves several groups of '{path}' and keeps no value for each element, so "
            "it cannot be reset for one of them. Put that transformation inside each group."
        )
    return put_part(region, held, old, take_part(region, held, new).astype(old.dtype))
