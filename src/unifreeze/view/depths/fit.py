"""How the widths of a layer fit those of the blocks that it is stored beside."""

from unifreeze.view.depths.signs import (
    PLAIN_CONV,
    PLAIN_LINEAR,
    Features,
    Side,
    ends_as_head,
    is_named_resizing,
    phrase,
)
from unifreeze.view.depths.spans import Spans
from unifreeze.view.node import Node


class Fit:
    """`first`, `last` and `all` are the widths in those of the module's blocks, hidden ones too."""

    def __init__(self, features: Features, spans: Spans, module: Node) -> None:
        start, stop = spans.of[module]
        widths = list(map(spans.widths, range(start, stop)))
        self.first, self.last, self.all = widths[0], widths[-1], frozenset().union(*widths)
        self.taken, self._given = spans.main_widths(start), spans.main_widths(stop - 1)
        self._features, self._stages = features, spans.stages_with(module)
        self._flattened = spans.lone_linear(start)
        is_even = self.first == self.all and self.taken == spans.norm_widths(start)
        self._stream = self.taken if is_even and len(self.taken) == 1 else set()
        """The one width that all blocks hand on, if their norms confirm it."""

    def side(self, layer: Node, inner: set[int]) -> Side | None:
        """For one layer that turns other features into the blocks', or theirs into others.

        `inner` has the widths that the layers beside the blocks give.
        """
        maps = self._features.maps(layer)
        if len(maps) != 1 or self._stages or is_named_resizing(layer):
            return None
        if self.is_flattened(layer):
            return Side.BEFORE
        takes, gives = maps[0]
        if takes in self.last and gives not in self.all:
            return Side.AFTER
        if gives in self._stream and takes in self.all - inner and takes > 2 * gives:
            return Side.BEFORE  # It only happens to take as many as a hidden layer of the blocks.
        # A head may take two poolings of the features, or the features of a grid flattened.
        grids = () if "conv" in self._features.kinds(layer) else self.last - self.first
        pooled = self._stream if gives in self._stream else self.last
        may_follow = takes / 2 in pooled or any(takes % width == 0 for width in grids)
        leads_in = gives in self.first and takes not in self.all and not may_follow
        return Side.BEFORE if leads_in else None

    def could_be(self, side: Side, layer: Node) -> bool:
        """It could not if it has widths of the blocks, and none of the block at that end."""
        widths, end = (
            self._features.widths(layer),
            self.first if side is Side.BEFORE else self.last,
        )
        return widths.isdisjoint(self.all) or not widths.isdisjoint(end)

    def could_follow(self, layer: Node) -> bool:
        """Whether it could take the features of the last block, as they are or flattened."""
        takes, _ = self._features.ends(layer)
        if "conv" in self._features.kinds(layer):
            return not takes.isdisjoint(self._given)
        return any(n % width == 0 for n in takes for width in self._given)

    def could_lead_in(self, layer: Node) -> bool:
        """Whether it is a plain linear layer that gives what the first block takes."""
        takes, gives = self._features.ends(layer)
        is_apart = takes == gives or takes.isdisjoint(self.last)
        return phrase(layer) in PLAIN_LINEAR and is_apart and not gives.isdisjoint(self.taken)

    def takes_inputs(self, layer: Node, inner: set[int]) -> bool:
        """Whether it turns features that nothing else gives into those of the first block."""
        takes, gives = self._features.ends(layer)
        if self._stages or not takes.isdisjoint(self.all | inner) or not gives & self.taken:
            return False
        return not (ends_as_head(layer) and self.could_follow(layer))

    def predicts(self, layer: Node) -> bool:
        """Whether it turns the features of the last block into some that the first cannot take."""
        takes, gives = self._features.ends(layer)
        is_plain = not self._stages and "embedding" not in self._features.kinds(layer)
        return is_plain and bool(takes) and takes <= self._given and gives.isdisjoint(self.taken)

    def is_flattened(self, layer: Node) -> bool:
        """Whether it is a convolution whose output the dense layers of a plain CNN could take."""
        _, gives = self._features.ends(layer)
        flat = self._flattened if phrase(layer) in PLAIN_CONV else None
        return flat is not None and any(flat % width == 0 for width in gives)
