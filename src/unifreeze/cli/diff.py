"""`unifreeze diff`: what really changed between two checkpoints."""

import contextlib
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from unifreeze.backends.flat import flatten
from unifreeze.cli import inputs
from unifreeze.cli.compare import Difference, compare, frozen_beyond
from unifreeze.cli.outcome import Exit, Failure, Result
from unifreeze.errors import SpecError, import_extra, warn
from unifreeze.planning.plan import plan
from unifreeze.regions.region import Region
from unifreeze.spec.rules import Rules
from unifreeze.text import printable, table
from unifreeze.view.leaf import Leaf, LeafType
from unifreeze.view.paths import Path
from unifreeze.weights.file_array import FileArray
from unifreeze.weights.files import saved_spec


class Side(NamedTuple):
    """A leaf in one of the two checkpoints."""

    path: str
    leaf: Leaf
    array: FileArray
    trained: Region | None
    """What is free to change."""

    def __str__(self) -> str:
        return f"{self.array.dtype}{list(self.array.shape)}"


class Change(NamedTuple):
    side: Side
    before: Side | None
    after: Side | None
    status: str
    difference: Difference = Difference()
    unmatched: bool = False
    """Whether frozen elements of it are in one checkpoint only."""


def diff(args: Namespace) -> Result:
    """show what changed between two checkpoints, and fail if something frozen moved"""
    rules = None if args.spec is None else inputs.spec(args.spec)
    trees = inputs.checkpoint(args.before), inputs.checkpoint(args.after)
    _check_whole((args.before, args.after), rules)
    after = _sides(trees[1], rules, args.backend)
    try:
        # Only what was removed is judged by the spec's effect on A, which may have another head.
        with warnings.catch_warnings(action="ignore"):
            before = _sides(trees[0], rules, args.backend)
    except SpecError:
        before = _sides(trees[0], None, args.backend, frozen=True)
    pairs = [(before.get(address), after.get(address)) for address in {**after, **before}]
    changes, sizes = [], [_bytes(new) if old and new else 0 for old, new in pairs]
    with _progress(sum(sizes)) as advance:
        for pair, size in zip(pairs, sizes, strict=True):
            changes += filter(None, [_change(*pair)])
            advance(size)
    if rules is not None:
        _warn_of_statistics(changes, after)

    moved = sum(change.difference.frozen_changed > 0 for change in changes)
    unmatched = sum(change.unmatched for change in changes)
    lines = [*_table(changes), f"{len(changes):,} of {len(pairs):,} arrays differ."]
    if moved:
        lines.append(f"Frozen values moved in {moved:,} of them.")
    if unmatched:
        lines.append(f"Frozen values could not be compared in {unmatched:,} of them.")
    if rules is not None and not (moved or unmatched):
        lines.append("Nothing frozen moved.")
    fields = {
        "spec": None if rules is None else str(rules),
        "arrays": len(pairs),
        "changes": [_fields(change) for change in changes],
    }
    return Result(lines, fields, Exit.MOVED if moved else Exit.UNMATCHED if unmatched else Exit.OK)


def _check_whole(paths: tuple[str, str], rules: Rules | None) -> None:
    """What `save` writes has its slices joined, so positions in it are not the model's."""
    saved = [path for path in paths if saved_spec(path) is not None]
    if saved and (len(saved) == 1 or rules is not None):
        raise Failure(
            Exit.FILE,
            f"{saved[0]} was written by save and holds nothing frozen. Compare whole models.",
        )


def _sides(
    tree: Any, rules: Rules | None, backend: str | None, frozen: bool = False
) -> dict[Path, Side]:
    """Without `rules`, the parameters are all free to change, or else all `frozen`."""
    flat = flatten(tree, backend)
    view = flat.view
    trained = None if rules is None else plan(tree, rules, backend=backend).trained
    sides = {}
    for i in view.ordered:
        leaf = view.leaves[i]
        free = (rules is None and not frozen) or _may_change(leaf)
        region = Region.all(leaf.shape) if free else trained[i] if trained else None
        sides[leaf.address] = Side(view.path(i), leaf, flat.values[i], region)
    return sides


def _may_change(leaf: Leaf) -> bool:
    """State, counters and random keys. An integer table or a quantised weight may not."""
    is_bookkeeping = not leaf.shape or (leaf.dtype == np.uint32 and leaf.shape[-1] in (2, 4))
    return leaf.type is LeafType.STATE or (leaf.type is LeafType.FIXED and is_bookkeeping)


def _change(before: Side | None, after: Side | None) -> Change | None:
    if before is None or after is None:
        side = before or after
        assert side is not None
        frozen = side.trained is None or not side.trained.whole
        return Change(side, before, after, "removed" if before else "added", unmatched=frozen)
    old, new = before.array, after.array
    difference = Difference()
    if len(old.shape) == len(new.shape):
        difference = compare(old.read(), new.read(), after.trained)
    if old.shape != new.shape:
        whole = after.trained is not None and after.trained.whole
        unmatched = not whole and (
            frozen_beyond(new.shape, old.shape, after.trained)
            or frozen_beyond(old.shape, new.shape, before.trained)
        )
        return Change(after, before, after, "reshaped", difference, unmatched)
    if old.dtype != new.dtype:
        return Change(after, before, after, "retyped", difference)
    return Change(after, before, after, "changed", difference) if difference.changed else None


def _warn_of_statistics(changes: list[Change], after: dict[Path, Side]) -> None:
    parameters = [side for side in after.values() if side.leaf.can_train]
    frozen = {side.leaf.address[:-1] for side in parameters}
    frozen -= {side.leaf.address[:-1] for side in parameters if side.trained is not None}
    drifted = [
        change.side.path
        for change in changes
        if change.difference.changed and change.side.leaf.home[:-1] in frozen - {()}
    ]
    if drifted:
        warn(f"the state of frozen layers moved in {len(drifted):,} arrays, first '{drifted[0]}'.")


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], Any]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    tqdm = import_extra("tqdm", "cli").tqdm
    with tqdm(total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update


def _bytes(side: Side) -> int:
    return side.leaf.size * side.array.dtype.itemsize


def _table(changes: list[Change]) -> list[str]:
    rows = [("path", "status", "changed", "largest", "")]
    for side, before, after, status, found, unmatched in changes:
        where = "" if found.box is None else str(Region(side.leaf.shape, (found.box,)))
        remarks = {
            " -> ".join(map(str, filter(None, (before, after)))): status != "changed",
            "state": side.leaf.type is LeafType.STATE,
            f"{found.not_finite:,} now NaN or infinite": found.not_finite,
            f"FROZEN: {found.frozen_changed:,} moved": found.frozen_changed,
            "FROZEN: not compared": unmatched,
        }
        notes = [remark for remark, applies in remarks.items() if applies]
        count = f"{found.changed:,} of {side.leaf.size:,}" if before and after else ""
        largest = "" if found.largest is None else f"{found.largest:.3g}"
        rows.append((printable(side.path) + where, status, count, largest, ", ".join(notes)))
    return [*table(rows), ""] if changes else []


def _fields(change: Change) -> dict[str, Any]:
    def described(side: Side | None) -> dict[str, Any] | None:
        return side and {"shape": side.array.shape, "dtype": str(side.array.dtype)}

    return {
        "path": change.side.path,
        "status": change.status,
        "state": change.side.leaf.type is LeafType.STATE,
        "before": described(change.before),
        "after": described(change.after),
        "changed": change.difference.changed,
        "where": change.difference.box,
        "largest": change.difference.largest,
        "not_finite": change.difference.not_finite,
        "frozen_changed": change.difference.frozen_changed,
        "frozen_unmatched": change.unmatched,
    }
