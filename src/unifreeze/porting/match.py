"""Which arrays of two models correspond, as far as a spec needs to know.

Arrays of one size start in one pool. Clues divide a pool until the spec treats all of its source
arrays alike. A clue counts only if it divides both sides in the same way.
"""

from collections.abc import Hashable, Mapping

from unifreeze.errors import MismatchError
from unifreeze.porting import heuristics
from unifreeze.porting.arrays import LayerArray
from unifreeze.porting.pools import (
    Clue,
    Pool,
    by_size,
    divide,
    in_order,
    listed,
    numbers_disagree,
    on_each_side,
    same_runs,
    same_shapes,
    unnumbered_clues,
)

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


def pair(
    source: list[LayerArray], target: list[LayerArray], treatment: Mapping[LayerArray, Hashable]
) -> tuple[list[Pool], Pool]:
    """Pools whose source arrays all have one treatment, and the arrays without a counterpart."""
    everything = Pool(source, target)
    pending = by_size(everything)
    usable = _usable_clues(everything, pending)
    settled, doubtful, uneven = [], [], []
    while pending:
        pool = pending.pop()
        if pool.is_even and len({treatment[array] for array in pool.source}) == 1:
            (settled if same_shapes(pool) else uneven).append(pool)
        elif pool.source and pool.target and (parts := divide(pool, usable)):
            pending += parts
        else:
            (doubtful if pool.is_even and same_shapes(pool) else uneven).append(pool)
    spare = _spare(uneven[::-1], everything)
    if doubtful:
        raise _in_doubt(doubtful[::-1])
    return settled, spare


def _usable_clues(everything: Pool, pools: list[Pool]) -> list[Clue]:
    """In the order of trust."""
    shapes = (heuristics.by_role, heuristics.by_lengths, heuristics.by_outputs, heuristics.by_kind)
    unnumbered = unnumbered_clues(everything, shapes)
    if numbers_disagree(everything, pools):
        return unnumbered
    by_block = [on_each_side(heuristics.by_block)] if same_runs(everything) else []
    return [*by_block, *unnumbered, in_order]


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
    raise another_architecture(Pool(*real), everything)


def another_architecture(unmatched: Pool, everything: Pool) -> MismatchError:
    sizes = [sum(array.size for array in side) for side in everything]
    lines = [
        f"  unmatched in the {name}: {listed(extra)}"
        for name, extra in zip(("source", "target"), unmatched, strict=True)
        if extra
    ]
    advice = "Check 'rename'." if any(a.renames for side in unmatched for a in side) else _ADVICE
    return MismatchError(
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
    are_names = names[0] != names[1] and not any(name.isdigit() for name in names)
    if len(ours) > 1 and len(theirs) > 1 and are_names:
        return {f"**.{names[0]}": f"**.{names[1]}"}
    return {".".join(ours): ".".join(theirs)}
