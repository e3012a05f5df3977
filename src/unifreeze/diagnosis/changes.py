"""What changed between two models and what should have, for `diff` and the command line."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from unifreeze.diagnosis.compare import Difference, compare, frozen_beyond, unmoved_part
from unifreeze.diagnosis.sides import Side, Sides, require_values
from unifreeze.errors import warn
from unifreeze.planning.plan import Plan
from unifreeze.regions.grid import union
from unifreeze.regions.region import Region
from unifreeze.spec.syntax import FROZEN, Stage
from unifreeze.view.leaf import Leaf
from unifreeze.view.paths import Path


class Change(NamedTuple):
    """An array that differs."""

    side: Side
    before: Side | None
    after: Side | None
    status: str
    difference: Difference = Difference()
    unmatched: bool = False
    """Whether frozen elements of it are in one model only."""


class Unmoved(NamedTuple):
    """One box of an array that trains, in one group and stage, and is as it was."""

    path: str
    region: Region
    group: str
    stage: Stage

    def __str__(self) -> str:
        return f"{self.path}{self.region}"


class Comparison(NamedTuple):
    sides: Sides
    changes: list[Change]
    unmoved: list[Unmoved]

    @property
    def frozen_moved(self) -> list[Change]:
        return [change for change in self.changes if change.difference.frozen_changed]

    @property
    def unmatched(self) -> list[Change]:
        return [change for change in self.changes if change.unmatched]


def compared(sides: Sides, advance: Callable[[Side], Any] = lambda _: None) -> Comparison:
    """Read one pair of arrays at a time. `advance` is told of each pair, by its second array."""
    found = Comparison(sides, [], [])
    for before, after in sides.pairs:
        if before is None or after is None:
            found.changes.extend(_in_one_only(before, after))
            continue
        difference, moved = _difference(before, after)
        found.changes.extend(_in_both(before, after, difference))
        if sides.plan is not None and moved is not None and before.leaf.shape == after.leaf.shape:
            found.unmoved.extend(_unmoved(sides.plan, after, moved))
        advance(after)
    if sides.plan is not None:
        _warn_of_statistics(found)
    return found


def _difference(before: Side, after: Side) -> tuple[Difference, np.ndarray | None]:
    require_values(before, "before")
    require_values(after, "after")
    if len(before.leaf.shape) != len(after.leaf.shape):
        return Difference(), None
    # A JAX array never changes, so a frozen half that both models hold stays on its device.
    is_fixed = isinstance(after.value, jax.Array) and not isinstance(after.value, jax.Ref)
    if before.value is after.value and is_fixed:
        return Difference(), np.broadcast_to(False, after.leaf.shape)
    return compare(before.read(), after.read(), after.free)


def _in_one_only(before: Side | None, after: Side | None) -> Iterator[Change]:
    side = before or after
    # What a model keeps only for a run, such as a cache, is missing from a copy of its weights.
    if side is not None and not side.leaf.info.transient:
        frozen = side.free is None or not side.free.whole
        yield Change(side, before, after, "removed" if before else "added", unmatched=frozen)


def _in_both(before: Side, after: Side, difference: Difference) -> Iterator[Change]:
    old, new = before.leaf, after.leaf
    if old.shape != new.shape:
        whole = after.free is not None and after.free.whole
        unmatched = not whole and (
            frozen_beyond(new.shape, old.shape, after.free)
            or frozen_beyond(old.shape, new.shape, before.free)
        )
        yield Change(after, before, after, "reshaped", difference, unmatched)
    elif old.dtype != new.dtype:
        yield Change(after, before, after, "retyped", difference)
    elif difference.changed:
        yield Change(after, before, after, "changed", difference)


def _unmoved(plan: Plan, side: Side, moved: np.ndarray) -> Iterator[Unmoved]:
    """Each group and stage is judged apart, and within it each layer or expert of a stack."""
    regions = defaultdict(list)
    for piece in plan.pieces[plan.view.index[side.leaf.address]]:
        if piece.label != FROZEN and piece.region.size:
            regions[piece.label, piece.stage].append(piece.region)
    if not regions:
        return
    stacks, in_doubt = plan.outline.stacks.of(side.node)
    axes = sorted({x.axis % moved.ndim for x in (*stacks, *in_doubt[:1]) if side.leaf.can_train})
    for (group, stage), own in regions.items():
        if region := unmoved_part(union(own), moved, axes):
            yield from (Unmoved(side.path, x, group, stage) for x in _by_runs(region, axes))


def _by_runs(region: Region, layer_axes: Sequence[int]) -> Iterator[Region]:
    """A box for each run of neighbouring layers, so that its text leaves out none."""
    for box in region.boxes:
        options = (
            [(x,) for x in runs] if i in layer_axes else [runs] for i, runs in enumerate(box)
        )
        yield from (Region(region.shape, (part,)) for part in itertools.product(*options))


def _warn_of_statistics(found: Comparison) -> None:
    parameters = [side for _, side in found.sides.pairs if side and side.leaf.can_train]
    frozen = {side.leaf.address[:-1] for side in parameters}
    frozen -= {side.leaf.address[:-1] for side in parameters if side.free is not None} | {()}
    drifted = [
        change.side.path
        for change in found.changes
        if change.difference.changed and _layer_of(change.side.leaf) in frozen
    ]
    if drifted:
        warn(f"the state of frozen layers moved in {len(drifted):,} arrays, first '{drifted[0]}'.")


def _layer_of(state: Leaf) -> Path:
    return state.home[: -len(state.statistic.name) if state.statistic else -1]
