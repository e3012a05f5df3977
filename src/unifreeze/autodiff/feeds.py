"""How the loop over one segment of a stack gets its layers, without a copy of the frozen ones."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax import lax

from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.segments import Segment
from unifreeze.autodiff.values import (
    Composite,
    Deferred,
    Sliced,
    Trained,
    Value,
    base_of,
    frozen_slice,
    read,
    trains,
)
from unifreeze.regions.intervals import Intervals, clip


class Feed(NamedTuple):
    scanned: Any
    """What the loop goes over, or `None`."""
    layers: Callable[[Any, Any], Value]
    """Gives one turn's layers, from the index of the first and that turn's share of `scanned`."""
    trains: bool


def feed_of(replay: Replay, stack: Value, segment: Segment) -> Feed:
    if isinstance(stack, Composite):
        return _of_composite(stack, feed_of(replay, stack.base, segment), segment)
    value, period = read(stack), segment.period
    part = _trained_part(value, segment)
    by_turn = functools.partial(_by_turn, segment)

    if isinstance(part, Trained) or (part is not None and period == 1 and 0 in part.cut_axes):
        return Feed(by_turn(replay.densify(part, "scan")), lambda _, x: Trained(x), True)

    def joined(frozen: Any, live: Any) -> Value:
        if part is None:
            return frozen
        first, *others = part.box
        box = others if period == 1 else [clip(first, 0, period), *others]
        return part.with_box(frozen, live, tuple(box))

    live, is_live = None if part is None else by_turn(part.live), part is not None
    if not isinstance(stack, Deferred) and segment == Segment(0, len(base_of(value))):
        return Feed((base_of(value), live), lambda _, share: joined(*share), is_live)

    # Slicing the frozen stack before the loop would copy it, so the loop reads it in place.
    def make(inputs: tuple[Value, Any, Any]) -> Value:
        stack, index, live = inputs
        frozen = frozen_slice(stack, 0, index, period)
        return joined(lax.squeeze(frozen, (0,)) if period == 1 else frozen, live)

    slicer = None if period == 1 else _slice_of_period
    return Feed(live, lambda i, live: Deferred((stack, i, live), make, is_live, slicer), is_live)


def trained_layers(stack: Value) -> Iterator[Intervals]:
    """For each part of a stack that only some of its layers have, those layers."""
    stack = read(stack)
    if isinstance(stack, Sliced):
        yield stack.box[0]
    elif isinstance(stack, Composite):
        yield from (runs for axis, runs in stack.cuts if axis == 0)
        yield from trained_layers(stack.base)


def _by_turn(segment: Segment, layers: Any) -> Any:
    return layers if segment.period == 1 else layers.reshape(segment.turns, -1, *layers.shape[1:])


def _of_composite(stack: Composite, base: Feed, segment: Segment) -> Feed:
    """A part that is the same for all the layers is a constant of the loop."""
    start, stop, period = segment
    cuts = tuple((axis, clip(x, start, stop) if axis == 0 else x) for axis, x in stack.cuts)
    if not all(runs for _, runs in cuts):
        return base
    if period == 1:
        cuts = tuple((axis - 1, runs) for axis, runs in cuts if axis)
    else:
        cuts = tuple((axis, clip(x, 0, period) if axis == 0 else x) for axis, x in cuts)
    scanned = [None if len(x) == 1 else _by_turn(segment, x[start:stop]) for x in stack.parts]

    def layers(index: Any, share: tuple[Any, list[Any]]) -> Value:
        parts = [
            own if own is not None else part[0] if period == 1 else part
            for own, part in zip(share[1], stack.parts, strict=True)
        ]
        return stack.rebuilt(base.layers(index, share[0]), parts, cuts)

    return Feed((base.scanned, scanned), layers, trains(stack))


def _trained_part(stack: Value, segment: Segment) -> Trained | Sliced | None:
    """The layers of a segment, or `None` if they are frozen."""
    start, stop, _ = segment
    if isinstance(stack, Trained):
        return Trained(lax.slice_in_dim(stack.array, start, stop))
    if not isinstance(stack, Sliced) or not clip(stack.box[0], start, stop):
        return None
    rest = stack.base.shape[1:]
    return stack.window((start, *(0 for _ in rest)), (stop, *rest))


def _slice_of_period(inputs: tuple[Value, Any, Any], axis: int, index: Any, count: int) -> Any:
    assert axis == 0, "only the loops over its layers read a period"
    stack, first, _ = inputs
    return frozen_slice(stack, axis, first + index, count)
