"""A spec for given pieces, including those of leaves that train only if they are named."""

from collections import defaultdict
from collections.abc import Sequence

from unifreeze.planning.naming import naming_steps
from unifreeze.planning.pieces import Piece
from unifreeze.spec.rules import Rules
from unifreeze.spec_writer.subtrees import Steps
from unifreeze.spec_writer.writer import RuleOptions, write_spec
from unifreeze.view.view import View


def write_naming(view: View, pieces: Sequence[Sequence[Piece]], tolerance: float) -> Rules:
    """As `write_spec`, with rules at the end that name such leaves. Their pieces must be whole."""
    named: dict[RuleOptions, list[Steps]] = defaultdict(list)
    for i in view.ordered:
        for piece in pieces[i] if view.leaves[i].trains_if_named else ():
            options = RuleOptions(piece.label, piece.stage, piece.rate)
            named[options].append(naming_steps(view.node(i)))
    others = [() if x.trains_if_named else own for x, own in zip(view.leaves, pieces, strict=True)]
    written = write_spec(view, others, tolerance=tolerance)
    return Rules((*written.statements, *(how.rule(steps) for how, steps in named.items())))
