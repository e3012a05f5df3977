"""Which backends exist, and which of them are awake."""

import sys
from collections.abc import Sequence
from typing import Any

from unifreeze.backends.equinox import Equinox
from unifreeze.backends.haiku import Haiku
from unifreeze.backends.linen import Linen
from unifreeze.backends.nnx import NNX
from unifreeze.backends.protocol import Backend, Framework
from unifreeze.backends.torch import Torch
from unifreeze.errors import SpecError


class _Pytree(Framework):
    name = "pytree"


PYTREE = _Pytree()

_backends: dict[str, Backend] = {
    backend.name: backend for backend in (Haiku(), Linen(), NNX(), Equinox(), Torch(), PYTREE)
}


def register_backend(backend: Backend) -> None:
    """Add a backend. It is asked before those registered earlier, and replaces one of its name."""
    if not isinstance(backend, Backend) or not isinstance(getattr(backend, "name", None), str):
        raise SpecError(
            f"register_backend takes an instance of a Backend subclass with a name, not {backend!r}"
        )
    if isinstance(_backends.get(backend.name), Framework):
        raise SpecError(f"{backend.name!r} is the name of a built-in backend; choose another")
    _backends.pop(backend.name, None)
    _backends[backend.name] = backend


def backend_named(name: str) -> Backend:
    if name not in _backends:
        raise SpecError(f"there is no backend {name!r}. There are: {', '.join(sorted(_backends))}.")
    return _backends[name]


def frameworks() -> list[Framework]:
    return [backend for backend in _backends.values() if isinstance(backend, Framework)]


def traits(backend: Backend) -> Framework:
    return backend if isinstance(backend, Framework) else PYTREE


class ActiveBackends:
    """The backends whose frameworks are imported now."""

    def __init__(self) -> None:
        self._claims = [
            (backend, backend.types())
            for backend in reversed(_backends.values())
            if backend.module is None or backend.module in sys.modules
        ]
        self._owners: dict[type, Backend | None] = {}

    def owner(self, node: object) -> Backend | None:
        cls = type(node)
        if cls not in self._owners:
            claims = (backend for backend, types in self._claims if isinstance(node, types))
            self._owners[cls] = next(claims, None)
        return self._owners[cls]

    def claims(self, node: object) -> bool:
        # By type, because `isinstance` runs Python code for each framework's metaclass.
        return self.owner(node) is not None

    def axis_names(self, node: object) -> Sequence[Any]:
        """The names that `node` gives the axes of its array, if it is such a box."""
        owner = self.owner(node)
        return (owner and traits(owner).axis_names(node)) or ()
