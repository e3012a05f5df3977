"""Overlapping slices of one array, resolved on the coarsest grid that has all their edges."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.planning.cursor import Cuts
from unifreeze.regions.region import Box, Intervals, Region

_MAX_CELLS = 2**24


class Grid:
    def __init__(self, shape: tuple[int, ...], all_cuts: Iterable[Cuts]) -> None:
        edges = [{0, length} for length in shape]
        for cuts in all_cuts:
            for axis, runs in cuts:
                edges[axis].update(itertools.chain.from_iterable(runs))
        self._shape = shape
        self._edges = [np.array(sorted(found)) for found in edges]
        self.cells = tuple(len(found) - 1 for found in edges)
        if math.prod(self.cells) > _MAX_CELLS:
            raise SpecError(f"the slices cut an array of shape {shape} into too many pieces")

    @classmethod
    def of(cls, regions: Sequence[Region]) -> "Grid":
        return cls(regions[0].shape, (_cuts(box) for region in regions for box in region.boxes))

    def mask(self, cuts: Cuts) -> np.ndarray:
        """Which cells `cuts` covers."""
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
        return np.logical_or.reduce([self.mask(_cuts(box)) for r in regions for box in r.boxes])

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
        return [
            (self._runs(axis, cells), *rest)
            for cells in alike.values()
            for rest in self._boxes(mask[cells[0]], axis + 1)
        ]

    def _runs(self, axis: int, cells: list[int]) -> Intervals:
        edges, chosen = self._edges[axis].tolist(), set(cells)
        starts = (edges[i] for i in cells if i - 1 not in chosen)
        stops = (edges[i + 1] for i in cells if i + 1 not in chosen)
        return tuple(zip(starts, stops, strict=True))


def union(regions: Sequence[Region]) -> Region:
    if len(regions) == 1:
        return regions[0]
    grid = Grid.of(regions)
    return grid.region(grid.covered(*regions))


def _cuts(box: Box) -> Cuts:
    return tuple(enumerate(box))
