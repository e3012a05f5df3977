"""Where the layers outside a model's blocks lie: in the stem, between stages, or at the end.

A layer's position is that of the block that it goes with. The stem's is -1, and the head's is the
number of blocks. Its depth is how far that lies from the head's.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from unifreeze.regions.intervals import Cuts, cuts_in_rank, merged
from unifreeze.view.depths.between import Between
from unifreeze.view.depths.sides import Sides
from unifreeze.view.depths.signs import Features, Side, count_of, family_of, is_named_head
from unifreeze.view.depths.spans import Spans
from unifreeze.view.node import Node, number, stem_of
from unifreeze.view.outline import Outline

STEM = -1


class Located(NamedTuple):
    """A module, an array or a slice of one, with its position."""

    node: Node
    cuts: Cuts
    position: int


class Positions:
    """Every parameter under a scope is in `blocks`, in `others` or in `unknown`."""

    def __init__(self, outline: Outline, scope: Node, blocks: Iterable[Located]) -> None:
        """`blocks` has each leaf, or layer of a stacked leaf, that is in a block."""
        self._outline, self._view, self._features = outline, outline.view, Features(outline)
        self.blocks = [
            Located(leaf, cuts_in_rank(cuts, len(self._view.leaf(leaf).shape)), position)
            for leaf, cuts, position in blocks
        ]
        self.count = 1 + max(item.position for item in self.blocks)
        self.others: list[Located] = []
        self.unknown: dict[Node, bool] = {}
        """The layers whose position cannot be told, and whether each could be in the stem."""
        self.between: dict[Node, int] = {}
        """The layers that run among the blocks by their widths, or that may if they are unknown."""
        uses = map(self._view.paths_of, outline.kinds.vocabularies)
        self._tied = {use for paths in uses if paths[1:] for use in paths}
        self.heads = _sure_heads(outline, scope)
        self._of_leaf: dict[Node, list[Located]] = defaultdict(list)
        for item in self.blocks:
            self._of_leaf[item.node].append(item)
        self._spans = Spans(self._features, ((item.node, item.position) for item in self.blocks))
        self._axes = {axis for item in self.blocks for axis, _ in item.cuts}
        self._search(scope)

    def fits_last_block(self, layer: Node) -> bool:
        widths = self._spans.widths(self.count - 1)
        return not widths or self._features.widths(layer) <= widths

    def _search(self, module: Node) -> None:
        if module in self._of_leaf:
            self._add_other_layers(module)
        if layers := [n for n in module.children.values() if n.arrays and n not in self._spans.of]:
            # What is stacked along with the blocks has a position for each of its layers.
            is_stacked = any(x.axis in self._axes for x in self._outline.stacks.of(module).stacks)
            found = dict.fromkeys(layers) if is_stacked else self._positions(module, layers)
            final = self._final(
                [node for node, position in found.items() if position == self.count]
            )
            could_lead = self._spans.of[module].start == 0 or self._is_list_by_type(module)
            for node, position in found.items():
                self._add(node, self.count - 1 if node in final else position, could_lead)
        for holder in self._spans.holders(module):
            self._search(holder)

    def _add(self, layer: Node, position: int | None, could_lead: bool) -> None:
        """A module that holds a tied table is opened, since that belongs to both ends."""
        table = layer.child("weight") or layer
        is_inner = position is not None and position < self.count
        if table in self._tied:
            is_table = table in self._outline.kinds.vocabularies
            if is_table or position in (STEM, None):
                position = STEM if is_table else self.count
        elif not self._is_at_one_end(layer, position):
            for child in (child for child in layer.children.values() if child.arrays):
                self._add(child, position, could_lead)
            return
        elif is_inner and layer.child("weight") in self._outline.kinds.vocabularies:
            position = STEM  # That is also the table of a decoder, whose blocks follow others.
        if position is None:
            self.unknown[layer] = could_lead and not layer.is_collection
        else:
            self.others.append(Located(layer, (), position))

    def _is_at_one_end(self, layer: Node, position: int | None) -> bool:
        """Whether all the uses of tied tables in it belong where it lies."""
        uses = self._tied.intersection(layer.leaves())
        ends = {STEM if x in self._outline.kinds.vocabularies else self.count for x in uses}
        return ends <= {position}

    def _final(self, layers: list[Node]) -> set[Node]:
        """Of the layers after the blocks, the final norm and the convolutions that lead to it."""
        features = self._features
        layers = [x for x in layers if x not in self.heads and not is_named_head(x)]
        in_head, norms = set(), set()
        for layer in layers:
            family = layer.parent, stem_of(layer.name)
            if features.is_norm(layer) and family not in in_head:
                norms.add(layer)
            elif "linear" in features.kinds(layer):
                in_head.add(family)
        widths = frozenset().union(*map(features.widths, norms))
        return norms | {
            layer
            for layer in filter(features.only_convolves, layers)
            if "norm" in features.kinds(layer) or any(n in widths for _, n in features.maps(layer))
        }

    def _add_other_layers(self, leaf: Node) -> None:
        """The layers of a stacked array that are no blocks, as if they were listed."""
        items, shape = self._of_leaf[leaf], self._view.leaf(leaf).shape
        if not all(item.cuts for item in items):
            return
        axis, *more = {axis for item in items for axis, _ in item.cuts}
        if axis not in range(len(shape)):
            return  # A stack also holds settings and counters, which all its layers share.
        if more:
            if sum(_size(shape, cuts) for cuts in {x.cuts for x in items}) < math.prod(shape):
                self.unknown[leaf] = True
            return
        runs = {run: item.position for item in items for run in item.cuts[-1][1]}
        starts = {start: position for (start, _), position in runs.items()}
        edges = [0, *itertools.chain(*merged(runs)), shape[axis]]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            if start < stop:
                position = _before(starts.get(stop, self._spans.of[leaf].stop))
                self.others.append(Located(leaf, ((axis, ((start, stop),)),), position))

    def _positions(self, module: Node, layers: list[Node]) -> dict[Node, int | None]:
        """For the layers that `module` holds beside blocks. A list of them may be opened."""
        found = dict(self._in_sequence(module))
        families = defaultdict(list)
        for layer in (layer for layer in layers if layer not in found):
            families[stem_of(layer.name)].append(layer)
        rest: list[Node] = []
        for family in families.values():
            is_list = len(family) == 1 and "" in family[0].families
            members = [n for n in family[0].children.values() if n.arrays] if is_list else family
            if positions := self._of_members(module, family[0], members):
                found |= zip(members, positions, strict=True)
            else:
                rest += family
        between = Between(self._features, self._spans, module, rest)
        bridges = {x: at for x, at in between.bridges().items() if x not in self.heads}
        placed = {x: at for x, at in found.items() if at is not None and STEM < at < self.count}
        norms, possible = between.norms(placed | bridges)
        found |= bridges | norms
        sides = self._by_side(module, [x for x in rest if x not in found])
        possible = {x: at for x, at in possible.items() if sides[x] != STEM}
        self.between |= bridges | norms | possible
        sides = {x: at if self._keeps_numbers(x, at) else None for x, at in sides.items()}
        return found | sides | dict.fromkeys(possible)

    def _keeps_numbers(self, layer: Node, position: int | None) -> bool:
        """If `Conv_1` runs among the blocks, `Conv_2` is not in the stem, nor `Conv_0` the head."""
        count = count_of(layer) or 0
        return not any(
            position == (STEM if i < count else self.count)
            for i, members in family_of(layer).items()
            if any(x in self.between or x in self._spans.of for x in members)
        )

    def _in_sequence(self, module: Node) -> Iterator[tuple[Node, int | None]]:
        """The layers that are numbered along with blocks or stages, where that leaves one place."""
        is_by_type = self._is_list_by_type(module)
        first, last = (0, self.count) if is_by_type else self._spans.of[module]
        for family in module.families.values():
            waiting, stop = [], None
            for node in (node for nodes in family.values() for node in nodes if node.arrays):
                if node not in self._spans.of:
                    waiting.append(node)
                    continue
                start, end = self._spans.of[node]
                if start == (first if stop is None else stop):
                    yield from ((layer, _before(start)) for layer in waiting)
                elif is_by_type:
                    yield from ((layer, None) for layer in waiting)
                waiting, stop = [], end
            if stop == last or (is_by_type and stop is not None):
                yield from ((layer, stop if stop == last else None) for layer in waiting)

    def _is_list_by_type(self, module: Node) -> bool:
        """Whether it is a list such as `convs`, whose members run here and there among blocks."""
        start, stop = self._spans.of[module]
        is_amid = start > 0 and stop < self.count and not self._spans.stages_with(module)
        holders = self._spans.holders(module)
        return is_amid and "" in module.families and all(map(self._features.is_lone, holders))

    def _of_members(self, module: Node, named: Node, members: list[Node]) -> list[int]:
        """For layers of which there is one for each block or stage. Otherwise there are none."""
        start, stop = self._spans.of[module]
        if len(members) == stop - start and self._spans.are_own_norms(named, members):
            return list(range(start, stop))
        if self._spans.stages_with(module):
            return []
        return list(map(_before, self._spans.following(module, named, members)))

    def _by_side(self, module: Node, layers: list[Node]) -> dict[Node, int | None]:
        sides = Sides(self._outline, self._spans, module, self.heads).of(layers) if layers else {}
        start, stop = self._spans.of[module]
        positions = {Side.BEFORE: _before(start), Side.AFTER: stop, None: None}
        return {layer: positions[side] for layer, side in sides.items()}


def _before(position: int) -> int:
    """The position of a layer that runs just before this block."""
    return position or STEM


def _sure_heads(outline: Outline, scope: Node) -> dict[Node, None]:
    """Those that are, or compete to be, `@head`. But `Dense_0` beside `Dense_1` may be a stem."""
    layers = outline.head(scope).layers
    is_one = len(layers) == 1
    return dict.fromkeys(x for x in layers if is_one or not number(x.name) or is_named_head(x))


def _size(shape: tuple[int, ...], cuts: Cuts) -> int:
    lengths = {axis: sum(stop - start for start, stop in runs) for axis, runs in cuts}
    return math.prod(lengths.get(axis, length) for axis, length in enumerate(shape))
