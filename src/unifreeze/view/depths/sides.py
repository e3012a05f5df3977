"""Whether a layer that is stored beside some blocks runs before them or after them.

Its name and its widths speak first, then the ordinary reading of an everyday name, and last the
order of a container that keeps one.
"""

import functools
from collections.abc import Collection, Sequence

from unifreeze.view.depths.fit import Fit
from unifreeze.view.depths.signs import (
    PLAIN_CONV,
    PLAIN_LINEAR,
    Features,
    Side,
    count_of,
    ends_as_head,
    family_of,
    is_named_batch_norm,
    is_named_head,
    is_named_late,
    is_named_resizing,
    is_named_shrinking,
    phrase,
    side_by_name,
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
        self._view, self._runs, self._features = outline.view, outline.runs, Features(outline)
        self._fit = Fit(self._features, spans, module)
        self._holders, self._stages = spans.holders(module), spans.stages_with(module)
        self._heads = heads

    def of(self, layers: Sequence[Node]) -> Verdicts:
        """`None` for those in doubt."""
        stored = self._by_storage(layers)
        inner = {n for layer in layers for n in self._handed_on(layer)}
        sides = {layer: self._by_signs(layer, inner) for layer in layers}
        second = self._second_ways_in(sides)
        sides = _along_numbers(sides | {x: None for x in second if sides[x] is Side.BEFORE})
        norms = dict.fromkeys(filter(self._features.is_norm, layers))
        ending = {stem_of(layer.name) for layer in layers if sides[layer] is Side.AFTER}
        for layer in layers:
            if sides[layer] is None and layer not in norms:
                side = self._ordinary(layer, ending)
                is_doubted = side is Side.BEFORE and layer in second
                sides[layer] = stored.get(layer) if side is None or is_doubted else side
        sides = self._with_norms(_along_numbers(sides), norms, stored)
        sides |= {x: None for x in layers if self._features.hides_tie(x) and not side_by_name(x)}
        if self._stages:
            return {layer: self._by_stages(layer) or side for layer, side in sides.items()}
        is_even = self._fit.first == self._fit.all
        return sides if is_even else sides | dict.fromkeys(filter(is_named_resizing, layers))

    def _by_stages(self, layer: Node) -> Side | None:
        """A layer between stages is stored in all of them but the first, or all but the last."""
        is_plain = len(self._stages) > 2 and not self._features.is_norm(layer)
        if not (is_named_shrinking(layer) or is_named_resizing(layer) or is_plain):
            return None
        ends = (self._stages[i].children.get(layer.own) for i in (0, 1, -2, -1))
        first, second, last_but_one, last = (bool(same and same.arrays) for same in ends)
        if first and last_but_one and not last:
            return Side.AFTER
        if first and last and is_named_shrinking(layer):
            outputs = {gives for _, gives in self._features.maps(layer)}
            return Side.BEFORE if outputs & self._fit.first or not outputs else None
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

    def _by_signs(self, layer: Node, inner: set[int]) -> Side | None:
        """`inner` has the widths that the layers beside the blocks give."""
        named, shaped = side_by_name(layer), self._fit.side(layer, inner)
        if self._features.kinds(layer) == {"embedding"} and not ends_as_head(layer):
            return None if is_named_late(layer) or is_named_head(layer) else Side.BEFORE
        if layer in self._heads or named is Side.AFTER:
            is_unsure = named is None and (is_named_head(layer) or self._fit.could_lead_in(layer))
            return None if is_unsure or self._fit.takes_inputs(layer, inner) else Side.AFTER
        # A `class_embed` may predict classes, and a `patch_embed3` lead into the third stage.
        is_later = number(layer.name) and not self._fit.could_be(Side.BEFORE, layer)
        if named is Side.BEFORE and (shaped is Side.AFTER or is_later or self._fit.predicts(layer)):
            return None
        return named or shaped

    def _handed_on(self, layer: Node) -> Collection[int]:
        features = self._features
        return features.widths(layer) if features.is_norm(layer) else features.ends(layer)[1]

    def _second_ways_in(self, sides: Verdicts) -> set[Node]:
        """The layers that could follow the blocks, where another already leads into them.

        Who writes `conv1` and `conv2` by hand, as in Whisper, puts them next to each other.
        """
        ways_in = [
            x
            for x, side in sides.items()
            if side is Side.BEFORE and x.children and not self._features.is_norm(x)
            if "pos" not in phrase(x) and not self._features.lengths(x).isdisjoint(self._fit.taken)
        ]
        return {
            x
            for x in sides
            if side_by_name(x) is None and x.own != "conv2" and self._fit.could_follow(x)
            if any(way is not x for way in ways_in[:2]) and not self._fit.is_flattened(x)
        }

    def _ordinary(self, layer: Node, ending: Collection[str]) -> Side | None:
        """The first convolution is in the stem, and the last linear layer in the head.

        `ending` has the families of which some member comes after the blocks.
        """
        numbers, count = family_of(layer), count_of(layer) or 0
        if phrase(layer) in PLAIN_CONV and not self._stages:
            is_first = count <= min(1, next(iter(numbers), 0))
            if is_first or (stem_of(layer.name) not in ending and not self._blocks_convolve):
                return Side.BEFORE
        is_last = len(numbers) > 1 and count == next(reversed(numbers))
        if phrase(layer) in PLAIN_LINEAR and is_last and not self._fit.could_lead_in(layer):
            return Side.AFTER
        if any(run.composite for run in self._runs.under(layer)):
            return None
        inside = {side_by_name(child) for child in layer.children.values() if child.arrays}
        return Side.BEFORE if inside == {Side.BEFORE} else None

    @functools.cached_property
    def _blocks_convolve(self) -> bool:
        return any("conv" in self._features.kinds(holder) for holder in self._holders)

    def _convolutions(self, sides: Verdicts) -> dict[int, dict[int | None, Side | None]]:
        """Their sides, by how many features they give and by their numbers."""
        found: dict[int, dict[int | None, Side | None]] = {}
        for layer, side in sides.items():
            if self._features.only_convolves(layer):
                for _, gives in self._features.maps(layer):
                    found.setdefault(gives, {})[count_of(layer)] = side
        return found

    def _of_norm(
        self, norm: Node, convolutions: dict[int, dict[int | None, Side | None]]
    ) -> Side | None:
        """By the convolution that it follows, or by the only end of the blocks that it fits."""
        width = max(self._features.widths(norm), default=0)
        fits_first, fits_last = width in self._fit.first, width in self._fit.last
        fitting = convolutions.get(width, {})
        if is_named_batch_norm(norm) or not fits_last:
            alone = next(iter(fitting.values())) if len(fitting) == 1 else None
            if side := fitting.get(count_of(norm), None if fits_last and count_of(norm) else alone):
                return side
        if width > max(self._fit.all, default=width) and not self._fit.last <= self._fit.first:
            return Side.AFTER  # Blocks that widen may join their features at the end.
        if fits_first == fits_last:
            return None
        return Side.BEFORE if fits_first else Side.AFTER

    def _ends_in_final_norm(self, norms: list[Node]) -> bool:
        """Whether the last of these norms is, by the ordinary reading, the one after the blocks."""
        is_one_family = len({stem_of(norm.name) for norm in norms}) == 1
        return is_one_family and (
            not self._fit.last or self._features.widths(norms[-1]) <= self._fit.last
        )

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
        return {node: side for node, side in sides.items() if self._fit.could_be(side, node)}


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
