"""How each framework orders the axes of a weight, and so how one becomes another.

The common order is (*window, in, out). A linear layer is the case with no window, and an
embedding table counts as (out, in) everywhere, which is how it serves as a tied output layer.
"""

import math
import re
from typing import Literal, NamedTuple

from unifreeze.backends.registry import all_backends, backend_named, backend_of_family, family_of
from unifreeze.view.leaf import BIAS_NAMES, WEIGHT_NAMES, Axis, EntryInfo, Leaf, Order
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline

Shape = tuple[int, ...]
Category = Literal["matrix", "table", "plain", "unknown"]
"""`plain` is never rearranged: biases, norms, state. `unknown` has a name of its own."""

CONVOLUTIONS = ("conv", "conv_transpose", "conv_transpose_kernel")
LAYOUTS = ("same", "transposed", *CONVOLUTIONS)
"""What a user can say about a layer."""

_COMMON_ORDER = {"layers": 0, "window": 1, "flipped": 1, "in": 2, "out": 3}
_TRANSPOSED = re.compile(
    r"conv\w*transpose|transposed?_?conv|deconv|^(?:tconv|convt)r?_?\d*$", re.I
)
_PERHAPS_TRANSPOSED = re.compile(r"up_?(?:conv|sample)?_?\d*", re.I)
_EITHER = "'same' if both sides store it alike, or 'transposed'"


class WeightLayout(NamedTuple):
    """What is known about how one array is stored."""

    family: str
    name: str
    category: Category
    order: Order | None
    layer: str | None = None
    """A kind, one of `CONVOLUTIONS`, or `upsampling` for what may be a transposed convolution."""
    typed: bool = False
    """Whether `layer` comes from the layer's type, and not from its name."""
    guessed: bool = False
    """Whether `family` is a guess from names, which the layer's shapes do not bear out."""
    may_be_reversed: bool = False
    """Whether there are signs that it is a matrix stored the other way round from `order`."""
    axes: tuple[Axis, ...] = ()
    """What its axes mean, if its layer has said."""


class Arrangement(NamedTuple):
    """The way from a stored array to the common order."""

    axes: tuple[int, ...]
    flipped: tuple[int, ...] = ()


class Doubt(Exception):
    """The layout cannot be known, and a wrong one would fit as well. The text says what to do."""


def weight_layouts(outline: Outline) -> list[WeightLayout]:
    """How each leaf of a model is stored."""
    view = outline.view
    found, with_reversed = [], set()
    for i, leaf in enumerate(view.leaves):
        node, backend = view.node(i), backend_named(leaf.backend)
        category = _category(node, outline) if node.leaf == i else "plain"
        if len({leaf.info.axes, *(use.axes for use in leaf.other_uses)} - {()}) > 1:
            # A convolution that is tied to a transposed one has no one order.
            found.append(WeightLayout(family_of(backend), node.own, "matrix", None))
            continue
        if category in ("plain", "table") or node.parent is None:
            order = "out_in" if category == "table" else None
            found.append(WeightLayout(family_of(backend), node.own, category, order))
            continue
        arrays = (child for child in node.parent.children.values() if child.leaf is not None)
        shapes = {n.name: view.leaf(n).shape for n in arrays} if category == "matrix" else {}
        alike = (b for b in all_backends() if leaf.guessed and b.weight_name == backend.weight_name)
        proven = next((b for b in alike if b.recognises_layer(shapes)), None)
        backend, typed = proven or backend, leaf.kind is not None
        if backend.reversed_layers and not typed and _is_reversed(leaf, shapes.get("bias")):
            with_reversed.add(family_of(backend))
        if leaf.kind == "embedding" and leaf.order == "out_in":
            # Tables with several axes of layers cross as those of dicts do, which have no type.
            leaf = leaf._replace(order=backend.layout, info=EntryInfo())
        layout = WeightLayout(
            family_of(backend),
            node.own,
            category,
            leaf.order,
            _layer_by_type(leaf) if typed else _layer_by_name(node.parent),
            typed,
            guessed=leaf.guessed and proven is None,
            may_be_reversed=not typed and node.parent.own in backend.reversed_layers,
            axes=leaf.info.axes,
        )
        found.append(layout)
    # One matrix that is plainly the other way round puts the rest of its framework's in doubt.
    return [
        x._replace(may_be_reversed=True) if x.family in with_reversed and not x.typed else x
        for x in found
    ]


def _is_reversed(leaf: Leaf, bias: Shape | None) -> bool:
    """Whether it is a matrix whose bias is as long as what should be its inputs."""
    shape = leaf.shape if leaf.order == "out_in" else leaf.shape[::-1]
    return len(shape) == 2 and shape[:1] != bias == shape[1:]


def _category(node: Node, outline: Outline) -> Category:
    leaf, kind = outline.view.leaf(node), outline.kinds.of(node)
    if leaf.home or len(leaf.shape) < 2 or node.own in ("scale", "gamma"):
        return "plain"
    if node.name == "bias" or (node.own in BIAS_NAMES and node.own != "b"):
        return "plain"
    is_usual_table = kind == "embedding" and leaf.order == "out_in"
    if node.own in ("kernel", "w") or (leaf.info.axes and not is_usual_table):
        return "matrix"
    if kind == "norm":
        return "plain"
    if kind == "embedding" and len(leaf.shape) == 2 + bool(outline.stacks.at(node)):
        return "table"
    return "matrix" if node.own in WEIGHT_NAMES else "unknown"


def _layer_by_name(layer: Node) -> str | None:
    name = next((node.own for node in reversed(layer.lineage()) if not node.own.isdigit()), "")
    if _TRANSPOSED.search(name):
        return "conv_transpose"
    return "upsampling" if _PERHAPS_TRANSPOSED.fullmatch(name) else None


def _layer_by_type(leaf: Leaf) -> str | None:
    if not leaf.info.transposed:
        return leaf.kind
    forms = backend_named(leaf.backend).transposed_axes
    axes = tuple(dict.fromkeys(leaf.info.axes))
    return next((layer for layer in forms if forms[layer] == axes), "conv_transpose")


def arrangement(layout: WeightLayout, rank: int, stacked: int, layer: str | None) -> Arrangement:
    """For an array whose first `stacked` axes count layers, and whose layer is a `layer`."""
    axes = list(layout.axes)
    if not 0 < len(axes) <= rank or (layer == "conv" and layout.layer in CONVOLUTIONS[1:]):
        if rank - stacked < 2:
            return Arrangement(tuple(range(rank)))
        usual = ("out", "in", "window") if layout.order == "out_in" else ("window", "in", "out")
        forms = (
            backend_of_family(layout.family).transposed_axes if layer in CONVOLUTIONS[1:] else {}
        )
        axes = []
        for axis in forms.get(layer or "") or forms.get("conv_transpose") or usual:
            axes += [axis] if axis in ("in", "out") else [axis] * (rank - stacked - 2)
    meanings = [*["layers"] * (rank - len(axes)), *axes]
    order = tuple(sorted(range(rank), key=lambda axis: _COMMON_ORDER[meanings[axis]]))
    return Arrangement(order, tuple(i for i in range(rank) if meanings[order[i]] == "flipped"))


def arrangements(
    layouts: tuple[WeightLayout, WeightLayout],
    shapes: tuple[Shape, Shape],
    stacked: int,
    declared: str | None,
) -> tuple[Arrangement, Arrangement]:
    """How to bring two arrays of one parameter to the same order. Raises `Doubt`."""
    a, b = layouts
    ranks = len(shapes[0]), len(shapes[1])
    as_they_are = Arrangement(tuple(range(ranks[0]))), Arrangement(tuple(range(ranks[1])))
    # `norm_proj.weight` passes for a norm by its name, until the other side calls it a kernel.
    disputed = any(
        (x.category, x.name) == ("plain", "weight")
        and y.category == "matrix"
        and y.name != "weight"
        for x, y in (layouts, layouts[::-1])
    )
    plain = "plain" in (a.category, b.category) and not disputed
    if declared == "same" or plain or min(ranks) - stacked < 2:
        return as_they_are
    if declared == "transposed":
        # Of an attention kernel with an axis for its heads and a matrix, it is the matrix.
        if ranks[0] <= ranks[1]:
            return Arrangement(_swapped(ranks[0])), as_they_are[1]
        return as_they_are[0], Arrangement(_swapped(ranks[1]))
    if disputed:
        if any(shape[-1] == shape[-2] for shape in shapes):
            raise Doubt(f"one side takes it for a norm and the other for a matrix. Say {_EITHER}")
        return as_they_are
    if declared is None and {a.category, b.category} <= {"unknown", "table"}:
        return as_they_are
    for layout, rank in zip(layouts, ranks, strict=True):
        if layout.axes:
            stacked = max(0, min(rank - len(layout.axes), min(ranks) - 2))
    if any(x.layer == "linear" and x.order == "out_in" and not x.axes for x in layouts):
        stacked = min(ranks) - 2
    windowed = min(ranks) - stacked > 2
    layers = _layers(a, b, declared) if windowed else (None, None)
    found = (
        arrangement(a, ranks[0], stacked, layers[0]),
        arrangement(b, ranks[1], stacked, layers[1]),
    )
    same_order = a.order == b.order or None in (a.order, b.order) or is_layer_and_dict(a, b)
    same_order = same_order and not (a.axes and b.axes)
    if (a.family, layers[0]) == (b.family, layers[1]) and (same_order or found[0] == found[1]):
        return as_they_are
    if declared is None and _can_only_be_alike(a, b, shapes, layers[0], stacked):
        return as_they_are
    side = int(ranks[1] < ranks[0])
    square = len({shapes[side][axis] for axis in found[side].axes[-2:]}) == 1
    if square and declared is None:
        _check_certain(a, b, layers, windowed)
    # One name that is foreign to a side means one author, and so one order.
    copied = a.name == b.name and not (_is_native(a) and _is_native(b))
    return as_they_are if (copied and not declared) or None in (a.order, b.order) else found


def is_layer_and_dict(a: WeightLayout, b: WeightLayout) -> bool:
    """Whether they are matrices of one framework, and only one has a layer to say its order.

    The other is then taken to be stored alike, as it is when a module loads its own file.
    """
    # No name makes a layer `linear`, and that is all that a saved file keeps of its type.
    first, second = (x.typed or x.layer == "linear" for x in (a, b))
    return a.family == b.family and a.category == b.category == "matrix" and first != second


def with_merged_heads(shape: Shape) -> list[Shape]:
    """Each way to join two neighbouring axes, as (width, heads, size) becomes (width, width)."""
    return [
        (*shape[:i], math.prod(shape[i : i + 2]), *shape[i + 2 :]) for i in range(len(shape) - 1)
    ]


def _layers(
    a: WeightLayout, b: WeightLayout, declared: str | None
) -> tuple[str | None, str | None]:
    """What kind of convolution each side is. A framework may have two kinds of transposed one."""

    def seen(layout: WeightLayout) -> bool:
        return layout.typed and layout.layer in CONVOLUTIONS

    known = [x.layer for x in (a, b) if seen(x)]
    named = [x.layer for x in (a, b) if x.layer in (*CONVOLUTIONS, "upsampling")]
    layer = declared or next(iter(known or sorted(map(str, named))), None)
    first, second = (x.layer if seen(x) and layer != "conv" else layer for x in (a, b))
    return first, second


def _can_only_be_alike(
    a: WeightLayout, b: WeightLayout, shapes: tuple[Shape, Shape], layer: str | None, stacked: int
) -> bool:
    """Whether a transposed convolution's dict must be of the other side's framework after all.

    Two that share names swap its channels. So its shape is the same in both only if the first of
    those axes is a multiple of the second, by the number of groups.
    """
    names = {backend_of_family(x.family).weight_name for x in (a, b)}
    is_open = layer in CONVOLUTIONS[1:] and len(names) == 1 and (a.guessed or b.guessed)
    if not (is_open and a.family != b.family and a.order == b.order == "out_in"):
        return False
    return shapes[0] == shapes[1] and shapes[0][stacked] % max(shapes[0][stacked + 1], 1) != 0


def _check_certain(
    a: WeightLayout, b: WeightLayout, layers: tuple[str | None, ...], windowed: bool
) -> None:
    for layout, other in ((a, b), (b, a)):
        ours, theirs = backend_of_family(layout.family), backend_of_family(other.family)
        if layout.order is None and other.order is not None:
            raise Doubt(
                "its backend does not say how it stores a matrix, or it is tied between layers "
                f"that read it differently. Untie those, or say {_EITHER}"
            )
        if layout.order != other.order and not _is_native(layout):
            raise Doubt(
                f"{layout.name!r} is not how {layout.family} names a weight, so its order is "
                f"unknown. Say {_EITHER}"
            )
        if layout.may_be_reversed and not windowed:
            reverse, usual = ("same", "transposed")[:: 1 if other.order != layout.order else -1]
            raise Doubt(
                f"it may be stored the other way round, like a Conv1D of GPT-2. Say {reverse!r} if "
                f"it is, or {usual!r} for an ordinary linear layer"
            )
        if layers[0] not in CONVOLUTIONS[1:] or layout.typed:
            continue
        if len(ours.transposed_axes) > 1:
            raise Doubt(
                f"a dict of {layout.family} does not show how its ConvTranspose was made. Say "
                "'conv_transpose', or 'conv_transpose_kernel' for transpose_kernel=True"
            )
        shares_names = ours.weight_name is not None and ours.weight_name == theirs.weight_name
        if layout.guessed and ours is not theirs and shares_names:
            raise Doubt(
                f"{layout.family} and {other.family} have the same names but store a transposed "
                f"convolution differently. Say 'conv_transpose' if one side is "
                f"{layout.family}'s, or 'same'"
            )
    if "upsampling" in layers:
        raise Doubt(
            "by its name it may be a transposed convolution. Say 'conv', 'conv_transpose', or "
            "'conv_transpose_kernel' for Flax's transpose_kernel=True"
        )


def _is_native(layout: WeightLayout) -> bool:
    usual = backend_of_family(layout.family).weight_name
    return layout.category == "table" or bool(layout.axes) or usual in (None, layout.name)


def _swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)
