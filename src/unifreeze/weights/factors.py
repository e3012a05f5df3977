"""The factors of adapters on the host, and what they add to their arrays, a tile at a time."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from unifreeze.planning.factors import Factors
from unifreeze.planning.matrices import Matrix
from unifreeze.weights.values.sliced import put
from unifreeze.weights.values.tiles import LazyArray, Tile, chunks, filled_by, shape_of, within


def update_of(all_factors: Sequence[Factors], matrix: Matrix) -> LazyArray:
    """What the adapters of one array add to it, given factors that are `LazyArray`s."""
    update = None
    for factors in all_factors:
        update = put(factors.adapter.region, _product(factors, matrix), update, None)
    assert update is not None
    return update


def with_update(array: LazyArray, update: LazyArray, dtype: np.dtype) -> LazyArray:
    """Their sum, which is rounded to `dtype` only once. Where nothing is added, no bit changes."""

    def load_into(tile: Tile, out: np.ndarray) -> None:
        array.read_into(tile, out)
        axis = next((x for x in sorted(update.free_axes) if out.shape[x] > 1), None)
        for chunk in [tile] if axis is None else chunks(tile, axis, update.dtype.itemsize):
            added, place = update.read(chunk), out[within(chunk, tile)]
            np.copyto(place, (place + added).astype(dtype), where=added != 0)

    free = set(array.free_axes) & set(update.free_axes)
    return filled_by(load_into, array.shape, np.dtype(dtype), free)


def _product(factors: Factors, matrix: Matrix) -> LazyArray:
    """`scale * a @ b` for the adapter's layers, with the axes of the stored array."""
    adapter, a, b = factors
    shape = adapter.region.joined_shape
    wide = np.dtype(jnp.promote_types(a.dtype, jnp.float32))
    order = (*matrix.layers, *matrix.inputs, *matrix.outputs)

    def load_into(tile: Tile, out: np.ndarray) -> None:
        layers = tuple(tile[axis] for axis in matrix.layers)

        def part(factor: np.ndarray, axes: Sequence[int]) -> np.ndarray:
            """Of a factor that has the rank last, what this tile needs."""
            outer = factor.shape[:-2]
            spread = factor.reshape(*outer, *(shape[axis] for axis in axes), adapter.rank)
            own = spread[..., *(tile[axis] for axis in axes), :]
            return own.reshape(*outer, -1, adapter.rank).astype(wide)

        left, right = (x.read((*layers, *(slice(0, n) for n in x.shape[-2:]))) for x in (a, b))
        right = part(right.swapaxes(-1, -2), matrix.outputs) * wide.type(adapter.scale)
        product = part(left, matrix.inputs) @ right.swapaxes(-1, -2)
        out.transpose(order)[...] = product.reshape([shape_of(tile)[axis] for axis in order])

    return filled_by(load_into, shape, wide, range(len(shape)))
