"""Taking the arrays out of arguments and results, and putting them back."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class WithoutArrays(NamedTuple):
    """A pytree without its JAX arrays, so that they can cross a transformation on their own."""

    treedef: Any
    leaves: tuple[Any, ...]
    """`None` where an array was."""

    def fill(self, arrays: Sequence[Any]) -> Any:
        return _filled(self, iter(arrays))


class _Instance(NamedTuple):
    """A dataclass that is no pytree, without the arrays that it held."""

    cls: type
    attributes: WithoutArrays


def is_array(value: Any, kinds: Any) -> bool:
    """A NumPy array of texts, objects or dates is none, since JAX cannot hold it."""
    is_foreign = isinstance(value, np.ndarray) and value.dtype.kind in "OSUTMm"
    return isinstance(value, kinds) and not is_foreign


def split_arrays(tree: Any, kinds: Any = jax.Array) -> tuple[list[Any], WithoutArrays]:
    """The arrays of a pytree, with those inside its plain dataclasses, and the rest of it."""
    leaves, treedef = jax.tree.flatten(tree)
    arrays, others = [], []
    for leaf in leaves:
        if is_array(leaf, kinds):
            held, other = [leaf], None
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            held, attributes = split_arrays(_attributes(leaf), kinds)
            other = _Instance(type(leaf), attributes) if held else leaf
        else:
            held, other = [], leaf
        arrays += held
        others.append(other)
    return arrays, WithoutArrays(treedef, tuple(others))


def _attributes(instance: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(instance))
    fields = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return getattr(instance, "__dict__", {}) | fields


def _filled(part: Any, arrays: Iterator[Any]) -> Any:
    if isinstance(part, WithoutArrays):
        return part.treedef.unflatten([_filled(leaf, arrays) for leaf in part.leaves])
    if isinstance(part, _Instance):
        instance = object.__new__(part.cls)
        for name, value in _filled(part.attributes, arrays).items():
            object.__setattr__(instance, name, value)
        return instance
    return next(arrays) if part is None else part
