"""Lines of a spec that later ones undo."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from unifreeze.errors import SpecError
from unifreeze.planning.pieces import Pieces
from unifreeze.planning.rule_matches import RuleMatches
from unifreeze.regions.grid import overlap, region_of
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import EVERYTHING, brief


def refuse_hidden_until(matches: RuleMatches, rules: Rules, pieces: Sequence[Pieces]) -> None:
    """`train a until 9; train a from 9` reads as a timetable, but its last rule wins throughout."""
    standing = {piece.rule for own in pieces for piece in own}
    for i, rule in enumerate(rules.rules):
        if not rule.stage.ends or i in standing:
            continue
        for node, pick in matches.taken[i]:
            assert node.leaf is not None
            for piece in pieces[node.leaf]:
                if piece.rule is None or piece.rule < i or not piece.stage.start:
                    continue
                region = region_of(piece.region.shape, [pick])
                if region and overlap(region, piece.region):
                    raise SpecError(
                        f"'{brief(rule)}' would never run: '{brief(rules.rules[piece.rule])}' "
                        "comes after it, and the last rule that matches decides for the whole "
                        "run. To change a rate on the way, write one rule and give its optimizer "
                        "a schedule. For another optimizer or a pause, use two specs and "
                        "carry_state."
                    )


def idle_lines(matches: RuleMatches, rules: Rules, pieces: Sequence[Pieces]) -> Iterator[str]:
    """Lines written for a language in which the first or the narrowest match wins."""
    standing = {match.rule for on in matches.on.values() for match in on}
    for i, rule in enumerate(rules.rules):
        if i in standing or rule.selection == EVERYTHING:
            continue
        last = sorted({matches.on[node][0].rule for node, _ in matches.taken[i]})
        winners = (rules.rules[j] for j in last)
        other = next((w for w in winners if replace(w, selection=rule.selection) != rule), None)
        if other is not None:
            yield (
                f"'{rule}' does nothing: the last rule that matches wins, and '{other}' comes "
                "after it. Put the general rule first and the exception last."
            )
    applied = {i for own in pieces for piece in own for i in piece.changes}
    for i in sorted({match.change for on in matches.changes.values() for match in on} - applied):
        if not rules.changes[i].may_reach_nothing:
            yield (
                f"'{rules.changes[i]}' does nothing: other rules override it wherever it "
                "applies. Put 'set' lines after the rules."
            )
