"""How each pair of pieces crosses, and what is wrong with those that cannot."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from unifreeze.backends.layouts import Stored
from unifreeze.errors import SpecError
from unifreeze.regions.grid import minus, overlap
from unifreeze.regions.region import Region
from unifreeze.weights.decide import Decider, Doubt
from unifreeze.weights.model import ModelArray
from unifreeze.weights.moves import Move, Resizing
from unifreeze.weights.options import Declared
from unifreeze.weights.pairing.outputs import as_ordinary_matrix, as_stored
from unifreeze.weights.pairing.pieces import Pair, Piece
from unifreeze.weights.report import listed
from unifreeze.weights.values.resize import grid_of, is_named_for_positions, resized

Action = Literal["copied", "grown", "shrunk", "resized", "converted"]
Functions = Mapping[int, Sequence[tuple[Region, Callable[..., Any]]]]
"""For each array, the entries of `convert` that select some of it, in their order."""

# For arrays whose axes were permuted for the question, so that its own words would mislead.
_EITHER_WAY = (
    "it fits either way round. Say 'same' if both sides have its outputs on the same axis, and "
    "else 'transposed'. Say it in layouts={selector: ...}"
)


class Conversion(NamedTuple):
    """What fills one piece of the target: a move of one source, or a function of several."""

    sources: tuple[Piece, ...]
    target: Piece
    how: Move | Callable[..., Any]
    action: Action = "copied"

    @property
    def source(self) -> Piece:
        return self.sources[0]

    def inverse(self) -> "Conversion":
        assert isinstance(self.how, Move)
        action = "shrunk" if self.action == "grown" else self.action
        return Conversion((self.target,), self.source, self.how.inverse(), action)


class Allowed(NamedTuple):
    """The arrays of the target whose shapes may differ from the source's, and how."""

    grow: Container[int] = ()
    shrink: Container[int] = ()
    resize: Container[int] = ()


Advice = Callable[[Sequence[str]], str]
"""What to do about shapes that differ, given the keywords of `Allowed` that would make them fit."""


def constant(source: ModelArray, target: ModelArray) -> int | None:
    """What fills the bookkeeping of statistics that come from another framework."""
    ours, theirs = source.statistic, target.statistic
    return theirs.constant if theirs and theirs != ours else None


def settled(pair: Pair, value: int, target: Sequence[ModelArray]) -> Conversion:
    """The conversion that fills a statistic's counter or flag with `value`."""
    shape = pair.target.shape(target)
    return Conversion((pair.source,), pair.target, lambda _: np.full(shape, value))


def by_functions(
    pairs: Sequence[Pair], target: Sequence[ModelArray], functions: Functions
) -> tuple[list[Conversion], list[Pair]]:
    """The conversions that the user has written, and the pairs that are left."""
    sources: dict[Piece, list[Piece]] = defaultdict(list)
    for pair in pairs:
        if pair.target.part in functions:
            sources[pair.target].append(pair.source)
    found = {}
    for piece, landed in sources.items():
        own = piece.region(target)
        for region, function in functions[piece.part]:
            if not minus(own, [region]):
                found[piece] = Conversion(tuple(landed), piece, function, "converted")
            elif overlap(own, region):
                raise SpecError(
                    f"convert selects a slice of '{piece.text(target)}', but a function gives all "
                    "of what its sources fill. Leave the brackets out."
                )
    return list(found.values()), [pair for pair in pairs if pair.target not in found]


def find_conversions(
    pairs: Sequence[Pair],
    source: Sequence[ModelArray],
    target: Sequence[ModelArray],
    layouts: Mapping[int, Declared],
    allowed: Allowed,
    advice: Advice,
) -> tuple[list[Conversion], list[str]]:
    """The pairs that fit, and the sections of an error that says what is wrong with the others."""
    asked = [_asked(pair, source, target, layouts.get(pair.target.part)) for pair in pairs]
    decider = Decider((x.source, x.target, x.declared) for x in asked)
    conversions, problems = [], {}
    for pair, question in zip(pairs, asked, strict=True):
        a, b = source[pair.source.part], target[pair.target.part]
        if b.purpose == "transient":
            found = Conversion((pair.source,), pair.target, np.asarray)
        elif (value := constant(a, b)) is not None:
            found = settled(pair, value, target)
        elif a.dtype.startswith("key") or _is_float(a.dtype) != _is_float(b.dtype):
            found = f"the source holds {a.dtype}, and the target {b.dtype}"
        else:
            try:
                found = _fitting(decider, pair, question, allowed)
            except Doubt as doubt:
                is_turned = any(x and list(x) != sorted(x) for x in question.orders)
                found = _EITHER_WAY if is_turned else str(doubt)
        if isinstance(found, Conversion):
            conversions.append(found)
        else:
            problem = found or _misfit(decider, question, b, allowed, pair, advice)
            problems.setdefault(problem, []).append(str(b))
    return conversions, [
        f"{problem[0].upper()}{problem[1:]}:\n{listed(paths)}"
        for problem, paths in problems.items()
    ]


class _Asked(NamedTuple):
    source: Stored
    target: Stored
    declared: Declared | None
    orders: tuple[tuple[int, ...] | None, ...] = (None, None)
    """How the axes of each side were permuted to give these."""


def _asked(
    pair: Pair, source: Sequence[ModelArray], target: Sequence[ModelArray], word: Declared | None
) -> _Asked:
    sides = as_stored(pair.source, source), as_stored(pair.target, target)
    found: Iterable[tuple[Stored, tuple[int, ...]] | None] = (None, None)
    if pair.source.outputs or pair.target.outputs:
        if word is None and any(side.layout.category == "matrix" for side in sides):
            found = map(as_ordinary_matrix, pair, (source, target))
    elif word != "same":
        axes = list(map(_boxed_layer_axis, pair, (source, target)))
        if None not in axes and axes[0] != axes[1]:
            found = (_with_layers_first(x, axis or 0) for x, axis in zip(sides, axes, strict=True))
    (ours, first), (theirs, second) = (x or (y, None) for x, y in zip(found, sides, strict=True))
    return _Asked(ours, theirs, word, (first, second))


def _boxed_layer_axis(piece: Piece, parts: Sequence[ModelArray]) -> int | None:
    stacks = () if piece.layers else parts[piece.part].stacks
    return stacks[0].axis if stacks and stacks[0].is_boxed else None


def _with_layers_first(array: Stored, axis: int) -> tuple[Stored, tuple[int, ...]]:
    order = (axis, *(k for k in range(len(array.shape)) if k != axis))
    layout = array.layout._replace(stack=0, spare=(0,), bias=None)
    return Stored(layout, tuple(array.shape[k] for k in order)), order


def _fitting(decider: Decider, pair: Pair, asked: _Asked, allowed: Allowed) -> Conversion | None:
    j, (ours, theirs, declared, orders) = pair.target.part, asked
    if j in allowed.resize and (grid := grid_of(ours.shape, theirs.shape)):
        return Conversion((pair.source,), pair.target, functools.partial(resized, grid), "resized")
    ways: list[tuple[Resizing, Action]] = []
    if j in allowed.grow and not pair.target.outputs:
        ways.append(("grow", "grown"))
    if j in allowed.shrink and not pair.target.outputs:
        ways.append(("shrink", "shrunk"))
    for resizing, action in ways or [(None, "copied")]:
        if move := decider.move(ours, theirs, declared, resizing):
            is_exact = (move.source_shape, move.shape) == (ours.shape, theirs.shape)
            move = move.between_permuted(*orders)
            return Conversion((pair.source,), pair.target, move, "copied" if is_exact else action)
    return None


def _misfit(
    decider: Decider, asked: _Asked, part: ModelArray, allowed: Allowed, pair: Pair, advice: Advice
) -> str:
    ours, theirs, declared, _ = asked

    def fits(said: Declared | None, resizing: Resizing = None) -> bool:
        with contextlib.suppress(Doubt):
            return decider.move(ours, theirs, said, resizing) is not None
        return True

    problem = f"the source has {ours.shape}, and the target {theirs.shape}"
    if declared is not None and fits(None):
        return f"{problem}, which does not fit the layout {declared!r}. Take it out of layouts="
    if len(ours.shape) > 1 and sorted(ours.shape) == sorted(theirs.shape):
        words = " or ".join(repr(word) for word in ("same", "transposed") if fits(word))
        fix = f"say {words} in layouts=" if words else "transpose it in convert="
        return f"{problem}. If only the order differs, {fix}"
    if pair.source.outputs or pair.target.outputs:
        return f"{problem}, once cut. Check the brackets in rename="
    if pair.target.part in allowed.resize:
        problem += ", which are not two square grids after the same prefix tokens"
    ways = [way for way in ("grow", "shrink") if fits(declared, way)]
    if is_named_for_positions(part.path) and (grid := grid_of(ours.shape, theirs.shape)):
        may_be_of_text = grid.prefix == 0 and len(ours.shape) == 2
        ways = ["resize", *ways] if may_be_of_text else ["resize"]
    return problem + advice(ways)


@functools.cache
def _is_float(dtype: str) -> bool:
    return bool(jnp.issubdtype(jnp.dtype(dtype), jnp.inexact))
