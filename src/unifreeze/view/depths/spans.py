"""Which blocks each module holds, and where its stages begin."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from unifreeze.view.depths.signs import (
    Features,
    Side,
    is_named_batch_norm,
    is_named_resizing,
    side_by_name,
)
from unifreeze.view.node import Node, number


class Span(NamedTuple):
    """The positions of the blocks that a module holds."""

    start: int
    stop: int


class Spans:
    def __init__(self, features: Features, leaves: Iterable[tuple[Node, int]]) -> None:
        """`leaves` has each leaf of each block, with the block's position."""
        self._features = features
        self._leaves: dict[int, list[Node]] = defaultdict(list)
        self.of: dict[Node, Span] = {}
        """For the leaves of blocks, and all the modules above them."""
        for leaf, position in leaves:
            self._leaves[position].append(leaf)
            node: Node | None = leaf
            while node is not None:
                start, stop = self.of.get(node, (position, position))
                self.of[node] = Span(min(start, position), max(stop, position + 1))
                node = node.parent
        self.widths = functools.cache(self._find_widths)
        self.main_widths = functools.cache(self._find_main_widths)
        self._stages = functools.cache(self._find_stages)
        self._starts = functools.cache(self._find_starts)

    def holders(self, module: Node) -> list[Node]:
        """Its children that hold blocks, or are part of one."""
        return [child for child in module.children.values() if child in self.of]

    def stages_with(self, module: Node) -> list[Node]:
        """If it is one of several numbered stages, all of them."""
        found = number(module.name)
        stages = self._stages(module.parent, found[0]) if found else []
        return stages if len(stages) > 1 else []

    def norm_widths(self, position: int) -> set[int]:
        norms = (x for x in self._leaves[position] if self._features.kinds(x) == {"norm"})
        return {width for norm in norms for width in self._features.widths(norm)}

    def lone_linear(self, position: int) -> int | None:
        """If that block is one linear layer, how many features it takes."""
        found = [(x, takes) for x in self._leaves[position] for takes, _ in self._features.maps(x)]
        is_lone = len(found) == 1 and self._features.kinds(found[0][0]) == {"linear"}
        return found[0][1] if is_lone else None

    def following(self, module: Node, named: Node, members: Sequence[Node]) -> list[int]:
        """The position of the block after each of `members`, which are stored apart from stages.

        There is one for each stage of `module`, or for each gap between two. Otherwise the list is
        empty. `named` is the list of the members, or the first of them.
        """
        is_resizing, are_norms = is_named_resizing(named), self.are_own_norms(named, members)
        is_early = side_by_name(named) is Side.BEFORE and not self._are_tables(members)
        for starts in self._starts(module) if is_resizing or are_norms or is_early else ():
            if len(members) == len(starts) - 1 and is_resizing:
                if all(map(self._leads_to, members, starts[1:])):
                    return starts[1:]
            elif len(members) == len(starts) > 1:
                stops = [*starts[1:], self.of[module].stop]
                beside = [stop - 1 for stop in stops] if are_norms else starts
                if all(map(self._fits, members, beside)):
                    return stops if are_norms else starts
        return []

    def are_own_norms(self, named: Node, members: Sequence[Node]) -> bool:
        """Whether they could be the norms of blocks or stages. Two are as often the model's."""
        are_norms = len(members) > 2 and all(map(self._features.is_norm, members))
        return are_norms and not is_named_batch_norm(named)

    def _are_tables(self, members: Sequence[Node]) -> bool:
        return any(x.children and self._features.kinds(x) == {"embedding"} for x in members)

    def _fits(self, layer: Node, position: int) -> bool:
        return not self._features.lengths(layer).isdisjoint(self.widths(position))

    def _leads_to(self, layer: Node, position: int) -> bool:
        """Whether it has a width that the block there brings, if that brings any."""
        new = self.widths(position) - self.widths(position - 1)
        return not self._features.lengths(layer).isdisjoint(new or self.widths(position))

    def _find_widths(self, position: int) -> frozenset[int]:
        return frozenset().union(*map(self._features.widths, self._leaves[position]))

    def _find_main_widths(self, position: int) -> set[int]:
        """The commonest in that block, and so not those of its hidden layers."""
        counts = Counter(n for leaf in self._leaves[position] for n in self._features.widths(leaf))
        return {width for width, count in counts.items() if count == max(counts.values())}

    def _find_stages(self, parent: Node, stem: str) -> list[Node]:
        return [x for x in itertools.chain(*parent.families[stem].values()) if x in self.of]

    def _find_starts(self, module: Node) -> list[list[int]]:
        """Where its stages may begin: as they are stored, or where blocks bring new widths."""
        start, stop = self.of[module]
        while len(holders := self.holders(module)) == 1:
            module = holders[0]
        stored = sorted({self.of[holder].start for holder in holders})
        changes = (i for i in range(start + 1, stop) if self.widths(i) - self.widths(i - 1))
        return [stored, [start, *changes]] if len(stored) < stop - start else [[start, *changes]]
