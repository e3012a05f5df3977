"""Ties that a checkpoint does not declare: it holds one weight twice, under two names."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from unifreeze.weights.model import Model, ModelArray
from unifreeze.weights.pairing.pieces import Pair, Piece, spare
from unifreeze.weights.values.tiles import LazyArray, chunks, whole


def for_copies(pairs: Sequence[Pair], source: Sequence[ModelArray], target: Model) -> list[Pair]:
    """Pairs that fill each copy of a matrix, as an `lm_head` is of its table, like that matrix.

    It is no copy if the source has an array of that size to spare, which may be meant for it.
    """
    parts = target.parts
    by_part: dict[int, list[Pair]] = defaultdict(list)
    for pair in pairs:
        by_part[pair.target.part].append(pair)
    empty = [j for j, x in enumerate(parts) if j not in by_part and x.can_train and x.shape[1:]]
    if not (empty := [j for j in empty if target.has_value(j)]):
        return []
    left = {piece.size(source) for piece in spare(source, [pair.source for pair in pairs])}
    found = []
    for j in (j for j in empty if Piece(j).size(parts) not in left):
        alike = (
            k
            for k in by_part
            if (parts[k].shape, parts[k].dtype) == (parts[j].shape, parts[j].dtype)
            and "table" in (parts[k].layout.category, parts[j].layout.category)
            and target.has_value(k)
        )
        twins = [k for k in alike if _are_copies(target.arrays.get(j), target.arrays.get(k))]
        if len(twins) == 1:
            found += [Pair(x.source, x.target._replace(part=j)) for x in by_part[twins[0]]]
    return found


def _are_copies(first: LazyArray, second: LazyArray) -> bool:
    """Two arrays that hold one constant, as placeholders do, are not."""
    varies = False
    for tile in chunks(whole(first.shape), 0, first.dtype.itemsize):
        if not np.array_equal(values := first.read(tile), second.read(tile)):
            return False
        varies |= bool((values != values.flat[:1]).any())
    return varies
