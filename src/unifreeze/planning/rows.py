"""A plan as the rows of a table, with repeats folded."""

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from unifreeze.planning.piece_rows import is_counted, kind_of
from unifreeze.planning.pieces import Piece
from unifreeze.planning.plan import Plan
from unifreeze.regions.grid import union
from unifreeze.spec.syntax import ALWAYS, FROZEN, Stage
from unifreeze.text import abridged
from unifreeze.view.leaf import Leaf, LeafType
from unifreeze.view.node import Node, number
from unifreeze.view.paths import spelt


class Row(NamedTuple):
    path: str
    group: str
    kind: str
    rule: int | None
    size: int
    rates: frozenset[float] = frozenset()
    stage: Stage = ALWAYS
    changes: tuple[int, ...] = ()

    @property
    def pattern(self) -> tuple[object, ...]:
        """What rows must share to be folded into one."""
        return self.path, self.group, self.kind, self.rule, self.changes


def parameter_rows(plan: Plan) -> list[Row]:
    view = plan.view
    counted = (i for i, leaf in enumerate(view.leaves) if is_counted(leaf, plan.trained[i]))
    unusual = (view.node(i) for i in counted if not view.leaves[i].can_train)
    also = {above for node in unusual for above in node.lineage()}
    return [row._replace(path=row.path.removeprefix(".")) for row in _under(plan, view.root, also)]


def other_rows(plan: Plan) -> list[Row]:
    """State and fixed arrays, one row for all those of one name."""
    view = plan.view
    found: dict[tuple[str, str], list[int]] = defaultdict(list)
    for i in view.ordered:
        leaf = view.leaves[i]
        if not is_counted(leaf, plan.trained[i]) and leaf.dtype is not None:
            group = "state" if leaf.type is LeafType.STATE else "fixed"
            found[group, _name(leaf, view.node(i))].append(i)
    return [
        Row(
            spelt((*view.node(leaves[0]).path[:-1], name))
            if not leaves[1:]
            else f"**.{spelt([name])}",
            group,
            "/".join(sorted({str(view.leaves[i].dtype) for i in leaves})),
            None,
            sum(view.leaves[i].size for i in leaves),
        )
        for (group, name), leaves in found.items()
    ]


def _name(leaf: Leaf, node: Node) -> str:
    """What trains only if named is shown by the name that does it."""
    return node.own if leaf.trains_if_named else node.name


def _under(plan: Plan, node: Node, also: Container[Node]) -> list[Row]:
    """Rows for what `node` holds. Each path is what follows the node's own.

    `also` has the nodes that hold only state or integers, and yet have rows.
    """
    rows = _leaf_rows(plan, node)
    alike: dict[object, list[tuple[Node, list[Row]]]] = defaultdict(list)
    for child in node.children.values():
        if child.children and (child.arrays or child in also):
            inner = _under(plan, child, also)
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
    view = plan.view
    alike: dict[object, list[tuple[str, Row]]] = defaultdict(list)
    for node in [layer] if layer.leaf is not None and not layer.parent else layer.children.values():
        if node.leaf is None or not is_counted(leaf := view.leaf(node), plan.trained[node.leaf]):
            continue
        name = _name(leaf, node)
        if (holder := view.node(node.leaf)) is not node:
            alike[node].append((name, Row(f" = {holder}", "tied", "", None, 0)))
            continue
        if leaf.quantised_weights and plan.trained[node.leaf] is None:
            row = Row("", FROZEN, str(leaf.dtype), None, leaf.quantised_weights)
            alike[row.pattern].append((name, row))
            continue
        by_rule: dict[tuple[int | None, tuple[int, ...]], list[Piece]] = defaultdict(list)
        for piece in plan.pieces[node.leaf]:
            by_rule[piece.rule, piece.changes].append(piece)
        for (rule, changes), pieces in by_rule.items():
            region = union([piece.region for piece in pieces])
            kind = kind_of(plan.outline, node) or ""
            rates = frozenset(piece.rate for piece in pieces)
            label, stage = pieces[0].label, pieces[0].stage
            row = Row(str(region), label, kind, rule, region.size, rates, stage, changes)
            if lora := pieces[0].lora:
                base = Row(row.path, FROZEN, kind, rule, row.size, frozenset([1.0]))
                alike[base.pattern].append((name, base))
                size = plan.adapters[node.leaf].factor_size(region, lora.rank)
                row = row._replace(group=f"{label} {lora._replace(inputs=None)}", size=size)
            alike[row.pattern].append((name, row))
    rows = []
    for same in alike.values():
        names = sorted((name for name, _ in same), key=lambda name: name != "weight")
        listed = ",".join(spelt([name]) for name in names[:4])
        listed = str(layer) if layer.leaf is not None and not layer.parent else listed
        listed += f",... {len(names):,} in all" if names[4:] else ""
        row = _sum([row for _, row in same])
        rows.append(row._replace(path=(f".{{{listed}}}" if names[1:] else f".{listed}") + row.path))
    return rows


def _sum(rows: Sequence[Row]) -> Row:
    rates = frozenset(rate for row in rows for rate in row.rates)
    return rows[0]._replace(size=sum(row.size for row in rows), rates=rates)


def _members_text(names: list[str]) -> str:
    if len(names) == 1:
        return "." + spelt(names)
    numbered = [found for name in names if (found := number(name))]
    stem, counts = numbered[0][0], sorted(count for _, count in numbered)
    steps = {b - a for a, b in itertools.pairwise(counts)}
    if len(steps) > 1 or steps == {0}:
        return ".{" + abridged([spelt([name]) for name in names], 6, ",") + "}"
    index = f"{counts[0]}:{counts[-1] + 1}" + (f":{steps.pop()}" if steps != {1} else "")
    return f".{spelt([stem])}[{index}]" if stem else f"[{index}]"
