"""Stacks: layers, experts or the members of an ensemble, stored along an axis of shared arrays.

A spec's `stacked` line decides first, then the names that boxes give to axes, and then names and
shapes. Those are read on the first axis unless another has a sign in its favour.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from unifreeze.regions.intervals import Layer
from unifreeze.view.node import Node
from unifreeze.view.paths import common_prefix
from unifreeze.view.stack_names import (
    Counted,
    counted_by_box,
    counted_by_name,
    holds_model_end,
    holds_whole_networks,
    names_several_layers,
)
from unifreeze.view.stack_shapes import (
    Array,
    Support,
    common_length,
    is_open_ended,
    loose_ends,
    may_be_heads,
    may_repeat,
    support,
)
from unifreeze.view.view import View, shared_chain

Evidence = Literal["declared", "boxes", "shapes", "weak shapes"]


class Stack(NamedTuple):
    axis: int
    """An axis of the stored arrays. A negative one counts from the end of each."""
    length: int
    node: Node
    """The module that it belongs to. Of several that hold the same arrays, the one named for it."""
    counts: Counted | None
    """`None` if nothing says what."""
    evidence: Evidence

    @property
    def layers(self) -> list[Layer]:
        return [Layer(self.axis, position) for position in range(self.length)]

    @property
    def may_count_layers(self) -> bool:
        return self.counts in ("layers", None)

    @property
    def holder(self) -> Node:
        """The module by which a spec names it. The top of a model has no name."""
        return self.node if self.node.parent else shared_chain(self.node)[-1]

    @property
    def name(self) -> str:
        """The selector by which a spec declares it."""
        return str(self.holder) or "**"

    @property
    def declaration(self) -> str:
        """The line of a spec that says the same."""
        return f"stacked {self.name} axis {self.axis}"


class Stacking(NamedTuple):
    """How everything under a node is stacked."""

    stacks: tuple[Stack, ...] = ()
    """The outermost first."""
    in_doubt: tuple[Stack, ...] = ()
    """The readings of one more, if there may be one and its axis cannot be told."""


def nearest(node: Node, stacks: Sequence[Stack]) -> Stack | None:
    """Of the stacks that hold `node`, its own, or else the closest around it, or else the first."""
    depths = {above: depth for depth, above in enumerate(node.lineage())}
    return max(stacks, key=lambda x: (depths.get(x.node, -1), x.counts == "layers"), default=None)


class Stacks:
    def __init__(self, view: View, declared: Mapping[Node, Stack] | None = None) -> None:
        self.view = view
        self.declared = declared or {}
        self._declared_below: dict[Node, list[Stack]] = {}
        for node, stack in self.declared.items():
            for above in node.lineage()[:-1]:
                self._declared_below.setdefault(above, []).append(stack)
        self.of = functools.cache(self._find)
        self._spare_axes = functools.cache(self._count_spare_axes)

    def at(self, node: Node) -> Stack | None:
        """The stack by which a list of layers would differ: the declared one, or the outermost.

        There is none if its axis is in doubt, or is not the same from the front in all arrays.
        """
        stacks = self.of(node).stacks
        declared = (stack for stack in reversed(stacks) if stack.evidence == "declared")
        stack = next(declared, stacks[0] if stacks else None)
        return stack if stack and stack.axis >= 0 else None

    def of_layers(self, node: Node, ignored: Collection[int]) -> Stack | None:
        """The stack that may count the blocks of `node`, on none of the `ignored` axes.

        Of readings that are in doubt it is the first.
        """
        stacks, in_doubt = self.of(node)
        if not any(reading.axis in ignored for reading in in_doubt):
            stacks += in_doubt[:1]
        found = [x for x in stacks if x.may_count_layers and x.axis not in ignored]
        return nearest(node, found) if found else None

    def could_hide_one(self, node: Node) -> bool:
        """Whether the arrays under `node` share one more spare axis, for which nothing speaks."""
        stacks = self.of(node).stacks
        if self._spare_axes(node) <= len(stacks):
            return False
        arrays = self.arrays(node, stacks)
        lengths = (common_length(arrays, axis) or 0 for axis in _possible_axes(arrays))
        return any(len(array.axes) > 2 for array in arrays) and max(lengths) > 1

    def arrays(self, node: Node, stacks: Collection[Stack]) -> list[Array]:
        """The parameters under `node`, without the axes of `stacks`."""
        arrays = map(self._array, self.view.parameters(node))
        for stack in stacks:
            arrays = [array.without(stack.axis) for array in arrays]
        return list(arrays)

    def _array(self, node: Node) -> Array:
        leaf = self.view.leaf(node)
        return Array(node, leaf, tuple(range(len(leaf.shape))))

    def _count_spare_axes(self, node: Node) -> int:
        """The most axes that every parameter under `node` could give to stacks."""
        inside = (child for child in node.children.values() if child.arrays)
        counts = [self._spare_axes(child) - (child in self.declared) for child in inside]
        if node.leaf is not None and (array := self._array(node)).leaf.can_train:
            counts.append(len(array.axes) - array.least_rank)
        return min(counts, default=0)

    def _find(self, node: Node) -> Stacking:
        above = self.of(node.parent) if node.parent else Stacking()
        below = self._declared_below.get(node, ())
        wrapped = (stack for stack in below if stack.node.arrays == node.arrays)
        if declared := self.declared.get(node) or next(wrapped, None):
            others = tuple(stack for stack in above.stacks if stack.axis != declared.axis)
            return self._with_inferred(declared.node, (*others, declared))
        # The outermost of the modules that hold the same arrays has found all their stacks.
        is_wrapped = node.parent is not None and node.parent.arrays == node.arrays
        if above.in_doubt or is_wrapped or not node.children:
            return above
        if self._spare_axes(node) <= len(above.stacks):
            return above
        found = self._with_inferred(node, above.stacks)
        if not below:
            return found
        own = [
            x for x in found.stacks[len(above.stacks) :] if x.axis not in {y.axis for y in below}
        ]
        if node.parent is None and any(stack.counts == "layers" for stack in below):
            # The spec has said where the layers are, so an axis around them counts an ensemble.
            own = [stack._replace(counts=stack.counts or "members") for stack in own]
        return Stacking((*above.stacks, *own))

    def _with_inferred(self, node: Node, known: tuple[Stack, ...]) -> Stacking:
        """`known`, and the further stacks that hold all of `node`."""
        chain = shared_chain(node)
        if node in self.declared:
            chain = [inner for inner in chain if counted_by_name(inner) == "experts"]
        own: list[Stack] = []
        while self._spare_axes(node) > len(stacks := (*known, *own)):
            taken = {stack.node for stack in stacks}
            named = [x for x in chain if x not in taken and counted_by_name(x)]
            arrays = self.arrays(node, stacks)
            if boxed := _from_boxes(arrays, node, named):
                own.append(boxed)
                continue
            readings, is_sure = _from_shapes(self.view, arrays, node, named[0] if named else None)
            if not readings:
                break
            if is_sure and (named or not (own or node in self.declared)):
                own += readings
            elif node in self.declared or any(x.evidence == "boxes" for x in own):
                # What is known to count layers does so, whatever the other axis is.
                is_likely = readings[0].evidence == "shapes" or node.arrays == self.view.root.arrays
                if is_likely and readings[0].axis == arrays[0].axes[0]:
                    has_layers = any(stack.counts == "layers" for stack in stacks)
                    own.append(readings[0]._replace(counts="members" if has_layers else None))
                break
            elif own:
                # Two spare axes and one name: it could mean either.
                last = own.pop()
                others = (last._replace(axis=x.axis, length=x.length) for x in readings)
                return Stacking((*known, *own), (last, *others))
            else:
                return Stacking(known, tuple(readings))
        return Stacking((*known, *own))


def _from_boxes(arrays: list[Array], node: Node, named: list[Node]) -> Stack | None:
    """The stack on an axis for which all the boxes have a name such as `layers`."""
    boxed = [array for array in arrays if array.leaf.info.axis_names]
    around = common_prefix(array.node.lineage() for array in boxed)
    if boxed and not named and around[-1].arrays < node.arrays and around[-1].children:
        return None  # The boxes speak for one part, and the rest may fit by chance.
    for axis in _possible_axes(arrays) if boxed else ():
        length = common_length(arrays, axis)
        said: set[Counted | None] = {counted_by_box(x.name_of(axis)) for x in boxed if length}
        if length and len(said) == 1 and (counts := said.pop()):
            holder = next((x for x in named if counted_by_name(x) == counts), node)
            return Stack(axis, length, holder, counts, "boxes")
    return None


def _from_shapes(
    view: View, arrays: list[Array], node: Node, named: Node | None
) -> tuple[list[Stack], bool]:
    """The plausible readings of a stack that holds all `arrays`, and whether the first is sure."""
    counts = counted_by_name(named) if named else None
    inside = shared_chain(node)[-1]
    holders = [child for child in inside.children.values() if child.arrays]
    if named is None and all(any(map(names_several_layers, shared_chain(x))) for x in holders):
        return [], False  # Stacks side by side, such as an encoder's and a decoder's.

    is_whole = node.arrays == view.root.arrays
    is_ensemble = named is None and holds_whole_networks(node)

    def reading(axis: int, *, is_expected: bool = is_ensemble) -> Stack | None:
        length = common_length(arrays, axis)
        if length is None or length < 2:
            return None
        layer = [array.without(axis) for array in arrays]
        found = support(
            layer, is_named=named is not None, is_whole=is_whole, is_expected=is_expected
        )
        evidence = "shapes" if found is Support.STRONG else "weak shapes"
        return Stack(axis, length, named or node, counts, evidence) if found else None

    first, *others = axes = _possible_axes(arrays)
    ordinary, rivals = reading(first), list(filter(None, map(reading, others)))
    if ordinary and named is None:
        is_network = is_whole and holds_model_end(node)
        if is_ensemble or (is_network and is_open_ended([x.without(first) for x in arrays])):
            return [ordinary._replace(counts="members")], True
        if _is_routed(ordinary, view):
            return [ordinary._replace(counts="experts")], True
    if not (ordinary or rivals) and named and names_several_layers(named):
        return [found for axis in axes if (found := reading(axis, is_expected=True))], False
    if rivals:
        rivals = list(_with_a_sign(rivals, arrays, node, first))
    if ordinary:
        rivals = [x for x in rivals if may_repeat([array.without(x.axis) for array in arrays])]
        return [ordinary, *rivals], not rivals
    return rivals, len(rivals) == 1 and named is not None and rivals[0].evidence == "shapes"


def _is_routed(stack: Stack, view: View) -> bool:
    """Whether a router stands beside the stack, with an output for each of its members."""
    router = stack.node.parent and stack.node.parent.children.get("router")
    nodes = view.parameters(router) if router and router is not stack.node else ()
    return any(stack.length in view.leaf(node).shape[-2:] for node in nodes)


def _possible_axes(arrays: list[Array]) -> list[int]:
    """The stored arrays' unused axes, in order. The last may lie at another place in each."""
    fewest = min(arrays, key=lambda array: len(array.axes))
    same_rank = all(len(array.axes) == len(fewest.axes) for array in arrays)
    return [*fewest.axes, *(() if same_rank else (fewest.axes[-1] - len(fewest.leaf.shape),))]


def _with_a_sign(
    rivals: list[Stack], arrays: list[Array], node: Node, first: int
) -> Iterator[Stack]:
    """The readings that explain the arrays better than stacks on their first axis do."""
    says_layers = (x for x in rivals for a in arrays if counted_by_box(a.name_of(x.axis)))
    boxed_axis = next((rival.axis for rival in says_layers), None)
    groups = list(_groups(arrays, node, first))
    is_typed = rivals[0].counts is None and any(array.leaf.info.axes for array in arrays)
    is_scanned = rivals[0].counts == "layers" or is_typed or len(groups) > 1

    def signs_against(group: list[Array], axis: int) -> int:
        names = {array.name_of(axis) for array in group} - {None}
        layer = [array.without(axis) for array in group]
        is_disputed = len(names) > 1 or (axis != boxed_axis and boxed_axis is not None)
        return loose_ends(layer, is_scanned=is_scanned) + is_disputed

    to_beat = sum(signs_against(group, first) for group in groups) + len(groups) - 1
    for rival in rivals:
        signs = signs_against(arrays, rival.axis)
        has_other_cause = rival.evidence == "shapes" and may_be_heads(arrays)
        if signs < to_beat and not (has_other_cause and signs):
            yield rival


def _groups(arrays: list[Array], node: Node, axis: int) -> Iterator[list[Array]]:
    """The arrays under `node`, by the largest modules in which they share a length on `axis`."""
    if len(arrays) == 1 or common_length(arrays, axis):
        yield arrays
        return
    depth = len(node.lineage())
    by_child: dict[Node, list[Array]] = {}
    for array in arrays:
        by_child.setdefault(array.node.lineage()[: depth + 1][-1], []).append(array)
    for child, held in by_child.items():
        yield from _groups(held, child, axis)
