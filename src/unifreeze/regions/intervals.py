"""Positions along the axes of an array."""

import bisect
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

Intervals = tuple[tuple[int, int], ...]
"""Positions along one axis, as ascending `(start, stop)` pairs that do not touch."""

Box = tuple[Intervals, ...]
"""The product of one `Intervals` per axis."""

Cuts = tuple[tuple[int, Intervals], ...]
"""Pairs of an axis and positions on it. They stand for the elements that satisfy all of them."""


class Layer(NamedTuple):
    """One layer of a stack. Wherever one is optional, `None` means the whole array."""

    axis: int
    position: int

    @property
    def cuts(self) -> Cuts:
        return ((self.axis, ((self.position, self.position + 1),)),)

    def in_rank(self, rank: int) -> "Layer":
        """The same in an array of this rank, with an axis that does not count from the end."""
        return self._replace(axis=self.axis % rank) if self.axis < 0 < rank else self


def cuts_in_rank(cuts: Cuts, rank: int) -> Cuts:
    """The same for an array of this rank, with no axis that counts from the end."""
    return tuple((axis % rank if axis < 0 < rank else axis, runs) for axis, runs in cuts)


def cuts_meet(first: Cuts, second: Cuts) -> bool:
    """Whether the two have positions in common on each axis that both cut."""
    return all(
        any(clip(runs, start, stop) for start, stop in other_runs)
        for axis, runs in first
        for other_axis, other_runs in second
        if axis == other_axis
    )


def contains(runs: Intervals, position: int) -> bool:
    return any(start <= position < stop for start, stop in runs)


def positions(runs: Intervals) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in runs])


def where_true(flags: np.ndarray) -> Intervals:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def clip(runs: Intervals, start: int, stop: int) -> Intervals:
    """What `runs` has between `start` and `stop`, counted from `start`."""
    inside = ((max(a, start) - start, min(b, stop) - start) for a, b in runs)
    return tuple((a, b) for a, b in inside if a < b)


def count_before(runs: Intervals, position: int) -> int:
    """How many of the positions in `runs` come before `position`."""
    return sum(min(b, position) - a for a, b in runs if a < position)


def counted_within(runs: Intervals, outer: Intervals) -> Intervals:
    """The same positions, numbered among those of `outer`, which holds them all."""
    before = [0, *itertools.accumulate(stop - start for start, stop in outer)]

    def counted(start: int, stop: int) -> tuple[int, int]:
        i = bisect.bisect_right(outer, start, key=lambda run: run[0]) - 1
        first = before[i] + start - outer[i][0]
        return first, first + stop - start

    return merged(itertools.starmap(counted, runs))


def merged(pairs: Iterable[tuple[int, int]]) -> Intervals:
    """The positions in any of `pairs`, which may touch or overlap."""
    found: list[tuple[int, int]] = []
    for start, stop in sorted(pairs):
        if found and start <= found[-1][1]:
            found[-1] = (found[-1][0], max(stop, found[-1][1]))
        else:
            found.append((start, stop))
    return tuple(found)
