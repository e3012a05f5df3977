"""The values that a loss is replayed with: a plain array is frozen, the others say what trains."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax import lax

from unifreeze.regions.intervals import Box, clip, count_before, merged
from unifreeze.regions.region import Region


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Trained:
    """An array that trains as a whole, or was computed from something that trains."""

    array: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sliced:
    """An array of which only a box trains.

    `base` is the whole array and passes no gradient; `live` repeats its values inside `box`, and
    does. `source` is the position of the parameter that this came from.
    """

    base: Any
    live: Any
    box: Box = field(metadata={"static": True})
    source: int = field(metadata={"static": True})

    @property
    def region(self) -> Region:
        return Region(self.base.shape, (self.box,))

    def map(self, fn: Callable[[Any], Any]) -> "Sliced":
        return Sliced(fn(self.base), fn(self.live), self.box, self.source)

    def dense(self) -> Any:
        """An ordinary array, whose gradient is computed in full and then cut."""
        return _overlay(self.region, self.base, self.live)

    def window(self, starts: Sequence[int], stops: Sequence[int]) -> "Value":
        """`lax.slice` of this value."""
        base = lax.slice(self.base, starts, stops)
        box = tuple(map(clip, self.box, starts, stops))
        if not all(box):
            return base
        first, last = (list(map(count_before, self.box, ends)) for ends in (starts, stops))
        live = lax.slice(self.live, first, last)
        return Trained(live) if live.shape == base.shape else Sliced(base, live, box, self.source)

    def whole_slices(self, axis: int) -> Any:
        """The slices along `axis` that hold something live, joined."""
        rows = Region.along(self.base.shape, axis, self.box[axis])
        return _enlarge(self.region, rows, self.base, self.live)


Value = Any
"""A frozen array, a `Trained` or a `Sliced`."""


def value_of(array: Any, live: Any, region: Region, source: int) -> Value:
    """The value for `array`, whose `region` trains and is given, joined, as `live`."""
    if region.whole:
        return Trained(live)
    # An L shape, say, is widened to the box around it.
    box = tuple(merged(sum(runs, ())) for runs in zip(*region.boxes, strict=True))
    return Sliced(array, _enlarge(region, Region(region.shape, (box,)), array, live), box, source)


def trains(value: Value) -> bool:
    return isinstance(value, Trained | Sliced)


def array_of(value: Value) -> Any:
    if isinstance(value, Sliced):
        return value.dense()
    return value.array if isinstance(value, Trained) else value


def _enlarge(region: Region, box_around: Region, array: Any, live: Any) -> Any:
    """`box_around` of `array`, joined, with `live` in the place of `region`."""
    if region == box_around:
        return live
    boxes = tuple(
        tuple(
            merged((count_before(outer, a), count_before(outer, b)) for a, b in runs)
            for runs, outer in zip(box, box_around.boxes[0], strict=True)
        )
        for box in region.boxes
    )
    return Region(box_around.joined_shape, boxes).put(box_around.take(array), live)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _overlay(region: Region, base: Any, live: Any) -> Any:
    """`region.put(base, live)` without the copy, since `base` holds those values already."""
    return base


@_overlay.defjvp
def _overlay_jvp(region: Region, primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _overlay(region, *primals), region.put(*tangents)
