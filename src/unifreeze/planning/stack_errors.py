"""What to say of a stack that is in doubt: each reading, with the line that chooses it."""

from collections.abc import Sequence

from unifreeze.planning.spelling import definition
from unifreeze.view.blocks import Run, StackDoubt
from unifreeze.view.node import Node
from unifreeze.view.paths import spelt
from unifreeze.view.stack_shapes import Array
from unifreeze.view.stacks import Stack


def about_axis(readings: Sequence[Stack]) -> str:
    """For a stack that could lie on any of several axes, or may be none."""
    lines = [f"'{x.declaration}' if there are {x.length} on that axis" for x in readings]
    return f"Add the line {', or '.join(lines)}."


def about_nesting(inner: Stack, outer: Stack) -> str:
    """For what may be a stack within another."""
    return (
        f"To count the {outer.length} on axis {outer.axis}, add the line '{outer.declaration}'. "
        f"To count the {inner.length} on axis {inner.axis}, add '{inner.declaration}'."
    )


def about_missing(node: Node, outer: Stack) -> str:
    """For a module that may be a stack, and shows only the axis of `outer`."""
    return (
        f"If it has an axis of its own, add the line 'stacked {node} axis N' with its number. To "
        f"count the {outer.length} on axis {outer.axis}, add 'stacked {node} axis {outer.axis}'."
    )


def about_bare_experts(node: Node, experts: Sequence[Array], outer: Stack) -> str:
    """For a module that holds the arrays of its experts beside their router."""
    first = ":, " * experts[0].axes[0]
    return (
        f"For an expert, slice its arrays, as in '{experts[0].node}[{first}0]'. To count the "
        f"{outer.length} on axis {outer.axis}, add the line 'stacked {node} axis {outer.axis}'."
    )


def about_blocks(doubt: StackDoubt) -> str:
    """For a stack whose layers need not be the blocks."""
    if doubt.is_about_axis:
        return about_axis(doubt.readings)
    stack, inside = doubt.readings[0], doubt.inside
    lines = [
        f"Each array there has an axis {stack.axis} of length {stack.length}.",
        f"If it counts the members of an ensemble, {_for_ensemble(inside)}.",
        f"If it counts the blocks themselves, add the line '{stack.declaration}'.",
    ]
    if inside is None:
        return "\n".join(lines)
    lines.append(f"If it counts the turns of a cycle, {_for_cycle(stack, inside)}.")
    if members := [block.nodes[0] for block in inside.blocks if block.layer is None]:
        stages = f"stacked {', '.join(map(str, members))} axis {stack.axis}"
        lines.append(f"If it counts the blocks of {len(members)} stages, add the line '{stages}'.")
    return "\n".join(lines)


def _for_ensemble(inside: Run | None) -> str:
    if inside is None:
        return "name the layers that you mean"
    if any(block.layer is None and block.nodes[1:] for block in inside.blocks):
        # No definition can make one block of a layer and the norm beside it.
        return "keep the model under a key called 'ensemble', or name the layers that you mean"
    return f"add the line '{definition(inside)}'"


def _for_cycle(stack: Stack, inside: Run) -> str:
    """The first brackets count the turns, and the second the layers of one turn."""
    around, name = (
        (inside.parent, inside.stem) if inside.stem else (inside.parent.parent, inside.name)
    )
    if around is None or around.parent is None or around.arrays > stack.node.arrays:
        return f"name its layers: the last is '{inside.blocks[-1].nodes[0]}[-1]'"
    return f"add the line '@blocks = {around}[:].{spelt([name])}[:]'"
