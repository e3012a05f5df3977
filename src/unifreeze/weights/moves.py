"""A way to rearrange an array: split some axes, flip some, reorder them and join some."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from unifreeze.backends.layouts import Shape


class Factor(NamedTuple):
    """An axis of a stored array, or a factor of one, as heads are of a layer's outputs."""

    axis: int
    length: int
    flipped: bool = False
    step: int = 1
    """How far apart its positions are along the axis."""


Resizing = Literal["grow", "shrink"] | None
"""Whether the target's axes may be longer than the source's, or shorter."""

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
    def source_shape(self) -> Shape:
        """Of what it takes, which is smaller than a source that shrinks."""
        return tuple(map(math.prod, self.factors))

    @property
    def is_in_order(self) -> bool:
        """Whether it leaves the elements in the order in which they are stored."""
        return not self.flipped and list(self.order) == sorted(self.order)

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

    def inverse(self) -> "Move":
        place = {factor: k for k, factor in enumerate(self.order)}
        numbers = iter(range(len(place)))
        return Move(
            tuple(tuple(self.lengths[i] for i in axis) for axis in self.joined),
            tuple(tuple(place[next(numbers)] for _ in axis) for axis in self.factors),
            tuple(sorted(place[i] for i in self.flipped)),
        )

    def between_permuted(
        self, source: Sequence[int] | None, target: Sequence[int] | None
    ) -> "Move":
        """The move between two arrays, given this one between their `transpose(...)`."""
        move = self.inverse().between_permuted(None, source).inverse() if source else self
        if target:
            move = move._replace(joined=tuple(move.joined[k] for k in np.argsort(target)))
        return move

    def leading(self) -> list[tuple[int, int, int]]:
        """The factors that lead an axis on both sides, with those two axes, in the source's order.

        A run of such a factor's positions is a tile of the source, and one of the target.
        """
        targets = {axis[0]: n for n, axis in enumerate(self.joined) if axis}
        firsts = itertools.accumulate(map(len, self.factors), initial=0)
        return [
            (first, n, targets[first])
            for n, (axis, first) in enumerate(zip(self.factors, firsts, strict=False))
            if axis and first in targets and first not in self.flipped
        ]

    def shortened(self, axis: int, length: int) -> "Move":
        """The same, with another length for the factor that leads this axis of the source."""
        factors = list(self.factors)
        factors[axis] = (length, *factors[axis][1:])
        return self._replace(factors=tuple(factors))

    def _flip(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array, self.flipped) if self.flipped else array


def matched(
    ours: Sequence[Factor],
    theirs: Sequence[Factor],
    *,
    heads: bool = False,
    resizing: Resizing = None,
) -> list[Match] | None:
    """Two runs of axes that count the same things, side by side, or `None` if they do not fit.

    Axes of length 1 come and go. With `heads`, one axis may stand for several of the other side.
    Where theirs are shorter, ours are cut to their lengths.
    """
    if not (resizing and len(ours) == len(theirs)):
        ours, theirs = ([x for x in side if x.length != 1] for side in (ours, theirs))
    if heads and not resizing and len(ours) != len(theirs):
        ours, theirs = _split_like(ours, theirs), _split_like(theirs, ours)
    if len(ours) != len(theirs):
        return None
    matches = list(zip(ours, theirs, strict=True))
    fits = {None: operator.eq, "grow": operator.le, "shrink": operator.ge}[resizing]
    if not all(fits(a.length, b.length) for a, b in matches):
        return None
    return [(a._replace(length=min(a.length, b.length)), b) for a, b in matches]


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
