"""The parser of rules, role definitions and stack declarations."""

import math
import re
from typing import Any

from unifreeze.errors import SpecError
from unifreeze.spec.scanner import Scanner
from unifreeze.spec.selectors import ROLE_NAME, parse_quoted, parse_selectors
from unifreeze.spec.syntax import (
    FROZEN,
    TRAIN,
    Definition,
    Rule,
    Selection,
    Stacked,
    Statement,
)

MAX_BYTES = 2**20

_VERB = re.compile(r"(?:freeze|train|stacked)(?![\w-])", re.IGNORECASE | re.ASCII)
_EXCEPT = re.compile(r"except(?![\w-])", re.IGNORECASE | re.ASCII)
_OPTION = re.compile(r"(?:as|lr|decay|from)(?![\w-])", re.IGNORECASE | re.ASCII)
_AXIS = re.compile(r"axis(?![\w-])", re.IGNORECASE | re.ASCII)
_GROUP = re.compile(r"[\w-]+")
_NUMBER = re.compile(r"[-+]?(?:[0-9](?:_?[0-9])*+\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]+)?")
_FIELDS = {"as": "label", "lr": "lr", "decay": "decay", "from": "start"}
_FORMS = (
    "A rule is 'freeze SELECTORS' or 'train SELECTORS [as GROUP] [lr F] [decay F] [from STEP]'. "
    "Commas separate selectors, and ';' or a new line separates rules."
)


def parse_text(text: str) -> tuple[Statement, ...]:
    scanner = _scanner(text)
    statements: list[Statement] = []
    defined: set[str] = set()
    while True:
        scanner.skip(lines=True)
        if not scanner.next:
            return tuple(statements)
        if scanner.take(";"):
            continue
        start = scanner.at
        statements.append(statement := _statement(scanner))
        if isinstance(statement, Definition):
            if statement.name in defined:
                raise scanner.error(f"@{statement.name} is defined twice", start)
            defined.add(statement.name)
        scanner.skip()
        if scanner.next not in ("", "\n", ";"):
            raise scanner.expected("the end of the rule", _FORMS)


def parse_selection(text: str) -> Selection:
    """`SELECTORS [except SELECTORS]` with nothing around it."""
    scanner = _scanner(text)
    scanner.skip(lines=True)
    selection = _selection(scanner)
    scanner.skip(lines=True)
    if scanner.next:
        raise scanner.expected("',' or the end", "Only selectors go here, not a whole rule.")
    return selection


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise SpecError(f"a spec may be at most {MAX_BYTES:,} bytes, and this one is longer")


def check_group(name: str) -> str:
    if name.lower() in (FROZEN, "freeze"):
        raise SpecError(
            f"{name!r} cannot name a group that trains. To freeze, write a 'freeze' rule, "
            f"or in a dict the label {FROZEN!r}."
        )
    return name


def _scanner(text: str) -> Scanner:
    check_size(len(text[: MAX_BYTES + 1].encode(errors="replace")))
    return Scanner(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def _statement(scanner: Scanner) -> Statement:
    if scanner.next == "@":
        return _definition(scanner)
    verb = (scanner.match(_VERB) or "").lower()
    if verb == "freeze":
        return Rule(_selection(scanner), FROZEN)
    if verb == "train":
        return Rule(_selection(scanner), **{"label": TRAIN, **_options(scanner)})
    if verb == "stacked":
        selectors = parse_selectors(scanner)
        if not scanner.match(_AXIS):
            raise scanner.expected("'axis'", "A stack is declared as 'stacked blocks axis 0'.")
        return Stacked(selectors, _whole_number(scanner))
    raise scanner.expected("'train' or 'freeze'", _FORMS)


def _definition(scanner: Scanner) -> Definition:
    start = scanner.at
    scanner.take("@")
    name = scanner.match(ROLE_NAME)
    span = scanner.since(start)
    scanner.skip()
    if name is None or not scanner.take("="):
        raise scanner.error(
            "expected 'train' or 'freeze' before this selector",
            start,
            "A line that starts with '@' defines a role, as in '@head = pooler, classifier'.",
        )
    return Definition(name.lower(), _selection(scanner), span=span)


def _selection(scanner: Scanner) -> Selection:
    selectors = parse_selectors(scanner)
    return Selection(selectors, parse_selectors(scanner) if scanner.match(_EXCEPT) else ())


def _options(scanner: Scanner) -> dict[str, Any]:
    readers = {"as": _group, "lr": _factor, "decay": _factor, "from": _whole_number}
    options: dict[str, Any] = {}
    while word := (scanner.match(_OPTION) or "").lower():
        if _FIELDS[word] in options:
            raise scanner.error(f"'{word}' is given twice", scanner.at - len(word))
        options[_FIELDS[word]] = readers[word](scanner)
        scanner.skip()
    return options


def _group(scanner: Scanner) -> str:
    scanner.skip()
    start = scanner.at
    name = parse_quoted(scanner) if scanner.next in ('"', "'") else scanner.match(_GROUP)
    if not name:
        raise scanner.expected("the name of a group")
    try:
        return check_group(name)
    except SpecError as error:
        raise scanner.error("bad name for a group", start, str(error)) from None


def _number(scanner: Scanner) -> tuple[float, int]:
    scanner.skip()
    start = scanner.at
    text = scanner.match(_NUMBER)
    if text is None:
        raise scanner.expected("a number")
    return float(text), start


def _factor(scanner: Scanner) -> float:
    factor, start = _number(scanner)
    if not 0 < factor < math.inf:
        raise scanner.error(
            "a factor must be finite and above 0", start, "What should not move, freeze."
        )
    return factor


def _whole_number(scanner: Scanner) -> int:
    number, start = _number(scanner)
    if not (0 <= number < 2**31 and number.is_integer()):
        raise scanner.error(f"expected a whole number from 0 to {2**31 - 1:,}", start)
    return int(number)
