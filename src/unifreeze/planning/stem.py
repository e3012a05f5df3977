"""The role `@stem`, and what a spec's own definitions say about the layers around the blocks."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from unifreeze.planning import roles
from unifreeze.planning.cursor import Cursor, NoMatch, Refusal
from unifreeze.planning.spelling import changed_definition, offer
from unifreeze.spec.syntax import Role, Selection, Selector
from unifreeze.text import quoted
from unifreeze.view.blocks import Run
from unifreeze.view.depths.finder import STEM, Depths, Part
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline


class Said(NamedTuple):
    """What the definitions of a spec say, as far as the stem depends on it."""

    definitions: Mapping[str, Selection]
    blocks: list[Cursor]
    """The leaves of its own `@blocks`."""
    head: set[Node]
    """The leaves of its own `@head`."""
    named: set[Node]
    """The leaves that its own `@stem` names or excepts, apart from the built-in one."""

    @classmethod
    def read(
        cls, definitions: Mapping[str, Selection], leaves: Callable[[Selector], list[Cursor]]
    ) -> "Said":
        """A selector that fails says nothing here. Its own definition reports that."""

        def matched(*selectors: Selector) -> list[Cursor]:
            found = []
            for selector in selectors:
                with contextlib.suppress(NoMatch, Refusal):
                    found += (cursor for cursor in leaves(selector) if not cursor.void)
            return found

        blocks, head = (
            matched(Selector((Role(name),))) if name in definitions else []
            for name in ("blocks", "head")
        )
        own = definitions.get("stem")
        named = matched(*own.selectors, *own.excepted) if own else []
        return cls(definitions, blocks, {c.node for c in head}, {c.node for c in named})


def stem_at(outline: Outline, cursor: Cursor, role: Role, said: Said) -> list[Cursor]:
    """What comes before the blocks at the cursor."""
    view, scope = outline.view, cursor.node
    readings = [defined] if (defined := defined_blocks(said.blocks, scope)) else []
    runs = [] if readings else roles.readings(outline, cursor, role)
    answers = []
    for blocks in readings or map(blocks_of, runs):
        depths = Depths(outline, scope, blocks)
        found = [(part.node, part.cuts) for part in depths.others if part.depth == STEM]
        unsure = []
        for node in (node for node, may_be_stem in depths.unknown.items() if may_be_stem):
            leaves = set(view.parameters(node)) - said.head
            if not leaves <= said.named:
                unsure.append(node)
            elif leaves:
                found.append((node, ()))
        if unsure:
            raise _in_doubt(role, unsure, [node for node, _ in found], said)
        answers.append([(x, cuts) for node, cuts in found for x in _without(node, said.head)])
    if any(answer != answers[0] for answer in answers):
        raise roles.uncertain_count(runs, role)
    if not answers[0]:
        problem = f"nothing with parameters comes before the blocks of {roles.describe(scope)}"
        advice = "If something does, say which it is in a line such as '@stem = NAME'."
        raise Refusal(role, problem, advice, missing=True)
    return [cursor.to(node)._replace(cuts=cursor.cuts + cuts) for node, cuts in answers[0]]


def blocks_of(run: Run) -> list[Part]:
    return [Part(leaf, layer.cuts if layer else (), i) for leaf, layer, i in run.leaves()]


def defined_blocks(leaves: Iterable[Cursor], scope: Node) -> list[Part]:
    """Those under `scope`, counted from the first of them."""
    inside = [(c, c.place.position) for c in leaves if c.place and scope in c.node.lineage()]
    positions = {position: i for i, position in enumerate(sorted({x for _, x in inside}))}
    return [Part(cursor.node, cursor.cuts, positions[position]) for cursor, position in inside]


def _without(node: Node, leaves: set[Node]) -> list[Node]:
    """The node, or if it holds any of `leaves`, its other leaves."""
    own = node.leaves()
    return [node] if leaves.isdisjoint(own) else [leaf for leaf in own if leaf not in leaves]


def _in_doubt(role: Role, unsure: list[Node], known: list[Node], said: Said) -> Refusal:
    problem = f"it is in doubt whether @stem, before the blocks, holds {quoted(map(str, unsure))}"
    own = said.definitions.get("stem")
    lines = [f"{changed_definition('stem', own, known, added=unsure)}  # if so"]
    if own or known:
        without = changed_definition("stem", own, known, excepted=unsure if own else ())
        lines.append(f"{without}  # if not")
    return Refusal(role, problem, offer(lines, said.definitions))
