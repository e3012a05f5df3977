"""A model's parameters under the names that other tools give them."""

import re
from collections import defaultdict
from typing import NamedTuple

from unifreeze.regions.intervals import Cuts, Layer
from unifreeze.view.blocks import Block, Run
from unifreeze.view.leaf import Leaf, LeafType, output_axis
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline
from unifreeze.view.paths import Path, common_prefix, dotted
from unifreeze.view.view import View

_LIST_NAME = re.compile(r"(?:blocks|layers|^h)$", re.IGNORECASE)


class Named(NamedTuple):
    """What another tool sees as one parameter: a leaf, or one layer of a stacked leaf."""

    name: str
    leaf: int
    layer: Layer | None = None

    @property
    def cuts(self) -> Cuts:
        return self.layer.cuts if self.layer else ()


def linen_names(view: View, separator: str, prefix: Path | None = ()) -> list[Named]:
    """The keys joined, with `prefix` for the `params` key; `None` keeps it where there is one."""
    keys = {i: _keys(view.leaves[i]) for i in view.ordered if view.leaves[i].is_ordinary}
    own = [path[:-1] for i, path in keys.items() if view.leaves[i].type is LeafType.PARAMETER]
    shared = common_prefix(own)
    # A train state wraps the parameters in more keys than its tool ever sees.
    wrapper = max((shared[: i + 1] for i, key in enumerate(shared) if key == "params"), default=())
    if prefix is None:
        prefix = wrapper[-1:]

    def spelt(path: Path) -> Path:
        return prefix + path[len(wrapper) :] if path[: len(wrapper)] == wrapper else path

    return [Named(separator.join(spelt(path)), i) for i, path in keys.items()]


def torch_names(outline: Outline) -> list[Named]:
    """As a PyTorch version of the model would: dotted, `weight` and `bias`, no stacks."""
    view = outline.view
    layers: dict[Node, list[tuple[int, Layer]]] = defaultdict(list)
    for run in outline.runs.main(view.root):
        for block in run.blocks:
            if block.layer is not None and _is_numbered(run, block):
                holder = holders(block)[0]
                for node in holder.leaves():
                    layer = block.layer.in_rank(len(view.leaf(node).shape))
                    layers[node].append((len(holder.path), layer))
    names = []
    for i in view.ordered:
        leaf, node = view.leaves[i], view.node(i)
        if leaf.info.trains and (leaf.guessed or leaf.backend == "torch"):
            # An `nn.Parameter` has its exact name, even if it holds experts that look stacked.
            names += [Named(dotted(leaf.keys), i)] if leaf.is_ordinary else []
        elif leaf.is_ordinary:
            path = (*leaf.address[:-1], node.own if leaf.backend == "torch" else node.name)
            names += [
                Named(dotted((*path[:depth], str(layer.position), *path[depth:])), i, layer)
                for depth, layer in layers.get(node, ())
            ] or [Named(dotted(path), i)]
    return names


def _is_numbered(run: Run, block: Block) -> bool:
    """Whether PyTorch would list this stack. Whatever `layers` counts, its name makes it a list."""
    if run.doubt is None:
        return True
    return not run.doubt.is_about_axis and bool(_LIST_NAME.search(holders(block)[0].own))


def holders(block: Block) -> tuple[Node, ...]:
    """The nodes of a block. Of the wrappers around a stack, the one that would be the list."""
    if block.layer is None:
        return block.nodes
    return (next((node for node in block.nodes if _LIST_NAME.search(node.own)), block.nodes[0]),)


def row_axis(outline: Outline, named: Named) -> int | None:
    """The axis that comes first in PyTorch's form of this parameter, if one axis is that."""
    leaf, node = outline.view.leaves[named.leaf], outline.view.node(named.leaf)
    axes = [a for a in range(len(leaf.shape)) if named.layer is None or a != named.layer.axis]
    kind = outline.kinds.of(node)
    is_in_order = leaf.backend == "torch" and not leaf.guessed
    if len(axes) == 1 or (axes and (is_in_order or kind not in ("linear", "conv", "norm"))):
        return axes[0]
    if node.name != "weight" or not (len(axes) == 2 or kind == "conv"):
        return None
    return None if (axis := output_axis(leaf.order)) is None else axes[axis]


def _keys(leaf: Leaf) -> Path:
    """The containers' own keys; for a flat dict, the keys of the tree that it was made from."""
    inner = [key for key in leaf.keys if key != "params"]
    return leaf.keys if len(inner) > 1 else (*leaf.keys[: -len(inner)], *leaf.address)
