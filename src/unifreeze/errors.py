"""The errors and the warning that unifreeze raises."""

import importlib
import inspect
import warnings
from pathlib import Path
from typing import Any

from unifreeze.text import printable

_PACKAGE = str(Path(__file__).parent)


class SpecError(ValueError):
    """A spec, or what it is applied to, is wrong. The message says where and how to fix it.

    Every error of unifreeze is one of these. Its subclasses tell the common causes apart.
    """

    __module__ = "unifreeze"

    def __str__(self) -> str:
        return _printable_lines(super().__str__())


class SpecSyntaxError(SpecError):
    """The text of a spec or of a selector cannot be parsed."""


class SelectorError(SpecError):
    """A selector matches nothing in the model, or it is in doubt what it should match."""


class MismatchError(SpecError):
    """Two models that should correspond do not, as in `transfer`, `restore` and `port`."""


class CheckpointError(SpecError):
    """A checkpoint is missing, damaged or incomplete, or a path is not safe to write to."""


class MissingExtraError(SpecError):
    """An optional dependency is not installed. `extra` names the extra that has it."""

    extra: str


class SpecWarning(UserWarning):
    """Something is allowed, but is seldom what its author meant."""


def warn(message: str) -> None:
    """Give a `SpecWarning` that points at the first line outside unifreeze."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(_printable_lines(message), SpecWarning, stacklevel=level)


def import_extra(module: str, extra: str, file: object = None) -> Any:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        what = "this" if file is None else f"{file}: this format"
        error = MissingExtraError(
            f"{what} needs {module} ({cause}). Install unifreeze's '{extra}' extra."
        )
        error.extra = extra
        raise error from cause


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
