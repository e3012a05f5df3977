"""The kind of each parameter: from its layer's type, else from names and shapes."""

import functools
import re

from unifreeze.view.leaf import BIAS_NAMES, WEIGHT_NAMES, Kind, LeafType
from unifreeze.view.node import Node
from unifreeze.view.stack_names import is_norm_name
from unifreeze.view.stacks import Stacks

_EMBEDDING = re.compile(r"emb|^(?:wte|wpe|shared|tokens?)$", re.IGNORECASE)
_PROJECTION = re.compile(r"unemb|(?:^|_)(?:out|proj|projection|dense|linear)$", re.IGNORECASE)
_CONV = re.compile(r"conv", re.IGNORECASE)
# Hand-written models put the layer's name on the array: `w1`, `wq`, `W_out`, `b1`, `b_out`.
_LOOSE_WEIGHT = re.compile(r"w(?:_\w+|[0-9]+|[qkvo])", re.IGNORECASE)
_LOOSE_BIAS = re.compile(r"b(?:_\w+|[0-9]+|[qkvo])|bias_\w+|\w+_bias")
_ACTIVATION = re.compile(r"relu|^act", re.IGNORECASE)


class Kinds:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._view = stacks.view
        self._guessed = functools.cache(self._guess)

    def of(self, node: Node) -> Kind | None:
        """The kind of layer that the leaf at `node` is a weight or bias of."""
        leaf = self._view.leaf(node)
        if leaf.type in (LeafType.STATE, LeafType.SETTING) or node.parent is None:
            return None
        for use in (leaf, *leaf.other_uses):
            if use.kind is not None and node is self._view.find(use.address):
                return use.kind
        if node.own in WEIGHT_NAMES or node.own in BIAS_NAMES or _is_weight_norm(node):
            return self._guessed(node.parent)
        if node.own.endswith(("proj_weight", "proj_bias")):
            return "linear"
        if _EMBEDDING.search(node.own) and not _PROJECTION.search(node.own):
            return "embedding" if self._rank(node) > 1 else None
        return "linear" if _LOOSE_WEIGHT.fullmatch(node.own) and self._rank(node) == 2 else None

    def matrices(self, node: Node) -> int:
        """How many of the parameters under `node` are more than a bias or a scale."""
        return sum(
            self._rank(leaf) > 1 and leaf.name != "bias" and self.of(leaf) != "norm"
            for leaf in self._view.parameters(node)
        )

    def is_bias(self, node: Node) -> bool:
        if node.name == "bias":
            return self._view.leaf(node).type is not LeafType.SETTING
        # A table of position biases is no bias term: those are vectors.
        named = node.own in BIAS_NAMES or bool(_LOOSE_BIAS.fullmatch(node.own))
        return named and self._view.leaf(node).can_train and self._rank(node) <= 1

    def _guess(self, layer: Node) -> Kind | None:
        leaves = {n.own: n for n in layer.children.values() if n.leaf is not None}
        if "embedding" in leaves or "embeddings" in leaves:
            return "embedding"
        weight = leaves.get("kernel") or leaves.get("w") or leaves.get("weight")
        directions = (n for n in leaves.values() if n.own.endswith("_v") and _is_weight_norm(n))
        weight = weight or next(directions, None)
        has_statistics = layer in self._with_statistics
        if weight is None:
            is_norm = (
                has_statistics
                or is_norm_name(layer)
                or "offset" in leaves
                or ("gamma" in leaves and "beta" in leaves)
                or ("scale" in leaves and not layer.layers() and layer.parent is not None)
            )
            return "norm" if is_norm else None
        bias = layer.child("bias")
        bias = bias if bias is not None and bias.leaf is not None else None
        rank = self._rank(weight)
        if rank <= 1:
            plain = weight.own == "weight" and not _ACTIVATION.search(layer.own)
            return "norm" if has_statistics or is_norm_name(layer) or (rank and plain) else None
        if is_norm_name(layer) and (bias is None or self._shape(bias) == self._shape(weight)):
            return "norm"
        if rank == 2:
            table = weight.own == "weight" and bias is None and not _PROJECTION.search(layer.own)
            named = _EMBEDDING.search(layer.own) or layer.own.endswith("_bias")
            return "embedding" if table and named else "linear"
        if _CONV.search(layer.own):
            return "conv"
        # The rest are convolutions, or attention projections with an axis for their heads.
        if "einsum" in layer.own.lower() or (bias is not None and self._has_heads(bias)):
            return "linear"
        return "linear" if rank == 3 and (bias is None or layer.own in ("out", "o")) else "conv"

    def _has_heads(self, bias: Node) -> bool:
        """A convolution's bias can have spare axes too: (channels, 1, 1) or (1, 1, channels)."""
        rank, shape = self._rank(bias), self._shape(bias)
        return rank > 1 and shape[-1] > 1 and (rank == 2 or shape[-2] > 1)

    @functools.cached_property
    def _with_statistics(self) -> set[Node | None]:
        homes = (leaf.home for leaf in self._view.leaves if leaf.type is LeafType.STATE)
        return {self._view.find(home[:-1]) for home in homes if home and home[-1].endswith("var")}

    def _shape(self, node: Node) -> tuple[int, ...]:
        return self._view.leaf(node).shape

    def _rank(self, node: Node) -> int:
        """The rank within one layer."""
        return len(self._shape(node)) - self._stacks.depth(node)


def _is_weight_norm(node: Node) -> bool:
    """Whether it is one of `weight_g` and `weight_v`, the length and direction of one weight."""
    if not node.own.endswith(("_g", "_v")) or node.parent is None or len(node.own) < 4:
        return False
    return all(node.own[:-1] + end in node.parent.children for end in "gv")
