"""The check for a table that another tool changes in only one of its two uses."""

from unifreeze.errors import MismatchError, warn
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline


def check_one_use(outline: Outline, node: Node, predicts_tokens: bool | None) -> None:
    """PEFT changes this array in one layer alone, which is wrong here if another uses it too.

    A model may use a table as its head without showing it, so it counts whether it has a head of
    its own, and whether it `predicts_tokens` at all.
    """
    is_tied = bool(outline.view.leaf(node).aliases)
    if not (is_tied or (predicts_tokens is not False and _could_be_the_head(outline, node))):
        return
    problem = (
        f"PEFT changes '{node}' in one of its uses, or in each by itself, and here a tied array "
        "changes alike in all of them."
    )
    advice = (
        "Give the model a head of its own, which transfer can fill with the table, or train in "
        "PEFT with ensure_weight_tying=True."
    )
    if is_tied or predicts_tokens:
        raise MismatchError(f"{problem} {advice}")
    warn(f"{problem} If this table is also the output layer, the results differ. {advice}")


def _could_be_the_head(outline: Outline, node: Node) -> bool:
    """Whether it is the largest table, and no other kind of layer has a matrix of its shape."""
    view, tables, others = outline.view, list[int](), list[list[int]]()
    for found in view.parameters(view.root):
        if outline.kinds.of(found) == "embedding":
            tables.append(view.leaf(found).size)
        elif not any(segment.isdigit() for segment in found.path):  # No head is in a block.
            others.append(sorted(view.leaf(found).shape))
    leaf = view.leaf(node)
    is_table = outline.kinds.of(node) == "embedding"
    return is_table and leaf.size == max(tables) and sorted(leaf.shape) not in others
