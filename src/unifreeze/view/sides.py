"""Whether a layer that is stored beside some blocks runs before them or after them.

Its name and its widths speak first, then the ordinary reading of an everyday name, and last the
order of a container that keeps one.
"""

from collections.abc import Collection, Sequence

from unifreeze.view.layer_signs import (
    Shapes,
    Side,
    is_named_batch_norm,
    is_named_head,
    is_named_resizing,
    side_by_name,
    words,
)
from unifreeze.view.node import Node, number, stem_of
from unifreeze.view.outline import Outline

Verdicts = dict[Node, Side | None]


class Sides:
    """The sides of the layers that one module holds beside its blocks."""

    def __init__(
        self, outline: Outline, widths: Sequence[frozenset[int]], heads: Collection[Node]
    ) -> None:
        """`widths` are those of each of the blocks, and `heads` the layers known to be heads."""
        self._view, self._runs, self._shapes = outline.view, outline.runs, Shapes(outline)
        self._first, self._last, self._all = widths[0], widths[-1], frozenset().union(*widths)
        self._heads = heads

    def of(self, layers: Sequence[Node], holders: Sequence[Node]) -> Verdicts:
        """`None` for those in doubt. `holders` are their siblings that have the blocks."""
        stored = self._by_storage(layers, holders)
        sides = _along_numbers({layer: self._by_signs(layer) for layer in layers})
        norms = dict.fromkeys(filter(self._shapes.is_norm, layers))
        for layer in layers:
            if sides[layer] is None and layer not in norms:
                sides[layer] = self._ordinary(layer) or stored.get(layer)
        sides = _along_numbers(sides)
        convolutions = self._convolutions(sides)
        sides |= {x: self._of_norm(x, convolutions) for x in norms if sides[x] is None}
        unsure = [norm for norm in norms if sides[norm] is None]
        has_final = any(sides[x] is Side.AFTER and not is_named_head(x) for x in norms)
        if has_final or not self._ends_in_final_norm(unsure):
            return sides | {norm: stored.get(norm) for norm in unsure}
        # Norms are often made ahead of the blocks that they follow, so this order decides nothing.
        sides[unsure[-1]] = None if stored.get(unsure[-1]) is Side.BEFORE else Side.AFTER
        return sides | {norm: stored.get(norm) for norm in unsure[:-1]}

    def _by_signs(self, layer: Node) -> Side | None:
        if layer in self._heads:
            return Side.AFTER
        if self._shapes.kinds(layer) == {"embedding"}:
            return Side.BEFORE
        named, shaped = side_by_name(layer), self._by_widths(layer)
        if named is Side.BEFORE and shaped is Side.AFTER:
            return None  # A `class_embed` may predict classes.
        return named or shaped

    def _by_widths(self, layer: Node) -> Side | None:
        """For one layer that turns other features into the blocks', or theirs into others."""
        matrices = self._shapes.matrices(layer)
        if len(matrices) != 1 or is_named_resizing(layer):
            return None
        takes, gives = matrices[0]
        if takes in self._last and gives not in self._all:
            return Side.AFTER
        # A head may take two poolings of the features, or the features of a grid flattened.
        grids = () if "conv" in self._shapes.kinds(layer) else self._last - self._first
        may_follow = takes / 2 in self._last or any(takes % width == 0 for width in grids)
        leads_in = gives in self._first and takes not in self._all and not may_follow
        return Side.BEFORE if leads_in else None

    def _ordinary(self, layer: Node) -> Side | None:
        """The first convolution is a stem and the last linear layer a head. So is a module."""
        numbers, count = _numbers(layer), _count(layer) or 0
        if words(layer) in ("conv", "conv d") and count <= min(1, next(iter(numbers), 0)):
            return Side.BEFORE
        is_last = len(numbers) > 1 and count == next(reversed(numbers))
        if words(layer) in ("dense", "linear", "fc") and is_last:
            return Side.AFTER
        if any(run.composite for run in self._runs.under(layer)):
            return None
        inside = {side_by_name(child) for child in layer.children.values() if child.arrays}
        return Side.BEFORE if inside == {Side.BEFORE} else None

    def _convolutions(self, sides: Verdicts) -> dict[int, dict[int | None, Side | None]]:
        """Their sides, by how many features they give and by their numbers."""
        found: dict[int, dict[int | None, Side | None]] = {}
        for layer, side in sides.items():
            if self._shapes.kinds(layer) == {"conv"}:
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
        if fits_first == fits_last:
            return None
        return Side.BEFORE if fits_first else Side.AFTER

    def _ends_in_final_norm(self, norms: list[Node]) -> bool:
        """Whether the last of these norms is, by the ordinary reading, the one after the blocks."""
        is_one_family = len({stem_of(norm.name) for norm in norms}) == 1
        return is_one_family and (not self._last or self._shapes.widths(norms[-1]) <= self._last)

    def _by_storage(self, layers: Sequence[Node], holders: Sequence[Node]) -> dict[Node, Side]:
        """By the order in which modules are stored, unless that is the order of their names."""
        modules = [node for node in (*layers, *holders) if node.children]
        starts = {n: min(x.leaf or 0 for x in self._view.parameters(n)) for n in modules}
        leaves = [self._view.leaves[i] for i in sorted(starts.values())]
        names = [[key.rstrip("0123456789") for key in leaf.keys] for leaf in leaves]
        blocks = [starts[holder] for holder in holders if holder in starts]
        if names == sorted(names) or not blocks or any(leaf.guessed for leaf in leaves):
            return {}
        first, last = min(blocks), max(blocks)
        return {
            node: Side.BEFORE if start < first else Side.AFTER
            for node, start in starts.items()
            if not first <= start <= last
        }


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
