"""The kind of each parameter: from its layer's type, else from names and shapes."""

import functools
import re

from unifreeze.view.leaf import BIAS_NAMES, WEIGHT_NAMES, Kind, LeafType
from unifreeze.view.node import Node
from unifreeze.view.stack_names import CONV_LAYER, has_router, is_norm_name
from unifreeze.view.stacks import Stacks

_EMBEDDING = re.compile(r"emb|^(?:wte|wpe|shared)$|(?:^|_)tokens?$", re.IGNORECASE)
_PROJECTION = re.compile(r"unemb|(?:^|_)(?:out|proj|projection|dense|linear)$", re.IGNORECASE)
# Hand-written models put the layer's name on the array: `w1`, `wq`, `W_out`, `b1`, `b_out`.
_LOOSE_WEIGHT = re.compile(
    r"w(?:_\w+|[0-9]+|[qkvio](?:_?[0-9]+)?)|linear|gate|router", re.IGNORECASE
)
_LOOSE_BIAS = re.compile(r"b(?:_\w+|[0-9]+|[qkvio])|bias_\w+|\w+_bias")
_ACTIVATION = re.compile(r"relu|^act", re.IGNORECASE)
_EXPERTS = re.compile(r"expert|moe", re.IGNORECASE)
_SCALE = re.compile(r"scale|gamma|beta|zero", re.IGNORECASE)
_NOT_TOKENS = re.compile(r"pos|wpe|type|segment|bias|patch|time", re.IGNORECASE)
_LONGEST_WINDOW = 7


class Kinds:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._view = stacks.view
        self._guessed = functools.cache(self._guess)
        self._expert_biases = functools.cache(self._find_expert_biases)
        self._matrices = functools.cache(self._count_matrices)

    def of(self, node: Node) -> Kind | None:
        """The kind of layer that the leaf at `node` is a weight or bias of."""
        leaf = self._view.leaf(node)
        if leaf.type in (LeafType.STATE, LeafType.SETTING) or node.parent is None:
            return None
        for use in (leaf, *leaf.other_uses):
            if use.kind is not None and node is self._view.find(use.address):
                return use.kind
        if kind := self._of_typed_layer_around(node):
            return kind
        if layer := _parametrised_layer(node):
            return self._guessed(layer)
        if node.own in WEIGHT_NAMES or node.own in BIAS_NAMES or _is_reparametrised(node):
            is_linear = self._is_expert_bias(node) or self._is_tied_bias(node)
            return "linear" if is_linear else self._guessed(node.parent)
        if node.own.endswith(("proj_weight", "proj_bias")):
            return "linear"
        if self._is_fused_experts(node) or self._is_expert_bias(node):
            return "linear"
        if _is_table_name(node.own) and not node.own.endswith(("_token", "_tokens")):
            return "embedding" if self._rank(node) > 1 else None
        is_weight = _LOOSE_WEIGHT.fullmatch(node.own) and not _SCALE.search(node.own)
        return "linear" if is_weight and self._rank(node) == 2 else None

    def matrices(self, node: Node) -> int:
        """How many of the parameters under `node` are more than a bias or a scale."""
        return self._matrices(node)

    def in_one_layer(self, node: Node) -> tuple[int, ...]:
        """The shape of the leaf without the axes of stacks."""
        stacks, in_doubt = self._stacks.of(node)
        shape = self._shape(node)
        gone = {stack.axis % len(shape) for stack in (*stacks, *in_doubt[:1]) if shape}
        return tuple(length for axis, length in enumerate(shape) if axis not in gone)

    def is_bias(self, node: Node) -> bool:
        if node.name == "bias":
            return self._view.leaf(node).type is not LeafType.SETTING
        if not (_has_bias_name(node) and self._view.leaf(node).can_train):
            return False
        # A table of position biases is no bias term: those are vectors, or one for each expert.
        return self._rank(node) <= 1 or self._is_expert_bias(node)

    def is_bias_or_scale(self, node: Node) -> bool:
        return self.is_bias(node) or self.of(node) == "norm"

    @functools.cached_property
    def vocabularies(self) -> dict[Node, int]:
        """The model's tables of tokens, with how many rows each has."""
        return {
            node: self.in_one_layer(node)[0]
            for node in self._view.parameters(self._view.root)
            if self._rank(node) == 2
            and not self.is_bias(node)
            and self.of(node) == "embedding"
            and not _NOT_TOKENS.search(".".join(node.path[-2:]))
        }

    def _of_typed_layer_around(self, node: Node) -> Kind | None:
        """For a leaf in a wrapper that stands for a layer's weight, the type that the bias has."""
        weight = node.parent
        while weight is not None and weight.own != "weight":
            weight = weight.parent
        bias = weight and weight.parent and weight.parent.child("bias")
        if bias is None or bias.leaf is None or not self._view.leaf(node).can_train:
            return None
        return self._view.leaf(bias).kind

    def _count_matrices(self, node: Node) -> int:
        count = sum(map(self._matrices, node.children.values()))
        if node.leaf is None or not self._view.leaf(node).can_train or self._rank(node) < 2:
            return count
        # A gain can have spare axes, as in (channels, 1, 1).
        is_wide = node.own in ("weight", "kernel", "w") or _long_axes(self._shape(node)) > 1
        return count + (is_wide and not self.is_bias(node) and self.of(node) != "norm")

    def _guess(self, layer: Node) -> Kind | None:
        leaves = {n.own: n for n in layer.children.values() if n.leaf is not None}
        if "embedding" in leaves or "embeddings" in leaves:
            return "embedding"
        weight = leaves.get("kernel") or leaves.get("w") or leaves.get("weight")
        weight = weight or max(_weight_factors(layer), key=lambda n: n.size, default=None)
        if weight is None or self._rank(weight) <= 1:
            return "norm" if self._is_norm(layer, leaves, weight) else None
        bias = layer.child("bias")
        bias = bias if bias is not None and bias.leaf is not None else None
        rank = self._rank(weight)
        if weight.own == "weight" and self._is_lone_weak_stack(layer):
            return "conv"  # Where weights have this name, linear layers have no axis for heads.
        is_elementwise = bias is not None and self._shape(bias) == self._shape(weight)
        if is_norm_name(layer) and (bias is None or is_elementwise):
            return "norm"
        if rank == 2:
            return self._of_matrix(layer, weight, has_bias=bias is not None)
        if CONV_LAYER.search(layer.own):
            return "conv"
        if is_elementwise and weight.own == "weight":
            return "norm"
        # The rest are convolutions, or projections with an axis for their heads or experts.
        if "einsum" in layer.own.lower() or (bias is not None and self._has_heads(bias)):
            return "linear"
        return "linear" if rank == 3 and (bias is None or layer.own in ("out", "o")) else "conv"

    def _of_matrix(self, layer: Node, weight: Node, *, has_bias: bool) -> Kind:
        """For a layer whose weight has two axes."""
        rows, columns = self.in_one_layer(weight)
        if (
            CONV_LAYER.search(layer.own)
            and rows <= _LONGEST_WINDOW < columns
            and weight.own != "weight"
        ):
            return "conv"  # A depthwise one, stored as (window, channels).
        is_tall_table = weight.own == "w" and layer.own == "embedding" and rows > columns
        is_table = is_tall_table or (weight.own == "weight" and _is_named_as_table(layer))
        return "embedding" if is_table and not has_bias else "linear"

    def _is_norm(self, layer: Node, leaves: dict[str, Node], weight: Node | None) -> bool:
        """For a layer without a matrix."""
        if is_norm_name(layer):
            return True
        shapes = [self._shape(n) for n in leaves.values() if n.own in WEIGHT_NAMES | BIAS_NAMES]
        if layer in self._with_statistics:
            return any(shapes) or not shapes
        # A norm has a number for each feature. Lone numbers are the constants of a formula.
        if not any(map(_long_axes, shapes)):
            return False
        if weight is not None:
            is_plain = weight.own == "weight" and not _ACTIVATION.search(layer.own)
            return is_plain and self._rank(weight) == 1
        return (
            "offset" in leaves
            or ("gamma" in leaves and "beta" in leaves)
            or ("scale" in leaves and not layer.layers() and layer.parent is not None)
        )

    def _is_lone_weak_stack(self, layer: Node) -> bool:
        """Whether only its own third axis makes it look stacked, with no name to support that."""
        stacks = self._stacks.of(layer).stacks
        is_lone = len(stacks) == 1 and stacks[0].node.arrays == 1 and not stacks[0].counts
        is_named = _PROJECTION.search(layer.own) or any(
            _EXPERTS.search(n.own) for n in layer.lineage()
        )
        is_weak = is_lone and stacks[0].evidence == "weak shapes" and not is_named
        return is_weak and len(self._first_lengths) > 1

    @functools.cached_property
    def _first_lengths(self) -> set[tuple[int, ...]]:
        """If all arrays of a model are equally long on their first axis, it may be an ensemble."""
        return {self._shape(node)[:1] for node in self._view.parameters(self._view.root)}

    def _is_fused_experts(self, node: Node) -> bool:
        """Whether it holds one matrix for each expert, under whatever name."""
        shape = self._shape(node) if node.leaf is not None else ()
        if len(shape) < 3 or _long_axes(shape) < 2 or self._rank(node) < 2:
            return False
        if _has_bias_name(node) or _SCALE.search(node.own) or CONV_LAYER.search(node.own):
            return False
        is_projection = _PROJECTION.search(node.own) or "einsum" in node.own
        is_routed = node.parent is not None and has_router(node.parent) and self._rank(node) > 2
        return bool(
            is_projection or is_routed or any(_EXPERTS.search(n.own) for n in node.lineage()[-3:])
        )

    def _is_expert_bias(self, node: Node) -> bool:
        if len(self._shape(node)) < 2 or node.parent is None or not _has_bias_name(node):
            return False
        return self._shape(node) in self._expert_biases(node.parent)

    def _find_expert_biases(self, layer: Node) -> set[tuple[int, ...]]:
        """The shapes that the biases of the fused experts in `layer` could have."""
        bare = (n for n in layer.children.values() if n.own not in WEIGHT_NAMES)
        shapes = map(self._shape, filter(self._is_fused_experts, bare))
        return {(*shape[:-2], width) for shape in shapes for width in shape[-2:]}

    def _is_tied_bias(self, node: Node) -> bool:
        """Whether it is all that a file keeps of an output layer that is tied to a table."""
        is_alone = node.own == "bias" and node.parent is not None and node.parent.arrays == 1
        return (
            is_alone and len(shape := self.in_one_layer(node)) == 1 and shape[0] in self._table_rows
        )

    @functools.cached_property
    def _table_rows(self) -> set[int]:
        return set(self.vocabularies.values())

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
        return len(self.in_one_layer(node))


def _long_axes(shape: tuple[int, ...]) -> int:
    return sum(length > 1 for length in shape)


def _has_bias_name(node: Node) -> bool:
    return node.own in BIAS_NAMES or bool(_LOOSE_BIAS.fullmatch(node.own))


def _is_table_name(name: str) -> bool:
    return bool(_EMBEDDING.search(name)) and not _PROJECTION.search(name)


def _is_named_as_table(layer: Node) -> bool:
    name, holder = layer.own, layer.parent
    # A list of tables has no gaps in its numbers, where a sequence of layers has its activations.
    if (
        name.isdigit()
        and holder
        and "1" in holder.children
        and holder.arrays == len(holder.children)
    ):
        name = holder.own
    return (_is_table_name(name) or name.endswith("_bias")) and "patch" not in name.lower()


def _is_reparametrised(node: Node) -> bool:
    """Whether it is `weight_orig`, or `weight_g` or `weight_v`, a weight's length or direction."""
    if not node.own.endswith(("_g", "_v")) or node.parent is None or len(node.own) < 4:
        return node.own == "weight_orig"
    return all(node.own[:-1] + end in node.parent.children for end in "gv")


def _parametrised_layer(node: Node) -> Node | None:
    """The layer of a leaf such as `parametrizations.weight.original0`."""
    if not node.own.startswith("original"):
        return None
    above = node.lineage()[-4:]
    return above[0] if len(above) == 4 and above[1].own == "parametrizations" else None


def _weight_factors(layer: Node) -> list[Node]:
    """The arrays that the layer computes its weight from."""
    found = [n for n in layer.children.values() if n.leaf is not None and _is_reparametrised(n)]
    holder = layer.children.get("parametrizations")
    weight = holder and holder.children.get("weight")
    return found + list(filter(_parametrised_layer, weight.leaves() if weight else ()))
