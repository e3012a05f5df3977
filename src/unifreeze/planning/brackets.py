"""The step in brackets: members of a family, layers of a stack, or a slice of one array."""

import functools
from collections.abc import Hashable, Sequence

from unifreeze.planning import stack_errors
from unifreeze.planning.cursor import BlockPosition, Cursor, Refusal
from unifreeze.planning.indexing import OutOfRange, axis_runs, pick
from unifreeze.planning.inferences import Inferences
from unifreeze.spec.syntax import Bound, Index, Positions, Slice, Step
from unifreeze.text import abridged
from unifreeze.view.blocks import Block, Run, stack_blocks
from unifreeze.view.node import Node, holding_parameters
from unifreeze.view.outline import Outline
from unifreeze.view.paths import spelt
from unifreeze.view.stack_names import counted_by_name, names_several_layers
from unifreeze.view.stack_shapes import bare_experts
from unifreeze.view.stacks import Stack, Stacking, nearest
from unifreeze.view.view import shared_chain


class Members:
    """Blocks with their numbers."""

    def __init__(
        self,
        name: str,
        run: Hashable,
        blocks: Sequence[Block],
        numbers: Sequence[int] | None = None,
        end: int | None = None,
    ) -> None:
        self.name, self.run, self.blocks = name, run, blocks
        self.numbers = range(len(blocks)) if numbers is None else numbers
        self.end = len(blocks) if end is None else end

    def every(self, cursor: Cursor, *, void: bool = False) -> list[Cursor]:
        return self._enter(cursor, range(len(self.blocks)), void)

    def picked(self, cursor: Cursor, index: Index) -> list[Cursor]:
        item, *more = index.items
        if more:
            raise Refusal(
                index,
                f"'{self.name}' is a run of blocks, which takes one index",
                "For several blocks write a list, as in [[2, 5]], or go on to an array to slice "
                "that.",
            )
        try:
            positions = pick(item, self.numbers, self.end)
        except OutOfRange as error:
            raise Refusal(
                index,
                _out_of_range(index, error, self.name),
                f"It has {len(self.blocks)} with parameters, numbered {self._numbering()}.",
                missing=isinstance(item, Bound),
            ) from None
        return self._enter(cursor, positions, False) if positions else self.every(cursor, void=True)

    def _enter(self, cursor: Cursor, positions: Sequence[int], void: bool) -> list[Cursor]:
        return [
            found
            for i in positions
            for found in cursor.into(self.blocks[i], BlockPosition(self.run, i), void=void)
        ]

    def _numbering(self) -> str:
        first, last = self.numbers[0], self.numbers[-1]
        if last - first + 1 == len(self.numbers):
            return f"{first} to {last}" if last > first else str(first)
        return abridged(list(map(str, self.numbers)), 20)


class DefinedMembers(Members):
    """The matches of a role's definition. Each keeps the slices that its selector took."""

    def __init__(self, name: str, run: Hashable, matches: Sequence[Sequence[Cursor]]) -> None:
        super().__init__(name, run, [Block(tuple(c.node for c in found)) for found in matches])
        self._matches = matches

    def _enter(self, cursor: Cursor, positions: Sequence[int], void: bool) -> list[Cursor]:
        return [
            found
            for i in positions
            for match in self._matches[i]
            for found in cursor._replace(cuts=match.cuts).into(
                Block((match.node,)), BlockPosition(self.run, i), void=void
            )
        ]


class Brackets:
    def __init__(self, outline: Outline, inferences: Inferences) -> None:
        self._outline = outline
        self._inferences = inferences
        self._view = outline.view
        self._family = functools.cache(self._read_family)

    def members(self, cursor: Cursor, step: Step) -> Members | None:
        """What the cursor's list, family or stack holds."""
        if self.is_listed(cursor):
            return self._family(cursor.node, cursor.stem or "")
        node, stack = cursor.node, self.stack(cursor, step)
        return stack and Members(str(node), _stack_identity(node, stack), stack_blocks(node, stack))

    def is_listed(self, cursor: Cursor) -> bool:
        """Whether the cursor is on a list or a family."""
        is_list = "" in cursor.node.families and cursor.node not in self._outline.stacks.declared
        return cursor.stem is not None or is_list

    def stack(self, cursor: Cursor, step: Step) -> Stack | None:
        """The node's own stack, or else the nearest around it that no brackets have taken."""
        node, taken = cursor.node, cursor.indexed_axes
        stacks, in_doubt = self._outline.stacks.of(node) if node.children else Stacking()
        if in_doubt and not any(reading.axis in taken for reading in in_doubt):
            problem = f"it is in doubt how '{node}' is stacked"
            raise Refusal(step, problem, stack_errors.about_axis(in_doubt))
        free = [stack for stack in stacks if stack.axis not in taken]
        stack = nearest(node, free)
        if stack is None:
            return None
        around = [other for other in free if other.node.arrays > stack.node.arrays]
        if around and stack.evidence == "weak shapes" and stack.counts is None:
            # The third axis of these matrices may count attention heads.
            outer = around[-1]
            if outer.evidence != "declared":
                problem = f"it is in doubt whether '{node}' has a stack of its own"
                raise Refusal(step, problem, stack_errors.about_nesting(stack, outer))
            stack = outer
        if stack.node.arrays > node.arrays:
            self._refuse_hidden_stack(node, stacks, stack, step)
        self._inferences.stacks[stack] = None
        return stack

    def _refuse_hidden_stack(
        self, node: Node, stacks: Sequence[Stack], around: Stack, step: Step
    ) -> None:
        """Raise if the brackets could well be meant for an axis that is no stack's."""
        if promised := _promised(node, around):
            problem = f"'{node}' is named for several {promised}, but shows no axis for them"
            raise Refusal(step, problem, stack_errors.about_missing(node, around))
        if around.counts == "experts":
            return
        may_be_ensemble = around.counts != "layers" and around.node.arrays == self._view.root.arrays
        if may_be_ensemble and self._outline.stacks.could_hide_one(node):
            problem = f"it is in doubt whether '{node}' has a stack of its own"
            raise Refusal(step, problem, stack_errors.about_missing(node, around))
        if experts := bare_experts(node, self._outline.stacks.arrays(node, stacks)):
            problem = f"it is in doubt whether the brackets after '{node}' count experts or layers"
            raise Refusal(step, problem, stack_errors.about_bare_experts(node, experts, around))

    def apply(self, cursor: Cursor, index: Index) -> list[Cursor]:
        node = cursor.node
        if cursor.by_kind:
            raise Refusal(
                index,
                "a kind has no numbered members",
                "Count with @blocks[...] or a family's name, or slice arrays with .weight[...].",
            )
        if cursor.stem is not None and node.bare_member(cursor.stem):
            _refuse_skipping_bare(node, cursor.stem, index)
        if members := self.members(cursor, index):
            return members.picked(cursor, index)
        if node.leaf is not None:
            return [self._slice(cursor, index)]
        if self._is_lone_first(node, index):
            return Members(str(node), node, [Block((node,))]).picked(cursor, index)
        advice = f"If its layers are stacked for scan, add the line 'stacked {node} axis 0'."
        if self._outline.runs.under(node):
            advice = f"For the blocks inside it, write '{node}.@blocks{index}'. {advice}"
        else:
            advice += f" To slice one array, name it, as in '{node.leaves()[-1]}{index}'."
        problem = f"'{node}' has no numbered members and does not look stacked"
        raise Refusal(index, problem, advice, missing=True)

    def _read_family(self, parent: Node, stem: str) -> Members:
        family = parent.families[stem]
        members = holding_parameters(family)
        name = spelt((*parent.path, stem) if stem else parent.path)
        blocks = [Block(tuple(nodes)) for nodes in members.values()]
        return Members(name, (parent, stem), blocks, list(members), max(family) + 1)

    def _is_lone_first(self, node: Node, index: Index) -> bool:
        """Haiku gives the only member of a family no number."""
        numbered = self._view.leaf(node.leaves()[0]).bare_is_first and node.name == node.own
        ambiguous = self._outline.runs.under(node) or self._view.parameters(node)[1:] == []
        weights = (self._view.leaf(leaf) for leaf in self._view.parameters(node))
        stacked = len({leaf.shape[:1] for leaf in weights} - {(1,)}) == 1
        return numbered and not ambiguous and not stacked and len(index.items) == 1

    def _slice(self, cursor: Cursor, index: Index) -> Cursor:
        shape = self._view.leaf(cursor.node).shape
        # After `blocks[i]` on a stack, the axes are those of one layer's array.
        used = {axis % len(shape) for axis in cursor.indexed_axes if shape}
        axes = [axis for axis in range(len(shape)) if axis not in used]
        described = f"Its shape is {tuple(shape[axis] for axis in axes)}."
        if len(index.items) > len(axes):
            raise Refusal(index, f"{index} has too many axes for '{cursor.node}'", described)
        try:
            cuts = [(a, axis_runs(i, shape[a])) for a, i in zip(axes, index.items, strict=False)]
        except OutOfRange as error:
            raise Refusal(index, _out_of_range(index, error, cursor.node), described) from None
        void = cursor.void or not all(runs for _, runs in cuts)
        return cursor._replace(cuts=(*cursor.cuts, *cuts), void=void)


def run_identity(run: Run) -> Hashable:
    """That of the family or the stack which it is, if any, so that `decay` counts them as one."""
    if run.stacks and run.blocks == stack_blocks(run.parent, run.stacks[0]):
        return _stack_identity(run.parent, run.stacks[0])
    members = holding_parameters(run.parent.families.get(run.stem, {})).values()
    is_family = len(members) == len(run.blocks) and all(
        nodes[0] in block.nodes for nodes, block in zip(members, run.blocks, strict=True)
    )
    return (run.parent, run.stem) if is_family else run.parent


def _stack_identity(node: Node, stack: Stack) -> Hashable:
    """The same for each of the wrappers around a stack."""
    return shared_chain(node)[-1], stack.axis


def _out_of_range(index: Index, error: OutOfRange, name: object) -> str:
    culprit = "" if error.item in index.items else f"{error.item} in "
    return f"{culprit}{index} is out of range for '{name}'"


def _promised(node: Node, around: Stack) -> str | None:
    """What the node's name says that it holds several of, if the stack around it counts others."""
    if names_several_layers(node):
        return None if around.may_count_layers else "layers"
    counted = counted_by_name(node)
    return None if counted in ("layers", around.counts) else counted


def refuse_slicing_twice(cursors: Sequence[Cursor], first: Index) -> None:
    """In Python `weight[2:][:1]` slices axis 0 twice, where we would go on to axis 1."""
    array = next((cursor.node for cursor in cursors if cursor.node.leaf is not None), None)
    if array is not None and not all(isinstance(item, Bound) for item in first.items):
        raise Refusal(
            first,
            f"a slice of the array '{array}' cannot be followed by more brackets",
            "Write one pair of brackets, with a comma between the axes, as in [2:4, :8].",
        )


def _refuse_skipping_bare(parent: Node, stem: str, index: Index) -> None:
    """`dense[:2]` means `dense` and `dense_1` to a Keras user, and only `dense_1` to others."""
    item = index.items[0]
    start = item.start if isinstance(item, Slice) else item
    if Bound(0) in item.bounds if isinstance(item, Positions) else start in (None, Bound(0)):
        name = parent.children[stem]
        raise Refusal(
            index,
            f"'{name}' has no number, so it is unclear whether {index} counts it",
            f"Write '{name}' for that layer and '{name}[1:]' for the numbered ones, or pass "
            "backend='haiku' if the bare name is always number 0.",
        )
