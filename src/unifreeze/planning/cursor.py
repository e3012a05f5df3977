"""Where a selector stands after some of its steps, and the ways in which a step can fail."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from unifreeze.regions.intervals import Cuts
from unifreeze.spec.syntax import Selector, Step
from unifreeze.view.blocks import Block
from unifreeze.view.excerpt import Excerpt, whole_nodes
from unifreeze.view.node import Family, Node

T = TypeVar("T")


class BlockPosition(NamedTuple):
    """A position in a run of blocks, which `decay` counts from."""

    run: Hashable
    position: int


class Cursor(NamedTuple):
    node: Node
    cuts: Cuts = ()
    place: BlockPosition | None = None
    stem: str | None = None
    """If set, the cursor means this family of the node's children, and not the node."""
    named: bool = False
    """Whether the selector has named the sibling of `params` that the node is in."""
    by_kind: bool = False
    """Whether this leaf stands for its layer, so that a next step picks among the leaves."""
    void: bool = False
    """An empty slice goes on with void cursors, so a typo after it is still found."""
    inner_places: tuple[BlockPosition, ...] = ()
    """The positions that later brackets have picked, within `place`."""

    @property
    def family(self) -> Family:
        return self.node.families.get(self.stem or "", {})

    @property
    def indexed_axes(self) -> tuple[int, ...]:
        """The axes that brackets have taken so far."""
        return tuple(axis for axis, _ in self.cuts)

    def to(self, node: Node, *, naming: bool = False) -> "Cursor":
        named = self.named or (naming and node.is_collection)
        return Cursor(node, self.cuts, self.place, None, named, False, self.void, self.inner_places)

    def into(
        self, block: Block, place: BlockPosition | None, *, void: bool = False
    ) -> "list[Cursor]":
        cuts = tuple(dict.fromkeys(self.cuts + block.layer.cuts)) if block.layer else self.cuts
        inner = (*self.inner_places, place) if self.place and place else self.inner_places
        return [
            Cursor(
                node, cuts, self.place or place, None, self.named, False, self.void or void, inner
            )
            for node in block.nodes
        ]


class Refusal(Exception):
    """A step cannot be taken. With `missing`, only because what it asks for is not there."""

    def __init__(self, step: Step, problem: str, advice: str, *, missing: bool = False) -> None:
        self.step, self.problem, self.advice, self.missing = step, problem, advice, missing


class NoMatch(Exception):
    """No child of the nodes `under` answers to `step`."""

    def __init__(self, step: Step, under: list[Node]) -> None:
        self.step, self.under = step, list(dict.fromkeys(under))
        self.selector: Selector | None = None
        """The selector that the step is in, if that is in a role's definition."""


def any_of(options: Iterable[T], attempt: Callable[[T], list[Cursor]]) -> list[Cursor]:
    """What the options give. One that finds nothing there fails only if all do."""
    found: list[Cursor] = []
    failures: list[NoMatch | Refusal] = []
    for option in options:
        try:
            found += attempt(option)
        except (NoMatch, Refusal) as failure:
            if isinstance(failure, Refusal) and not failure.missing:
                raise
            failures.append(failure)
    if failures and not found:
        raise failures[0]
    return found


def unique(cursors: Iterable[Cursor]) -> list[Cursor]:
    return list(dict.fromkeys(cursors))


def descendants(cursors: list[Cursor]) -> list[Cursor]:
    return [
        found
        for cursor in outermost(cursors)
        for found in ([cursor] if cursor.by_kind else map(cursor.to, cursor.node.walk()))
    ]


def outermost(cursors: list[Cursor]) -> list[Cursor]:
    """The cursors that are not inside another with the same cuts."""
    present = set(cursors)
    return [
        cursor
        for cursor in cursors
        if not any(cursor.to(above) in present for above in cursor.node.lineage()[:-1])
    ]


def narrow(cursors: list[Cursor], scope: Cursor) -> list[Cursor]:
    """The parts of `cursors` that lie within `scope`."""
    if isinstance(scope.node, Excerpt):
        return [x for node in whole_nodes(scope.node) for x in narrow(cursors, scope.to(node))]
    above = set(scope.node.lineage())
    # Where the scope is only a part of an excerpt's module, the excerpt counts node by node.
    cursors = [
        cursor._replace(node=node)
        for cursor in cursors
        for node in (
            whole_nodes(cursor.node)
            if cursor.node.parent in above and cursor.node.parent is not scope.node
            else [cursor.node]
        )
    ]
    return [
        cursor._replace(
            node=scope.node if cursor.node in above else cursor.node,
            cuts=tuple(dict.fromkeys(scope.cuts + cursor.cuts)),
            place=scope.place or cursor.place,
            named=scope.named or cursor.named,
            void=scope.void or cursor.void,
        )
        for cursor in cursors
        if cursor.node in above or scope.node in cursor.node.lineage()
    ]
