"""Other tools' patterns, and warnings about those that do not do what they seem to."""

import difflib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from unifreeze.errors import SpecError, warn
from unifreeze.importers.names import Named
from unifreeze.text import quoted

_LONG_NUMBER = re.compile(r"[0-9]{2,}")
_SEPARATORS = "./"


class Pattern(NamedTuple):
    text: str
    """As the user wrote it."""
    match: Callable[[str], re.Match[str] | None]
    hint: str = ""
    """The likeliest reason for it to match nothing."""

    def catch(self, names: Sequence[Named]) -> list[Named]:
        """What it matches, with a warning if that is nothing or more than it seems."""
        matches = {named: found for named in names if (found := self.match(named.name))}
        if not matches:
            spelt = [named.name for named in names]
            near = difflib.get_close_matches(self.text, spelt[:2000], 1, 0.0)[0]
            warn(f"{self.text!r} matches nothing. Paths look like {near!r}. {self.hint}".strip())
        elif extra := self._surprises(list(matches.values())):
            warn(f"{self.text!r} also catches {quoted(extra)}, by part of a name or number.")
        return list(matches)

    def _surprises(self, matches: list[re.Match[str]]) -> list[str]:
        # One that never fits a whole segment, as `norm` in `layer_norm`, is meant to fit parts.
        fits_segments = any(map(_is_whole, matches))
        return [
            found.string
            for found in matches
            if (fits_segments and not _is_whole(found)) or self._cuts_a_number(found.string)
        ]

    def _cuts_a_number(self, name: str) -> bool:
        """Whether it picks `name` by some of a number's digits and overlooks the others."""
        for number in _LONG_NUMBER.finditer(name):
            digits = number.group()

            def fits(text: str, number: re.Match[str] = number) -> bool:
                return bool(self.match(name[: number.start()] + text + name[number.end() :]))

            parts = [(digits[:i], digits[:i] + "#") for i in range(1, len(digits))]
            parts += [(digits[i:], "#" + digits[i:]) for i in range(1, len(digits))]
            overlooks = any(fits(part) and fits(spoilt) for part, spoilt in parts)
            if overlooks and not all(map(fits, "0123456789")):
                return True
        return False


def regex(text: str, source: str | None = None) -> re.Pattern[str]:
    """`source`, which the tool makes out of the user's `text`, compiled."""
    try:
        return re.compile(text if source is None else source)
    except (re.error, OverflowError, RecursionError) as error:
        hint = " This tool takes regular expressions, not globs." if text.startswith("*") else ""
        raise SpecError(f"{text!r} is not a regular expression: {error}.{hint}") from None


def texts(setting: Any, key: str) -> list[str]:
    """A setting that is a list of patterns. `None` is the empty one."""
    if setting is None:
        return []
    if not isinstance(setting, Sequence) or isinstance(setting, (str, bytes)):
        raise SpecError(f"{key} is a list of strings, not {repr(setting)[:80]}. Put it in [ ].")
    for item in setting:
        if not isinstance(item, str):
            raise SpecError(f"{key} holds {repr(item)[:80]}, which is no string. Put it in quotes.")
    return list(setting)


def _is_whole(found: re.Match[str]) -> bool:
    """Whether both ends of the match touch a separator or an end of the path."""
    padded = f"/{found.string}/"
    return all(padded[i] in _SEPARATORS or padded[i + 1] in _SEPARATORS for i in found.span())
