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

_MAXTEXT_MASK = "trainable_parameters_mask"
_MAXTEXT_ENCODERS = {
    "freeze_vision_encoder_params": "vision_encoder",
    "freeze_audio_encoder_params": "audio_encoder",
}
MAXTEXT_DEFAULTS = {_MAXTEXT_MASK: None, **dict.fromkeys(_MAXTEXT_ENCODERS, True)}
_PROJECTOR = re.compile(r"projector|embedder", re.IGNORECASE)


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
    options = _maxtext_options(setting)
    mask = options[_MAXTEXT_MASK]
    mask = _from_command_line(mask) if isinstance(mask, str) else mask
    names = linen_names(outline.view, "/", prefix=None)
    held = {
        named: key
        for key, encoder in _MAXTEXT_ENCODERS.items()
        for named in names
        if options[key] and _is_before_projector(named.name.split("/"), encoder)
    }
    patterns = [Pattern(text, regex(text).search) for text in texts(mask, _MAXTEXT_MASK)]
    chosen = [] if patterns else list(names)
    for pattern in patterns:
        chosen += (caught := pattern.catch(names))
        if caught and all(named in held for named in caught):
            key = held[caught[0]]
            warn(f"{pattern.text!r} trains nothing, because {key} is true. Set that to false.")
    return [TrainedSlice(named.leaf) for named in chosen if named not in held]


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


def _maxtext_options(setting: Any) -> dict[str, Any]:
    given = setting if isinstance(setting, Mapping) else {_MAXTEXT_MASK: setting}
    for key, value in given.items():
        if key not in MAXTEXT_DEFAULTS:
            raise SpecError(f"{key!r} is none of {', '.join(MAXTEXT_DEFAULTS)}")
        if key in _MAXTEXT_ENCODERS and type(value) is not bool:
            raise SpecError(f"{key} is true or false, not {repr(value)[:80]}")
    return {**MAXTEXT_DEFAULTS, **given}


def _is_before_projector(keys: list[str], encoder: str) -> bool:
    """MaxText's encoder holds a tower and a projector, and gradients stop between the two."""
    if encoder not in keys[:-1]:
        return False
    return not _PROJECTOR.search(keys[keys.index(encoder) + 1])


def _from_command_line(text: str) -> Any:
    """MaxText reads a string as a Python list if it is one, and else as one pattern."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text.strip().startswith(("[", "(")):
            value = ast.literal_eval(text.strip())
            return value if isinstance(value, (list, tuple)) else [str(value)]
    return [text]
