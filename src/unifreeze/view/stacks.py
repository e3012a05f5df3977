"""Layers stacked along an axis for `scan`: declared, or recognised by their shapes."""

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from unifreeze.regions.intervals import Layer
from unifreeze.view.node import Node
from unifreeze.view.view import View

NORM_LAYER = re.compile(r"norm|(?:^|_)(?:ln|bn|gn)(?:$|_|[0-9])", re.IGNORECASE)
_NOT_A_MATRIX = re.compile(r"conv|^(?:query|key|value|q|k|v|qkv)$", re.IGNORECASE)


class Stack(NamedTuple):
    axis: int
    length: int

    @property
    def layers(self) -> list[Layer]:
        return [Layer(self.axis, position) for position in range(self.length)]


class Stacks:
    def __init__(self, view: View, declared: Mapping[Node, Stack] | None = None) -> None:
        self.view = view
        self.declared = declared or {}
        self._above_declared = {n for node in self.declared for n in node.lineage()[:-1]}
        self.at = functools.cache(self._find)
        self._length = functools.cache(self._find_length)

    def _find(self, node: Node) -> Stack | None:
        """How everything under `node` is stacked, if it is."""
        inherited = self.at(node.parent) if node.parent else None
        return self.declared.get(node) or inherited or self._recognised(node)

    def _recognised(self, node: Node) -> Stack | None:
        if not node.children or node in self._above_declared:
            return None
        length = self._length(node)
        if length is None or length < 2 or not self._looks_stacked(node):
            return None
        return Stack(0, length)

    def _find_length(self, node: Node) -> int | None:
        """The length that all parameters under `node` have on axis 0."""
        lengths = {self._length(child) for child in node.children.values() if child.arrays}
        if node.leaf is not None and (leaf := self.view.leaf(node)).can_train:
            lengths.add(leaf.shape[0] if leaf.shape else None)
        return lengths.pop() if len(lengths) == 1 else None

    def _looks_stacked(self, node: Node) -> bool:
        vectors, weights = [], []
        for found in self.view.parameters(node):
            leaf = self.view.leaf(found)
            if 0 < len(leaf.info.axes) == len(leaf.shape):
                return False  # Its layer accounts for every axis.
            if found.name == "bias" or (found.name == "weight" and self._scales(found)):
                vectors.append(leaf.shape)
            elif found.name == "weight":
                weights.append((leaf, found.parent.own if found.parent else ""))
        if any(len(leaf.shape) < 3 for leaf, _ in weights):
            return False
        if vectors:
            # A convolution's bias can be (channels, 1, 1), which has no spare axis.
            return all(len(s) > 1 for s in vectors) and any(math.prod(s[1:]) > 1 for s in vectors)
        return bool(weights) and all(
            len(leaf.shape) == 3 and leaf.kind != "conv" and not _NOT_A_MATRIX.search(layer)
            for leaf, layer in weights
        )

    def _scales(self, node: Node) -> bool:
        kind = self.view.leaf(node).kind
        if kind is not None:
            return kind == "norm"
        return node.own in ("scale", "gamma") or is_norm_name(node.parent)


def is_norm_name(layer: Node | None) -> bool:
    return layer is not None and bool(NORM_LAYER.search(layer.own))
