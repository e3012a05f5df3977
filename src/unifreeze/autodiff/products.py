"""Matrix products with an array of which only a box trains.

Each is a product with the frozen array and a small one with the trained part, so the backward pass
computes a gradient for that part alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import auto_axes

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import Sliced, Trained, Value, array_of
from unifreeze.regions.grid import as_mask
from unifreeze.regions.intervals import Intervals, positions
from unifreeze.regions.region import Region

Multiply = Callable[[Any, Any], Any]
"""The product of plain arrays: the weight, and then the other operand."""


class Labels(NamedTuple):
    """A `dot_general` as an `einsum`: a number for each axis. The weight's go by their own."""

    weight: tuple[int, ...]
    other: tuple[int, ...]
    result: tuple[int, ...]

    @classmethod
    def of(cls, eqn: JaxprEqn, side: int) -> "Labels":
        """`side` says which operand is the weight."""
        summed, batch = eqn.params["dimension_numbers"]
        paired = [(*summed[i], *batch[i]) for i in (0, 1)]
        ranks = [operand.ndim for operand in jaxprs.types(eqn.invars)]
        partners = dict(zip(paired[1 - side], paired[side], strict=True))
        own = tuple(range(ranks[side]))
        other = tuple(partners.get(axis, ranks[side] + axis) for axis in range(ranks[1 - side]))
        both = (other, own) if side else (own, other)
        free = (x for i in (0, 1) for axis, x in enumerate(both[i]) if axis not in paired[i])
        return cls(own, other, (*batch[side], *free))


class _Role(NamedTuple):
    """Where an axis of the weight is found besides. One that is summed over is in no result."""

    in_other: int | None
    in_result: int | None


def dot_general(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> list[Value] | None:
    side = 1 if isinstance(args[1], Sliced) else 0
    weight, other = args[side], replay.densify(args[1 - side], "dot_general")
    labels = Labels.of(eqn, side)
    roles = [
        _Role(*(x.index(axis) if axis in x else None for x in (labels.other, labels.result)))
        for axis in labels.weight
    ]

    def multiply(weight: Any, other: Any) -> Any:
        operands = [other, weight] if side else [weight, other]
        return jaxprs.bind(eqn, operands, out_sharding=None)[0]

    return on_automatic_axes(eqn, lambda *x: _product(multiply, roles, *x), weight, other)


def ragged_dot(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> list[Value] | None:
    """Rows that are sorted into groups, each times the matrix of its group."""
    numbers, weight = eqn.params["ragged_dot_dimension_numbers"], args[1]
    (row_axes, summed), _ = numbers.dot_dimension_numbers
    is_usual = [x.ndim for x in jaxprs.types(eqn.invars)] == [2, 3, 1] and tuple(row_axes) == (1,)
    if not (is_usual and isinstance(weight, Sliced) and numbers.rhs_group_dimensions):
        return None
    if eqn.params["group_offset"] is not None:
        return None
    [group_axis] = numbers.rhs_group_dimensions
    roles = [_Role(1, None) if axis in summed else _Role(None, 1) for axis in range(3)]

    def by_groups(weight: Value, rows: Any, sizes: Any) -> Any:
        def multiply(weight: Any, rows: Any) -> Any:
            return jaxprs.bind(eqn, [rows, weight, sizes], out_sharding=None)[0]

        if not (isinstance(weight, Sliced) and group_axis in weight.cut_axes):
            return _product(multiply, roles, weight, rows)
        groups = weight.box[group_axis]
        is_live = _in_groups(groups, sizes, len(rows))
        live_sizes = sizes[positions(groups)]
        # The rows of the trained groups are moved to the front, and their results back.
        [order] = jnp.nonzero(is_live, size=len(rows))
        front = jnp.where((jnp.arange(len(rows)) < live_sizes.sum())[:, None], rows[order], 0)
        live = by_groups(weight.slab(group_axis), front, live_sizes)[jnp.cumsum(is_live) - 1]
        return jnp.where(is_live[:, None], live, multiply(weight.base, rows))

    rows = replay.densify(args[0], "ragged_dot_general")
    return on_automatic_axes(eqn, by_groups, weight, rows, array_of(args[2]))


def _in_groups(groups: Intervals, sizes: Any, rows: int) -> Any:
    """For each row, whether it belongs to one of `groups`."""
    edges = jnp.cumulative_sum(sizes, include_initial=True, dtype=np.int32)
    starts, stops = (edges[ends] for ends in np.array(groups).T)
    row = jnp.arange(rows, dtype=np.int32)[:, None]
    return ((starts <= row) & (row < stops)).any(axis=1)


def _product(multiply: Multiply, roles: list[_Role], weight: Value, other: Any) -> Any:
    if not isinstance(weight, Sliced):
        return multiply(array_of(weight), other)
    # The rest of the cuts are made on a copy of this axis's slices, so it is the narrowest.
    axis = min(weight.cut_axes, key=lambda i: weight.live.shape[i] / weight.base.shape[i])
    runs, (in_other, in_result) = weight.box[axis], roles[axis]
    share = None if in_other is None else Region.along(other.shape, in_other, runs)
    live = _product(multiply, roles, weight.slab(axis), share.take(other) if share else other)
    if in_result is not None:
        frozen = multiply(weight.base, other)
        return Region.along(frozen.shape, in_result, runs).put(frozen, live)
    assert in_other is not None
    shape = tuple(n if i == in_other else 1 for i, n in enumerate(other.shape))
    is_live = as_mask(Region.along(shape, in_other, runs))
    return multiply(weight.base, jnp.where(is_live, jnp.zeros_like(other), other)) + live


def on_automatic_axes(
    eqn: JaxprEqn, compute: Callable[..., Any], *args: Value
) -> list[Value] | None:
    """The result of `compute`. Shardings in types cannot follow a slice, so they are set aside."""
    sharding = jaxprs.types(eqn.outvars)[0].sharding
    specs = [jax.typeof(array).sharding.spec for array in jax.tree.leaves(args)]
    if any(spec.unreduced or spec.reduced for spec in [*specs, sharding.spec]):
        return None
    if any(map(any, [*specs, sharding.spec])):
        compute = auto_axes(compute, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
    return [Trained(compute(*args))]
