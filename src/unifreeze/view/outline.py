"""Everything that is inferred about a model's structure, in one place."""

from collections.abc import Mapping

from unifreeze.view.blocks import RunFinder
from unifreeze.view.head import head_candidates
from unifreeze.view.kinds import Kinds
from unifreeze.view.node import Node
from unifreeze.view.stacks import Stack, Stacks
from unifreeze.view.view import View


class Outline:
    def __init__(self, view: View, declared: Mapping[Node, Stack] | None = None) -> None:
        self.view = view
        self.stacks = Stacks(view, declared)
        self.kinds = Kinds(self.stacks)
        self.runs = RunFinder(self.stacks, self.kinds)

    def heads(self, scope: Node) -> list[Node]:
        return head_candidates(scope, self.view, self.kinds, self.runs)
