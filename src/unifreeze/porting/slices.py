"""The slices of one array, moved to an array that holds the same numbers in another order."""

from collections.abc import Iterator, Sequence

import numpy as np

from unifreeze.backends.layouts import Arrangement, Doubt, arrangements
from unifreeze.errors import SpecError
from unifreeze.porting.arrays import LayerArray
from unifreeze.regions.region import Box, Intervals, Region, positions

Picks = list[np.ndarray]
"""A box as one boolean vector for each axis."""


def within(array: LayerArray, region: Region) -> tuple[Box, ...]:
    """The part of a leaf's `region` that lies in `array`, counted along the array's own axes."""
    boxes = []
    for box in region.boxes:
        if (stack := array.stack_axis) is not None:
            [(layer, _)] = array.box[stack]
            if not any(start <= layer < stop for start, stop in box[stack]):
                continue
        picks = _picks(box, region.shape)
        picks = [picked[positions(runs)] for picked, runs in zip(picks, array.box, strict=True)]
        if all(picked.any() for picked in picks):
            boxes.append(tuple(runs_of(picks[axis]) for axis in array.axes))
    return tuple(boxes)


def moved(
    boxes: Sequence[Box], source: LayerArray, target: LayerArray, layout: str | None
) -> Region:
    """`boxes` of `source` as a region of the leaf that holds `target`."""
    try:
        ours, theirs = arrangements(
            (source.layout, target.layout), (source.shape, target.shape), 0, layout
        )
    except Doubt as doubt:
        raise SpecError(
            f"the spec takes a slice of {source}, which fits {target} either way round: {doubt} "
            "in layouts={selector: ...}, or name the frameworks with source_backend= and backend=."
        ) from None
    wanted = [target.shape[axis] for axis in theirs.axes]
    found = []
    for box in boxes:
        stored = _picks(box, source.shape)
        common = _flipped([stored[axis] for axis in ours.axes], ours)
        if not (reshaped := _reshaped(common, wanted)):
            raise _unplaced(source, target)
        for picks in reshaped:
            placed = list(target.box)
            for axis, picked in zip(theirs.axes, _flipped(picks, theirs), strict=True):
                axis = target.axes[axis]
                whole = np.zeros(target.window.shape[axis], bool)
                whole[positions(placed[axis])] = picked
                placed[axis] = runs_of(whole)
            found.append(tuple(placed))
    return Region(target.window.shape, tuple(found))


def runs_of(picked: np.ndarray) -> Intervals:
    edges = np.flatnonzero(np.diff(picked, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _picks(box: Box, shape: tuple[int, ...]) -> Picks:
    picks = [np.zeros(length, bool) for length in shape]
    for picked, runs in zip(picks, box, strict=True):
        picked[positions(runs)] = True
    return picks


def _flipped(picks: Picks, arrangement: Arrangement) -> Picks:
    return [p[::-1] if axis in arrangement.flipped else p for axis, p in enumerate(picks)]


def _reshaped(picks: Picks, shape: Sequence[int]) -> list[Picks]:
    """The same elements after a reshape that moves ones, or joins or splits one axis."""
    picks, lengths = [p for p in picks if len(p) > 1], [n for n in shape if n > 1]
    options = [picks, *_joined(picks), *_split(picks, lengths)]
    found = []
    for option in options:
        if [len(picked) for picked in option] == lengths:
            rest = iter(option)
            found.append([next(rest) if n > 1 else np.ones(1, bool) for n in shape])
    return found


def _joined(picks: Picks) -> Iterator[Picks]:
    for i in range(len(picks) - 1) if len(picks) <= 3 else ():
        yield [*picks[:i], np.outer(picks[i], picks[i + 1]).ravel(), *picks[i + 2 :]]


def _split(picks: Picks, lengths: Sequence[int]) -> Iterator[Picks]:
    """Heads that keep the same features make one box."""
    for i, picked in enumerate(picks if len(lengths) == len(picks) + 1 else []):
        if len(picked) == lengths[i] * lengths[i + 1]:
            heads = picked.reshape(lengths[i], -1)
            for row in np.unique(heads[heads.any(axis=1)], axis=0):
                yield [*picks[:i], (heads == row).all(axis=1), row, *picks[i + 1 :]]


def _unplaced(source: LayerArray, target: LayerArray) -> SpecError:
    return SpecError(
        f"the spec takes a slice of {source}, but nothing says which axes of {target} are the "
        "same. Say it with layouts=, or with source_backend= and backend=; or port the spec "
        "without that slice and add it by hand."
    )
