"""Paths with their numbers set apart, so that the ways to spell a number line up."""

import functools
import itertools
from collections.abc import Iterator

from unifreeze.view.node import number
from unifreeze.view.paths import Path

Key = tuple[str | int, ...]
"""`layer1.0` and `layer_1_0` are both `("layer", 1, 0)`."""


@functools.lru_cache(maxsize=2**16)
def key_of(path: Path) -> Key:
    return tuple(token for segment in path for token in _tokens(segment))


def numbers_in(key: Key) -> list[int]:
    return [token for token in key if isinstance(token, int)]


def numbered_steps(key: Key) -> set[Key]:
    """Each number, with what comes before it."""
    return {step for step in itertools.pairwise(key) if isinstance(step[1], int)}


def without_numbers(key: Key, count: int) -> Iterator[tuple[Key, tuple[int, ...]]]:
    """Each way to take `count` numbers out of `key`: what is left, and where they were."""
    numbers = [at for at, token in enumerate(key) if isinstance(token, int)]
    for places in itertools.combinations(numbers, count):
        yield tuple(token for at, token in enumerate(key) if at not in places), places


def unnumbered(key: Key) -> Key:
    return tuple(token for token in key if isinstance(token, str))


@functools.lru_cache(maxsize=2**16)
def _tokens(segment: str) -> Key:
    counts: list[int] = []
    while found := number(segment):
        segment = found[0]
        counts.insert(0, found[1])
    return (segment, *counts) if segment else tuple(counts)
