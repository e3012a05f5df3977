"""Which layers could be a model's output layer."""

import re

from unifreeze.view.blocks import Runs, competing
from unifreeze.view.kinds import Kinds
from unifreeze.view.node import Node
from unifreeze.view.view import View, shared_chain

# The first of these that any layer answers to decides. The last two are everyday names inside
# other modules too, so they count only at the top of the model or beside its blocks.
_SURE = re.compile(
    r"(?:\w+_)?(?:heads?|classifier)(?:_\w+)?|\w*[a-z]Head(?:_\d+)?|fc"
    r"|(?:(?!pre_)\w+_)?logits(?:_\w+)?|unembed\w*|embed_out",
    re.IGNORECASE,
)
_LIKELY = re.compile(
    r"(?:out|output|final)(?:_(?:layer|proj|projection|dense|linear))?|readout|score|qa_outputs",
    re.IGNORECASE,
)
_UNNAMED = re.compile(r"(?:dense|linear)(?:_?\d+)?", re.IGNORECASE)


def head_candidates(scope: Node, view: View, kinds: Kinds, runs: Runs) -> list[Node]:
    """The layers under `scope` that look like its head. More than one means doubt."""
    found = runs.under(scope)
    main = competing(found)
    inside = {n for run in found if run.composite for block in run.blocks for n in block.nodes}
    tops = {*shared_chain(scope), *(node for run in main for node in run.parent.lineage())}

    def outputs(node: Node) -> bool:
        return any(kinds.of(leaf) in ("linear", "conv") for leaf in view.parameters(node))

    def named(node: Node, names: re.Pattern[str]) -> list[Node]:
        layers = []
        for child in node.layers():
            if child in inside or "multi" in child.own.lower() or child.own.startswith("pre_"):
                continue
            if names.fullmatch(child.own) and outputs(child):
                layers.append(child)
            elif names is _SURE or child in tops:
                layers += named(child, names)
        return layers

    return named(scope, _SURE) or named(scope, _LIKELY) or named(scope, _UNNAMED)
