"""The lines of a spec that would state what was inferred from names and shapes alone."""

from collections import Counter
from collections.abc import Iterator, Sequence

from unifreeze.errors import SpecError
from unifreeze.planning.inferences import Inferences
from unifreeze.planning.part_roles import selectors
from unifreeze.planning.pieces import treatment
from unifreeze.planning.plan import Plan
from unifreeze.planning.resolve import resolve
from unifreeze.planning.rule_matches import RuleMatches
from unifreeze.planning.spelling import definition
from unifreeze.spec.rules import Rules, parse
from unifreeze.view.node import Node, stem_of
from unifreeze.view.outline import Outline
from unifreeze.view.paths import spelt
from unifreeze.view.view import View

_LONGEST = 500


def pins(plan: Plan) -> list[str]:
    """One line for each stack and role that the plan's rules use and that only names gave.

    Each has been tried: with it the spec trains the same. Where no short line can say the same, a
    comment names the role.
    """
    view, rules = plan.view, plan.rules
    try:
        matches = RuleMatches(view, rules)
        effect = _effect(matches, rules)
    except SpecError:
        return []  # A plan that was fitted to a part of its model no longer matches it.

    def keeps_effect(lines: Sequence[str]) -> bool:
        try:
            pinned = Rules((*rules.statements, *parse(lines).statements), rules.entries)
            return _effect(RuleMatches(view, pinned), pinned) == effect
        except SpecError:
            return False

    lines: list[str] = []
    for what, options in _candidates(plan.outline, matches.inferences):
        if what.removeprefix("@") in rules.definitions:
            continue  # Its author has built on the inferred role, and so has looked at it.
        line = next(
            (line for line in options if len(line) <= _LONGEST and keeps_effect([*lines, line])),
            None,
        )
        lines.append(line or f"# {what}, which no short line can state")
    return lines


def _effect(matches: RuleMatches, rules: Rules) -> list[object]:
    return [treatment(pieces) for pieces in resolve(matches, rules)]


def _candidates(outline: Outline, inferred: Inferences) -> Iterator[tuple[str, list[str]]]:
    """Each thing that was inferred, with the lines that might state it, best first."""
    view = outline.view
    guessed = [stack for stack in inferred.stacks if stack.evidence not in ("declared", "boxes")]
    for axis in dict.fromkeys(stack.axis for stack in guessed):
        holders = [stack.holder for stack in guessed if stack.axis == axis]
        yield (
            f"the stack on axis {axis}",
            [f"stacked {names} axis {axis}" for names in _selections(view, holders)],
        )
    if inferred.runs:
        lines = (definition(run).removeprefix("@blocks = ") for run in inferred.runs.values())
        yield "@blocks", [f"@blocks = {', '.join(lines)}"]
    if inferred.heads:
        # `layerwise` puts more with the head than a rule's `@head` selects.
        proper = [x for x in outline.heads(view.root) if x in inferred.heads]
        yield "@head", [f"@head = {', '.join(map(str, x))}" for x in (inferred.heads, proper) if x]
    for name, nodes in {"stem": inferred.stem, **inferred.parts}.items():
        if nodes:
            layers = _layers(view, list(nodes))
            options = sorted([*_selections(view, layers), selectors(nodes)], key=len)
            yield f"@{name}", [f"@{name} = {names}" for names in options]
    for kind, leaves in inferred.kinds.items():
        if not all(_says(view, leaf, kind) for leaf in leaves):
            nodes = _layers(view, list(leaves))
            yield f"@{kind}", [f"@{kind} = {names}" for names in _selections(view, nodes)]


def _says(view: View, node: Node, kind: str) -> bool:
    """Whether the leaf's kind comes from its layer's type, or is the very name in its path."""
    layer = stem_of(node.parent.name).lower() if node.parent else ""
    return (view.leaf(node).kind is not None and kind != "bias") or kind in (node.name, layer)


def _layers(view: View, leaves: Sequence[Node]) -> list[Node]:
    """`leaves`, with a layer in place of them wherever they are all of its parameters."""
    counts = Counter(leaf.parent for leaf in leaves if leaf.arrays and not leaf.children)
    whole = {layer for layer in counts if layer and layer.parent and counts[layer] == layer.arrays}
    return list(dict.fromkeys(x.parent if x.parent in whole and x.parent else x for x in leaves))


def _selections(view: View, nodes: Sequence[Node]) -> list[str]:
    """Lists of selectors that may match just these nodes: by name, by pattern, and one by one."""
    exact = ", ".join(dict.fromkeys(str(node) or "**" for node in nodes))
    names = list(dict.fromkeys(spelt([node.name]) for node in nodes))
    by_name = f"**.{names[0]}" if len(names) == 1 else f"**.{{{','.join(names)}}}"
    by_pattern = ", ".join(dict.fromkeys(map(_with_wild_numbers, nodes)))
    return sorted(dict.fromkeys([exact, by_pattern, by_name] if nodes[3:] else [exact]), key=len)


def _with_wild_numbers(node: Node) -> str:
    """Its path, with a `*` for the number of each module above it."""
    above = (spelt([x.name]) for x in node.lineage()[1:-1])
    wild = (name.rstrip("0123456789") + "*" if name[-1].isdigit() else name for name in above)
    return ".".join([*wild, spelt([node.name])])
