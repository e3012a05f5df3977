"""What a spec is made of. Every value prints as the text that parses back to it."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FROZEN = "frozen"
TRAIN = "train"

WORD = re.compile(r"[\w*-]+")
_LONG_LIST = re.compile(r"(\[(?:-?[0-9]+, ){4})(?:-?[0-9]+, ){4,}+(-?[0-9]+\])")


class Span(NamedTuple):
    """Where something stands in the text of a spec."""

    text: str
    start: int
    stop: int

    @property
    def line(self) -> int:
        return self.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.text.rfind("\n", 0, self.start)

    def underlined(self) -> str:
        """The line, or the part of it nearby, with carets under the span."""
        first = max(self.start - self.column + 1, self.start - 70)
        shown = self.text[first : self.start + 90].split("\n")[0]
        shown = "".join(char if char.isprintable() else " " for char in shown)
        width = max(1, min(self.stop - self.start, len(shown) - (self.start - first)))
        return f"    {shown}\n    {' ' * (self.start - first)}{'^' * width}"


@dataclass(frozen=True)
class _Placed:
    span: Span | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Name(_Placed):
    """One segment. Unless it is `exact`, a `*` in it stands for any text."""

    text: str
    exact: bool = False

    @classmethod
    def literal(cls, text: str) -> "Name":
        """The plainest spelling of the segment `text`."""
        return cls(text, exact="*" in text or not WORD.fullmatch(text))

    @property
    def is_glob(self) -> bool:
        return "*" in self.text and not self.exact

    def matches(self, *texts: str) -> bool:
        """Whether it stands for any of `texts`."""
        if self.is_glob:
            return any(_matches_glob(self.text, text) for text in texts)
        return self.text in texts

    def __str__(self) -> str:
        if not self.exact:
            return self.text
        text = json.dumps(self.text, ensure_ascii=False)
        return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


@dataclass(frozen=True)
class Deep(_Placed):
    def __str__(self) -> str:
        return "**"


@dataclass(frozen=True)
class Role(_Placed):
    name: str

    def __str__(self) -> str:
        return f"@{self.name}"


@dataclass(frozen=True)
class Regex(_Placed):
    pattern: str

    def __str__(self) -> str:
        return f're"{self.pattern}"'


@dataclass(frozen=True)
class Choice(_Placed):
    options: "tuple[tuple[Step, ...], ...]"

    def __str__(self) -> str:
        return "{" + ",".join(map(_steps_text, self.options)) + "}"


class Bound(NamedTuple):
    """A number in brackets. The sign is kept apart because `-0` means the end."""

    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    from_end: bool = False

    def __str__(self) -> str:
        return f"-{self.count}" if self.from_end else str(self.count)


class Slice(NamedTuple):
    start: Bound | None = None
    stop: Bound | None = None
    step: int = 1

    def __str__(self) -> str:
        start, stop = ("" if end is None else str(end) for end in (self.start, self.stop))
        return f"{start}:{stop}" + ("" if self.step == 1 else f":{self.step}")


@dataclass(frozen=True)
class Positions:
    """A list in brackets. It is a set, so it is kept in one order and without repeats."""

    bounds: tuple[Bound, ...]

    def __post_init__(self) -> None:
        ordered = sorted(set(self.bounds), key=lambda bound: (bound.from_end, int(str(bound))))
        object.__setattr__(self, "bounds", tuple(ordered))

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.bounds))}]"


Item = Bound | Slice | Positions
"""What brackets take of one axis."""


@dataclass(frozen=True)
class Index(_Placed):
    """Brackets. Those that a program makes, which have no span, never look like a list."""

    items: tuple[Item, ...]

    def __post_init__(self) -> None:
        if self.span is None and self.looks_like_a_list:
            object.__setattr__(self, "items", tuple(map(_as_slice, self.items)))

    @property
    def looks_like_a_list(self) -> bool:
        """Whether, like `[3, 7]`, it could be taken for several positions on one axis."""
        return len(set(self.items)) > 1 and all(isinstance(item, Bound) for item in self.items)

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.items))}]"


Step = Name | Deep | Role | Regex | Choice | Index


@dataclass(frozen=True)
class Selector(_Placed):
    steps: tuple[Step, ...]
    optional: bool = False

    def __str__(self) -> str:
        return _steps_text(self.steps) + ("?" if self.optional else "")


@dataclass(frozen=True)
class Selection:
    selectors: tuple[Selector, ...]
    excepted: tuple[Selector, ...] = ()

    def __str__(self) -> str:
        lists = (", ".join(map(str, part)) for part in (self.selectors, self.excepted) if part)
        return " except ".join(lists)


EVERYTHING = Selection((Selector((Deep(),)),))


class Stage(NamedTuple):
    """The steps in which a rule runs: from `start`, and before `stop`."""

    start: int = 0
    stop: float = math.inf

    @property
    def ends(self) -> bool:
        return self.stop != math.inf

    def runs_at(self, step: Any) -> Any:
        """Whether it runs at `step`, which may be a traced array."""
        return (step >= self.start) & (step < self.stop) if self.ends else step >= self.start

    @property
    def in_words(self) -> str:
        """For a sentence, as in `from step 5`."""
        return str(self).replace(" ", " step ", 1)

    def __str__(self) -> str:
        words = [f"from {self.start}"] if self.start else []
        return " ".join([*words, f"until {self.stop}"] if self.ends else words)


ALWAYS = Stage()


class Lora(NamedTuple):
    """`lora RANK [alpha A] [inputs [AXES]]`"""

    rank: int
    alpha: float
    inputs: tuple[int, ...] | None = None

    def __str__(self) -> str:
        words = [f"lora {self.rank}"]
        if self.alpha != self.rank:
            words.append(f"alpha {self.alpha!r}".removesuffix(".0"))
        if self.inputs is not None:
            words.append(f"inputs {list(self.inputs)}")
        return " ".join(words)


@dataclass(frozen=True)
class Rule:
    """A `train` or `freeze` line. Users pickle it, so a new field needs a default."""

    selection: Selection
    label: str
    lr: float = 1.0
    decay: float | None = None
    start: int = 0
    stop: float = math.inf
    layerwise: float | None = None
    lora: Lora | None = None
    """With it the rule matches only matrices. A `freeze` rule that has it adds no adapter."""

    @property
    def stage(self) -> Stage:
        return Stage(self.start, self.stop)

    def __str__(self) -> str:
        words = ["freeze" if self.label == FROZEN else "train", str(self.selection)]
        if self.lora is not None:
            words.append(str(self.lora))
        if self.label not in (FROZEN, TRAIN):
            words += ["as", str(Name.literal(self.label))]
        if self.lr != 1:
            words += ["lr", repr(self.lr)]
        if self.decay is not None:
            words += ["decay", repr(self.decay)]
        if self.layerwise is not None:
            words += ["layerwise", repr(self.layerwise)]
        if self.stage != ALWAYS:
            words.append(str(self.stage))
        return " ".join(words)


@dataclass(frozen=True)
class Change(_Placed):
    """`set SELECTORS [as GROUP] [lr F]`. What is `None` stays as it is."""

    selection: Selection
    label: str | None = None
    lr: float | None = None
    may_reach_nothing: bool = False
    """Whether it is written `set?`, and so is no error if all that it selects is frozen."""

    def __str__(self) -> str:
        words = ["set?" if self.may_reach_nothing else "set", str(self.selection)]
        if self.label is not None:
            words += ["as", str(Name.literal(self.label))]
        if self.lr is not None:
            words += ["lr", repr(self.lr)]
        return " ".join(words)


@dataclass(frozen=True)
class Definition(_Placed):
    """`@name = SELECTORS`"""

    name: str
    selection: Selection

    def __str__(self) -> str:
        return f"@{self.name} = {self.selection}"


@dataclass(frozen=True)
class Stacked:
    """`stacked SELECTORS axis N`"""

    selectors: tuple[Selector, ...]
    axis: int

    def __str__(self) -> str:
        return f"stacked {Selection(self.selectors)} axis {self.axis}"


Statement = Rule | Change | Definition | Stacked


def brief(part: object) -> str:
    """The text of a part of a spec for a message, with long lists of positions cut short."""
    return _LONG_LIST.sub(r"\1..., \2", str(part))


def _as_slice(item: Item) -> Item:
    if not isinstance(item, Bound):
        return item
    if not item.from_end:
        return Slice(item, Bound(item.count + 1))
    return Slice(item, Bound(item.count - 1, True) if item.count > 1 else None)


def _steps_text(steps: tuple[Step, ...]) -> str:
    return "".join(
        str(step) if i == 0 or isinstance(step, Index) else f".{step}"
        for i, step in enumerate(steps)
    )


def _matches_glob(pattern: str, text: str) -> bool:
    """Taking each fixed part at its first place is always right, so nothing is tried twice."""
    first, *middle, last = pattern.split("*")
    at, end = len(first), len(text) - len(last)
    if at > end or not text.startswith(first) or not text.endswith(last):
        return False
    for part in middle:
        at = text.find(part, at, end)
        if at < 0:
            return False
        at += len(part)
    return True
