"""Warnings about specs that are valid, but seldom mean what their author meant."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from unifreeze.planning.cursor import NoMatch, Refusal
from unifreeze.planning.roles import BUILT_IN
from unifreeze.planning.select import Matcher
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import (
    TRAIN,
    Bound,
    Choice,
    Deep,
    Index,
    Item,
    Name,
    Positions,
    Selector,
    Slice,
    Step,
)

_LOOKS_ABSOLUTE = 1e-3


def in_text(rules: Rules) -> Iterator[str]:
    """What shows without a model."""
    if rules.entries > 1 and all(r.label == TRAIN for r in rules.rules):
        yield (
            "what a dict spec does not mention trains, so this one trains everything. Add "
            "'**': 'frozen' to train only what it names."
        )
    mentions = Counter(re.findall(r"@([\w-]+)", str(rules)) if rules.definitions else ())
    for name in rules.definitions:
        unused = mentions[name] == 1 and name not in BUILT_IN
        if unused and (close := difflib.get_close_matches(name[:64], BUILT_IN, 1, 0.85)):
            yield f"@{name} is defined and never used. Did you mean to correct @{close[0]}?"
    for rule in (*rules.rules, *rules.changes):
        # A factor with many digits was computed, and is nobody's learning rate.
        if rule.lr and rule.lr <= _LOOKS_ABSOLUTE and float(f"{rule.lr:.3g}") == rule.lr:
            yield (
                f"in '{rule}', 'lr' multiplies the optimizer's learning rate; it does not set it. "
                "To set one, write 'as NAME' and give that group an optimizer of its own."
            )
        for selector in (*rule.selection.selectors, *rule.selection.excepted):
            items = (i for step in selector.steps if isinstance(step, Index) for i in step.items)
            if any(map(_runs_backwards, items)):
                yield (
                    f"'{selector}' selects nothing, because its slice stops before it starts. "
                    "The last two are [-2:]."
                )


def _runs_backwards(item: Item) -> bool:
    if not isinstance(item, Slice) or item.start is None or item.stop is None or item.step < 0:
        return False
    start, stop = item.start, item.stop
    if start.from_end != stop.from_end:
        return stop == Bound(0) and start.count > 0
    return start.count < stop.count if start.from_end else start.count > stop.count


def list_in_brackets(matcher: Matcher, selector: Selector) -> Iterator[str]:
    """`weight[3, 7]` is row 3 and column 7, where its author may have meant two rows."""
    for index in _final_brackets(selector.steps):
        if not index.looks_like_a_list:
            continue
        positions = Positions(tuple(item for item in index.items if isinstance(item, Bound)))
        listed, as_slices = (
            replace(selector, steps=_with_brackets(selector.steps, index, Index(items)))
            for items in ((positions,), index.items)
        )
        note = f"in '{selector}', each number of {index} counts another axis; it is no list."
        if _count(matcher, listed):
            note += f" For several positions on one axis, write '{listed}'."
        yield f"{note} To keep what it selects now, write '{as_slices}'."


def _final_brackets(steps: tuple[Step, ...]) -> Iterator[Index]:
    if isinstance(last := steps[-1], Index):
        yield last
    for option in last.options if isinstance(last, Choice) else ():
        yield from _final_brackets(option)


def _with_brackets(steps: tuple[Step, ...], old: Index, new: Index) -> tuple[Step, ...]:
    last = steps[-1]
    if isinstance(last, Choice):
        last = Choice(tuple(_with_brackets(option, old, new) for option in last.options))
    return (*steps[:-1], new if last is old else last)


def _count(matcher: Matcher, selector: Selector) -> int:
    try:
        return len(matcher.leaves(selector))
    except (NoMatch, Refusal):
        return 0


def shallow_star(matcher: Matcher, selector: Selector, matched: int) -> Iterator[str]:
    """In a shell or `fnmatch`, the star of `*.bias` and `*norm*` reaches any depth."""
    first, *rest = steps = selector.steps
    if not (matched and isinstance(first, Name) and first.is_glob and first.text[0] == "*"):
        return
    if not all(isinstance(step, Name) for step in steps) or (first.text == "*" and not rest):
        return
    deep = Selector((Deep(), *(rest if first.text == "*" else steps)))
    if (everywhere := _count(matcher, deep)) > matched:
        yield (
            f"'*' stays within one segment, so '{selector}' matches {matched} of the {everywhere} "
            f"leaves that '{deep}' would. Write that for any depth, or name the layers you mean."
        )
