"""A whole spec as a value, and the one place that makes it from what users write."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from unifreeze.errors import SpecError
from unifreeze.spec.parser import check_group, check_size, parse_selection, parse_text
from unifreeze.spec.syntax import EVERYTHING, FROZEN, TRAIN, Definition, Rule, Selection, Statement

_parse_text = functools.lru_cache(maxsize=64)(parse_text)


@dataclass(frozen=True, eq=False, repr=False)
class Rules:
    """The statements of a spec. `unifreeze.Spec` adds the constructors that need a model."""

    statements: tuple[Statement, ...] = ()
    # Set for a dict, whose entries have no order and so must not disagree.
    unordered: bool = False

    @classmethod
    def parse(cls, spec: "str | Sequence[str] | Mapping[str, str] | Rules") -> Self:
        """Read a spec from text, a list of texts, or a dict of `{selector: label}`."""
        if isinstance(spec, Rules):
            return cls(spec.statements, spec.unordered)
        if isinstance(spec, str):
            return cls(_parse_text(spec))
        if isinstance(spec, Mapping):
            return cls(_parse_dict(spec), unordered=True)
        if isinstance(spec, Sequence) and all(isinstance(line, str) for line in spec):
            return cls(_parse_text("\n".join(spec)))
        hint = " Read a file with Spec.load(path)." if isinstance(spec, os.PathLike) else ""
        raise SpecError(
            "a spec is a string, a list of strings, a dict of {selector: label}, a Spec or a "
            f"plan, not {repr(spec)[:80]}.{hint}"
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a spec from a UTF-8 text file."""
        try:
            check_size(os.path.getsize(path))
            return cls.parse(Path(path).read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise SpecError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except SpecError as error:
            raise SpecError(f"{path}: {error}") from None

    def at(self, step: int) -> Self:
        """The spec in force at `step`: what has not started yet is frozen, and no `from` is left.

        `step` is a Python integer. Specs of one stage are equal, so as a static argument of
        `jax.jit` this compiles once per stage.
        """
        reached = int(step)

        def in_force(statement: Statement) -> Statement:
            if not isinstance(statement, Rule):
                return statement
            if statement.start <= reached:
                return replace(statement, start=0)
            return Rule(statement.selection, FROZEN)

        staged = replace(self, statements=tuple(map(in_force, self.statements)))
        if staged.default == self.default:
            return staged
        return replace(self, statements=(Rule(EVERYTHING, FROZEN), *staged.statements))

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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rules) and self.statements == other.statements

    def __hash__(self) -> int:
        return hash(self.statements)

    def __str__(self) -> str:
        lines = [str(statement) for statement in self.statements]
        return ("; " if sum(map(len, lines)) < 80 else "\n").join(lines)

    def __repr__(self) -> str:
        return f"{type(self).__name__}.parse({str(self)!r})"


def _parse_dict(spec: Mapping[str, str]) -> tuple[Rule, ...]:
    for selector, label in spec.items():
        if not (isinstance(selector, str) and isinstance(label, str) and label):
            raise SpecError(
                f"a dict spec maps selectors to labels such as 'frozen' or 'train', but it has "
                f"{selector!r}: {repr(label)[:80]}. For a tree of masks use Spec.from_mask."
            )
    check_size(sum(len(selector) + len(label) for selector, label in spec.items()))
    rules = [
        Rule(parse_selection(selector), label if label == FROZEN else check_group(label))
        for selector, label in sorted(spec.items())
    ]
    rest = [rule for rule in rules if rule.selection == EVERYTHING][:1] or [Rule(EVERYTHING, TRAIN)]
    return (*rest, *(rule for rule in rules if rule is not rest[0]))
