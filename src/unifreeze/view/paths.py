"""Paths as tuples of segments."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

Path = tuple[str, ...]
Segment = TypeVar("Segment")

_PLAIN = re.compile(r"[\w-]+")


def dotted(path: Path) -> str:
    """The segments joined as they are, for names in files and for other tools' patterns."""
    return ".".join(path)


def spelt(path: Iterable[str]) -> str:
    """The path as a selector spells it, with odd segments in quotes. Messages show this form."""
    return ".".join(part if _PLAIN.fullmatch(part) else _in_quotes(part) for part in path)


def _in_quotes(segment: str) -> str:
    text = json.dumps(segment, ensure_ascii=False)
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def split_keys(keys: Iterable[Any]) -> Path:
    """The segments of containers' keys: `("net/~/conv", "w")` gives `("net", "conv", "w")`."""
    return sum(map(_split_key, keys), ())


@functools.lru_cache(maxsize=2**16, typed=True)
def _split_key(key: Any) -> Path:
    if isinstance(key, tuple):
        return split_keys(key)
    return tuple(part.removeprefix("~") for part in re.split(r"[./]", str(key)) if part != "~")


def common_prefix(paths: Iterable[Sequence[Segment]]) -> tuple[Segment, ...]:
    """The leading segments that all of `paths` share."""
    levels = map(set, zip(*paths, strict=False))
    return tuple(level.pop() for level in itertools.takewhile(lambda x: len(x) == 1, levels))
