"""A model as the arrays of its single layers, which is what two frameworks have in common."""

import re
from dataclasses import dataclass
from fractions import Fraction

from unifreeze.backends.layouts import Stored, WeightLayout, weight_layouts
from unifreeze.regions.intervals import Box, Layer
from unifreeze.regions.region import Region
from unifreeze.view.leaf import Kind
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline
from unifreeze.view.paths import Path, dotted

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
    layer: Layer | None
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
        return [a for a in range(len(self.window.shape)) if not self.layer or a != self.layer.axis]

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


def arrays(outline: Outline) -> list[LayerArray]:
    """All that can train, in reading order."""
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
        stack = outline.stacks.at(node)
        depth = next(d for d, n in enumerate(node.lineage()) if outline.stacks.at(n) == stack)
        skip = len(shared) if node.path[: len(shared)] == shared else 0
        weight, bias = (size // (stack.length if stack else 1) for size in _sizes(outline, node))
        layout = layouts[i].of_one_layer(stack.axis, stack.length) if stack else layouts[i]
        for layer in stack.layers if stack else [None]:
            names, text = [node.path, leaf.address], str(node)
            if layer:
                at, number = max(depth, skip), str(layer.position)
                names = [*((*name[:at], number, *name[at:]) for name in names), *names]
                text = f"{dotted(node.path[:depth])}[{number}].{dotted(node.path[depth:])}"
            array = LayerArray(
                leaf=i,
                text=text,
                spellings=tuple(dict.fromkeys(n[d:] for d in range(skip, -1, -1) for n in names)),
                path=names[0][skip:],
                first_path=names[0][skip:],
                leaf_path=node.path[skip:],
                window=Region.of_layer(leaf.shape, layer),
                layer=layer,
                layout=layout,
                kind=outline.kinds.of(node),
                is_bias=outline.kinds.is_bias(node),
                layer_sizes=(weight, bias),
                block=blocks.get((node, layer)) or blocks.get((node, None)),
                in_head=node in in_head,
            )
            found.append(array)
    return found


def tokens(path: Path) -> tuple[str | int, ...]:
    """`layer1.0` and `layer_1_0` are both `("layer", 1, 0)`."""
    return tuple(int(t) if t.isdecimal() else t for t in _TOKENS.findall(dotted(path)))


def _sizes(outline: Outline, node: Node) -> tuple[int, int]:
    """Of the weight and the bias that `node` is one of. Any other array is a layer by itself."""
    view = outline.view
    prefix = node.name.removesuffix("weight").removesuffix("bias")
    if prefix == node.name or node.parent is None:
        return view.leaf(node).size, 0
    pair = (node.parent.child(prefix + name) for name in ("weight", "bias"))
    weight, bias = (view.leaf(n).size if n and n.leaf is not None and n.arrays else 0 for n in pair)
    return weight, bias
