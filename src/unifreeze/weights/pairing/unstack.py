"""Which layer of a stack is which of the other model's numbered arrays."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from unifreeze.errors import SpecError
from unifreeze.regions.intervals import Layer
from unifreeze.weights.model import ModelArray
from unifreeze.weights.pairing.keys import Key, numbered_steps, without_numbers
from unifreeze.weights.pairing.pieces import Piece

# Layers, the cycles of a scan, and experts.
_MOST_AXES = 3


class Named(NamedTuple):
    """An array of either model, as far as pairing goes."""

    piece: Piece
    keys: Sequence[Key]
    written: Key | None = None
    """The target path of the entry that renamed it."""


class Member(NamedTuple):
    """A numbered array, and by which of the stack's names and of its own the two were paired."""

    listed: int
    stack_name: int
    listed_name: int


_Family = dict[tuple[int, ...], list[Member]]
"""The arrays whose keys differ only in some numbers, by those numbers."""

_Roots = tuple[Key, ...]
"""What comes before each of those numbers in the stack's key."""


def unstack(
    stacks: Mapping[int, Named],
    parts: Sequence[ModelArray],
    listed: Mapping[int, Named],
    listed_parts: Sequence[ModelArray],
) -> Iterator[tuple[int, Piece, list[Member]]]:
    """Each layer of `stacks`, with those of `listed` that have its numbers in their keys."""
    left = dict(stacks)
    for count in range(1, _MOST_AXES + 1):
        families = _families(left, listed, count) if left else {}
        # The axis of a stack is one on which all of its arrays have the same length.
        common: dict[tuple[Key, str], set[tuple[int, int]]] = {}
        lowest: dict[Key, int] = {}
        for (i, roots), family in families.items():
            for root, numbers in zip(roots, zip(*family, strict=True), strict=True):
                lowest[root] = min(*numbers, lowest.get(root, numbers[0]))
            part = parts[left[i].piece.part]
            axes = set(enumerate(part.shape))
            for root in roots:
                common[root, part.purpose] = common.get((root, part.purpose), axes) & axes
        readings = defaultdict(list)
        for (i, roots), family in families.items():
            stack = _Stack(left[i].piece, parts, family, listed, listed_parts)
            if reading := stack.reading(
                roots, lowest, [common[x, stack.part.purpose] for x in roots]
            ):
                readings[i].append(reading)
        for i, choices in readings.items():
            complete, layers = max(choices, key=lambda choice: choice[0])
            piece = left.pop(i).piece
            if any(x[0] == complete and _places(x[1]) != _places(layers) for x in choices):
                raise SpecError(
                    f"'{parts[piece.part]}' is a stack, but the other model has several runs of "
                    "numbered layers that could be its layers. Use rename to give them different "
                    "names."
                )
            yield from ((i, layer, members) for layer, members in layers.items())


def _families(
    stacks: Mapping[int, Named], listed: Mapping[int, Named], count: int
) -> dict[tuple[int, _Roots], _Family]:
    by_key: dict[Key, list[tuple[int, int]]] = defaultdict(list)
    for i, stack in stacks.items():
        for rank, key in enumerate(stack.keys):
            by_key[key].append((i, rank))
    found: dict[tuple[int, _Roots], _Family] = defaultdict(dict)
    for j, array in listed.items():
        for listed_name, key in enumerate(array.keys):
            for rest, places in without_numbers(key, count):
                roots = tuple(rest[: at - before] for before, at in enumerate(places))
                numbers = tuple(int(key[at]) for at in places)
                for i, rank in by_key.get(rest, ()):
                    found[i, roots].setdefault(numbers, []).append(Member(j, rank, listed_name))
    return found


def _places(layers: Mapping[Piece, list[Member]]) -> dict[Piece, set[int]]:
    return {piece: {member.listed for member in members} for piece, members in layers.items()}


class _Stack:
    """One array, and one family of numbered arrays that may be its layers."""

    def __init__(
        self,
        piece: Piece,
        parts: Sequence[ModelArray],
        family: _Family,
        listed: Mapping[int, Named],
        listed_parts: Sequence[ModelArray],
    ) -> None:
        self.piece, self.part, self.family = piece, parts[piece.part], family
        self.free, self.size = piece.axes(parts), piece.size(parts)
        firsts = [listed[members[0].listed].piece for members in family.values()]
        self.member_sizes = [first.size(listed_parts) for first in firsts]
        renamed = (listed[member.listed] for members in family.values() for member in members)
        self.written = {array.written for array in renamed if array.written is not None}
        # The numbers do not count what the numbered arrays are stacks of themselves.
        inner = {
            stack.counts
            for stack in listed_parts[firsts[0].part].stacks
            if stack.counts and stack.axis in firsts[0].axes(listed_parts)
        }
        others = [x.axis for x in self.part.stacks if x.counts not in inner]
        is_nested = len(self.part.stacks) > 1 and bool(others)
        known = others if is_nested else [self.part.stack]
        self.known = [axis for axis in known if axis is not None and axis in self.free]

    def reading(
        self, roots: _Roots, lowest: Mapping[Key, int], common: Sequence[set[tuple[int, int]]]
    ) -> tuple[bool, dict[Piece, list[Member]]] | None:
        """Whether the family has just as many arrays as it has layers, and those of each layer."""
        axes: list[int] = []
        firsts, is_complete = [], True
        for k, root in enumerate(roots):
            numbers = sorted({numbers[k] for numbers in self.family})
            possible = {(a, n) for a, n in common[k] if a in self.free and a not in axes}
            known = next((axis for axis in self.known if axis not in axes), None)
            if (found := self._axis(root, numbers, lowest[root], possible, known)) is None:
                return None
            axes.append(found[0])
            firsts.append(numbers[0] if found[1] else 0)
            is_complete &= found[1]
        layers = {}
        for numbers, members in self.family.items():
            inside = [
                Layer(a, n - first) for a, n, first in zip(axes, numbers, firsts, strict=True)
            ]
            if all(position < self.part.shape[axis] for axis, position in inside):
                layers[self.piece._replace(layers=(*self.piece.layers, *inside))] = members
        return is_complete, layers

    def _axis(
        self,
        root: Key,
        numbers: list[int],
        lowest: int,
        possible: set[tuple[int, int]],
        known: int | None,
    ) -> tuple[int, bool] | None:
        """The axis that `numbers` count along, and whether they fill it from end to end."""
        fits = sorted(axis for axis, length in possible if length == len(numbers))
        # Any lone 3-D kernel looks like a stack on axis 0, so the sizes overrule the looks.
        adds_up = bool(fits) and sum(self.member_sizes) == self.size
        if known is not None and known not in fits and not adds_up:
            return known, False
        steps = set().union(*map(numbered_steps, self.written))
        is_written = [(*root[-1:], number) in steps for number in numbers]
        if any(is_written) and known is None:
            known = next(iter(self.free), None)  # As for a number in an entry's source path.
        # A run may be numbered from 1, but not one that an entry has taken the first layer from.
        first = 0 if any(is_written) and not all(is_written) else lowest
        if fits and numbers[-1] - first < len(numbers):
            return self._one_of(fits, known), True
        if not self.written:
            return None
        by_size = sorted(a for a, length in possible if length * self.member_sizes[0] == self.size)
        if by_size:
            return self._one_of(by_size, known), False
        return None if known is None else (known, False)

    def _one_of(self, fits: list[int], known: int | None) -> int:
        if known is not None and known in fits:
            return known
        length = self.part.shape[fits[0]]
        if len(fits) > 1 and length > 1:
            raise SpecError(
                f"'{self.part}' {self.part.shape} is a stack of {length} layers, but each of the "
                f"axes {fits} could count them. Stack or unstack it in the source yourself."
            )
        return fits[0]
