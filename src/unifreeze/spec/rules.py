"""A whole spec as a value, and the one place that makes it from what users write."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unifreeze.errors import SpecError, SpecSyntaxError, warn
from unifreeze.spec.parser import check_size, parse_entries, parse_text
from unifreeze.spec.syntax import EVERYTHING, FROZEN, TRAIN, Definition, Rule, Selection, Statement

_parse_text = functools.lru_cache(maxsize=64)(parse_text)


@dataclass(frozen=True, eq=False, repr=False)
class Rules:
    """The statements of a spec. `unifreeze.Spec` is the public form of this."""

    statements: tuple[Statement, ...] = ()
    entries: int = 0
    """How many of the first rules are a dict's entries, which have no order and must agree.

    The first of them stands for what the dict does not mention.
    """

    @functools.cached_property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.statements if isinstance(rule, Rule))

    @functools.cached_property
    def definitions(self) -> dict[str, Selection]:
        return {s.name: s.selection for s in self.statements if isinstance(s, Definition)}

    @property
    def default(self) -> str:
        """The label of what no rule matches."""
        return FROZEN if self.rules and self.rules[0].label != FROZEN else TRAIN

    @property
    def groups(self) -> tuple[str, ...]:
        labels = (self.default, *(rule.label for rule in self.rules))
        return tuple(label for label in dict.fromkeys(labels) if label != FROZEN)

    def at(self, step: int) -> "Rules":
        """These rules with what starts after `step` frozen, and no `from` left."""
        reached = int(step)

        def in_force(statement: Statement) -> Statement:
            if not isinstance(statement, Rule):
                return statement
            if statement.start <= reached:
                return replace(statement, start=0)
            return Rule(statement.selection, FROZEN)

        staged = Rules(tuple(map(in_force, self.statements)), self.entries)
        if staged.default == self.default:
            return staged
        return Rules((Rule(EVERYTHING, FROZEN), *staged.statements))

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
        vars(self).update(statements=state["statements"], entries=state.get("entries", 0))


def parse(spec: Any) -> Rules:
    """Read a spec from text, a list of texts, or a dict of `{selector: label}`."""
    if isinstance(spec, Rules):
        return spec
    if isinstance(spec, str):
        return Rules(*_parse_text(spec))
    if isinstance(spec, Mapping):
        entries = parse_entries(list(spec.items()))
        return Rules(entries, len(entries))
    if isinstance(spec, Sequence) and all(isinstance(line, str) for line in spec):
        return parse("\n".join(spec))
    hint = " Read a file with Spec.load(path)." if isinstance(spec, os.PathLike) else ""
    raise SpecError(
        "a spec is a string, a list of strings, a dict of {selector: label}, a Spec or a "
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
