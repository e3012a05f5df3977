"""Which array of one model is which of the other, surely enough to move their values.

This asks more than `match.py`, since a wrong pair goes unnoticed: every array is told from every
other, and the order of numbers counts only where something bears it out.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from unifreeze.porting import heuristics, numbering, suspects
from unifreeze.porting.arrays import LayerArray, tokens
from unifreeze.porting.heuristics import is_buffer
from unifreeze.porting.pools import (
    Clue,
    Match,
    Pool,
    by_size,
    divide,
    grouped,
    numbers_disagree,
    on_each_side,
    same_runs,
    same_shapes,
    unnumbered_clues,
)
from unifreeze.view.node import number


class Pairing(NamedTuple):
    matches: list[Match]
    doubtful: list[Pool]
    spare: Pool


def pair_each(everything: Pool, *, runs_are_blocks: bool) -> Pairing:
    """With `runs_are_blocks`, positions in the two main runs correspond if the shapes allow it."""
    shapes = (_by_named_head, heuristics.by_lengths, _by_sure_outputs, heuristics.by_kind)
    pools, clues = by_size(everything), unnumbered_clues(everything, shapes, strict=True)
    may_count = not numbers_disagree(everything, pools)
    if may_count and runs_are_blocks and same_runs(everything):
        pools = [part for pool in pools for part in _by_block(pool)]
    if may_count:
        clues += [
            numbering.by_position,
            on_each_side(_by_own_name),
            numbering.two_norms(everything),
        ]
    pools = _divided(pools, [*clues, _without_a_head])
    if may_count:
        pools = _divided(pools, [numbering.as_elsewhere(_matches(pools))])
    matches = _matches(pools)
    others = [pool for pool in pools if not _is_match(pool)]
    doubtful = [pool for pool in others if all(pool) and same_shapes(pool)]
    loose = [pool for pool in others if not (all(pool) and same_shapes(pool))]
    spare = Pool(*([array for pool in loose for array in pool[side]] for side in (0, 1)))
    named = _matches_by_hand(spare)
    spare = Pool(*([a for a in spare[i] if all(a is not m[i] for m in named)] for i in (0, 1)))
    doubtful += _alike(spare)
    unsure, unpaired = suspects.by_chance(matches, everything, spare)
    spare = Pool(*(spare[i] + [match[i] for match in unpaired] for i in (0, 1)))
    matches = [match for match in matches if match not in unpaired]
    unsure += suspects.misnamed(matches)
    if not (turned := suspects.out_of_order(matches + ([] if may_count else guesses(doubtful)))):
        doubtful += [Pool([a], [b]) for a, b in dict.fromkeys(unsure + suspects.torn(matches))]
    shown = {array for pool in turned for array in pool.source}
    doubtful = turned + [pool for pool in doubtful if shown.isdisjoint(pool.source)]
    return Pairing(matches + named, doubtful, spare)


def guesses(pools: list[Pool]) -> list[Match]:
    """The arrays of each pool, paired in their order."""
    return [guess for pool in pools for guess in zip(*pool, strict=False)]


def is_incidental(array: LayerArray) -> bool:
    """Whether two models of one architecture may well differ in it."""
    return array.in_head or is_buffer(array)


def _by_block(pool: Pool) -> list[Pool]:
    """What `rename` sends to another block stays together."""
    parts = list(grouped(pool, [heuristics.by_block(side) for side in pool]).values())
    is_moved = pool.is_even and pool.source[0].renames and not all(x.is_even for x in parts)
    return [pool] if is_moved else parts


def _divided(pools: list[Pool], clues: list[Clue]) -> list[Pool]:
    pending, done = pools[::-1], []
    while pending:
        pool = pending.pop()
        if all(pool) and max(map(len, pool)) > 1 and (parts := divide(pool, clues)):
            pending += parts[::-1]
        else:
            done.append(pool)
    return done


def _is_match(pool: Pool) -> bool:
    return len(pool.source) == len(pool.target) == 1 and same_shapes(pool)


def _matches(pools: list[Pool]) -> list[Match]:
    return [(pool.source[0], pool.target[0]) for pool in pools if _is_match(pool)]


def _by_own_name(arrays: Sequence[LayerArray]) -> list[Hashable]:
    return [tokens(array.path[-2:]) for array in arrays]


def _by_named_head(arrays: Sequence[LayerArray]) -> list[Hashable]:
    """A head such as `Dense_1` is taken for one only because of its number."""
    is_numbered = (any(map(number, array.first_path[-2:])) for array in arrays)
    return [(a.in_head and not n) or None for a, n in zip(arrays, is_numbered, strict=True)]


def _by_sure_outputs(arrays: Sequence[LayerArray]) -> list[Hashable]:
    if any(array.layout.may_be_reversed for array in arrays):
        return [None] * len(arrays)
    return heuristics.by_outputs(arrays)


def _without_a_head(pool: Pool) -> list[list[Hashable]]:
    """A head that only one side has is set apart from the layers that are as large."""
    return [[None if is_head else "body" for is_head in _by_named_head(side)] for side in pool]


def _matches_by_hand(spare: Pool) -> list[Match]:
    """What `rename` joins although the sizes differ, such as a table that will grow.

    It does not if each of the two is as large as some other array that is left over.
    """
    ours, theirs = ({array.size for array in side} for side in spare)
    named = Pool(*([array for array in side if array.renames] for side in spare))
    keys = [[(a.renames, a.block, tokens(a.path[-2:])) for a in side] for side in named]
    pools = grouped(named, keys).values()
    found = [(a[0], b[0]) for a, b in pools if len(a) == len(b) == 1]
    return [
        (a, b)
        for a, b in found
        if suspects.is_spelt_out(a, b)
        and (a.size == b.size or a.size not in theirs or b.size not in ours)
    ]


def _alike(spare: Pool) -> list[Pool]:
    """Arrays that were told apart, but left one of the same shape over on either side."""
    left = Pool(*([a for a in side if not is_buffer(a) and not a.is_bias] for side in spare))
    keys = [[(array.size, array.in_head) for array in side] for side in left]
    return [pool for pool in grouped(left, keys).values() if all(pool) and same_shapes(pool)]
