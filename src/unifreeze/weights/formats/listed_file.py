"""A file that is opened anew for each read, and must still be the one that was listed."""

import contextlib
import os
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from unifreeze.errors import CheckpointError


class ListedFile:
    """It holds no descriptor between reads, so a checkpoint may have any number of shards."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._where = os.path.realpath(path)
        status = os.stat(self._where)
        self.size = status.st_size
        self._stamp = _stamp(status)

    @contextlib.contextmanager
    def open(self) -> Iterator[FileIO]:
        """An unbuffered stream. Leaving the block fails if the file has changed by then."""
        with FileIO(self._where) as stream:
            try:
                yield stream
            finally:
                if _stamp(os.fstat(stream.fileno())) != self._stamp:
                    raise CheckpointError(f"{self.path} has changed since its arrays were listed")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
