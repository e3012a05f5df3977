"""The exponents of `layerwise`. A parameter's depth is how many blocks it lies from the head."""

from unifreeze.planning import roles
from unifreeze.planning.cursor import Cursor, Refusal
from unifreeze.planning.placement import Placement, Said
from unifreeze.planning.select import Matcher
from unifreeze.planning.spelling import changed_definition, definition, offer
from unifreeze.planning.stem import (
    MOST_SPLITS,
    blocks_of,
    defined_blocks,
    main_readings,
    possible_output,
)
from unifreeze.regions.intervals import Cuts, cuts_meet
from unifreeze.spec.syntax import Role, Selector
from unifreeze.text import quoted
from unifreeze.view.blocks import Run
from unifreeze.view.depths.finder import STEM
from unifreeze.view.depths.signs import Features
from unifreeze.view.node import Node, stem_of

_BLOCKS = Role("blocks")


def with_depths(matcher: Matcher, hits: list[Cursor]) -> list[tuple[Cursor, int]]:
    """Each of the leaf cursors `hits` with its depth, which is 0 for the head.

    A stacked leaf comes once for each layer that the hit meets. Where two overlap, the later wins.
    Raises `Refusal` if the blocks, or the depth of a hit, are in doubt.
    """
    model = _Model(matcher)
    found, unsure = [], {}
    for hit in hits:
        slices = model.met_by(hit)
        layer = model.unknown.get(hit.node)
        if layer and not any(set(cuts) <= set(hit.cuts) for cuts, _ in slices):
            unsure[layer] = None
        for cuts, position in slices:
            cursor = hit._replace(cuts=tuple(dict.fromkeys(hit.cuts + cuts)))
            found.append((cursor, model.count - position))
    if unsure:
        raise model.refusal(list(unsure))
    return found


class _Model:
    """The positions of a whole model's leaves, with one for all the uses of a tied parameter."""

    def __init__(self, matcher: Matcher) -> None:
        self._outline, self._definitions = matcher.outline, matcher.definitions
        view = matcher.outline.view
        placement = _placement(matcher)
        self.count = placement.positions.count
        self._between = placement.positions.between
        self._inferred, self._stated = placement.inferred, placement.stated
        self.unknown = {x: x for x in view.root.leaves() if x not in self._inferred}
        """The leaves whose position is in doubt, each with its layer."""
        self.unknown |= placement.unknown
        for leaf in view.leaves:
            if leaf.aliases and leaf.can_train:
                self._tie(list(filter(None, map(view.find, (leaf.address, *leaf.aliases)))))
        self._stem = [node for node, _ in placement.at(STEM)]
        self._last = [node for node, _ in placement.at(self.count - 1)]
        heads = (node for node, cuts in placement.at(self.count) if not cuts)
        self._heads = [x for x in heads if not any(view.leaf(n).aliases for n in x.leaves())]
        if "stem" not in self._definitions:
            matcher.inferences.stem |= dict.fromkeys(self._stem)
        if "head" not in self._definitions:
            matcher.inferences.heads |= dict.fromkeys(self._heads)

    def met_by(self, hit: Cursor) -> list[tuple[Cuts, int]]:
        """The slices of its leaf that it meets, with their positions. Later ones win."""
        inferred = self._inferred.get(hit.node, {})
        if hit.cuts[:1] in inferred:  # It lies within one layer, so the others need no look.
            inferred = {hit.cuts[:1]: inferred[hit.cuts[:1]]}
        slices = (*inferred.items(), *self._stated.get(hit.node, {}).items())
        return [(cuts, position) for cuts, position in slices if cuts_meet(hit.cuts, cuts)]

    def _tie(self, uses: list[Node]) -> None:
        """One parameter has one position: that of its first use, or what the spec says of any."""
        is_table = any(use in self._outline.kinds.vocabularies for use in uses)
        if is_table and "stem" not in self._definitions:
            self._inferred[uses[0]] = {(): STEM}
        for table in (self._inferred, self._stated):
            if known := [table[use] for use in uses if use in table]:
                table.update(dict.fromkeys(uses, min(known, key=lambda x: min(x.values()))))
        layers = [self.unknown.pop(use) for use in uses if use in self.unknown]
        if layers and self._inferred.get(uses[0]) != {(): STEM}:
            self.unknown |= dict.fromkeys(uses, layers[0])

    def refusal(self, layers: list[Node]) -> Refusal:
        """Its lines put the layers in one place, or else split them in the likely ways."""
        lines = [self._line(layers, [], []), self._line([], layers, []), self._line([], [], layers)]
        is_norm = Features(self._outline).is_norm
        for stem in ([], *([layer] for layer in layers[:MOST_SPLITS])) if layers[1:] else ():
            last = [x for x in layers if x not in stem and is_norm(x)]
            head = [x for x in layers if x not in stem and not is_norm(x)]
            if last and head:  # The norm that seemed the final one is then the head's own.
                families = {(x.parent, stem_of(x.name)) for x in last}
                head += [x for x in self._last if (x.parent, stem_of(x.name)) in families]
            lines.append(self._line(stem, last, head))
        advice = (
            f"{offer(list(dict.fromkeys(lines)), self._definitions)}\nFor any other depth, end the "
            f"rule's selectors with 'except {', '.join(map(str, layers))}' and give what you "
            "except a rule with its own 'lr'."
        )
        for layer in (layer for layer in layers if layer in self._between):
            depth = self.count - self._between[layer]
            advice += f" If '{layer}' runs between stages, that is the factor to the power {depth}."
        problem = f"'layerwise' cannot tell the depth of {quoted(map(str, layers))}"
        return Refusal(Role("stem"), problem, advice)

    def _line(self, stem: list[Node], last: list[Node], head: list[Node]) -> str:
        """The definitions that put some layers in the stem, with the last block and in the head."""
        own, texts = self._definitions.get, []
        if stem or last:
            texts += [
                changed_definition("stem", own("stem"), self._stem, added=stem, excepted=last)
            ]
        if head:
            texts += [changed_definition("head", own("head"), self._heads, added=head)]
        places = {"before the blocks": stem, "with the last block": last, "with the head": head}
        comments = (f"{quoted(map(str, x))} {place}" for place, x in places.items() if x)
        return f"{'; '.join(texts)}  # {', '.join(comments)}"


def _placement(matcher: Matcher) -> Placement:
    """By the spec's `@blocks`, or else by the model's main run."""
    outline, root = matcher.outline, matcher.outline.view.root
    said = Said(matcher.definitions, matcher.leaves)
    if matcher.defines(_BLOCKS):
        leaves = (cursor for cursor in matcher.leaves(Selector((_BLOCKS,))) if not cursor.void)
        if blocks := defined_blocks(leaves, root):
            return Placement(outline, root, blocks, said)
        raise Refusal(_BLOCKS, "'layerwise' finds no blocks", "Name some in '@blocks = ...'.")
    run, *others = main_readings(outline, Cursor(root), _BLOCKS, said)
    if others:
        raise roles.uncertain_count([run, *others], _BLOCKS)
    matcher.inferences.add_run(run)
    placement = Placement(outline, root, blocks_of(run), said)
    if "head" not in said.definitions and (last := possible_output(outline, run)):
        head = placement.positions.count
        if last in outline.head(root).layers or not (placement.at(head) or placement.at(head - 1)):
            raise _may_end_in_output(run, last)
    return placement


def _may_end_in_output(run: Run, last: Node) -> Refusal:
    lines = [f"@head = {last}  # if so", f"{definition(run)}  # if it is a block like the others"]
    problem = f"'layerwise' cannot tell whether '{last}' is the output layer, with the full rate"
    return Refusal(Role("head"), problem, offer(lines, ()))
