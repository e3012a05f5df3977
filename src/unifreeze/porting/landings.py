"""What `transfer` would really do with a `rename` dict."""

from collections.abc import Iterator
from typing import NamedTuple

from unifreeze.weights.align import align
from unifreeze.weights.model import Model
from unifreeze.weights.rename import Renames


class End(NamedTuple):
    part: int
    positions: tuple[int, ...]
    """Which layer of a stack it is, if it is not the whole array."""
    is_cut: bool
    """Whether it is only some outputs of a fused layer."""


def landings(source: Model, target: Model, rename: Renames) -> Iterator[tuple[End, End]]:
    for pair in align(source.parts, target.parts, rename):
        ours, theirs = (
            End(end.part, tuple(layer.position for layer in end.layers), end.outputs is not None)
            for end in (pair.source, pair.target)
        )
        yield ours, theirs
