"""New values for arrays that change size: a position table's grid, and rows at the mean."""

import math
import re
from typing import NamedTuple

import numpy as np

from unifreeze.backends.layouts import Shape
from unifreeze.view.paths import Path, dotted

_POSITIONS = re.compile(r"position|pos_?emb|(?<![a-z])pos(?![a-z])", re.IGNORECASE)
# A class token, a distillation token and registers.
_MOST_PREFIX_TOKENS = 16
# The slope of the cubic at one cell's distance, as in OpenCV and PyTorch.
_SLOPE = -0.75


class Grid(NamedTuple):
    """Where a table has its square grid, and the lengths of its side before and after."""

    axis: int
    prefix: int | None
    """How many tokens come before the grid on `axis`. `None` if it has the next axis too."""
    old: int
    new: int


def is_named_for_positions(path: Path) -> bool:
    return bool(_POSITIONS.search(dotted(path[-2:])))


def grid_of(old: Shape, new: Shape) -> Grid | None:
    """`None` unless the two shapes differ in just the size of a square grid."""
    if len(old) != len(new) or len(old) < 2:
        return None
    axes = [axis for axis in range(len(old)) if old[axis] != new[axis]]
    if len(axes) == 2:
        first, second = axes
        is_square = (old[first], new[first]) == (old[second], new[second])
        is_grid = is_square and second == first + 1 and len(old) > 2
        return Grid(first, None, old[first], new[first]) if is_grid else None
    if axes != [len(old) - 2]:
        return None
    for prefix in range(_MOST_PREFIX_TOKENS + 1):
        cells = old[-2] - prefix, new[-2] - prefix
        if min(cells) > prefix and all(math.isqrt(count) ** 2 == count for count in cells):
            return Grid(axes[0], prefix, *map(math.isqrt, cells))
    return None


def resized(grid: Grid, table: np.ndarray) -> np.ndarray:
    """Bicubic between the centres of cells, with no antialiasing, and the border repeated."""
    axis, prefix, old, new = grid
    table, weights = table.astype(np.float64), _cubic_weights(old, new)
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    tokens, cells = np.split(table, [prefix or 0], axis)
    if prefix is not None:
        cells = cells.reshape(*before, old, old, *after)
    for side in (axis, axis + 1):
        cells = np.moveaxis(np.tensordot(weights, cells, (1, side)), 0, side)
    if prefix is None:
        return cells
    return np.concatenate([tokens, cells.reshape(*before, new * new, *after)], axis)


def _cubic_weights(old: int, new: int) -> np.ndarray:
    """How much of each of the `old` cells of a row goes into each of the `new` ones."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    neighbours = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(centres - neighbours)
    near = ((_SLOPE + 2) * distance - (_SLOPE + 3)) * distance**2 + 1
    far = _SLOPE * (distance - 1) * (distance - 2) ** 2
    weights = np.zeros((new, old))
    places = np.arange(new)[:, None], neighbours.clip(0, old - 1)
    np.add.at(weights, places, np.where(distance <= 1, near, far))
    return weights


def padded_with_means(array: np.ndarray, shape: Shape) -> np.ndarray:
    """`array` grown to `shape`, with each new row at the mean of the old ones."""
    for axis, length in enumerate(shape):
        if missing := length - array.shape[axis]:
            wide = np.complex128 if np.iscomplexobj(array) else np.float64
            mean = array.mean(axis, wide, keepdims=True).astype(array.dtype)
            array = np.concatenate([array, mean.repeat(missing, axis)], axis)
    return array
