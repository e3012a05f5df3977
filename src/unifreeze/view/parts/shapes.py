"""What the shapes of a module's matrices say about the parts of a block."""

import functools
import math
from collections import Counter
from collections.abc import Sequence

from unifreeze.view.kinds import Kinds
from unifreeze.view.leaf import LeafType, output_axis
from unifreeze.view.node import Node
from unifreeze.view.parts.names import layer_of_array, words
from unifreeze.view.stack_names import is_norm_name
from unifreeze.view.view import View

Widths = tuple[int, int]
"""The two longest axes of a matrix in one layer, the shorter first."""

_NOT_MATRICES = (("bias",), ("biases",), ("table",))


class Shapes:
    def __init__(self, view: View, kinds: Kinds) -> None:
        self._view, self._kinds = view, kinds
        self.matrices = functools.cache(self._find_matrices)
        self.width = functools.cache(self._find_width)

    def is_layer(self, node: Node) -> bool:
        """Whether it is one matrix, with whatever bias, norm or wrappers go with that."""
        return len(self.matrices(node)) == 1

    def is_conv(self, node: Node) -> bool:
        """Whether it has a convolution with a window, which no linear layer could stand for."""
        convs = (x for x in self.matrices(node) if self._kinds.of(x) == "conv")
        return any(self._has_window(x) for x in convs)

    def is_linear(self, node: Node) -> bool:
        """Whether it is one layer, and no convolution of any size."""
        return self.is_layer(node) and self._kinds.of(self.matrices(node)[0]) != "conv"

    def is_square(self, layer: Node) -> bool:
        return len(set(self.widths(layer))) == 1

    def is_gated(self, layers: Sequence[Node]) -> bool:
        """Whether, of layers that are all paired, one has a gate fused into it."""
        return len(set(map(self.widths, layers))) > 1

    def is_norm(self, node: Node) -> bool:
        if self.matrices(node) or not node.arrays:
            return False
        kinds = map(self._kinds.of, self._view.parameters(node))
        return is_norm_name(node) or all(kind == "norm" for kind in kinds)

    def lengths(self, node: Node) -> set[int]:
        """How many elements each of its parameters has in one layer."""
        return {math.prod(self._kinds.in_one_layer(x)) for x in self._view.parameters(node)}

    def widths(self, layer: Node) -> Widths:
        short, long = sorted((1, 1, *self._kinds.in_one_layer(self.matrices(layer)[0])))[-2:]
        return short, long

    def paired(self, layers: Sequence[Node]) -> list[Node]:
        """The layers that another of them could undo. A gate fused into one doubles its width."""
        counts = Counter(map(self.widths, layers))
        found = {widths for widths, count in counts.items() if count > 1}
        for short, long in counts:
            for fused in ((short, 2 * long), (min(2 * short, long), max(2 * short, long))):
                if counts[fused] == counts[short, long]:
                    found |= {fused, (short, long)}
        return [layer for layer in layers if self.widths(layer) in found]

    def all_paired(self, layers: Sequence[Node]) -> bool:
        return len(self.paired(layers)) == len(layers) > 1

    def widen(self, layers: Sequence[Node], block: Node) -> bool:
        """Whether they lead from the block's width to a greater one, as an adapter's do not."""
        pairs = set(map(self.widths, layers))
        if any(short == long for short, long in pairs):
            return False
        if (width := self.width(block)) and all(width in pair for pair in pairs):
            return all(short == width for short, _ in pairs)
        first = self.matrices(layers[0])[0]
        axis = output_axis(self._view.leaf(first).order)
        gives = self._kinds.in_one_layer(first)[-1 if axis is None else axis]
        takes_back = "down" in words(layers[0].own)
        return (gives == self.widths(layers[0])[1]) != takes_back

    def widens(self, layer: Node, block: Node) -> bool:
        """Whether it may lead from the block's width to a greater one, or back."""
        short, long = self.widths(layer)
        return short < long and self.width(block) in (None, short)

    def with_biases(self, layers: Sequence[Node]) -> list[Node]:
        """The layers, and for those that are bare arrays the biases and scales beside them."""
        bare = {(x.parent, layer_of_array(x.own)) for x in layers if x.leaf is not None}
        holders = dict.fromkeys(holder for holder, _ in bare)
        beside = (x for holder in holders if holder for x in holder.children.values())
        found = (
            x for x in beside if x.leaf is not None and (x.parent, layer_of_array(x.own)) in bare
        )
        return list(dict.fromkeys((*layers, *found)))

    def stray_biases(self, module: Node) -> list[Node]:
        """The module's own bare biases whose names fit none of its matrices."""
        inside = module.children.values()
        named = {layer_of_array(x.own) for x in inside if self.matrices(x)}
        biases = (x for x in inside if x.leaf is not None and self._kinds.is_bias(x))
        return [x for x in biases if layer_of_array(x.own) not in named and not is_norm_name(x)]

    def _find_matrices(self, node: Node) -> tuple[Node, ...]:
        """The weights of its linear layers and convolutions. Low-rank updates are left out."""
        if node.leaf is not None:
            return (node,) if self._is_matrix(node) else ()
        holders = [child for child in node.children.values() if self.matrices(child)]
        holders = [child for child in holders if "lora" not in words(child.own)] or holders
        return tuple(matrix for child in holders for matrix in self.matrices(child))

    def _is_matrix(self, node: Node) -> bool:
        leaf = self._view.leaf(node)
        if leaf.quantised_weights or (leaf.type is LeafType.FIXED and node.name == "weight"):
            return len(leaf.shape) > 1
        if leaf.type is LeafType.QUANTISED or words(node.own)[-1:] in _NOT_MATRICES:
            return False
        return bool(self._kinds.matrices(node)) and self._kinds.of(node) != "embedding"

    def _has_window(self, weight: Node) -> bool:
        shape = self._kinds.in_one_layer(weight)
        window = shape[2:] if self._view.leaf(weight).order == "out_in" else shape[:-2]
        return math.prod(window) > 1 or len(shape) == 2

    def _find_width(self, block: Node) -> int | None:
        """The length that most of its matrices and norms have, if there is one such."""
        counts = Counter(n for x in self.matrices(block) for n in set(self.widths(x)))
        norms = (x for x in self._view.parameters(block) if x.name != "bias")
        counts.update(n for x in norms if self._kinds.of(x) == "norm" for n in self.lengths(x))
        (first, most), (_, next_most), *_ = [*counts.most_common(2), (0, 0), (0, 0)]
        return first if most > next_most else None
