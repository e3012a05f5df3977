"""Which leaves and slices each rule and `set` line matches, and at which depth."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from unifreeze.errors import SpecError
from unifreeze.planning import lint
from unifreeze.planning.block_places import placed
from unifreeze.planning.cursor import Cursor, NoMatch, Refusal
from unifreeze.planning.declared import declared_outline
from unifreeze.planning.depths import with_depths
from unifreeze.planning.match_errors import MatchErrors
from unifreeze.planning.matrices import Matrices
from unifreeze.planning.naming import ends_in_own_name, named_exactly, naming_steps
from unifreeze.planning.pieces import ChangeMatch, RuleMatch, default_label, pieces_of
from unifreeze.planning.select import Matcher
from unifreeze.regions.grid import Pick
from unifreeze.regions.intervals import Cuts
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import EVERYTHING, FROZEN, Change, Definition, Name, Role, Rule, Selector
from unifreeze.text import abridged
from unifreeze.view.leaf import LeafType
from unifreeze.view.node import Node
from unifreeze.view.view import View

T = TypeVar("T")


class RuleMatches:
    """Matches every selector of a spec. Raises one error for all those that fail."""

    def __init__(self, view: View, rules: Rules) -> None:
        self.outline = declared_outline(view, rules)
        self.on: dict[Node, list[RuleMatch]] = defaultdict(list)
        """The matches on each leaf, in the order of the rules."""
        self.changes: dict[Node, list[ChangeMatch]] = defaultdict(list)
        """The same for the `set` lines."""
        self.taken: list[list[tuple[Node, Pick]]] = []
        """For each rule, all that it matches, whether or not it wins there."""
        self.spared: set[Node] = set()
        """Leaves that a rule would have taken but for its `except`."""
        self.named: set[Node] = set()
        """Leaves in siblings of `params` that a selector names."""
        self.notes = list(lint.in_text(rules))
        self._view = view
        self._rules = rules
        self._errors = MatchErrors(Matcher(self.outline, rules.definitions))
        self.inferences = self._errors.matcher.inferences
        for statement in rules.statements:
            if isinstance(statement, Definition):
                self._errors.leaves(Selector((Role(statement.name, span=statement.span),)))
                for selector in (*statement.selection.selectors, *statement.selection.excepted):
                    self.notes += lint.list_in_brackets(self._errors.matcher, selector)
        positions = itertools.count()
        for statement in rules.statements:
            if isinstance(statement, Rule):
                self._add_rule(len(self.taken), statement)
            elif isinstance(statement, Change):
                self._add_change(next(positions), statement)
        self._errors.raise_any()

    def _add_rule(self, i: int, rule: Rule) -> None:
        entries = self._rules.entries
        implicit = i == 0 and entries > 0
        hits = [
            hit
            for selector in _excusing_bias(rule.selection.selectors)
            for hit in (
                self._matrices(selector, rule)
                if rule.lora
                else self._hits(selector, trains=rule.label != FROZEN and not implicit)
            )
            if not implicit or rule.label == FROZEN or self._can_train(hit)
        ]
        if rule.label == FROZEN:
            # What trains only if named needs no freezing, unless an earlier rule has named it.
            # A dict's entries have no order, so there it may yet be named.
            unordered = 0 < i < entries
            hits = [
                hit
                for hit in hits
                if unordered or self._view.leaf(hit.node).is_ordinary or hit.node in self.on
            ]
        excepted = self._excepted(rule, hits)
        hits = [hit for hit in hits if not hit.void]
        if rule.decay is not None and hits and not any(hit.place for hit in hits):
            hits = self._reporting(rule, placed, hits)
        self.spared.update(hit.node for hit in hits if hit.node in excepted)
        hits = self._without(excepted, hits, rule)
        self.taken.append([])
        for hit, factor in self._with_depth_factors(hits, rule):
            match = RuleMatch(i, factor, Pick(hit.cuts, tuple(excepted.get(hit.node, ()))))
            if match.is_whole and i >= entries:
                self.on[hit.node].clear()
            self.on[hit.node].append(match)
            self.taken[i].append((hit.node, match.pick))

    def _with_depth_factors(self, hits: list[Cursor], rule: Rule) -> list[tuple[Cursor, float]]:
        if rule.layerwise is not None and hits:
            depths = self._reporting(rule, with_depths, hits)
            return [(hit, _power(rule.layerwise, depth)) for hit, depth in depths]
        last: dict[object, int] = {}
        for run, position in filter(None, (hit.place for hit in hits)):
            last[run] = max(position, last.get(run, 0))

        def factor(hit: Cursor) -> float:
            if rule.decay is None or hit.place is None:
                return 1.0
            return _power(rule.decay, last[hit.place.run] - hit.place.position)

        # Where a leaf is hit both in a block and otherwise, the block's rate should come last.
        return [(hit, factor(hit)) for hit in sorted(hits, key=lambda hit: hit.place is not None)]

    def _add_change(self, i: int, change: Change) -> None:
        selectors = _excusing_bias(change.selection.selectors)
        hits = [hit for selector in selectors for hit in self._leaves(selector)]
        excepted = self._excepted(change, hits)
        picks: dict[Node, list[Pick]] = defaultdict(list)
        for hit in self._without(excepted, [hit for hit in hits if not hit.void], change):
            picks[hit.node].append(Pick(hit.cuts, tuple(excepted.get(hit.node, ()))))
        for node, found in picks.items():
            match = ChangeMatch(i, len(self.taken), change.label, change.lr, tuple(found))
            self.changes[node].append(match)
        # After another error it is not known what trains here.
        is_checked = picks and not (change.may_reach_nothing or self._errors.has_any)
        if is_checked and not any(map(self._last_change_applies, picks)):
            self._errors.add(
                f"'{change}' reaches nothing that trains",
                change.span,
                f"It changes only what the rules before it train, and '{next(iter(picks))}' does "
                "not train there. Move it down, or write 'train' in place of 'set'. If that is "
                "meant, write 'set?'.",
            )

    def _last_change_applies(self, node: Node) -> bool:
        """Whether it takes anything that the rules so far train, under any path of a tie."""
        leaf, change = self._view.leaf(node), self.changes[node][-1]
        default = default_label(self._rules, leaf)
        return any(
            piece.changes
            for path in self._view.paths_of(node)
            for piece in pieces_of(
                self._rules, leaf.shape, default, tuple(self.on.get(path, ())), (change,)
            )
        )

    def _without(
        self, excepted: dict[Node, list[Cuts]], hits: list[Cursor], line: Rule | Change
    ) -> list[Cursor]:
        """The hits that are not wholly excepted."""
        left = [
            hit
            for hit in hits
            if not any(set(cuts) <= set(hit.cuts) for cuts in excepted.get(hit.node, ()))
        ]
        if hits and not left and line.selection.selectors != EVERYTHING.selectors:
            self.notes.append(f"'{line}' does nothing: its 'except' takes away all it selects.")
        return left

    def _leaves(self, selector: Selector) -> list[Cursor]:
        hits = self._errors.leaves(selector)
        self.notes += lint.shallow_star(self._errors.matcher, selector, len(hits))
        self.notes += lint.list_in_brackets(self._errors.matcher, selector) if hits else ()
        return hits

    def _hits(self, selector: Selector, trains: bool) -> list[Cursor]:
        hits = self._leaves(selector)
        self.named.update(hit.node for hit in hits if hit.named)
        if not trains:
            leaves = ((hit, self._view.leaf(hit.node)) for hit in hits)
            return [hit for hit, leaf in leaves if leaf.is_ordinary or leaf.trains_if_named]
        exact = named_exactly(self._errors.matcher, selector, hits, self._rules.definitions)
        found = [hit for hit in hits if hit.node in exact or self._can_train(hit)]
        if hits and not found:
            problem = f"'{selector}' matches only leaves that cannot train"
            self._errors.add(problem, selector.span, self._why_not([hit.node for hit in hits]))
        return found

    def _matrices(self, selector: Selector, rule: Rule) -> list[Cursor]:
        """What a `lora` rule takes of the selector's hits. An array of no kind must be named."""
        matrices, hits = Matrices(self.outline), self._hits(selector, trains=True)
        possible = [hit for hit in hits if matrices.could_be_one(hit.node)]
        unknown = {
            hit.node: None
            for hit in possible
            if not matrices.is_one(hit.node)
            and not ends_in_own_name(selector, hit.node, self._rules.definitions)
        }
        found = [hit for hit in possible if hit.node not in unknown]
        example = next(iter(unknown), None)
        advice = f"To adapt such an array, end a selector in its name, as in '{example}'."
        if example and example.own == "lora_a":
            advice += " If this is the trainable half, pass the whole model, or a plan of it."
        if hits and not (found or selector.optional):
            self._errors.add(
                f"'{selector}' matches no weight of a linear layer, a convolution or a table, and "
                "'lora' adapts only those",
                selector.span,
                advice if unknown else "Train biases and norms in a rule without 'lora'.",
            )
        elif unknown and rule.label != FROZEN:
            excepted = {hit.node for x in rule.selection.excepted for hit in self._leaves(x)}
            if paths := [f"'{node}'" for node in unknown if node not in excepted]:
                self.notes.append(
                    f"'{rule}' leaves out {abridged(paths, 3)}: nothing says that a layer "
                    f"multiplies by it. {advice} If this is meant, name it after 'except'."
                )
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

    def _excepted(self, rule: Rule | Change, hits: list[Cursor]) -> dict[Node, list[Cuts]]:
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

    def _reporting(
        self, rule: Rule, find: Callable[[Matcher, list[Cursor]], list[T]], hits: list[Cursor]
    ) -> list[T]:
        """What `find` gives. If it fails, that is an error of the rule."""
        try:
            return find(self._errors.matcher, hits)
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
        raise SpecError(f"the factor {factor} overflows over {distance} blocks") from None
