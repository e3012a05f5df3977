"""Checkpoints and specs as the command line names them."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from unifreeze.cli.outcome import Exit, Failure
from unifreeze.errors import SpecError, warn
from unifreeze.spec.rules import Rules, load, parse
from unifreeze.weights.files import read_checkpoint, saved_spec


def checkpoint(path: str) -> dict[str, Any]:
    require_file(path)
    return read_checkpoint(path)


def whole_model(path: str) -> dict[str, Any]:
    """A checkpoint that is to stand for a model."""
    tree = checkpoint(path)
    if saved_spec(path) is not None:
        warn(
            f"{path} was written by save and holds only what trained, so positions and counts in "
            "it are not the model's. Pass its base."
        )
    return tree


def require_file(path: str) -> None:
    if not os.path.exists(path):
        hint = " The checkpoint and the spec may be swapped." if _has_rules(path) else ""
        raise Failure(Exit.FILE, f"there is no file or folder {path!r}.{hint}")


def renames(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    if len(rename := dict(pairs)) < len(pairs):
        raise Failure(Exit.USAGE, "--rename gives one source path twice")
    return rename


def spec(argument: str) -> Rules:
    """Every rule has a space in it, so one word is a path. What could be either is refused."""
    if os.path.exists(argument):
        if _has_rules(argument):
            raise Failure(
                Exit.USAGE,
                f"{argument!r} is both a spec and a file. Put ./ before it for the file, "
                "or ; after it for the text.",
            )
        return _load(argument)
    if len(argument.split()) == 1 and not _has_rules(argument):
        raise Failure(
            Exit.FILE,
            f"there is no spec file {argument!r}. As text, a spec is in quotes and starts with "
            "'train' or 'freeze'.",
        )
    rules = parse(argument)
    if not rules.rules:
        warn("the spec has no rules, so everything trains.")
    return rules


def _has_rules(text: str) -> bool:
    with contextlib.suppress(SpecError):
        return (len(text.split()) > 1 or text.startswith("{")) and bool(parse(text).rules)
    return False


def _load(path: str) -> Rules:
    try:
        return load(path)
    except OSError as error:
        raise Failure(Exit.FILE, f"{path}: cannot read it: {error.strerror}") from None
