"""A position in the text of a spec, and the errors that point at it."""

import re
import unicodedata

from unifreeze.errors import SpecSyntaxError
from unifreeze.spec.syntax import Span

_BLANKS = re.compile(r"[^\S\n]*(?:#[^\n]*)?")
_BLANK_LINES = re.compile(r"(?:\s|#[^\n]*)*+")
_TOKEN = re.compile(r"\w{1,40}|.", re.DOTALL)


class Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    @property
    def next(self) -> str:
        return self.text[self.at : self.at + 1]

    def match(self, pattern: re.Pattern[str]) -> str | None:
        found = pattern.match(self.text, self.at)
        if found is None:
            return None
        self.at = found.end()
        return found.group()

    def take(self, text: str) -> bool:
        found = self.text.startswith(text, self.at)
        self.at += len(text) if found else 0
        return found

    def skip(self, *, lines: bool = False) -> None:
        self.match(_BLANK_LINES if lines else _BLANKS)

    def since(self, start: int) -> Span:
        return Span(self.text, start, self.at)

    def error(self, problem: str, start: int, hint: str = "") -> SpecSyntaxError:
        span = self.since(start)
        where = f"(line {span.line}, column {span.column})"
        return SpecSyntaxError(f"{problem} {where}\n{span.underlined()}\n{hint}".rstrip())

    def expected(self, what: str, hint: str = "") -> SpecSyntaxError:
        start = self.at
        token = self.match(_TOKEN)
        if token in (None, "\n"):
            found = "the end of the line"
        elif len(token) == 1 and not token.isascii():
            found = f"{token!r} ({unicodedata.name(token, 'unnamed character').lower()})"
        else:
            found = repr(token)
        return self.error(f"expected {what}, found {found}", start, hint)
