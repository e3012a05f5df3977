"""Blocks that run in another order than a spec counts them, and heads that are not at the end."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from unifreeze.autodiff.marks import Marks, combined
from unifreeze.autodiff.traced_step import TracedStep
from unifreeze.diagnosis.assumptions import Assumptions, Count, Head
from unifreeze.diagnosis.short_selectors import cited, selectors_for
from unifreeze.planning.cursor import Cursor
from unifreeze.planning.plan import Plan
from unifreeze.regions.intervals import Cuts, positions
from unifreeze.regions.region import Region
from unifreeze.text import abridged
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline

Weights = frozenset[tuple[int, Cuts]]
"""The weights of a block or of a layer: leaves by their positions, each with its slice."""

_MOST_SHOWN = 6
_BY_NUMBERS = "name the blocks that you mean by their own numbers"


def out_of_order(step: TracedStep, plan: Plan) -> Iterator[str]:
    """One problem for each run of blocks, and for each head."""
    assumed, outline = Assumptions(plan), plan.outline
    runs: dict[tuple[Weights, ...], list[Count]] = {}
    for count in (count for count in assumed.counts if len(set(count.ranks)) > 1):
        runs.setdefault(tuple(_weights(outline, block) for block in count.blocks), []).append(count)
    layers = [_layers(outline, head) for head in assumed.heads]
    parts = list(itertools.chain(*runs, *itertools.chain(*layers)))
    if not parts:
        return
    order = _Order(step, outline, parts)
    for blocks, counts in runs.items():
        pairs = itertools.combinations(range(len(blocks)), 2)
        swapped = [(i, j) for i, j in pairs if order.runs_before(blocks[j], blocks[i])]
        if upset := [x for x in counts if any(itertools.starmap(x.is_upset_by, swapped))]:
            running = order.sorted(blocks)
            defined = [_weights(outline, block) for block in assumed.defined_blocks]
            yield _about_blocks(upset, running, _fix_with_role(upset, blocks, running, defined))
    for head, (own, others) in zip(assumed.heads, layers, strict=True):
        later = [x for x in others if any(order.runs_before(layer, x) for layer in own)]
        if later and head.is_declared:
            # It may feed a frozen network, as for a perceptual loss.
            earlier = [x for x in others if any(order.runs_before(x, layer) for layer in own)]
            inside = _leaves_of_blocks(outline, assumed, {i for x in earlier for i, _ in x})
            later = [x for x in later if any(i in inside or plan.trained[i] for i, _ in x)]
        if later:
            yield _about_head(outline, head, later)


class _Order:
    def __init__(self, step: TracedStep, outline: Outline, parts: Iterable[Weights]) -> None:
        self._bits = {part: bit for bit, part in enumerate(dict.fromkeys(parts))}
        weights: dict[int, Marks] = {}
        for part, bit in self._bits.items():
            for i, cuts in part:
                marks = _marks(outline.view.leaves[i].shape, cuts, bit)
                weights[i] = combined([weights.get(i, 0), marks])
        self._upstream = step.upstream(weights, len(self._bits))

    def runs_before(self, first: Weights, second: Weights) -> bool:
        """It is false of parts that run side by side, and of those that take turns in a loop."""
        return self._feeds(first, second) and not self._feeds(second, first)

    def sorted(self, parts: Sequence[Weights]) -> list[int]:
        """Their positions as they run, without those that run neither before nor after another."""
        before = np.array([[self.runs_before(x, y) for y in parts] for x in parts])
        is_ordered = before.any(0) | before.any(1)
        return [int(i) for i in np.argsort(before.sum(0), kind="stable") if is_ordered[i]]

    def _feeds(self, first: Weights, second: Weights) -> bool:
        return bool(self._upstream[self._bits[second]] >> self._bits[first] & 1)


def _marks(shape: tuple[int, ...], cuts: Cuts, bit: int) -> Marks:
    marks: list[Marks] = [1 << bit]
    for axis, runs in cuts:
        along = np.zeros(shape[axis], object)
        along[positions(runs)] = 1 << bit
        marks.append(
            along.reshape([-1 if i == axis % len(shape) else 1 for i in range(len(shape))])
        )
    return combined(marks, np.bitwise_and) if cuts else marks[0]


def _weights(outline: Outline, cursors: Iterable[Cursor]) -> Weights:
    """Biases and scales are left out, since no product applies them."""
    return frozenset(
        (node.leaf, cursor.cuts)
        for cursor in cursors
        for node in outline.view.parameters(cursor.node)
        if node.leaf is not None and not outline.kinds.is_bias_or_scale(node)
    )


def _layers(outline: Outline, head: Head) -> tuple[list[Weights], list[Weights]]:
    """Each weight of the head, and each other weight in its scope."""
    inside = {cursor.node.leaf for cursor in head.leaves}
    outside = [Cursor(node) for node in head.scope.leaves() if node.leaf not in inside]
    own, others = ([_weights(outline, [x]) for x in leaves] for leaves in (head.leaves, outside))
    return list(filter(None, own)), list(filter(None, others))


def _leaves_of_blocks(outline: Outline, assumed: Assumptions, earlier: set[int]) -> set[int | None]:
    """The spec's own blocks, or the runs that begin before the head, or failing those all runs."""
    if assumed.defined_blocks:
        nodes = (cursor.node for block in assumed.defined_blocks for cursor in block)
        return {x.leaf for node in nodes for x in node.leaves()}
    runs = [{x.leaf for x, _, _ in run.leaves()} for run in outline.runs.under(outline.view.root)]
    return set().union(*([run for run in runs if run & earlier] or runs))


def _about_blocks(counts: list[Count], running: list[int], with_role: str) -> str:
    names = [_name(block) for block in counts[0].blocks]
    words = " and ".join(dict.fromkeys(count.words for count in counts))
    by_hand = "give each block its own 'lr'" if any(x.gives_rates for x in counts) else _BY_NUMBERS
    return (
        f"the blocks are counted as {abridged(names, _MOST_SHOWN)} by {words}, but they run as "
        f"{abridged([names[i] for i in running], _MOST_SHOWN)}. To follow that order, "
        f"{', or '.join(filter(None, (with_role, by_hand)))}."
    )


def _fix_with_role(
    counts: list[Count], blocks: Sequence[Weights], running: list[int], defined: list[Weights]
) -> str:
    """How to count with `@blocks`, if one line can define that and the spec has no other use of it.

    `blocks` are as they are counted, and `defined` as the spec's own `@blocks` has them.
    """
    cursors = counts[0].blocks
    is_free = not defined or set(defined) == set(blocks)
    if not (is_free and len(running) == len(blocks) and all(map(_is_one_selector, cursors))):
        return ""
    steps = [f"write {count.by_role}" for count in counts if count.by_role]
    if defined != [blocks[i] for i in running]:
        verb = "replace the definition of @blocks with" if defined else "add the line"
        steps.insert(0, f"{verb} '@blocks = {', '.join(_name(cursors[i]) for i in running)}'")
    return " and ".join(dict.fromkeys(steps))


def _outermost(block: list[Cursor]) -> Node:
    """The top of a model has no name, but a wrapper in it may have."""
    return next((cursor.node for cursor in block if cursor.node.parent), block[0].node)


def _name(block: list[Cursor]) -> str:
    layers = "".join(f"[{runs[0][0]}]" for _, runs in block[0].cuts[-1:])
    return f"{_outermost(block)}{layers}"


def _is_one_selector(block: list[Cursor]) -> bool:
    """Whether its name selects all of it, as that of a layer with a norm beside it does not."""
    node = _outermost(block)
    is_all = all(node in x.node.lineage() or x.node in node.lineage() for x in block)
    return is_all and len(block[0].cuts) < 2 and node.leaf is None and node.parent is not None


def _about_head(outline: Outline, head: Head, later: list[Weights]) -> str:
    view = outline.view

    def named(layers: Iterable[Node]) -> list[str]:
        leaves = (x.leaf for layer in layers for x in view.parameters(layer) if x.leaf is not None)
        return selectors_for(outline, {i: Region.all(view.leaves[i].shape) for i in leaves})

    nodes = [view.node(i) for part in later for i, _ in part]
    fix = "Say which layer is the head in a line '@head = NAME'"
    if head.is_declared:
        fix = "Change the definition of @head to the last layer"
    return (
        f"@head is {cited(named(cursor.node for cursor in head.leaves))}, which is not at the "
        f"end: its output goes on into {cited(named(map(_with_its_bias, nodes)))}. {fix}, look in "
        "one network only with 'NETWORK.@head', or name what you mean without the role."
    )


def _with_its_bias(weight: Node) -> Node:
    layer = weight.parent
    return layer if layer and layer.parent and weight.name == "weight" else weight
