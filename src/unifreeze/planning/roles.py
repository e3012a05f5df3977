"""The built-in roles: kinds, `@blocks` and `@head`."""

import functools
from collections.abc import Callable

from unifreeze.planning import stack_errors
from unifreeze.planning.brackets import Members, run_identity
from unifreeze.planning.cursor import Cursor, Refusal
from unifreeze.planning.part_roles import PARTS
from unifreeze.planning.spelling import definition
from unifreeze.spec.syntax import Index, Role
from unifreeze.view.blocks import Run
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline

KINDS = ("bias", "conv", "embedding", "linear", "norm")
BUILT_IN = (*KINDS, *PARTS, "blocks", "head", "stem")


def of_kind(outline: Outline, cursor: Cursor, role: Role) -> list[Cursor]:
    kinds = outline.kinds
    return [
        cursor.to(node)._replace(by_kind=True)
        for node in cursor.node.leaves()
        if (kinds.is_bias(node) if role.name == "bias" else kinds.of(node) == role.name)
    ]


def readings(outline: Outline, cursor: Cursor, role: Role) -> list[Run]:
    """The main run at the cursor, once for each way to count it."""
    scope = cursor.node
    runs = outline.runs.without(*cursor.indexed_axes).main(scope)
    if not runs:
        raise Refusal(
            role,
            f"there is no run of repeated blocks in {describe(scope)}",
            "Name them in a line such as '@blocks = stage1, stage2', or declare layers that are "
            "stacked for scan with 'stacked NAME axis 0'.",
            missing=True,
        )
    if len({(run.parent, run.stem) for run in runs}) > 1:
        raise _competition(outline, runs, role)
    if doubt := next((run.doubt for run in runs if run.doubt), None):
        problem = f"it is in doubt what the blocks of {describe(scope)} are"
        raise Refusal(role, problem, stack_errors.about_blocks(doubt))
    return runs


def blocks(outline: Outline, cursor: Cursor, role: Role) -> tuple[Run, Members]:
    """The main run at the cursor, and what brackets count in it."""
    runs = readings(outline, cursor, role)
    members = [Members(f"@blocks ({run})", run_identity(run), run.blocks) for run in runs]
    if len(runs) == 1:
        return runs[0], members[0]
    return runs[0], _Readings(members, functools.partial(uncertain_count, runs, role))


class _Readings(Members):
    """Several ways to count one run. They answer where they all select the same."""

    def __init__(self, readings: list[Members], refusal: Callable[[], Refusal]) -> None:
        super().__init__(readings[0].name, readings[0].run, readings[0].blocks)
        self._readings, self._refusal = readings, refusal

    def every(self, cursor: Cursor, *, void: bool = False) -> list[Cursor]:
        raise self._refusal()

    def picked(self, cursor: Cursor, index: Index) -> list[Cursor]:
        try:
            first, *others = (members.picked(cursor, index) for members in self._readings)
        except Refusal:
            raise self._refusal() from None
        if any(_selected(other) != _selected(first) for other in others):
            raise self._refusal()
        return first


def _selected(cursors: list[Cursor]) -> list[tuple[Cursor, int]]:
    """What they select, each with its distance from the last, which `decay` goes by."""
    chosen = [(c._replace(place=None), c.place.position) for c in cursors if c.place and not c.void]
    return [(cursor, chosen[-1][1] - position) for cursor, position in chosen]


def uncertain_count(runs: list[Run], role: Role) -> Refusal:
    lines = (f"\n    {definition(run)}  # {len(run.blocks)} {run.reading}" for run in runs)
    problem = f"the blocks of '{runs[0]}' can be counted in {len(runs)} ways, which disagree here"
    advice = f"Add one of these lines, or one like them:{''.join(lines)}"
    if last := next((run.blocks[-1] for run in runs if run.blocks[-1].layer), None):
        advice += f"\nIn a scanned cycle, name the layers: the last is '{last.nodes[0]}[-1]'."
    return Refusal(role, problem, advice)


def _competition(outline: Outline, runs: list[Run], role: Role) -> Refusal:
    runs = runs[:6]
    selectors, lines = [], []
    for run in runs:
        scopes = (node for node in run.parent.lineage() if outline.runs.main(node) == [run])
        if scope := next(scopes, None):
            selectors.append(f"'{scope}.@blocks'")
        else:
            lines.append(f"\n    {definition(run)}  # {len(run.blocks)} {run.reading or 'blocks'}")
    ways = [f"write {' or '.join(selectors)}"] if selectors else []
    ways += [f"add one of these lines:{''.join(lines)}"] if lines else []
    advice = ", or ".join(ways) + ("" if lines else ".")
    found = ", ".join(f"'{run}' ({len(run.blocks)})" for run in runs)
    problem = f"several runs of blocks compete for @blocks: {found}"
    return Refusal(role, problem, advice[0].upper() + advice[1:])


def heads(outline: Outline, scope: Node, role: Role) -> list[Node]:
    """The output layer, and its twin if the model is distilled."""
    layers, twins, may_be_inner = outline.head(scope)
    if not layers:
        raise Refusal(
            role,
            f"there is no output layer with parameters of its own in {describe(scope)}",
            "It may be tied to the embedding, or have an unusual name. Name it, or say which it "
            "is in a line such as '@head = NAME'.",
            missing=True,
        )
    if len(layers) > 1 and not twins:
        raise _several_heads(layers, role)
    if may_be_inner:
        raise Refusal(
            role,
            f"@head is in doubt: '{layers[0]}' may serve only one part of {describe(scope)}, "
            "whose own output layer may be tied to the embedding or have an unusual name",
            f"Name the layer that you mean, or add the line '@head = {layers[0]}'.",
        )
    for layer in layers:
        _refuse_tied(outline, layer, role)
    return layers


def _several_heads(layers: list[Node], role: Role) -> Refusal:
    names = ", ".join(f"'{layer}'" for layer in layers[:6])
    lines = " or ".join(f"'@head = {layer}'" for layer in layers[:6])
    advice = f"Name the layers that you mean, or add a line such as {lines}."
    return Refusal(role, f"@head is in doubt between {names}", advice)


def _refuse_tied(outline: Outline, layer: Node, role: Role) -> None:
    view, inside = outline.view, set(layer.walk())
    for node in view.parameters(layer):
        leaf = view.leaf(node)
        for address in (leaf.address, *leaf.aliases):
            if view.find(address) not in inside:
                raise Refusal(
                    role,
                    f"@head is tied: '{node}' is also '{view.find(address)}'",
                    f"Write '{layer}' to train them as the one parameter that they are.",
                )
    if all(map(outline.kinds.is_bias, view.parameters(layer))):
        raise Refusal(
            role,
            f"@head is tied: '{layer}' has only a bias, so its matrix must be the embedding",
            f"Write '{layer}' to train that bias, and '@embedding' for the tables.",
        )


def describe(scope: Node) -> str:
    return f"'{scope}'" if scope.parent else "this model"
