"""Which arrays of two models correspond, as far as a spec needs to know.

Arrays of one size start in one pool. Clues divide a pool until the spec treats all of its source
arrays alike. A clue counts only if it divides both sides in the same way.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from unifreeze.errors import MismatchError
from unifreeze.porting import heuristics
from unifreeze.porting.arrays import LayerArray, tokens
from unifreeze.text import first_few
from unifreeze.weights.moves import with_merged_heads

# A pooler that only one model has is a variant; much more than that is another architecture.
_SPARE_SHARE = 0.1
_ADVICE = (
    "If one layer holds what the other model keeps in several, say which of its outputs are "
    "which, as in rename={'**.gate': '**.gate_up[:1024]'}."
)
FUSED_ADVICE = (
    "A fused layer does not show which of its outputs are queries, keys and values. Say it with "
    "rename and a slice of the outputs on the fused side, as in {'**.query': '**.qkv[:768]'}."
)


class Pool(NamedTuple):
    source: list[LayerArray]
    target: list[LayerArray]

    @property
    def is_even(self) -> bool:
        return len(self.source) == len(self.target)


_Clue = Callable[[Pool], list[list[Hashable]]]


def pair(
    source: list[LayerArray], target: list[LayerArray], treatment: Mapping[LayerArray, Hashable]
) -> tuple[list[Pool], Pool]:
    """Pools whose source arrays all have one treatment, and the arrays without a counterpart."""
    everything = Pool(source, target)
    pending = _by_size(everything)
    usable = _usable_clues(everything, pending)
    settled, doubtful, uneven = [], [], []
    while pending:
        pool = pending.pop()
        if pool.is_even and len({treatment[array] for array in pool.source}) == 1:
            (settled if _same_shapes(pool) else uneven).append(pool)
        elif pool.source and pool.target and (parts := _divide(pool, usable)):
            pending += parts
        else:
            (doubtful if pool.is_even and _same_shapes(pool) else uneven).append(pool)
    spare = _spare(uneven[::-1], everything)
    if doubtful:
        raise _in_doubt(doubtful[::-1])
    return settled, spare


def listed(arrays: Sequence[LayerArray]) -> str:
    return first_few(list(dict.fromkeys(map(str, arrays))), 4)


def _by_size(everything: Pool) -> list[Pool]:
    """The first pools. If the two models have just the same paths, each path is one."""
    paths = [[tokens(array.path) for array in side] for side in everything]
    has_stack = any(array.layer for side in everything for array in side)
    by_path = Counter(paths[0]) == Counter(paths[1]) and (_same_runs(everything) or not has_stack)
    keys = [
        [
            (array.renames, array.size, array.layer_sizes, array.is_bias, by_path and path)
            for array, path in zip(side, names, strict=True)
        ]
        for side, names in zip(everything, paths, strict=True)
    ]
    return list(_grouped(everything, keys).values())


def _same_runs(everything: Pool) -> bool:
    ours, theirs = ({array.block for array in side} - {None} for side in everything)
    return ours == theirs


def _usable_clues(everything: Pool, pools: list[Pool]) -> list[_Clue]:
    """In the order of trust."""
    shapes = (heuristics.by_role, heuristics.by_lengths, heuristics.by_outputs, heuristics.by_kind)
    by_words = functools.partial(_shared_words, heuristics.used_alike(*everything))
    unnumbered = [_on_each_side(heuristics.by_name), by_words, *map(_on_each_side, shapes)]
    if not _same_runs(everything):
        return [*unnumbered, _in_order]
    for pool in (pool for pool in pools if not any(array.renames for array in pool.source)):
        ours, theirs = (sorted(filter(None, (array.block for array in side))) for side in pool)
        if len(ours) == len(theirs) and ours != theirs:
            # The shapes show that the two models number their layers in different orders.
            return unnumbered
    return [_on_each_side(heuristics.by_block), *unnumbered, _in_order]


def _divide(pool: Pool, usable: list[_Clue]) -> list[Pool]:
    for clue in usable:
        parts = _grouped(pool, clue(pool))
        if len(parts) > 1 and all(part.is_even for key, part in parts.items() if key is not None):
            return list(parts.values())
    return []


def _on_each_side(clue: Callable[[Sequence[LayerArray]], list[Hashable]]) -> _Clue:
    return lambda pool: [clue(side) for side in pool]


def _in_order(pool: Pool) -> list[list[Hashable]]:
    """Counting says nothing where one side has more."""
    return [heuristics.by_order(side) if pool.is_even else [None] * len(side) for side in pool]


def _shared_words(alike: frozenset[str], pool: Pool) -> list[list[Hashable]]:
    """Of each path, the words that both sides use equally often."""
    said = [[heuristics.meanings(array, alike) for array in side] for side in pool]
    ours, theirs = (Counter(word for found in side for word in found) for side in said)
    shared = {word for word, count in ours.items() if theirs[word] == count}
    return [[found & shared or None for found in side] for side in said]


def _grouped(pool: Pool, keys: Sequence[Sequence[Hashable]]) -> dict[Hashable, Pool]:
    parts: dict[Hashable, Pool] = defaultdict(lambda: Pool([], []))
    for side in (0, 1):
        for array, key in zip(pool[side], keys[side], strict=True):
            parts[key][side].append(array)
    return parts


def _same_shapes(pool: Pool) -> bool:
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


def _spare(uneven: list[Pool], everything: Pool) -> Pool:
    """What one model has beyond the other. Raises if that makes it another architecture."""
    spare = Pool(*([array for pool in uneven for array in pool[side]] for side in (0, 1)))
    real = [[array for array in side if not heuristics.is_buffer(array)] for side in spare]
    minor = all(
        sum(array.size for array in extra) <= _SPARE_SHARE * sum(array.size for array in side)
        and not any(array.block or array.renames for array in extra)
        for extra, side in zip(real, everything, strict=True)
    )
    if minor and not all(real):
        return spare
    sizes = [sum(array.size for array in side) for side in everything]
    lines = [
        f"  unmatched in the {name}: {listed(extra)}"
        for name, extra in zip(("source", "target"), real, strict=True)
        if extra
    ]
    advice = "Check 'rename'." if any(a.renames for side in real for a in side) else _ADVICE
    raise MismatchError(
        f"the two models are not the same architecture ({sizes[0]:,} and {sizes[1]:,} "
        "parameters):\n" + "\n".join([*lines, advice])
    )


def _in_doubt(pools: list[Pool]) -> MismatchError:
    first, *others = [pool for pool in pools if not pool.source[0].is_bias] or pools
    ours, theirs = (side[0] for side in first)
    lines = [
        "the spec treats these arrays differently, but nothing says which is which in the target:",
        f"  in the source: {listed(first.source)}",
        f"  in the target: {listed(first.target)}",
    ]
    if others:
        lines.append(f"  also in doubt: {listed([pool.source[0] for pool in others])}")
    fused = [array for side in first for array in side if array.share != 1]
    advice = f"Say it with rename, as in rename={_example(ours, theirs)} if those two are one."
    return MismatchError("\n".join([*lines, FUSED_ADVICE if fused else advice]))


def _example(source: LayerArray, target: LayerArray) -> dict[str, str]:
    ours, theirs = (
        a.path[:-1] if a.is_in_layer and a.path[1:] else a.path for a in (source, target)
    )
    names = [path[-1] if path else "" for path in (ours, theirs)]
    if len(ours) > 1 and len(theirs) > 1 and not any(name.isdigit() for name in names):
        return {f"**.{names[0]}": f"**.{names[1]}"}
    return {".".join(ours): ".".join(theirs)}
