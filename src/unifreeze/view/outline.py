"""Everything that is inferred about a model's structure, in one place."""

import functools
from collections.abc import Mapping

from unifreeze.view.blocks import RunFinder
from unifreeze.view.head import HeadFinder, Heads
from unifreeze.view.kinds import Kinds
from unifreeze.view.node import Node
from unifreeze.view.parts.finder import Parts
from unifreeze.view.parts.findings import Findings
from unifreeze.view.stacks import Stack, Stacks
from unifreeze.view.view import View


class Outline:
    def __init__(self, view: View, declared: Mapping[Node, Stack] | None = None) -> None:
        self.view = view
        self.stacks = Stacks(view, declared)
        self.kinds = Kinds(self.stacks)
        self.runs = RunFinder(self.stacks, self.kinds)

    @functools.cached_property
    def parts(self) -> Mapping[str, Findings]:
        """By role. The whole model is read, so that a part is the same in every scope."""
        read = Parts(self.stacks, self.kinds)
        mixtures = read.mixtures
        # These are stacks of excerpts, which only the roles lead to.
        self.stacks.declared = {**self.stacks.declared, **mixtures.bare_stacks}
        return {**read.findings, "experts": mixtures.experts, "router": mixtures.routers}

    def head(self, scope: Node) -> Heads:
        return HeadFinder(scope, self.view, self.kinds, self.runs).find()

    def heads(self, scope: Node) -> list[Node]:
        """The layers that could be the head, or none if it could as well be missing."""
        found = self.head(scope)
        return [] if found.may_be_inner else found.layers
