"""The role `@stem`, and the blocks that it and `layerwise` count from."""

import contextlib
from collections.abc import Iterable, Iterator

from unifreeze.planning import roles
from unifreeze.planning.cursor import Cursor, Refusal
from unifreeze.planning.placement import Placement, Said
from unifreeze.planning.spelling import changed_definition, definition, offer
from unifreeze.spec.syntax import Role
from unifreeze.text import quoted
from unifreeze.view.blocks import Run
from unifreeze.view.depths.finder import STEM, Located
from unifreeze.view.depths.signs import Features
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline

MOST_SPLITS = 4
"""For how many doubtful layers an error has a line that puts only that one in the stem."""


def stem_at(outline: Outline, cursor: Cursor, role: Role, said: Said) -> list[Cursor]:
    """What comes before the blocks at the cursor."""
    scope = cursor.node
    readings = [defined] if (defined := defined_blocks(said.blocks, scope)) else []
    runs = [] if readings else main_readings(outline, cursor, role, said)
    answers = []
    for blocks in readings or map(blocks_of, runs):
        placement = Placement(outline, scope, blocks, said)
        answers.append(placement.at(STEM))
        layers = dict.fromkeys(layer for leaf, layer in placement.unknown.items() if leaf.arrays)
        if unsure := [layer for layer in layers if placement.positions.unknown.get(layer)]:
            raise _in_doubt(role, unsure, [node for node, _ in answers[-1]], said)
    if any(answer != answers[0] for answer in answers):
        raise roles.uncertain_count(runs, role)
    # So that `@stem = @stem except NAME` is no error where that leaves nothing.
    found = answers[0] or [(leaf, ()) for leaf in scope.leaves() if leaf in said.not_stem]
    if not found:
        problem = f"nothing with parameters comes before the blocks of {roles.describe(scope)}"
        advice = "If something does, say which it is in a line such as '@stem = NAME'."
        raise Refusal(role, problem, advice, missing=True)
    return [cursor.to(node)._replace(cuts=cursor.cuts + cuts) for node, cuts in found]


def main_readings(outline: Outline, cursor: Cursor, role: Role, said: Said) -> list[Run]:
    """The main run at the cursor, once for each way to count it. Raises if there are several."""
    main = outline.runs.without(*cursor.indexed_axes).main(cursor.node)
    towers = list({(run.parent, run.stem): run for run in main}.values())
    if len(towers) < 2:
        return roles.readings(outline, cursor, role)
    # Data goes through a decoder last. Of other towers, the stored order is only a suggestion.
    towers.sort(key=lambda run: ("decoder" in str(run).lower(), next(run.leaves())[0].leaf))
    holders = {run.parent if run.stem else run.parent.parent for run in towers}
    members = (run.blocks[0].nodes[0] for run in towers)
    if len(holders) == 1 and any(map(outline.parts["attention"].covers, members)):
        raise _side_by_side(towers[:6], role)
    raise _several_towers(outline, towers[:6], role, said)


def blocks_of(run: Run) -> list[Located]:
    return [Located(leaf, layer.cuts if layer else (), i) for leaf, layer, i in run.leaves()]


def defined_blocks(leaves: Iterable[Cursor], scope: Node) -> list[Located]:
    """Those under `scope`, counted from the first of them."""
    inside = [(c, c.place.position) for c in leaves if c.place and scope in c.node.lineage()]
    positions = {position: i for i, position in enumerate(sorted({x for _, x in inside}))}
    return [Located(cursor.node, cursor.cuts, positions[position]) for cursor, position in inside]


def possible_output(outline: Outline, run: Run) -> Node | None:
    """The last member of a run of single layers, as in a plain MLP, unless a norm follows it."""
    last, *norms = run.blocks[-1].nodes
    features = Features(outline)
    if run.blocks[-1].layer or "block" in run.name.lower() or norms:
        return None
    is_single = features.is_lone(last) or outline.kinds.matrices(last) == 1
    return last if is_single and "norm" not in features.kinds(last) else None


def _side_by_side(runs: list[Run], role: Role) -> Refusal:
    problem = (
        f"the layers of all blocks lie side by side, as {quoted(map(str, runs), 6)}, and nothing "
        "says which of them make up one block"
    )
    advice = (
        "Name the layers that you mean, with 'decay' or 'lr' for their rates, or give each block "
        "a module of its own. The manual's page on limits lists this layout."
    )
    return Refusal(role, problem, advice)


def _several_towers(outline: Outline, runs: list[Run], role: Role, said: Said) -> Refusal:
    lists = [definition(run).removeprefix("@blocks = ") for run in runs]
    every = f"@blocks = {', '.join(lists)}"
    lines = [f"{every}  # if they run one after the other, in this order"]
    has_head = "head" in said.definitions or len(outline.heads(outline.view.root)) == 1
    if not has_head and (last := possible_output(outline, runs[-1])):
        lines.insert(0, f"{every}; @head = {last}  # if they run in this order, up to that output")
    lines += (f"@blocks = {text}  # for a rule that selects only that tower" for text in lists)
    advice = offer(lines, said.definitions)
    if role.name == "stem" and (stems := list(_stems_of_towers(outline, runs, role, said))):
        advice += f"\nFor the stem of one tower, write {' or '.join(stems)}."
    return Refusal(role, f"there are several runs of blocks: {quoted(map(str, runs), 6)}", advice)


def _stems_of_towers(outline: Outline, runs: list[Run], role: Role, said: Said) -> Iterator[str]:
    """Those that can be told."""
    for run in runs:
        scopes = (node for node in run.parent.lineage() if outline.runs.main(node) == [run])
        with contextlib.suppress(Refusal):
            if (scope := next(scopes, None)) and stem_at(outline, Cursor(scope), role, said):
                yield f"'{scope}.@stem'"


def _in_doubt(role: Role, unsure: list[Node], known: list[Node], said: Said) -> Refusal:
    problem = f"it is in doubt whether @stem, before the blocks, holds {quoted(map(str, unsure))}"
    own = said.definitions.get("stem")
    choices = {"if so": unsure} | ({"if not": []} if own or known else {})
    choices |= {f"if only '{layer}'": [layer] for layer in unsure[:MOST_SPLITS] if unsure[1:]}
    lines = []
    for comment, added in choices.items():
        excepted = [layer for layer in unsure if layer not in added] if own else []
        line = changed_definition("stem", own, known, added=added, excepted=excepted)
        lines.append(f"{line}  # {comment}")
    return Refusal(role, problem, offer(lines, said.definitions))
