"""Divides the layers of a `scan` into a few segments, each of which becomes one loop."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from unifreeze.regions.intervals import Intervals, contains

# Each run of like layers compiles the body again. Five allow two separate runs of trained layers.
_MAX_RUNS = 5
_MAX_RUNS_IN_A_PERIOD = 4


class Segment(NamedTuple):
    """The layers from `start` to `stop`. A turn of their loop runs `period` of them."""

    start: int
    stop: int
    period: int = 1

    @property
    def turns(self) -> int:
        return (self.stop - self.start) // self.period


def segments(trained: Sequence[Intervals], length: int) -> list[Segment]:
    """The segments of `length` layers, given the layers that train in each sliced stack."""
    edges = sorted({0, length}.union(*(run for runs in trained for run in runs)))
    runs = [Segment(start, stop) for start, stop in pairwise(edges)]
    if len(runs) <= _MAX_RUNS:
        return runs or [Segment(0, 0)]
    # The ends stay apart, because a frozen one is where most is saved.
    first, *middle, last = runs
    return [first, *(_periodic(middle, trained) or [Segment(first.stop, last.start)]), last]


def _periodic(runs: list[Segment], trained: Sequence[Intervals]) -> list[Segment] | None:
    """`runs` as a period that repeats and the start of one more, if that is what they are."""
    kinds = [(run.turns, [contains(layers, run.start) for layers in trained]) for run in runs]
    for count in range(2, min(_MAX_RUNS_IN_A_PERIOD, len(runs) // 2) + 1):
        if kinds[count:] == kinds[:-count]:
            repeated, start = len(runs) - len(runs) % count, runs[0].start
            cycle = Segment(start, runs[repeated - 1].stop, runs[count].start - start)
            return [cycle, *runs[repeated:]]
    return None
