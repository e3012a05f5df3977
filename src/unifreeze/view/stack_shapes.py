"""What the shapes of arrays say for and against an axis that counts layers."""

import enum
import math
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Literal, NamedTuple

from unifreeze.view.leaf import Leaf
from unifreeze.view.node import Node
from unifreeze.view.stack_names import CONV_LAYER, counted_by_name, has_router, is_norm_name

Shape = tuple[int, ...]

_HAS_HEADS = re.compile(r"query|key|value|q|k|v|qkv", re.IGNORECASE)


class Support(enum.IntEnum):
    """How well some arrays show that they all have a spare axis."""

    NONE = 0
    WEAK = 1
    """Matrices have three axes, as those of attention heads and of 1-D convolutions have too."""
    STRONG = 2
    """A bias or a norm's scale has a spare axis, or a weight has more axes than its layer uses."""


class Array(NamedTuple):
    """A parameter, seen without the axes of the stacks that it is known to be in."""

    node: Node
    leaf: Leaf
    axes: tuple[int, ...]

    @property
    def shape(self) -> Shape:
        return tuple(self.leaf.shape[axis] for axis in self.axes)

    @property
    def layer(self) -> Node | None:
        return _unwrapped(self.node).parent

    @property
    def part(self) -> Literal["weight", "bias", "scale"] | None:
        """What it is to its layer."""
        node = _unwrapped(self.node)
        if node.name == "bias":
            return "bias"
        if node.name != "weight" and node is self.node and not self.leaf.info.axes:
            return None
        if self.leaf.kind is not None:
            return "scale" if self.leaf.kind == "norm" else "weight"
        is_scale = node.own in ("scale", "gamma") or is_norm_name(node.parent)
        return "scale" if is_scale else "weight"

    @property
    def least_rank(self) -> int:
        """The fewest axes that it can have in one layer. A mere `weight` may be a norm's."""
        if (part := self.part) == "weight":
            may_scale = _unwrapped(self.node).own == "weight" and self.leaf.kind is None
            return len(self.leaf.info.axes) or (1 if may_scale else 2)
        return 1 if part else 0

    def name_of(self, axis: int) -> Hashable:
        """What its box calls an axis. `jax.vmap` adds axes in front that the box does not know."""
        names, rank = self.leaf.info.axis_names, len(self.leaf.shape)
        return ((None,) * (rank - len(names)) + names)[axis] if len(names) <= rank else None

    def without(self, axis: int) -> "Array":
        """`axis` is one of the stored array's, and may count from the end."""
        gone = axis % len(self.leaf.shape)
        return self._replace(axes=tuple(own for own in self.axes if own != gone))


def common_length(arrays: Sequence[Array], axis: int) -> int | None:
    """The length that all have on this axis of the stored arrays, if none has used it up."""
    lengths = set()
    for array in arrays:
        rank = len(array.leaf.shape)
        if not -rank <= axis < rank or axis % rank not in array.axes:
            return None
        lengths.add(array.leaf.shape[axis])
    return lengths.pop() if len(lengths) == 1 else None


def support(
    layer: Sequence[Array], *, is_named: bool, is_whole: bool, is_expected: bool
) -> Support:
    """How well `layer`, which is some arrays without one of their axes, looks like one layer.

    Args:
        layer: The arrays.
        is_named: Whether a name says that they are a stack. One plain matrix is then enough.
        is_whole: Whether they are the whole model, for which one plain matrix is enough too.
        is_expected: Whether there is good cause to expect one. Any weight is then enough.
    """
    weights = [array for array in layer if array.part == "weight"]
    vectors = [array for array in layer if array.part in ("bias", "scale")]
    # A mere `weight` that is left with one axis is a norm's, or else there is no stack.
    short = [weight for weight in weights if len(weight.axes) < 2]
    if short:
        biases = {(vector.layer, vector.shape) for vector in vectors}
        are_norms = is_named or all((x.layer, x.shape) in biases for x in short)
        if len(short) == len(weights) or not (are_norms and vectors):
            return Support.NONE
    # A convolution's bias can be (channels, 1, 1), which has no spare axis.
    if any(math.prod(vector.shape) > 1 for vector in vectors):
        return Support.STRONG
    if any(weight.leaf.info.axes for weight in weights):
        return Support.STRONG
    if vectors:
        return Support.NONE
    is_expected = is_expected and all(array.axes for array in layer)
    unnamed = [x for x in layer if x.part is None and (is_expected or _is_in_experts(x))]
    matrices = [_is_matrix(weight, any_rank=is_expected) for weight in weights]
    matrices += [True for array in unnamed if len(array.axes) > 1]
    is_enough = any(matrices) and (is_named or is_whole or is_expected or all(matrices))
    return Support.WEAK if is_enough else Support.NONE


def may_be_heads(arrays: Sequence[Array]) -> bool:
    """Whether these may be queries, keys and values: (in, heads, size) with (heads, size)."""
    weights = {array.layer: array for array in arrays if array.part == "weight"}
    if len(weights) > 3 or any(array.part == "scale" or array.leaf.info.axes for array in arrays):
        return False
    return all(
        (weight := weights.get(array.layer)) and weight.shape[1:] == array.shape
        for array in arrays
        if array.part == "bias"
    )


def bare_experts(node: Node, arrays: Sequence[Array]) -> list[Array]:
    """The arrays in which `node` itself holds a matrix for each expert, beside their router."""
    own = (x for x in arrays if x.layer is node and x.part is None and len(x.axes) > 2)
    return list(own) if has_router(node) else []


def loose_ends(layer: Sequence[Array], *, is_scanned: bool) -> int:
    """How many signs there are that these arrays are not those of one layer.

    Such a layer takes the width that it gives. So each matrix should take what one of them gives
    and give what one takes, and each bias and norm should have a length that belongs there.
    """
    weights = {x.layer: x for x in layer if x.part == "weight" and len(x.axes) > 1}
    taken, given = _widths(weights.values())
    count = 0
    for array in layer:
        length = math.prod(array.shape)
        if array.part == "scale":
            count += length in array.shape and length not in taken & given
        elif array.part == "bias" and (weight := weights.get(array.layer)):
            count += not _gives(weight, length)
        elif array.part == "bias":
            count += length not in given
    if is_scanned or len(weights) > 1:
        pairs = filter(None, map(_channels, weights.values()))
        # A router or a gate gives a width that nothing takes, so that weighs less.
        count += sum(2 * (takes not in given) + (gives not in taken) for takes, gives in pairs)
    return count


def may_repeat(layer: Sequence[Array]) -> bool:
    """Whether it takes any width that it gives, as a layer must to follow another like it."""
    taken, given = _widths([x for x in layer if x.part == "weight" and len(x.axes) > 1])
    return not taken or not taken.isdisjoint(given)


def is_open_ended(layer: Sequence[Array]) -> bool:
    """Whether it takes a width that it never gives and gives one that it never takes.

    A whole network does, and a scanned layer cannot. A gate, which halves a width, is no sign.
    """
    weights = [array for array in layer if array.part == "weight" and len(array.axes) > 1]
    taken, given = _widths(weights)
    pairs = list(filter(None, map(_channels, weights)))
    inputs, outputs = {takes for takes, _ in pairs} - given, {gives for _, gives in pairs} - taken
    return bool(inputs and outputs) and not any(2 * width in outputs for width in inputs)


def _unwrapped(node: Node) -> Node:
    """The leaf, or for one in a box that shows in its path, as in `weight.0`, that box."""
    above = node
    while (above := above.parent) is not None and above.arrays == 1 and node.name != "weight":
        if above.own in ("weight", "kernel", "bias"):
            return above
    return node


def _is_matrix(weight: Array, *, any_rank: bool) -> bool:
    name = weight.layer.own if weight.layer else ""
    if _is_convolution(weight):
        # With five axes it is a 3-D convolution if its window is a cube.
        stored = weight.leaf.shape
        window = stored[-3:] if weight.leaf.order == "out_in" else stored[-5:-2]
        return any_rank and len(weight.axes) >= 4 and len(set(window)) > 1
    if _HAS_HEADS.fullmatch(name):
        return False
    return any_rank or len(weight.axes) == 2 or (len(weight.axes) == 3 and _is_in_experts(weight))


def _is_in_experts(array: Array) -> bool:
    return any(counted_by_name(node) == "experts" for node in array.node.lineage())


def _is_convolution(weight: Array) -> bool:
    if weight.leaf.kind is not None or weight.layer is None:
        return weight.leaf.kind == "conv"
    return bool(CONV_LAYER.search(weight.layer.own))


def _channels(weight: Array) -> tuple[int, int] | None:
    """The widths that it takes and gives, unless it has further axes that are no window."""
    shape = list(weight.shape)
    if len(shape) == 3 and _is_in_experts(weight):
        shape = shape[1:]
    if len(shape) > 2 and not _is_convolution(weight):
        return None
    return (shape[1], shape[0]) if weight.leaf.order == "out_in" else (shape[-2], shape[-1])


def _widths(weights: Collection[Array]) -> tuple[set[int], set[int]]:
    """All that the weights may take, and all that they may give."""
    taken, given = set(), set()
    for weight in weights:
        if channels := _channels(weight):
            taken.add(channels[0])
            given.add(channels[1])
        else:
            # With heads, what it takes or gives may be several of its axes together.
            shape = weight.shape[::-1] if weight.leaf.order == "out_in" else weight.shape
            taken.update(math.prod(shape[:n]) for n in range(1, len(shape)))
            given.update(math.prod(shape[n:]) for n in range(1, len(shape)))
    return taken, given


def _gives(weight: Array, length: int) -> bool:
    """Whether a bias of this many elements fits the weight, with or without heads or experts."""
    shape = weight.shape[::-1] if weight.leaf.order == "out_in" else weight.shape
    if len(shape) == 2:
        return length == shape[1] or (weight.leaf.order is None and length == shape[0])
    return length in {math.prod(shape[n:]) for n in range(1, len(shape))} | {
        math.prod(shape) // max(1, shape[axis]) for axis in range(len(shape))
    }
