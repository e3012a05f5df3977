"""Where the layers outside a model's blocks lie: in the stem, between stages, or at the end.

A depth is the position of the block that a layer goes with. The stem's is -1, and the head's is the
number of blocks.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from unifreeze.regions.intervals import Cuts, cuts_in_rank, merged
from unifreeze.view.depths.sides import Sides
from unifreeze.view.depths.signs import Shapes, Side, is_named_head
from unifreeze.view.depths.spans import Spans
from unifreeze.view.node import Node, number, stem_of
from unifreeze.view.outline import Outline

STEM = -1


class Part(NamedTuple):
    """A module, an array or a slice of one, with its depth."""

    node: Node
    cuts: Cuts
    depth: int


class Depths:
    """Every parameter under a scope is in `blocks`, in `others` or in `unknown`."""

    def __init__(self, outline: Outline, scope: Node, blocks: Iterable[Part]) -> None:
        """`blocks` has each leaf, or layer of a stacked leaf, that is in a block."""
        self._outline, self._view, self._shapes = outline, outline.view, Shapes(outline)
        self.blocks = [
            Part(leaf, cuts_in_rank(cuts, len(self._view.leaf(leaf).shape)), depth)
            for leaf, cuts, depth in blocks
        ]
        self.count = 1 + max(part.depth for part in self.blocks)
        self.others: list[Part] = []
        self.unknown: dict[Node, bool] = {}
        """The layers whose depth cannot be told, and whether each could be in the stem."""
        self.heads = _sure_heads(outline, scope)
        self._of_leaf: dict[Node, list[Part]] = defaultdict(list)
        for part in self.blocks:
            self._of_leaf[part.node].append(part)
        self._spans = Spans(self._shapes, ((part.node, part.depth) for part in self.blocks))
        self._axes = {axis for part in self.blocks for axis, _ in part.cuts}
        self._search(scope)

    def _search(self, module: Node) -> None:
        if module in self._of_leaf:
            self._add_other_layers(module)
        if layers := [n for n in module.children.values() if n.arrays and n not in self._spans.of]:
            # What is stacked along with the blocks has a depth for each of its layers.
            is_stacked = any(x.axis in self._axes for x in self._outline.stacks.of(module).stacks)
            found = dict.fromkeys(layers) if is_stacked else self._depths(module, layers)
            final = self._final([node for node, depth in found.items() if depth == self.count])
            for node, depth in found.items():
                if depth is None:
                    self.unknown[node] = (
                        self._spans.of[module].start == 0 and not node.is_collection
                    )
                elif (
                    depth < self.count and node.child("weight") in self._outline.kinds.vocabularies
                ):
                    # That is also the table of a decoder, whose blocks follow an encoder's.
                    self.others.append(Part(node, (), STEM))
                else:
                    self.others.append(Part(node, (), depth - (node in final)))
        for holder in self._spans.holders(module):
            self._search(holder)

    def _final(self, layers: list[Node]) -> set[Node]:
        """Of the layers after the blocks, the final norm and the convolutions that lead to it."""
        shapes = self._shapes
        layers = [x for x in layers if x not in self.heads and not is_named_head(x)]
        in_head, norms = set(), set()
        for layer in layers:
            family = layer.parent, stem_of(layer.name)
            if shapes.is_norm(layer) and family not in in_head:
                norms.add(layer)
            elif "linear" in shapes.kinds(layer):
                in_head.add(family)
        widths = frozenset().union(*map(shapes.widths, norms))
        return norms | {
            layer
            for layer in filter(shapes.is_conv, layers)
            if "norm" in shapes.kinds(layer) or any(n in widths for _, n in shapes.matrices(layer))
        }

    def _add_other_layers(self, leaf: Node) -> None:
        """The layers of a stacked array that are no blocks, as if they were listed."""
        parts, shape = self._of_leaf[leaf], self._view.leaf(leaf).shape
        if not all(part.cuts for part in parts):
            return
        axis, *more = {axis for part in parts for axis, _ in part.cuts}
        if more:
            if sum(_size(shape, cuts) for cuts in {x.cuts for x in parts}) < math.prod(shape):
                self.unknown[leaf] = True
            return
        runs = {run: part.depth for part in parts for run in part.cuts[-1][1]}
        starts = {start: depth for (start, _), depth in runs.items()}
        edges = [0, *itertools.chain(*merged(runs)), shape[axis]]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            if start < stop:
                depth = _before(starts.get(stop, self._spans.of[leaf].stop))
                self.others.append(Part(leaf, ((axis, ((start, stop),)),), depth))

    def _depths(self, module: Node, layers: list[Node]) -> dict[Node, int | None]:
        """For the layers that `module` holds beside blocks. A list of them may be opened."""
        found: dict[Node, int | None] = dict(self._in_sequence(module))
        families = defaultdict(list)
        for layer in (layer for layer in layers if layer not in found):
            families[stem_of(layer.name)].append(layer)
        rest: list[Node] = []
        for family in families.values():
            is_list = len(family) == 1 and "" in family[0].families
            members = [n for n in family[0].children.values() if n.arrays] if is_list else family
            if depths := self._of_members(module, family[0], members):
                found |= zip(members, depths, strict=True)
            else:
                rest += family
        return found | self._by_side(module, rest)

    def _in_sequence(self, module: Node) -> Iterator[tuple[Node, int]]:
        """The layers that are numbered along with blocks or stages."""
        for family in module.families.values():
            waiting, stop = [], None
            for node in (node for nodes in family.values() for node in nodes if node.arrays):
                if node not in self._spans.of:
                    waiting.append(node)
                    continue
                start, stop = self._spans.of[node]
                yield from ((layer, _before(start)) for layer in waiting)
                waiting = []
            yield from ((layer, stop) for layer in waiting if stop is not None)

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
        depths = {Side.BEFORE: _before(start), Side.AFTER: stop, None: None}
        return {layer: depths[side] for layer, side in sides.items()}


def _before(position: int) -> int:
    """The depth of a layer that runs just before this block."""
    return position or STEM


def _sure_heads(outline: Outline, scope: Node) -> dict[Node, None]:
    """Those that are, or compete to be, `@head`. But `Dense_0` beside `Dense_1` may be a stem."""
    layers = outline.head(scope).layers
    is_one = len(layers) == 1
    return dict.fromkeys(x for x in layers if is_one or not number(x.name) or is_named_head(x))


def _size(shape: tuple[int, ...], cuts: Cuts) -> int:
    lengths = {axis: sum(stop - start for start, stop in runs) for axis, runs in cuts}
    return math.prod(lengths.get(axis, length) for axis, length in enumerate(shape))
