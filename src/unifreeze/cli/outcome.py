"""How a command ends: a result or a failure, and the exit code of each."""

import contextlib
import enum
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from unifreeze.errors import SpecError


class Exit(enum.IntEnum):
    OK = 0
    MOVED = 1
    USAGE = 2
    SPEC = 3
    FILE = 4
    UNMATCHED = 5
    WARNED = 6
    BUG = 70
    INTERRUPTED = 130
    CLOSED_PIPE = 141


class Result(NamedTuple):
    lines: list[str]
    fields: dict[str, Any]
    """What `--json` prints."""
    code: Exit = Exit.OK


class Failure(Exception):
    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(message)
        self.code = code


@contextlib.contextmanager
def reading_files() -> Iterator[None]:
    """The library has one error type; in here it means a bad file and not a bad spec."""
    try:
        yield
    except SpecError as error:
        raise Failure(Exit.FILE, str(error)) from None


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        message = f"this needs {module}. Install unifreeze's 'cli' extra."
        raise Failure(Exit.USAGE, message) from None
