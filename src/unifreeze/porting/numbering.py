"""When the numbers in two models' names say enough about which layer is which to move values.

A list and a run of blocks are numbered in the order in which they run. `Dense_0` and `fc1` are
numbered as they were written down, so their order alone shows nothing.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from unifreeze.porting import heuristics
from unifreeze.porting.arrays import LayerArray, tokens
from unifreeze.porting.pools import Clue, Pool, in_order
from unifreeze.view.node import number
from unifreeze.view.outline import Outline
from unifreeze.view.paths import Path

_IN_SEQUENCE = re.compile(r"(?:^|^h|block|layer|stage|group)s?$", re.IGNORECASE)


def runs_are_blocks(outline: Outline) -> bool:
    """Whether the main run is surely a sequence, and not a few layers or towers side by side."""
    return all(
        _IN_SEQUENCE.search(run.stem) or (run.composite and len(run.blocks) > 2)
        for run in outline.runs.main(outline.view.root)
    )


def by_position(pool: Pool) -> list[list[Hashable]]:
    """The first number in which the paths differ, if it counts a sequence or is named alike."""
    counts = [_first_difference(side) for side in pool]
    if pool.is_even and all(counts):
        if sorted(counts[0]) == sorted(counts[1]):
            return [[*side] for side in counts]
        if all(_IN_SEQUENCE.search(stem) for side in counts for stem, _ in side):
            ranks = [{n: k for k, n in enumerate(sorted(set(side)))} for side in counts]
            return [[rank[n] for n in side] for rank, side in zip(ranks, counts, strict=True)]
    return _nothing(pool)


def two_norms(everything: Pool) -> Clue:
    """The order of the norms of a block that has just two, beside those of queries and keys."""
    counts = [
        Counter(
            array.block
            for array in side
            if array.kind == "norm"
            and not array.is_bias
            and "qkv" not in heuristics.words(array.path[-2:])
        )
        for side in everything
    ]

    def clue(pool: Pool) -> list[list[Hashable]]:
        for side, count in zip(pool, counts, strict=True):
            block = side[0].block
            if [(a.kind, a.block) for a in side] != [("norm", block)] * 2:
                return _nothing(pool)
            if block is None or count[block] != 2 or not heuristics.are_placed(*side):
                return _nothing(pool)
        return in_order(pool)

    return clue


def as_elsewhere(matches: Iterable[tuple[LayerArray, LayerArray]]) -> Clue:
    """The order of numbers, if `matches` show the same numbers to correspond in another block.

    A norm may also go by the numbers of the layers beside it, as `bn1` goes with `conv1`.
    """
    shown: dict[Hashable, set[int]] = defaultdict(set)
    for source, target in matches:
        if (ours := _numbered(source)) and (theirs := _numbered(target)):
            shown[ours, theirs[:2]].add(theirs[2])
            if source.kind != "norm":
                shown[ours[0], ours[2], theirs[0]].add(theirs[2])

    def is_shown(source: LayerArray, target: LayerArray) -> bool:
        if not ((ours := _numbered(source)) and (theirs := _numbered(target))):
            return False
        if source.kind == "norm" and (beside := shown.get((ours[0], ours[2], theirs[0]))):
            return beside == {theirs[2]}
        return source.kind != "norm" and shown.get((ours, theirs[:2])) == {theirs[2]}

    def clue(pool: Pool) -> list[list[Hashable]]:
        keys = in_order(pool)
        ours, theirs = (dict(zip(k, side, strict=True)) for k, side in zip(keys, pool, strict=True))
        is_one_each = len(ours) == len(pool.source) and ours.keys() == theirs.keys()
        is_sure = is_one_each and all(is_shown(ours[key], theirs[key]) for key in ours)
        return keys if is_sure and pool.is_even else _nothing(pool)

    return clue


def _nothing(pool: Pool) -> list[list[Hashable]]:
    return [[None] * len(side) for side in pool]


def _first_difference(arrays: Sequence[LayerArray]) -> list[tuple[str, int]]:
    """For paths that differ only in numbers, the first such number of each with its stem."""
    if len(set(heuristics.by_name(arrays))) != 1 or heuristics.is_interleaved(arrays):
        return []
    for segments in zip(*(array.path for array in arrays), strict=False):
        if len(set(segments)) > 1:
            found = [count for count in map(number, segments) if count]
            return found if len(found) == len(arrays) else []
    return []


def _numbered(array: LayerArray) -> tuple[Path, str, int] | None:
    """The module around its layer without numbers, and the layer's own stem and number."""
    *module, layer = array.leaf_path[:-1] or ("",)
    found = number(layer)
    return found and (tuple(t for t in tokens(tuple(module)) if isinstance(t, str)), *found)
