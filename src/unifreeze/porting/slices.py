"""The slices of one array, moved to an array that holds the same numbers in another order."""

from collections.abc import Iterator, Sequence

import numpy as np

from unifreeze.backends.layouts import Arrangement, Doubt, arrangements
from unifreeze.errors import SpecError
from unifreeze.porting.arrays import LayerArray
from unifreeze.regions.intervals import Box, positions, where_true
from unifreeze.regions.region import Region

Flags = list[np.ndarray]
"""A box as one boolean vector for each axis."""


def within(array: LayerArray, region: Region) -> tuple[Box, ...]:
    """The part of a leaf's `region` that lies in `array`, counted along the array's own axes."""
    boxes = []
    for box in region.boxes:
        if array.layer and not array.layer.meets(enumerate(box)):
            continue
        flags = _flags(box, region.shape)
        flags = [picked[positions(runs)] for picked, runs in zip(flags, array.box, strict=True)]
        if all(picked.any() for picked in flags):
            boxes.append(tuple(where_true(flags[axis]) for axis in array.axes))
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
        stored = _flags(box, source.shape)
        common = _flipped([stored[axis] for axis in ours.axes], ours)
        if not (reshaped := _reshaped(common, wanted)):
            raise _unplaced(source, target)
        for flags in reshaped:
            placed = list(target.box)
            for axis, picked in zip(theirs.axes, _flipped(flags, theirs), strict=True):
                axis = target.axes[axis]
                whole = np.zeros(target.window.shape[axis], bool)
                whole[positions(placed[axis])] = picked
                placed[axis] = where_true(whole)
            found.append(tuple(placed))
    return Region(target.window.shape, tuple(found))


def _flags(box: Box, shape: tuple[int, ...]) -> Flags:
    flags = [np.zeros(length, bool) for length in shape]
    for picked, runs in zip(flags, box, strict=True):
        picked[positions(runs)] = True
    return flags


def _flipped(flags: Flags, arrangement: Arrangement) -> Flags:
    return [p[::-1] if axis in arrangement.flipped else p for axis, p in enumerate(flags)]


def _reshaped(flags: Flags, shape: Sequence[int]) -> list[Flags]:
    """The same elements after a reshape that moves ones, or joins or splits one axis."""
    flags, lengths = [p for p in flags if len(p) > 1], [n for n in shape if n > 1]
    options = [flags, *_joined(flags), *_split(flags, lengths)]
    found = []
    for option in options:
        if [len(picked) for picked in option] == lengths:
            rest = iter(option)
            found.append([next(rest) if n > 1 else np.ones(1, bool) for n in shape])
    return found


def _joined(flags: Flags) -> Iterator[Flags]:
    for i in range(len(flags) - 1) if len(flags) <= 3 else ():
        yield [*flags[:i], np.outer(flags[i], flags[i + 1]).ravel(), *flags[i + 2 :]]


def _split(flags: Flags, lengths: Sequence[int]) -> Iterator[Flags]:
    """Heads that keep the same features make one box."""
    for i, picked in enumerate(flags if len(lengths) == len(flags) + 1 else []):
        if len(picked) == lengths[i] * lengths[i + 1]:
            heads = picked.reshape(lengths[i], -1)
            for row in np.unique(heads[heads.any(axis=1)], axis=0):
                yield [*flags[:i], (heads == row).all(axis=1), row, *flags[i + 1 :]]


def _unplaced(source: LayerArray, target: LayerArray) -> SpecError:
    return SpecError(
        f"the spec takes a slice of {source}, but nothing says which axes of {target} are the "
        "same. Say it with layouts=, or with source_backend= and backend=; or port the spec "
        "without that slice and add it by hand."
    )
