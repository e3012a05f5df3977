"""Which backends exist, and which of them are awake."""

import sys
from collections.abc import Callable, Collection, Hashable

import jax

from unifreeze.backends.equinox import Equinox
from unifreeze.backends.haiku import Haiku
from unifreeze.backends.linen import Linen
from unifreeze.backends.nnx import NNX
from unifreeze.backends.protocol import Backend
from unifreeze.backends.torch import Torch
from unifreeze.errors import SpecError
from unifreeze.view.leaf import EntryInfo, Statistic
from unifreeze.view.paths import Path


class _Pytree(Backend):
    """Plain containers that no framework recognises."""

    name = "pytree"
    running_statistics = (
        Statistic(("moving_mean",), "mean"),
        Statistic(("moving_variance",), "var"),
    )

    def guess_state(self, layer: str, leaf_names: Collection[str]) -> Collection[str]:
        return [name for name in leaf_names if name.startswith(("moving_mean", "moving_var"))]


PYTREE = _Pytree()
BUILT_IN = (Haiku(), Linen(), NNX(), Equinox(), Torch(), PYTREE)

_backends: dict[str, Backend] = {backend.name: backend for backend in reversed(BUILT_IN)}


def register_backend(backend: Backend) -> None:
    """Teach unifreeze another framework or container.

    Call it once, before the first use. The backend is asked before those registered earlier, and
    replaces one of its name.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> class Cell:
        ...     def __init__(self, value):
        ...         self.value = value
        >>> class Cells(unifreeze.Backend):
        ...     name = "cells"
        ...     def types(self):
        ...         return (Cell,)
        ...     def read(self, cell):
        ...         return unifreeze.Contents([unifreeze.Entry((), cell.value)], lambda x: Cell(*x))
        >>> unifreeze.register_backend(Cells())
        >>> unifreeze.paths({"gain": Cell(jnp.ones(3))})
        ['gain']

    Args:
        backend: An instance of a `Backend` subclass.
    """
    if not isinstance(backend, Backend) or not isinstance(getattr(backend, "name", None), str):
        raise SpecError(
            f"register_backend takes an instance of a Backend subclass with a name, not {backend!r}"
        )
    if any(backend.name == built_in.name for built_in in BUILT_IN):
        raise SpecError(f"{backend.name!r} is the name of a built-in backend; choose another")
    _backends.pop(backend.name, None)
    _backends[backend.name] = backend


def backend_named(name: str) -> Backend:
    if name not in _backends:
        raise SpecError(f"there is no backend {name!r}. There are: {', '.join(sorted(_backends))}.")
    return _backends[name]


def all_backends() -> list[Backend]:
    """In the order in which they are asked."""
    return list(reversed(_backends.values()))


def family_of(backend: Backend) -> str:
    return backend.family or backend.name


def backend_of_family(family: str) -> Backend:
    """A checkpoint may name a family that is not registered, of which nothing more is known."""
    return next((backend for backend in all_backends() if family_of(backend) == family), PYTREE)


def statistic_finder(backend: Backend) -> Callable[[Path], Statistic | None]:
    """Finds the statistic that a path ends in, by the names of `backend` and the built-in ones."""
    known = {s.name: s for b in (*BUILT_IN, backend) for s in b.running_statistics}
    lengths, ends = sorted(set(map(len, known)), reverse=True), {name[-1:] for name in known}

    def find(path: Path) -> Statistic | None:
        if path[-1:] not in ends:
            return None
        return next((known[path[-n:]] for n in lengths if path[-n:] in known), None)

    return find


class ActiveBackends:
    """The backends whose frameworks are imported now."""

    def __init__(self) -> None:
        self.all = [b for b in all_backends() if b.module is None or sys.modules.get(b.module)]
        self._types = [(backend, backend.types()) for backend in self.all]
        self._owners: dict[type, Backend | None] = {}

    def owner(self, node: object) -> Backend | None:
        # By type, because `isinstance` runs Python code for each framework's metaclass.
        cls = type(node)
        if cls not in self._owners:
            owners = (backend for backend, types in self._types if isinstance(node, types))
            self._owners[cls] = next(owners, None)
        return self._owners[cls]

    def claims(self, node: object) -> bool:
        return self.owner(node) is not None

    def axis_names(self, node: object) -> tuple[Hashable, ...]:
        """The names that `node` gives the axes of its array, if it is a box around just one."""
        owner = self.owner(node)
        if owner is None or len(jax.tree.leaves(node)) != 1:
            return ()
        return owner.read(node).info.get((), EntryInfo()).axis_names
