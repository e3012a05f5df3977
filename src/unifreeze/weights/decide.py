"""The one move that all plausible readings of two arrays agree on, or an error that lists them."""

import functools
from collections.abc import Iterable, Iterator

from unifreeze.backends.layouts import TRANSPOSED, Stored, namesakes
from unifreeze.backends.registry import all_backends, backend_of_family, family_of
from unifreeze.view.paths import Path
from unifreeze.weights.heads_first import heads_first
from unifreeze.weights.moves import Move, Resizing
from unifreeze.weights.options import (
    CONVOLUTIONS,
    Declared,
    Option,
    Question,
    are_alike,
    as_weights,
    fitting,
    plausible,
    reversal_sign,
    stack_axes,
)

_SIDES = ("source", "target")
_KEYWORDS = ("source_backend", "backend")

_Kind = tuple[int, str, str]
"""The weights of one side that have the same family and name."""


class Doubt(Exception):
    """The shapes fit, but the evidence does not say how. The text lists the readings."""


class Decider:
    """Decides layouts between two models. It first sees all their pairs, for each is evidence."""

    def __init__(self, pairs: Iterable[tuple[Stored, Stored, Declared | None]]) -> None:
        declared = {Question(*pair) for pair in pairs}
        questions = {question._replace(declared=None) for question in declared}
        # One array that has the same shape on both sides, but not if its layers moved, shows that
        # they do not.
        self._unmoved = {
            axes
            for question in questions
            if (axes := stack_axes(question))
            and (shape := question.source.shape) == question.target.shape
            and shape[axes[0]] != shape[axes[1]]
        }
        # One weight that fits only as a stack shows that its mates are stacks.
        self._stacks = {found for question in questions for found in _stacks(question)}
        # One matrix that fits only the other way round puts those that fit either way in doubt.
        blamed = {question: set(_contrary(question)) for question in questions}
        self._contrary = set[_Kind]().union(*blamed.values())
        self._oddities = {question for question, kinds in blamed.items() if kinds}
        # One convolution that fits as a transposed one, and not as an ordinary one, puts the rest
        # of its series in doubt, unless the user has said which those are.
        self._transposed = {
            (side, layout.series)
            for question in declared
            if question.declared is None
            and any("transposed" in option.unsupported for option in _convolutions(question))
            for side, layout in enumerate(question.layouts)
        }
        # One that fits only as another family's shows whose dict it is.
        self._families = dict(found for question in declared for found in _families(question))
        self._answer = functools.cache(self._find_answer)

    def move(
        self, source: Stored, target: Stored, declared: Declared | None, resizing: Resizing = None
    ) -> Move | None:
        """`None` if the shapes fit in no way. Raises `Doubt`."""
        answer = self._answer(Question(source, target), declared, resizing)
        if isinstance(answer, str):
            raise Doubt(answer)
        return answer

    def _find_answer(
        self, asked: Question, declared: Declared | None, resizing: Resizing
    ) -> Move | str | None:
        ours, theirs = (
            asked not in self._oddities and _kind(asked, side) in self._contrary for side in (0, 1)
        )
        sides = self._with_evidence(asked, 0), self._with_evidence(asked, 1)
        question = Question(*sides, declared, resizing, (ours, theirs))
        if declared == "heads_first":
            if max(map(len, question.shapes)) > 2:
                return heads_first(question)
            question = question._replace(declared=None)
        if not (options := plausible(question)):
            return self._of_one_layer(question) or (None if declared else heads_first(question))
        if move := _agreed(question, options):
            return move
        # Heads that come first look like layers on another axis.
        if all(x.stack_axes for x in options) and isinstance(move := heads_first(question), Move):
            return move
        return _doubt(as_weights(question) or question, options)

    def _of_one_layer(self, question: Question) -> Move | str | None:
        """The answer if one side is a stack of a single layer, and the other is that layer."""
        side = int(len(question.target.shape) > len(question.source.shape))
        (layout, shape), sides = question.sides[side], list(question.sides)
        if shape[:1] != (1,) or len(shape) != len(question.shapes[1 - side]) + 1:
            return None
        sides[side] = Stored(layout.of_one_layer(0, 1), shape[1:])
        found = self._answer(Question(sides[0], sides[1]), question.declared, question.allowed)
        if not isinstance(found, Move):
            return found
        if side:
            return found._replace(joined=((), *found.joined))
        return found._replace(factors=((), *found.factors))

    def _with_evidence(self, question: Question, side: int) -> Stored:
        """One side, with what the other pairs have shown about it."""
        layout, shape = question.sides[side]
        if self._is_in_transposed_series(question, side):
            layout = layout._replace(named_transposed="by its series")
        if layout.guessed and len(shape) > 2 and (side, layout.family) in self._families:
            layout = layout._replace(family=self._families[side, layout.family], guessed=False)
        if (axes := stack_axes(question)) and axes in self._unmoved:
            layout = layout._replace(stack=max(axes))
        elif layout.stack is not None and _stack(question, side) in self._stacks:
            layout = layout._replace(spare=(layout.stack,))
        return Stored(layout, shape)

    def _is_in_transposed_series(self, question: Question, side: int) -> bool:
        """This sign only casts doubt on an ordinary reading. It is too weak to settle anything."""
        layout = question.layouts[side]
        if layout.named_transposed or (side, layout.series) not in self._transposed:
            return False
        return any(not option.unsupported for option in plausible(question))


def _stack(question: Question, side: int) -> tuple[int, Path | None, int]:
    layout, shape = question.sides[side]
    return side, layout.mates, shape[layout.stack or 0]


def _stacks(question: Question) -> Iterator[tuple[int, Path | None, int]]:
    """The seeming stacks that these arrays bear out."""
    for side, layout in enumerate(question.layouts):
        if layout.mates is not None and not layout.spare and (options := plausible(question)):
            pairs = (option.readings for option in options)
            if all(pair and pair[side].layers == (layout.stack,) for pair in pairs):
                yield _stack(question, side)


def _convolutions(question: Question) -> list[Option]:
    """The plausible options, if both arrays have enough axes to be convolutions."""
    return plausible(question) if all(layout.series for layout in question.layouts) else []


def _families(question: Question) -> Iterator[tuple[tuple[int, str], str]]:
    """Each side and guessed family that these arrays disprove, with the true family."""
    pairs = [option.readings for option in _convolutions(question)]
    for side, layout in enumerate(question.layouts):
        families = {pair[side].family if pair else layout.family for pair in pairs}
        if len(families) == 1 and layout.family not in families:
            yield (side, layout.family), families.pop()


def _kind(question: Question, side: int) -> _Kind:
    return side, question.layouts[side].family, question.layouts[side].name


def _contrary(question: Question) -> Iterator[_Kind]:
    """The sides that may be to blame, if these matrices fit only in an unusual way."""
    if (weights := as_weights(question)) is None:
        return
    pairs = [option.readings for option in plausible(weights) if not option.stack_axes]
    matrices = [pair for pair in pairs if pair and not any(x.has_window for x in pair)]
    if not matrices or len(matrices) < len(pairs) or any(1 in x[-2:] for x in question.shapes):
        return
    if are_alike(weights) and len(set(map(len, question.shapes))) == 1:
        yield from (_kind(question, side) for side in (0, 1))
    elif all(ours.is_reversed or theirs.is_reversed for ours, theirs in matrices):
        yield from (_kind(question, s) for s in (0, 1) if any(x[s].is_reversed for x in matrices))


def _agreed(question: Question, options: list[Option]) -> Move | None:
    if len(options) > 1 and len({option.move.effect for option in options}) > 1:
        return None
    if any(x.unsupported == {"reversed"} and _is_by_shape_alone(question, x) for x in options):
        return None
    shown = (x for x in options if not x.stack_axes or _is_move_of_layers_shown(question, x))
    return next((x.move for x in shown if not _is_by_shape_alone(question, x)), None)


def _is_move_of_layers_shown(question: Question, option: Option) -> bool:
    """Whether both sides look stacked, each on the axis that the option takes for its layers."""
    stacks = tuple(layout.stack for layout in question.layouts)
    return stacks == option.stack_axes and not option.unsupported


def _is_by_shape_alone(question: Question, option: Option) -> bool:
    """Whether it turns a matrix round that has no bias to bear that out.

    A layer that is paired with its mirror image, as an MLP's two are by a slip, looks just so.
    """
    if "reversed" not in option.unsupported or len(option.move.lengths) < 2:
        return False
    return any(
        reading.is_reversed and not (layout.bias and reading.fits_bias(shape, layout.bias))
        for reading, (layout, shape) in zip(option.readings or (), question.sides, strict=True)
    )


def _doubt(question: Question, options: list[Option]) -> str:
    listed = options
    if any(option.readings for option in options):
        # Whoever is asked must find the truth in the list, even if nothing has hinted at it.
        also = {"transposed", "untransposed", "namesake"}
        listed = options + [x for x in fitting(question) if x.unsupported <= also]
    by_effect: dict[object, list[Option]] = {}
    for option in sorted(listed, key=lambda option: bool(option.stack_axes)):
        by_effect.setdefault(option.move.effect, []).append(option)
    causes = list(dict.fromkeys(x for option in options for x in _causes(question, option)))
    if len(by_effect) > 1:
        start = "it fits either way round" if len(by_effect) == 2 else "it fits in several ways"
        start += "".join(f", and {cause}" for cause in causes)
    else:
        start = f"the source has {question.source.shape}, and the target {question.target.shape}"
        start += ", so only the order differs. Check that the two are the same layer"
    choices = " ".join(_choice(question, found) for found in by_effect.values())
    if "Say " not in choices:
        return f"{start}. {choices.removesuffix('.')}"
    return f"{start}. {choices} Say it in layouts={{selector: ...}}"


def _causes(question: Question, option: Option) -> Iterator[str]:
    if option.stack_axes and not option.unsupported:
        yield "the two sides seem to be stacked on different axes"
    for side, reading in enumerate(option.readings or ()):
        layout = question.layouts[side]
        if len(layout.types) > 1:
            yield "it is tied between layers that may read it differently"
        elif layout.order is None and not layout.types:
            yield f"nothing says in which order the {_SIDES[side]} stores it"
        if reading.is_reversed and (sign := reversal_sign(question, side, reading)):
            yield sign
        if reading.form and layout.named_transposed and not any(x.typed for x in question.layouts):
            if layout.named_transposed == "by its series":
                yield "a layer named like it, apart from numbers, seems to be transposed"
            else:
                yield "by its name it may be a transposed convolution"
        if reading.family != layout.family:
            yield f"{layout.family} and {reading.family} have the same names"
    if option.readings and are_alike(question) and any(question.contrary):
        yield "other matrices are transposed against the usual order"


def _choice(question: Question, options: list[Option]) -> str:
    """One sentence for all the options that move the array alike."""
    usable = [option for option in options if not option.stack_axes] or options[:1]
    best = [option for option in usable if not _is_far_fetched(option)] or usable
    meaning = ", or ".join(dict.fromkeys(_described(question, option) for option in best))
    if usable[0].stack_axes:
        return f"Move the layers to the target's axis in convert= if it is {meaning}."
    if fix := _fix(question, best[0]):
        return f"Say {fix} if it is {meaning}."
    return f"Put it in the target's order in convert= if it is {meaning}."


def _is_far_fetched(option: Option) -> bool:
    has_heads = option.readings is not None and all(x.has_heads for x in option.readings)
    return has_heads or "loose" in option.unsupported


def _described(question: Question, option: Option) -> str:
    if option.stack_axes:
        ours, theirs = option.stack_axes
        return f"stacked on axis {ours} in the source and on axis {theirs} in the target"
    if option.readings is None:
        return "stored alike on both sides"
    pair = option.readings
    if not any(x.has_window for x in pair):
        ours, theirs = (f"({', '.join(x.axes)})" for x in pair)
        return f"{ours} in the source and {theirs} in the target"
    text = "a transposed convolution" if any(x.form for x in pair) else "an ordinary convolution"
    notes = ["in groups"] * (pair[0].groups > 1)
    notes += [f"stacked on axis {axis}" for axis in pair[0].layers]
    for name, layout, reading in zip(_SIDES, question.layouts, pair, strict=True):
        backend = backend_of_family(reading.family)
        if reading.is_reversed or layout.order is None:
            notes.append(f"({', '.join(reading.axes)}) in the {name}")
        elif reading.form and not reading.is_typed and len(backend.transposed_axes) > 1:
            notes.append(f"transpose_kernel={reading.form == TRANSPOSED[1]} in the {name}")
        elif reading.form and layout.guessed and namesakes(backend, all_backends()):
            notes.append(f"{reading.family}'s in the {name}")
    return f"{text} ({', '.join(notes)})" if notes else text


def _fix(question: Question, option: Option) -> str | None:
    """The first thing to say which, when tried, gives just the move of `option`."""
    words: list[Declared] = ["same", "transposed"]
    arguments, sides = "", list(question.sides)
    if option.readings and option.readings[0].has_window:
        ours, theirs = (reading.form or "conv" for reading in option.readings)
        words = [*sorted((ours, theirs), reverse=True), (ours, theirs), *words]
        for side, reading in enumerate(option.readings):
            if reading.family != (layout := sides[side].layout).family:
                name = next(b.name for b in all_backends() if family_of(b) == reading.family)
                arguments += f" with {_KEYWORDS[side]}={name!r}"
                layout = layout._replace(family=reading.family, guessed=False)
                sides[side] = sides[side]._replace(layout=layout)
    else:
        words.append(CONVOLUTIONS[0])
    trials = [(word, "", question) for word in ("same",) if arguments]
    trials += [(w, arguments, question._replace(source=sides[0], target=sides[1])) for w in words]
    for word, text, asked in trials:
        asked = asked._replace(declared=word)
        move = _agreed(asked, plausible(asked))
        if move is not None and move.effect == option.move.effect:
            return f"{word!r}{text}"
    return None
