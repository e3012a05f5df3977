"""Any model as a view, a list of values, and the way back."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.backends.describe import describe
from unifreeze.backends.registry import backend_named
from unifreeze.backends.walk import Found, Structure, Walk
from unifreeze.view.leaf import Leaf, LeafType
from unifreeze.view.view import View

_BARE = Structure(operator.itemgetter(0), None, (None,))


@dataclass(frozen=True)
class FlatModel:
    view: View
    values: list[Any]
    """One per leaf of the view."""
    structure: Structure

    def rebuild(self, values: Iterable[Any]) -> Any:
        """A tree of the same type and structure, with other leaves."""
        return self.structure.fill(iter(values))


def flatten(tree: Any, backend: str | None = None) -> FlatModel:
    """`backend` names the framework of plain dicts, in place of a guess from their keys."""
    walk = Walk()
    plain_backend = None if backend is None else backend_named(backend)
    values, treedef = jax.tree.flatten(tree, is_leaf=walk.active.claims)
    plain = not any(map(walk.active.claims, values))
    known = _views_of(treedef, tuple(map(_signature, values)), plain_backend) if plain else []
    if known:
        return FlatModel(
            known[0], values, Structure(treedef.unflatten, None, (None,) * len(values))
        )
    structure = walk.open(Found((), tree, None, False, None, 0)) or _BARE
    known.append(describe(walk, plain_backend))
    return FlatModel(known[0], [found.value for found in walk.found], structure)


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
    if leaf.dtype == jax.dtypes.float0 or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        # Norms and sums over a tree of gradients fail on both of these dtypes.
        return jnp.zeros(leaf.shape, jnp.float32)
    return jnp.zeros_like(value, jax.dtypes.canonicalize_dtype(leaf.dtype))
