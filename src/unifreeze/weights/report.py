"""What a transfer did, and long lists of paths in few lines."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, fields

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

    def __repr__(self) -> str:
        groups = {field.name: getattr(self, field.name) for field in fields(self)}
        lines = [", ".join(f"{len(paths)} {name}" for name, paths in groups.items())]
        lines += [f"{name}:\n{listed(paths)}" for name, paths in groups.items() if paths]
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
