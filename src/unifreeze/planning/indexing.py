"""What the numbers in brackets pick, from a family's members or along an axis."""

import bisect
from collections.abc import Sequence

from unifreeze.regions.intervals import Intervals, merged
from unifreeze.spec.syntax import Bound, Item, Positions, Slice


class OutOfRange(Exception):
    def __init__(self, item: Bound | Slice) -> None:
        self.item = item


def pick(item: Item, numbers: Sequence[int], end: int) -> Sequence[int]:
    """The positions in the ascending `numbers` that `item` picks.

    A plain bound is one of the numbers, up to `end`. A negative one counts back over them.
    """
    if isinstance(item, Positions):
        return sorted({pick(bound, numbers, end)[0] for bound in item.bounds})
    bounds = (item,) if isinstance(item, Bound) else item[:2]
    if any(b is not None and b.count > (len(numbers) if b.from_end else end) for b in bounds):
        raise OutOfRange(item)
    if isinstance(item, Bound):
        position = _position(item, numbers)
        if position == len(numbers) or not (item.from_end or numbers[position] == item.count):
            raise OutOfRange(item)
        return range(position, position + 1)
    start, stop = (None if b is None else _position(b, numbers) for b in item[:2])
    if item.step < 0:
        # Going down, a bound in a gap of the numbering stands for the member below it.
        start, stop = (
            _or_below(b, at, numbers) for b, at in ((item.start, start), (item.stop, stop))
        )
        first = len(numbers) - 1 if start is None else min(start, len(numbers) - 1)
        span = range(first, -1 if stop is None else stop, -1)
    else:
        span = range(start or 0, len(numbers) if stop is None else stop)
    if not span and _spans_numbers(item):
        raise OutOfRange(item)
    if isinstance(numbers, range) or abs(item.step) == 1 or not span:
        picked = span[:: abs(item.step)]
        return picked if item.step > 0 else picked[::-1]
    origin = numbers[span[0]]
    if item.start is not None and not item.start.from_end:
        origin = min(item.start.count, numbers[-1])
    return sorted(i for i in span if (numbers[i] - origin) % item.step == 0)


def axis_runs(item: Item, length: int) -> Intervals:
    picked = pick(item, range(length), length)
    if isinstance(picked, range) and picked.step == 1:
        return ((picked.start, picked.stop),) if picked else ()
    return merged((i, i + 1) for i in picked)


def _position(bound: Bound, numbers: Sequence[int]) -> int:
    if bound.from_end:
        return len(numbers) - bound.count
    return bisect.bisect_left(numbers, bound.count)


def _or_below(bound: Bound | None, position: int | None, numbers: Sequence[int]) -> int | None:
    if bound is None or position is None or bound.from_end or position == len(numbers):
        return position
    return position - (numbers[position] != bound.count)


def _spans_numbers(item: Slice) -> bool:
    """Whether the slice would pick something if there were no gaps in the numbering."""
    start, stop = item.start or Bound(0), item.stop
    if item.step < 0 or stop is None or start.from_end or stop.from_end:
        return False
    return start.count < stop.count
