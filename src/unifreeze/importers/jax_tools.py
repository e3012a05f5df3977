"""The freeze settings of big_vision, Octo, MaxText and apax."""

import ast
import contextlib
import fnmatch
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from unifreeze.errors import SpecError, warn
from unifreeze.importers.names import Named, linen_names
from unifreeze.importers.patterns import Pattern, regex, texts
from unifreeze.regions.intervals import Cuts
from unifreeze.spec.syntax import FROZEN, TRAIN
from unifreeze.text import quoted
from unifreeze.view.outline import Outline


class TrainedSlice(NamedTuple):
    """Elements that a setting trains. All others are frozen."""

    leaf: int
    cuts: Cuts = ()
    group: str = TRAIN


def big_vision(setting: Any, outline: Outline) -> list[TrainedSlice]:
    schedule = _schedule(setting)
    names = linen_names(outline.view, "/")
    winners: dict[Named, int] = {}
    for position, (text, _) in enumerate(schedule):
        hint = "big_vision's patterns must match the whole path, which has no 'params/'."
        caught = Pattern(text, regex(text).fullmatch, hint).catch(names)
        if caught and text != ".*" and all(named in winners for named in caught):
            warn(f"{text!r} decides nothing: earlier patterns match all that it does.")
        for named in caught:
            winners.setdefault(named, position)
    if uncovered := [named.name for named in names if named not in winners]:
        raise SpecError(
            f"big_vision's schedule must cover every parameter, and nothing matches "
            f"{quoted(uncovered)}. End it with ('.*', None) to freeze the rest."
        )
    values = [value for _, value in schedule]
    groups = [FROZEN if value is None else f"schedule_{values.index(value)}" for value in values]
    if len(set(groups) - {FROZEN}) == 1:
        groups = [FROZEN if group == FROZEN else TRAIN for group in groups]
    return [
        TrainedSlice(named.leaf, group=groups[position])
        for named, position in winners.items()
        if groups[position] != FROZEN
    ]


def octo(setting: Any, outline: Outline) -> list[TrainedSlice]:
    hint = "Octo's patterns must match the whole path: a module's name needs * around it."
    patterns = [
        Pattern(text, regex(text, fnmatch.translate(text)).match, hint)
        for text in texts(setting, "frozen_keys")
    ]
    return _all_but(patterns, linen_names(outline.view, "."))


def maxtext(setting: Any, outline: Outline) -> list[TrainedSlice]:
    if isinstance(setting, str):
        setting = _from_command_line(setting)
    names = linen_names(outline.view, "/", prefix=None)
    patterns = [Pattern(x, regex(x).search) for x in texts(setting, "trainable_parameters_mask")]
    caught = [named for pattern in patterns for named in pattern.catch(names)]
    return [TrainedSlice(named.leaf) for named in (caught if patterns else names)]


def apax(setting: Any, outline: Outline) -> list[TrainedSlice]:
    patterns = [
        Pattern(text, re.compile(re.escape(text)).search, "apax looks for plain text in the path.")
        for text in texts(setting, "freeze_layers")
    ]
    return _all_but(patterns, linen_names(outline.view, "/", prefix=("params",)))


def _all_but(patterns: list[Pattern], names: list[Named]) -> list[TrainedSlice]:
    frozen = {named for pattern in patterns for named in pattern.catch(names)}
    return [TrainedSlice(named.leaf) for named in names if named not in frozen]


def _schedule(setting: Any) -> list[tuple[str, Any]]:
    if not isinstance(setting, (list, tuple)):
        if not (setting is None or isinstance(setting, Mapping) or hasattr(setting, "keys")):
            raise SpecError(f"schedule is a list of (regex, value) pairs, not {repr(setting)[:80]}")
        if setting is not None and any(set(str(key)) & set("*/") for key in setting):
            raise SpecError(
                "big_vision reads a dict as one schedule for all parameters, but this one's keys "
                "look like patterns. Write a list of (regex, value) pairs."
            )
        return [(".*", setting)]
    for pair in setting:
        if not (isinstance(pair, (list, tuple)) and len(pair) == 2 and isinstance(pair[0], str)):
            raise SpecError(f"schedule holds (regex, value) pairs, not {repr(pair)[:80]}")
        if pair[0].startswith("/"):
            raise SpecError(f"big_vision refuses {pair[0]!r}: its paths never start with '/'")
        if isinstance(pair[1], str) and pair[1].lower() in ("none", "null"):
            raise SpecError(
                f"the value for {pair[0]!r} is the text {pair[1]!r}, which would train. "
                "To freeze, write None in Python and null in YAML or JSON."
            )
    return [(text, value) for text, value in setting]


def _from_command_line(text: str) -> Any:
    """MaxText reads a string as a Python list if it is one, and else as one pattern."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.strip().startswith(("[", "(")):
            value = ast.literal_eval(text.strip())
            return value if isinstance(value, (list, tuple)) else [str(value)]
    return [text]
