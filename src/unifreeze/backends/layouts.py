"""What a model shows about how each of its weights is stored.

This is only the evidence. `weights/readings.py` says which readings it leaves open.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from unifreeze.backends.protocol import Backend
from unifreeze.backends.registry import all_backends, backend_named, backend_of_family, family_of
from unifreeze.view.leaf import BIAS_NAMES, WEIGHT_NAMES, Axis, EntryInfo, Leaf, Order
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline
from unifreeze.view.paths import Path

Shape = tuple[int, ...]
Category = Literal["matrix", "table", "plain", "unknown"]
"""`plain` is never rearranged: biases, norms, state. `unknown` has a name of its own."""

TRANSPOSED = ("conv_transpose", "conv_transpose_kernel")
"""The two forms in which a framework may store a transposed convolution."""

_NAMES_THE_TYPE = re.compile(r"conv\w*transpose|transposed?_?conv", re.I)
_TRANSPOSED = re.compile(rf"{_NAMES_THE_TYPE.pattern}|deconv|^(?:tconv|convt)r?_?\d*$", re.I)
_PERHAPS_TRANSPOSED = re.compile(r"up_?(?:conv|sample)?_?\d*", re.I)


class LayerType(NamedTuple):
    """How one layer says that it reads its weight. Without `axes`, it has not said."""

    axes: tuple[Axis, ...] = ()
    transposed: bool = False
    groups: int | None = None


class WeightLayout(NamedTuple):
    """What is known about how one array is stored."""

    family: str
    name: str
    category: Category
    order: Order | None
    layer: str | None = None
    """A kind, one of `TRANSPOSED`, or `upsampling` for what may be a transposed convolution."""
    typed: bool = False
    """Whether `layer` comes from the layer's type, and not from its name."""
    guessed: bool = False
    """Whether `family` is a guess from names, which the layer's shapes do not bear out."""
    may_be_reversed: bool = False
    """Whether there are signs that it is a matrix stored the other way round from `order`."""
    types: tuple[LayerType, ...] = ()
    """One for each way in which its layers read it. Only a tied weight has several."""
    named_transposed: Literal["perhaps", "surely", "by its series"] | None = None
    """What its layer's name says about being a transposed convolution."""
    series: Path | None = None
    """Its layer's path without numbers, which `dec1` and `dec2` have in common."""
    bias: Shape | None = None
    stack: int | None = None
    """The axis that counts layers, if the model seems to have one."""
    depth: int = 0
    """In how many stacks it seems to be, as experts are in a stack of layers."""
    spare: tuple[int, ...] = ()
    """Axes that may count layers: the view says so, or the nearest biases and scales have them."""
    mates: Path | None = None
    """The module around its layer, if other weights in that seem to be stacked as it is."""

    @property
    def is_described(self) -> bool:
        """Whether its layers have said what each of its axes counts."""
        return bool(self.types) and all(layer.axes for layer in self.types)

    @property
    def is_surely_stacked(self) -> bool:
        """Whether it seems to be a stack, and the biases and scales around it are stacked too."""
        return self.stack in self.spare

    def of_one_layer(self, axis: int, length: int) -> "WeightLayout":
        """The same for one of the `length` layers that are stacked on `axis`."""
        bias = self.bias or ()
        left = bias[:axis] + bias[axis + 1 :] if bias[axis : axis + 1] == (length,) else None
        depth = max(self.depth - 1, 0)
        return self._replace(bias=left, stack=None, depth=depth, spare=(), mates=None)


class Stored(NamedTuple):
    """One array, as far as its layout goes."""

    layout: WeightLayout
    shape: Shape


def weight_layouts(outline: Outline) -> list[WeightLayout]:
    """How each leaf of a model is stored."""
    view = outline.view
    found = [_layout(outline, i) for i in range(len(view.leaves))]
    arrays = {i: Stored(found[i], x.shape) for i, x in enumerate(view.leaves) if x.can_train}
    beside = with_neighbours([view.node(i).path for i in arrays], list(arrays.values()))
    for i, layout in zip(arrays, beside, strict=True):
        found[i] = layout
    return found


def namesakes(backend: Backend, among: Iterable[Backend]) -> list[Backend]:
    """The other families that call a weight what `backend` does, so that their dicts look alike."""
    name, family = backend.weight_name, family_of(backend)
    return [b for b in among if name and b.weight_name == name and family_of(b) != family]


def layer_by_name(layer: Path) -> str | None:
    """What the last name in the path of a layer suggests that it is."""
    name = next((segment for segment in reversed(layer) if not segment.isdigit()), "")
    if _TRANSPOSED.search(name):
        return "conv_transpose"
    return "upsampling" if _PERHAPS_TRANSPOSED.fullmatch(name) else None


def _layout(outline: Outline, i: int) -> WeightLayout:
    """What one leaf shows by itself."""
    view = outline.view
    leaf, node = view.leaves[i], view.node(i)
    backend, typed = backend_named(leaf.backend), leaf.kind is not None
    category = _category(node, outline) if node.leaf == i else "plain"
    layout = WeightLayout(family_of(backend), node.own, category, None, guessed=leaf.guessed)
    layout = _with_stacks(layout, outline, i)
    if len({leaf.info.axes, *(use.axes for use in leaf.other_uses)} - {()}) > 1:
        # A convolution that is tied to a transposed one has no one order.
        return layout._replace(category="matrix", types=_types(leaf))
    if category in ("plain", "table") or node.parent is None:
        return layout._replace(order="out_in" if category == "table" else None)
    proven = None
    if leaf.guessed and category == "matrix":
        arrays = (child for child in node.parent.children.values() if child.leaf is not None)
        shapes = {child.name: view.leaf(child).shape for child in arrays}
        possible = (backend, *namesakes(backend, all_backends()))
        proven = next(
            (b for b in all_backends() if b in possible and b.recognises_layer(shapes)), None
        )
    backend = proven or backend
    if leaf.kind == "embedding" and leaf.order == "out_in":
        # Tables with several axes of layers cross as those of dicts do, which have no type.
        leaf = leaf._replace(order=backend.layout, info=EntryInfo())
    return layout._replace(
        family=family_of(backend),
        order=leaf.order,
        layer=_layer_by_type(leaf) if typed else layer_by_name(node.parent.path),
        typed=typed,
        guessed=leaf.guessed and proven is None,
        may_be_reversed=not typed and node.parent.own in backend.reversed_layers,
        types=_types(leaf),
    )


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
    if kind == "embedding" and len(outline.kinds.in_one_layer(node)) == 2:
        return "table"
    return "matrix" if node.own in WEIGHT_NAMES else "unknown"


def _with_stacks(layout: WeightLayout, outline: Outline, i: int) -> WeightLayout:
    """State is stacked with its layer, on the layer's axis or else on the first."""
    leaf = outline.view.leaves[i]
    layer = leaf.home[: -len(leaf.statistic.name) if leaf.statistic else -1]
    holder = outline.view.find(layer) if leaf.home else outline.view.node(i)
    if holder is None or not (rank := len(leaf.shape)):
        return layout
    stacks, in_doubt = outline.stacks.of(holder)
    spare = tuple(sorted({stack.axis % rank for stack in in_doubt}))
    layout = layout._replace(spare=spare, depth=len(stacks))
    if stack := outline.stacks.at(holder) or next(iter(stacks), None):
        for axis in (stack.axis, 0):
            if -rank <= axis < rank and leaf.shape[axis] == stack.length:
                return layout._replace(stack=axis % rank)
    return layout


def _layer_by_type(leaf: Leaf) -> str | None:
    if not leaf.info.transposed:
        return leaf.kind
    forms = backend_named(leaf.backend).transposed_axes
    axes = tuple(dict.fromkeys(leaf.info.axes))
    return next((layer for layer in forms if forms[layer] == axes), "conv_transpose")


def _types(leaf: Leaf) -> tuple[LayerType, ...]:
    info = leaf.info
    if not info.axes:
        return ()
    found = {info.axes: LayerType(info.axes, info.transposed, info.groups)}
    for use in leaf.other_uses:
        if use.axes:
            found.setdefault(use.axes, LayerType(use.axes, "flipped" in use.axes))
    if leaf.kind == "conv" and len(leaf.aliases) > len(leaf.other_uses):
        found[()] = LayerType()  # It is tied to a layer of which the backend has said nothing.
    return tuple(found.values())


def with_neighbours(paths: Sequence[Path], arrays: Sequence[Stored]) -> list[WeightLayout]:
    """The layouts of a model's parameters, with what the arrays around each one show."""
    around = _Neighbours(paths, arrays)
    found = [around.of(path, array) for path, array in zip(paths, arrays, strict=True)]
    # One matrix that is plainly the other way round puts the rest of its kind in doubt.
    contrary = {(x.layout.family, x.layout.name) for x in found if _is_reversed(x)}
    # One convolution that proves to be of a family speaks for those that cannot.
    proven = {x.family for x, shape in found if len(shape) > 2 and x.bias and not x.guessed}
    layouts = []
    for layout, shape in found:
        if layout.category == "matrix" and not layout.typed:
            if (layout.family, layout.name) in contrary:
                layout = layout._replace(may_be_reversed=True)
            if layout.guessed and len(shape) > 2 and layout.family not in proven:
                others = map(family_of, namesakes(backend_of_family(layout.family), all_backends()))
                layout = layout._replace(
                    family=next((f for f in others if f in proven), layout.family)
                )
        layouts.append(layout)
    return layouts


def _is_reversed(array: Stored) -> bool:
    """Whether it is a matrix whose bias is as long as what should be its inputs."""
    layout = array.layout
    shape = array.shape if layout.order == "out_in" else array.shape[::-1]
    return (
        not layout.typed
        and len(shape) == 2
        and 1 not in shape
        and shape[:1] != layout.bias == shape[1:]
    )


class _Neighbours:
    def __init__(self, paths: Sequence[Path], arrays: Sequence[Stored]) -> None:
        self._shapes = {path: array.shape for path, array in zip(paths, arrays, strict=True)}
        self._vectors: dict[Path, set[Shape]] = defaultdict(set)
        self._stacked: Counter[tuple[Path, int, int]] = Counter()
        for path, (layout, shape) in zip(paths, arrays, strict=True):
            if layout.category == "plain" and path[-1:] in (("bias",), ("weight",)):
                for depth in range(len(path)):
                    self._vectors[path[:depth]].add(shape)
            elif layout.stack is not None:
                self._stacked[path[:-2], layout.stack, shape[layout.stack]] += 1

    def of(self, path: Path, array: Stored) -> Stored:
        layout, shape = array
        if layout.category == "plain":
            return array
        # A tied weight has a bias for each of its layers.
        is_its_own = path[-1:] == ("weight",) and len(layout.types) < 2
        layout = layout._replace(
            bias=self._shapes.get((*path[:-1], "bias")) if is_its_own else None
        )
        if len(shape) > 2:
            if (axis := layout.stack) is not None and self._stacked[
                path[:-2], axis, shape[axis]
            ] > 1:
                layout = layout._replace(mates=path[:-2])
            named = self._named(path, layout)
            spare = layout.spare or self._spare(path, shape)
            series = tuple(re.sub(r"\d+", "", segment) for segment in path[:-1])
            layout = layout._replace(spare=spare, named_transposed=named, series=series)
        return Stored(layout, shape)

    def _spare(self, path: Path, shape: Shape) -> tuple[int, ...]:
        nearer_first = (self._vectors.get(path[:depth]) for depth in reversed(range(len(path))))
        vectors = next(filter(None, nearer_first), ())
        return tuple(
            axis
            for axis, length in enumerate(shape if vectors else ())
            if all(v[axis : axis + 1] == (length,) and math.prod(v) > length > 1 for v in vectors)
        )

    def _named(self, path: Path, layout: WeightLayout) -> Literal["perhaps", "surely"] | None:
        if len(path) < 2 or not layer_by_name(path[:-1]):
            return None
        if path[-2] == "up" and layout.mates is not None:
            return None  # Among stacked matrices, it is the first one of an MLP.
        return "surely" if _NAMES_THE_TYPE.search(path[-2]) else "perhaps"
