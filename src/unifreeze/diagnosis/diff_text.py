"""A comparison of two models, as lines of text."""

from collections import defaultdict
from collections.abc import Sequence

from unifreeze.diagnosis.changes import Change, Comparison
from unifreeze.regions.region import Region
from unifreeze.text import printable, table
from unifreeze.view.leaf import LeafType
from unifreeze.weights.report import listed


def change_table(changes: Sequence[Change]) -> list[str]:
    """One row for each change and then a blank line, or nothing if there are none."""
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


def verdict(found: Comparison) -> list[str]:
    """How many arrays differ, what trains and did not move, and last whether the freeze held."""
    lines = [f"{len(found.changes):,} of {len(found.sides.pairs):,} arrays differ."]
    if found.sides.plan is None:
        return lines
    by_stage = defaultdict(list)
    for part in found.unmoved:
        by_stage[str(part.stage)].append(str(part))
    for stage, paths in sorted(by_stage.items()):
        lines += [f"Trains{f' {stage}' if stage else ''}, and did not move:"]
        lines += listed(paths).split("\n")
    moved, unmatched = len(found.frozen_moved), len(found.unmatched)
    if moved:
        lines.append(f"Frozen values moved in {moved:,} of {_them(found)}.")
    if unmatched:
        lines.append(f"Frozen values could not be compared in {unmatched:,} of {_them(found)}.")
    if found.sides.are_trainable_halves:
        lines.append("These are trainable halves, so nothing frozen was compared.")
    elif not (moved or unmatched):
        lines.append("Nothing frozen moved.")
    return lines


def _them(found: Comparison) -> str:
    return "the arrays that differ" if found.unmoved else "them"
