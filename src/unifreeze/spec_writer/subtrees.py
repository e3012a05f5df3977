"""A model's parameters as the tree of things that a selector can step into."""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from unifreeze.spec.syntax import Deep, Name, Role, Step
from unifreeze.view.node import Node, holding_parameters
from unifreeze.view.outline import Outline

Steps = tuple[Step, ...]


class Atom(NamedTuple):
    """The least that a selector takes without a slice: an array, or one layer of a stacked one."""

    node: Node
    layer: int | None
    tags: frozenset[str]
    """The names on its path, and its kinds with an `@` before them."""


@dataclass(eq=False)
class NumberedMembers:
    """The members of a list, family or stack, which brackets after `steps` pick from."""

    steps: Steps
    numbers: Sequence[int]


@dataclass(eq=False)
class Subtree:
    """A subtree, or one layer of a stacked subtree. Its atoms are `start` to `stop`."""

    name: Name | None
    """`None` where only brackets reach it."""
    names: frozenset[str]
    """The names on its path."""
    start: int
    stop: int = 0
    children: "list[Subtree]" = field(default_factory=list)
    membership: tuple[NumberedMembers, int] | None = None


class BlockRun(NamedTuple):
    """A run of blocks, as `@blocks` counts it."""

    siblings: NumberedMembers
    blocks: list[list[Subtree]]
    position: dict[int, int]
    """The block of each atom."""


class Subtrees:
    """Everything under `top`, apart from the siblings of `params` further down."""

    def __init__(self, outline: Outline, top: Node, layered: Collection[int]) -> None:
        """A stack is opened if it holds one of the leaves `layered`."""
        self.outline = outline
        self.atoms: list[Atom] = []
        self._layered = layered
        self._top = top
        self._by_place: dict[tuple[Node, int | None], Subtree] = {}
        self._unsafe = {name for node in top.walk() for name in _unfit_for_patterns(node)}
        self.prefix: Steps = tuple(map(Name.literal, top.path))
        root = top if top.parent else _shortest_root(outline)
        self.root = self._subtree(root, None, frozenset(root.path))

    @functools.cached_property
    def tagged(self) -> dict[str, np.ndarray]:
        """The atoms that have each tag, ascending."""
        found = defaultdict(list)
        for i, atom in enumerate(self.atoms):
            for tag in atom.tags:
                found[tag].append(i)
        return {tag: np.array(atoms) for tag, atoms in found.items()}

    @functools.cached_property
    def runs(self) -> list[BlockRun]:
        runs = self.outline.runs
        found = []
        for run in [] if self._top.parent else runs.under(self._top):
            scopes = (s for s in run.parent.lineage() if runs.main(s) == [run])
            places = [
                [(b.nodes[0], b.layer.position)] if b.layer else [(node, None) for node in b.nodes]
                for b in run.blocks
            ]
            known = all(place in self._by_place for block in places for place in block)
            if known and (scope := next(scopes, None)):
                steps = (*map(Name.literal, scope.path), Role("blocks"))
                siblings = NumberedMembers(steps, range(len(places)))
                blocks = [[self._by_place[place] for place in block] for block in places]
                position = {
                    atom: i
                    for i, block in enumerate(blocks)
                    for subtree in block
                    for atom in range(subtree.start, subtree.stop)
                }
                found.append(BlockRun(siblings, blocks, position))
        return found

    def _subtree(self, node: Node, layer: int | None, above: frozenset[str]) -> Subtree:
        names = above | {node.own, node.name}
        subtree = Subtree(Name.literal(node.name), names, len(self.atoms))
        self._by_place[node, layer] = subtree
        if layer is None and (length := self._layers(node)):
            siblings = NumberedMembers((), range(length))
            for i in range(length):
                subtree.children.append(member := self._subtree(node, i, above))
                member.name, member.membership = None, (siblings, i)
        else:
            if node.leaf is not None and self.outline.view.leaf(node).can_train:
                self.atoms.append(Atom(node, layer, (names - self._unsafe) | self._kinds(node)))
            inside = [n for n in node.children.values() if n.arrays and not n.is_collection]
            subtrees = {child: self._subtree(child, layer, names) for child in inside}
            subtree.children = [child for child in subtrees.values() if child.stop > child.start]
            if subtrees:
                _note_memberships(node, subtrees)
        subtree.stop = len(self.atoms)
        return subtree

    def _layers(self, node: Node) -> int:
        """How many layers the stack at `node` has, if it is to be opened."""
        if not (self._layered and node.children) or "" in node.families:
            return 0
        stack = self.outline.stacks.at(node)
        if stack is None or stack.axis != 0:
            return 0
        return stack.length if any(n.leaf in self._layered for n in node.walk()) else 0

    def _kinds(self, node: Node) -> set[str]:
        kinds = self.outline.kinds
        return {f"@{kind}" for kind in (kinds.of(node), kinds.is_bias(node) and "bias") if kind}


def pattern(tag: str) -> Steps:
    """The steps that select the atoms with this tag."""
    return (Role(tag[1:]),) if tag.startswith("@") else (Deep(), Name.literal(tag))


def _unfit_for_patterns(node: Node) -> list[str]:
    """Names that after `**` would mean a family, wake a sibling of `params`, or read badly."""
    unfit = node.is_collection or node.own != node.name or not node.own.isidentifier()
    return [*node.families, node.own] if unfit else [*node.families]


def _note_memberships(parent: Node, subtrees: dict[Node, Subtree]) -> None:
    for stem, family in parent.families.items():
        members = holding_parameters(family)
        namesake = parent.child(stem) if stem else None
        if namesake is not None and namesake.name != f"{stem}_0":
            continue
        if all(len(nodes) == 1 and nodes[0] in subtrees for nodes in members.values()):
            siblings = NumberedMembers((Name.literal(stem),) if stem else (), list(members))
            for i, [node] in enumerate(members.values()):
                subtrees[node].membership = (siblings, i)


def _shortest_root(outline: Outline) -> Node:
    """The deepest root from which a path cannot be mistaken for one from a root above it."""
    root, *others = outline.view.roots
    taken: set[str] = set()
    for node in others:
        taken |= _first_steps(root)
        if "" in taken or (_first_steps(node) & {"", *taken}) or outline.stacks.at(node):
            break
        root = node
    return root


def _first_steps(node: Node) -> set[str]:
    return {*node.children, *(child.name for child in node.children.values()), *node.families}
