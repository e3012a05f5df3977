"""A model as a list of arrays, each with every name it answers to and the way it is stored."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jax.core import Tracer

from unifreeze.backends.flat import flatten
from unifreeze.backends.layouts import WeightLayout, weight_layouts
from unifreeze.backends.protocol import SETTLED, ForeignArray
from unifreeze.backends.train_state import is_transient, open_train_state
from unifreeze.errors import SpecError
from unifreeze.view.leaf import Leaf, LeafType, Statistic, key_data
from unifreeze.view.outline import Outline
from unifreeze.view.paths import Path, spelt
from unifreeze.view.view import View

Purpose = Literal["parameter", "extra", "fixed", "state", "transient"]
Value = TypeVar("Value")


class ModelArray(NamedTuple):
    """One array of a model, without its values. `save` writes all of this down."""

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
    parts: Sequence[ModelArray]
    read: Callable[[int], np.ndarray]
    """The value of a part on the host. It may be a view of the model's own memory."""

    def statistic(self, i: int) -> np.ndarray:
        """A running statistic as inference uses it."""
        part, value = self.parts[i], self.read(i)
        if not (part.statistic and part.statistic.debiased):
            return value
        counters = [
            j
            for j, other in enumerate(self.parts)
            if other.statistic and other.statistic.constant and other.layer == part.layer
        ]
        counters.sort(key=lambda j: len(self.parts[j].path))
        count = self.read(counters[0]) if counters else None
        if count is not None and np.all((count == 0) | (count >= SETTLED)):
            return value
        if count is None or part.momentum is None:
            raise SpecError(
                f"'{part}' can be read only with its layer's count and momentum. Pass the module "
                "itself together with its state."
            )
        return value / np.where(count == 0, 1, 1 - part.momentum**count)[..., None]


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
        self.parts = [_part(flat.view, i, layouts[i]) for i in self.leaves]
        self.values = [flat.values[i] for i in self.leaves]
        self.arrays = Arrays(self.parts, self._read)
        self._what = what

    def by_part(self, by_leaf: Mapping[int, Value]) -> dict[int, Value]:
        return {i: by_leaf[leaf] for i, leaf in enumerate(self.leaves) if leaf in by_leaf}

    def has_value(self, i: int) -> bool:
        if isinstance(value := self.values[i], ForeignArray):
            return value.has_values
        return not isinstance(value, jax.ShapeDtypeStruct)

    def rebuild(self, changed: dict[int, Any]) -> Any:
        """The model with these parts changed. Refs and foreign arrays can change, so are copied."""
        copies = {
            i: jax.new_ref(value[...]) if isinstance(value, jax.Ref) else value.copy()
            for i, value in enumerate(self.values)
            if i not in changed and isinstance(value, (jax.Ref, ForeignArray))
        }
        by_leaf = {self.leaves[i]: value for i, value in (copies | changed).items()}
        return self._put_back(self.flat.replaced(by_leaf))

    def _read(self, i: int) -> np.ndarray:
        value = self.values[i]
        value = value[...] if isinstance(value, jax.Ref) else value
        if not self.has_value(i) or isinstance(value, Tracer):
            raise SpecError(f"'{self.parts[i]}' in the {self._what} is a shape without values")
        if isinstance(value, jax.Array):
            if value.is_deleted():
                raise SpecError(f"'{self.parts[i]}' in the {self._what} was donated and is gone")
            value = key_data(value)
        return on_host(value)


def on_host(array: Any) -> np.ndarray:
    # Off the CPU, an array holds on to its host copy for life; a second handle does not.
    if isinstance(array, jax.Array):
        array = jax.device_put(array, array.sharding)
    return np.asarray(array)


def _part(view: View, i: int, layout: WeightLayout) -> ModelArray:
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
