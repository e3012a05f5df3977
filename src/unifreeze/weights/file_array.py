"""An array that is still on disk, and the errors of the libraries that read it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from unifreeze.backends.protocol import ForeignArray
from unifreeze.errors import CheckpointError, SpecError

Box = tuple[slice, ...]
"""One `slice(start, stop)` for each axis."""


@dataclass(frozen=True, eq=False)
class FileArray(ForeignArray):
    """A leaf of a checkpoint. It has a shape and a dtype, which is all that a plan needs."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], Any] = field(repr=False)
    load_box: Callable[[Box], np.ndarray] | None = field(default=None, repr=False)

    @property
    def reads_boxes(self) -> bool:
        """Whether a part of it can be read for less than the whole costs."""
        return self.load_box is not None

    def read(self) -> np.ndarray:
        """Load this one array, into memory that nothing else holds."""
        return self._checked(self.load, self.shape)

    def read_box(self, box: Box) -> np.ndarray:
        """Load a part into a new, writable array. Unless `reads_boxes`, this reads it all."""
        if len(box) != len(self.shape) or not all(
            part.step in (None, 1) and 0 <= part.start <= part.stop <= size
            for part, size in zip(box, self.shape, strict=True)
        ):
            raise IndexError(f"{box} is not a box of '{self.name}', of shape {self.shape}")
        if (load_box := self.load_box) is None:
            return np.array(self.read()[box])
        return self._checked(lambda: load_box(box), tuple(part.stop - part.start for part in box))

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
