"""From the rules' matches to the pieces of each leaf: the last rule wins, element by element."""

import functools
from typing import NamedTuple

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.planning.rule_matches import RuleMatch, RuleMatches
from unifreeze.regions.grid import Grid, union
from unifreeze.regions.region import Region
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import EVERYTHING, FROZEN, Rule
from unifreeze.view.leaf import Leaf, LeafType
from unifreeze.view.node import Node


class Piece(NamedTuple):
    """Elements of one leaf that the spec treats alike."""

    region: Region
    label: str
    start: int = 0
    rate: float = 1.0
    rule: int | None = None
    """The position of the deciding rule among the spec's rules; `None` for the default."""


Pieces = tuple[Piece, ...]

_whole = functools.lru_cache(maxsize=1024)(Region.all)


def resolve(matches: RuleMatches, rules: Rules) -> tuple[Pieces, ...]:
    """The pieces of every leaf. State has none unless a rule names it, and fixed leaves never."""
    view = matches.outline.view
    found: list[Pieces] = [()] * len(view.leaves)
    deciders: dict[int, Node] = {}
    # A first rule that only stands for the default has no say in a tie. `Rules.at` may add one.
    sets_rest = rules.entries or rules.rules[:1] == (Rule(EVERYTHING, FROZEN),)
    # Arrays of one stack mostly have the same matches, and many have the same shape.
    pieces_of = functools.cache(functools.partial(_last_rule_wins, rules))
    for node in view.root.leaves():
        assert node.leaf is not None
        leaf, on = view.leaves[node.leaf], tuple(matches.on.get(node, ()))
        if not leaf.can_train and all(rules.rules[match.rule].label == FROZEN for match in on):
            continue
        default = rules.default if leaf.type is LeafType.PARAMETER else FROZEN
        if rules.entries:
            _check_agreement(node, leaf, on, rules)
        pieces = pieces_of(leaf.shape, on, default)
        if leaf.aliases:
            decides = node in matches.spared or any(c.rule or not sets_rest for c in on)
            other = deciders.get(node.leaf)
            if other is not None and decides:
                _check_tie(other, found[node.leaf], node, pieces)
            if other is not None or (found[node.leaf] and not decides):
                continue
            if decides:
                deciders[node.leaf] = node
        found[node.leaf] = pieces
    return tuple(found)


def treatment(pieces: Pieces) -> dict[tuple[str, int, float], Region]:
    """What happens to a leaf, leaving aside which rules say so."""
    regions: dict[tuple[str, int, float], list[Region]] = {}
    for piece in pieces:
        regions.setdefault((piece.label, piece.start, piece.rate), []).append(piece.region)
    return {how: union(found) for how, found in regions.items()}


def _last_rule_wins(
    rules: Rules, shape: tuple[int, ...], matches: tuple[RuleMatch, ...], default: str
) -> Pieces:
    def piece(region: Region, match: RuleMatch | None) -> Piece:
        if match is None:
            return Piece(region, default)
        rule = rules.rules[match.rule]
        return Piece(region, rule.label, rule.start, match.rate, match.rule)

    if not matches or 0 in shape or matches[-1].is_whole:
        return (piece(_whole(shape), matches[-1] if matches else None),)
    grid = Grid(shape, (match.pick for match in matches))
    verdicts: dict[tuple[int, float], int] = {}
    owners = np.full(grid.cells, -1)
    for i, match in enumerate(matches):
        owners[grid.picked(match.pick)] = verdicts.setdefault((match.rule, match.rate), i)
    return tuple(
        piece(grid.region(owners == owner), matches[owner] if owner >= 0 else None)
        for owner in dict.fromkeys(owners.ravel().tolist())
    )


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
    if treatment(theirs) != treatment(ours):
        raise SpecError(
            f"'{first}' and '{second}' are tied, so they are one parameter, but the rules treat "
            f"them differently ({_labels(theirs)} and {_labels(ours)}). Name both in one rule."
        )


def _labels(pieces: Pieces) -> str:
    return " + ".join(dict.fromkeys(piece.label for piece in pieces))
