"""Which layers could be a model's output layer."""

import re

from unifreeze.view.blocks import Run, RunFinder, competing
from unifreeze.view.kinds import Kinds
from unifreeze.view.node import Node
from unifreeze.view.view import View, shared_chain

# The first of these that any layer answers to decides. The last two are everyday names inside
# other modules too, so they count only at the top of the model or beside its blocks.
_SURE = re.compile(
    r"(?!conv_head)(?:\w+_)?(?:heads?|classifier)(?:_\w+)?|\w*[a-z]Head(?:_\d+)?|fc|cls|predictions"
    r"|(?:(?!pre_)\w+_)?logits(?:_\w+)?|unembed\w*|embed_out",
    re.IGNORECASE,
)
_LIKELY = re.compile(
    r"(?:out|output|final)(?:_(?:layer|proj|projection|dense|linear))?|readout|score|qa_outputs"
    r"|(?:fc|conv|proj|dense|linear)_(?:out|final)|conv_head",
    re.IGNORECASE,
)
_AFTER_FC = re.compile(r"fc_?\d+", re.IGNORECASE)
_UNNAMED = re.compile(r"(?:dense|linear)(?:_?\d+)?", re.IGNORECASE)


def head_candidates(scope: Node, view: View, kinds: Kinds, runs: RunFinder) -> list[Node]:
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

    sure = named(scope, _SURE)
    if sure and all(node.own.lower() == "fc" for node in sure):
        # `fc` names hidden layers as well, so it does not outrank another candidate.
        return sure + named(scope, _AFTER_FC) + named(scope, _LIKELY)
    if likely := sure or named(scope, _LIKELY):
        return likely
    unnamed = named(scope, _UNNAMED)
    return [] if len(unnamed) == 1 and _leads_into(unnamed[0], main, view, kinds) else unnamed


def _leads_into(layer: Node, runs: list[Run], view: View, kinds: Kinds) -> bool:
    """Whether `layer` gives the blocks' width and takes another, as an input projection does."""
    weight = layer.child("weight")
    if weight is None or weight.leaf is None or len(shape := view.leaf(weight).shape) != 2:
        return False
    ends = (n for run in runs if run.composite for n in run.blocks[-1].nodes)
    inside = [leaf for node in ends for leaf in view.parameters(node)]
    if any(kinds.of(leaf) == "conv" for leaf in inside):
        return False  # The head may take their output flattened.
    widths = {width for leaf in inside for width in view.leaf(leaf).shape[-2:]}
    # A hand-written layer need not follow its framework, so then the weight's name says more.
    stored = view.leaf(weight)
    outputs_first = stored.order == "out_in" if stored.info.axes else weight.own == "weight"
    takes, gives = shape[::-1] if outputs_first else shape
    return gives in widths and not any(takes == n * width for width in widths for n in (1, 2))
