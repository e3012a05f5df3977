"""Lookups in a table of which only some rows train.

Each index is looked up in the frozen table and in the trained rows, and picks one of the two. So
the backward pass scatters into the trained rows alone.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import Sliced, Trained, Value, array_of
from unifreeze.regions.intervals import Intervals
from unifreeze.regions.region import Region


def gather(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value] | None:
    table, numbers = args[0], eqn.params["dimension_numbers"]
    axis = _row_axis(table, numbers.start_index_map, eqn.params["slice_sizes"])
    if axis is None:
        return None
    indices = array_of(args[1])
    [frozen] = jaxprs.bind(eqn, [table.base, indices])

    column = numbers.start_index_map.index(axis)
    indices = _widened(indices)
    rows = indices[..., column]
    nearest = jnp.clip(rows, 0, table.base.shape[axis] - 1)
    hit, slots = _locate(table.box[axis], nearest)
    # An index that is out of range stays so, and gets the value and gradient that its mode gives.
    slots += jnp.sign(rows - nearest)
    indices = jnp.where(np.arange(indices.shape[-1]) == column, slots[..., None], indices)
    [live] = jaxprs.bind(
        eqn, [_trained_rows(table, axis), indices], unique_indices=False, indices_are_sorted=False
    )
    return [Trained(jnp.where(jnp.expand_dims(hit, numbers.offset_dims), live, frozen))]


def dynamic_slice(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> list[Value] | None:
    """`table[i]` for a single index."""
    table, sizes = args[0], eqn.params["slice_sizes"]
    indices = list(map(array_of, args[1:]))
    if all(sizes[axis] == table.base.shape[axis] for axis in table.cut_axes):
        fitted = tuple(map(min, sizes, table.live.shape))
        [live] = jaxprs.bind(eqn, [table.live, *indices], slice_sizes=fitted)
        return [replace(table, base=jaxprs.bind(eqn, [table.base, *indices])[0], live=live)]
    axis = _row_axis(table, range(len(indices)), sizes)
    if axis is None:
        return None
    if table.base.ndim > 2 and table.source in replay.loop_constants:
        # This is a loop over layers, which computes a gradient for each that it picks.
        replay.dense.setdefault(table.source, "dynamic_slice")
    [frozen] = jaxprs.bind(eqn, [table.base, *indices])
    indices = [_widened(index) for index in indices]
    row = jnp.clip(indices[axis], 0, table.base.shape[axis] - 1)
    hit, indices[axis] = _locate(table.box[axis], row)
    [live] = jaxprs.bind(eqn, [_trained_rows(table, axis), *indices])
    return [Trained(jnp.where(hit, live, frozen))]


def _trained_rows(table: Sliced, axis: int) -> Any:
    return table.live_in(Region.along(table.base.shape, axis, table.box[axis]))


def _row_axis(table: Value, indexed: Any, sizes: tuple[int, ...]) -> int | None:
    """An axis that is cut, and from which the lookup takes one position at a time."""
    cut = table.cut_axes if isinstance(table, Sliced) else ()
    return next((axis for axis in cut if axis in indexed and sizes[axis] == 1), None)


def _widened(indices: Any) -> Any:
    """Indices in a type that can count all the rows."""
    indices = jnp.asarray(indices)
    return indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices


def _locate(runs: Intervals, rows: Any) -> tuple[Any, Any]:
    """Whether each of `rows` is in `runs`, and its position among them (0 if it is not)."""
    starts, stops = np.array(runs, rows.dtype).T
    before = np.cumsum(stops - starts, dtype=rows.dtype) - (stops - starts)
    if len(runs) == 1:
        start, stop, offset = starts[0], stops[0], before[0]
    else:
        run = jnp.searchsorted(stops[:-1], rows, side="right", method="scan_unrolled")
        start, stop, offset = (jnp.asarray(column)[run] for column in (starts, stops, before))
    hit = (start <= rows) & (rows < stop)
    return hit, jnp.where(hit, rows - start + offset, 0)
