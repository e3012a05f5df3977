"""Holding a `rename` dict against the pairs that it should make."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from unifreeze.errors import SpecError, SpecWarning
from unifreeze.porting import heuristics
from unifreeze.porting.arrays import LayerArray
from unifreeze.porting.certain import is_incidental
from unifreeze.porting.pools import Match
from unifreeze.text import quoted
from unifreeze.view.paths import Path
from unifreeze.weights.model import Model
from unifreeze.weights.pairing.align import align
from unifreeze.weights.pairing.pieces import Piece
from unifreeze.weights.rename import Renames

_Spot = tuple[int, tuple[int, ...], bool]
"""A leaf, the position of a layer in it, and whether only some outputs are meant."""


class End(NamedTuple):
    part: int
    positions: tuple[int, ...]
    """Which layer of a stack it is, if it is not the whole array."""
    is_cut: bool
    """Whether it is only some outputs of a fused layer."""

    @classmethod
    def of(cls, piece: Piece) -> "End":
        return cls(piece.part, tuple(x.position for x in piece.layers), piece.outputs is not None)


class Side:
    """A model as `transfer` sees it and as `port` does."""

    def __init__(self, model: Model, arrays: list[LayerArray]) -> None:
        self.model, self.arrays = model, arrays
        self.by_leaf: dict[int, list[LayerArray]] = defaultdict(list)
        for array in self.arrays:
            self.by_leaf[array.leaf].append(array)
        self._layers = {part.layer for part in model.parts if part.can_train}

    def at(self, end: End) -> list[LayerArray]:
        found = self.by_leaf.get(self.model.leaves[end.part], [])
        return [a for a in found if a.positions[: len(end.positions)] in (end.positions, ())]

    def bare_statistics(self) -> set[int]:
        """The parts that are running statistics of layers without parameters."""
        return {
            i
            for i, part in enumerate(self.model.parts)
            if part.statistic and part.statistic.usable and part.layer not in self._layers
        }


class Outcome(NamedTuple):
    source: Side
    target: Side
    ends: list[tuple[End, End]]

    @classmethod
    def of(cls, source: Side, target: Side, rename: Renames) -> "Outcome":
        """What `transfer` would do with `rename`. What it would warn of is an error here."""
        try:
            with warnings.catch_warnings(action="error", category=SpecWarning):
                pairs = align(source.model.parts, target.model.parts, rename)
        except SpecWarning as warning:
            raise SpecError(str(warning)) from None
        return cls(source, target, [(End.of(pair.source), End.of(pair.target)) for pair in pairs])

    def lines_up(self) -> bool:
        """Whether names pair all of one model, and no array would fit better somewhere else."""
        named, fitting = set(), set()
        for ends in self.ends:
            ours, theirs = self.source.at(ends[0]), self.target.at(ends[1])
            named.update(ours + theirs)
            is_piece = any(end.is_cut for end in ends) or len(ours) != len(theirs)
            if ours and theirs and (is_piece or _fit(ours[0], theirs[0])):
                fitting.update(ours + theirs)
        sides = self.source.arrays, self.target.arrays
        ours, theirs = ({a.size for a in side if not (a in fitting or a.is_bias)} for side in sides)
        is_whole = any(all(a in named or is_incidental(a) for a in side) for side in sides)
        return bool(fitting) and is_whole and ours.isdisjoint(theirs) and not self._strays()

    def fault(self, matches: list[Match]) -> str | None:
        """How it differs from `matches`, if it does."""
        wanted = {
            (_spot(a, bool(a.outputs)), _spot(b, bool(b.outputs))): (a, b) for a, b in matches
        }
        busy = [{pair[side][:2] for pair in wanted} for side in (0, 1)]
        found = dict(self._matches())
        for spots in wanted.keys() - found.keys():
            return "{} would not fill {}".format(*wanted[spots])
        for spots in found.keys() - wanted.keys():
            ours, theirs = (spots[side][:2] in busy[side] for side in (0, 1))
            source, target = found[spots]
            is_tie = not theirs if _is_tied(self.source, source) else False
            is_tie |= not ours and _is_tied(self.target, target)
            if not is_tie and (ours or theirs or (_fit(source, target) and not source.is_bias)):
                return f"{source} would fill {target}"
        return self._fault_in_statistics() or self._strays()

    def _matches(self) -> Iterator[tuple[tuple[_Spot, _Spot], Match]]:
        for ours, theirs in self.ends:
            for a, b in zip(self.source.at(ours), self.target.at(theirs), strict=False):
                yield (_spot(a, ours.is_cut), _spot(b, theirs.is_cut)), (a, b)

    def _fault_in_statistics(self) -> str | None:
        """Running statistics must go where their layers go."""
        ours, theirs = self.source.model.parts, self.target.model.parts
        layers: dict[bool, set[tuple[Path, tuple[int, ...], Path, tuple[int, ...]]]]
        layers = {True: set(), False: set()}
        bare = self.target.bare_statistics()
        for a, b in self.ends:
            part = theirs[b.part]
            if part.can_train or (part.statistic and b.part not in bare):
                layers[part.can_train].add(
                    (ours[a.part].layer, a.positions, part.layer, b.positions)
                )
        having = [{part.layer for part in side if part.statistic} for side in (ours, theirs)]
        wanted = {x for x in layers[True] if x[0] in having[0] and x[2] in having[1]}
        wrong = sorted(".".join(pair[2]) for pair in wanted ^ layers[False])
        return f"the running statistics of {quoted(wrong)} would not follow" if wrong else None

    def _strays(self) -> str | None:
        """Layers that have only statistics go by their names, which must then fit for all."""
        left = [
            sorted(
                {
                    ".".join(side.model.parts[i].layer)
                    for i in side.bare_statistics() - {ends[k].part for ends in self.ends}
                }
            )
            for k, side in enumerate((self.source, self.target))
        ]
        if not all(left):
            return None
        return (
            f"{quoted(left[0])} in the source and {quoted(left[1])} in the target have running "
            "statistics and no parameters, so each such layer needs an entry with its whole path"
        )


def _spot(array: LayerArray, is_cut: bool) -> _Spot:
    return array.leaf, array.positions, is_cut


def _fit(source: LayerArray, target: LayerArray) -> bool:
    outputs = set(heuristics.by_outputs([source, target]))
    is_sure = None not in outputs and not any(a.layout.may_be_reversed for a in (source, target))
    is_turned = is_sure and len(outputs) > 1 and len(source.shape) == len(target.shape) == 2
    return source.size == target.size and not is_turned


def _is_tied(side: Side, array: LayerArray) -> bool:
    return bool(side.model.outline.view.leaves[array.leaf].aliases)
