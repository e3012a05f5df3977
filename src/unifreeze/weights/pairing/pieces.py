"""What a transfer pairs up: a whole array, a layer of a stack, or some outputs of either."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.regions.grid import minus
from unifreeze.regions.intervals import Intervals, Layer, merged, positions, where_true
from unifreeze.regions.region import Region
from unifreeze.weights.model import ModelArray


class Outputs(NamedTuple):
    """Some outputs of a fused layer."""

    axes: tuple[int, ...]
    """The axes of the whole array that count its outputs. Several count as one, in C order."""
    runs: Intervals

    @property
    def length(self) -> int:
        return sum(stop - start for start, stop in self.runs)


class Piece(NamedTuple):
    """It has the axes of its array but for those of `layers`, and a single one for `outputs`."""

    part: int
    layers: tuple[Layer, ...] = ()
    """The outermost first, each on an axis of the whole array."""
    outputs: Outputs | None = None

    def inside(self, layer: Layer) -> "Piece":
        return self._replace(layers=(*self.layers, layer))

    def axes(self, parts: Sequence[ModelArray]) -> list[int]:
        """For each of its own axes, that of the whole array."""
        gone = [layer.axis for layer in self.layers]
        gone += self.outputs.axes[1:] if self.outputs else ()
        return [axis for axis in range(len(parts[self.part].shape)) if axis not in gone]

    def shape(self, parts: Sequence[ModelArray]) -> tuple[int, ...]:
        lengths = list(parts[self.part].shape)
        if self.outputs:
            lengths[self.outputs.axes[0]] = self.outputs.length
        return tuple(lengths[axis] for axis in self.axes(parts))

    def size(self, parts: Sequence[ModelArray]) -> int:
        return math.prod(self.shape(parts))

    def region(self, parts: Sequence[ModelArray]) -> Region:
        """The smallest box of the whole array that holds it."""
        shape = parts[self.part].shape
        box = list(Region.all(shape).boxes[0])
        for axis, position in self.layers:
            box[axis] = ((position, position + 1),)
        if self.outputs:
            first, *inner = self.outputs.axes
            step = math.prod(shape[axis] for axis in inner)
            box[first] = merged((a // step, -(-b // step)) for a, b in self.outputs.runs)
        return Region(shape, (tuple(box),))

    def lies_in(self, regions: Mapping[int, Region], parts: Sequence[ModelArray]) -> bool:
        """Whether the region that `regions` has for its array holds all of it."""
        return self.part in regions and not minus(self.region(parts), [regions[self.part]])

    def text(self, parts: Sequence[ModelArray]) -> str:
        items = {axis: str(position) for axis, position in self.layers}
        if self.outputs:
            axis = self.outputs.axes[0]
            runs = self.region(parts).boxes[0][axis]
            items[axis] = "|".join(f"{start}:{stop}" for start, stop in runs)
        index = ", ".join(items.get(axis, ":") for axis in range(max(items, default=-1) + 1))
        return f"{parts[self.part]}[{index}]" if index else str(parts[self.part])


class Pair(NamedTuple):
    source: Piece
    target: Piece


def unpaired(parts: Sequence[ModelArray], pieces: Iterable[Piece]) -> list[Piece]:
    """The arrays, layers of stacks and outputs that are not among `pieces`."""
    taken = _by_part(pieces)
    return [
        piece
        for i in range(len(parts))
        for piece, count in _counted(parts, Piece(i), taken.get(i, []))
        if not count
    ]


def overlapping(parts: Sequence[ModelArray], pieces: Iterable[Piece]) -> list[Piece]:
    """What lies in several of `pieces` that are not the very same."""
    return [
        piece
        for i, taken in _by_part(pieces).items()
        for piece, count in _counted(parts, Piece(i), taken)
        if count > 1
    ]


def spare(parts: Sequence[ModelArray], used: Sequence[Piece]) -> list[Piece]:
    """What is not `used`, apart from the bookkeeping of statistics that are."""
    crossed = {parts[piece.part].layer for piece in used if parts[piece.part].statistic}
    return [
        piece
        for piece in unpaired(parts, used)
        if (part := parts[piece.part]).purpose != "transient"
        and not (part.statistic and not part.statistic.usable and part.layer in crossed)
    ]


def _by_part(pieces: Iterable[Piece]) -> dict[int, list[Piece]]:
    found: dict[int, list[Piece]] = defaultdict(list)
    for piece in dict.fromkeys(pieces):
        found[piece.part].append(piece)
    return found


def _counted(
    parts: Sequence[ModelArray], outer: Piece, taken: list[Piece]
) -> Iterator[tuple[Piece, int]]:
    """`outer` in pieces, each with how many of `taken` hold it."""
    depth, shape = len(outer.layers), parts[outer.part].shape
    stacked = {piece.layers[depth].axis for piece in taken if len(piece.layers) > depth}
    cut = {piece.outputs.axes for piece in taken if piece.outputs}
    if len(stacked) > 1 or len(cut) > 1:
        raise SpecError(
            f"rename cuts '{parts[outer.part]}' {shape} along different axes. Check the numbers "
            "in its entries."
        )
    if stacked:
        [axis] = stacked
        by_position: dict[int | None, list[Piece]] = defaultdict(list)
        for piece in taken:
            by_position[piece.layers[depth].position if piece.layers[depth:] else None] += [piece]
        for position in range(shape[axis]):
            inside = by_position[position] + by_position[None]
            yield from _counted(parts, outer.inside(Layer(axis, position)), inside)
    elif cut:
        [axes] = cut
        counts = np.zeros(math.prod(shape[axis] for axis in axes), int)
        for piece in taken:
            counts[positions(piece.outputs.runs) if piece.outputs else ...] += 1
        for count in np.unique(counts).tolist():
            yield outer._replace(outputs=Outputs(axes, where_true(counts == count))), count
    else:
        yield outer, len(taken)
