"""Checking what the user gives for each group against the groups of a plan."""

from collections.abc import Collection

from unifreeze.errors import SpecError
from unifreeze.planning.plan import Plan
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import FROZEN, TRAIN
from unifreeze.text import did_you_mean


def check_groups(given: Collection[str], spec: Plan | Rules, what: str) -> None:
    """Raise unless each group that needs one has a `what`, and each of those has a group."""
    # Rules may leave nothing in the default group, which then needs none.
    rules, pieces = (spec.rules, spec.pieces) if isinstance(spec, Plan) else (spec, ())
    is_default_used = any(piece.label == TRAIN for own in pieces for piece in own)
    problems = [
        f"the group {group!r} has no {what}. There is one for: {', '.join(map(repr, given))}."
        for group in rules.groups
        if group not in given and (group != TRAIN or is_default_used)
    ]
    for name in given:
        if name == FROZEN:
            problems.append(f"{FROZEN!r} takes no {what}: what is frozen never changes.")
        elif name not in (*rules.groups, *rules.idle_groups):
            groups = list(map(repr, rules.groups))
            problems.append(
                f"the {what} {name!r} has no group. The spec has: "
                f"{', '.join(groups) or 'none'}.{did_you_mean(repr(name), groups)}"
            )
    if problems:
        raise SpecError("\n".join(problems))
