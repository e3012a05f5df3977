"""An array that is still on disk, and the errors of the libraries that read it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from unifreeze.backends.protocol import ForeignArray
from unifreeze.errors import CheckpointError, SpecError


@dataclass(frozen=True, eq=False)
class FileArray(ForeignArray):
    """A leaf of a checkpoint. It has a shape and a dtype, which is all that a plan needs."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], Any] = field(repr=False)

    def read(self) -> np.ndarray:
        """Load this one array. Nothing is cached."""
        with reading(self.file, f"'{self.name}'"):
            array = np.asarray(self.load())
            if (array.shape, array.dtype) != (self.shape, self.dtype):
                raise ValueError(f"it is not the {self.dtype}{list(self.shape)} that was listed")
        return array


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
