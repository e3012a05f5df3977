"""Operations that move the elements of a sliced array, and keep its trained part a box."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import Sliced, Value
from unifreeze.regions.grid import as_mask
from unifreeze.regions.intervals import Box, where_true
from unifreeze.regions.region import Region

# Axes that are merged or split are followed with one boolean for each of their positions.
_MAX_POSITIONS = 2**24


def transpose(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    [value] = args
    moved = value.map(lambda array: jaxprs.bind(eqn, [array])[0])
    box = tuple(value.box[axis] for axis in eqn.params["permutation"])
    return [value.with_box(moved.base, moved.live, box)]


def static_slice(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value] | None:
    if any(stride != 1 for stride in eqn.params["strides"] or ()):
        return None
    return [args[0].window(eqn.params["start_indices"], eqn.params["limit_indices"])]


def split(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    edges = itertools.accumulate(map(int, eqn.params["sizes"]), initial=0)
    return [_between(args[0], eqn.params["axis"], *ends) for ends in itertools.pairwise(edges)]


def unstack(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    axis = eqn.params["axis"]

    def squeezed(value: Value) -> Value:
        arrays = jax.tree.map(lambda array: lax.squeeze(array, (axis,)), value)
        if not isinstance(value, Sliced):
            return arrays
        return value.with_box(arrays.base, arrays.live, value.box[:axis] + value.box[axis + 1 :])

    return [squeezed(_between(args[0], axis, i, i + 1)) for i in range(len(eqn.outvars))]


def _between(value: Sliced, axis: int, start: int, stop: int) -> Value:
    starts, stops = [0] * value.base.ndim, list(value.base.shape)
    starts[axis], stops[axis] = start, stop
    return value.window(starts, stops)


def reshape(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value] | None:
    """Also for `squeeze`, and for a `broadcast_in_dim` that only adds axes of length 1."""
    value, shape = args[0], jaxprs.types(eqn.outvars)[0].shape
    order = list(eqn.params.get("dimensions") or eqn.params.get("broadcast_dimensions", ()))
    if order != sorted(order) or math.prod(shape) != value.base.size:
        return None
    boxes = _matching_boxes(value.region, shape)
    if boxes is None or (after := Region(shape, (boxes[1],))).whole:
        return None
    live = value.live_in(Region(value.base.shape, (boxes[0],)))
    [base] = jaxprs.bind(eqn, [value.base])
    sharding = None
    if any(jax.typeof(live).sharding.spec):
        sharding = after.joined_sharding(jax.typeof(base).sharding)
    live = lax.reshape(live, after.joined_shape, out_sharding=sharding)
    return [value.with_box(base, live, boxes[1])]


def _matching_boxes(region: Region, shape: tuple[int, ...]) -> tuple[Box, Box] | None:
    """A box around `region` that is a box in `shape` too: as it is before and after the reshape."""
    before, after = list(region.boxes[0]), list(Region.all(shape).boxes[0])
    for old, new in axes_that_correspond(region.shape, shape):
        if not any(old.start <= axis < old.stop for axis in region.cut_axes):
            continue
        if math.prod(shape[new]) > _MAX_POSITIONS:
            return None
        mask = as_mask(Region(region.shape[old], (region.boxes[0][old],)))
        after[new] = _box_around(mask.reshape(shape[new]))
        widened = as_mask(Region(shape[new], (tuple(after[new]),))).reshape(mask.shape)
        before[old] = _box_around(widened)
        if Region(mask.shape, (tuple(before[old]),)).size != widened.sum():
            return None
    return tuple(before), tuple(after)


def axes_that_correspond(
    old: tuple[int, ...], new: tuple[int, ...]
) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements in two shapes."""
    ends = [{math.prod(shape[:n]): n for n in range(len(shape) + 1)} for shape in (old, new)]
    for start, stop in itertools.pairwise(sorted(ends[0].keys() & ends[1].keys())):
        yield slice(ends[0][start], ends[0][stop]), slice(ends[1][start], ends[1][stop])


def _box_around(mask: np.ndarray) -> Box:
    axes = set(range(mask.ndim))
    return tuple(where_true(mask.any(axis=tuple(axes - {axis}))) for axis in range(mask.ndim))
