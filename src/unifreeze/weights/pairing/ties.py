"""Ties that a checkpoint does not declare: it holds one weight twice, under two names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from unifreeze.weights.model import Model, ModelArray
from unifreeze.weights.pairing.pieces import Pair, Piece, spare
from unifreeze.weights.values.tiles import LazyArray, chunks, whole


def find_copies(
    pairs: Sequence[Pair], source: Sequence[ModelArray], target: Model
) -> dict[int, int]:
    """Each array that nothing fills and that is a copy of a table, as an `lm_head` can be.

    It gives the filled array that it equals. There is none if the source has about as large an
    array to spare, which may be meant for it.
    """
    parts = target.parts
    sources: dict[int, set[Piece]] = defaultdict(set)
    for pair in pairs:
        sources[pair.target.part].add(pair.source)
    empty = [j for j, x in enumerate(parts) if j not in sources and x.can_train and x.shape[1:]]
    if not (empty := [j for j in empty if target.has_value(j)]):
        return {}
    left = spare(source, [pair.source for pair in pairs])
    largest = max((x.size(source) for x in left if x.shape(source)[1:]), default=0)
    found = {}
    for j in (j for j in empty if Piece(j).size(parts) > 2 * largest):
        category = parts[j].layout.category
        alike = (
            k
            for k in sources
            if (parts[k].shape, parts[k].dtype) == (parts[j].shape, parts[j].dtype)
            and "table" in (parts[k].layout.category, category)
            and target.has_value(k)
        )
        twins = [k for k in alike if _are_copies(target.arrays.get(j), target.arrays.get(k))]
        twins = [k for k in twins if parts[k].layout.category == category] or twins
        if twins and all(sources[k] == sources[twins[0]] for k in twins):
            found[j] = twins[0]
    return found


def with_copies(pairs: Sequence[Pair], copies: Mapping[int, int]) -> list[Pair]:
    """`pairs`, and more that fill each copy as its original is filled."""
    return [*pairs] + [
        Pair(pair.source, pair.target._replace(part=copy))
        for copy, original in copies.items()
        for pair in pairs
        if pair.target.part == original
    ]


def _are_copies(first: LazyArray, second: LazyArray) -> bool:
    """Two arrays that hold one constant, as placeholders do, are not."""
    varies = False
    for tile in chunks(whole(first.shape), 0, first.dtype.itemsize):
        if not np.array_equal(values := first.read(tile), second.read(tile)):
            return False
        varies |= bool((values != values.flat[:1]).any())
    return varies
