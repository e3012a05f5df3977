"""Whether the adapters that were carried to another model are the same ones there."""

from collections.abc import Sequence

from unifreeze.errors import SpecError, warn
from unifreeze.planning.adapters import adapters_of
from unifreeze.planning.matrices import Matrices
from unifreeze.planning.pieces import Piece
from unifreeze.planning.plan import Plan
from unifreeze.view.outline import Outline


def fitted_adapters(
    source: Plan, target: Outline, carried: Sequence[Sequence[Piece]]
) -> list[list[Piece]]:
    """The pieces of the target. `inputs` counts stored axes, so it stays only where it is needed.

    It is an error if an adapter gets only a part of a matrix.
    """
    matrices, found, size = Matrices(target), [], 0
    for i, own in enumerate(carried):
        pieces = [x._replace(lora=x.lora and x.lora._replace(inputs=None)) for x in own]
        if any(piece.lora for piece in own):
            node = target.view.node(i)
            try:
                matrices.of(node)
            except SpecError:
                pieces = list(own)
            size += adapters_of(matrices, node, tuple(pieces)).size
        found.append(pieces)
    if size != (before := sum(adapters.size for adapters in source.adapters.values())):
        warn(
            f"the adapters have {before:,} elements in the source and {size:,} in the target, so "
            "they do not train alike. A fused layer has one adapter, and its parts have one each."
        )
    return found
