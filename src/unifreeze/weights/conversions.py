"""Which pairs of arrays fit in shape, layout and dtype, and what is wrong with the others."""

import contextlib
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from unifreeze.backends.layouts import Stored
from unifreeze.weights.align import ArrayOrLayer, Pair
from unifreeze.weights.decide import Decider, Doubt
from unifreeze.weights.model import ModelArray
from unifreeze.weights.moves import Move
from unifreeze.weights.options import Declared

_NO_MOVE = Move((), (), ())


class Conversion(NamedTuple):
    source: ArrayOrLayer
    target: ArrayOrLayer
    move: Move
    grows: bool = False


def constant(source: ModelArray, target: ModelArray) -> int | None:
    """What fills the bookkeeping of statistics that come from another framework."""
    ours, theirs = source.statistic, target.statistic
    return theirs.constant if theirs and theirs != ours else None


def find_conversions(
    pairs: Sequence[Pair],
    source: Sequence[ModelArray],
    target: Sequence[ModelArray],
    layouts: Mapping[int, Declared],
    growing: Container[int] | None,
) -> tuple[list[Conversion], dict[str, list[str]]]:
    """The pairs that fit, and the target paths of the others by what is wrong with them.

    `growing` is `None` where the user has no `grow` or `reset` to turn to.
    """
    stored = [(_stored(pair.source, source), _stored(pair.target, target)) for pair in pairs]
    said = [layouts.get(pair.target.part) for pair in pairs]
    decider = Decider((*sides, word) for sides, word in zip(stored, said, strict=True))
    conversions, problems = [], {}
    for pair, (ours, theirs) in zip(pairs, stored, strict=True):
        j = pair.target.part
        a, b = source[pair.source.part], target[j]
        if b.purpose == "transient" or constant(a, b) is not None:
            conversions.append(Conversion(*pair, _NO_MOVE))
            continue
        if a.dtype.startswith("key") or _is_float(a) != _is_float(b):
            problem = f"the source holds {a.dtype}, and the target {b.dtype}"
        else:
            try:
                if move := decider.move(ours, theirs, layouts.get(j), j in (growing or ())):
                    conversions.append(Conversion(*pair, move, move.shape != theirs.shape))
                    continue
                problem = _misfit(decider, ours, theirs, layouts.get(j), growing is not None)
            except Doubt as doubt:
                problem = str(doubt)
        problems.setdefault(problem, []).append(str(b))
    return conversions, problems


def _stored(end: ArrayOrLayer, parts: Sequence[ModelArray]) -> Stored:
    part = parts[end.part]
    if end.layer is None:
        return Stored(part.layout, part.shape)
    axis = end.layer.axis
    return Stored(part.layout.of_one_layer(axis, part.shape[axis]), end.shape(parts))


def _misfit(
    decider: Decider, ours: Stored, theirs: Stored, declared: Declared | None, can_reset: bool
) -> str:
    def fits(said: Declared | None, grow: bool = False) -> bool:
        with contextlib.suppress(Doubt):
            return decider.move(ours, theirs, said, grow) is not None
        return True

    problem = f"the source has {ours.shape}, and the target {theirs.shape}"
    if declared is not None and fits(None):
        return f"{problem}, which does not fit the layout {declared!r}. Take it out of layouts="
    if len(ours.shape) > 1 and sorted(ours.shape) == sorted(theirs.shape):
        words = " or ".join(repr(word) for word in ("same", "transposed") if fits(word))
        fix = f"say {words} in layouts=" if words else "transpose it in the source"
        return f"{problem}. If only the order differs, {fix}"
    if not can_reset:
        return problem
    can_grow = math.prod(ours.shape) < math.prod(theirs.shape) and fits(declared, grow=True)
    return f"{problem}. Name it in {'grow= or reset=' if can_grow else 'reset='}"


def _is_float(part: ModelArray) -> bool:
    return bool(jnp.issubdtype(jnp.dtype(part.dtype), jnp.inexact))
