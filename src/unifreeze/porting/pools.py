"""Arrays of two models that may correspond, and the ways to divide them further."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from unifreeze.porting import heuristics
from unifreeze.porting.arrays import LayerArray, tokens
from unifreeze.text import first_few
from unifreeze.weights.moves import with_merged_heads


class Pool(NamedTuple):
    source: list[LayerArray]
    target: list[LayerArray]

    @property
    def is_even(self) -> bool:
        return len(self.source) == len(self.target)


Match = tuple[LayerArray, LayerArray]
Clue = Callable[[Pool], list[list[Hashable]]]
_Said = list[list[frozenset[str]]]
"""For each side, the words of each array."""


def listed(arrays: Sequence[LayerArray]) -> str:
    return first_few(list(dict.fromkeys(map(str, arrays))), 4)


def by_size(everything: Pool) -> list[Pool]:
    """The first pools. If the two models have just the same paths, each path is one."""
    paths = [[tokens(array.path) for array in side] for side in everything]
    has_stack = any(array.layers for side in everything for array in side)
    by_path = Counter(paths[0]) == Counter(paths[1]) and (same_runs(everything) or not has_stack)
    keys = [
        [
            (array.renames, array.size, array.layer_sizes, array.is_bias, by_path and path)
            for array, path in zip(side, names, strict=True)
        ]
        for side, names in zip(everything, paths, strict=True)
    ]
    return list(grouped(everything, keys).values())


def same_runs(everything: Pool) -> bool:
    ours, theirs = ({array.block for array in side} - {None} for side in everything)
    return ours == theirs


def unnumbered_clues(
    everything: Pool, by_shape: Sequence[heuristics.Keys], *, strict: bool = False
) -> list[Clue]:
    """Those that read names, and then `by_shape`. If `strict`, no word counts by chance."""
    by_words = functools.partial(_shared_words, heuristics.used_alike(*everything), strict)
    return [on_each_side(heuristics.by_name), by_words, *map(on_each_side, by_shape)]


def numbers_disagree(everything: Pool, pools: list[Pool]) -> bool:
    """Whether the shapes show that the two models number their blocks in different orders."""
    for pool in (pool for pool in pools if not any(array.renames for array in pool.source)):
        ours, theirs = (sorted(filter(None, (array.block for array in side))) for side in pool)
        if len(ours) == len(theirs) and ours != theirs:
            return same_runs(everything)
    return False


def divide(pool: Pool, usable: list[Clue]) -> list[Pool]:
    """The parts under the first clue that divides both sides in the same way, if one does."""
    for clue in usable:
        parts = grouped(pool, clue(pool))
        if len(parts) > 1 and all(part.is_even for key, part in parts.items() if key is not None):
            return list(parts.values())
    return []


def on_each_side(clue: heuristics.Keys) -> Clue:
    return lambda pool: [clue(side) for side in pool]


def in_order(pool: Pool) -> list[list[Hashable]]:
    """Counting says nothing where one side has more."""
    return [heuristics.by_order(side) if pool.is_even else [None] * len(side) for side in pool]


def _shared_words(alike: frozenset[str], strict: bool, pool: Pool) -> list[list[Hashable]]:
    """Of each path, the words that both sides use equally often."""
    said = [[heuristics.meanings(array, alike) for array in side] for side in pool]
    ours, theirs = (Counter(word for found in side for word in found) for side in said)
    shared = {word for word, count in ours.items() if theirs[word] == count}
    if strict:
        shared = {word for word in shared if _is_telling(word, shared, said)}
    return [[found & shared or None for found in side] for side in said]


def _is_telling(word: str, shared: set[str], said: _Said) -> bool:
    """Whether the arrays with `word` are the same ones on both sides.

    They are if all the others have `shared` words of their own, or if no word qualifies it on one
    side alone, as `cross` does in `cross_attention` against `attention`.
    """
    having = [[found for found in side if word in found] for side in said]
    rivals = shared.difference(*having[0], *having[1])
    if all(word in found or found & rivals for side in said for found in side):
        return True
    beside = [frozenset.intersection(*side) for side in having]
    return all(beside[i] - frozenset.intersection(*said[i]) <= beside[1 - i] for i in (0, 1))


def grouped(pool: Pool, keys: Sequence[Sequence[Hashable]]) -> dict[Hashable, Pool]:
    parts: dict[Hashable, Pool] = defaultdict(lambda: Pool([], []))
    for side in (0, 1):
        for array, key in zip(pool[side], keys[side], strict=True):
            parts[key][side].append(array)
    return parts


def same_shapes(pool: Pool) -> bool:
    """Whether each shape has one on the other side that is the same but for its layout."""
    if any(array.share != 1 for side in pool for array in side):
        return True
    ours, theirs = ({tuple(n for n in a.shape if n > 1) for a in side} for side in pool)
    return all(
        any(_is_relayout(shape, other) or _is_relayout(other, shape) for other in others)
        for shapes, others in ((ours, theirs), (theirs, ours))
        for shape in shapes
    )


def _is_relayout(fine: tuple[int, ...], coarse: tuple[int, ...]) -> bool:
    joined = with_merged_heads(fine) if len(fine) <= 3 else []
    return sorted(coarse) in map(sorted, (fine, *joined))
