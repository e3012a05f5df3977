"""Nodes and runs of blocks as an error tells the user to write them."""

import itertools
import re
from collections.abc import Iterator

from unifreeze.spec.syntax import Name
from unifreeze.view.blocks import Block, Run
from unifreeze.view.node import Node, holding_parameters, number


def spelt(node: Node) -> str:
    """A selector for `node` alone."""
    return ".".join(str(Name.literal(segment)) for segment in node.path)


def definition(run: Run) -> str:
    """A line that makes `@blocks` count the blocks of `run`."""
    groups = itertools.groupby(run.blocks, _holder)
    parts = [
        (holder, list(_brackets(holder, stem, list(blocks)))) for (holder, stem), blocks in groups
    ]
    selectors: list[str] = []
    for (pattern, ends), group in itertools.groupby(parts, lambda p: (_pattern(p[0]), p[1])):
        holders = [holder for holder, _ in group]
        is_exact = len(holders) > 1 and len(ends) == 1 and _matches(pattern, holders)
        starts = [".".join(pattern)] if is_exact else map(spelt, holders)
        selectors += ((start + end).lstrip(".") for start in starts for end in ends)
    return f"@blocks = {', '.join(selectors)}"


def _holder(block: Block) -> tuple[Node, str | None]:
    """The stack that it is a layer of, or the node and stem of its family."""
    node = block.nodes[0]
    if block.layer is not None or node.parent is None:
        return node, None
    return node.parent, (number(node.name) or (node.name, 0))[0]


def _brackets(holder: Node, stem: str | None, blocks: list[Block]) -> Iterator[str]:
    """What follows the holder's path in the selectors for `blocks`."""
    if stem is None:
        yield "[:]"
        return
    name = f".{Name.literal(stem)}" if stem else ""
    family = list(holding_parameters(holder.families.get(stem, {})).values())
    if family == [list(block.nodes) for block in blocks] and not holder.bare_member(stem):
        yield f"{name}[:]"
        return
    found = [number(block.nodes[0].name) for block in blocks]
    if None in found:  # A first member without a number.
        yield name
    counts = [pair[1] for pair in found if pair]
    for _, group in itertools.groupby(enumerate(counts), lambda pair: pair[1] - pair[0]):
        first, *rest = (count for _, count in group)
        yield f"{name}[{first}:{rest[-1] + 1}]" if rest else f"{name}[{first}]"


def _pattern(node: Node) -> tuple[str, ...]:
    """Its path, with a `*` for each segment's number."""
    return tuple(re.sub(r"[0-9]+$", "*", str(Name.literal(segment))) for segment in node.path)


def _matches(pattern: tuple[str, ...], holders: list[Node]) -> bool:
    """Whether the pattern finds exactly `holders`, in their order."""
    nodes = holders[0].lineage()[:1]
    for segment in pattern:
        children = (child for node in nodes for child in node.children.values())
        if segment.endswith("*"):
            nodes = [child for child in children if child.name.startswith(segment[:-1])]
        else:
            nodes = [child for child in children if child.name == segment]
    return nodes == holders
