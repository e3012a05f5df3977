"""The slices of one array, moved to an array that holds the same numbers in another order."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.porting.arrays import LayerArray
from unifreeze.regions.intervals import Box, cuts_meet, positions, where_true
from unifreeze.regions.region import Region
from unifreeze.weights.decide import Decider, Doubt
from unifreeze.weights.options import Declared

Flags = list[np.ndarray]
"""A box as one boolean vector for each axis."""


def within(array: LayerArray, region: Region) -> tuple[Box, ...]:
    """The part of a leaf's `region` that lies in `array`, counted along the array's own axes."""
    boxes = []
    for box in region.boxes:
        if not all(cuts_meet(layer.cuts, tuple(enumerate(box))) for layer in array.layers):
            continue
        flags = _flags(box, region.shape)
        flags = [picked[positions(runs)] for picked, runs in zip(flags, array.box, strict=True)]
        if all(picked.any() for picked in flags):
            boxes.append(tuple(where_true(flags[axis]) for axis in array.axes))
    return tuple(boxes)


def moved(
    boxes: Sequence[Box],
    source: LayerArray,
    target: LayerArray,
    decider: Decider,
    layout: Declared | None,
) -> Region:
    """`boxes` of `source` as a region of the leaf that holds `target`."""
    try:
        move = decider.move(source.stored, target.stored, layout)
    except Doubt as doubt:
        raise SpecError(
            f"the spec takes a slice of {source}, which is {target} in the target, but {doubt}."
        ) from None
    if move is None:
        raise _unplaced(source, target)
    found = []
    for box in boxes:
        for parts in itertools.product(*map(_split, _flags(box, source.shape), move.factors)):
            factors = [picked for part in parts for picked in part]
            factors = [x[::-1] if i in move.flipped else x for i, x in enumerate(factors)]
            placed = list(target.box)
            for axis, joined in zip(target.axes, move.joined, strict=True):
                whole = np.zeros(target.window.shape[axis], bool)
                whole[positions(placed[axis])] = _joined([factors[i] for i in joined])
                placed[axis] = where_true(whole)
            found.append(tuple(placed))
    return Region(target.window.shape, tuple(found))


def _flags(box: Box, shape: tuple[int, ...]) -> Flags:
    flags = [np.zeros(length, bool) for length in shape]
    for picked, runs in zip(flags, box, strict=True):
        picked[positions(runs)] = True
    return flags


def _joined(factors: Flags) -> np.ndarray:
    return functools.reduce(np.logical_and.outer, factors, np.ones(1, bool)).ravel()


def _split(picked: np.ndarray, lengths: Sequence[int]) -> Iterator[Flags]:
    """One axis as boxes of its factors. Heads that keep the same features make one box."""
    if len(lengths) < 2:
        yield [picked] * len(lengths)
        return
    heads = picked.reshape(lengths[0], -1)
    for row in np.unique(heads[heads.any(axis=1)], axis=0):
        for rest in _split(row, lengths[1:]):
            yield [(heads == row).all(axis=1), *rest]


def _unplaced(source: LayerArray, target: LayerArray) -> SpecError:
    return SpecError(
        f"the spec takes a slice of {source}, but nothing says which axes of {target} are the "
        "same. Say it with layouts=, or with source_backend= and backend=; or port the spec "
        "without that slice and add it by hand."
    )
