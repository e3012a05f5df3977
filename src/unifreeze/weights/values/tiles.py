"""Arrays whose values come to the host a tile at a time, so that a stack is never held twice."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from unifreeze.backends.protocol import ForeignArray

Tile = tuple[slice, ...]
"""One `slice(start, stop)` for each axis of an array."""

CHUNK_BYTES = 2**20
"""So much is copied at a time. It stays in the processor's cache, which speeds up transposing."""

LARGE_BYTES = 2**23
"""A smaller array is not worth the compilation that it takes to move it to a device in parts."""

_MOST_KEPT = 3  # The queries, keys and values of one fused layer.


def whole(shape: tuple[int, ...]) -> Tile:
    return tuple(slice(0, length) for length in shape)


def shape_of(tile: Tile) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in tile)


def narrowed(tile: Tile, axis: int, start: int, stop: int) -> Tile:
    return (*tile[:axis], slice(start, stop), *tile[axis + 1 :])


def each_layer(tile: Tile, axis: int | None) -> list[Tile]:
    """`tile` cut into single positions along `axis`, if there is one."""
    if axis is None:
        return [tile]
    return [narrowed(tile, axis, k, k + 1) for k in range(tile[axis].start, tile[axis].stop)]


def within(tile: Tile, outer: Tile) -> Tile:
    """`tile`, counted from the start of `outer`, which holds it."""
    pairs = zip(tile, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def chunks(tile: Tile, axis: int, itemsize: int) -> Iterator[Tile]:
    """`tile` cut along `axis` into parts of `CHUNK_BYTES`, or of one position if that is more."""
    if not (tile and (size := math.prod(shape_of(tile)) * itemsize)):
        yield tile
        return
    start, stop = tile[axis].start, tile[axis].stop
    step = max(1, CHUNK_BYTES * (stop - start) // size)
    for first in range(start, stop, step):
        yield narrowed(tile, axis, first, min(first + step, stop))


def spaced(chunk: np.ndarray) -> np.ndarray:
    """The same values, ready to be transposed.

    Rows that lie a power of two apart push each other out of the processor's cache, which makes
    reading a column four times slower than a copy with a gap after each row.
    """
    if chunk.ndim < 2 or chunk.strides[-2] % 1024 or chunk.nbytes > CHUNK_BYTES:
        return chunk
    *outer, length = chunk.shape
    copy = np.empty((*outer, length + 64 // chunk.itemsize), chunk.dtype)[..., :length]
    copy[...] = chunk
    return copy


class Surplus:
    """What had to be loaded beyond the tile that was asked for, until it has been read too."""

    def __init__(self) -> None:
        self._kept: dict[tuple[LazyArray, str], tuple[np.ndarray, int]] = {}

    def read(self, array: "LazyArray", wider: Tile, tile: Tile) -> np.ndarray:
        key = array, repr(wider)
        if key not in self._kept and len(self._kept) == _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        values, count = self._kept.pop(key, None) or (array.load(wider), 0)
        part = values[(*within(tile, wider), ...)]
        if count + part.size < values.size:
            self._kept[key] = values, count + part.size
        return part


@dataclass(frozen=True, eq=False)
class LazyArray(ForeignArray):
    """An array in a model or a file, or one that is put together from those when it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[Tile], np.ndarray]
    """It is given only tiles that are whole on all but the `free_axes`."""
    free_axes: Collection[int]
    """The axes along which a part costs less than the whole."""
    is_fresh: bool = False
    """Whether `load` gives memory that nothing else holds."""
    surplus: Surplus = field(default_factory=Surplus)
    load_into: Callable[[Tile, np.ndarray], None] | None = None
    """Like `load`, if it can write into a buffer that is used again and again."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, tile: Tile | None = None) -> np.ndarray:
        """The values, which may be a view of a model's own memory."""
        tile = whole(self.shape) if tile is None else tile
        wider = self._widened(tile)
        return self.load(tile) if wider == tile else self.surplus.read(self, wider, tile)

    def take(self) -> np.ndarray:
        """The values, in contiguous memory that nothing else holds."""
        values = self.read()
        is_usable = values.flags.writeable and values.flags.c_contiguous
        return values if self.is_fresh and is_usable else np.array(values, order="C")

    def read_into(self, tile: Tile, buffer: np.ndarray) -> None:
        if self.load_into and self._widened(tile) == tile:
            self.load_into(tile, buffer)
            return
        lengths = shape_of(tile)
        if (axis := next((a for a in sorted(self.free_axes) if lengths[a] > 1), None)) is None:
            buffer[...] = self.read(tile)
            return
        for chunk in chunks(tile, axis, self.dtype.itemsize):
            buffer[within(chunk, tile)] = self.read(chunk)

    def layers(self, axis: int | None) -> list[Tile]:
        """Tiles that cover it: the layers on `axis`, if it is large and can be read that way."""
        everything = whole(self.shape)
        if axis is None or axis not in self.free_axes or self.nbytes <= LARGE_BYTES:
            return [everything]
        return list(chunks(everything, axis, self.dtype.itemsize))

    def copy(self) -> "LazyArray":
        return self  # Nothing can write into it.

    def _widened(self, tile: Tile) -> Tile:
        return tuple(
            part if axis in self.free_axes else slice(0, length)
            for axis, (part, length) in enumerate(zip(tile, self.shape, strict=True))
        )


def filled_by(
    load_into: Callable[[Tile, np.ndarray], None],
    shape: tuple[int, ...],
    dtype: np.dtype,
    free_axes: Collection[int],
) -> LazyArray:
    """The array whose tiles `load_into` writes into the memory that it is given."""

    def load(tile: Tile) -> np.ndarray:
        load_into(tile, values := np.empty(shape_of(tile), dtype))
        return values

    return LazyArray(shape, dtype, load, free_axes, is_fresh=True, load_into=load_into)


def in_chunks(
    load: Callable[[Tile], np.ndarray],
    shape: tuple[int, ...],
    dtype: np.dtype,
    free_axes: Collection[int],
) -> LazyArray:
    """The array that `load` computes. It is asked for small tiles, so its own copies stay small."""
    computed = LazyArray(shape, np.dtype(dtype), load, free_axes)
    return filled_by(computed.read_into, shape, computed.dtype, free_axes)


def in_memory(values: np.ndarray) -> LazyArray:
    return LazyArray(
        values.shape, values.dtype, lambda tile: values[(*tile, ...)], range(values.ndim)
    )
