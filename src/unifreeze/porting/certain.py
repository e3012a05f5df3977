"""Which array of one model is which of the other, surely enough to move their values.

This asks more than `match.py`, since a wrong pair goes unnoticed: every array is told from every
other, and the order of numbers counts only where something bears it out.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from unifreeze.porting import heuristics, numbering
from unifreeze.porting.arrays import LayerArray, tokens
from unifreeze.porting.heuristics import QKV, is_buffer, is_fused, words
from unifreeze.porting.pools import (
    Clue,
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

Match = tuple[LayerArray, LayerArray]


class Pairing(NamedTuple):
    matches: list[Match]
    doubtful: list[Pool]
    spare: Pool


def pair_each(everything: Pool, *, runs_are_blocks: bool) -> Pairing:
    """With `runs_are_blocks`, positions in the two main runs correspond if the shapes allow it."""
    shapes = (_by_named_head, heuristics.by_lengths, _by_sure_outputs, heuristics.by_kind)
    pools, clues = by_size(everything), unnumbered_clues(everything, shapes)
    may_count = not numbers_disagree(everything, pools)
    if may_count and runs_are_blocks and same_runs(everything):
        by_block = on_each_side(heuristics.by_block)
        pools = [part for pool in pools for part in grouped(pool, by_block(pool)).values()]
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
    doubtful += [Pool([a], [b]) for a, b in _suspect(matches, everything, spare)]
    return Pairing(matches + named, doubtful, spare)


def is_incidental(array: LayerArray) -> bool:
    """Whether two models of one architecture may well differ in it."""
    return array.in_head or is_buffer(array)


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
    """What `rename` joins although the sizes differ, such as a table that will grow."""
    named = Pool(*([array for array in side if array.renames] for side in spare))
    keys = [[(a.renames, a.block, tokens(a.path[-2:])) for a in side] for side in named]
    pools = grouped(named, keys).values()
    return [(a[0], b[0]) for a, b in pools if len(a) == len(b) == 1]


def _alike(spare: Pool) -> list[Pool]:
    """Arrays that were told apart, but left one of the same shape over on either side."""
    left = Pool(*([a for a in side if not is_buffer(a) and not a.is_bias] for side in spare))
    keys = [[(array.size, array.in_head) for array in side] for side in left]
    return [pool for pool in grouped(left, keys).values() if all(pool) and same_shapes(pool)]


def _suspect(matches: list[Match], everything: Pool, spare: Pool) -> Iterator[Match]:
    """Those that only their sizes have joined, and whose names speak against it."""
    around = [frozenset().union(*(words(a.path) for a in side if a.block)) for side in everything]
    differ = not all(is_incidental(array) for side in spare for array in side)
    for match in matches:
        source, target = match
        if source.outputs or target.outputs:
            continue
        is_renamed = tokens(source.path[-2:]) != tokens(target.path[-2:])
        if is_renamed and (_are_opposed(*match) or _are_both_fused(*match)):
            yield match
        elif differ and _is_commonplace(source) and not (source.in_head and target.in_head):
            ours, theirs = (words(a.path) - known for a, known in zip(match, around, strict=True))
            if ours and theirs and ours.isdisjoint(theirs):
                yield match


def _are_opposed(source: LayerArray, target: LayerArray) -> bool:
    choices = [{*QKV}] if source.block else [{*QKV}, {"pre", "post"}]
    ours, theirs = words(source.path[-2:]), words(target.path[-2:])
    return any(ours & among and theirs & among and not ours & theirs & among for among in choices)


def _are_both_fused(source: LayerArray, target: LayerArray) -> bool:
    """Two fused layers of different names need not order their outputs alike."""
    return is_fused(source.path) and is_fused(target.path)


def _is_commonplace(array: LayerArray) -> bool:
    """Whether it is a norm or a square matrix outside the blocks, as many unrelated layers are."""
    return array.block is None and not array.is_bias and len(set(array.shape) - {1}) == 1
