"""Whether a layer that is stored beside some blocks runs before them or after them.

Its name and its widths speak first, then the ordinary reading of an everyday name, and last the
order of a container that keeps one.
"""

import functools
from collections.abc import Collection, Sequence

from unifreeze.view.depths.signs import (
    Shapes,
    Side,
    is_named_batch_norm,
    is_named_head,
    is_named_late,
    is_named_resizing,
    is_named_shrinking,
    side_by_name,
    words,
)
from unifreeze.view.depths.spans import Spans
from unifreeze.view.node import Node, number, stem_of
from unifreeze.view.outline import Outline

Verdicts = dict[Node, Side | None]


class Sides:
    """The sides of the layers that one module holds beside its blocks."""

    def __init__(
        self, outline: Outline, spans: Spans, module: Node, heads: Collection[Node]
    ) -> None:
        """`heads` are the layers that are known to be heads."""
        self._view, self._runs, self._shapes = outline.view, outline.runs, Shapes(outline)
        widths = list(map(spans.widths, range(*spans.of[module])))
        self._first, self._last, self._all = widths[0], widths[-1], frozenset().union(*widths)
        self._holders, self._stages = spans.holders(module), spans.stages_with(module)
        self._heads = heads

    def of(self, layers: Sequence[Node]) -> Verdicts:
        """`None` for those in doubt."""
        stored = self._by_storage(layers)
        sides = _along_numbers({layer: self._by_signs(layer) for layer in layers})
        norms = dict.fromkeys(filter(self._shapes.is_norm, layers))
        ending = {stem_of(layer.name) for layer in layers if sides[layer] is Side.AFTER}
        for layer in layers:
            if sides[layer] is None and layer not in norms:
                sides[layer] = self._ordinary(layer, ending) or stored.get(layer)
        sides = self._with_norms(_along_numbers(sides), norms, stored)
        if self._stages:
            return {layer: self._by_stages(layer) or side for layer, side in sides.items()}
        is_even = self._first == self._all
        return sides if is_even else sides | dict.fromkeys(filter(is_named_resizing, layers))

    def _by_stages(self, layer: Node) -> Side | None:
        """A layer between stages is stored in all of them but the first, or all but the last."""
        is_plain = len(self._stages) > 2 and not self._shapes.is_norm(layer)
        if not (is_named_shrinking(layer) or is_named_resizing(layer) or is_plain):
            return None
        ends = (self._stages[i].children.get(layer.own) for i in (0, 1, -2, -1))
        first, second, last_but_one, last = (bool(same and same.arrays) for same in ends)
        if first and last_but_one and not last:
            return Side.AFTER
        if first and last and is_named_shrinking(layer):
            outputs = {gives for _, gives in self._shapes.matrices(layer)}
            return Side.BEFORE if outputs & self._first or not outputs else None
        return Side.BEFORE if second and last and not first else None

    def _with_norms(
        self, sides: Verdicts, norms: Collection[Node], stored: dict[Node, Side]
    ) -> Verdicts:
        convolutions = self._convolutions(sides)
        sides |= {x: self._of_norm(x, convolutions) for x in norms if sides[x] is None}
        unsure = [norm for norm in norms if sides[norm] is None]
        has_final = any(sides[x] is Side.AFTER and not is_named_head(x) for x in norms)
        if not has_final and self._ends_in_final_norm(unsure):
            # Its place among the fields says nothing: it is often made along with the stem.
            sides[unsure.pop()] = Side.AFTER
        return sides | {norm: stored.get(norm) for norm in unsure}

    def _by_signs(self, layer: Node) -> Side | None:
        named, shaped = side_by_name(layer), self._by_widths(layer)
        if layer in self._heads:
            # Beside another head, an `fc` may be the layer that takes the inputs.
            leads_in = len(self._heads) > 1 and named is None and shaped is Side.BEFORE
            return None if leads_in else Side.AFTER
        if self._shapes.kinds(layer) == {"embedding"} and not is_named_head(layer):
            return None if is_named_late(layer) else Side.BEFORE
        # A `class_embed` may predict classes, and a `patch_embed3` lead into the third stage.
        is_later = number(layer.name) and not self._could_be(Side.BEFORE, layer)
        if named is Side.BEFORE and (shaped is Side.AFTER or is_later):
            return None
        return named or shaped

    def _could_be(self, side: Side, layer: Node) -> bool:
        """It could not if it has widths of the blocks, and none of the block at that end."""
        widths, end = self._shapes.widths(layer), self._first if side is Side.BEFORE else self._last
        return widths.isdisjoint(self._all) or not widths.isdisjoint(end)

    def _by_widths(self, layer: Node) -> Side | None:
        """For one layer that turns other features into the blocks', or theirs into others."""
        matrices = self._shapes.matrices(layer)
        if len(matrices) != 1 or self._stages or is_named_resizing(layer):
            return None
        takes, gives = matrices[0]
        if takes in self._last and gives not in self._all:
            return Side.AFTER
        # A head may take two poolings of the features, or the features of a grid flattened.
        grids = () if "conv" in self._shapes.kinds(layer) else self._last - self._first
        may_follow = takes / 2 in self._last or any(takes % width == 0 for width in grids)
        leads_in = gives in self._first and takes not in self._all and not may_follow
        return Side.BEFORE if leads_in else None

    def _ordinary(self, layer: Node, ending: Collection[str]) -> Side | None:
        """The first convolution is in the stem, and the last linear layer in the head.

        `ending` has the families of which some member comes after the blocks.
        """
        numbers, count = _numbers(layer), _count(layer) or 0
        if words(layer) in ("conv", "conv d") and not self._stages:
            is_first = count <= min(1, next(iter(numbers), 0))
            if is_first or (stem_of(layer.name) not in ending and not self._blocks_convolve):
                return Side.BEFORE
        is_last = len(numbers) > 1 and count == next(reversed(numbers))
        if words(layer) in ("dense", "linear", "fc") and is_last:
            return Side.AFTER
        if any(run.composite for run in self._runs.under(layer)):
            return None
        inside = {side_by_name(child) for child in layer.children.values() if child.arrays}
        return Side.BEFORE if inside == {Side.BEFORE} else None

    @functools.cached_property
    def _blocks_convolve(self) -> bool:
        return any("conv" in self._shapes.kinds(holder) for holder in self._holders)

    def _convolutions(self, sides: Verdicts) -> dict[int, dict[int | None, Side | None]]:
        """Their sides, by how many features they give and by their numbers."""
        found: dict[int, dict[int | None, Side | None]] = {}
        for layer, side in sides.items():
            if self._shapes.is_conv(layer):
                for _, gives in self._shapes.matrices(layer):
                    found.setdefault(gives, {})[_count(layer)] = side
        return found

    def _of_norm(
        self, norm: Node, convolutions: dict[int, dict[int | None, Side | None]]
    ) -> Side | None:
        """By the convolution that it follows, or by the only end of the blocks that it fits."""
        width = max(self._shapes.widths(norm), default=0)
        fits_first, fits_last = width in self._first, width in self._last
        fitting = convolutions.get(width, {})
        if is_named_batch_norm(norm) or not fits_last:
            alone = next(iter(fitting.values())) if len(fitting) == 1 else None
            if side := fitting.get(_count(norm), None if fits_last and _count(norm) else alone):
                return side
        if width > max(self._all, default=width) and not self._last <= self._first:
            return Side.AFTER  # Blocks that widen may join their features at the end.
        if fits_first == fits_last:
            return None
        return Side.BEFORE if fits_first else Side.AFTER

    def _ends_in_final_norm(self, norms: list[Node]) -> bool:
        """Whether the last of these norms is, by the ordinary reading, the one after the blocks."""
        is_one_family = len({stem_of(norm.name) for norm in norms}) == 1
        return is_one_family and (not self._last or self._shapes.widths(norms[-1]) <= self._last)

    def _by_storage(self, layers: Sequence[Node]) -> dict[Node, Side]:
        """By the order in which modules are stored, unless that is the order of their names."""
        modules = [node for node in (*layers, *self._holders) if node.children and node.arrays]
        starts = {n: min(x.leaf or 0 for x in self._view.parameters(n)) for n in modules}
        leaves = [self._view.leaves[i] for i in sorted(starts.values())]
        names = [[key.rstrip("0123456789") for key in leaf.keys] for leaf in leaves]
        blocks = [starts[holder] for holder in self._holders if holder in starts]
        if names == sorted(names) or not blocks or any(leaf.guessed for leaf in leaves):
            return {}
        first, last = min(blocks), max(blocks)
        outside = (node for node, start in starts.items() if not first <= start <= last)
        sides = {node: Side.BEFORE if starts[node] < first else Side.AFTER for node in outside}
        return {node: side for node, side in sides.items() if self._could_be(side, node)}


def _count(node: Node) -> int | None:
    return (number(node.name) or ("", None))[1]


def _numbers(node: Node) -> dict[int, list[Node]]:
    """Its family, if it has one."""
    found = number(node.name)
    return node.parent.families[found[0]] if found and node.parent else {}


def _along_numbers(sides: Verdicts) -> Verdicts:
    """Layers are numbered as they run: if `Dense_1` is before the blocks, so is `Dense_0`."""
    sides = dict(sides)
    numbered = [layer for layer in sides if number(layer.name)]
    for side, layers in ((Side.AFTER, numbered), (Side.BEFORE, numbered[::-1])):
        reached = set()
        for layer in layers:
            if sides[layer] is side:
                reached.add(stem_of(layer.name))
            elif sides[layer] is None and stem_of(layer.name) in reached:
                sides[layer] = side
    return sides
