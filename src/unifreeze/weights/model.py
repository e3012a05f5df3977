"""A model as a list of arrays, each with every name it answers to and the way it is stored."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze.backends.flat import flatten
from unifreeze.backends.layouts import WeightLayout, weight_layouts
from unifreeze.backends.protocol import SETTLED, ForeignArray
from unifreeze.backends.train_state import is_transient, open_train_state
from unifreeze.errors import SpecError
from unifreeze.view.leaf import Leaf, LeafType, Statistic
from unifreeze.view.outline import Outline
from unifreeze.view.paths import Path, spelt
from unifreeze.view.view import View
from unifreeze.weights.values.devices import has_values, lazily, read_whole
from unifreeze.weights.values.tiles import LazyArray, Surplus, in_memory

Purpose = Literal["parameter", "extra", "fixed", "state", "transient"]
Value = TypeVar("Value")


class InStack(NamedTuple):
    """A stack that an array is part of."""

    depth: int
    """How many segments of the array's path would come before a layer's number."""
    axis: int
    counts: str | None
    """Whether that axis counts layers or experts, if anything says so."""
    is_boxed: bool
    """Whether boxes name that axis, so that it is no guess."""
    other_depths: tuple[int, ...]
    """Those of the modules around and in the stack's own that hold the very same arrays."""


class ModelArray(NamedTuple):
    """One array of a model, without its values. `save` writes down all of this but `stacks`."""

    path: Path
    """Its common path. State has the path that it would have inside its layer."""
    names: tuple[Path, ...]
    """Its spellings, the most exact first."""
    ties: tuple[Path, ...]
    shape: tuple[int, ...]
    dtype: str
    purpose: Purpose
    layout: WeightLayout
    stack: int | None
    """The axis that counts layers, if the model shows one by itself."""
    statistic: Statistic | None
    momentum: float | None
    stacks: tuple[InStack, ...] = ()
    """The outermost first."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    @property
    def layer_axis(self) -> int | None:
        """The axis along which it is moved in parts, if it is large."""
        return 0 if self.stack is None and len(self.shape) > 2 else self.stack

    @property
    def can_train(self) -> bool:
        return self.purpose in ("parameter", "extra")

    @property
    def layer(self) -> Path:
        return _layer_of(self.path, self.statistic)

    def __str__(self) -> str:
        return spelt(self.path)


@dataclass(frozen=True)
class Arrays:
    """A model's arrays with their values."""

    parts: Sequence[ModelArray]
    get: Callable[[int], LazyArray]

    def statistic(self, i: int) -> LazyArray:
        """A running statistic as inference uses it."""
        part = self.parts[i]
        if not (part.statistic and part.statistic.debiased):
            return self.get(i)
        counter = self._counters.get(part.layer)
        count = None if counter is None else self.get(counter).read()
        if count is not None and np.all((count == 0) | (count >= SETTLED)):
            return self.get(i)
        if count is None or part.momentum is None:
            raise SpecError(
                f"'{part}' can be read only with its layer's count and momentum. Pass the module "
                "itself together with its state."
            )
        divisor = np.where(count == 0, 1, 1 - part.momentum**count)[..., None]
        return in_memory(self.get(i).read() / divisor)

    @functools.cached_property
    def _counters(self) -> dict[Path, int]:
        found = [i for i, x in enumerate(self.parts) if x.statistic and x.statistic.constant]
        found.sort(key=lambda i: len(self.parts[i].path))
        return {self.parts[i].layer: i for i in reversed(found)}


class Model:
    """A tree or a train state, opened. `parts[i]` is leaf `leaves[i]` of `flat`."""

    def __init__(self, tree: Any, backend: str | None, what: str) -> None:
        if isinstance(tree, (str, os.PathLike)):
            raise SpecError(f"the {what} must be a model, not the path {str(tree)!r}")
        self.tree, self._put_back = open_train_state(tree)
        self.flat = flat = flatten(self.tree, backend)
        self.outline = Outline(flat.view)
        self.leaves = [
            i
            for i, leaf in enumerate(flat.view.leaves)
            if leaf.dtype is not None
            and (leaf.type is not LeafType.SETTING or is_transient(leaf, flat.view))
        ]
        if not self.leaves:
            raise SpecError(f"the {what} holds no arrays: {repr(tree)[:80]}")
        layouts = weight_layouts(self.outline)
        self.parts = [part_at(self.outline, i, layouts[i]) for i in self.leaves]
        self.values = [flat.values[i] for i in self.leaves]
        self.arrays = Arrays(self.parts, functools.cache(_reader(self.parts, self.values, what)))

    @property
    def names(self) -> Iterator[Path]:
        """Every spelling of every array."""
        return (name for part in self.parts for name in part.names)

    def by_part(self, by_leaf: Mapping[int, Value]) -> dict[int, Value]:
        return {i: by_leaf[leaf] for i, leaf in enumerate(self.leaves) if leaf in by_leaf}

    def has_value(self, i: int) -> bool:
        return has_values(self.values[i])

    def rebuild(self, changed: dict[int, Any]) -> Any:
        """The model with these parts changed. Refs and foreign arrays can change, so are copied."""
        copies = {
            i: jax.new_ref(value[...]) if isinstance(value, jax.Ref) else value.copy()
            for i, value in enumerate(self.values)
            if i not in changed and isinstance(value, (jax.Ref, ForeignArray))
        }
        by_leaf = {self.leaves[i]: value for i, value in (copies | changed).items()}
        return self._put_back(self.flat.replaced(by_leaf))


def _reader(
    parts: Sequence[ModelArray], values: Sequence[Any], what: str
) -> Callable[[int], LazyArray]:
    surplus = Surplus()

    def get(i: int) -> LazyArray:
        part, value = parts[i], values[i]

        def name() -> str:
            return f"'{part}' in the {what}"

        if part.dtype.startswith("key"):
            return in_memory(read_whole(value, name))
        return lazily(value, name, part.dtype, part.layer_axis, surplus)

    return get


def stacks_of(outline: Outline, address: Path, shape: tuple[int, ...]) -> tuple[InStack, ...]:
    """The stacks of the array at `address`, or of state that would be there."""
    nodes = (outline.view.find(address[:depth]) for depth in range(len(address), -1, -1))
    node = next((node for node in nodes if node and node.arrays), outline.view.root)
    above, found = node.lineage(), []
    for stack in outline.stacks.of(node).stacks:
        axes = (a for a in (stack.axis, 0) if -len(shape) <= a < len(shape))
        if (axis := next((a for a in axes if shape[a] == stack.length), None)) is not None:
            alike = tuple(len(x.path) for x in above[1:] if x.arrays == stack.node.arrays)
            depth, is_boxed = len(stack.holder.path), stack.evidence == "boxes"
            found.append(InStack(depth, axis % len(shape), stack.counts, is_boxed, alike))
    return tuple(found)


def part_at(outline: Outline, i: int, layout: WeightLayout) -> ModelArray:
    """Leaf `i` of the outline's view."""
    view = outline.view
    leaf = view.leaves[i]
    own = leaf.home or leaf.address
    path = _common(view, own)
    layer = _layer_of(own, leaf.statistic)
    names = [own, own[:-1] + path[-1:], path]
    if leaf.home and leaf.address[-1:] == own[-1:] and not own[-1].isdigit():
        # With its collection, unless the address is a mere position in a store of state.
        names.insert(0, leaf.address)
    if leaf.type is LeafType.WRAPPED:
        names.append((*own, "tree"))  # Files of earlier releases have the wrapper's field.
    if leaf.statistic:
        names += [(*place, leaf.statistic.common_name) for place in (layer, _common(view, layer))]
    return ModelArray(
        path,
        tuple(dict.fromkeys(names)),
        tuple(_common(view, alias) for alias in leaf.aliases),
        leaf.shape,
        str(leaf.dtype),
        _purpose(leaf, view),
        layout,
        layout.stack,
        leaf.statistic,
        leaf.info.momentum,
        stacks_of(outline, own, leaf.shape) if layout.depth else (),
    )


def _layer_of(path: Path, statistic: Statistic | None) -> Path:
    return path[: -len(statistic.name) if statistic else -1]


def _purpose(leaf: Leaf, view: View) -> Purpose:
    if is_transient(leaf, view):
        return "transient"
    if leaf.can_train:
        return "parameter" if leaf.type is LeafType.PARAMETER else "extra"
    return "state" if leaf.type is LeafType.STATE else "fixed"


def _common(view: View, address: Path) -> Path:
    """`address` in common names, as far as the model has it."""
    node, depth = view.root, 0
    while depth < len(address) and address[depth] in node.children:
        node, depth = node.children[address[depth]], depth + 1
    return node.path + address[depth:]
