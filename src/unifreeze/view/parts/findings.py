"""What a search for one role has found in a model, and what it could not decide."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from unifreeze.view.excerpt import Excerpt, module_of, whole_nodes
from unifreeze.view.node import Node


class Doubt(NamedTuple):
    nodes: Sequence[Node]
    """What may or may not belong to the role."""
    cause: str


@dataclass
class Findings:
    """Fill the two lists first, and ask afterwards."""

    found: list[Node] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)

    def covers(self, scope: Node) -> bool:
        """Whether all of `scope` belongs to the role."""
        return all(node in self._covered for node in whole_nodes(scope))

    def within(self, scope: Node) -> list[Node]:
        found = [self.found[i] for i in self._found_under.get(module_of(scope), ())]
        if not isinstance(scope, Excerpt):
            return found
        inside = set(scope.walk())
        return [node for node in found if inside.issuperset(whole_nodes(node))]

    def doubt_about(self, scope: Node) -> Doubt | None:
        """The first doubt about something in `scope`, or about something that holds it."""
        about = (self._doubts_at.get(node) for node in whole_nodes(scope))
        return next(filter(None, about), None)

    @functools.cached_property
    def _covered(self) -> set[Node]:
        return {node for found in self.found for node in found.walk()}

    @functools.cached_property
    def _found_under(self) -> dict[Node, list[int]]:
        under = defaultdict(list)
        for i, found in enumerate(self.found):
            for above in _up_from(module_of(found)):
                under[above].append(i)
        return under

    @functools.cached_property
    def _doubts_at(self) -> dict[Node, Doubt]:
        return {
            related: doubt
            for doubt in reversed(self.doubts)
            for node in doubt.nodes
            for related in (*_up_from(node), *node.walk())
        }


def _up_from(node: Node) -> Iterable[Node]:
    """What is in a sibling of `params` counts only for a selector that has named the sibling."""
    for above in reversed(node.lineage()):
        yield above
        if above.is_collection:
            return
