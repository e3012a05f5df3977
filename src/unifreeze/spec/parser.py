"""The parser of rules, role definitions and stack declarations."""

import functools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from unifreeze.errors import SpecSyntaxError
from unifreeze.spec.scanner import Scanner
from unifreeze.spec.selectors import ROLE_NAME, parse_quoted, parse_selectors
from unifreeze.spec.syntax import (
    EVERYTHING,
    FROZEN,
    TRAIN,
    Change,
    Definition,
    Lora,
    Rule,
    Selection,
    Stacked,
    Statement,
)

MAX_BYTES = 2**20

_VERB = re.compile(r"(?:freeze|train|stacked|set)(?![\w-])", re.IGNORECASE | re.ASCII)
_EXCEPT = re.compile(r"except(?![\w-])", re.IGNORECASE | re.ASCII)
_OPTION = re.compile(
    r"(?:as|lr|decay|layerwise|from|until|lora|alpha|inputs)(?![\w-])", re.IGNORECASE | re.ASCII
)
_LORA = re.compile(r"lora(?![\w-])", re.IGNORECASE | re.ASCII)
_AXIS = re.compile(r"axis(?![\w-])", re.IGNORECASE | re.ASCII)
_GROUP = re.compile(r"[\w-]+")
_NUMBER = re.compile(r"[-+]?(?:[0-9](?:_?[0-9])*+\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]+)?")
_FIELDS = {"as": "label", "from": "start", "until": "stop"}
_FORMS = (
    "A rule is 'freeze SELECTORS', 'train SELECTORS [lora RANK [alpha A]] [as GROUP] [lr F] "
    "[decay F | layerwise F] [from STEP] [until STEP]' or 'set SELECTORS [as GROUP] [lr F]'. "
    "Commas separate selectors, and ';' or a new line separates rules."
)


def parse_text(text: str) -> tuple[tuple[Statement, ...], int]:
    """The statements, and how many of the first rules are the entries of a dict."""
    scanner = _scanner(text)
    statements: list[Statement] = []
    entries: tuple[Rule, ...] = ()
    defined: set[str] = set()
    while True:
        scanner.skip(lines=True)
        if not scanner.next:
            return tuple(statements), len(entries)
        if scanner.take(";"):
            continue
        start = scanner.at
        if scanner.next == "{":
            rules = _dict(scanner)
            # After other rules its entries are rules like any, and its `**` undoes those.
            if not any(isinstance(statement, Rule) for statement in statements):
                entries = rules
            statements += rules
        else:
            statements.append(_statement(scanner))
        if isinstance(statement := statements[-1], Definition):
            if statement.name in defined:
                raise scanner.error(f"@{statement.name} is defined twice", start)
            defined.add(statement.name)
        scanner.skip()
        if scanner.next not in ("", "\n", ";"):
            raise scanner.expected("the end of the rule", _FORMS)


def parse_entries(items: Sequence[tuple[Any, Any]]) -> tuple[Rule, ...]:
    """The rules for a dict's items: first the one for `**`, then the others in a fixed order."""
    for selector, label in items:
        if not (isinstance(selector, str) and isinstance(label, str) and label):
            raise SpecSyntaxError(
                f"a dict spec maps selectors to labels such as 'frozen' or 'train', but it has "
                f"{selector!r}: {repr(label)[:80]}. For a tree of masks use Spec.from_mask."
            )
    check_size(sum(len(selector) + len(label) for selector, label in items))
    rules: dict[Selection, Rule] = {}
    for selector, label in items:
        rule = Rule(parse_selection(selector), label if label == FROZEN else _check_group(label))
        if rules.setdefault(rule.selection, rule) != rule:
            raise SpecSyntaxError(f"the dict gives '{rule.selection}' two different labels")
    rest = rules.pop(EVERYTHING, Rule(EVERYTHING, TRAIN))
    return (rest, *sorted(rules.values(), key=lambda rule: str(rule.selection)))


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
        raise SpecSyntaxError(f"a spec may be at most {MAX_BYTES:,} bytes, and this one is longer")


def _check_group(name: str) -> str:
    if name.lower() in (FROZEN, "freeze"):
        raise SpecSyntaxError(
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
    start = scanner.at
    verb = (scanner.match(_VERB) or "").lower()
    if verb == "freeze":
        return _freeze(scanner)
    if verb == "train":
        return _train(scanner)
    if verb == "set":
        return _change(scanner, start)
    if verb == "stacked":
        selectors = parse_selectors(scanner)
        if not scanner.match(_AXIS):
            raise scanner.expected("'axis'", "A stack is declared as 'stacked blocks axis 0'.")
        return Stacked(selectors, _whole_number(scanner, least=-1))
    raise scanner.expected("'train' or 'freeze'", _FORMS)


def _freeze(scanner: Scanner) -> Rule:
    selection, start = _selection(scanner), scanner.at
    if not _LORA.match(scanner.text, start):
        return Rule(selection, FROZEN)
    options = _options(scanner)
    if options.keys() != {"lora"}:
        raise scanner.error("only a 'train' rule takes these words", start, _FORMS)
    return Rule(selection, FROZEN, **options)


def _train(scanner: Scanner) -> Rule:
    selection, start = _selection(scanner), scanner.at
    rule = Rule(selection, **{"label": TRAIN, **_options(scanner)})
    if rule.decay is not None and rule.layerwise is not None:
        raise scanner.error(
            "a rule cannot have both 'decay' and 'layerwise'",
            start,
            "'layerwise' counts depth in the whole model, and 'decay' from the last block that "
            "the rule selects. Keep one.",
        )
    if rule.stop <= rule.start:
        raise scanner.error(
            f"this rule would never run: it starts at step {rule.start} and stops at {rule.stop}",
            start,
            "A rule runs from its 'from', and stops before its 'until'.",
        )
    return rule


def _change(scanner: Scanner, start: int) -> Change:
    may_reach_nothing = scanner.take("?")
    selection, end = _selection(scanner), scanner.at
    options = _options(scanner)
    if not options or options.keys() - {"label", "lr"}:
        raise scanner.error(
            "'set' takes 'as GROUP', 'lr F' or both",
            end,
            "It changes the group or the rate of what trains. For more, write a 'train' rule.",
        )
    span = scanner.since(start)
    return Change(selection, **options, may_reach_nothing=may_reach_nothing, span=span)


def _dict(scanner: Scanner) -> tuple[Rule, ...]:
    decoder = json.JSONDecoder(object_pairs_hook=list, strict=False)
    try:
        items, scanner.at = decoder.raw_decode(scanner.text, scanner.at)
    except (ValueError, RecursionError):
        hint = 'A dict is written as JSON, as in {"**": "frozen", "head": "train"}. ' + _FORMS
        raise scanner.expected("'train' or 'freeze'", hint) from None
    return parse_entries(items)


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
    readers = {"as": _group, "from": _whole_number, "until": _whole_number}
    readers |= {"lora": functools.partial(_whole_number, least=1), "inputs": _axes}
    options: dict[str, Any] = {}
    start = scanner.at
    while word := (scanner.match(_OPTION) or "").lower():
        if (field := _FIELDS.get(word, word)) in options:
            raise scanner.error(f"'{word}' is given twice", scanner.at - len(word))
        options[field] = readers.get(word, _factor)(scanner)
        scanner.skip()
    if "lora" in options:
        rank = options["lora"]
        options["lora"] = Lora(rank, options.pop("alpha", float(rank)), options.pop("inputs", None))
    elif stray := next((word for word in ("alpha", "inputs") if word in options), None):
        raise scanner.error(f"'{stray}' goes with 'lora RANK', which this rule lacks", start)
    return options


def _axes(scanner: Scanner) -> tuple[int, ...]:
    scanner.skip()
    start, axes = scanner.at, []
    while scanner.take("," if axes else "["):
        axes.append(_whole_number(scanner))
        scanner.skip()
    if not (axes and scanner.take("]")) or len(set(axes)) < len(axes):
        raise scanner.error("expected a list of different axes, such as [0, 1]", start)
    return tuple(axes)


def _group(scanner: Scanner) -> str:
    scanner.skip()
    start = scanner.at
    name = parse_quoted(scanner) if scanner.next in ('"', "'") else scanner.match(_GROUP)
    if not name:
        raise scanner.expected("the name of a group")
    try:
        return _check_group(name)
    except SpecSyntaxError as error:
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


def _whole_number(scanner: Scanner, least: int = 0) -> int:
    number, start = _number(scanner)
    if not (least <= number < 2**31 and number.is_integer()):
        raise scanner.error(f"expected a whole number from {least} to {2**31 - 1:,}", start)
    return int(number)
