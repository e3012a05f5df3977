"""What a spec's own `@blocks`, `@stem` and `@head` say, laid over what is inferred."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from unifreeze.planning.cursor import Cursor, NoMatch, Refusal
from unifreeze.regions.intervals import Cuts
from unifreeze.spec.syntax import Role, Selection, Selector
from unifreeze.view.depths.finder import STEM, Located, Positions
from unifreeze.view.depths.signs import Features, Side, phrase, side_by_name
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline

Slices = dict[Cuts, int]
"""The slices of one leaf, with their positions."""


class Said:
    """The leaves of those roles. A selector that fails says nothing here, and is reported later."""

    def __init__(
        self, definitions: Mapping[str, Selection], leaves: Callable[[Selector], list[Cursor]]
    ) -> None:
        self.definitions, self._leaves = definitions, leaves
        self.has_whole_stem = "stem" in definitions
        """Whether all of its own `@stem` is known. It is not while that waits for the built-in."""
        stem, head = (definitions.get(name) for name in ("stem", "head"))
        named = self._matched(stem.selectors if stem else ())
        self.not_stem = {c.node for c in self._matched(stem.excepted if stem else ())}
        self.stem = [cursor for cursor in named if cursor.node not in self.not_stem]
        self.head = self._matched([Selector((Role("head"),))] if head else ())
        self.blocks = self._matched(
            [Selector((Role("blocks"),))] if "blocks" in definitions else ()
        )
        self.not_head = {c.node for c in self._matched(head.excepted if head else ())}

    def _matched(self, selectors: Iterable[Selector]) -> list[Cursor]:
        found = []
        for selector in selectors:
            try:
                found += (cursor for cursor in self._leaves(selector) if not cursor.void)
            except (NoMatch, Refusal):
                self.has_whole_stem = False
        return found


class Placement:
    """The position of each leaf under a scope. Both `@stem` and `layerwise` go by it."""

    def __init__(self, outline: Outline, scope: Node, blocks: list[Located], said: Said) -> None:
        self._said, self._features = said, Features(outline)
        blocks = _without_blocks_in(blocks, [*said.stem, *said.head])
        self.positions = positions = Positions(outline, scope, blocks)
        self.inferred: dict[Node, Slices] = defaultdict(dict)
        self.stated: dict[Node, Slices] = defaultdict(dict)
        """What the spec puts in the stem or the head, which wins over `inferred`."""
        self.unknown: dict[Node, Node] = {}
        """The leaves whose position is in doubt, each with its layer."""
        for cursors, position in ((said.head, positions.count), (said.stem, STEM)):
            for cursor in cursors:
                self.stated[cursor.node][cursor.cuts] = position
        self._final_norm = self._only_final_norm() if said.has_whole_stem else None
        for node, cuts, position in positions.others:
            self._add(node, cuts, position, may_be_stem=position == STEM)
        for node, may_be_stem in positions.unknown.items():
            self._add(node, (), None, may_be_stem=may_be_stem)
        for leaf, cuts, position in positions.blocks:
            self.inferred[leaf].setdefault(cuts, position)

    def at(self, position: int) -> list[tuple[Node, Cuts]]:
        """The layers there, beside the blocks. Of one that is only partly there, those leaves."""
        found = []
        layers = [(node, cuts) for node, cuts, _ in self.positions.others]
        for node, cuts in (*layers, *((node, ()) for node in self.positions.unknown)):
            leaves = node.leaves()
            there = [x for x in leaves if self._position(x, cuts) == position]
            found += [(node, cuts)] if there == leaves else [(leaf, cuts) for leaf in there]
        return found

    def _position(self, leaf: Node, cuts: Cuts) -> int | None:
        stated = self.stated.get(leaf, {})
        return stated.get(cuts, stated.get((), self.inferred.get(leaf, {}).get(cuts)))

    def _only_final_norm(self) -> Node | None:
        """Of the norms that the spec puts at neither end, the one that could be the final norm."""
        positions = self.positions
        layers = [x.node for x in positions.others if x.position in (STEM, positions.count - 1)]
        norms = [
            layer
            for layer in filter(self._features.is_norm, (*layers, *positions.unknown))
            if self.stated.keys().isdisjoint(layer.leaves()) and positions.fits_last_block(layer)
        ]
        if len(norms) != 1 or norms[0] in positions.between:
            return None
        # Some models name their final norm for the embedding, which is also their head.
        is_early = side_by_name(norms[0]) is Side.BEFORE and "emb" not in phrase(norms[0])
        return None if is_early else norms[0]

    def _add(self, layer: Node, cuts: Cuts, position: int | None, *, may_be_stem: bool) -> None:
        """What the spec excepts from the stem or the head goes with the last block.

        So does a final norm that its `@stem` leaves out. All else that it leaves out is in doubt.
        """
        said, head = self._said, self.positions.count
        is_left_out = said.has_whole_stem and may_be_stem and not cuts
        is_final_norm = is_left_out and layer is self._final_norm
        for leaf in layer.leaves():
            is_excepted = (leaf in said.not_stem and position in (STEM, None)) or (
                leaf in said.not_head and position in (head, None)
            )
            if is_excepted or is_final_norm:
                self.inferred[leaf].setdefault(cuts, head - 1)
            elif position is not None and not is_left_out:
                self.inferred[leaf].setdefault(cuts, position)
            elif () not in self.stated.get(leaf, {}):
                self.unknown[leaf] = layer


def _without_blocks_in(blocks: list[Located], leaves: Iterable[Cursor]) -> list[Located]:
    """The blocks that do not lie wholly in these leaves, counted anew. All, if none is left."""
    taken = {(cursor.node, cursor.cuts) for cursor in leaves}
    left = (x for x in blocks if x.node.arrays and taken.isdisjoint({x[:2], (x.node, ())}))
    counts = {old: new for new, old in enumerate(sorted({x.position for x in left}))}
    kept = [x._replace(position=counts[x.position]) for x in blocks if x.position in counts]
    return kept or blocks
