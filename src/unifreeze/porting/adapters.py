"""Whether the adapters that were carried to another model are the same ones there."""

from collections.abc import Hashable, Sequence

from unifreeze.errors import SpecError, warn
from unifreeze.planning.adapters import adapters_of
from unifreeze.planning.matrices import Axes, Matrices, Matrix
from unifreeze.planning.pieces import Piece
from unifreeze.planning.plan import Plan
from unifreeze.view.leaf import Leaf
from unifreeze.view.outline import Outline


def fitted_adapters(
    source: Plan, target: Outline, carried: Sequence[Sequence[Piece]]
) -> list[list[Piece]]:
    """The pieces of the target. `inputs` counts stored axes, so it stays only where it is needed.

    That is where the target leaves doubt, or stores the matrix alike and would read it otherwise.
    It is an error if an adapter gets only a part of a matrix.
    """
    matrices, found, size = Matrices(target), [], 0
    declared = {
        _storage(source.view.leaves[i], adapters.matrix, piece.lora.inputs)
        for i, adapters in source.adapters.items()
        for piece in source.pieces[i]
        if piece.lora and piece.lora.inputs
    }
    for i, own in enumerate(carried):
        pieces = [x._replace(lora=x.lora and x.lora._replace(inputs=None)) for x in own]
        if any(piece.lora for piece in own):
            node = target.view.node(i)
            try:
                usual = matrices.of(node)
            except SpecError:
                pieces = list(own)
            else:
                inputs = next((x.lora.inputs for x in own if x.lora and x.lora.inputs), None)
                is_alike = _storage(target.view.leaves[i], usual, inputs) in declared
                if is_alike and matrices.of(node, inputs) != usual:
                    pieces = list(own)
            size += adapters_of(matrices, node, tuple(pieces)).size
        found.append(pieces)
    if size != (before := sum(adapters.size for adapters in source.adapters.values())):
        warn(
            f"the adapters have {before:,} elements in the source and {size:,} in the target, so "
            "they do not train alike. A fused layer has one adapter, and its parts have one each."
        )
    return found


def _storage(leaf: Leaf, matrix: Matrix, inputs: Axes | None) -> Hashable:
    """Equal for two matrices in which these `inputs` are the same axes."""
    shape = tuple(length for axis, length in enumerate(leaf.shape) if axis not in matrix.layers)
    return leaf.order, shape, inputs
