"""Any model as a view, a list of values, and the way back."""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from unifreeze.backends.describe import describe
from unifreeze.backends.protocol import ForeignArray
from unifreeze.backends.registry import all_backends, backend_named
from unifreeze.backends.walk import Structure, Visit, Walk
from unifreeze.errors import SpecError
from unifreeze.view.leaf import Leaf, LeafType, is_key
from unifreeze.view.view import View

Params = TypeVar("Params")
"""A model of any framework, in a function that gives one of the same type back."""

_BARE = Structure(operator.itemgetter(0), None, (None,))


@dataclass(frozen=True)
class FlatModel:
    """A model taken apart."""

    view: View
    values: list[Any]
    """One per leaf of the view."""
    structure: Structure

    def rebuild(self, values: Iterable[Any]) -> Any:
        """A tree of the same type and structure, with other leaves."""
        return self.structure.fill(iter(values))

    def replaced(self, changes: Mapping[int, Any]) -> Any:
        """The same, with other leaves at some positions."""
        return self.rebuild(changes.get(i, value) for i, value in enumerate(self.values))

    def require_jax(self) -> None:
        """Raise if the model holds arrays that JAX cannot compute with."""
        for i, value in enumerate(self.values):
            if isinstance(value, ForeignArray):
                origin = type(value.original).__module__.partition(".")[0]
                raise SpecError(
                    f"this function is for JAX models only, and '{self.view.path(i)}' is an array "
                    f"of {origin}. To train a PyTorch model, use unifreeze.param_groups, and call "
                    "eval() on the norm layers that should keep their statistics. To move its "
                    "weights into a JAX model, use unifreeze.transfer."
                )


def flatten(tree: Any, backend: str | None = None) -> FlatModel:
    """`backend` names the framework of plain dicts, in place of a guess from their keys."""
    if isinstance(tree, Iterator):
        raise SpecError(
            "an iterator is no model. Pass the module itself, or dict(module.named_parameters())."
        )
    walk = Walk()
    plain_backend = None if backend is None else backend_named(backend)
    values, treedef = jax.tree.flatten(tree, is_leaf=walk.active.claims)
    plain = not any(map(walk.active.claims, values))
    registered = tuple(map(id, all_backends()))
    known = _views_of(treedef, tuple(map(_signature, values)), backend, registered) if plain else []
    if known:
        structure = Structure(treedef.unflatten, None, (None,) * len(values))
        return FlatModel(known[0], values, structure)
    structure = walk.open(Visit((), tree))
    structure = structure if isinstance(structure, Structure) else _BARE
    known.append(describe(walk, plain_backend))
    return FlatModel(known[0], [visit.value for visit in walk.leaves], structure)


@functools.lru_cache(maxsize=16)
def _views_of(*key: Any) -> list[View]:
    """Where the view of a plain pytree is kept: its parameters and gradients all have the one."""
    return []


def _signature(value: Any) -> Any:
    shape = getattr(value, "shape", None)
    return (shape, getattr(value, "dtype", None)) if isinstance(shape, tuple) else type(value)


def zero(leaf: Leaf, value: Any) -> Any:
    """The gradient or update of a leaf that does not move."""
    if leaf.type is LeafType.SETTING:
        return None
    if leaf.dtype == jax.dtypes.float0 or is_key(leaf):
        # Norms and sums over a tree of gradients fail on both of these dtypes.
        return jnp.zeros(leaf.shape, jnp.float32)
    return jnp.zeros_like(value, jax.dtypes.canonicalize_dtype(leaf.dtype))
