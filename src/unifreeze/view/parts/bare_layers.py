"""Parts whose layers lie in a block with no module around them, such as `wq` or `fc1`."""

from collections.abc import Sequence

from unifreeze.view.excerpt import Excerpt
from unifreeze.view.leaf import Part
from unifreeze.view.node import Node
from unifreeze.view.parts import names
from unifreeze.view.parts.findings import Doubt, Findings
from unifreeze.view.parts.modules import Modules
from unifreeze.view.parts.shapes import Shapes

_ENDS = frozenset({"output", "post"})


class BareLayers:
    """Picks them by their names, and records a doubt where a part would be left incomplete."""

    def __init__(self, shapes: Shapes, modules: Modules, findings: dict[Part, Findings]) -> None:
        self._shapes, self._modules, self._findings = shapes, modules, findings

    def attention(self, module: Node, block: Node, layers: list[Node]) -> list[Node]:
        """Queries, keys and values, and the output layer that they or a module beside them lack."""
        found = self._modules.projections(module)
        rest = [x for x in layers if not (names.inputs(x.own) or self._shapes.is_conv(x))]
        named = [x for x in rest if names.named_part(x.own) == "attention"]
        named = [x for x in named if not names.is_output(x.own)]
        if module is block or not self._modules.holds(block, "attention"):
            found += filter(self._shapes.is_linear, named)
        rest = [x for x in rest if names.named_part(x.own) != "attention" or names.is_output(x.own)]
        outputs = [x for x in rest if names.is_output(x.own)]
        if prefixed := [x for x in outputs if names.mentions(x.own, "attention")]:
            return found + prefixed
        if not found and not any(map(self._lacks_output, self._modules.contents(module))):
            return []
        rest = [x for x in rest if not names.mentions(x.own, "mlp")]
        # `wo` and `output` may end the MLP, and do if they have a layer to pair with there.
        of_mlp = self._shapes.paired([x for x in rest if names.is_mlp_layer(x.own)])
        chosen = [x for x in outputs if not names.is_mlp_layer(x.own)]
        chosen = chosen or [x for x in outputs if x not in of_mlp or self._shapes.is_square(x)]
        if len(chosen) > 1:
            self.doubt("attention", chosen, "any of these could be its output layer")
        elif not chosen and (square := list(filter(self._shapes.is_square, rest))):
            self.doubt("attention", square, "its output layer may be among these")
        return found + (chosen if len(chosen) == 1 else [])

    def mlp(self, module: Node, block: Node, layers: list[Node]) -> list[Node]:
        """The layers with an MLP's names, or a mixture of experts that stands in its place."""
        mixture = self._modules.mixture(module)
        layers = [x for x in layers if x not in mixture and not names.is_aside(x.own)]
        found = [x for x in layers if names.is_mlp_layer(x.own) and not self._shapes.is_conv(x)]
        if mixture:
            return [*mixture, *self._shapes.paired(found)]
        if len(layers) == 1 and names.named_part(layers[0].own) == "mlp":
            return layers
        named = set(found)
        others = [x for x in layers if x not in named]
        if not (self._shapes.all_paired(found) and self._are_mlp(found, others, module, block)):
            return []
        widths = set(map(self._shapes.widths, found))
        alike = [x for x in others if self._shapes.widths(x) in widths]
        if alike := [x for x in alike if not self._shapes.is_conv(x)]:
            self.doubt("mlp", alike, "the layers of the MLP beside it have the same widths")
        return found

    def as_module(self, module: Node, part: Part, layers: list[Node]) -> Node:
        """These layers of `module` with their biases. The norm in an `output` is the block's."""
        kept = []
        for layer in self._shapes.with_biases(layers):
            inside = [x for x in layer.children.values() if not self._shapes.is_norm(x)]
            has_norm = len(inside) < len(layer.children)
            kept += inside if has_norm and not _ENDS.isdisjoint(names.words(layer.own)) else [layer]
        if any(x.leaf is not None for x in layers) and (stray := self._shapes.stray_biases(module)):
            self.doubt(part, stray, "no name tells whose bias it is")
        if len(kept) == 1 and names.named_part(kept[0].own):
            return kept[0]
        return module if sum(x.arrays for x in kept) == module.arrays else Excerpt(module, kept)

    def doubt(self, part: Part, nodes: Sequence[Node], cause: str) -> None:
        self._findings[part].doubts.append(Doubt(self._shapes.with_biases(nodes), cause))

    def _lacks_output(self, node: Node) -> bool:
        inside = self._modules.contents(node)
        return self._modules.part(node) == "attention" and all(names.inputs(x.own) for x in inside)

    def _are_mlp(self, layers: list[Node], others: list[Node], module: Node, block: Node) -> bool:
        """Adapters and gates on channels have such names too, but they narrow first."""
        if any(names.mentions(x.own, "mlp") or "inter" in x.own for x in layers):
            return True
        if self._modules.holds(module, "attention") and not self._modules.holds(module, "mlp"):
            return True
        if self._shapes.is_gated(layers) and any(map(self._shapes.is_conv, others)):
            return False
        return self._shapes.widen(layers, block)
