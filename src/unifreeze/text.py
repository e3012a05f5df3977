"""Pieces of messages and tables."""

import difflib
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """`text` with escapes for control characters, which a model's keys may hold."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_few(texts: Sequence[str], count: int) -> str:
    """As in `a, b and 7 more`."""
    shown = ", ".join(texts[:count])
    return shown if len(texts) <= count else f"{shown} and {len(texts) - count:,} more"


def quoted(names: Iterable[str], count: int = 3) -> str:
    """As in `'a', 'b' and 7 more`."""
    return first_few(list(map(repr, names)), count)


def abridged(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    """As in `a, b, ..., z`, if there are more than `most`."""
    return separator.join(texts if len(texts) <= most else [*texts[: most - 2], "...", texts[-1]])


def did_you_mean(text: str, known: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing if no known name is close."""
    close = difflib.get_close_matches(text, list(known), 1)
    return f" Did you mean {close[0]}?" if close else ""


def table(rows: Sequence[Sequence[str]], right: int | None = None) -> list[str]:
    """One line for each row. The column `right` is aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    form = "  ".join(f"{{:{'>' if i == right else '<'}{width}}}" for i, width in enumerate(widths))
    return [form.format(*row).rstrip() for row in rows]


def in_units(count: float) -> str:
    """A number of bytes, as in `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
