"""A plan as the rows of a table, with repeats folded."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from unifreeze.planning.plan import Plan
from unifreeze.planning.resolve import Piece
from unifreeze.regions.grid import union
from unifreeze.spec.syntax import Name
from unifreeze.text import abridged
from unifreeze.view.leaf import LeafType
from unifreeze.view.node import Node, number


class Row(NamedTuple):
    path: str
    group: str
    kind: str
    rule: int | None
    size: int
    rates: frozenset[float] = frozenset()
    start: int = 0

    @property
    def pattern(self) -> tuple[str, str, str, int | None]:
        """What rows must share to be folded into one."""
        return self.path, self.group, self.kind, self.rule


def parameter_rows(plan: Plan) -> list[Row]:
    return [row._replace(path=row.path.removeprefix(".")) for row in _under(plan, plan.view.root)]


def other_rows(plan: Plan) -> list[Row]:
    """State and fixed arrays, one row for all those of one name."""
    view = plan.view
    found: dict[tuple[str, str], list[int]] = defaultdict(list)
    for i in view.ordered:
        leaf = view.leaves[i]
        if not leaf.can_train and leaf.dtype is not None:
            group = "state" if leaf.type is LeafType.STATE else "fixed"
            found[group, view.node(i).name].append(i)
    return [
        Row(
            _text(view.node(leaves[0]).path) if len(leaves) == 1 else f"**.{_text([name])}",
            group,
            "/".join(sorted({str(view.leaves[i].dtype) for i in leaves})),
            None,
            sum(view.leaves[i].size for i in leaves),
        )
        for (group, name), leaves in found.items()
    ]


def _under(plan: Plan, node: Node) -> list[Row]:
    """Rows for what `node` holds. Each path is what follows the node's own."""
    rows = _leaf_rows(plan, node)
    alike: dict[object, list[tuple[Node, list[Row]]]] = defaultdict(list)
    for child in node.children.values():
        if child.children and child.arrays:
            inner = _under(plan, child)
            numbered = number(child.name)
            key = (numbered[0], *(row.pattern for row in inner)) if numbered else child
            alike[key].append((child, inner))
    for members in alike.values():
        prefix = _members_text([child.name for child, _ in members])
        for same in zip(*(inner for _, inner in members), strict=True):
            rows.append(_sum(same)._replace(path=prefix + same[0].path))
    return rows


def _leaf_rows(plan: Plan, layer: Node) -> list[Row]:
    """One row for those leaves of a layer that are treated alike."""
    view, kinds = plan.view, plan.outline.kinds
    alike: dict[object, list[tuple[str, Row]]] = defaultdict(list)
    for node in [layer] if layer.leaf is not None and not layer.parent else layer.children.values():
        if node.leaf is None or not plan.pieces[node.leaf]:
            continue
        if (holder := view.node(node.leaf)) is not node:
            alike[node].append((node.name, Row(f" = {_text(holder.path)}", "tied", "", None, 0)))
            continue
        by_rule: dict[int | None, list[Piece]] = defaultdict(list)
        for piece in plan.pieces[node.leaf]:
            by_rule[piece.rule].append(piece)
        for rule, pieces in by_rule.items():
            region = union([piece.region for piece in pieces])
            kind = kinds.of(node) or ("bias" if kinds.is_bias(node) else "")
            rates = frozenset(piece.rate for piece in pieces)
            row = Row(str(region), pieces[0].label, kind, rule, region.size, rates, pieces[0].start)
            alike[row.pattern].append((node.name, row))
    rows = []
    for same in alike.values():
        names = sorted((name for name, _ in same), key=lambda name: name != "weight")
        listed = ",".join(_text([name]) for name in names[:4])
        listed += f",... {len(names):,} in all" if names[4:] else ""
        row = _sum([row for _, row in same])
        rows.append(row._replace(path=(f".{{{listed}}}" if names[1:] else f".{listed}") + row.path))
    return rows


def _sum(rows: Sequence[Row]) -> Row:
    rates = frozenset(rate for row in rows for rate in row.rates)
    return rows[0]._replace(size=sum(row.size for row in rows), rates=rates)


def _members_text(names: list[str]) -> str:
    if len(names) == 1:
        return "." + _text(names)
    numbered = [found for name in names if (found := number(name))]
    stem, counts = numbered[0][0], sorted(count for _, count in numbered)
    steps = {b - a for a, b in itertools.pairwise(counts)}
    if len(steps) == 1 and (len(counts) > 2 or steps == {1}):
        index = f"{counts[0]}:{counts[-1] + 1}" + (f":{steps.pop()}" if steps != {1} else "")
    else:
        index = abridged(list(map(str, counts)), 6, "|")
    return f".{_text([stem])}[{index}]" if stem else f"[{index}]"


def _text(path: Sequence[str]) -> str:
    """As a selector spells it, so that odd characters in a key cannot disturb the table."""
    return ".".join(str(Name.literal(segment)) for segment in path)
