"""Any model as a view, a list of values, and the way back."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.backends.describe import describe
from unifreeze.backends.registry import backend_named
from unifreeze.backends.walk import Found, Shell, Walk
from unifreeze.view.leaf import Leaf, Nature
from unifreeze.view.view import View

_BARE = Shell(operator.itemgetter(0), None, (None,))


@dataclass(frozen=True)
class Flat:
    view: View
    values: list[Any]
    """One per leaf of the view."""
    shell: Shell

    def rebuild(self, values: Iterable[Any]) -> Any:
        """A tree of the same type and structure, with other leaves."""
        return self.shell.fill(iter(values))


def flatten(tree: Any, backend: str | None = None) -> Flat:
    """`backend` names the framework of plain dicts, in place of a guess from their keys."""
    walk = Walk()
    shell = walk.open(Found((), tree, None, False, None, 0)) or _BARE
    view = describe(walk, None if backend is None else backend_named(backend))
    return Flat(view, [found.value for found in walk.found], shell)


def zero(leaf: Leaf, value: Any) -> Any:
    """The gradient or update of a leaf that does not move."""
    if leaf.nature is Nature.SETTING:
        return None
    if leaf.dtype == jax.dtypes.float0 or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        # Norms and sums over a tree of gradients fail on both of these dtypes.
        return jnp.zeros(leaf.shape, jnp.float32)
    return jnp.zeros_like(value, jax.dtypes.canonicalize_dtype(leaf.dtype))
