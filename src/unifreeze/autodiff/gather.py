"""Lookups in a table of which only some rows train.

Each index is looked up in the frozen table and in the trained rows, and picks one of the two. So
the backward pass scatters into the trained rows alone.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.values import Sliced, Trained, Value, array_of
from unifreeze.regions.intervals import Intervals


def gather(eqn: JaxprEqn, table: Value, indices: Value) -> list[Value] | None:
    numbers = eqn.params["dimension_numbers"]
    axis = _row_axis(table, numbers.start_index_map, eqn.params["slice_sizes"])
    if axis is None:
        return None
    indices = array_of(indices)
    [frozen] = jaxprs.bind(eqn, [table.base, indices])

    column = numbers.start_index_map.index(axis)
    indices = _widened(indices)
    rows = indices[..., column]
    # In the other modes JAX gives no gradient to an index that is out of range.
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        rows = jnp.clip(rows, 0, table.base.shape[axis] - 1)
    hit, slots = _locate(table.box[axis], rows)
    indices = jnp.where(np.arange(indices.shape[-1]) == column, slots[..., None], indices)
    [live] = jaxprs.bind(
        eqn, [table.whole_slices(axis), indices], unique_indices=False, indices_are_sorted=False
    )
    return [Trained(jnp.where(jnp.expand_dims(hit, numbers.offset_dims), live, frozen))]


def dynamic_slice(eqn: JaxprEqn, table: Value, *starts: Value) -> list[Value] | None:
    """`table[i]` for a single index.

    Picking a matrix out of a stack is left dense, because it is a loop over layers, whose
    backward pass this would not shorten.
    """
    axis = _row_axis(table, range(len(starts)), eqn.params["slice_sizes"])
    if axis is None or table.base.ndim > 2:
        return None
    indices = [array_of(start) for start in starts]
    [frozen] = jaxprs.bind(eqn, [table.base, *indices])
    indices = [_widened(index) for index in indices]
    row = jnp.clip(indices[axis], 0, table.base.shape[axis] - 1)
    hit, indices[axis] = _locate(table.box[axis], row)
    [live] = jaxprs.bind(eqn, [table.whole_slices(axis), *indices])
    return [Trained(jnp.where(hit, live, frozen))]


def _row_axis(table: Value, indexed: Any, sizes: tuple[int, ...]) -> int | None:
    """An axis that is cut, and from which the lookup takes one position at a time."""
    cut = table.region.cut_axes if isinstance(table, Sliced) else ()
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
