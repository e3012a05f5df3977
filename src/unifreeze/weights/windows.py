"""Arrays whose values come to the host a window at a time, so that a stack is never held twice."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from unifreeze.backends.protocol import ForeignArray

Window = tuple[slice, ...]
"""One `slice(start, stop)` for each axis of an array."""

CHUNK_BYTES = 2**20
"""So much is copied at a time. It stays in the processor's cache, which speeds up transposing."""

LARGE_BYTES = 2**23
"""A smaller array is not worth the compilation that it takes to move it to a device in parts."""

_MOST_KEPT = 3  # The queries, keys and values of one fused layer.


def whole(shape: tuple[int, ...]) -> Window:
    return tuple(slice(0, length) for length in shape)


def shape_of(window: Window) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in window)


def narrowed(window: Window, axis: int, start: int, stop: int) -> Window:
    return (*window[:axis], slice(start, stop), *window[axis + 1 :])


def chunks(window: Window, axis: int, itemsize: int) -> Iterator[Window]:
    """`window` cut along `axis` into parts of `CHUNK_BYTES`, or of one position if that is more."""
    if not (window and (size := math.prod(shape_of(window)) * itemsize)):
        yield window
        return
    start, stop = window[axis].start, window[axis].stop
    step = max(1, CHUNK_BYTES * (stop - start) // size)
    for first in range(start, stop, step):
        yield narrowed(window, axis, first, min(first + step, stop))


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
    """What had to be loaded beyond the window that was asked for, until it has been read too."""

    def __init__(self) -> None:
        self._kept: dict[tuple[LazyArray, str], tuple[np.ndarray, int]] = {}

    def read(self, array: "LazyArray", wider: Window, window: Window) -> np.ndarray:
        key = array, repr(wider)
        if key not in self._kept and len(self._kept) == _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        values, count = self._kept.pop(key, None) or (array.load(wider), 0)
        pairs = zip(window, wider, strict=True)
        part = values[(*(slice(a.start - b.start, a.stop - b.start) for a, b in pairs), ...)]
        if count + part.size < values.size:
            self._kept[key] = values, count + part.size
        return part


@dataclass(frozen=True, eq=False)
class LazyArray(ForeignArray):
    """An array in a model or a file, or one that is put together from those when it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[Window], np.ndarray]
    """It is given only windows that are whole on all but the `free_axes`."""
    free_axes: Collection[int]
    """The axes along which a part costs less than the whole."""
    is_fresh: bool = False
    """Whether `load` gives memory that nothing else holds."""
    surplus: Surplus = field(default_factory=Surplus)
    load_into: Callable[[Window, np.ndarray], None] | None = None
    """Like `load`, if it can write into a buffer that is used again and again."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, window: Window | None = None) -> np.ndarray:
        """The values, which may be a view of a model's own memory."""
        window = whole(self.shape) if window is None else window
        wider = self._widened(window)
        return self.load(window) if wider == window else self.surplus.read(self, wider, window)

    def take(self, window: Window | None = None) -> np.ndarray:
        """The values, in contiguous memory that nothing else holds."""
        values = self.read(window)
        is_own = self.is_fresh and (window is None or self._widened(window) == window)
        is_usable = values.flags.writeable and values.flags.c_contiguous
        return values if is_own and is_usable else np.array(values, order="C")

    def read_into(self, window: Window, buffer: np.ndarray) -> None:
        if self.load_into and self._widened(window) == window:
            self.load_into(window, buffer)
            return
        lengths = shape_of(window)
        if (axis := next((a for a in sorted(self.free_axes) if lengths[a] > 1), None)) is None:
            buffer[...] = self.read(window)
            return
        for chunk in chunks(window, axis, self.dtype.itemsize):
            start, stop = (x - window[axis].start for x in (chunk[axis].start, chunk[axis].stop))
            buffer[narrowed(whole(lengths), axis, start, stop)] = self.read(chunk)

    def layers(self, axis: int | None) -> list[Window]:
        """Windows that cover it: the layers on `axis`, if it is large and can be read that way."""
        everything = whole(self.shape)
        if axis is None or axis not in self.free_axes or self.nbytes <= LARGE_BYTES:
            return [everything]
        return list(chunks(everything, axis, self.dtype.itemsize))

    def copy(self) -> "LazyArray":
        return self  # Nothing can write into it.

    def _widened(self, window: Window) -> Window:
        return tuple(
            part if axis in self.free_axes else slice(0, length)
            for axis, (part, length) in enumerate(zip(window, self.shape, strict=True))
        )


def filled_by(
    load_into: Callable[[Window, np.ndarray], None],
    shape: tuple[int, ...],
    dtype: np.dtype,
    free_axes: Collection[int],
) -> LazyArray:
    """The array whose windows `load_into` writes into the memory that it is given."""

    def load(window: Window) -> np.ndarray:
        load_into(window, values := np.empty(shape_of(window), dtype))
        return values

    return LazyArray(shape, dtype, load, free_axes, is_fresh=True, load_into=load_into)


def in_memory(values: np.ndarray) -> LazyArray:
    return LazyArray(
        values.shape, values.dtype, lambda window: values[(*window, ...)], range(values.ndim)
    )
