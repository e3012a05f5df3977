"""What trains and can get no gradient."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from unifreeze.autodiff.traced_step import TracedStep
from unifreeze.diagnosis.short_selectors import cited, how_to_freeze, selectors_for
from unifreeze.planning.plan import Plan
from unifreeze.regions.grid import minus, overlap
from unifreeze.regions.intervals import where_true
from unifreeze.regions.region import Region

_UNREAD = "the loss is not computed from it. Use it in the loss"
_STOPPED = (
    "the loss reads it only through stop_gradient, a comparison, an argmax, a cast to integers, a "
    "factor of zero or a custom derivative that gives none. Let the gradient pass"
)
_PENALISED = "the loss has it only in a penalty on itself, such as weight decay. Use its output"
_OTHER_PARTS = "only other parts of the same arrays reach the loss. Check the slices of both"


def without_gradient(step: TracedStep, plan: Plan) -> Iterator[str]:
    """One problem for each cause."""
    found: dict[str, dict[int, Region]] = defaultdict(dict)
    penalised = _penalised_layers(step, plan)
    for i, reached in step.gradients().items():
        trained = plan.trained[i]
        if trained is None or not trained.size:
            continue
        if not reached.any():
            found[_STOPPED if i in step.read else _UNREAD][i] = trained
        elif i in penalised:
            found[_PENALISED][i] = trained
        elif not reached.all() and (missed := _missed(plan, i, trained, reached)):
            found[_OTHER_PARTS][i] = missed
    for cause, regions in found.items():
        selectors = selectors_for(plan.outline, regions)
        gradient = "no gradient from the batch" if cause == _PENALISED else "no gradient"
        yield (
            f"{gradient} can reach what trains in {cited(selectors)}: {cause}, or "
            f"{how_to_freeze(selectors, plan.rules)}."
        )


def _penalised_layers(step: TracedStep, plan: Plan) -> set[int]:
    """The matrices that only a penalty moves, with their biases.

    Other arrays are no evidence. A temperature or a prior may rightly have a term of its own, and
    the batch may add a constant to the gradient of a bias.
    """
    kinds, nodes = plan.outline.kinds, {i: plan.view.node(i) for i in step.only_penalised()}
    own = {i: node for i, node in nodes.items() if kinds.of(node) in ("linear", "conv")}
    layers = {node.parent for node in own.values() if not kinds.is_bias(node)}
    return {i for i, node in own.items() if node.parent in layers}


def _missed(plan: Plan, i: int, trained: Region, reached: np.ndarray) -> Region | None:
    """The layers, and the rows of a slice, that get no gradient.

    It is usual for a batch to leave rows unread in an array that trains as a whole, such as a table
    of positions. So an axis that is neither cut nor a stack's counts only if nothing is reached.
    """
    rank = len(trained.shape)

    def reached_along(axes: set[int]) -> Region:
        box = []
        for axis, length in enumerate(trained.shape):
            flags = reached.any(tuple(other for other in range(rank) if other != axis))
            box.append(where_true(np.broadcast_to(flags | (axis not in axes), length)))
        return Region(trained.shape, (tuple(box),))

    if overlap(trained, reached_along(set(range(rank)))) is None:
        return trained
    stacks = plan.outline.stacks.of(plan.view.node(i)).stacks
    return minus(trained, [reached_along({*trained.cut_axes, *(x.axis % rank for x in stacks)})])
