"""An array that is still on disk, and the errors of the libraries that read it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from unifreeze.backends.protocol import ForeignArray
from unifreeze.errors import CheckpointError, SpecError
from unifreeze.weights.values.tiles import Tile, shape_of


@dataclass(frozen=True, eq=False)
class FileArray(ForeignArray):
    """A leaf of a checkpoint. It has a shape and a dtype, which is all that a plan needs."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], Any] = field(repr=False)
    load_tile: Callable[[Tile], np.ndarray] | None = field(default=None, repr=False)

    @property
    def reads_tiles(self) -> bool:
        """Whether a part of it can be read for less than the whole costs."""
        return self.load_tile is not None

    def read(self) -> np.ndarray:
        """Load this one array, into memory that nothing else holds."""
        return self._checked(self.load, self.shape)

    def read_tile(self, tile: Tile) -> np.ndarray:
        """Load a part into a new, writable array. Unless `reads_tiles`, this reads it all."""
        if len(tile) != len(self.shape) or not all(
            part.step in (None, 1) and 0 <= part.start <= part.stop <= size
            for part, size in zip(tile, self.shape, strict=True)
        ):
            raise IndexError(f"{tile} is not a tile of '{self.name}' {self.shape}")
        if (load_tile := self.load_tile) is None:
            return np.array(self.read()[tile])
        return self._checked(lambda: load_tile(tile), shape_of(tile))

    def _checked(self, load: Callable[[], Any], shape: tuple[int, ...]) -> np.ndarray:
        try:
            array = np.asarray(load())
            if array.shape != shape or array.dtype != self.dtype:
                raise ValueError(f"it is not the {self.dtype}{list(self.shape)} that was listed")
        except Exception:
            with reading(self.file, f"'{self.name}'"):
                raise
        return array


Listing = dict[tuple[str, ...], FileArray]
"""The arrays of a checkpoint by their keys."""


@contextlib.contextmanager
def reading(file: Path, what: str) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file, which may be anything, into our error."""
    try:
        yield
    except SpecError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        guess = "" if isinstance(error, OSError) else " The file may be truncated or damaged."
        raise CheckpointError(f"{file}: cannot read {what}: {cause.rstrip('.')}.{guess}") from error
