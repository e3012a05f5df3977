"""A file that is opened anew for each read, and must still be the one that was listed."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unifreeze.errors import CheckpointError


class ListedFile:
    """It holds no descriptor between reads, so a checkpoint may have any number of shards."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._where = str(path.absolute())
        status = os.stat(self._where)
        self.size = status.st_size
        self._stamp = _stamp(status)

    def read_into(self, pieces: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each piece of memory from its place in the file."""
        with io.FileIO(self._where) as stream:
            for place, out in pieces:
                stream.seek(place)
                while out and (count := stream.readinto(out)):
                    out = out[count:]
                if out:
                    self.check()
                    raise EOFError("it ends too soon")
            self._compare(os.fstat(stream.fileno()))

    def stream(self) -> io.BufferedReader:
        """The file as a stream that need not be closed."""
        return io.BufferedReader(_Stream(self), 2**14)

    def check(self) -> None:
        """Fail if the file has been written to, replaced or removed."""
        self._compare(os.stat(self._where))

    def _compare(self, status: os.stat_result) -> None:
        if _stamp(status) != self._stamp:
            raise CheckpointError(f"{self.path} has changed since its arrays were listed")


class _Stream(io.RawIOBase):
    def __init__(self, file: ListedFile) -> None:
        self._file, self._place = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if (place := (0, self._place, self._file.size)[whence] + offset) < 0:
            raise OSError("it is too short")
        self._place = place
        return place

    def readinto(self, buffer: Any, /) -> int:
        out = memoryview(buffer)[: max(self._file.size - self._place, 0)]
        self._file.read_into([(self._place, out)])
        self._place += len(out)
        return len(out)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
