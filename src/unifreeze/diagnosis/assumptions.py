"""What a spec takes for granted about the way in which a model runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from unifreeze.planning.block_places import placed
from unifreeze.planning.brackets import Members
from unifreeze.planning.cursor import Cursor, NoMatch, Refusal
from unifreeze.planning.plan import Plan
from unifreeze.planning.select import Matcher
from unifreeze.spec.syntax import (
    FROZEN,
    Bound,
    Change,
    Choice,
    Index,
    Positions,
    Role,
    Rule,
    Selection,
    Selector,
    Slice,
    Step,
    brief,
)
from unifreeze.view.node import Node

Steps = tuple[Step, ...]
Blocks = dict[int, list[Cursor]]
"""The blocks of one run, by their positions."""

_ALL = Index((Slice(),))
_BLOCKS, _HEAD = Role("blocks"), Role("head")


class Count(NamedTuple):
    """Blocks that the spec tells apart by their order."""

    words: str
    """What counts them."""
    blocks: list[list[Cursor]]
    ranks: list[int]
    """Blocks of one rank are treated alike, so their order does not matter."""
    is_by_number: bool = False
    """Whether the spec counts back over the model's own numbers, and then rank 1 trains.

    Some models number their blocks from the output. To freeze those that run first is then the
    usual recipe, and no sign of a mistake.
    """
    gives_rates: bool = True
    by_role: str = ""
    """If it counts without `@blocks`, what to write so that it counts with that."""

    def is_upset_by(self, early: int, late: int) -> bool:
        """Whether it matters that the block counted `late` runs before the one counted `early`."""
        first, second = self.ranks[early], self.ranks[late]
        return first < second if self.is_by_number else first != second


class Head(NamedTuple):
    """The leaves of an `@head`, which should be at the end of `scope`."""

    leaves: list[Cursor]
    scope: Node
    is_declared: bool


class Assumptions:
    """Those of all the rules and `set` lines, and of the definitions that they use."""

    def __init__(self, plan: Plan) -> None:
        self.counts: list[Count] = []
        self.heads: list[Head] = []
        self._matcher = Matcher(plan.outline, plan.rules.definitions)
        self._definitions = plan.rules.definitions
        self._followed: set[tuple[Role, bool, bool]] = set()
        defined = self._nodes((_BLOCKS, _ALL)) if self._matcher.defines(_BLOCKS) else []
        self.defined_blocks = [x for run in _runs(defined).values() for x in run.values()]
        for line in plan.rules.statements:
            if isinstance(line, Rule | Change):
                decays = isinstance(line, Rule) and line.decay not in (None, 1)
                self._add_selection(line.selection, line.label != FROZEN, decays)
            if isinstance(line, Rule):
                self._add_depths(line)

    def _add_selection(self, selection: Selection, trains: bool, decays: bool) -> None:
        for selector in selection.selectors:
            self._add_steps((), selector.steps, trains, decays)
        for selector in selection.excepted:
            self._add_steps((), selector.steps, not trains, False)

    def _add_steps(self, before: Steps, steps: Steps, trains: bool, decays: bool) -> None:
        for step in steps:
            if isinstance(step, Index):
                self._add_brackets((*before, step), step, trains, decays)
                decays = False  # It counts by the first brackets.
            elif isinstance(step, Choice):
                for option in step.options:
                    self._add_steps(before, option, trains, decays)
            elif isinstance(step, Role) and step != _BLOCKS:
                self._add_role(before, step, trains, decays)
            before = (*before, step)

    def _add_role(self, before: Steps, role: Role, trains: bool, decays: bool) -> None:
        if role == _HEAD:
            self._add_head(before)
        if role.name in self._definitions and (role, trains, decays) not in self._followed:
            self._followed.add((role, trains, decays))
            self._add_selection(self._definitions[role.name], trains, decays)

    def _add_brackets(self, steps: Steps, index: Index, trains: bool, decays: bool) -> None:
        has_role = steps[-2:-1] == (_BLOCKS,)
        is_by_number = not (decays or has_role)
        if is_by_number and not _counts_back(index):
            return
        picked, own = _runs(self._nodes(steps)), f"'{brief(Selector(steps))}'"
        words = own + " with 'decay'" * decays
        by_role = "" if has_role else f"'{brief(Selector((_BLOCKS, index)))}' for {own}"
        for run, blocks in _runs(self._nodes((*steps[:-1], _ALL))).items():
            taken = picked.get(run, {})
            ranks = [(i + 1) * (i in taken) if decays else (i in taken) == trains for i in blocks]
            count = Count(words, list(blocks.values()), ranks, is_by_number, decays, by_role)
            self.counts.append(count)

    def _add_depths(self, rule: Rule) -> None:
        """For `layerwise`, and for `decay` in a rule that has no brackets to count its blocks."""
        if rule.decay in (None, 1) and rule.layerwise in (None, 1):
            return
        hits = [hit for x in rule.selection.selectors for hit in self._leaves(x.steps)]
        selected = {hit.node for hit in hits}
        if rule.layerwise is not None:
            word, cursors = "'layerwise'", self._nodes((_BLOCKS, _ALL))
            self._add_head(())
        elif hits and not any(hit.place for hit in hits):
            word, cursors = "'decay'", self._blocks_around(hits)
        else:
            return
        for blocks in _runs(cursors).values():
            ranks = [
                (i + 1) * any(not selected.isdisjoint(x.node.leaves()) for x in block)
                for i, block in blocks.items()
            ]
            self.counts.append(Count(word, list(blocks.values()), ranks))

    def _blocks_around(self, hits: list[Cursor]) -> list[Cursor]:
        """The whole blocks that `decay` counts: the spec's own if they hold a hit, or a run."""
        selected = {hit.node for hit in hits}
        defined = [cursor for block in self.defined_blocks for cursor in block]
        if any(not selected.isdisjoint(cursor.node.leaves()) for cursor in defined):
            return defined
        inferring = Matcher(self._matcher.outline, {})
        placed(inferring, hits)
        [run] = inferring.inferences.runs.values()
        return Members(str(run), run.parent, run.blocks).every(Cursor(run.parent))

    def _add_head(self, before: Steps) -> None:
        leaves = self._leaves((*before, _HEAD))
        scopes = (
            [x.node for x in self._nodes(before)] if before else [self._matcher.outline.view.root]
        )
        for scope in dict.fromkeys(scopes):
            if own := [leaf for leaf in leaves if scope in leaf.node.lineage()]:
                head = Head(own, scope, self._matcher.defines(_HEAD))
                self.heads += [head] if head not in self.heads else []

    def _nodes(self, steps: Steps) -> list[Cursor]:
        """Part of a selector may fail alone, as one of several options may."""
        try:
            return [cursor for cursor in self._matcher.nodes(Selector(steps)) if not cursor.void]
        except (NoMatch, Refusal):
            return []

    def _leaves(self, steps: Steps) -> list[Cursor]:
        return [x.to(leaf) for x in self._nodes(steps) for leaf in x.node.leaves()]


def _runs(cursors: Iterable[Cursor]) -> dict[object, Blocks]:
    """The blocks that the last brackets have picked, for each run that they count."""
    runs: dict[object, Blocks] = defaultdict(lambda: defaultdict(list))
    for cursor in cursors:
        if cursor.place:
            *outer, last = cursor.place, *cursor.inner_places
            runs[*outer, last.run][last.position].append(cursor)
    return {run: dict(sorted(blocks.items())) for run, blocks in runs.items()}


def _counts_back(index: Index) -> bool:
    return any(bound.from_end for bound in _bounds(index))


def _bounds(index: Index) -> Iterator[Bound]:
    for item in index.items:
        if isinstance(item, Positions):
            yield from item.bounds
        else:
            yield from filter(None, (item.start, item.stop)) if isinstance(item, Slice) else [item]
