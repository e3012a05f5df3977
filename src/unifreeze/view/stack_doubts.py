"""The other things that a stack may be, each with the line of a spec that says so."""

from collections.abc import Sequence

from unifreeze.view.node import Node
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


def about_meaning(stack: Stack, inside: str | None, members: Sequence[Node]) -> str:
    """For a stack whose axis need not count the blocks.

    `inside` selects the run of blocks within it, if it has one, and `members` are those blocks if
    they are listed.
    """
    as_blocks = f"If it counts the blocks themselves, add the line '{stack.declaration}'."
    return f"{about_members(stack, inside, members)}\n{as_blocks}"


def about_members(stack: Stack, inside: str | None, members: Sequence[Node]) -> str:
    """For blocks that all have the axis of `stack`."""
    lines = [f"Each array there has an axis {stack.axis} of length {stack.length}."]
    fix = f"add the line '@blocks = {inside}'" if inside else "name the layers that you mean"
    lines.append(f"If it counts the members of an ensemble, {fix}.")
    if members:
        declaration = f"stacked {', '.join(map(str, members))} axis {stack.axis}"
        lines += [
            f"If it counts the blocks of {len(members)} stages, add the line '{declaration}'.",
            f"If it counts the turns of a cycle, name its layers: the last is '{members[-1]}[-1]'.",
        ]
    return "\n".join(lines)
