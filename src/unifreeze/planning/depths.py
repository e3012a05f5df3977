"""The exponents of `layerwise`: how far each parameter lies from the model's head."""

from collections import defaultdict
from collections.abc import Iterable

from unifreeze.planning import roles
from unifreeze.planning.cursor import Cursor, Refusal
from unifreeze.planning.select import Matcher
from unifreeze.planning.spelling import changed_definition, definition, offer
from unifreeze.planning.stem import blocks_of, defined_blocks
from unifreeze.regions.intervals import Cuts, cuts_meet
from unifreeze.spec.syntax import Role, Selector
from unifreeze.text import quoted
from unifreeze.view.blocks import Run
from unifreeze.view.depths.finder import STEM, Depths, Part
from unifreeze.view.depths.signs import Shapes
from unifreeze.view.node import Node

_BLOCKS = Role("blocks")

_Slices = dict[Cuts, int]
"""The slices of one leaf, with their depths."""


def with_depths(matcher: Matcher, hits: list[Cursor]) -> list[tuple[Cursor, int]]:
    """Each of the leaf cursors `hits` with its exponent, which is 0 for the head.

    A stacked leaf comes once for each layer that the hit meets. Where two overlap, the later wins.
    Raises `Refusal` if the blocks, or the depth of a hit, are in doubt.
    """
    model = _Model(matcher)
    found, unsure = [], {}
    for hit in hits:
        parts = model.met_by(hit)
        layer = model.unknown.get(hit.node)
        if layer and not any(set(cuts) <= set(hit.cuts) for cuts, _ in parts):
            unsure[layer] = None
        for cuts, depth in parts:
            cursor = hit._replace(cuts=tuple(dict.fromkeys(hit.cuts + cuts)))
            found.append((cursor, model.depths.count - depth))
    if unsure:
        raise model.refusal(list(unsure))
    return found


class _Model:
    """The depths of a whole model's leaves: what was inferred, and over it what the spec says."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher, self._view = matcher, matcher.outline.view
        self.depths = depths = Depths(matcher.outline, self._view.root, _blocks(matcher))
        self._stem = [part.node for part in depths.others if part.depth == STEM]
        self._inferred: dict[Node, _Slices] = defaultdict(dict)
        for node, cuts, depth in (*depths.others, *depths.blocks):
            for leaf in node.leaves():
                self._inferred[leaf].setdefault(cuts, depth)
        self.unknown = {x: x for x in self._view.root.leaves() if x not in self._inferred}
        """The leaves whose depth is in doubt, each with its layer."""
        self.unknown |= {leaf: layer for layer in depths.unknown for leaf in layer.leaves()}
        self._said: dict[Node, _Slices] = defaultdict(dict)
        for name, depth in (("head", depths.count), ("stem", STEM)):
            for cursor in self._defined(name):
                self._said[cursor.node][cursor.cuts] = depth
        if own := matcher.definitions.get("stem"):
            self._follow_own_stem({c.node for x in own.excepted for c in matcher.leaves(x)})
        for leaf in self._view.leaves:
            if leaf.aliases and leaf.can_train:
                self._tie(list(filter(None, map(self._view.find, (leaf.address, *leaf.aliases)))))
        self._note_inferences()

    def met_by(self, hit: Cursor) -> list[tuple[Cuts, int]]:
        """The slices of its leaf that it meets, with their depths. Later ones win."""
        inferred = self._inferred.get(hit.node, {})
        if hit.cuts[:1] in inferred:  # It lies within one layer, so the others need no look.
            inferred = {hit.cuts[:1]: inferred[hit.cuts[:1]]}
        slices = (*inferred.items(), *self._said.get(hit.node, {}).items())
        return [(cuts, depth) for cuts, depth in slices if cuts_meet(hit.cuts, cuts)]

    def _defined(self, name: str) -> list[Cursor]:
        is_defined = self._matcher.defines(role := Role(name))
        leaves = self._matcher.leaves(Selector((role,))) if is_defined else []
        return [cursor for cursor in leaves if not cursor.void]

    def _follow_own_stem(self, excepted: set[Node]) -> None:
        """What the spec's `@stem` leaves out is not in the stem, whatever it looks like.

        A norm is then the final one, and so is an unknown layer that the definition excepts.
        """
        shapes, last = Shapes(self._matcher.outline), self.depths.count - 1
        stem = [part.node for part in self.depths.others if (part.cuts, part.depth) == ((), STEM)]
        unsure = [layer for layer, may_be_stem in self.depths.unknown.items() if may_be_stem]
        norms = (
            leaf for norm in filter(shapes.is_norm, (*stem, *unsure)) for leaf in norm.leaves()
        )
        for leaf in (*norms, *(excepted & self.unknown.keys())):
            self._inferred[leaf] = {(): last}
            self.unknown.pop(leaf, None)

    def _tie(self, uses: list[Node]) -> None:
        """One parameter has one depth: that of its first use, or what the spec says of any."""
        if any(use in self._matcher.outline.kinds.vocabularies for use in uses):
            self._inferred[uses[0]] = {(): STEM}
        for table in (self._inferred, self._said):
            if known := [table[use] for use in uses if use in table]:
                table.update(dict.fromkeys(uses, min(known, key=lambda x: min(x.values()))))
        layers = [self.unknown.pop(use) for use in uses if use in self.unknown]
        if layers and self._inferred.get(uses[0]) != {(): STEM}:
            self.unknown |= dict.fromkeys(uses, layers[0])

    def _heads(self) -> list[Node]:
        """Those that `@head` could name, apart from tied ones."""
        head = {(): self.depths.count}
        return [
            layer
            for layer in self.depths.heads
            if all(self._inferred.get(leaf) == head for leaf in self._view.parameters(layer))
        ]

    def _note_inferences(self) -> None:
        inferences, definitions = self._matcher.inferences, self._matcher.definitions
        if "stem" not in definitions:
            inferences.stem |= dict.fromkeys(self._stem)
        if "head" not in definitions:
            inferences.heads |= dict.fromkeys(self._heads())

    def refusal(self, layers: list[Node]) -> Refusal:
        definitions = self._matcher.definitions
        stem, head = definitions.get("stem"), definitions.get("head")
        lines = [
            f"{changed_definition('stem', stem, self._stem, added=layers)}  # before the blocks",
            f"{changed_definition('stem', stem, self._stem, excepted=layers)}  # with the last one",
            f"{changed_definition('head', head, self._heads(), added=layers)}  # with the head",
        ]
        advice = (
            f"{offer(lines, definitions)}\nFor any other depth, end the rule's selectors with "
            f"'except {layers[0]}' and give that a rule with its own 'lr'."
        )
        problem = f"'layerwise' cannot tell the depth of {quoted(map(str, layers))}"
        return Refusal(Role("stem"), problem, advice)


def _blocks(matcher: Matcher) -> list[Part]:
    """The leaves of the spec's `@blocks`, or else of the model's main run."""
    root = matcher.outline.view.root
    if matcher.defines(_BLOCKS):
        leaves = (cursor for cursor in matcher.leaves(Selector((_BLOCKS,))) if not cursor.void)
        if blocks := defined_blocks(leaves, root):
            return blocks
        raise Refusal(_BLOCKS, "'layerwise' finds no blocks", "Name some in '@blocks = ...'.")
    towers = {(run.parent, run.stem): run for run in matcher.outline.runs.main(root)}
    if len(towers) > 1:
        raise _several_towers(towers.values())
    runs = roles.readings(matcher.outline, Cursor(root), _BLOCKS)
    if len(runs) > 1:
        raise roles.uncertain_count(runs, _BLOCKS)
    matcher.inferences.add_run(runs[0])
    return blocks_of(runs[0])


def _several_towers(towers: Iterable[Run]) -> Refusal:
    # Data goes through a decoder last. Of other towers, only the user knows the order.
    runs = sorted(towers, key=lambda run: "decoder" in str(run).lower())[:6]
    lists = [definition(run).removeprefix("@blocks = ") for run in runs]
    lines = [f"@blocks = {', '.join(lists)}  # if they run one after the other, in this order"]
    lines += (f"@blocks = {text}  # for a rule that selects only that tower" for text in lists)
    problem = f"'layerwise' finds several runs of blocks: {quoted(map(str, runs), 6)}"
    return Refusal(_BLOCKS, problem, offer(lines, ()))
