"""`unifreeze diff`: what really changed between two checkpoints."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from unifreeze.cli import inputs
from unifreeze.cli.outcome import Exit, Failure, Result
from unifreeze.diagnosis.changes import Change, Unmoved, compared
from unifreeze.diagnosis.diff_text import change_table, verdict
from unifreeze.diagnosis.sides import Side, line_up
from unifreeze.errors import import_extra
from unifreeze.planning.piece_rows import slice_field, stage_field
from unifreeze.spec.rules import Rules
from unifreeze.view.leaf import LeafType
from unifreeze.weights.files import saved_spec


def diff(args: Namespace) -> Result:
    """show what changed between two checkpoints, and fail if something frozen moved"""
    rules = None if args.spec is None else inputs.spec(args.spec)
    trees = inputs.checkpoint(args.before), inputs.checkpoint(args.after)
    _check_whole((args.before, args.after), rules)
    sides = line_up(*trees, rules, args.backend)
    with _progress(sum(_bytes(new) for old, new in sides.pairs if old and new)) as advance:
        found = compared(sides, lambda side: advance(_bytes(side)))
    fields = {
        "spec": None if rules is None else str(rules),
        "arrays": len(sides.pairs),
        "changes": [_change_fields(change) for change in found.changes],
        "unmoved": [_unmoved_fields(part) for part in found.unmoved],
    }
    code = Exit.MOVED if found.frozen_moved else Exit.UNMATCHED if found.unmatched else Exit.OK
    return Result([*change_table(found.changes), *verdict(found)], fields, code)


def _check_whole(paths: tuple[str, str], rules: Rules | None) -> None:
    """What `save` writes has its slices joined, so positions in it are not the model's."""
    saved = [path for path in paths if saved_spec(path) is not None]
    if saved and (len(saved) == 1 or rules is not None):
        raise Failure(
            Exit.FILE,
            f"{saved[0]} was written by save and holds nothing frozen. Compare whole models.",
        )


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], Any]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    tqdm = import_extra("tqdm", "cli").tqdm
    with tqdm(total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update


def _bytes(side: Side) -> int:
    return side.leaf.size * side.leaf.dtype.itemsize


def _change_fields(change: Change) -> dict[str, Any]:
    def described(side: Side | None) -> dict[str, Any] | None:
        return side and {"shape": side.leaf.shape, "dtype": str(side.leaf.dtype)}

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


def _unmoved_fields(part: Unmoved) -> dict[str, Any]:
    return {
        "path": part.path,
        "slice": slice_field(part.region),
        "group": part.group,
        "stage": stage_field(part.stage),
    }
