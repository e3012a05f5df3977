"""A plan as trees of labels and masks, and a model's paths."""

from typing import Any

from unifreeze.backends.flat import FlatModel, flatten
from unifreeze.errors import SpecError, warn
from unifreeze.planning.plan import SpecLike, bind
from unifreeze.spec.syntax import FROZEN


def paths(params: Any, *, backend: str | None = None) -> list[str]:
    """The common path of every array, with numbered members in numeric order."""
    view = flatten(params, backend).view
    return [view.path(i) for i in view.ordered if view.leaves[i].dtype is not None]


def labels(params: Any, spec: SpecLike, *, backend: str | None = None) -> Any:
    """A tree shaped like `params`, of `"frozen"`, `"train"` or a group's name.

    A spec that cuts an array is an error here, and one with rates or stages gets a warning.
    """
    flat, found = _labels(params, spec, backend, exact=True)
    return flat.rebuild(found)


def mask(params: Any, spec: SpecLike, *, backend: str | None = None) -> Any:
    """A tree shaped like `params`, `True` where it trains at some stage."""
    flat, found = _labels(params, spec, backend, exact=False)
    return flat.rebuild(label != FROZEN for label in found)


def _labels(
    params: Any, spec: SpecLike, backend: str | None, exact: bool
) -> tuple[FlatModel, list[str]]:
    flat, plan = bind(params, spec, backend, shapes_only=True)
    found = []
    for i, pieces in enumerate(plan.pieces):
        names = {piece.label for piece in pieces} or {FROZEN}
        if len(names) > 1 and (exact or FROZEN in names):
            raise SpecError(
                f"the spec cuts the array '{plan.view.path(i)}', but a label is for a whole "
                "array. Use unifreeze.optimizer, which handles slices."
            )
        found.append(min(names))
    if exact and any(p.start or p.rate != 1 for pieces in plan.pieces for p in pieces):
        warn(
            "labels cannot hold the spec's 'lr', 'decay' or 'from', so an optimizer built from "
            "them ignores these. unifreeze.optimizer applies them."
        )
    return flat, found
