"""What differs between two arrays, bit for bit."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from unifreeze.regions.grid import Pick, as_mask, minus, overlap, region_of
from unifreeze.regions.intervals import Box, Intervals, Layer, where_true
from unifreeze.regions.region import Region

# Wide copies are made of this many elements at a time.
_CHUNK = 2**20


class Difference(NamedTuple):
    changed: int = 0
    frozen_changed: int = 0
    not_finite: int = 0
    """How many of the changed elements are NaN or infinite now."""
    largest: float | None = None
    """The largest finite change."""
    box: Box | None = None
    """For each axis, the positions that hold a change."""


def compare(
    before: np.ndarray, after: np.ndarray, trained: Region | None
) -> tuple[Difference, np.ndarray]:
    """The difference, and for each element whether it moved.

    Arrays of one rank are compared where they overlap. `trained` is a region of `after`.
    """
    common = tuple(slice(min(pair)) for pair in zip(before.shape, after.shape, strict=True))
    shape = after[common].shape
    old, new = before[common].ravel(), after[common].ravel()
    moved = np.empty(new.size, bool)
    largest, not_finite = None, 0
    for start in range(0, new.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        moved[part] = here = _differ(old[part], new[part])
        if here.any():
            with np.errstate(all="ignore"):
                now = _wide(new[part][here])
                steps = np.abs(now - _wide(old[part][here]))
            not_finite += int(np.count_nonzero(~np.isfinite(now)))
            if (steps := steps[np.isfinite(steps)]).size:
                largest = max(largest or 0.0, float(steps.max()))
    moved = moved.reshape(shape)
    if not (changed := int(np.count_nonzero(moved))):
        return Difference(), moved
    frozen = changed
    if trained is not None:
        frozen -= changed if trained.whole else int(np.sum(moved & as_mask(trained)[common]))
    box = tuple(_runs(moved, axis) for axis in range(moved.ndim))
    return Difference(changed, frozen, not_finite, largest, box), moved


def unmoved_part(region: Region, moved: np.ndarray, layer_axes: Sequence[int]) -> Region | None:
    """What `region` has of the layers in which none of its elements moved.

    `layer_axes` ascend. Without any, the array is one layer.
    """
    inside = moved if region.whole else moved & as_mask(region)
    live = inside.any(axis=tuple(axis for axis in range(moved.ndim) if axis not in layer_axes))
    if not live.any():
        return region
    if live.all():
        return None
    *outer, inner = layer_axes
    picks = [
        Pick((*(Layer(*at).cuts[0] for at in zip(outer, index, strict=True)), (inner, runs)))
        for index in np.ndindex(live.shape[:-1])
        if (runs := where_true(~live[index]))
    ]
    still = region_of(region.shape, picks)
    return still and overlap(region, still)


def frozen_beyond(shape: tuple[int, ...], other: tuple[int, ...], trained: Region | None) -> bool:
    """Whether an array of `shape` has frozen elements that one of shape `other` lacks."""
    if trained is not None and trained.whole:
        return False
    if len(shape) != len(other):
        return True
    beyond = [Pick(((a, ((other[a], n),)),)) for a, n in enumerate(shape) if n > other[a]]
    region = region_of(shape, beyond)
    return bool(region and minus(region, [trained] if trained else []))


def _differ(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """By bits, so that a NaN equals itself and -0.0 is not 0.0; across dtypes, by exact value."""
    if old.dtype == new.dtype:
        bits = np.dtype(f"u{min(old.itemsize, 8)}")
        differ = old.view(bits) != new.view(bits)
        return differ if old.itemsize <= 8 else differ.reshape(len(old), -1).any(axis=1)
    if old.dtype.kind in "biu" and new.dtype.kind in "biu":
        return old != new
    with np.errstate(invalid="ignore"):
        old, new = _wide(old), _wide(new)
    same = (old == new) & (np.signbit(np.real(old)) == np.signbit(np.real(new)))
    return ~(same | (np.isnan(old) & np.isnan(new)))


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(complex if jnp.issubdtype(array.dtype, jnp.complexfloating) else float)


def _runs(moved: np.ndarray, axis: int) -> Intervals:
    return where_true(moved.any(axis=tuple(i for i in range(moved.ndim) if i != axis)))
