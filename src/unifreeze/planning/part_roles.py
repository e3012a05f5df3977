"""The roles for the parts of a block: `@attention`, `@mlp`, `@experts` and `@router`."""

import re
from collections.abc import Iterable, Sequence

from unifreeze.planning.cursor import Cursor, Refusal
from unifreeze.spec.syntax import Name, Role
from unifreeze.text import quoted
from unifreeze.view.excerpt import Excerpt, whole_nodes
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline
from unifreeze.view.parts.findings import Doubt, Findings

PARTS = ("attention", "experts", "mlp", "router")

_MISSING = {
    "attention": "there is no attention",
    "experts": "there are no routed experts",
    "mlp": "there is no block with an MLP",
    "router": "there is no router of experts",
}
_LONGEST_LINE = 800


def parts(outline: Outline, cursor: Cursor, role: Role) -> list[Cursor]:
    """A cursor on each such part at or under `cursor`. Raises `Refusal` if any is in doubt."""
    findings, scope = outline.parts[role.name], cursor.node
    if doubt := findings.doubt_about(scope):
        raise _in_doubt(findings, doubt, role)
    found = findings.within(scope)
    if not found and findings.covers(scope):
        return [cursor]
    if not found:
        where = f"'{scope}'" if scope.parent else "this model"
        advice = f"Name the layers that you mean, or define the role with a line '{role} = ...'."
        raise Refusal(role, f"{_MISSING[role.name]} in {where}", advice, missing=True)
    # A cursor that means the members of a list lets a name go on into each, as into a stack.
    return [cursor.to(node)._replace(stem="" if _is_listed(node, role) else None) for node in found]


def _is_listed(node: Node, role: Role) -> bool:
    return role.name == "experts" and isinstance(node, Excerpt) and "" in node.families


def _in_doubt(findings: Findings, doubt: Doubt, role: Role) -> Refusal:
    names = quoted(map(str, doubt.nodes))
    problem = f"it is in doubt whether {role} includes {names}: {doubt.cause}"
    doubtful = [node for other in findings.doubts for node in other.nodes]
    readings = {"With": [*findings.found, *doubtful], "Without": findings.found}
    lines = {word: f"{role} = {selectors(nodes)}" for word, nodes in readings.items() if nodes}
    ways = [
        f"{word} all that is in doubt:\n    {line}"
        for word, line in lines.items()
        if len(line) <= _LONGEST_LINE
    ]
    advice = f"Name the layers that you mean, or define {role} in a line of its own."
    return Refusal(role, problem, "\n".join([advice, *ways]))


def selectors(nodes: Iterable[Node]) -> str:
    """A list of selectors for just what these nodes hold, with one for each pattern of paths."""
    groups: dict[tuple[str, ...], dict[Node, None]] = {}
    for node in (whole for part in nodes for whole in whole_nodes(part)):
        groups.setdefault(tuple(map(_with_wild_number, node.path)), {})[node] = None
    return ", ".join(text for group in groups.values() for text in _spell(list(group)))


def _with_wild_number(name: str) -> str:
    return name if Name.literal(name).exact else re.sub(r"[0-9]+$", "*", name)


def _spell(nodes: Sequence[Node]) -> list[str]:
    """One selector if that finds these nodes and no others, and otherwise one for each."""
    columns = [list(dict.fromkeys(names)) for names in zip(*(x.path for x in nodes), strict=True)]
    # Wildcards give way to lists of names, from the last segment up.
    for wild in range(len(columns), -1, -1):
        steps = [
            [Name(_with_wild_number(names[0]))]
            if names[1:] and i < wild
            else [*map(Name.literal, names)]
            for i, names in enumerate(columns)
        ]
        if steps and _follow(nodes[0].lineage()[0], steps) == set(nodes):
            texts = (",".join(map(str, options)) for options in steps)
            return [".".join(f"{{{t}}}" if s[1:] else t for s, t in zip(steps, texts, strict=True))]
    return [str(node) or "**" for node in nodes]


def _follow(root: Node, steps: Sequence[Sequence[Name]]) -> set[Node]:
    nodes = {root}
    for first, *others in steps:
        if first.is_glob:
            children = (child for node in nodes for child in node.children.values())
            nodes = {child for child in children if first.matches(child.name, child.own)}
        else:
            texts = {name.text for name in (first, *others)}
            nodes = {x for node in nodes for x in node.children.values() if {x.name, x.own} & texts}
    return nodes
