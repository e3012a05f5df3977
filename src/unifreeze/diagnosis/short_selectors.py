"""Short selectors for a set of parameters, to name them in a problem and in its fix."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from unifreeze.regions.intervals import Intervals, merged, positions
from unifreeze.regions.region import Region
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import brief
from unifreeze.text import first_few
from unifreeze.view.node import Node, number
from unifreeze.view.outline import Outline
from unifreeze.view.paths import spelt
from unifreeze.view.view import shared_chain

_MOST_NAMED = 8


def selectors_for(outline: Outline, chosen: Mapping[int, Region]) -> list[str]:
    """They match exactly these elements of these leaves, with whole modules and runs folded."""
    view = outline.view
    if view.root.leaf is not None:
        return [cut or "**" for region in chosen.values() for cut in _brackets(region)]
    holders = {above for i in chosen for above in view.node(i).lineage()}

    def endings(node: Node) -> list[str]:
        if node.leaf is not None:
            return list(_brackets(chosen[node.leaf]))
        regions = [chosen.get(x.leaf) for x in view.parameters(node) if x.leaf is not None]
        is_wrapper = len(shared_chain(node)) > 1
        if node.parent and not is_wrapper and (cuts := _as_a_whole(outline, node, regions)):
            return cuts
        alike: dict[object, list[Node]] = defaultdict(list)
        inside = {child: endings(child) for child in node.children.values() if child in holders}
        for child, found in inside.items():
            numbered = number(child.name)
            alike[(numbered[0], *found) if numbered else child].append(child)
        return [
            start + ending
            for members in alike.values()
            for start in _starts(node, members)
            for ending in inside[members[0]]
        ]

    return [selector.removeprefix(".") for selector in endings(view.root)]


def cited(selectors: Sequence[str]) -> str:
    """As in `'a', 'b' and 7 more`."""
    return first_few([f"'{brief(selector)}'" for selector in selectors], _MOST_NAMED)


def how_to_freeze(selectors: Sequence[str], rules: Rules) -> str:
    """As in `add the rule 'freeze a, b'`, or in words if that rule is too long to show."""
    rule = f"freeze {', '.join(selectors)}"
    if len(selectors) > _MOST_NAMED or brief(rule) != rule:
        return "add a rule to freeze all that"
    is_overruled = rule in map(str, rules.rules)
    return f"move the rule '{rule}' to the end" if is_overruled else f"add the rule '{rule}'"


def _as_a_whole(outline: Outline, module: Node, regions: list[Region | None]) -> list[str]:
    """What follows the module's name, if all of it is chosen, or all of some stacked layers."""
    chosen = [region for region in regions if region is not None]
    if not chosen or len(chosen) < len(regions):
        return []
    if all(region.whole for region in chosen):
        return [""]
    stacks, in_doubt = outline.stacks.of(module)
    if len(stacks) != 1 or in_doubt or "" in module.families or stacks[0].axis < 0:
        return []
    axis = stacks[0].axis
    runs = chosen[0].boxes[0][axis]
    are_layers = all(region == Region.along(region.shape, axis, runs) for region in chosen)
    return [f"[{_positions(runs, stacks[0].length)}]"] if are_layers else []


def _starts(parent: Node, members: list[Node]) -> Iterator[str]:
    """The members of one family, with three or more in a row as a slice."""
    stem, _ = number(members[0].name) or ("", 0)
    family = parent.families.get(stem, {})
    counts = {count: nodes[0] for count, nodes in family.items() if nodes[0] in members}
    if len(counts) < len(members) or any(family[i][1:] for i in counts) or parent.bare_member(stem):
        yield from (f".{spelt([member.name])}" for member in members)
        return
    for start, stop in merged((count, count + 1) for count in counts):
        if stop - start > 2 and (stem or parent.parent):
            yield f"{f'.{spelt([stem])}' if stem else ''}[{start}:{stop}]"
        else:
            yield from (f".{spelt([counts[i].name])}" for i in range(start, stop))


def _brackets(region: Region) -> Iterator[str]:
    rank = max(region.cut_axes, default=-1) + 1
    for box in region.boxes:
        items = list(map(_positions, box[:rank], region.shape))
        if len(items) > 1:  # `[3, 7]` would look like a list.
            items = [f"{item}:{int(item) + 1}" if item.isdigit() else item for item in items]
        yield f"[{', '.join(items)}]" if items else ""


def _positions(runs: Intervals, length: int) -> str:
    (start, stop), *more = runs
    if more:
        return str(positions(runs).tolist())
    return ":" if stop - start == length else str(start) if stop == start + 1 else f"{start}:{stop}"
