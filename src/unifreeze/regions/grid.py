"""Arithmetic on regions. Overlaps are resolved on the coarsest grid that has all their edges."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.regions.intervals import Box, Cuts, merged
from unifreeze.regions.region import Region

_MAX_CELLS = 2**24


class Pick(NamedTuple):
    """What a selection takes of one array: `cuts`, less each of `excepted`."""

    cuts: Cuts
    excepted: tuple[Cuts, ...] = ()


class Grid:
    """An array cut into cells, each of which is wholly inside or outside each of some picks."""

    def __init__(self, shape: tuple[int, ...], picks: Iterable[Pick]) -> None:
        edges = [{0, length} for length in shape]
        for pick in picks:
            for axis, runs in itertools.chain(pick.cuts, *pick.excepted):
                edges[axis].update(itertools.chain.from_iterable(runs))
        self._shape = shape
        self._edges = [np.array(sorted(found)) for found in edges]
        self.cells = tuple(len(found) - 1 for found in edges)
        if math.prod(self.cells) > _MAX_CELLS:
            raise SpecError(f"the slices cut an array of shape {shape} into too many pieces")

    @classmethod
    def of(cls, regions: Sequence[Region]) -> "Grid":
        return cls(regions[0].shape, _picks(regions))

    def picked(self, *picks: Pick) -> np.ndarray:
        """Which cells are in any of `picks`."""
        mask = np.zeros(self.cells, bool)
        for cuts, excepted in picks:
            mask |= self._cut(cuts) & ~self.picked(*map(Pick, excepted))
        return mask

    def _cut(self, cuts: Cuts) -> np.ndarray:
        mask = np.ones(self.cells, bool)
        for axis, runs in cuts:
            steps = np.zeros(self.cells[axis] + 1, int)
            starts, stops = np.searchsorted(self._edges[axis], np.reshape(runs, (-1, 2))).T
            np.add.at(steps, starts, 1)
            np.add.at(steps, stops, -1)
            covered = steps.cumsum()[:-1] > 0
            mask &= covered.reshape([-1 if i == axis else 1 for i in range(mask.ndim)])
        return mask

    def covered(self, *regions: Region) -> np.ndarray:
        """Which cells are in any of `regions`."""
        return self.picked(*_picks(regions))

    def region(self, mask: np.ndarray) -> Region:
        """The cells of `mask`. Equal sets of elements give equal regions, on any grid."""
        return Region(self._shape, tuple(self._boxes(mask, 0)))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """One value per cell as an array that broadcasts to the full shape."""
        for axis, edges in enumerate(self._edges):
            if len(edges) > 2:
                values = np.repeat(values, np.diff(edges), axis)
        return values

    def _boxes(self, mask: np.ndarray, axis: int) -> list[Box]:
        if mask.ndim == 0:
            return [()]
        alike: dict[bytes, list[int]] = {}
        for i in np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1)):
            alike.setdefault(mask[i].tobytes(), []).append(int(i))
        edges = self._edges[axis].tolist()
        return [
            (merged((edges[i], edges[i + 1]) for i in cells), *rest)
            for cells in alike.values()
            for rest in self._boxes(mask[cells[0]], axis + 1)
        ]


def union(regions: Sequence[Region]) -> Region:
    """The elements in any of `regions`. The result is equal for equal sets of elements."""
    if len(regions) == len(regions[0].boxes) == 1:
        return regions[0]
    grid = Grid.of(regions)
    return grid.region(grid.covered(*regions))


def minus(region: Region, others: Sequence[Region]) -> Region | None:
    """What `region` has beyond `others`, or `None` if that is nothing."""
    if not others:
        return region
    if region in others:
        return None
    grid = Grid.of([region, *others])
    cells = grid.covered(region) & ~grid.covered(*others)
    return grid.region(cells) if cells.any() else None


def overlap(first: Region, second: Region) -> Region | None:
    outside = minus(first, [second])
    return first if outside is None else minus(first, [outside])


def as_mask(*regions: Region) -> np.ndarray:
    """Read-only booleans of the array's shape, true in any of `regions`."""
    grid = Grid.of(regions)
    return np.broadcast_to(grid.spread(grid.covered(*regions)), regions[0].shape)


def region_of(shape: tuple[int, ...], picks: Collection[Pick]) -> Region | None:
    """The elements in any of `picks`, or `None` if there are none."""
    if Pick(()) in picks:
        return Region.all(shape)
    grid = Grid(shape, picks)
    return grid.region(cells) if (cells := grid.picked(*picks)).any() else None


def _picks(regions: Iterable[Region]) -> list[Pick]:
    return [Pick(tuple(enumerate(box))) for region in regions for box in region.boxes]
