"""Opening a tree all the way down, through whichever backends own its containers."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from unifreeze.backends.protocol import Backend, Contents, FrameworkContents, Keys, read_pytree
from unifreeze.backends.registry import ActiveBackends, traits
from unifreeze.errors import warn
from unifreeze.view.leaf import Kind


class Found(NamedTuple):
    keys: Keys
    value: Any
    kind: Kind | None
    state: bool
    backend: Backend | None
    """The innermost backend above it, if any."""
    plain: int
    """How many of its keys belong to plain containers outside every backend's."""


@dataclass(frozen=True)
class Structure:
    """A tree without its leaves."""

    rebuild: Callable[[list[Any]], Any]
    as_pytree: Callable[[list[Any]], Any] | None
    """Set if the container cannot stand in for itself in JAX's tree functions."""
    children: "tuple[Structure | None, ...]"

    @property
    def is_pytree(self) -> bool:
        return self.as_pytree is None and all(c is None or c.is_pytree for c in self.children)

    def fill(self, values: Iterator[Any], *, as_pytree: bool = False) -> Any:
        parts = [
            next(values) if child is None else child.fill(values, as_pytree=as_pytree)
            for child in self.children
        ]
        return (self.as_pytree if as_pytree and self.as_pytree else self.rebuild)(parts)


@dataclass(frozen=True)
class _ByKeys:
    """A container that is no pytree, as a flat dict."""

    names: tuple[str, ...]

    def __call__(self, values: list[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))


@dataclass
class Walk:
    found: list[Found] = field(default_factory=list)
    ties: dict[Keys, Keys] = field(default_factory=dict)
    anchors: dict[Hashable, Keys] = field(default_factory=dict)
    homes: dict[Keys, Hashable] = field(default_factory=dict)
    active: ActiveBackends = field(default_factory=ActiveBackends)
    _objects: dict[int, Found] = field(default_factory=dict)
    _leaf_types: dict[type, bool] = field(default_factory=dict)

    def open(self, place: Found) -> Structure | None:
        """Record the leaves at or under `place`. A leaf itself has no shell."""
        node = place.value
        owner = self.active.owner(node)
        if owner is None and self._is_leaf(node):
            self.found.append(place)
            return None
        if owner is not None and traits(owner).is_parameter_object(node):
            self._check_met_once(place)
        contents = owner.read(node) if owner else read_pytree(node, self.active.claims)
        backend = owner or place.backend
        children = []
        for keys, value, kind, state in contents.entries:
            whole = place.keys + keys
            children.append(
                self.open(
                    Found(
                        whole,
                        value,
                        kind if keys else kind or place.kind,
                        state or place.state,
                        backend,
                        place.plain if backend else len(whole),
                    )
                )
            )
        self._note(place.keys, contents)
        as_pytree = contents.as_pytree if isinstance(contents, FrameworkContents) else None
        if owner is not None and self._is_leaf(node):
            as_pytree = _ByKeys(tuple(".".join(map(str, e.keys)) for e in contents.entries))
        return Structure(contents.rebuild, as_pytree, tuple(children))

    def _check_met_once(self, place: Found) -> None:
        first = self._objects.setdefault(id(place.value), place)
        if first is not place:
            one, other = (".".join(map(str, found.keys)) for found in (first, place))
            warn(
                f"'{one}' and '{other}' are one parameter, but in separate modules they are read "
                "as two and would drift apart. Hold both in one module, such as an nnx.Dict."
            )

    def _is_leaf(self, node: Any) -> bool:
        cls = type(node)
        if cls not in self._leaf_types:
            self._leaf_types[cls] = jax.tree_util.all_leaves([node])
        return self._leaf_types[cls]

    def _note(self, at: Keys, contents: Contents) -> None:
        self.ties |= {at + alias: at + holder for alias, holder in contents.ties.items()}
        if isinstance(contents, FrameworkContents):
            self.anchors |= {name: at + keys for keys, name in contents.anchors.items()}
            self.homes |= {at + keys: name for keys, name in contents.homes.items()}
