"""Whether the members of a run are blocks, or stages that hold blocks.

Taking each member for a block is the ordinary reading. These are signs of stages: the members are
called stages, or what they hold is called blocks; they hold a module several times over; and they
differ in depth or in width. Where the signs disagree, both readings are kept.
"""

import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from unifreeze.view.kinds import Kinds
from unifreeze.view.node import Node, stage_of
from unifreeze.view.paths import Path
from unifreeze.view.stacks import Stack
from unifreeze.view.view import View, shared_chain

BLOCK_NAME = re.compile(r"block|layer|unit|resnet|^h$", re.IGNORECASE)
_STAGE_NAME = re.compile(r"group|stage|level", re.IGNORECASE)
# What a block repeats within itself, and what stands between stages.
_PART_NAME = re.compile(
    r"mlp|ffn|(?:^|_)ff|feed_?forward|att(?:n|en|$)|expert|norm|branch|head|embed|sampl"
    r"|(?:^|_)conv(?!.*block)",
    re.IGNORECASE,
)


class Reading(NamedTuple):
    """One way to count a run's blocks."""

    nodes: tuple[Node, ...]
    meaning: str
    """The end of a sentence that starts with the number of blocks."""
    opens_stacks: bool = True
    """Whether a node that is a stack counts as its layers."""


class _Members(enum.Enum):
    BLOCKS = enum.auto()
    STAGES = enum.auto()
    EITHER = enum.auto()


class _Contents(NamedTuple):
    """What one member holds, if it is a stage."""

    name: str
    """Of the list, family or stack; empty if the member is itself the list."""
    nodes: tuple[Node, ...]
    is_plain: bool = True
    """Whether they are numbered, and the only things in the member that could be its blocks."""

    @property
    def size(self) -> int:
        return sum(node.size for node in self.nodes)


class Stages:
    def __init__(self, view: View, kinds: Kinds, stack: Callable[[Node], Stack | None]) -> None:
        """`stack` gives the stack that may count the blocks of a node."""
        self._stack = stack
        self._kinds = kinds
        self._view = view
        self._contents = functools.cache(self._find_contents)
        self._shapes = functools.cache(self._read_shapes)

    def is_single(self, node: Node) -> bool:
        """Whether it is one layer at most, with its norm."""
        return self._kinds.matrices(node) < 2 and self._stack(node) is None

    def could_be_blocks(self, name: str, members: Sequence[Node]) -> bool:
        """Whether the members of the run called `name` could each be a whole block."""
        if _PART_NAME.search(name) or any(map(self.is_single, members)):
            return False
        return names_blocks(name) or all(self._are_alike(members[0], x) for x in members[1:])

    def readings(self, name: str, members: Sequence[Node]) -> list[Reading]:
        """Each plausible way to count the blocks of the run called `name`."""
        whole = Reading(tuple(members), "if each member is a block", opens_stacks=False)
        held = self._held(name, members)
        verdict = self._verdict(name, members, held)
        if verdict is _Members.BLOCKS:
            return [whole]
        nodes, unsure = self._opened(name, members, held)
        found = [whole] if verdict is _Members.EITHER else []
        found.append(Reading(nodes, "if the members are stages"))
        if 0 < len(unsure) < len(nodes):
            fewer = tuple(node for node in nodes if node not in unsure)
            example = next(node for node in nodes if node in unsure)
            found.append(Reading(fewer, f"in the stages, without those like '{example}'"))
        if deeper := self._deeper(next(iter(held.values())).name, nodes):
            found.append(Reading(deeper, "if the stages hold further stages"))
        return found

    def _held(self, name: str, members: Sequence[Node]) -> dict[Node, _Contents]:
        """The members that could be stages, with what they hold."""
        held = {}
        for member in members:
            found = self._contents(member)
            if found is None and _STAGE_NAME.search(name):
                parts = tuple(node for node in member.layers() if not self.is_single(node))
                found = _Contents("", parts, is_plain=False) if len(parts) > 1 else None
            if found is not None:
                held[member] = found
        return held

    def _deeper(self, name: str, nodes: Sequence[Node]) -> tuple[Node, ...]:
        """What is inside the blocks of stages, if most of those look like stages themselves."""
        held = self._held(name, [node for node in nodes if self._stack(node) is None])
        held = {n: found for n, found in held.items() if _may_name_blocks(found.name)}
        if 2 * len(held) <= len(nodes) or self._verdict(name, nodes, held) is not _Members.STAGES:
            return ()
        return self._opened(name, nodes, held)[0]

    def _verdict(self, name: str, members: Sequence[Node], held: dict[Node, _Contents]) -> _Members:
        if not held:
            return _Members.BLOCKS
        contents = list(held.values())
        if any(map(self._stack, members)):
            return self._verdict_on_stacks(name, members)
        holds_layers = all(found.name and not _is_blocks(found.name) for found in contents)
        if _is_blocks(name) and holds_layers and not any(found.is_plain for found in contents):
            return _Members.BLOCKS  # They are called blocks, and each has parts of several sorts.
        verdict = self._verdict_on_signs(name, members, contents)
        is_plain = all(found.is_plain and not self._has_parts(found) for found in contents)
        return _Members.EITHER if verdict is _Members.STAGES and not is_plain else verdict

    def _verdict_on_stacks(self, name: str, members: Sequence[Node]) -> _Members:
        """For members of which some are stacks themselves."""
        stack = next(filter(self._stack, members))
        listed = (m for m in members if not (self._stack(m) or self.is_single(m)))
        if not all(self._is_layer_of(member, stack) for member in listed):
            return _Members.EITHER
        # Stacks of one length may take turns in a scanned cycle, or be an ensemble's blocks.
        stacks = [found for member in members if (found := self._stack(member))]
        is_even = len(stacks) == len(members) > 1 and len({x.length for x in stacks}) == 1
        is_told = all(x.evidence == "declared" for x in stacks) or _STAGE_NAME.search(name)
        may_be_stages = all(x.counts for x in stacks) or not _is_blocks(name)
        is_told = is_told or (may_be_stages and self._widen(members))
        return _Members.EITHER if is_even and not is_told else _Members.STAGES

    def _verdict_on_signs(
        self, name: str, members: Sequence[Node], held: list[_Contents]
    ) -> _Members:
        nodes = [node for found in held for node in found.nodes]
        is_most = 2 * sum(found.size for found in held) > sum(member.size for member in members)
        are_large = 2 * sum(map(self.is_single, nodes)) < len(nodes)
        is_named = any(BLOCK_NAME.search(found.name) for found in held)
        lengths = {self._length(found) for found in held}
        if lengths == {1} and not (is_named and _STAGE_NAME.search(name)):
            return _Members.BLOCKS
        if _STAGE_NAME.search(name):
            return _Members.STAGES if is_named or (is_most and are_large) else _Members.EITHER
        if len(lengths) > 1 and not are_large:
            # Single layers are the inside of a block, even in a list that is called `block`.
            first = held[0]
            is_plural = first.name.endswith("s") or not first.nodes[0].own.isdigit()
            return _Members.EITHER if is_plural and _is_blocks(first.name) else _Members.BLOCKS
        if len(lengths) > 1 and not is_most:
            has_sign = is_named and any(any(self._repeats(found)) for found in held)
            return _Members.EITHER if has_sign else _Members.BLOCKS
        if not (is_most and are_large):
            return _Members.BLOCKS
        weigh = self._verdict_on_even if len(lengths) == 1 else self._verdict_on_uneven
        return weigh(name, members, held)

    def _verdict_on_uneven(
        self, name: str, members: Sequence[Node], held: list[_Contents]
    ) -> _Members:
        """Stages differ in depth, and the blocks of a run seldom do."""
        repeats = [
            alike for found in held if self._length(found) > 1 for alike in self._repeats(found)
        ]
        says_stages = _is_blocks(held[0].name)
        has_sign = says_stages or all(repeats) or (any(repeats) and self._widen(members))
        names_agree = not _is_blocks(name) or _may_name_blocks(held[0].name)
        return _Members.STAGES if has_sign and names_agree else _Members.EITHER

    def _verdict_on_even(
        self, name: str, members: Sequence[Node], held: list[_Contents]
    ) -> _Members:
        """For members that all hold the same number of modules."""
        inner, widen = held[0].name, self._widen(members)
        repeats = [alike for found in held for alike in self._repeats(found)]
        says_stages = _is_blocks(inner) and not _is_blocks(name)
        if not all(repeats):  # Such as an attention and an MLP.
            has_sign = says_stages or inner.endswith("blocks") or (widen and any(repeats))
            return _Members.EITHER if has_sign else _Members.BLOCKS
        if says_stages or not inner or len(members) == 1:
            return _Members.STAGES
        if not BLOCK_NAME.search(inner):
            return _Members.EITHER if widen and not _is_blocks(name) else _Members.BLOCKS
        if not _is_blocks(name):
            return _Members.STAGES if widen else _Members.EITHER
        has_modules = sum(not self.is_single(part) for part in held[0].nodes[0].layers()) > 1
        return _Members.EITHER if widen or has_modules else _Members.BLOCKS

    def _opened(
        self, name: str, members: Sequence[Node], held: dict[Node, _Contents]
    ) -> tuple[tuple[Node, ...], set[Node]]:
        """All that may be a block if `members` are stages, and those of them that may not be."""
        nodes: list[Node] = []
        unsure: set[Node] = set()
        stack = next(filter(self._stack, members), None)
        for member in members:
            if (found := held.get(member)) is None:
                if not self.is_single(member):
                    nodes.append(member)
                    if not (stack and self._is_layer_of(member, stack)):
                        unsure.add(member)
                continue
            inside = found.nodes
            if all(map(self.is_single, inside)):
                names = (name, found.name, *(node.own for node in shared_chain(inside[0])))
                if not any(_is_blocks(text) or _STAGE_NAME.search(text) for text in names):
                    unsure.update(inside)
            else:
                if not found.name:
                    # A convolution with its norm, ahead of larger members, is a downsampling.
                    inside = tuple(itertools.dropwhile(self.is_single, inside))
                unsure.update(filter(self.is_single, inside))
            nodes += inside
        return tuple(nodes), unsure

    def _has_parts(self, held: _Contents) -> bool:
        """Whether single layers recur between larger members, as if blocks had been unpacked."""
        stretches = [single for single, _ in itertools.groupby(map(self.is_single, held.nodes))]
        return stretches.count(True) > 1

    def _find_contents(self, member: Node) -> _Contents | None:
        found = sorted(self._sequences(member, 0), key=lambda held: -held.size)
        if not found:
            return None
        best = found[0]
        larger = [node for node in best.nodes if not self.is_single(node)]
        if not best.name and (wrapped := list(filter(self._wraps_blocks, larger))):
            inside = self._contents(wrapped[0]) if len(larger) == 1 else None
            return inside or best._replace(is_plain=False)
        # A stage may keep its first block apart from the rest, as a scan requires.
        others = [n for n in member.layers() if not _PART_NAME.search(n.own)]
        others = [n for n in others if self._are_alike(n, best.nodes[-1])]
        others += (node for held in found[1:] for node in held.nodes)
        used = {above for node in best.nodes for above in node.lineage()}
        is_alone = all(node in used or self.is_single(node) for node in others)
        return best._replace(is_plain=best.is_plain and is_alone)

    def _wraps_blocks(self, node: Node) -> bool:
        held = None if self._stack(node) else self._contents(node)
        return bool(held and _is_blocks(held.name) and not any(map(self.is_single, held.nodes)))

    def _sequences(self, node: Node, depth: int) -> Iterator[_Contents]:
        """The stacks, lists and families of modules in `node`, which is `depth` below a member."""
        is_plain = depth < 2
        if stack := self._stack(node):
            is_named = not depth or BLOCK_NAME.search(node.own) or _STAGE_NAME.search(node.own)
            if is_named and (node.layers() or stack.evidence == "declared"):
                yield _Contents(node.own, (node,), is_plain)
            return
        taken: set[Node] = set()
        for stem in node.families:
            name = stem or (node.own if depth else "")
            # Further down, only a name shows that they are the member's blocks.
            is_near = depth == 0 or (depth == 1 and not stem)
            if (is_near or BLOCK_NAME.search(name)) and (found := _modules(node, stem)):
                taken.update(found)
                yield _Contents(name, found, is_plain)
        for child in node.layers():
            if child not in taken and not _PART_NAME.search(child.own):
                yield from self._sequences(child, depth + 1)

    def _length(self, held: _Contents) -> int:
        stack = self._stack(held.nodes[0])
        return stack.length if stack else len(held.nodes)

    def _repeats(self, held: _Contents) -> list[bool]:
        """For each of its members, whether another one nearby has mostly the same arrays."""
        if self._stack(held.nodes[0]):
            return [True]
        nodes = held.nodes
        return [
            any(self._are_alike(node, n) for n in nodes[max(i - 2, 0) : i + 3] if n is not node)
            for i, node in enumerate(nodes)
        ]

    def _widen(self, members: Sequence[Node]) -> bool:
        """Whether most have other widths than the one before, as stages do and blocks do not."""
        changes = [a != b for a, b in itertools.pairwise(map(self._widths, members))]
        return 2 * sum(changes) > len(changes)

    def _widths(self, node: Node) -> frozenset[int]:
        return frozenset(itertools.chain(*self._shapes(node).values()))

    def _are_alike(self, first: Node, second: Node) -> bool:
        names, others = self._shapes(first).keys(), self._shapes(second).keys()
        return 2 * len(names & others) > min(len(names), len(others))

    def _is_layer_of(self, node: Node, stack: Node) -> bool:
        """Whether it looks like one of the stack's layers, stored by itself."""
        shapes, stacked = self._shapes(node), self._shapes(stack)
        ranks = (len(stacked[path]) - len(shapes[path]) for path in shapes.keys() & stacked.keys())
        return self._are_alike(node, stack) and all(extra == 1 for extra in ranks)

    def _read_shapes(self, node: Node) -> dict[Path, tuple[int, ...]]:
        """Of its parameters, by their paths below any wrappers."""
        depth = len(shared_chain(node)[-1].path)
        return {n.path[depth:]: self._view.leaf(n).shape for n in self._view.parameters(node)}


def _modules(parent: Node, stem: str) -> tuple[Node, ...]:
    """The members of a family that are made of layers, if they could be blocks."""
    if stage_of(stem) or _PART_NAME.search(stem):
        return ()
    members = [parent.bare_member(stem), *itertools.chain(*parent.families[stem].values())]
    layers = [node for node in members if node and node.arrays and not node.is_collection]
    layers = list(itertools.dropwhile(lambda node: not node.layers(), layers))
    modules = tuple(node for node in layers if node.layers())
    # A module with a layer after it each time, such as its norm, is only a part of a block.
    return () if 1 < len(modules) <= len(layers) / 2 else modules


def names_blocks(name: str) -> bool:
    """Whether it is a name for blocks or layers, and not for a part of one such as `MlpBlock`."""
    return bool(BLOCK_NAME.search(name)) and not _PART_NAME.search(name)


def _may_name_blocks(name: str) -> bool:
    return not name or bool(BLOCK_NAME.search(name))


def _is_blocks(name: str) -> bool:
    """Whether the name says so plainly. A `layer` is as often a stage, or a part of a block."""
    return bool(re.search("block|unit", name, re.IGNORECASE)) and not _STAGE_NAME.search(name)
