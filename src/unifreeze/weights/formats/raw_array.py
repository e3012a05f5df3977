"""An array whose bytes lie in a file as they would in memory, read whole or by tiles."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unifreeze.weights.formats.listed_file import ListedFile
from unifreeze.weights.values.tiles import Tile

_PAGE = 2**12
_SCRATCH = 2**18
_Pieces = Iterator[tuple[int, memoryview]]


class RawArray(NamedTuple):
    """Where an array's bytes are, and how they are ordered."""

    file: ListedFile
    shape: tuple[int, ...]
    dtype: np.dtype
    extents: Sequence[tuple[int, int]]
    """The place in the file and the length of each piece of its bytes."""
    fortran: bool = False

    def read(self) -> np.ndarray:
        """The whole array."""
        array = np.empty(self.shape[::-1] if self.fortran else self.shape, self.dtype)
        self.file.read_into(self._run(0, bytes_of(array)))
        return array.T if self.fortran else array

    def read_tile(self, tile: Tile) -> np.ndarray:
        """A part of the array. What lies between its rows is read only where that is short."""
        shape, tile = (self.shape[::-1], tile[::-1]) if self.fortran else (self.shape, tile)
        strides = [math.prod(shape[i + 1 :]) * self.dtype.itemsize for i in range(len(shape))]
        start = sum(part.start * stride for part, stride in zip(tile, strides, strict=True))
        array = np.empty(tuple(part.stop - part.start for part in tile), self.dtype)
        if array.size:
            self.file.read_into(self._scattered(start, strides, array))
        return array.T if self.fortran else array

    def _scattered(self, start: int, strides: list[int], out: np.ndarray) -> _Pieces:
        """The reads that fill `out` with elements that lie these strides apart from `start` on.

        Each must be done before the next is asked for.
        """
        if _span(out, strides) == out.nbytes:
            yield from self._run(start, bytes_of(out))
            return
        step, inner, row = strides[0], strides[1:], out.nbytes // len(out)
        if row < _PAGE and step - row < _PAGE:
            count = _SCRATCH // step
            for i in range(0, len(out), count):
                rows = out[i : i + count]
                scratch = bytearray(_span(rows, strides))
                yield from self._run(start + i * step, memoryview(scratch))
                rows[...] = np.ndarray(rows.shape, rows.dtype, scratch, strides=strides)
        elif _span(out[0, ...], inner) == row:
            memory = bytes_of(out)
            for i in range(len(out)):
                yield from self._run(start + i * step, memory[i * row : (i + 1) * row])
        else:
            for i in range(len(out)):
                yield from self._scattered(start + i * step, inner, out[i])

    def _run(self, start: int, out: memoryview) -> _Pieces:
        """The reads that fill `out` with the array's bytes from `start` on."""
        for place, length in self.extents:
            if start < length:
                yield place + start, out[: length - start]
                if not (out := out[length - start :]):
                    return
            start = max(start - length, 0)


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of an array that is contiguous in C's order."""
    return array.reshape(-1).view(np.uint8).data


def _span(array: np.ndarray, strides: Sequence[int]) -> int:
    """The bytes from its first element to its last, if they lay these strides apart."""
    return sum((n - 1) * s for n, s in zip(array.shape, strides, strict=True)) + array.itemsize
