"""What a transfer did, and long lists of paths in few lines."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unifreeze.view.node import natural_order

_SHORT = 12


@dataclass(frozen=True, repr=False)
class TransferReport:
    """Common paths, by what happened to them. Print it for a log."""

    copied: tuple[str, ...]
    """Target leaves that now hold the source's values. One that is partly reset is here too."""
    grown: tuple[str, ...]
    """Target leaves that start with the source's values, and go on with their own."""
    reset: tuple[str, ...]
    """Target leaves that keep their own values, wholly or in a slice."""
    unused: tuple[str, ...]
    """Source leaves that have no counterpart in the target."""
    shrunk: tuple[str, ...] = ()
    """Target leaves that hold the start of a larger source."""
    resized: tuple[str, ...] = ()
    """Position tables that were interpolated to another grid."""
    converted: tuple[str, ...] = ()
    """Target leaves that a function in `convert` has made."""
    actions: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    """All that was done to each target leaf, as in `("copied", "split", "transposed")`."""
    sources: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    """For each target leaf that was filled, the source's arrays, or the slices of them, in it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The reports that earlier releases pickled have four fields."""
        vars(self).update({"actions": {}, "sources": {}} | state)

    def __repr__(self) -> str:
        names = ("copied", "grown", "shrunk", "resized", "converted", "reset", "unused")
        groups = {name: getattr(self, name) for name in names}
        is_rare = {"shrunk", "resized", "converted"}.__contains__
        lines = [
            ", ".join(f"{len(x)} {name}" for name, x in groups.items() if x or not is_rare(name))
        ]
        for name, paths in groups.items():
            by_actions: dict[tuple[str, ...], list[str]] = {}
            for path in paths:
                actions = None if name in ("reset", "unused") else self.actions.get(path)
                by_actions.setdefault(actions or (name,), []).append(path)
            lines += [f"{', '.join(x)}:\n{listed(by_actions[x])}" for x in sorted(by_actions)]
        return "\n".join(lines)


def ordered(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(paths), key=natural_order))


def listed(paths: Iterable[str]) -> str:
    """Every path, indented. A long list is folded: `blocks.{0-11}.mlp.{bias,weight}`."""
    paths = ordered(paths)
    text = ", ".join(paths if len(paths) <= _SHORT else _folded(paths))
    lines = textwrap.wrap(text, 98, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"  {line}" for line in lines)


def _folded(paths: Iterable[str]) -> list[str]:
    # Odd places hold what may vary: each number, and the leaf's name.
    rows = []
    for path in paths:
        layer, dot, leaf = path.rpartition(".")
        rows.append((*re.split(r"([0-9]+)", layer + dot), leaf))
    for back in range(1, max(map(len, rows)), 2):
        merged: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
        for row in rows:
            if (at := len(row) - back) > 0:
                merged.setdefault((row[:at], row[at + 1 :]), []).append(row[at])
            else:
                merged[row[:-1], row[-1:]] = []
        rows = [(*before, *_braces(names), *after) for (before, after), names in merged.items()]
    return ["".join(row) for row in rows]


def _braces(names: list[str]) -> list[str]:
    if len(names) < 2:
        return names
    first = int(names[0]) if names[0].isdecimal() else -1
    if len(names) > 2 and names == [str(first + i) for i in range(len(names))]:
        return [f"{{{names[0]}-{names[-1]}}}"]
    return [f"{{{','.join(names)}}}"]
