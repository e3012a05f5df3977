"""How each framework orders the axes of a weight, and so how one becomes another.

The common order is Flax's: (*window, in, out). A linear layer is the case with no window, and an
embedding table counts as (out, in) everywhere, which is how it serves as a tied output layer.
"""

import re
import sys
from typing import Any, Literal, NamedTuple

import jax

from unifreeze.backends.flat import FlatModel
from unifreeze.backends.registry import backend_named
from unifreeze.view.leaf import BIAS_NAMES, WEIGHT_NAMES
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline

CONVOLUTIONS = ("conv", "conv_transpose", "conv_transpose_kernel")
LAYOUTS = ("same", "transposed", *CONVOLUTIONS)
"""What a user can say about a layer."""

_NATIVE = {"haiku": "w", "flax": "kernel", "equinox": "weight", "torch": "weight"}
_TRANSPOSED = re.compile(
    r"conv\w*transpose|transposed?_?conv|deconv|^(?:tconv|convt)r?_?\d*$", re.I
)
_PERHAPS_TRANSPOSED = re.compile(r"up_?(?:conv|sample)?_?\d*", re.I)
_GPT2 = ("c_attn", "c_proj", "c_fc", "q_attn")
_EITHER = "'same' if both sides store it alike, or 'transposed'"


class WeightLayout(NamedTuple):
    """What is known about how one array is stored."""

    family: str
    name: str
    role: Literal["matrix", "table", "plain", "unknown"]
    """`plain` is never rearranged: biases, norms, state. `unknown` has a name of its own."""
    order: str | None
    layer: str | None = None
    """`linear`, one of `CONVOLUTIONS`, or `upsampling` for what may be a transposed one."""
    sure: bool = False
    """Whether `layer` or the family was seen or given, and not guessed from names."""
    gpt2: bool = False
    """Whether it may be one of GPT-2's `Conv1D`, which PyTorch stores as (in, out)."""


class Arrangement(NamedTuple):
    """The way from a stored array to the common order."""

    axes: tuple[int, ...]
    flipped: tuple[int, ...] = ()


class Doubt(Exception):
    """The layout cannot be known, and a wrong one would fit as well. The text says what to do."""


def forms(tree: Any, flat: FlatModel, outline: Outline, *, guessed: bool) -> list[WeightLayout]:
    """One for each leaf. `guessed` says that nobody named the framework of its plain dicts."""
    view, types = flat.view, _convolution_types(tree)
    found, conv1d = [], False
    for i, leaf in enumerate(view.leaves):
        node, order = view.node(i), backend_named(leaf.backend).layout
        family = "flax" if leaf.backend in ("linen", "nnx") else leaf.backend
        role = _role(node, outline) if node.leaf == i else "plain"
        if role in ("plain", "table") or node.parent is None:
            found.append(
                WeightLayout(family, node.own, role, "out_in" if role == "table" else None)
            )
            continue
        bias = node.parent.child("bias")
        bias = view.leaf(bias).shape if bias is not None and bias.leaf is not None else None
        layer, sure = types.get(id(flat.values[i]), leaf.kind), leaf.kind is not None
        layer = layer or _layer_by_name(node.parent)
        if family == "torch" and role == "matrix":
            # An Equinox model that was saved as plain dicts has PyTorch's names.
            if guessed and bias is not None and len(bias) > 1 and bias[-1] == 1:
                family = "equinox"
            sure = not guessed or bias is not None
            conv1d |= len(leaf.shape) == 2 and leaf.shape[:1] != bias == leaf.shape[1:]
        gpt2 = family == "torch" and node.parent.own in _GPT2
        found.append(WeightLayout(family, node.own, role, order, layer, sure, gpt2))
    return [form._replace(gpt2=form.family == "torch") for form in found] if conv1d else found


def _role(node: Node, outline: Outline) -> Literal["matrix", "table", "plain", "unknown"]:
    leaf, kind = outline.view.leaf(node), outline.kinds.of(node)
    if leaf.home or len(leaf.shape) < 2 or node.own in ("scale", "gamma"):
        return "plain"
    if node.name == "bias" or (node.own in BIAS_NAMES and node.own != "b"):
        return "plain"
    if node.own in ("kernel", "w"):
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


def _convolution_types(tree: Any) -> dict[int, str]:
    """The transposed convolutions among layers that keep their type, by their weight's `id`."""
    found = {}
    if eqx := sys.modules.get("equinox"):
        for layer in instances(tree, eqx.nn.ConvTranspose):
            found[id(layer.weight)] = "conv_transpose"
    if nnx := sys.modules.get("flax.nnx"):
        for _, layer in nnx.iter_graph(instances(tree, nnx.Module)):
            if isinstance(layer, nnx.ConvTranspose):
                kind = "conv_transpose_kernel" if layer.transpose_kernel else "conv_transpose"
                found |= {id(weight): kind for weight in jax.tree.leaves(layer.kernel)}
    return found


def instances(tree: Any, cls: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, cls))
    return [node for node in nodes if isinstance(node, cls)]


def arrangement(form: WeightLayout, rank: int, stacked: int, layer: str | None) -> Arrangement:
    """For an array whose first `stacked` axes count layers."""
    kept = tuple(range(rank))
    if rank - stacked < 2:
        return Arrangement(kept)
    if form.role == "table" or form.order == "out_in":
        stack, (first, second, *window) = kept[:stacked], kept[stacked:]
        if form.family == "torch" and window and layer in CONVOLUTIONS[1:]:
            return Arrangement((*stack, *window, first, second), kept[stacked:-2])
        return Arrangement((*stack, *window, second, first))
    if form.family == "haiku" and layer in CONVOLUTIONS[1:]:
        return Arrangement(_swapped(rank))
    if form.family == "flax" and layer == "conv_transpose_kernel":
        return Arrangement(_swapped(rank), kept[stacked:-2])
    return Arrangement(kept)


def arrangements(
    forms: tuple[WeightLayout, WeightLayout],
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    stacked: int,
    declared: str | None,
) -> tuple[Arrangement, Arrangement]:
    """How to bring two arrays of one parameter to the same order. Raises `Doubt`."""
    a, b = forms
    ranks = len(shapes[0]), len(shapes[1])
    as_they_are = Arrangement(tuple(range(ranks[0]))), Arrangement(tuple(range(ranks[1])))
    # `norm_proj.weight` passes for a norm by its name, until the other side calls it a kernel.
    disputed = any(
        (x.role, x.name) == ("plain", "weight") and y.role == "matrix" and y.name != "weight"
        for x, y in (forms, forms[::-1])
    )
    plain = "plain" in (a.role, b.role) and not disputed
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
    if declared is None and {a.role, b.role} <= {"unknown", "table"}:
        return as_they_are
    if any(form.sure and form.layer == "linear" and form.order == "out_in" for form in forms):
        stacked = min(ranks) - 2
    windowed = min(ranks) - stacked > 2
    layers = _layers(a, b, declared) if windowed else (None, None)
    if (a.family, a.order, layers[0]) == (b.family, b.order, layers[1]):
        return as_they_are
    found = (
        arrangement(a, ranks[0], stacked, layers[0]),
        arrangement(b, ranks[1], stacked, layers[1]),
    )
    side = int(ranks[1] < ranks[0])
    square = len({shapes[side][axis] for axis in found[side].axes[-2:]}) == 1
    if square and declared is None:
        _check_certain(a, b, layers, windowed)
    # One name that is foreign to a side means one author, and so one order.
    copied = a.name == b.name and not (_is_native(a) and _is_native(b))
    return as_they_are if (copied and not declared) or None in (a.order, b.order) else found


def _layers(
    a: WeightLayout, b: WeightLayout, declared: str | None
) -> tuple[str | None, str | None]:
    """What kind of convolution each side is. Only Flax has two kinds of transposed one."""

    def seen(form: WeightLayout) -> bool:
        return form.sure and form.family != "torch" and form.layer in CONVOLUTIONS

    known = [form.layer for form in (a, b) if seen(form)]
    named = [form.layer for form in (a, b) if form.layer in (*CONVOLUTIONS, "upsampling")]
    layer = declared or next(iter(known or sorted(map(str, named))), None)
    first, second = (form.layer if seen(form) and layer != "conv" else layer for form in (a, b))
    return first, second


def _check_certain(
    a: WeightLayout, b: WeightLayout, layers: tuple[str | None, ...], windowed: bool
) -> None:
    for form, other in ((a, b), (b, a)):
        if form.order is None and other.order is not None:
            raise Doubt(f"its backend does not say how it stores a matrix. Say {_EITHER}")
        if form.order != other.order and not _is_native(form):
            raise Doubt(
                f"{form.name!r} is not how {form.family} names a weight, so its order is unknown. "
                f"Say {_EITHER}"
            )
        if form.gpt2 and not windowed:
            conv1d, linear = ("same", "transposed")[:: 1 if other.order == "in_out" else -1]
            raise Doubt(
                f"it may be a Conv1D as in GPT-2, stored (in, out). Say {conv1d!r} if it is, or "
                f"{linear!r} for a torch.nn.Linear"
            )
        if layers[0] not in CONVOLUTIONS[1:] or form.sure:
            continue
        if form.family == "flax":
            raise Doubt(
                "a Flax dict does not show how its ConvTranspose was made. Say 'conv_transpose', "
                "or 'conv_transpose_kernel' for transpose_kernel=True"
            )
        if (form.family, other.family) == ("torch", "equinox"):
            raise Doubt(
                "PyTorch and Equinox have the same names but store a transposed convolution "
                "differently. Say 'conv_transpose' if one side is PyTorch's, or 'same'"
            )
    if "upsampling" in layers:
        raise Doubt(
            "by its name it may be a transposed convolution. Say 'conv', 'conv_transpose', or "
            "'conv_transpose_kernel' for Flax's transpose_kernel=True"
        )


def _is_native(form: WeightLayout) -> bool:
    return form.role == "table" or _NATIVE.get(form.family, form.name) == form.name


def _swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)
