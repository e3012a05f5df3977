"""A model's layers in the order in which they run, with what a plan does to each.

It is for a picture, so nothing here raises: what cannot be placed comes last, and says so.
"""

import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from unifreeze.planning.cursor import Cursor, NoMatch, Refusal
from unifreeze.planning.piece_rows import is_counted
from unifreeze.planning.pieces import Piece
from unifreeze.planning.plan import Plan
from unifreeze.planning.select import Matcher
from unifreeze.planning.stem import blocks_of, defined_blocks
from unifreeze.regions.intervals import Cuts, clip
from unifreeze.regions.region import Region
from unifreeze.spec.syntax import FROZEN, Role, Selector, Stage
from unifreeze.view.blocks import Run
from unifreeze.view.depths.finder import STEM, Located, Positions
from unifreeze.view.depths.signs import is_named_resizing
from unifreeze.view.node import Node
from unifreeze.view.paths import common_prefix, spelt

MOST_COLUMNS = 130
UNPLACED = "order unknown"

_Label = tuple[str, str]
"""A block's section and its name."""

_EARLY_TOWER = re.compile(r"vision|visual|image|audio", re.IGNORECASE)
_LATE_TOWER = re.compile(r"decoder|(?<![a-z])up(?![a-z])|up_?blocks", re.IGNORECASE)


class Training(NamedTuple):
    """How some elements train."""

    group: str
    stage: Stage
    rate: float


class Column(NamedTuple):
    """One layer or block, or several neighbours in a model that has too many to draw."""

    section: str
    name: str
    size: int
    trained: Counter[Training]
    """How many of its elements train in each way."""
    tied: list[str]
    """The paths in other layers that share an array with it. Each layer counts that array."""
    last: str = ""
    """For several neighbours, the name of the last. `name` is that of the first."""


class _Layer(NamedTuple):
    section: str
    name: str
    parts: Sequence[Located]


def columns(plan: Plan) -> list[Column]:
    """At most `MOST_COLUMNS`, from the stem to the head."""
    layers = _layers(plan)
    drawn = {x.leaf for layer in layers for part in layer.parts for x in part.node.leaves()}
    others = [Located(plan.view.node(i), (), 0) for i in plan.view.ordered if i not in drawn]
    found = map(_Tally(plan).column, (*layers, _Layer(UNPLACED, "others", others)))
    return _fewer([column for column in found if column.size])


def _layers(plan: Plan) -> list[_Layer]:
    root = plan.view.root
    blocks, labels = _defined_blocks(plan) or _inferred_blocks(plan)
    stem, heads = ({cursor.node for cursor in _defined(plan, name)} for name in ("stem", "head"))
    if blocks:
        layers = _with_ends(list(_in_running_order(plan, blocks, labels)), stem, heads)
        return sorted(layers, key=lambda layer: layer.section == UNPLACED)
    heads = heads or {leaf for head in plan.outline.heads(root) for leaf in head.leaves()}
    top = plan.view.roots[-1]
    nodes = [node for node in top.children.values() if node.arrays] or [top]
    return _with_ends(
        [_single(plan, UNPLACED, Located(node, (), 0)) for node in nodes], stem, heads
    )


def _in_running_order(plan: Plan, blocks: list[Located], labels: list[_Label]) -> Iterator[_Layer]:
    def is_norm(part: Located) -> bool:
        return all(plan.outline.kinds.of(x) == "norm" for x in plan.view.parameters(part.node))

    def nearness(part: Located, position: int) -> int:
        return len(common_prefix([part.node.path, members[position][0].node.path]))

    positions = Positions(plan.outline, plan.view.root, blocks)
    members, others = _grouped(positions.blocks), _grouped(positions.others)
    # A layer leads into the block that it goes with, but for a final norm and its like.
    last = others.pop(positions.count - 1, [])
    final = [x for x in last if not (is_named_resizing(x.node) or x.node in positions.between)]
    others[positions.count - 1] = [part for part in last if part not in final]
    yield from (_single(plan, "stem", part) for part in sorted(others[STEM], key=is_norm))
    for position, (section, name) in enumerate(labels):
        around = section if position and labels[position - 1][0] == section else ""
        between = sorted(
            others[position], key=lambda part, position=position: nearness(part, position)
        )
        yield from (_single(plan, around, part) for part in between)
        yield _Layer(section, name, members[position])
    yield from (_single(plan, "", part) for part in sorted(final, key=is_norm))
    head = sorted(
        others[positions.count], key=lambda x: (x.node in positions.heads, not is_norm(x))
    )
    yield from (_single(plan, "head", part) for part in head)
    yield from (_single(plan, UNPLACED, Located(node, (), 0)) for node in positions.unknown)


def _defined(plan: Plan, name: str) -> list[Cursor]:
    """The leaves of a role that the spec itself defines."""
    if name not in plan.rules.definitions:
        return []
    try:
        found = Matcher(plan.outline, plan.rules.definitions).leaves(Selector((Role(name),)))
        return [cursor for cursor in found if not cursor.void]
    except (NoMatch, Refusal):
        return []


def _defined_blocks(plan: Plan) -> tuple[list[Located], list[_Label]] | None:
    blocks = defined_blocks(_defined(plan, "blocks"), plan.view.root)
    labels = [
        ("@blocks", str(position)) for position in range(len({part.position for part in blocks}))
    ]
    return (blocks, labels) if blocks else None


def _inferred_blocks(plan: Plan) -> tuple[list[Located], list[_Label]]:
    """The blocks of all the main runs end to end, with a section and a name for each."""
    finest: dict[tuple[Node, str], Run] = {}
    for run in sorted(plan.outline.runs.main(plan.view.root), key=lambda run: len(run.blocks)):
        finest[run.parent, run.stem] = run
    blocks: list[Located] = []
    labels: list[_Label] = []
    for run in sorted(finest.values(), key=_tower_order):
        blocks += [part._replace(position=part.position + len(labels)) for part in blocks_of(run)]
        section = str(run) if len(finest) > 1 else "blocks"
        labels += [(section, str(position)) for position in range(len(run.blocks))]
    return blocks, labels


def _tower_order(run: Run) -> tuple[bool, bool, str]:
    name = str(run)
    return bool(_LATE_TOWER.search(name)), not _EARLY_TOWER.search(name), name


def _single(plan: Plan, section: str, part: Located) -> _Layer:
    top = plan.view.roots[-1]
    path = part.node.path[len(common_prefix([top.path, part.node.path[:-1]])) :]
    ranges = "".join(f"[{start}:{stop}]" for _, runs in part.cuts for start, stop in runs)
    return _Layer(section, (spelt(path) or "**") + ranges, [part])


def _grouped(parts: Iterable[Located]) -> dict[int, list[Located]]:
    found = defaultdict(list)
    for part in parts:
        found[part.position].append(part)
    return found


def _with_ends(layers: list[_Layer], stem: set[Node], heads: set[Node]) -> list[_Layer]:
    """`layers`, with those that lie wholly in `stem` first and those in `heads` last."""

    def end_of(layer: _Layer) -> str | None:
        leaves = {leaf for part in layer.parts for leaf in part.node.leaves()}
        return "head" if leaves <= heads else "stem" if leaves <= stem else None

    ends = [(end_of(layer) if layer.parts else None, layer) for layer in layers]
    return [
        layer._replace(section=end or layer.section)
        for wanted in ("stem", None, "head")
        for end, layer in ends
        if end == wanted
    ]


class _Tally:
    """Counts the elements of layers."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # A deep stack with a rate for each layer has as many pieces, of which a layer meets few.
        self._by_position = functools.cache(self._find_by_position)

    def column(self, layer: _Layer) -> Column:
        plan, size, trained = self._plan, 0, Counter[Training]()
        arrays = ((x.leaf, part.cuts) for part in layer.parts for x in part.node.leaves())
        for i, cuts in dict.fromkeys((i, cuts) for i, cuts in arrays if i is not None):
            leaf = plan.view.leaves[i]
            if not (leaf.size and is_counted(leaf, plan.trained[i])):
                continue
            cuts = tuple(cut for cut in cuts if cut[0] < len(leaf.shape))
            stored = _size_within(Region.all(leaf.shape), cuts)
            size += stored * (leaf.quantised_weights or leaf.size) // leaf.size
            for piece in self._pieces(i, cuts):
                if piece.label != FROZEN and (count := _size_within(piece.region, cuts)):
                    if piece.lora:
                        factors = plan.adapters[i].factor_size(piece.region, piece.lora.rank)
                        count = count * factors // piece.region.size
                        size += count
                    trained[Training(piece.label, piece.stage, piece.rate)] += count
        own = dict.fromkeys(x for part in layer.parts for x in part.node.leaves())
        tied = [str(x) for node in own for x in plan.view.paths_of(node) if x not in own]
        return Column(layer.section, layer.name, size, trained, list(dict.fromkeys(tied)))

    def _pieces(self, i: int, cuts: Cuts) -> Iterable[Piece]:
        """Those of leaf `i` that may meet `cuts`."""
        if not cuts:
            return self._plan.pieces[i]
        axis, runs = cuts[0]
        found = self._by_position(i, axis)
        return dict.fromkeys(piece for run in runs for at in range(*run) for piece in found[at])

    def _find_by_position(self, i: int, axis: int) -> dict[int, list[Piece]]:
        found = defaultdict(list)
        for piece in self._plan.pieces[i]:
            for run in piece.region.enclosing_box.boxes[0][axis]:
                for position in range(*run):
                    found[position].append(piece)
        return found


def _size_within(region: Region, cuts: Cuts) -> int:
    size = 0
    for box in map(list, region.boxes):
        for axis, runs in cuts:
            box[axis] = tuple(
                (a + lo, b + lo) for lo, hi in runs for a, b in clip(box[axis], lo, hi)
            )
        size += math.prod(sum(stop - start for start, stop in runs) for runs in box)
    return size


def _fewer(found: list[Column]) -> list[Column]:
    """Neighbours are joined, in the longest sections first, until there are few enough."""
    sections = [list(run) for _, run in itertools.groupby(found, lambda column: column.section)]
    if len(sections) > MOST_COLUMNS // 4:
        sections = [[column._replace(section="") for column in found]]
    most = MOST_COLUMNS
    while sum(min(most, len(section)) for section in sections) > MOST_COLUMNS:
        most -= 1
    return [
        _joined(section[start : start + step])
        for section in sections
        for step in [math.ceil(len(section) / most)]
        for start in range(0, len(section), step)
    ]


def _joined(neighbours: list[Column]) -> Column:
    first, last = neighbours[0], neighbours[-1]
    if first is last:
        return first
    trained = Counter[Training]()
    for column in neighbours:
        trained.update(column.trained)
    size = sum(column.size for column in neighbours)
    tied = list(dict.fromkeys(path for column in neighbours for path in column.tied))
    return Column(first.section, first.name, size, trained, tied, last.name)
