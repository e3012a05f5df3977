"""The arrays that a plan cuts, or adapts, layer by layer on an axis that was only inferred."""

from collections.abc import Mapping

from unifreeze.planning.halves import GuessedLayers
from unifreeze.planning.plan import Plan


def guessed_layers(plan: Plan) -> Mapping[int, GuessedLayers]:
    """By the position of the leaf. A stack that the spec declares is no guess."""
    found = {}
    for i, pieces in enumerate(plan.pieces):
        adapted = plan.adapters[i].matrix.layers if i in plan.adapters else ()
        if len(pieces) < 2 and not adapted:
            continue
        rank = len(plan.view.leaves[i].shape)
        stacks = [x for x in plan.outline.stacks.of(plan.view.node(i)).stacks if x.may_count_layers]
        for stack in stacks:
            is_cut = any(stack.axis % rank in piece.region.cut_axes for piece in pieces)
            if (is_cut or stack.axis % rank in adapted) and stack.evidence != "declared":
                axes = tuple(x.axis % rank for x in stacks)
                found[i] = GuessedLayers(plan.view.path(i), stack.name, stack.axis, axes)
    return found
