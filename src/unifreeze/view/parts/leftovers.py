"""The layers of a block that no name has put into a part: plainly an MLP, neither, or in doubt."""

from dataclasses import dataclass, field

from unifreeze.view.node import Node
from unifreeze.view.parts import names
from unifreeze.view.parts.bare_layers import BareLayers
from unifreeze.view.parts.shapes import Shapes


@dataclass
class BlockRecord:
    """What has been found in a block so far."""

    node: Node
    attentions: int = 0
    mlps: int = 0
    rest: dict[Node, list[Node]] = field(default_factory=dict)
    """The layers that are in no part, by the module that holds them."""
    with_projections: set[Node] = field(default_factory=set)
    """The modules in which queries, keys and values lie bare."""


class Leftovers:
    def __init__(self, block: BlockRecord, shapes: Shapes, bare: BareLayers) -> None:
        self._block, self._shapes, self._bare = block, shapes, bare
        groups = {holder: self._candidates(holder) for holder in block.rest}
        self._groups = {holder: layers for holder, layers in groups.items() if layers}

    def settle(self) -> list[Node]:
        """The MLPs that shapes alone give away. Records a doubt about what else may be a part."""
        holders = [] if self._block.mlps else list(filter(self._is_mlp, self._groups))
        found = [self._bare.as_module(x, "mlp", self._groups.pop(x)) for x in holders]
        self._block.mlps += len(found)
        layers = [layer for group in self._groups.values() for layer in group]
        paired = self._shapes.paired(layers)
        wide = [x for x in paired if self._shapes.widens(x, self._block.node)]
        self._doubt_mlp(layers, paired, wide)
        self._doubt_attention(set(wide))
        return found

    def _candidates(self, holder: Node) -> list[Node]:
        """Its linear layers, unless it is a recurrence or a module around a convolution."""
        shapes, block = self._shapes, self._block.node
        layers = [x for x in self._block.rest[holder] if not names.is_recurrent(x.own)]
        layers = [x for x in layers if not names.is_aside(x.own)]
        has_conv = any(map(shapes.is_conv, layers))
        if names.is_recurrent(holder.own) or (has_conv and holder is not block):
            return []
        if holder in self._block.with_projections:
            return [x for x in layers if not shapes.is_conv(x)]
        is_pair = len(layers) == len(shapes.matrices(holder)) == 2 and shapes.all_paired(layers)
        if is_pair and not has_conv and shapes.widen(layers, block):
            return layers  # They may be 1x1 convolutions.
        return list(filter(shapes.is_linear, layers))

    def _is_mlp(self, holder: Node) -> bool:
        """Whether its layers widen and narrow again, once or once for each attention."""
        shapes, layers, attentions = self._shapes, self._groups[holder], self._block.attentions
        if not (shapes.all_paired(layers) and shapes.widen(layers, self._block.node)):
            return False
        if attentions:
            return len(layers) <= 3 or (attentions > 1 and len(layers) % attentions == 0)
        # With no attention, the block may mix its tokens between two such projections.
        is_plain = all(names.is_unnamed(x.own) for x in layers) and not shapes.is_gated(layers)
        return is_plain and len(layers) <= 3

    def _doubt_mlp(self, layers: list[Node], paired: list[Node], wide: list[Node]) -> None:
        if len(wide) > 1:
            self._bare.doubt("mlp", wide, "they have an MLP's shapes, and no names that settle it")
        elif not self._block.mlps:
            named = [x for x in layers if names.mentions(x.own, "mlp")]
            could_be = (
                len(layers) > 1
                if self._block.attentions
                else any(map(self._shapes.is_square, paired))
            )
            if named or could_be:
                self._bare.doubt("mlp", named or paired or layers, "their block has no other MLP")

    def _doubt_attention(self, of_mlp: set[Node]) -> None:
        block = self._block
        for holder, layers in self._groups.items():
            others = [x for x in layers if x not in of_mlp]
            if holder in block.with_projections:
                could_be = bool(others)
            elif any(map(self._shapes.is_conv, block.rest[holder])):
                continue
            elif block.attentions:
                could_be = len(others) > 3
            else:
                widths = set(map(self._shapes.widths, layers))
                could_be = len(layers) > 2 or any((a, 3 * a) in widths for a, b in widths if a == b)
            if could_be:
                self._bare.doubt(
                    "attention", others or layers, "no name says what these layers are"
                )
