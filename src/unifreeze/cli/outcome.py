"""How a command ends: a result or a failure, and the exit code of each."""

import enum
from typing import Any, NamedTuple

from unifreeze.errors import CheckpointError, MissingExtraError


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


def exit_code(error: Exception) -> Exit:
    if isinstance(error, Failure):
        return error.code
    if isinstance(error, MissingExtraError):
        return Exit.USAGE if error.extra == "cli" else Exit.FILE
    return Exit.FILE if isinstance(error, CheckpointError) else Exit.SPEC
