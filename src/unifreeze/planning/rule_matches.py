"""Which leaves and slices each rule matches, and at which rate."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from unifreeze.errors import SpecError
from unifreeze.planning import lint
from unifreeze.planning.block_places import placed
from unifreeze.planning.cursor import Cursor, NoMatch, Refusal
from unifreeze.planning.declared import declared_outline
from unifreeze.planning.match_errors import MatchErrors
from unifreeze.planning.naming import named_exactly, naming_steps
from unifreeze.planning.select import Matcher
from unifreeze.regions.grid import Pick
from unifreeze.regions.intervals import Cuts
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import EVERYTHING, FROZEN, Definition, Name, Role, Rule, Selector
from unifreeze.view.leaf import LeafType
from unifreeze.view.node import Node
from unifreeze.view.view import View

_MOST_NOTES = 20


class RuleMatch(NamedTuple):
    rule: int
    rate: float
    pick: Pick

    @property
    def is_whole(self) -> bool:
        return not any(self.pick)


class RuleMatches:
    """Matches every selector of a spec. Raises one error for all those that fail."""

    def __init__(self, view: View, rules: Rules) -> None:
        self.outline = declared_outline(view, rules)
        self.on: dict[Node, list[RuleMatch]] = defaultdict(list)
        """The matches on each leaf, in the order of the rules."""
        self.spared: set[Node] = set()
        """Leaves that a rule would have taken but for its `except`."""
        self.named: set[Node] = set()
        """Leaves in siblings of `params` that a selector names."""
        self.notes = list(lint.in_text(rules))
        self._taken: dict[int, list[Node]] = {}
        self._view = view
        self._entries = rules.entries
        self._definitions = rules.definitions
        self._errors = MatchErrors(Matcher(self.outline, rules.definitions))
        self.inferences = self._errors.matcher.inferences
        for statement in rules.statements:
            if isinstance(statement, Definition):
                self._errors.leaves(Selector((Role(statement.name, span=statement.span),)))
                for selector in (*statement.selection.selectors, *statement.selection.excepted):
                    self.notes += lint.list_in_brackets(self._errors.matcher, selector)
        for i, rule in enumerate(rules.rules):
            self._add(i, rule, implicit=i == 0 and rules.entries > 0)
        self._errors.raise_any()
        self.notes += self._overruled(rules.rules)
        del self.notes[_MOST_NOTES:]

    def _add(self, i: int, rule: Rule, implicit: bool) -> None:
        hits = [
            hit
            for selector in _excusing_bias(rule.selection.selectors)
            for hit in self._hits(selector, trains=rule.label != FROZEN and not implicit)
            if not implicit or rule.label == FROZEN or self._can_train(hit)
        ]
        if rule.label == FROZEN:
            # What trains only if named needs no freezing, unless an earlier rule has named it.
            # A dict's entries have no order, so there it may yet be named.
            unordered = 0 < i < self._entries
            hits = [
                hit
                for hit in hits
                if unordered or self._view.leaf(hit.node).is_ordinary or hit.node in self.on
            ]
        excepted = self._excepted(rule, hits)
        hits = [hit for hit in hits if not hit.void]
        if rule.decay is not None and hits and not any(hit.place for hit in hits):
            hits = self._placed(hits, rule)
        self.spared.update(hit.node for hit in hits if hit.node in excepted)
        selected = bool(hits)
        hits = [
            hit
            for hit in hits
            if hit.node not in excepted
            or not any(set(cuts) <= set(hit.cuts) for cuts in excepted[hit.node])
        ]
        if selected and not hits and rule.selection.selectors != EVERYTHING.selectors:
            self.notes.append(f"'{rule}' does nothing: its 'except' takes away all it selects.")
        self._taken[i] = [hit.node for hit in hits]
        last: dict[object, int] = {}
        for run, position in filter(None, (hit.place for hit in hits)):
            last[run] = max(position, last.get(run, 0))
        # Where a leaf is hit both in a block and otherwise, the block's rate should come last.
        for hit in sorted(hits, key=lambda hit: hit.place is not None):
            rate = rule.lr
            if rule.decay is not None and hit.place is not None:
                rate *= _power(rule.decay, last[hit.place.run] - hit.place.position)
            match = RuleMatch(i, rate, Pick(hit.cuts, tuple(excepted.get(hit.node, ()))))
            if match.is_whole and i >= self._entries:
                self.on[hit.node].clear()
            self.on[hit.node].append(match)

    def _overruled(self, rules: tuple[Rule, ...]) -> Iterator[str]:
        """Rules written for a language in which the first or the narrowest match wins."""
        standing = {match.rule for matches in self.on.values() for match in matches}
        for i, nodes in self._taken.items():
            rule = rules[i]
            if i in standing or rule.selection == EVERYTHING:
                continue
            winners = (rules[j] for j in sorted({self.on[node][0].rule for node in nodes}))
            other = next((w for w in winners if replace(w, selection=rule.selection) != rule), None)
            if other is not None:
                yield (
                    f"'{rule}' does nothing: the last rule that matches wins, and '{other}' comes "
                    "after it. Put the general rule first and the exception last."
                )

    def _hits(self, selector: Selector, trains: bool) -> list[Cursor]:
        hits = self._errors.leaves(selector)
        self.notes += lint.shallow_star(self._errors.matcher, selector, len(hits))
        self.notes += lint.list_in_brackets(self._errors.matcher, selector) if hits else ()
        self.named.update(hit.node for hit in hits if hit.named)
        if not trains:
            leaves = ((hit, self._view.leaf(hit.node)) for hit in hits)
            return [hit for hit, leaf in leaves if leaf.is_ordinary or leaf.trains_if_named]
        exact = named_exactly(self._errors.matcher, selector, hits, self._definitions)
        found = [hit for hit in hits if hit.node in exact or self._can_train(hit)]
        if hits and not found:
            problem = f"'{selector}' matches only leaves that cannot train"
            self._errors.add(problem, selector.span, self._why_not([hit.node for hit in hits]))
        return found

    def _can_train(self, hit: Cursor) -> bool:
        leaf_type = self._view.leaf(hit.node).type
        return leaf_type is LeafType.PARAMETER or (leaf_type is LeafType.EXTRA and hit.named)

    def _why_not(self, nodes: list[Node]) -> str:
        """Why the first of `nodes` cannot train, or the first that naming it would help."""
        node = next((n for n in nodes if self._view.leaf(n).trains_if_named), nodes[0])
        leaf = self._view.leaf(node)
        fixed = "is marked as fixed" if leaf.info.trains is False else f"has dtype {leaf.dtype}"
        reason = {
            LeafType.STATE: "is state, to judge by its name"
            if leaf.trains_if_named
            else "is state",
            LeafType.FIXED: fixed,
            LeafType.WRAPPED: "is marked as fixed by the wrapper around it",
            LeafType.QUANTISED: "is part of a quantised weight",
            LeafType.SETTING: "is not an array of numbers",
            LeafType.EXTRA: "is beside 'params', so a selector must start with its name",
        }[leaf.type]
        if not leaf.trains_if_named:
            return f"'{node}' {reason}."
        name = Selector(naming_steps(node))
        return f"'{name}' {reason}. To train it all the same, name it exactly: 'train {name}'."

    def _excepted(self, rule: Rule, hits: list[Cursor]) -> dict[Node, list[Cuts]]:
        excepted: dict[Node, list[Cuts]] = defaultdict(list)
        selected = {hit.node for hit in hits}
        for selector in rule.selection.excepted:
            found = self._hits(_optional_bias(selector), trains=False)
            for hit in found:
                if not hit.void:
                    excepted[hit.node].append(hit.cuts)
            is_path = all(isinstance(step, Name) for step in selector.steps)
            if is_path and found and selected and selected.isdisjoint(hit.node for hit in found):
                self.notes.append(
                    f"in '{rule}', '{selector}' takes nothing away: like every selector it starts "
                    f"from the top of the model. For that name at any depth, write '**.{selector}'."
                )
        return excepted

    def _placed(self, hits: list[Cursor], rule: Rule) -> list[Cursor]:
        try:
            return placed(self._errors.matcher, hits)
        except (NoMatch, Refusal) as failure:
            self._errors.report(rule.selection.selectors[0], failure)
            return []


def _optional_bias(selector: Selector) -> Selector:
    return replace(selector, optional=True) if selector.steps == (Role("bias"),) else selector


def _excusing_bias(selectors: tuple[Selector, ...]) -> tuple[Selector, ...]:
    """Many models have no biases, so beside another selector `@bias` may match nothing."""
    return tuple(map(_optional_bias, selectors)) if len(set(selectors)) > 1 else selectors


def _power(factor: float, distance: int) -> float:
    try:
        return factor**distance
    except OverflowError:
        raise SpecError(f"decay {factor} overflows at a distance of {distance} blocks") from None
