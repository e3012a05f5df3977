"""Attention kernels that are stored as (heads, inputs, outputs of one head), as Gemma's are."""

import re
from collections.abc import Iterator

from unifreeze.backends.layouts import LayerType, Stored
from unifreeze.weights.moves import Move
from unifreeze.weights.options import Question, plausible

_PROJECTION = re.compile(r"(?<![a-z])(?:w?(?:q|k|v|kv|qkv)|query|key|value)(?![a-z])", re.I)


def heads_first(question: Question) -> Move | str | None:
    """The move if one side is such a kernel, a doubt if only its shape says so, or else `None`.

    An output projection of (heads, outputs, inputs of one head) can have the very same shape.
    """
    found = {move.effect: (move, side) for side in (0, 1) for move in _moves(question, side)}
    if len(found) != 1:
        return None
    [(move, side)] = found.values()
    layout, shape = question.sides[side]
    is_named = _PROJECTION.search(" ".join((*(layout.series or ())[-1:], layout.name)))
    if question.declared or is_named or (layout.bias or ())[-2:] == (shape[-3], shape[-1]):
        return move
    return (
        f"it fits if {shape} counts heads, inputs and the outputs of one head. Say 'heads_first' "
        "in layouts= if it does, or else put it in the target's order in convert="
    )


def _moves(question: Question, side: int) -> Iterator[Move]:
    layout, shape = question.sides[side]
    rank = len(shape)
    if rank < 3 or layout.types or layout.category not in ("matrix", "unknown"):
        return
    order = (*range(rank - 3), rank - 2, rank - 3, rank - 1)
    stack = layout.stack if layout.stack is not None and layout.stack < rank - 3 else None
    usual = layout._replace(
        category="matrix",
        order="in_out",
        layer="linear",
        typed=True,
        types=(LayerType(("in", "out", "out")),),
        stack=stack,
        spare=(),
        depth=rank - 3,
    )
    sides = list(question.sides)
    sides[side] = Stored(usual, tuple(shape[axis] for axis in order))
    for option in plausible(Question(sides[0], sides[1], None, question.allowed)):
        if not (option.unsupported or option.stack_axes):
            yield option.move.between_permuted(*((None, order) if side else (order, None)))
