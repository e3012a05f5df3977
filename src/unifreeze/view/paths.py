"""Paths as tuples of segments."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

Path = tuple[str, ...]
Segment = TypeVar("Segment")


def dotted(path: Path) -> str:
    return ".".join(path)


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
