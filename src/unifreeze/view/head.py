"""Which layers could be a model's output layer."""

import re
from collections import Counter
from typing import NamedTuple

from unifreeze.view.blocks import Run, RunFinder, competing
from unifreeze.view.kinds import Kinds
from unifreeze.view.node import Node
from unifreeze.view.view import View, shared_chain

# The first of these that any layer answers to decides. The last two are everyday names inside
# other modules too, so they count only at the top of the model or beside its blocks.
_SURE = re.compile(
    r"(?!conv_head)(?:\w+_)?(?:heads?|classif(?:ier)?)(?:_\w+)?|\w*[a-z]Head(?:_\d+)?|fc|cls"
    r"|predictions|(?:(?!pre_)\w+_)?logits(?:_\w+)?|unembed\w*|embed_out",
    re.IGNORECASE,
)
_LIKELY = re.compile(
    r"(?:out|output|final|last)(?:_(?:layer|proj|projection|dense|linear|fc))?|readout|score"
    r"|qa_outputs|(?:fc|conv|proj|dense|linear)_(?:out|final)|conv_head",
    re.IGNORECASE,
)
_UNNAMED = re.compile(r"(?:dense|linear)(?:_?\d+)?", re.IGNORECASE)
_AFTER_FC = re.compile(r"fc_?\d+", re.IGNORECASE)
_PREDICTS = re.compile(r"class|cls|logit|lm_?head|predict|unembed", re.IGNORECASE)
_SIDE = re.compile(r"(?:^|_)aux", re.IGNORECASE)
_DISTILLED = re.compile(r"(?:^|_)(?:dist|distill\w*)(?:_|$)", re.IGNORECASE)
_FUSED = re.compile(r"qkv|in_proj", re.IGNORECASE)


class Heads(NamedTuple):
    layers: list[Node]
    """The layers that look like the head. More than one means doubt, unless they are `twins`."""
    twins: bool = False
    """Whether they are a head and its copy for distillation, which predict together."""
    may_be_inner: bool = False
    """Whether the only one may serve a part of the model, whose real head is tied or unnamed."""


class HeadFinder:
    def __init__(self, scope: Node, view: View, kinds: Kinds, runs: RunFinder) -> None:
        self._scope, self._view, self._kinds = scope, view, kinds
        # Where a stack may be an ensemble, the head is sought as in one of its members.
        self._runs = [_within_ensemble(run) for run in runs.under(scope)]
        self._main = competing(self._runs)
        self._blocks = {node for run in self._runs if run.composite for node in _members(run)}
        self._tops = {*shared_chain(scope), *(n for r in self._main for n in r.parent.lineage())}
        self._vocabularies = set(kinds.vocabularies.values())

    def find(self) -> Heads:
        layers = self._candidates()
        layers = [n for n in layers if not _SIDE.search(str(n))] or layers
        layers = self._without_poolers(layers)
        inner = self._inner(layers)
        if len(inner) < len(layers):
            # A tower's own head gives way to the model's. Two heads at the top are in doubt.
            layers = [n for n in layers if n not in inner or not inner[n]]
        return Heads(layers, self._are_twins(layers), len(layers) == 1 and layers[0] in inner)

    def _candidates(self) -> list[Node]:
        """The layers that ties give away, and those with the best names."""
        sure, likely = self._named(self._scope, _SURE), self._named(self._scope, _LIKELY)
        if sure and all(node.own.lower() == "fc" for node in sure):
            # `fc` names hidden layers as well, so it does not outrank another candidate.
            sure += self._named(self._scope, _AFTER_FC) + likely
        elif sure:
            sure += filter(self._gives_tokens, likely)
        found = sure or likely or self._unnamed()
        if found and not any(map(self._gives_tokens, found)):
            # What is called the head may only prepare for the layer that has the logits.
            beside = {layer.parent: None for layer in found if layer.parent}
            plain = (n for top in beside for n in top.layers() if not n.layers())
            found += (n for n in plain if n not in self._blocks and self._gives_tokens(n))
        covered = {node for layer in found for node in layer.walk()}
        found += (layer for layer in self._tied_to_tables() if layer not in covered)
        chosen = dict.fromkeys(found)
        return [n for n in chosen if not any(above in chosen for above in n.lineage()[:-1])]

    def _named(self, node: Node, names: re.Pattern[str]) -> list[Node]:
        layers = []
        for child in node.layers():
            name = child.own
            if child in self._blocks or "multi" in name.lower() or name.startswith("pre_"):
                continue
            if names.fullmatch(name) and self._weights(child):
                layers.append(child)
            elif names is _SURE or child in self._tops:
                layers += self._named(child, names)
        return layers

    def _unnamed(self) -> list[Node]:
        found = self._named(self._scope, _UNNAMED)
        leads_in = len(found) == 1 and _leads_into(found[0], self._main, self._view, self._kinds)
        return [] if leads_in else found

    def _tied_to_tables(self) -> list[Node]:
        """The linear layers whose matrix is a table of tokens, whatever they are called."""
        leaves = dict.fromkeys(map(self._view.leaf, self._kinds.vocabularies))
        uses = (use for leaf in leaves for use in (leaf, *leaf.other_uses) if use.kind == "linear")
        layers = filter(None, (self._view.find(use.address[:-1]) for use in uses))
        return [layer for layer in layers if self._scope in layer.lineage()[:-1]]

    def _without_poolers(self, layers: list[Node]) -> list[Node]:
        """Beside a `classifier`, a `head` that only hands features on to it is no output layer."""
        named = [layer for layer in layers if _PREDICTS.search(layer.own)]
        taken = {width for layer in named for width in self._widths(layer)}

        def hands_on(layer: Node) -> bool:
            # Any other width is that of a hidden layer, which two matrices have.
            return all(n > 1 or width in taken for width, n in self._widths(layer).items())

        return [n for n in layers if not (named and n.own == "head" and hands_on(n))]

    def _inner(self, layers: list[Node]) -> dict[Node, bool]:
        """Those that may serve only a part of the model, and whether each is inside a tower."""
        own = set(layers)
        towers = {
            run.parent
            for run in self._runs
            if run.composite and not run.singles and own.isdisjoint(run.parent.lineage())
        }
        if len(towers) < 2:
            return {}
        held = Counter(node for tower in towers for node in tower.lineage())
        has_tokens = any(self._scope in table.lineage() for table in self._kinds.vocabularies)
        found = {}
        for layer in layers:
            in_tower = next(filter(None, map(held.get, layer.lineage()[::-1]))) < len(towers)
            name = layer.own.lower()
            is_head = name in ("head", "heads") or _PREDICTS.search(name)
            is_for_a_task = "head" in name and not is_head
            # One sign is not enough: each of them alone is common in a model's only head.
            signs = in_tower + has_tokens + is_for_a_task
            if signs > 1 and (is_for_a_task or not self._gives_tokens(layer)):
                found[layer] = in_tower
        return found

    def _are_twins(self, layers: list[Node]) -> bool:
        if len(layers) != 2 or sum(bool(_DISTILLED.search(n.own)) for n in layers) != 1:
            return False
        first, second = layers
        return first.parent is second.parent and self._widths(first) == self._widths(second)

    def _gives_tokens(self, layer: Node) -> bool:
        """Whether it has an output for each row of a table of tokens."""
        tables = self._kinds.vocabularies
        features = {self._kinds.in_one_layer(table)[1] for table in tables}
        shapes = (self._kinds.in_one_layer(node) for node in self._weights(layer))
        return any(max(shape, default=0) in self._vocabularies - features for shape in shapes)

    def _weights(self, layer: Node) -> list[Node]:
        return [n for n in self._view.parameters(layer) if self._kinds.of(n) in ("linear", "conv")]

    def _widths(self, layer: Node) -> Counter[int]:
        """How many of its matrices have each length, fused attention projections aside."""
        matrices = (n for n in self._weights(layer) if self._kinds.matrices(n))
        plain = (n for n in matrices if not _FUSED.search(".".join(n.path[-2:])))
        return Counter(width for n in plain for width in set(self._kinds.in_one_layer(n)))


def _within_ensemble(run: Run) -> Run:
    may_be_ensemble = run.doubt and run.doubt.readings[0].counts is None
    return (run.doubt.inside or run) if run.doubt and may_be_ensemble else run


def _members(run: Run) -> set[Node]:
    """Its blocks, or the stages that they are in."""
    depth = len(run.parent.lineage())
    nodes = (node for block in run.blocks for node in block.nodes)
    return {above for node in nodes for above in (*node.lineage()[depth:], node)}


def _leads_into(layer: Node, runs: list[Run], view: View, kinds: Kinds) -> bool:
    """Whether `layer` gives the blocks' width and takes another, as an input projection does."""
    weight = layer.child("weight")
    if weight is None or weight.leaf is None or len(shape := kinds.in_one_layer(weight)) != 2:
        return False
    ends = (n for run in runs if run.composite for n in run.blocks[-1].nodes)
    inside = [leaf for node in ends for leaf in view.parameters(node)]
    if any(kinds.of(leaf) == "conv" for leaf in inside):
        return False  # The head may take their output flattened.
    widths = {width for leaf in inside for width in kinds.in_one_layer(leaf)[-2:]}
    # A hand-written layer need not follow its framework, so then the weight's name says more.
    stored = view.leaf(weight)
    outputs_first = stored.order == "out_in" if stored.info.axes else weight.own == "weight"
    takes, gives = shape[::-1] if outputs_first else shape
    return gives in widths and not any(takes == n * width for width in widths for n in (1, 2))
