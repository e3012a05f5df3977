"""The one error type, and warnings that point at the caller's line."""

import inspect
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)


class SpecError(ValueError):
    """A spec, or what it is applied to, is wrong. The message says where and how to fix it."""

    __module__ = "unifreeze"

    def __str__(self) -> str:
        return _printable_lines(super().__str__())


def printable(text: str) -> str:
    """`text` with escapes for control characters, which a model's keys may hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def warn(message: str) -> None:
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(_printable_lines(message), stacklevel=level)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
