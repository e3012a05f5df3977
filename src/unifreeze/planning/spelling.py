"""Runs of blocks, and other roles, as the lines of a spec that define them."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from unifreeze.spec.syntax import Name, Selection
from unifreeze.view.blocks import Block, Run
from unifreeze.view.node import Node, holding_parameters, number, stem_of


def definition(run: Run) -> str:
    """A line that makes `@blocks` count the blocks of `run`."""
    parts = [
        (holder, list(_endings(holder, stem, list(blocks))))
        for (holder, stem), blocks in itertools.groupby(run.blocks, _holder)
    ]
    selectors: list[str] = []
    for endings, group in itertools.groupby(parts, lambda part: part[1]):
        holders = [holder for holder, _ in group]
        pattern = _pattern(holders) if len(endings) == 1 else None
        starts = [pattern] if pattern else map(str, holders)
        selectors += ((start + end).removeprefix(".") for start in starts for end in endings)
    return f"@blocks = {', '.join(selectors)}"


def changed_definition(
    name: str,
    own: Selection | None,
    known: Sequence[Node],
    *,
    added: Sequence[Node] = (),
    excepted: Sequence[Node] = (),
) -> str:
    """A line for a role: the spec's `own` definition, or else the `known` layers, with changes."""
    kept = [*(own.selectors if own else known), *added] or [f"@{name}"]
    left_out = [*(own.excepted if own else ()), *excepted]
    lists = (", ".join(dict.fromkeys(map(str, part))) for part in (kept, left_out) if part)
    return f"@{name} = {' except '.join(lists)}"


def offer(lines: Sequence[str], defined: Collection[str]) -> str:
    """The advice to add one of these definitions to a spec that has the `defined` roles."""
    replaces = any(f"@{name} =" in line for line in lines for name in defined)
    advice = "Add one of these lines" if lines[1:] else "Add this line"
    advice += ", in place of your own for that role:" if replaces else ":"
    return advice + "".join(f"\n    {line}" for line in lines)


def _holder(block: Block) -> tuple[Node, str | None]:
    """The stack that it is a layer of, or the node and stem of its family."""
    node = block.nodes[0]
    if node.parent is None:  # The top of a model has no name, but a wrapper in it may have.
        return block.nodes[-1], None
    if block.layer is not None:
        return node, None
    return node.parent, stem_of(node.name)


def _endings(holder: Node, stem: str | None, blocks: list[Block]) -> Iterator[str]:
    """What follows the holder's path in the selectors for `blocks`."""
    if stem is None:
        yield ""  # A definition opens a stack by itself.
        return
    name = f".{Name.literal(stem)}" if stem else ""
    family = list(holding_parameters(holder.families.get(stem, {})).values())
    if family == [list(block.nodes) for block in blocks] and not holder.bare_member(stem):
        yield f"{name}[:]"
        return
    numbered = [number(block.nodes[0].name) for block in blocks]
    if None in numbered:
        yield name
    counts = [pair[1] for pair in numbered if pair]
    for _, group in itertools.groupby(enumerate(counts), lambda pair: pair[1] - pair[0]):
        first, *rest = (count for _, count in group)
        yield f"{name}[{first}:{rest[-1] + 1}]" if rest else f"{name}[{first}]"


def _pattern(holders: Sequence[Node]) -> str | None:
    """A selector with a `*` for their numbers, if it finds exactly `holders` in their order."""
    nodes, steps = holders[0].lineage()[:1], []
    for first, *others in zip(*(holder.path for holder in holders), strict=False):
        is_shared = all(other == first for other in others)
        step = Name.literal(first if is_shared else first.rstrip("0123456789") or "*")
        if not is_shared:
            if step.exact and step.text != "*":
                return None
            step = Name(step.text.removesuffix("*") + "*")
        children = (child for node in nodes for child in node.children.values())
        nodes = [child for child in children if step.matches(child.name, child.own)]
        steps.append(step)
    return ".".join(map(str, steps)) if nodes == list(holders) else None
