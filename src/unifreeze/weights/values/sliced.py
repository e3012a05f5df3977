"""What trains of an array, taken out of it and put back in on the host, a tile at a time."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from unifreeze.regions.grid import as_mask
from unifreeze.regions.intervals import Box, clip, count_before, positions
from unifreeze.regions.region import Region, box_shape
from unifreeze.weights.values.tiles import LazyArray, Tile, filled_by, in_memory, narrowed, shape_of


def taken(region: Region, array: LazyArray) -> LazyArray:
    """The elements of `region`, joined as `Region.take` joins them."""
    if region.whole:
        return array

    def rows_into(box: Box, start: int, out: np.ndarray) -> None:
        """The rows of one box from `start` on, a run of them at a time."""
        first, last = positions(box[0])[[start, start + len(out) - 1]].tolist()
        around = tuple(slice(runs[0][0], runs[-1][1]) for runs in box)
        for a, b in clip(box[0], first, last + 1):
            tile = narrowed(around, 0, first + a, first + b)
            run, out = out[: b - a], out[b - a :]
            if run.shape == shape_of(tile):
                array.read_into(tile, run)
            else:
                run[...] = array.read(tile)[_index(_clipped(box, tile))]

    def load_into(tile: Tile, out: np.ndarray) -> None:
        start, stop = tile[0].start, tile[0].stop
        if len(region.boxes) == 1:
            rows_into(region.boxes[0], start, out)
            return
        for box, offset in _offsets(region):
            count, *inner = box_shape(box)
            row = math.prod(inner)
            a, b = max(start - offset, 0), min(stop - offset, count * row)
            if a < b:
                rows = np.empty((-(-b // row) - a // row, *inner), array.dtype)
                rows_into(box, a // row, rows)
                out[offset + a - start :][: b - a] = rows.ravel()[a % row :][: b - a]

    return filled_by(load_into, region.joined_shape, array.dtype, [0])


def put(region: Region, joined: LazyArray, array: LazyArray | None, axis: int | None) -> LazyArray:
    """`array`, or zeros, with `joined` in `region`, in the wider dtype. It has layers on `axis`."""
    if region.whole:
        return joined
    dtype = jnp.dtype(jnp.promote_types(array.dtype, joined.dtype)) if array else joined.dtype

    def load_into(tile: Tile, values: np.ndarray) -> None:
        if array:
            array.read_into(tile, values)
        else:
            values[...] = 0
        for box, offset in _offsets(region):
            if not all(inside := _clipped(box, tile)):
                continue
            part = tuple(
                slice(count_before(runs, x.start), count_before(runs, x.stop))
                for runs, x in zip(box, tile, strict=True)
            )
            if len(region.boxes) > 1:
                row = math.prod(inner := box_shape(box)[1:])
                rows = slice(offset + part[0].start * row, offset + part[0].stop * row)
                values[_index(inside)] = joined.read((rows,)).reshape(-1, *inner)[:, *part[1:]]
            elif all(len(runs) == 1 for runs in inside):
                joined.read_into(part, values[_index(inside)])
            else:
                values[_index(inside)] = joined.read(part)

    is_free = array or len(region.boxes) == 1
    free = range(len(region.shape)) if is_free else [] if axis is None else [axis]
    return filled_by(load_into, region.shape, dtype, free)


def mask_of(region: Region | None, shape: tuple[int, ...]) -> LazyArray:
    """Booleans that are true in `region`. They take little memory."""
    if region is None or region.whole:
        return in_memory(np.broadcast_to(region is not None, shape))
    return in_memory(as_mask(region))


def _offsets(region: Region) -> Iterator[tuple[Box, int]]:
    """Each box, and where its elements start when the boxes are laid end to end."""
    offset = 0
    for box in region.boxes:
        yield box, offset
        offset += math.prod(box_shape(box))


def _clipped(box: Box, tile: Tile) -> Box:
    return tuple(clip(runs, x.start, x.stop) for runs, x in zip(box, tile, strict=True))


def _index(box: Box) -> Tile | tuple[np.ndarray, ...]:
    if all(len(runs) == 1 for runs in box):
        return tuple(slice(*runs[0]) for runs in box)
    return np.ix_(*map(positions, box))
