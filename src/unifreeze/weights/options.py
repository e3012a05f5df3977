"""The pairs of readings under which two arrays fit, and which of them have the evidence.

An option is plausible if it is the ordinary one, or if a sign speaks for all that is unusual in
it. Only where none of those fits are the shapes themselves taken as the sign for another.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from unifreeze.backends.layouts import TRANSPOSED, Stored, WeightLayout
from unifreeze.backends.registry import all_backends, backend_of_family
from unifreeze.weights.moves import Factor, Move, Resizing, matched
from unifreeze.weights.readings import Reading, has_foreign_name, move_between, readings

CONVOLUTIONS = ("conv", *TRANSPOSED)
LAYOUTS = ("same", "transposed", "heads_first", *CONVOLUTIONS)
"""What a user can say about a layer."""

Declared = str | tuple[str, str]
"""One of `LAYOUTS`, or one of `CONVOLUTIONS` for each side."""

Unusual = Literal[
    "transposed", "untransposed", "stacked", "stacked oddly", "reversed", "namesake", "loose"
]


class Question(NamedTuple):
    """How one array becomes another."""

    source: Stored
    target: Stored
    declared: Declared | None = None
    allowed: Resizing = None
    contrary: tuple[bool, bool] = (False, False)
    """For each side, whether a matrix like this one has turned out to be the other way round."""

    @property
    def sides(self) -> tuple[Stored, Stored]:
        return self.source, self.target

    @property
    def layouts(self) -> tuple[WeightLayout, WeightLayout]:
        return self.source.layout, self.target.layout

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.source.shape, self.target.shape

    @property
    def is_shuffled(self) -> bool:
        """Whether the same lengths come in another order, if only those of 1."""
        ours, theirs = self.shapes
        return ours != theirs and sorted(ours) == sorted(theirs)

    @property
    def resizing(self) -> Resizing:
        ours, theirs = map(math.prod, self.shapes)
        return None if ours == theirs else self.allowed


class Option(NamedTuple):
    move: Move
    readings: tuple[Reading, Reading] | None = None
    """`None` if the array is taken as it is, or as the user has said."""
    unsupported: frozenset[Unusual] = frozenset()
    """What is unusual about it, with no sign to speak for that."""
    stack_axes: tuple[int, int] | None = None
    """Where each side has its layers, if those differ."""


def plausible(question: Question) -> list[Option]:
    """The options that fit and have the best evidence."""
    if question.declared == "same":
        return _as_it_is(question)
    if (weights := as_weights(question)) is None:
        return _as_it_is(question) + ([] if question.declared else _restacked(question))
    question = weights
    if question.declared == "transposed":
        return _as_it_is(question, transposed=True)
    is_alike = are_alike(question) and not question.is_shuffled and not _words(question)
    alike = _as_it_is(question) if is_alike else []
    if alike and not any(question.contrary):
        return alike + _restacked(question)
    found = list(fitting(question))
    supported = [option for option in found if not option.unsupported]
    if alike:
        return alike + [x for x in supported if x.readings and not x.readings[0].has_window]
    if supported or question.resizing:
        return supported
    if not found:  # Some depthwise convolutions count their channels as inputs, against their bias.
        return [x for x in fitting(question, biases=False) if x.unsupported == {"loose"}]
    # The shapes are a sign for no more than it takes to make them fit.
    return [x for x in found if not any(y.unsupported < x.unsupported for y in found)]


def as_weights(question: Question) -> Question | None:
    """The question with both sides as weights of layers, or `None` if they have no layout."""
    if min(map(len, question.shapes)) < 2:
        return None
    question = question._replace(source=_as_weight(question, 0), target=_as_weight(question, 1))
    categories = {layout.category for layout in question.layouts}
    if "plain" in categories or (categories <= {"unknown", "table"} and not question.declared):
        return None
    return question


def _as_weight(question: Question, side: int) -> Stored:
    """A `weight` passes for a norm or a table by its layer's name, until more speaks against it."""
    array, other = question.sides[side], question.sides[1 - side]
    layout, has_window = array.layout, len(array.shape) > 2
    is_named_so = layout.category == "plain" or (layout.category == "table" and has_window)
    if layout.name != "weight" or not is_named_so:
        return array
    order = layout.order or backend_of_family(layout.family).layout
    if other.layout.category != "matrix":
        is_disputed = array.shape != other.shape or question.declared not in (None, "transposed")
        if not (has_window and is_disputed and other.layout.name == "weight"):
            return array
    elif not (other.layout.typed or has_window):
        if other.layout.name == "weight":
            return array
        order = None  # It may be a norm with two axes after all, which is copied as it is.
    # A norm with such a weight would be a stack of norms, which is no sign if it is no norm.
    if layout.category == "plain":
        layout = layout._replace(stack=None, depth=0, spare=())
    return array._replace(layout=layout._replace(category="matrix", order=order))


def are_alike(question: Question) -> bool:
    """Whether the ordinary reading is that both store it in one way, whichever that is.

    So it is when a model loads a file of its own framework.
    """
    a, b = question.layouts
    if a.types and b.types:
        return a.family == b.family and a.types == b.types
    if a.family != b.family:
        one_author = a.name == b.name and has_foreign_name(a) and has_foreign_name(b)
        return a.order == b.order and (a.order is None or one_author)
    if a.typed and b.typed:
        return (a.order, a.layer) == (b.order, b.layer)
    return a.category == b.category or a.order == b.order or None in (a.order, b.order)


def fitting(question: Question, biases: bool = True) -> Iterator[Option]:
    """Every pair of readings that the declaration, the types and the shapes allow."""
    a, b = question.layouts
    words = _words(question)
    sides = [_left_open(question, side, words and words[side], biases) for side in (0, 1)]
    # Two layers that have said what they are need not be of one kind.
    may_differ = bool(words) or all(len(x.types) == 1 for x in (a, b))
    for ours, theirs in itertools.product(*sides):
        pair = ours, theirs
        is_one_layer = len(ours.layers) == len(theirs.layers) and ours.groups == theirs.groups
        if not (is_one_layer and (may_differ or bool(ours.form) == bool(theirs.form))):
            continue
        if found := _fit(question, pair):
            unsupported = frozenset((*found[1], *_unsupported(question, pair, bool(words))))
            moved = ((i, j) for i, j in zip(ours.layers, theirs.layers, strict=True) if i != j)
            yield Option(found[0], pair, unsupported, next(moved, None))


def _fit(question: Question, pair: tuple[Reading, Reading]) -> tuple[Move, list[Unusual]] | None:
    """It is `loose` if an axis of length 1 does not count the same thing on both sides."""
    ours, theirs = pair
    if question.resizing and ours.groups > 1:
        return None
    if move := move_between(pair, question.shapes, question.resizing):
        is_loose = question.is_shuffled and all(x.has_heads and not x.is_typed for x in pair)
        return move, ["loose"] if is_loose else []
    is_usual = ours.layers == theirs.layers and not any(x.form or x.is_reversed for x in pair)
    if is_usual and not all(x.is_typed for x in pair):
        move = move_between(pair, question.shapes, question.resizing, loosely=True)
    return (move, ["loose"]) if move else None


def _words(question: Question) -> tuple[str, str] | None:
    """The kind of convolution that the user has called each side, if it can be one."""
    said = question.declared
    words = (said, said) if isinstance(said, str) else said
    if words is None or words[0] not in CONVOLUTIONS:
        return None
    can_be = all(any(x.has_window for x in readings(side)) for side in question.sides)
    return words if can_be else None


def _left_open(question: Question, side: int, word: str | None, biases: bool) -> list[Reading]:
    """One side's readings, narrowed by each piece of evidence that leaves any."""
    (layout, shape), other = question.sides[side], question.sides[1 - side]
    if word == "conv" and layout.layer in TRANSPOSED and len(layout.types) < 2:
        layout = layout._replace(layer=None, types=())
    tests: list[Callable[[Reading], bool]] = []
    if word:
        tests.append(lambda x: x.has_window)
        tests.append(lambda x: bool(x.form) == (word != "conv"))
        tests.append(lambda x: x.form == word)
    if biases and (bias := layout.bias):
        tests.append(lambda x: x.fits_bias(shape, bias))
    # Attention heads can look like a stack, so the other side must leave room for one.
    has_room = len(shape) == len(other.shape) or other.layout.is_surely_stacked
    if layout.is_surely_stacked and has_room and not other.layout.types:
        tests.append(lambda x: not set(x.layers).isdisjoint(layout.spare))
    found = readings(Stored(layout, shape))
    for test in tests:
        found = list(filter(test, found)) or found
    return found


def _unsupported(
    question: Question, pair: tuple[Reading, Reading], is_declared: bool
) -> Iterator[Unusual]:
    layouts = question.layouts
    is_transposed = any(x.form for x in pair)
    if not is_declared and not any(x.is_typed for x in pair):
        if is_transposed and not any(x.named_transposed or x.layer in TRANSPOSED for x in layouts):
            yield "transposed"
        if not is_transposed and any(x.named_transposed == "surely" for x in layouts):
            yield "untransposed"
    if pair[0].layers:
        is_shown = _is_stack_supported(question, pair)
        # What the user calls a convolution is one, or else a stack of them in the usual way.
        if is_declared or not is_shown:
            yield "stacked"
        if is_declared and not is_shown and any(x.layers != (0,) for x in pair):
            yield "stacked oddly"
    for side, (layout, reading) in enumerate(zip(layouts, pair, strict=True)):
        if reading.is_reversed and not reversal_sign(question, side, reading):
            yield "reversed"
        # A dict may be of the other side's framework, as that side's own file would be.
        if reading.family not in (layout.family, is_declared or layouts[1 - side].family):
            yield "namesake"


def reversal_sign(question: Question, side: int, reading: Reading) -> str | None:
    """What speaks for a side being stored the other way round from its framework."""
    layout, other = question.layouts[side], question.layouts[1 - side]
    if has_foreign_name(layout):
        orders = {b.layout for b in all_backends() if b.weight_name == layout.name}
        if orders - {layout.order} or other.order != layout.order:
            return f"{layout.name!r} is not how {layout.family} names a weight"
    if reading.has_window:
        return None
    if question.contrary[side] and (are_alike(question) or not layout.may_be_reversed):
        return "other matrices are transposed against the usual order"
    if layout.may_be_reversed:
        return "it may be stored the other way round, like a Conv1D of GPT-2"
    return None


def _is_stack_supported(question: Question, pair: tuple[Reading, Reading]) -> bool:
    """One side must show its layers. The other has them there too, or in front."""
    layouts, is_unmoved = question.layouts, pair[0].layers == pair[1].layers
    signs = [layout.spare if layout.stack is None else (layout.stack,) for layout in layouts]
    if not is_unmoved and {*signs[0]} & {*signs[1]} and all(x.stack is None for x in layouts):
        return False  # Where both sides are in doubt, the axes that they agree on decide.
    shown, usual = [], []
    for (layout, shape), reading, axes in zip(question.sides, pair, signs, strict=True):
        count, bias = len(reading.layers), layout.bias or ()
        leads = reading.layers[-1] == count - 1 and (not axes or 0 in axes)
        by_bias = count == 1 and len(bias) > 1 and reading.fits_bias(shape, bias)
        by_type = layout.is_described or layout.category == "table" or layout.layer == "linear"
        has_spare = by_type or by_bias or count == layout.depth
        shown.append((leads and has_spare) or (count == 1 and reading.layers[0] in axes))
        usual.append(shown[-1] or leads or is_unmoved)
    return any(shown) and all(usual)


def _as_it_is(question: Question, transposed: bool = False) -> list[Option]:
    """The axes in the order in which they are stored, or with each matrix `transposed`."""
    sides = [[Factor(*axis) for axis in enumerate(shape)] for shape in question.shapes]
    if transposed:
        # Of an attention kernel with an axis for its heads and a matrix, it is the matrix.
        side = int(len(sides[0]) > len(sides[1]))
        stack = max(x.stack or 0 for x in question.layouts) if len(sides[side]) > 2 else None
        i, j = [axis for axis in range(len(sides[side])) if axis != stack][-2:]
        sides[side][i], sides[side][j] = sides[side][j], sides[side][i]
    finer = question.layouts[len(sides[0]) <= len(sides[1])]
    heads = finer.layer != "conv" and finer.order != "out_in" and finer.category != "unknown"
    is_one_apart = abs(len(sides[0]) - len(sides[1])) < 2
    matches = matched(*sides, heads=heads and is_one_apart, resizing=question.resizing)
    return [] if matches is None else [Option(Move.of(matches, (len(sides[0]), len(sides[1]))))]


def stack_axes(question: Question) -> tuple[int, int] | None:
    """The axes on which the two sides seem to have their layers, if those differ."""
    ours, theirs = (layout.stack or 0 for layout in question.layouts)
    is_one_layer = any(
        len(layer.axes) == len(shape) for layout, shape in question.sides for layer in layout.types
    )
    is_possible = max(ours, theirs) < min(map(len, question.shapes)) and not is_one_layer
    return (ours, theirs) if ours != theirs and is_possible else None


def _restacked(question: Question) -> list[Option]:
    """Layers that are stored alike, but stacked on different axes."""
    if (axes := stack_axes(question)) is None:
        return []
    ours, theirs = (
        sorted((Factor(*x) for x in enumerate(shape)), key=lambda x, axis=axis: x.axis != axis)
        for shape, axis in zip(question.shapes, axes, strict=True)
    )
    if (matches := matched(ours, theirs, resizing=question.resizing)) is None:
        return []
    return [Option(Move.of(matches, (len(ours), len(theirs))), stack_axes=axes)]
