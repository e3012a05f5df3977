"""Which arrays are matrices, and which of their axes count layers, inputs and outputs."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from unifreeze.backends.layouts import layer_by_name
from unifreeze.backends.registry import backend_named
from unifreeze.errors import SpecError
from unifreeze.view.leaf import WEIGHT_NAMES, Axis, Leaf
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline
from unifreeze.view.stacks import Stack

Axes = tuple[int, ...]

_TAKES_WIDTH = re.compile(r"(?<![a-z])(?:w?(?:q|k|v|kv|qkv)|query|key|value)(?![a-z])", re.I)
_GIVES_WIDTH = re.compile(r"(?<![a-z])(?:w?o|out|output|attn_vec)(?![a-z])", re.I)
_ROUTER = re.compile(r"rout|gat(?:e|ing)", re.I)
_EXPERTS = re.compile(r"(?<!shared_)expert|moe", re.I)


class Matrix(NamedTuple):
    """What the axes of a stored array count. Users pickle it with the frozen half."""

    layers: Axes
    """Each position on these has a matrix of its own: layers of a stack, and experts."""
    inputs: Axes
    """A convolution's window comes first here, however it is stored. A table's are its rows."""
    outputs: Axes
    is_table: bool = False
    guessed: Literal["layers", "heads"] | None = None
    """What a spare axis was taken for, if only names and shapes said so."""

    def for_factors(
        self, names: Sequence[Any], shape: tuple[int, ...]
    ) -> tuple[tuple[Any, ...], ...]:
        """From a name for each axis of the array, such as its sharding, those for `a` and `b`.

        The rank has `None`. Axes that join into one go by the first of them.
        """
        layers = [names[axis] for axis in self.layers]
        inputs, outputs = (
            next((names[axis] for axis in axes if shape[axis] > 1), None)
            for axes in (self.inputs, self.outputs)
        )
        return (*layers, inputs, None), (*layers, None, outputs)

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many inputs and how many outputs one matrix has, in an array of this shape."""
        inputs, outputs = (math.prod(shape[i] for i in x) for x in (self.inputs, self.outputs))
        return inputs, outputs


class Matrices:
    """The matrices of one model."""

    def __init__(self, outline: Outline) -> None:
        self._outline, self._view, self._kinds = outline, outline.view, outline.kinds
        self._widths = functools.cache(self._find_widths)

    def could_be_one(self, node: Node) -> bool:
        """Whether the leaf is a real parameter with two axes or more in a layer, and no bias."""
        leaf, shape = self._view.leaf(node), self._kinds.in_one_layer(node)
        if not leaf.is_ordinary or leaf.dtype.kind == "c" or not leaf.size or len(shape) < 2:
            return False
        is_weight = node.own in WEIGHT_NAMES and self._kinds.of(node) is not None
        is_wide = is_weight or sum(length > 1 for length in shape) > 1
        return is_wide and not self._kinds.is_bias_or_scale(node)

    def is_one(self, node: Node) -> bool:
        """Whether it is known to be the weight of a linear layer, a convolution or a table."""
        return self.could_be_one(node) and self._kinds.of(node) is not None

    def of(self, node: Node, inputs: Axes | None = None) -> Matrix:
        """The one reading of the leaf. `inputs` are axes of one layer that the spec has named."""
        stacks = self._outline.stacks.of(node).in_doubt
        if stacks:
            lines = " or ".join(f"'{stack.declaration}'" for stack in stacks)
            raise SpecError(
                f"'lora' needs to know which axis of '{node}' {self._view.leaf(node).shape} counts "
                f"layers, and names and shapes do not say. Add the line {lines}."
            )
        first, *others = self._readings(node) if inputs is None else [self._declared(node, inputs)]
        if others:
            own = [i for i in range(len(self._view.leaf(node).shape)) if i not in first.layers]
            ways = (f"'inputs {[own.index(i) for i in x.inputs]}'" for x in (first, *others))
            raise SpecError(
                f"'lora' needs to know which axes of '{node}' are its inputs. One layer's is "
                f"{tuple(self._view.leaf(node).shape[i] for i in own)}, and no type, bias or name "
                f"says. Give it a rule of its own that ends in {' or '.join(ways)}."
            )
        return first

    def likeliest(self, node: Node) -> Matrix:
        """A reading even where there is doubt, for uses in which any gives a right result."""
        return self._readings(node)[0]

    def stacks(self, node: Node) -> list[Stack]:
        """Those that hold the leaf. Of readings that are in doubt it has the first."""
        stacks, in_doubt = self._outline.stacks.of(node)
        return [*stacks, *in_doubt[:1]]

    def _declared(self, node: Node, inputs: Axes) -> Matrix:
        """Where a guess at layers leaves no choice of inputs, the spec has overruled that guess."""
        shape, layers = self._view.leaf(node).shape, self._layer_axes(node)
        if len(shape) - len(layers) == 2:
            layers = _without(layers, self._guessed_axes(node))
        own = _without(range(len(shape)), layers)
        if max(inputs) >= len(own) or len(inputs) == len(own):
            raise SpecError(
                f"'inputs {list(inputs)}' does not fit '{node}', which is "
                f"{tuple(shape[i] for i in own)} in one layer. Name some of those axes, and leave "
                "at least one for the outputs."
            )
        taken = tuple(own[i] for i in inputs)
        return Matrix(layers, taken, _without(own, taken), self._is_table(node))

    def _readings(self, node: Node) -> list[Matrix]:
        leaf = self._view.leaf(node)
        layers = self._layer_axes(node)
        own = _without(range(len(leaf.shape)), layers)
        if self._is_table(node):
            return [Matrix(layers, own[:-1], own[-1:], is_table=True)]
        if leaf.info.axes:
            return [_by_roles(layers, own, leaf.info.axes)]
        if len(own) == 2:
            inputs, outputs = own[::-1] if self._has_outputs_first(node, own) else own
            is_guess = not set(layers).isdisjoint(self._guessed_axes(node))
            return [Matrix(layers, (inputs,), (outputs,), guessed="layers" if is_guess else None)]
        if self._is_convolution(node, own):
            return [_by_roles(layers, own, _convolution(node, leaf, len(own)))]
        choices = self._inputs_beside_heads(node, own)
        return [Matrix(layers, x, _without(own, x), guessed="heads") for x in choices]

    def _is_table(self, node: Node) -> bool:
        return any(self._kinds.of(path) == "embedding" for path in self._view.paths_of(node))

    def _layer_axes(self, node: Node) -> Axes:
        """Those of its stacks, but for one that is better read as heads, and one for experts."""
        leaf, stacks = self._view.leaf(node), self.stacks(node)
        rank = len(leaf.shape)
        found = tuple(sorted({stack.axis % rank for stack in stacks}))
        if leaf.info.axes:
            spare = rank - len(leaf.info.axes)
            return tuple(sorted((*found, *_without(range(rank), found))[:spare]))
        for axis in self._guessed_axes(node):
            others = _without(found, (axis,))
            if self._has_heads(node, _without(range(rank), others)):
                found = others
        own = _without(range(rank), found)
        has_experts = any(stack.counts == "experts" for stack in stacks)
        if len(own) > 2 and not has_experts and self._counts_experts(node, own):
            found += own[:1]
        return tuple(sorted(found))

    def _guessed_axes(self, node: Node) -> Axes:
        """The axes of stacks for which nothing speaks but that the matrix has an axis to spare."""
        shape, stacks = self._view.leaf(node).shape, self.stacks(node)
        weak = (x for x in stacks if x.evidence == "weak shapes" and x.counts is None)
        return tuple(x.axis % len(shape) for x in weak if not self._is_routed(node, x.length))

    def _is_routed(self, node: Node, count: int) -> bool:
        """Whether a router stands near it, with this many outputs."""
        near = (x for holder in node.lineage()[-3:-1] for x in holder.children.values())
        weights = (x for y in near if _ROUTER.search(y.own) for x in self._view.parameters(y))
        shapes = (self._kinds.in_one_layer(x) for x in weights if x is not node)
        is_small = count < max(self._view.leaf(node).shape)
        return is_small and any(len(shape) == 2 and count == min(shape) for shape in shapes)

    def _counts_experts(self, node: Node, own: Axes) -> bool:
        """Whether the first of these axes does, though no stack accounts for it."""
        if self._kinds.of(node) == "conv" or _has_attention_siblings(node):
            return False
        if self._is_routed(node, self._view.leaf(node).shape[own[0]]):
            return True
        is_named = any(_EXPERTS.search(x.own) for x in node.lineage()[-3:])
        return is_named and self._at_model_width(node, own) != own[:1]

    def _has_heads(self, node: Node, own: Axes) -> bool:
        """Whether these axes fit one matrix with heads better than a stack of matrices."""
        shape, wide = self._view.leaf(node).shape, self._at_model_width(node, own)
        if wide == own[:1] or (_has_attention_siblings(node) and len(wide) < 2):
            return True
        if len(wide) != 1 or any(_EXPERTS.search(x.own) for x in node.lineage()[-3:]):
            return False
        is_square = shape[wide[0]] ** 2 == math.prod(shape[axis] for axis in own)
        is_projection = _is_named_for_attention(node) and re.search("proj|einsum", _name(node))
        return bool(is_square or is_projection or _is_attention(_module(node)))

    def _is_convolution(self, node: Node, own: Axes) -> bool:
        """A kernel with heads and no bias can have the kind of one. No window is so long."""
        if self._kinds.of(node) != "conv":
            return False
        if self._view.leaf(node).order == "out_in" or not _is_named_for_attention(node):
            return True
        return len(own) > 3 and self._at_model_width(node, own) != own[:1]

    def _inputs_beside_heads(self, node: Node, own: Axes) -> list[Axes]:
        """For a linear layer with more than two axes, each plausible choice of its inputs."""
        shape = self._view.leaf(node).shape
        if bias := self._bias(node):
            outputs = len(bias) - (len(shape) - len(own))
            if 0 < outputs < len(own) and math.prod(bias) * math.prod(
                shape[axis] for axis in own[:-outputs]
            ) == math.prod(shape):
                return [own[:-outputs]]
        wide = self._at_model_width(node, own) or (own[0], own[-1])
        if _TAKES_WIDTH.search(_name(node)):
            return [(axis,) for axis in ([own[0]] if own[0] in wide else wide)]
        if _GIVES_WIDTH.search(_name(node)):
            return [_without(own, (axis,)) for axis in ([own[-1]] if own[-1] in wide else wide)]
        return [own[:-1] if axis == own[-1] else (axis,) for axis in wide]

    def _at_model_width(self, node: Node, own: Axes) -> Axes:
        """The axes that are as long as the activations between the layers, as far as that shows."""
        shape = self._view.leaf(node).shape
        size = math.prod(shape[axis] for axis in own)
        for above in reversed(node.lineage()[:-1]):
            # A norm inside attention is as wide as one head, so it is those outside that count.
            widths = set() if _is_attention(above) else self._widths(above)
            if found := tuple(axis for axis in own if shape[axis] == max(widths, default=0)):
                return found
        return tuple(axis for axis in own if shape[axis] ** 2 == size)

    def _find_widths(self, node: Node) -> set[int]:
        """The features of the norms and tables under `node`."""
        leaves = (x for x in self._view.parameters(node) if not self._kinds.is_bias(x))
        found = (x for x in leaves if self._kinds.of(x) in ("norm", "embedding"))
        return {shape[-1] for x in found if (shape := self._kinds.in_one_layer(x))}

    def _bias(self, node: Node) -> tuple[int, ...]:
        """The stored shape of its layer's bias, or `()`."""
        bias = node.parent.child("bias") if node.parent and node.name == "weight" else None
        return () if bias is None or bias.leaf is None else self._view.leaf(bias).shape

    def _has_outputs_first(self, node: Node, own: Axes) -> bool:
        leaf = self._view.leaf(node)
        rows, columns = (leaf.shape[axis] for axis in own)
        bias = self._bias(node)
        outputs = math.prod(bias) * rows * columns // leaf.size
        if rows != columns and len(bias) == len(leaf.shape) - 1 and outputs in (rows, columns):
            return outputs == rows
        may_be_reversed = (
            node.parent and node.parent.own in backend_named(leaf.backend).reversed_layers
        )
        return (leaf.order == "out_in") != bool(may_be_reversed and self._has_reversed_layers)

    @functools.cached_property
    def _has_reversed_layers(self) -> bool:
        """Whether a bias shows some matrix to have its inputs first, against its framework."""
        return any(
            leaf.order == "out_in" and leaf.shape[:1] != self._bias(node) == leaf.shape[1:]
            for node in self._view.parameters(self._view.root)
            if len((leaf := self._view.leaf(node)).shape) == 2
        )


def _is_named_for_attention(node: Node) -> bool:
    name = _name(node)
    return "conv" not in name and any(x.search(name) for x in (_TAKES_WIDTH, _GIVES_WIDTH))


def _has_attention_siblings(node: Node) -> bool:
    """A layer called `out` or `value` may as well be the last of a network. Its siblings tell."""
    names = {_name(x) for x in _module(node).leaves() if _is_named_for_attention(x)}
    return _name(node) in names and len(names) > 1


def _module(node: Node) -> Node:
    """What holds the layer."""
    return node.lineage()[-3 if node.own in WEIGHT_NAMES else -2 :][0]


def _is_attention(node: Node) -> bool:
    return "att" in node.own.lower()


def _name(node: Node) -> str:
    """The name of the layer, which is the array's own if that is more than `weight`."""
    return (node.parent.own if node.parent and node.own in WEIGHT_NAMES else node.own).lower()


def _without(axes: Iterable[int], gone: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in gone)


def _convolution(node: Node, leaf: Leaf, rank: int) -> tuple[Axis, ...]:
    """What the axes of an untyped convolution count."""
    roles: tuple[Axis, ...] = ("window", "in", "out")
    if leaf.order == "out_in":
        roles = ("out", "in", "window")
    if layer_by_name(node.path[:-1]) == "conv_transpose":
        roles = backend_named(leaf.backend).transposed_axes.get("conv_transpose", roles)
    return tuple(role for role in roles for _ in range(1 if role in ("in", "out") else rank - 2))


def _by_roles(layers: Axes, own: Axes, roles: tuple[Axis, ...]) -> Matrix:
    def having(*wanted: Axis) -> Axes:
        return tuple(axis for axis, role in zip(own, roles, strict=True) if role in wanted)

    return Matrix(layers, having("window", "flipped") + having("in"), having("out"))
