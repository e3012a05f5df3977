"""From the matches of a spec to the pieces of every leaf, with ties and dicts checked."""

import functools

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.planning.pieces import (
    ChangeMatch,
    Pieces,
    RuleMatch,
    are_treated_alike,
    default_label,
    pieces_of,
)
from unifreeze.planning.rule_matches import RuleMatches
from unifreeze.regions.grid import Grid
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import EVERYTHING, FROZEN, Rule
from unifreeze.view.leaf import Leaf
from unifreeze.view.node import Node


def resolve(matches: RuleMatches, rules: Rules) -> tuple[Pieces, ...]:
    """The pieces of every leaf. State has none unless a rule names it, and fixed leaves never."""
    view = matches.outline.view
    found: list[Pieces] = [()] * len(view.leaves)
    # A first rule that only stands for the default has no say in a tie. `Rules.at` may add one.
    sets_rest = rules.entries or rules.rules[:1] == (Rule(EVERYTHING, FROZEN),)
    # Arrays of one stack mostly have the same matches, and many have the same shape.
    cached_pieces = functools.cache(functools.partial(pieces_of, rules))

    def at_path(node: Node, changes: tuple[ChangeMatch, ...]) -> Pieces:
        leaf, on = view.leaf(node), tuple(matches.on.get(node, ()))
        if not leaf.can_train and all(rules.rules[match.rule].label == FROZEN for match in on):
            return ()
        if rules.entries:
            _check_agreement(node, leaf, on, rules)
        return cached_pieces(leaf.shape, default_label(rules, leaf), on, changes)

    def decides(node: Node) -> bool:
        on = matches.on.get(node, ())
        return node in matches.spared or any(match.rule or not sets_rest for match in on)

    ties: dict[int, list[Node]] = {}
    for node in view.root.leaves():
        assert node.leaf is not None
        if view.leaves[node.leaf].aliases:
            ties.setdefault(node.leaf, []).append(node)
        else:
            found[node.leaf] = at_path(node, tuple(matches.changes.get(node, ())))
    for i, paths in ties.items():
        changes = _changes_of_tie(matches, paths)
        outcomes = [(node, at_path(node, changes)) for node in filter(decides, paths)]
        first, *others = [x for x in outcomes if x[1]] or [(paths[0], at_path(paths[0], changes))]
        for other in others:
            _check_tie(*first, *other)
        found[i] = first[1]
    return tuple(found)


def _changes_of_tie(matches: RuleMatches, paths: list[Node]) -> tuple[ChangeMatch, ...]:
    """A `set` for any path of a tie changes the one parameter. They must not disagree."""
    by_path = {node: matches.changes.get(node, []) for node in paths}
    for word, field in (("as", "label"), ("lr", "lr")):
        last = {
            node: value
            for node, changes in by_path.items()
            for change in changes
            if (value := getattr(change, field)) is not None
        }
        if len(set(last.values())) > 1:
            said = " and ".join(f"'{node}' ({word} {value})" for node, value in last.items())
            raise SpecError(
                f"{said} are tied, so they are one parameter, but 'set' lines treat them "
                "differently. Name both in one line."
            )
    merged = dict.fromkeys(change for changes in by_path.values() for change in changes)
    return tuple(sorted(merged, key=lambda change: change.change))


def _check_agreement(node: Node, leaf: Leaf, matches: tuple[RuleMatch, ...], rules: Rules) -> None:
    """The entries of a dict, apart from the first, which is its rest, must not disagree."""
    entries = tuple(match for match in matches if 0 < match.rule < rules.entries)
    if len({rules.rules[match.rule].label for match in entries}) < 2:
        return
    grid = Grid(leaf.shape, (match.pick for match in entries))
    owners = np.full(grid.cells, -1)
    for match in entries:
        cells, second = grid.picked(match.pick), rules.rules[match.rule]
        for first in (rules.rules[i] for i in set(owners[cells].tolist()) - {-1}):
            if first.label != second.label:
                raise SpecError(
                    f"'{first.selection}' ({first.label}) and '{second.selection}' "
                    f"({second.label}) both match '{node}'. A dict has no order to decide between "
                    "them: write the spec as rules, of which the last wins, or use 'except'."
                )
        owners[cells] = match.rule


def _check_tie(first: Node, theirs: Pieces, second: Node, ours: Pieces) -> None:
    if not are_treated_alike(theirs, ours):
        raise SpecError(
            f"'{first}' and '{second}' are tied, so they are one parameter, but the rules treat "
            f"them differently ({_in_words(theirs)} and {_in_words(ours)}). Name both in one "
            "rule."
        )


def _in_words(pieces: Pieces) -> str:
    ways = ((x.label, x.lora or "", f"x{x.rate:g}" * (x.rate != 1), x.stage) for x in pieces)
    return " + ".join(dict.fromkeys(" ".join(filter(None, map(str, way))) for way in ways))
