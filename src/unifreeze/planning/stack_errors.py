"""What to say of a stack that is in doubt: each reading, with the line that chooses it."""

from collections.abc import Sequence

from unifreeze.planning.spelling import definition
from unifreeze.view.blocks import StackDoubt
from unifreeze.view.node import Node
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
    """For a module that should be a stack by its name, and shows only the axis of `outer`."""
    return (
        f"If they have one, add the line 'stacked {node} axis N' with its number. To count the "
        f"{outer.length} on axis {outer.axis}, add 'stacked {node} axis {outer.axis}'."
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
    (stack, *rivals), inside = doubt.readings, doubt.inside
    if doubt.is_about_axis:
        return about_axis([stack, *rivals])
    fix = f"add the line '{definition(inside)}'" if inside else "name the layers that you mean"
    lines = [
        f"Each array there has an axis {stack.axis} of length {stack.length}.",
        f"If it counts the members of an ensemble, {fix}.",
        f"If it counts the blocks themselves, add the line '{stack.declaration}'.",
    ]
    if members := [x.nodes[0] for x in inside.blocks if x.layer is None] if inside else ():
        stages = f"stacked {', '.join(map(str, members))} axis {stack.axis}"
        lines += [
            f"If it counts the turns of a cycle, name its layers: the last is '{members[-1]}[-1]'.",
            f"If it counts the blocks of {len(members)} stages, add the line '{stages}'.",
        ]
    return "\n".join(lines)
