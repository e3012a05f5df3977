"""The built-in roles: kinds, `@blocks` and `@head`."""

from unifreeze.planning.brackets import Members
from unifreeze.planning.cursor import Cursor, Refusal
from unifreeze.spec.syntax import Role
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline
from unifreeze.view.paths import common_prefix

KINDS = ("bias", "conv", "embedding", "linear", "norm")
BUILT_IN = (*KINDS, "blocks", "head")


def of_kind(outline: Outline, cursor: Cursor, role: Role) -> list[Cursor]:
    kinds = outline.kinds
    return [
        cursor.to(node)._replace(by_kind=True)
        for node in cursor.node.leaves()
        if (kinds.is_bias(node) if role.name == "bias" else kinds.of(node) == role.name)
    ]


def blocks(outline: Outline, cursor: Cursor, role: Role) -> Members:
    scope = cursor.node
    runs = outline.runs.without(*cursor.indexed_axes).main(scope)
    if not runs:
        raise Refusal(
            role,
            f"there is no run of repeated blocks in {_describe(scope)}",
            "Name them in a line such as '@blocks = stage1, stage2', or declare layers that are "
            "stacked for scan with 'stacked NAME axis 0'.",
            missing=True,
        )
    if len(runs) > 1:
        found = ", ".join(f"'{run}' ({len(run.blocks)})" for run in runs[:6])
        forks = [run.parent.lineage() for run in runs]
        depth = len(common_prefix(forks))
        choices = dict.fromkeys(
            f"'{fork[depth]}.@blocks'" if depth < len(fork) else f"'{run}'"
            for run, fork in zip(runs[:6], forks, strict=False)
        )
        raise Refusal(
            role,
            f"several runs of blocks compete for @blocks: {found}",
            f"Write {' or '.join(choices)}.",
        )
    if runs[0].doubt:
        raise Refusal(
            role, f"it is in doubt what the blocks of {_describe(scope)} are", runs[0].doubt
        )
    return Members(f"@blocks ({runs[0]})", runs[0].parent, runs[0].blocks)


def head(outline: Outline, scope: Node, role: Role) -> Node:
    found = outline.heads(scope)
    advice = "Name it, or say which it is in a line such as '@head = {}'."
    if not found:
        raise Refusal(
            role,
            f"there is no output layer with parameters of its own in {_describe(scope)}",
            "It may be tied to the embedding, or have an unusual name. " + advice.format("NAME"),
            missing=True,
        )
    if len(found) > 1:
        names = ", ".join(f"'{node}'" for node in found[:6])
        raise Refusal(role, f"@head is in doubt between {names}", advice.format(found[-1]))
    for node in outline.view.parameters(found[0]):
        leaf = outline.view.leaf(node)
        inside = set(found[0].walk())
        for address in (leaf.address, *leaf.aliases):
            if outline.view.find(address) not in inside:
                raise Refusal(
                    role,
                    f"@head is tied: '{node}' is also '{outline.view.find(address)}'",
                    f"Write '{found[0]}' to train them as the one parameter that they are.",
                )
    return found[0]


def _describe(scope: Node) -> str:
    return f"'{scope}'" if scope.parent else "this model"
