"""The adapters that a spec's `lora` rules put on one array.

Users pickle these with the frozen half, and the names of the factors are in their checkpoints.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from unifreeze.backends.walk import Several
from unifreeze.errors import SpecError
from unifreeze.planning.matrices import Matrices, Matrix
from unifreeze.planning.pieces import Piece, Pieces, adaptation
from unifreeze.regions.grid import overlap, union
from unifreeze.regions.intervals import Box
from unifreeze.regions.region import Region
from unifreeze.spec.syntax import FROZEN
from unifreeze.view.leaf import EntryInfo, Leaf
from unifreeze.view.node import Node

SLICE = "slice"
"""Beside an array's factors in the trainable half, the name of its layers that train whole."""

HALVES_FORM = """Train on the halves:
    trainable, frozen = unifreeze.partition(params, spec, key=jax.random.key(0))
    grads = jax.grad(unifreeze.on_parts(loss))(trainable, frozen, batch)
    updates, state = tx.update(grads, state, trainable)  # after state = tx.init(trainable)"""


class Adapter(NamedTuple):
    """One pair of factors. It adds `alpha / rank * a @ b` to each matrix in `region`."""

    region: Region
    """One box of the array, which is cut only between matrices."""
    rank: int
    alpha: float
    names: tuple[str, str]
    """What the trainable half calls `a` and `b`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Adapters(NamedTuple):
    """All that trains in an array that has any. Layers of different ranks need one each."""

    matrix: Matrix
    each: tuple[Adapter, ...]
    direct: Region | None
    """The layers that train whole."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.each[0].region.shape

    @property
    def names(self) -> list[str]:
        """The keys of the dict that stands for the array in the trainable half."""
        names = [name for adapter in self.each for name in adapter.names]
        return sorted([*names, SLICE] if self.direct else names)

    def factor_shapes(self, adapter: Adapter) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """`(*layers, inputs, rank)` and `(*layers, rank, outputs)`, for the adapter's layers."""
        joined = adapter.region.joined_shape
        layers = [joined[axis] for axis in self.matrix.layers]
        inputs, outputs = self.matrix.sizes(joined)
        return (*layers, inputs, adapter.rank), (*layers, adapter.rank, outputs)

    def factor_size(self, region: Region, rank: int) -> int:
        """How many elements factors of this rank have, for the matrices in `region`."""
        inputs, outputs = self.matrix.sizes(region.shape)
        return region.size // (inputs * outputs) * rank * (inputs + outputs)

    @property
    def size(self) -> int:
        """How many elements all the factors have."""
        return sum(self.factor_size(adapter.region, adapter.rank) for adapter in self.each)


def in_place_of(leaf: Leaf, adapters: Adapters, values: dict[str, Any]) -> Several:
    """What stands for an adapted leaf in the trainable half, with `values` for `adapters.names`."""
    names = leaf.info.axis_names
    names = (None,) * (len(leaf.shape) - len(names)) + names if names else ()
    of_factors = adapters.matrix.for_factors(names, leaf.shape) if names else ()
    pairs = (zip(adapter.names, of_factors, strict=False) for adapter in adapters.each)
    return Several(values, dict(itertools.chain(*pairs)))


def adapters_of(matrices: Matrices, node: Node, pieces: Pieces) -> Adapters:
    """For a leaf of which at least one piece has `lora`."""
    regions = adaptation(pieces)
    declared = {lora.inputs for lora in regions} - {None}
    if len(declared) > 1:
        raise SpecError(f"the rules for '{node}' name different axes as its 'inputs'")
    matrix = matrices.of(node, next(iter(declared), None))
    each = []
    for piece in pieces:
        if piece.lora:
            _refuse_cut_matrix(node, piece.region, matrix)
    for lora, region in regions.items():
        for box in region.boxes:
            suffix = f"_{len(each) + 1}" if each else ""
            names = f"lora_a{suffix}", f"lora_b{suffix}"
            each.append(Adapter(Region(region.shape, (box,)), lora.rank, lora.alpha, names))
    direct = [piece.region for piece in pieces if piece.label != FROZEN and not piece.lora]
    return Adapters(matrix, tuple(each), union(direct) if direct else None)


def _refuse_cut_matrix(node: Node, region: Region, matrix: Matrix) -> None:
    if not set(region.cut_axes) <= set(matrix.layers):
        raise SpecError(
            f"'lora' adapts whole matrices, and the rules leave it only '{node}{region}' of an "
            f"array of {region.shape}. Brackets may pick layers or experts, but no rows, columns "
            "or heads: adapt all of this matrix, or train the slice without 'lora'."
        )


def trained_leaves(leaf: Leaf, pieces: Pieces, adapters: Adapters) -> Iterator[tuple[Leaf, Pieces]]:
    """The leaves that stand for an adapted one where an optimizer sees it, with their pieces.

    A factor has room for every layer of its stack, so that its pieces say which layers it serves.
    """

    def named(name: str, shape: tuple[int, ...]) -> Leaf:
        place = {"address": (*leaf.address, name), "keys": (*leaf.keys, name)}
        return leaf._replace(**place, shape=shape, info=EntryInfo(), aliases=(), other_uses=())

    layers = adapters.matrix.layers
    for adapter in adapters.each:
        shares = [(x, overlap(x.region, adapter.region)) for x in pieces if x.lora]
        for name, joined in zip(adapter.names, adapters.factor_shapes(adapter), strict=True):
            shape = (*(leaf.shape[axis] for axis in layers), *joined[-2:])
            own = (
                piece._replace(region=_in_factor(share.boxes, layers, shape), lora=None)
                for piece, share in shares
                if share
            )
            yield named(name, shape), tuple(own)
    if adapters.direct:
        yield (
            named(SLICE, leaf.shape),
            tuple(Piece(x.region, FROZEN) if x.lora else x for x in pieces),
        )


def _in_factor(boxes: tuple[Box, ...], layers: tuple[int, ...], shape: tuple[int, ...]) -> Region:
    own = Region.all(shape).boxes[0][-2:]
    return Region(shape, tuple((*(box[axis] for axis in layers), *own) for box in boxes))
