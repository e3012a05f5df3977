"""The one error type, and warnings that point at the caller's line."""

import inspect
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)


class SpecError(ValueError):
    """A spec, or what it is applied to, is wrong. The message says where and how to fix it."""

    __module__ = "unifreeze"


def warn(message: str) -> None:
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
