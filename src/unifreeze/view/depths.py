"""Where the layers outside a model's blocks lie: in the stem, between stages, or at the end.

A depth is the position of the block that a layer goes with. The stem's is -1, and the head's is the
number of blocks.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from unifreeze.regions.intervals import Cuts, cuts_in_rank, merged
from unifreeze.view.layer_signs import (
    Shapes,
    Side,
    is_named_batch_norm,
    is_named_head,
    is_named_resizing,
    side_by_name,
)
from unifreeze.view.node import Node, number, stem_of
from unifreeze.view.outline import Outline
from unifreeze.view.sides import Sides

STEM = -1


class Part(NamedTuple):
    """A module, an array or a slice of one, with its depth."""

    node: Node
    cuts: Cuts
    depth: int


class _Span(NamedTuple):
    """The positions of the blocks that a module holds."""

    start: int
    stop: int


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
        self._of_block: dict[int, list[Node]] = defaultdict(list)
        for part in self.blocks:
            self._of_leaf[part.node].append(part)
            self._of_block[part.depth].append(part.node)
        self._spans = _spans(self._of_leaf)
        self._axes = {axis for part in self.blocks for axis, _ in part.cuts}
        self._widths = functools.cache(self._block_widths)
        self._stages = functools.cache(self._find_stages)
        self._search(scope)

    def _block_widths(self, position: int) -> frozenset[int]:
        return frozenset().union(*map(self._shapes.widths, self._of_block[position]))

    def _search(self, module: Node) -> None:
        if module in self._of_leaf:
            self._add_other_layers(module)
        holders = self._holders(module)
        layers = [n for n in module.children.values() if n.arrays and n not in self._spans]
        if layers:
            is_stacked = any(x.axis in self._axes for x in self._outline.stacks.of(module).stacks)
            found = dict.fromkeys(layers) if is_stacked else self._depths(module, layers)
            self._add(found, holds_first_block=self._spans[module].start == 0)
        for holder in holders:
            self._search(holder)

    def _holders(self, module: Node) -> list[Node]:
        return [child for child in module.children.values() if child in self._spans]

    def _add(self, found: dict[Node, int | None], *, holds_first_block: bool) -> None:
        """Record them. Of those after the blocks, norms and convolutions go with the last one."""
        heads_begun = set()
        for node, depth in found.items():
            if depth is None:
                is_apart = node.is_collection or is_named_resizing(node)
                self.unknown[node] = holds_first_block and not is_apart
                continue
            if depth == self.count:
                family = node.parent, stem_of(node.name)
                if family in heads_begun or self._belongs_to_head(node):
                    heads_begun.add(family)
                else:
                    depth -= 1
            elif node.child("weight") in self._outline.kinds.vocabularies:
                depth = STEM  # Also that of a decoder, whose blocks follow an encoder's.
            self.others.append(Part(node, (), depth))

    def _belongs_to_head(self, node: Node) -> bool:
        if node in self.heads or is_named_head(node):
            return True
        kinds = self._shapes.kinds(node)
        return not self._shapes.is_norm(node) and ("linear" in kinds or "conv" not in kinds)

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
                depth = _before(starts.get(stop, self._spans[leaf].stop))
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
            if depths := self._by_stage(module, family[0], members):
                found |= zip(members, depths, strict=True)
            else:
                rest += family
        return found | self._by_side(module, rest)

    def _in_sequence(self, module: Node) -> Iterator[tuple[Node, int]]:
        """The layers that are numbered along with blocks or stages."""
        for family in module.families.values():
            waiting, stop = [], None
            for node in (node for nodes in family.values() for node in nodes if node.arrays):
                if node not in self._spans:
                    waiting.append(node)
                    continue
                start, stop = self._spans[node]
                yield from ((layer, _before(start)) for layer in waiting)
                waiting = []
            yield from ((layer, stop) for layer in waiting if stop is not None)

    def _by_side(self, module: Node, layers: list[Node]) -> dict[Node, int | None]:
        if not layers:
            return {}
        span = self._spans[module]
        widths = list(map(self._widths, range(*span)))
        sides = Sides(self._outline, widths, self.heads).of(layers, self._holders(module))
        stages = self._stages(module.parent, stem_of(module.name)) if number(module.name) else []
        if len(stages) > 1:
            sides = {layer: _within_stage(layer, side, stages) for layer, side in sides.items()}
        elif len(set(widths)) > 1:
            sides |= dict.fromkeys(filter(is_named_resizing, layers))
        depths = {Side.BEFORE: _before(span.start), Side.AFTER: span.stop, None: None}
        return {layer: depths[side] for layer, side in sides.items()}

    def _find_stages(self, parent: Node, stem: str) -> list[Node]:
        members = itertools.chain(*parent.families.get(stem, {}).values())
        return [node for node in members if node in self._spans]

    def _by_stage(self, module: Node, named: Node, members: Sequence[Node]) -> list[int]:
        """For layers of which there is one for each stage, or for each gap between two."""
        is_resizing = is_named_resizing(named)
        is_early = side_by_name(named) is Side.BEFORE and all(map(self._shapes.matrices, members))
        # Two norms are as often the stem's and the final one.
        are_norms = len(members) > 2 and all(map(self._shapes.is_norm, members))
        are_norms = are_norms and not is_named_batch_norm(named)
        if not (is_resizing or are_norms or (is_early and len(members) > 1)):
            return []
        span = self._spans[module]
        if are_norms and len(members) == span.stop - span.start:
            return list(range(*span))
        for starts in self._stage_starts(module):
            stops = [*starts[1:], span.stop]
            if len(members) == len(starts) - 1 and is_resizing:
                return starts[1:]
            beside = [stop - 1 for stop in stops] if are_norms else starts
            if len(members) == len(starts) > 1 and all(map(self._fits, members, beside)):
                return stops if are_norms else list(map(_before, starts))
        return []

    def _fits(self, layer: Node, position: int) -> bool:
        return not self._shapes.widths(layer).isdisjoint(self._widths(position))

    def _stage_starts(self, module: Node) -> Iterator[list[int]]:
        """Where the stages in `module` may begin: as they are stored, or as their widths change."""
        start, stop = self._spans[module]
        while len(holders := self._holders(module)) == 1:
            module = holders[0]
        if len(starts := sorted({self._spans[holder].start for holder in holders})) < stop - start:
            yield starts
        changes = (i for i in range(start + 1, stop) if self._widths(i) != self._widths(i - 1))
        yield [start, *changes]


def _before(position: int) -> int:
    """The depth of a layer that runs just before this block."""
    return position or STEM


def _within_stage(layer: Node, side: Side | None, stages: list[Node]) -> Side | None:
    """A layer between stages is stored in all of them but the first, or all but the last."""
    if not is_named_resizing(layer) and (side or len(stages) < 3):
        return side
    ends = (stage.children.get(layer.own) for stage in (stages[0], stages[-1]))
    in_first, in_last = (bool(same and same.arrays) for same in ends)
    if in_first != in_last:
        return Side.AFTER if in_first else Side.BEFORE
    return Side.BEFORE if in_first and is_named_resizing(layer) else side


def _sure_heads(outline: Outline, scope: Node) -> dict[Node, None]:
    """Those that are, or compete to be, `@head`. But `Dense_0` beside `Dense_1` may be a stem."""
    layers = outline.head(scope).layers
    is_one = len(layers) == 1
    return dict.fromkeys(x for x in layers if is_one or not number(x.name) or is_named_head(x))


def _spans(blocks: dict[Node, list[Part]]) -> dict[Node, _Span]:
    """For the leaves of blocks, and all the modules above them."""
    spans: dict[Node, _Span] = {}
    for leaf, parts in blocks.items():
        own = _Span(min(x.depth for x in parts), 1 + max(x.depth for x in parts))
        for node in leaf.lineage():
            start, stop = spans.get(node, own)
            spans[node] = _Span(min(start, own.start), max(stop, own.stop))
    return spans


def _size(shape: tuple[int, ...], cuts: Cuts) -> int:
    lengths = {axis: sum(stop - start for start, stop in runs) for axis, runs in cuts}
    return math.prod(lengths.get(axis, length) for axis, length in enumerate(shape))
