"""The blocks that `decay` counts in a rule that has no brackets of its own to count them."""

from collections import defaultdict
from collections.abc import Iterator

from unifreeze.planning import stack_errors
from unifreeze.planning.cursor import BlockPosition, Cursor, Refusal
from unifreeze.planning.roles import uncertain_count
from unifreeze.planning.select import Matcher
from unifreeze.regions.intervals import Cuts, cuts_in_rank, cuts_meet
from unifreeze.spec.syntax import Role, Selector
from unifreeze.view.blocks import competing
from unifreeze.view.node import Node
from unifreeze.view.paths import common_prefix

_BLOCKS = Role("blocks")


def placed(matcher: Matcher, hits: list[Cursor]) -> list[Cursor]:
    """`hits`, followed by what each takes of each block, with that block's place.

    The hits themselves stay, because the blocks may be only some layers of a stacked array.
    Raises `Refusal` if the blocks are unclear.
    """
    blocks = defaultdict(list)
    for leaf, cuts, position in _blocks(matcher, {hit.node for hit in hits}):
        rank = len(matcher.outline.view.leaf(leaf).shape)
        blocks[leaf].append((cuts_in_rank(cuts, rank), BlockPosition(None, position)))
    return hits + [
        hit._replace(cuts=tuple(dict.fromkeys(hit.cuts + cuts)), place=place)
        for hit in hits
        for cuts, place in blocks.get(hit.node, ())
        if cuts_meet(hit.cuts, cuts)
    ]


def _blocks(matcher: Matcher, selected: set[Node]) -> Iterator[tuple[Node, Cuts, int]]:
    """Those that the spec defines, or else the main run of those that hold any of `selected`."""
    defined = matcher.leaves(Selector((_BLOCKS,))) if matcher.defines(_BLOCKS) else []
    if any(cursor.node in selected for cursor in defined):
        return ((c.node, c.cuts, c.place.position) for c in defined if c.place)
    scope = common_prefix(node.lineage() for node in selected)[-1]
    runs = matcher.outline.runs.under(scope)
    runs = competing([run for run in runs if any(n in selected for n, *_ in run.leaves())])
    if len({(run.parent, run.stem) for run in runs}) != 1:
        problem = f"'decay' finds {'several runs of' if runs else 'no'} blocks in this rule"
        advice = "Select the blocks with brackets, as in 'train @blocks[:] decay 0.8'."
        raise Refusal(_BLOCKS, problem, advice)
    if doubt := next((run.doubt for run in runs if run.doubt), None):
        problem = "it is in doubt what the blocks are for 'decay'"
        raise Refusal(_BLOCKS, problem, stack_errors.about_blocks(doubt))
    if len(runs) > 1:
        raise uncertain_count(runs, _BLOCKS)
    matcher.inferences.add_run(runs[0])
    return ((leaf, layer.cuts if layer else (), i) for leaf, layer, i in runs[0].leaves())
