"""Checking the user's optimizers against the groups of a plan."""

import difflib
from collections.abc import Mapping
from typing import Any

import optax

from unifreeze.errors import SpecError
from unifreeze.planning.plan import Plan
from unifreeze.spec.syntax import FROZEN, TRAIN
from unifreeze.train.groups import group_stages

Transform = optax.GradientTransformation | optax.MultiSteps


def by_group(transforms: Any, plan: Plan) -> Mapping[str, Transform]:
    given = transforms if isinstance(transforms, Mapping) else {TRAIN: transforms}
    # Rules may leave nothing in the default group, which then needs no optimizer.
    used = {TRAIN} & {stage.group for stage in group_stages(plan)}
    problems = [
        f"the group {group!r} has no optimizer. There is one for: {', '.join(map(repr, given))}."
        for group in plan.groups
        if group not in given and (group != TRAIN or group in used)
    ]
    for name in given:
        if name == FROZEN:
            problems.append(f"{FROZEN!r} takes no optimizer: what is frozen never changes.")
        elif name not in plan.groups:
            close = difflib.get_close_matches(str(name), plan.groups, 1)
            problems.append(
                f"the optimizer {name!r} has no group. The spec has: "
                f"{', '.join(map(repr, plan.groups)) or 'none'}."
                + "".join(f" Did you mean {group!r}?" for group in close)
            )
    if problems:
        raise SpecError("\n".join(problems))
    return {name: checked(value, f"the optimizer for {name!r}") for name, value in given.items()}


def checked(value: Any, what: str) -> Transform:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise SpecError(f"{what} must be an optax optimizer such as adamw(1e-4), not {value!r}")
    return value
