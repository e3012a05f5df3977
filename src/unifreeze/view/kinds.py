"""The kind of each parameter: from its layer's type, else from names and shapes."""

import functools
import re

from unifreeze.view.leaf import BIAS_NAMES, WEIGHT_NAMES, Kind, Nature
from unifreeze.view.node import Node
from unifreeze.view.stacks import Stacks, is_norm_name

_EMBEDDING = re.compile(r"emb|^(?:wte|wpe|shared|tokens?)$", re.IGNORECASE)
_PROJECTION = re.compile(r"unemb|(?:^|_)(?:out|proj|projection|dense|linear)$", re.IGNORECASE)
_CONV = re.compile(r"conv", re.IGNORECASE)
_ACTIVATION = re.compile(r"relu|^act", re.IGNORECASE)


class Kinds:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._view = stacks.view
        self._guesses: dict[Node, Kind | None] = {}

    def of(self, node: Node) -> Kind | None:
        """The kind of layer that the leaf at `node` is a weight or bias of."""
        leaf = self._view.leaf(node)
        if leaf.nature in (Nature.STATE, Nature.SETTING) or node.parent is None:
            return None
        if leaf.kind is not None and node is self._view.find(leaf.address):
            return leaf.kind
        if node.own in WEIGHT_NAMES or node.own in BIAS_NAMES:
            if node.parent not in self._guesses:
                self._guesses[node.parent] = self._guess(node.parent)
            return self._guesses[node.parent]
        if node.own.endswith(("proj_weight", "proj_bias")):
            return "linear"
        return "embedding" if _EMBEDDING.search(node.own) and self._rank(node) > 1 else None

    def is_bias(self, node: Node) -> bool:
        if node.name == "bias":
            return self._view.leaf(node).nature is not Nature.SETTING
        # A table of position biases is no bias term: those are vectors.
        named = node.own in BIAS_NAMES or node.own.endswith("_bias")
        return named and self._view.leaf(node).can_train and self._rank(node) <= 1

    def _guess(self, layer: Node) -> Kind | None:
        leaves = {n.own: n for n in layer.children.values() if n.leaf is not None}
        if "embedding" in leaves or "embeddings" in leaves:
            return "embedding"
        weight = leaves.get("kernel") or leaves.get("w") or leaves.get("weight")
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
        if _CONV.search(layer.own) or rank > 3:
            return "conv"
        # Rank 3 is a 1-D convolution or an attention projection with an axis for its heads.
        if bias is None or layer.own in ("out", "o"):
            return "linear"
        return "linear" if self._rank(bias) == 2 and self._shape(bias)[-1] > 1 else "conv"

    @functools.cached_property
    def _with_statistics(self) -> set[Node | None]:
        homes = (leaf.home for leaf in self._view.leaves if leaf.nature is Nature.STATE)
        return {self._view.find(home[:-1]) for home in homes if home and home[-1].endswith("var")}

    def _shape(self, node: Node) -> tuple[int, ...]:
        return self._view.leaf(node).shape

    def _rank(self, node: Node) -> int:
        """The rank within one layer."""
        return len(self._shape(node)) - (self._stacks.at(node) is not None)
