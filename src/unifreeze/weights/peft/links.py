"""How the inputs and outputs of one of PEFT's layers lie in one of our matrices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unifreeze.errors import MismatchError
from unifreeze.regions.intervals import positions
from unifreeze.weights.conversions import Conversion
from unifreeze.weights.model import ModelArray
from unifreeze.weights.moves import Move
from unifreeze.weights.pairing.pieces import Piece
from unifreeze.weights.peft.layers import Layer, Update
from unifreeze.weights.peft.tuned import Position, Tuned

_Points = np.ndarray
"""Some elements of an array, with a row of coordinates for each axis."""


class Link(NamedTuple):
    """The two have the same inputs. If either is fused, they share only some outputs."""

    part: int
    position: Position
    inputs: np.ndarray
    """For each input of the layer, which of ours it is."""
    their_outputs: np.ndarray
    our_outputs: np.ndarray
    is_turned: bool
    """Whether our outputs count as inputs here, as those of a table do in a tied head."""

    def to_theirs(self, ours: Update, outputs: int) -> Update:
        """For a layer with so many `outputs`. Those that it does not share get zeros."""
        a, b, scale = ours.turned() if self.is_turned else ours
        wide = np.zeros((len(b), outputs), b.dtype)
        wide[:, self.their_outputs] = b[:, self.our_outputs]
        return Update(a[self.inputs], wide, scale)

    def to_ours(self, theirs: Update, sizes: tuple[int, int]) -> Update:
        """The way back, for a matrix with these numbers of inputs and outputs."""
        back = Link(0, (), np.argsort(self.inputs), self.our_outputs, self.their_outputs, False)
        found = back.to_theirs(theirs, sizes[0 if self.is_turned else 1])
        return found.turned() if self.is_turned else found


def link(layer: Layer, conversion: Conversion, theirs: Sequence[ModelArray], ours: Tuned) -> Link:
    """It follows one column and one row of the layer's weight through the conversion."""
    source, target, move = conversion.source, conversion.target, conversion.how
    assert isinstance(move, Move)
    matrix, shape = ours.adapters[target.part].matrix, ours.parts[target.part].shape
    is_turned = matrix.is_table != layer.is_table
    inputs, outputs = (matrix.inputs, matrix.outputs)[:: -1 if is_turned else 1]

    def counted(points: _Points, axes: tuple[int, ...]) -> np.ndarray:
        lengths = [shape[axis] for axis in axes]
        return np.asarray(np.ravel_multi_index(tuple(points[list(axes)]), lengths))

    if not source.layers:
        own = source.shape(theirs)
        lines = _line(own, layer.input_axes), _line(own, (layer.output_axis,))
        column, row = (_in_array(target, ours.parts, _moved(move, line)) for line in lines)
        if (
            _is_fixed(column, (*matrix.layers, *outputs))
            and _is_fixed(row, (*matrix.layers, *inputs))
            and column.shape[1] == layer.inputs == math.prod(shape[axis] for axis in inputs)
        ):
            position = tuple(column[list(matrix.layers), 0].tolist())
            shared = _in_array(source, theirs, lines[1])[layer.output_axis], counted(row, outputs)
            return Link(target.part, position, counted(column, inputs), *shared, is_turned)
    raise MismatchError(
        f"PEFT's '{layer.name}' and the adapter of '{target.text(ours.parts)}' do not take the "
        "same axes for inputs and outputs, so neither can stand for the other. Check layouts= and "
        "the rule's 'inputs', or hand over merged weights, with export and transfer."
    )


def _is_fixed(points: _Points, axes: tuple[int, ...]) -> bool:
    return bool((points == points[:, :1])[list(axes)].all())


def _line(shape: tuple[int, ...], axes: tuple[int, ...]) -> _Points:
    """Every position on `axes`, with the others at 0."""
    lengths = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    return np.indices(lengths).reshape(len(shape), -1)


def _moved(move: Move, points: _Points) -> _Points:
    """Where `move.forward` puts them."""
    lengths, flat = move.lengths, np.ravel_multi_index(tuple(points), move.source_shape)
    factors, result = np.unravel_index(flat, (*lengths, 1)), np.zeros_like(flat)
    for i in move.order:
        position = lengths[i] - 1 - factors[i] if i in move.flipped else factors[i]
        result = result * lengths[i] + position
    return np.array(np.unravel_index(result, move.shape))


def _in_array(piece: Piece, parts: Sequence[ModelArray], points: _Points) -> _Points:
    """Elements of a piece, as elements of its whole array."""
    shape = parts[piece.part].shape
    found = np.zeros((len(shape), points.shape[1]), int)
    found[piece.axes(parts)] = points
    for axis, position in piece.layers:
        found[axis] = position
    if piece.outputs:
        axes = list(piece.outputs.axes)
        picked = positions(piece.outputs.runs)[found[axes[0]]]
        found[axes] = np.unravel_index(picked, [shape[axis] for axis in axes])
    return found
