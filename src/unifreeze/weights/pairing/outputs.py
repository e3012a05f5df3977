"""Brackets in `rename`: which axis of a fused layer counts the outputs that they pick."""

import itertools
import math
from collections.abc import Iterator, Sequence

from unifreeze.backends.layouts import LayerType, Stored
from unifreeze.backends.registry import backend_of_family
from unifreeze.errors import SpecError
from unifreeze.planning.indexing import OutOfRange, axis_runs
from unifreeze.regions.intervals import Intervals
from unifreeze.spec.parser import parse_selection
from unifreeze.spec.syntax import Index, Slice
from unifreeze.weights.model import ModelArray
from unifreeze.weights.options import Declared, Question, plausible
from unifreeze.weights.pairing.pieces import Outputs, Pair, Piece
from unifreeze.weights.readings import has_foreign_name


def with_outputs(
    pair: Pair,
    brackets: tuple[str | None, str | None],
    source: Sequence[ModelArray],
    target: Sequence[ModelArray],
    declared: Declared | None,
) -> Pair:
    """`pair` cut down to what the brackets pick on each side.

    Where a side's own evidence leaves several axes, those count that make the two sides fit.
    """
    sides = (source, target)
    options = list(itertools.starmap(Pair, itertools.product(*map(_cuts, pair, brackets, sides))))

    def narrowed(word: Declared | None) -> list[Pair]:
        def is_ordinary(option: Pair) -> bool:
            ours, theirs = map(as_stored, option, sides)
            return any(not x.unsupported for x in plausible(Question(ours, theirs, word)))

        tests = [
            lambda option: option.source.size(source) == option.target.size(target),
            lambda option: not any(map(_cuts_a_stack, option, sides)),
            is_ordinary,
        ]
        left = options
        for test in tests:
            left = (list(filter(test, left)) or left) if left[1:] else left
        return left

    first, *others = found = narrowed(declared)
    if others and first.source.size(source) == first.target.size(target):
        side = int(len({option.source for option in found}) == 1)
        part = sides[side][pair[side].part]
        trials = {word: narrowed(word) for word in ("same", "transposed", "conv")}
        cuts = {word: left[0][side].outputs for word, left in trials.items() if len(left) == 1}
        words = [f"{word!r} if it is axis {cut.axes[0]}" for word, cut in cuts.items() if cut]
        say = f"In layouts=, say {', or '.join(words)}. Or leave" if words else "Leave"
        raise SpecError(
            f"rename: nothing says which axis of '{part}' {part.shape} counts the outputs "
            f"{brackets[side]}. {say} the brackets out and cut it in convert=."
        )
    return first


def _picked(brackets: str, length: int) -> Intervals:
    """The positions that `brackets` pick of `length` outputs. Empty if they do not fit."""
    [index] = parse_selection(brackets).selectors[0].steps
    assert isinstance(index, Index)
    item, *more = index.items
    if more:
        raise SpecError(f"rename: {brackets} has several axes, but brackets count only outputs")
    if isinstance(item, Slice) and item.step < 0:
        raise SpecError(f"rename: {brackets} counts down, but only convert= reorders outputs")
    try:
        return axis_runs(item, length)
    except OutOfRange:
        return ()


def as_stored(piece: Piece, parts: Sequence[ModelArray]) -> Stored:
    """One piece, as far as its layout goes."""
    part = parts[piece.part]
    layout = part.layout
    for axis, _ in sorted(piece.layers, reverse=True):
        layout = layout.of_one_layer(axis, part.shape[axis])
    if piece.outputs:
        layout = layout._replace(bias=None, types=tuple(map(_with_one_output_axis, layout.types)))
    return Stored(layout, piece.shape(parts))


def as_ordinary_matrix(
    piece: Piece, parts: Sequence[ModelArray]
) -> tuple[Stored, tuple[int, ...]] | None:
    """Some outputs of an untyped matrix in its framework's order, and how its axes were permuted.

    The brackets have shown where its outputs are, which a square part of it no longer does.
    """
    layout, shape = as_stored(piece, parts)
    if not piece.outputs or layout.types or layout.order is None or len(shape) < 2:
        return None
    stacks = {stack.axis for stack in parts[piece.part].stacks}
    axes = piece.axes(parts)
    matrix = [k for k, axis in enumerate(axes) if axis not in stacks or len(axes) == 2]
    if len(matrix) != 2 or layout.category not in ("matrix", "unknown"):
        return None
    order = list(range(len(shape)))
    if axes[matrix[layout.order == "in_out"]] != piece.outputs.axes[0]:
        order[matrix[0]], order[matrix[1]] = matrix[1], matrix[0]
    name = backend_of_family(layout.family).weight_name or layout.name
    layout = layout._replace(
        name=name, category="matrix", layer="linear", typed=True, may_be_reversed=False
    )
    return Stored(layout, tuple(shape[k] for k in order)), tuple(order)


def _with_one_output_axis(layer: LayerType) -> LayerType:
    pairs = itertools.pairwise((None, *layer.axes))
    return layer._replace(axes=tuple(b for a, b in pairs if b and not a == b == "out"))


def _cuts(piece: Piece, brackets: str | None, parts: Sequence[ModelArray]) -> list[Piece]:
    if brackets is None:
        return [piece]
    part, axes = parts[piece.part], piece.axes(parts)
    found, lengths = [], []
    for own in dict.fromkeys(_output_axes(as_stored(piece, parts))):
        whole = tuple(axes[k] for k in own)
        lengths.append(math.prod(part.shape[axis] for axis in whole))
        if runs := _picked(brackets, lengths[-1]):
            found.append(piece._replace(outputs=Outputs(whole, runs)))
    if not found:
        count = f" {lengths[0]}" if lengths else ""
        raise SpecError(
            f"rename: {brackets} is not among the{count} outputs of '{part}' {part.shape}"
        )
    # Axes of length 1 beside the others give the same cut again.
    by_cut = {
        tuple(a for a in x.outputs.axes if part.shape[a] > 1): x for x in found[::-1] if x.outputs
    }
    return [piece for piece in found if piece in by_cut.values()]


def _output_axes(array: Stored) -> Iterator[tuple[int, ...]]:
    """The runs of axes that may count its outputs, the most ordinary first."""
    layout, shape = array
    rank = len(shape)
    single = [axis for axis in range(rank) if axis != layout.stack] or list(range(rank))
    if layout.is_described:
        for layer in layout.types:
            own = (single if len(single) == len(layer.axes) else range(rank))[-len(layer.axes) :]
            yield tuple(k for k, axis in zip(own, layer.axes, strict=False) if axis == "out")
        return
    trailing = [tuple(range(k, rank)) for k in reversed(range(rank))]
    if rank < 2 or layout.category == "plain":
        yield from [(axis,) for axis in reversed(single)] + trailing
        return
    last = [(single[-1],), *trailing[:-1]]
    first = [(axis,) for axis in (*single[-2:-1], single[0], 0, rank - 2)]
    usual, reverse = (first, last[:1]) if layout.order == "out_in" else (last, first[:1])
    if bias := layout.bias:
        lengths = {*bias, *(math.prod(bias[k:]) for k in range(len(bias)))}

        def fitting(runs: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
            return [run for run in runs if math.prod(shape[k] for k in run) in lengths]

        if not fitting(usual) and (others := fitting([(k,) for k in single])):
            yield from others
            return
        usual, reverse = fitting(usual) or usual, fitting(reverse)
    yield from usual
    if layout.order is None or layout.may_be_reversed or has_foreign_name(layout):
        yield from reverse


def _cuts_a_stack(piece: Piece, parts: Sequence[ModelArray]) -> bool:
    stacks = {stack.axis for stack in parts[piece.part].stacks}
    return bool(piece.outputs and stacks.intersection(piece.outputs.axes))
