"""Layers that are stored beside the blocks and run among them, and the norms that follow those."""

from collections.abc import Mapping, Sequence

from unifreeze.view.depths.signs import (
    PLAIN_CONV,
    PLAIN_LINEAR,
    Features,
    count_of,
    family_of,
    is_named_batch_norm,
    phrase,
    side_by_name,
)
from unifreeze.view.depths.spans import Spans
from unifreeze.view.node import Node


class Between:
    """For the layers that one module holds beside its blocks, and whose names give no side."""

    def __init__(
        self, features: Features, spans: Spans, module: Node, layers: Sequence[Node]
    ) -> None:
        self._features, self._spans, self._module = features, spans, module
        self._layers = [layer for layer in layers if side_by_name(layer) is None]

    def bridges(self) -> dict[Node, int]:
        """Those that alone can turn the features of one stage into those of the next."""
        start, stop = self._spans.of[self._module]
        main, widths = self._spans.main_widths, self._spans.widths
        changes = [i for i in range(start + 1, stop) if widths(i) != widths(i - 1)]
        found = {}
        for layer in filter(self._features.is_lone, self._layers if changes else ()):
            [(takes, gives)] = self._features.maps(layer)
            gaps = [i for i in changes if takes in main(i - 1) - widths(i) and gives in main(i)]
            if len(gaps) == 1 and gives not in main(start) and takes not in widths(stop - 1):
                found[layer] = gaps[0]
        return found

    def norms(self, placed: Mapping[Node, int]) -> tuple[dict[Node, int], dict[Node, int]]:
        """The positions of the norms that follow a layer among the blocks, and of those that may.

        `placed` has the layers that lie between stages.
        """
        features, (_, stop) = self._features, self._spans.of[self._module]
        blocks = {x: self._spans.of[x] for x in self._spans.holders(self._module)}
        inner = {x: span.start for x, span in blocks.items() if span.stop - span.start == 1}
        bare = {
            x: position
            for x, position in (inner | dict(placed)).items()
            if features.is_lone(x) and "norm" not in features.kinds(x)
        }
        sure, possible = {}, {}
        norms = list(filter(features.is_norm, self._layers))
        pairs = {norm: [x for x in bare if self._are_paired(x, norm)] for norm in norms}
        paired = {x for layers in pairs.values() for x in layers}
        # Where all blocks are single layers, a norm without its number is the final one.
        is_mixed = not all(map(features.is_lone, blocks))
        free = [x for x in bare if is_mixed and x not in paired and features.only_convolves(x)]
        for norm, layers in pairs.items():
            could_be_final = not layers and features.widths(norm) <= self._spans.widths(stop - 1)
            if not layers and (is_named_batch_norm(norm) or len(family_of(norm)) > 1):
                layers = [x for x in free if self._feeds(x, norm)]
            if layers:
                (possible if could_be_final or layers[1:] else sure)[norm] = bare[layers[0]]
        return sure, possible

    def _are_paired(self, layer: Node, norm: Node) -> bool:
        """Whether `Conv_1` has `BatchNorm_1`, as the others of its family have theirs."""
        if count_of(layer) != count_of(norm) or phrase(layer) not in PLAIN_CONV + PLAIN_LINEAR:
            return False
        layers, norms = family_of(layer), family_of(norm)
        is_regular = len(norms) > 1 and abs(len(layers) - len(norms)) < 2
        shared = layers.keys() & norms.keys()
        return is_regular and all(self._feeds(layers[i][0], norms[i][0]) for i in shared)

    def _feeds(self, layer: Node, norm: Node) -> bool:
        return self._features.ends(layer)[1] == self._features.widths(norm)
