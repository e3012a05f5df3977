"""A model as the arrays of its single layers, which is what two frameworks have in common."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from unifreeze.backends.layouts import Stored, WeightLayout, weight_layouts
from unifreeze.regions.intervals import Box, Layer
from unifreeze.regions.region import Region
from unifreeze.view.leaf import Kind
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline
from unifreeze.view.paths import Path, dotted
from unifreeze.view.stacks import Stack

_TOKENS = re.compile(r"[0-9]{1,18}|[^\W\d_]+")


@dataclass(frozen=True, eq=False)
class LayerArray:
    """A leaf, one layer of a stacked leaf, or some outputs of a fused layer."""

    leaf: int
    text: str
    """What error messages call it."""
    spellings: tuple[Path, ...]
    path: Path
    """Without the leading segments that all share, and numbered as if stacks were lists."""
    first_path: Path
    """What `path` was before anything renamed it."""
    leaf_path: Path
    """The same without the number of a stack's layer."""
    window: Region
    """Its place in the leaf."""
    layers: tuple[Layer, ...]
    """Its place in each stack that it is taken from, the outermost first."""
    layout: WeightLayout
    kind: Kind | None
    is_bias: bool
    layer_sizes: tuple[int, int]
    """How many elements the weight and the bias of its layer have."""
    block: tuple[int, int] | None
    """The length of the run of blocks that it is in, and its position there."""
    in_head: bool
    renames: frozenset[str] = frozenset()
    """The entries of `rename` that speak of it."""
    outputs: str = ""
    """The brackets that take it out of a fused layer."""
    share: Fraction = Fraction(1)
    """Less than 1 if it is that much of `window`, and nothing says which part."""

    @property
    def axes(self) -> list[int]:
        stacked = {layer.axis for layer in self.layers}
        return [axis for axis in range(len(self.window.shape)) if axis not in stacked]

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(layer.position for layer in self.layers)

    @property
    def box(self) -> Box:
        return self.window.boxes[0]

    @property
    def shape(self) -> tuple[int, ...]:
        joined = self.window.joined_shape
        return tuple(joined[axis] for axis in self.axes)

    @property
    def stored(self) -> Stored:
        return Stored(self.layout, self.shape)

    @property
    def size(self) -> int:
        return int(self.window.size * self.share)

    @property
    def is_in_layer(self) -> bool:
        """Whether it is a layer's weight or bias. A causal mask named `bias` is neither."""
        lone_table = not self.layer_sizes[0] and sum(n > 1 for n in self.shape) > 1
        return self.path[-1:] == ("weight",) or (self.is_bias and not lone_table)

    def __str__(self) -> str:
        return f"'{self.text}' {self.shape}"


def arrays_alike(
    source: Outline, targets: Sequence[Outline]
) -> tuple[list[LayerArray], list[LayerArray]]:
    """The arrays of two models, under the readings in which they are closest to equally many."""

    def gap(both: tuple[list[LayerArray], list[LayerArray]]) -> int:
        return abs(len(both[0]) - len(both[1]))

    offered = arrays(source)
    found = min(((offered, arrays(target)) for target in targets), key=gap)
    if not gap(found) or not any(map(_has_inner_stacks, (source, *targets))):
        return found
    offered = arrays(source, inner=True)
    return min(found, *((offered, arrays(target, inner=True)) for target in targets), key=gap)


def arrays(outline: Outline, *, inner: bool = False) -> list[LayerArray]:
    """All that can train, in reading order. With `inner`, stacks within stacks come apart too."""
    view = outline.view
    layouts, runs = weight_layouts(outline), outline.runs.main(view.root)
    blocks = {
        (node, layer): (len(run.blocks), k) for run in runs for node, layer, k in run.leaves()
    }
    heads = outline.heads(view.root)
    in_head = set(heads[0].walk()) if len(heads) == 1 else set()
    shared = view.roots[-1].path
    found = []
    for i in view.ordered:
        leaf, node = view.leaves[i], view.node(i)
        if not (leaf.can_train and leaf.size):
            continue
        stacks = _stacks(outline, node, inner)
        skip = len(shared) if node.path[: len(shared)] == shared else 0
        depths = [_depth(outline, node, stack, inner) for stack in stacks]
        count = math.prod(stack.length for stack in stacks)
        weight, bias = (size // count for size in _sizes(outline, node))
        layout = _of_one_layer(layouts[i], stacks)
        for taken in itertools.product(*(stack.layers for stack in stacks)):
            layers = tuple(layer.in_rank(len(leaf.shape)) for layer in taken)
            names, text = [node.path, leaf.address], str(node)
            if layers:
                numbers = [(at, str(x.position)) for at, x in zip(depths, layers, strict=True)]
                inside = [(max(at, skip), number) for at, number in numbers]
                names = [*(_inserted(name, inside) for name in names), *names]
                shown = _inserted(node.path, [(at, f"[{number}]") for at, number in numbers])
                text = dotted(shown).replace(".[", "[")
            # A path that starts with a number is hard to read, so it keeps the list's name.
            start = skip - 1 if skip and names[0][skip].isdigit() else skip
            places = (blocks.get((node, layer)) for layer in (*taken, None))
            array = LayerArray(
                leaf=i,
                text=text,
                spellings=tuple(dict.fromkeys(n[d:] for d in range(skip, -1, -1) for n in names)),
                path=names[0][skip:],
                first_path=names[0][start:],
                leaf_path=node.path[start:],
                window=_window(leaf.shape, layers),
                layers=layers,
                layout=layout,
                kind=outline.kinds.of(node),
                is_bias=outline.kinds.is_bias(node),
                layer_sizes=(weight, bias),
                block=next(filter(None, places), None),
                in_head=node in in_head,
            )
            found.append(array)
    return found


def tokens(path: Path) -> tuple[str | int, ...]:
    """`layer1.0` and `layer_1_0` are both `("layer", 1, 0)`."""
    return tuple(int(t) if t.isdecimal() else t for t in _TOKENS.findall(dotted(path)))


def _has_inner_stacks(outline: Outline) -> bool:
    nodes = outline.view.parameters(outline.view.root)
    return any(outline.stacks.of(node).stacks[1:] for node in nodes)


def _stacks(outline: Outline, node: Node, inner: bool) -> tuple[Stack, ...]:
    """Those that are taken apart: all that hold `node`, or the declared one, or the outermost."""
    stacks = outline.stacks.of(node).stacks
    declared = tuple(stack for stack in stacks if stack.evidence == "declared")
    return stacks if inner else declared[-1:] or stacks[:1]


def _depth(outline: Outline, node: Node, stack: Stack, inner: bool) -> int:
    """After how many segments of its path a list would have the number of `stack`'s layer."""
    lineage = node.lineage()
    if inner and outline.stacks.of(node).stacks[1:] and stack.node in lineage:
        return lineage.index(stack.node)
    return next(d for d, above in enumerate(lineage) if stack in _stacks(outline, above, inner))


def _inserted(path: Path, segments: Sequence[tuple[int, str]]) -> Path:
    for at, segment in sorted(segments, key=lambda pair: pair[0])[::-1]:
        path = (*path[:at], segment, *path[at:])
    return path


def _window(shape: tuple[int, ...], layers: Sequence[Layer]) -> Region:
    cuts = dict(cut for layer in layers for cut in layer.cuts)
    return Region(shape, (tuple(cuts.get(axis, ((0, n),)) for axis, n in enumerate(shape)),))


def _of_one_layer(layout: WeightLayout, stacks: Sequence[Stack]) -> WeightLayout:
    for stack in sorted(stacks, key=lambda stack: -abs(stack.axis)):
        axis = stack.axis if stack.axis >= 0 else stack.axis + len(layout.bias or ())
        layout = layout.of_one_layer(axis, stack.length)
    return layout


def _sizes(outline: Outline, node: Node) -> tuple[int, int]:
    """Of the weight and the bias that `node` is one of. Any other array is a layer by itself."""
    view = outline.view
    prefix = node.name.removesuffix("weight").removesuffix("bias")
    if prefix == node.name or node.parent is None:
        return view.leaf(node).size, 0
    pair = (node.parent.child(prefix + name) for name in ("weight", "bias"))
    weight, bias = (view.leaf(n).size if n and n.leaf is not None and n.arrays else 0 for n in pair)
    return weight, bias
