"""A way to rearrange an array: split some axes, flip some, reorder them and join some."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unifreeze.backends.layouts import Shape


class Factor(NamedTuple):
    """An axis of a stored array, or a factor of one, as heads are of a layer's outputs."""

    axis: int
    length: int
    flipped: bool = False
    step: int = 1
    """How far apart its positions are along the axis."""


Match = tuple[Factor, Factor]
"""A factor of the source, and the one of the target that it becomes."""


class Move(NamedTuple):
    """The source is cut into factors, which are numbered in the order in which it stores them."""

    factors: tuple[Shape, ...]
    """For each axis of the source, the lengths of its factors."""
    joined: tuple[tuple[int, ...], ...]
    """For each axis of the target, the factors that make it up."""
    flipped: tuple[int, ...]

    @classmethod
    def of(cls, matches: Sequence[Match], ranks: tuple[int, int]) -> "Move":
        matches = sorted((m for m in matches if m[0].length != 1), key=lambda m: _place(m[0]))
        order = sorted(range(len(matches)), key=lambda i: _place(matches[i][1]))
        return cls(
            tuple(tuple(a.length for a, _ in matches if a.axis == n) for n in range(ranks[0])),
            tuple(tuple(i for i in order if matches[i][1].axis == n) for n in range(ranks[1])),
            tuple(i for i, (a, b) in enumerate(matches) if a.flipped != b.flipped),
        )

    @property
    def lengths(self) -> Shape:
        return sum(self.factors, ())

    @property
    def order(self) -> tuple[int, ...]:
        return sum(self.joined, ())

    @property
    def shape(self) -> Shape:
        """Of the result, which is smaller than a target that grows."""
        lengths = self.lengths
        return tuple(math.prod(lengths[i] for i in axis) for axis in self.joined)

    @property
    def effect(self) -> tuple[Shape, tuple[tuple[int, int], ...]]:
        """Equal for two moves of one array exactly if they put each element in the same place."""
        runs: list[tuple[int, int]] = []
        for i in self.order:
            length = self.lengths[i]
            stride = math.prod(self.lengths[i + 1 :]) * (-1 if i in self.flipped else 1)
            if runs and runs[-1][1] == length * stride:
                length *= runs.pop()[0]
            runs.append((length, stride))
        return self.shape, tuple(runs)

    def forward(self, array: np.ndarray) -> np.ndarray:
        return self._flip(array.reshape(self.lengths)).transpose(self.order).reshape(self.shape)

    def backward(self, array: np.ndarray) -> np.ndarray:
        cut = array.reshape([self.lengths[i] for i in self.order])
        stored = self._flip(cut.transpose([self.order.index(i) for i in range(cut.ndim)]))
        return stored.reshape([math.prod(axis) for axis in self.factors])

    def _flip(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array, self.flipped) if self.flipped else array


def matched(
    ours: Sequence[Factor], theirs: Sequence[Factor], *, heads: bool = False, grow: bool = False
) -> list[Match] | None:
    """Two runs of axes that count the same things, side by side, or `None` if they do not fit.

    Axes of length 1 come and go. With `heads`, one axis may stand for several of the other side.
    With `grow`, theirs may be longer.
    """
    if not (grow and len(ours) == len(theirs)):
        ours, theirs = ([x for x in side if x.length != 1] for side in (ours, theirs))
    if heads and not grow and len(ours) != len(theirs):
        ours, theirs = _split_like(ours, theirs), _split_like(theirs, ours)
    if len(ours) != len(theirs):
        return None
    matches = list(zip(ours, theirs, strict=True))
    fits = all(a.length <= b.length if grow else a.length == b.length for a, b in matches)
    return matches if fits else None


def with_merged_heads(shape: Shape) -> list[Shape]:
    """Each way to join two neighbouring axes, as (width, heads, size) becomes (width, width)."""
    return [
        (*shape[:i], math.prod(shape[i : i + 2]), *shape[i + 2 :]) for i in range(len(shape) - 1)
    ]


def _split_like(coarse: Sequence[Factor], fine: Sequence[Factor]) -> Sequence[Factor]:
    """`coarse` with one axis cut into the factors that `fine` has in its place, if there is one."""
    count = len(fine) - len(coarse) + 1
    for i, whole in enumerate(coarse if count > 1 else ()):
        lengths = [x.length for x in fine[i : i + count]]
        if math.prod(lengths) == whole.length:
            parts = [
                whole._replace(length=length, step=whole.step * math.prod(lengths[k + 1 :]))
                for k, length in enumerate(lengths)
            ]
            return [*coarse[:i], *parts, *coarse[i + 1 :]]
    return coarse


def _place(factor: Factor) -> tuple[int, int]:
    return factor.axis, -factor.step
