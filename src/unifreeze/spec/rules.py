"""A whole spec as a value, and the one place that makes it from what users write."""

import functools
import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from unifreeze.errors import SpecError, SpecSyntaxError, warn
from unifreeze.spec.parser import check_size, parse_entries, parse_text
from unifreeze.spec.syntax import (
    EVERYTHING,
    FROZEN,
    TRAIN,
    Change,
    Definition,
    Rule,
    Selection,
    Statement,
)

_parse_text = functools.lru_cache(maxsize=64)(parse_text)


@runtime_checkable
class DictLike(Protocol):
    """A mapping, or a config object that acts as one, such as an `ml_collections.ConfigDict`."""

    def items(self) -> Iterable[tuple[Any, Any]]: ...


@dataclass(frozen=True, eq=False, repr=False)
class Rules:
    """The statements of a spec. `unifreeze.Spec` is the public form of this."""

    statements: tuple[Statement, ...] = ()
    entries: int = 0
    """How many of the first rules are a dict's entries, which have no order and must agree.

    The first of them stands for what the dict does not mention.
    """
    idle_groups: tuple[str, ...] = ()
    """The groups that `at` has left out. They are no part of the spec's text or of its value."""

    @functools.cached_property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.statements if isinstance(rule, Rule))

    @functools.cached_property
    def changes(self) -> tuple[Change, ...]:
        return tuple(line for line in self.statements if isinstance(line, Change))

    @functools.cached_property
    def definitions(self) -> dict[str, Selection]:
        return {s.name: s.selection for s in self.statements if isinstance(s, Definition)}

    @property
    def default(self) -> str:
        """The label of what no rule matches."""
        return FROZEN if self.rules and self.rules[0].label != FROZEN else TRAIN

    @property
    def groups(self) -> tuple[str, ...]:
        lines = (line for line in self.statements if isinstance(line, Rule | Change))
        labels = dict.fromkeys([self.default, *(line.label for line in lines)])
        return tuple(label for label in labels if label not in (FROZEN, None))

    def at(self, step: int) -> "Rules":
        """These rules with what does not run at `step` frozen, and no `from` or `until` left."""
        reached, has_frozen = int(step), False
        statements: list[Statement] = []
        for line in self.statements:
            if isinstance(line, Rule) and line.stage.runs_at(reached):
                line = replace(line, start=0, stop=math.inf)
            elif isinstance(line, Rule):
                line, has_frozen = Rule(line.selection, FROZEN, lora=line.lora), True
            elif isinstance(line, Change) and has_frozen:
                line = replace(line, may_reach_nothing=True)
            statements.append(line)
        staged = Rules(tuple(statements), self.entries)
        if staged.default != self.default:
            staged = Rules((Rule(EVERYTHING, FROZEN), *statements))
        idle = (group for group in (*self.groups, *self.idle_groups) if group not in staged.groups)
        return replace(staged, idle_groups=tuple(idle))

    def lines(self) -> list[str]:
        """The text of each statement. The entries of a dict make one line, a JSON object."""
        lines = [str(statement) for statement in self.statements]
        if entries := self.rules[: self.entries]:
            labels = {str(rule.selection): rule.label for rule in entries}
            first = self.statements.index(entries[0])
            lines[first : first + len(entries)] = [json.dumps(labels, ensure_ascii=False)]
        return lines

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rules):
            return False
        return (self.statements, self.entries) == (other.statements, other.entries)

    def __hash__(self) -> int:
        return hash(self.statements)

    def __str__(self) -> str:
        lines = self.lines()
        return ("; " if sum(map(len, lines)) < 80 else "\n").join(lines)

    def __repr__(self) -> str:
        return f"{type(self).__name__}.parse({str(self)!r})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1 pickled a flag, `unordered`, for a spec that was a dict.
        if state.get("unordered"):
            state = vars(parse({str(rule.selection): rule.label for rule in state["statements"]}))
        vars(self).update(
            statements=state["statements"],
            entries=state.get("entries", 0),
            idle_groups=state.get("idle_groups", ()),
        )


def parse(spec: Any) -> Rules:
    """Read a spec from text, a list of texts and specs, or a dict of `{selector: label}`."""
    if isinstance(spec, Rules):
        return spec
    if isinstance(spec, str):
        return Rules(*_parse_text(spec))
    if isinstance(spec, DictLike):
        entries = parse_entries(list(spec.items()))
        return Rules(entries, len(entries))
    if isinstance(spec, Sequence) and all(isinstance(part, str | Rules) for part in spec):
        idle = (group for part in spec if isinstance(part, Rules) for group in part.idle_groups)
        return replace(parse("\n".join(map(str, spec))), idle_groups=tuple(idle))
    hint = " Read a file with Spec.load(path)." if isinstance(spec, os.PathLike) else ""
    raise SpecError(
        "a spec is a string, a list of strings or Specs, a dict of {selector: label}, a Spec or a "
        f"plan, not {repr(spec)[:80]}.{hint}"
    )


def load(path: str | os.PathLike[str]) -> Rules:
    """Read a spec from a UTF-8 text file."""
    try:
        check_size(os.path.getsize(path))
        rules = parse(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SpecSyntaxError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except SpecSyntaxError as error:
        raise SpecSyntaxError(f"{path}: {error}") from None
    if not rules.rules:
        warn(f"{path} has no rules, so everything trains. If that is meant, write 'train **'.")
    return rules
