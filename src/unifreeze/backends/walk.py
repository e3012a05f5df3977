"""Opening a tree all the way down, through whichever backends own its containers."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from unifreeze.backends.protocol import Backend, Contents, ForeignArray, Keys, read_pytree
from unifreeze.backends.registry import ActiveBackends
from unifreeze.backends.wrappers import fixing_types, read_wrapper
from unifreeze.errors import warn
from unifreeze.view.leaf import EntryInfo, Kind
from unifreeze.view.paths import spelt, split_keys


class Visit(NamedTuple):
    """A node of the tree, with what the containers above it have said about it."""

    keys: Keys
    value: Any
    kind: Kind | None = None
    state: bool = False
    backend: Backend | None = None
    """The innermost backend above it, if any."""
    plain: int = 0
    """How many of its keys belong to plain containers outside every backend's."""
    fixed: bool = False
    """Whether a wrapper above it marks it as fixed."""


class Several(NamedTuple):
    """A dict to put in the place of one leaf. If that is in a box, each value gets one."""

    values: dict[str, Any]
    axis_names: Mapping[str, tuple[Hashable, ...]]
    """For those whose boxes name other axes than the leaf's does."""

    def boxed(self, box: Callable[[list[Any]], Any]) -> "Several":
        active = ActiveBackends()

        def own(key: str) -> Any:
            node = box([self.values[key]])
            owner, names = active.owner(node), self.axis_names.get(key)
            if owner and names and active.axis_names(node):
                return owner.with_axis_names(node, names)
            return node

        return self._replace(values={key: own(key) for key in self.values})


@dataclass(frozen=True, eq=False)
class Structure:
    """A tree without its leaves. Two readings of one model give equal ones."""

    rebuild: Callable[[list[Any]], Any]
    as_pytree: Callable[[list[Any]], Any] | None
    """Set if the container cannot stand in for itself in JAX's tree functions."""
    children: "tuple[Structure | int | None, ...]"
    """`None` stands for the next leaf, and a number for that earlier leaf once more."""
    is_box: bool = False
    """Whether it holds one thing, and vanishes from that one's path."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._compared == other._compared

    def __hash__(self) -> int:
        return len(self.children)

    @property
    def _compared(self) -> tuple[Any, ...]:
        # Two methods are equal only if they are bound to the very same object.
        methods = (self.rebuild, self.as_pytree)
        owners = (getattr(method, "__self__", method) for method in methods)
        return *owners, *(getattr(method, "__name__", None) for method in methods), self.children

    @property
    def is_pytree(self) -> bool:
        inner = (child for child in self.children if isinstance(child, Structure))
        return self.as_pytree is None and all(child.is_pytree for child in inner)

    @property
    def has_boxes(self) -> bool:
        return self.is_box or any(x.has_boxes for x in self.children if isinstance(x, Structure))

    def fill(self, values: Iterator[Any], *, as_pytree: bool = False) -> Any:
        """The tree with these leaves."""
        return _plain(self._fill(values, [], as_pytree))

    def _fill(self, values: Iterator[Any], earlier: list[Any], as_pytree: bool) -> Any:
        parts = []
        for child in self.children:
            if isinstance(child, Structure):
                parts.append(child._fill(values, earlier, as_pytree))
                continue
            if child is None:
                earlier.append(next(values))
            parts.append(earlier[-1 if child is None else child])
        rebuild = self.as_pytree if as_pytree and self.as_pytree else self.rebuild
        if self.is_box and isinstance(parts[0], Several):
            return parts[0].boxed(rebuild)
        return rebuild(list(map(_plain, parts)))


def _plain(part: Any) -> Any:
    return part.values if type(part) is Several else part


@dataclass(frozen=True)
class _ByKeys:
    """A container that is no pytree, as a flat dict."""

    names: tuple[str, ...]

    def __call__(self, values: list[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))


@dataclass
class Walk:
    """All that the backends say about one tree. Keys count from its top."""

    leaves: list[Visit] = field(default_factory=list)
    ties: dict[Keys, Keys] = field(default_factory=dict)
    tied_entries: dict[Keys, list[Visit]] = field(default_factory=dict)
    """For a leaf that several entries hold, the entries after the first."""
    info: dict[Keys, EntryInfo] = field(default_factory=dict)
    anchors: dict[Hashable, Keys] = field(default_factory=dict)
    homes: dict[Keys, Hashable] = field(default_factory=dict)
    active: ActiveBackends = field(default_factory=ActiveBackends)
    _fixing: tuple[type, ...] = field(default_factory=fixing_types)
    _parameters: dict[int, Visit] = field(default_factory=dict)
    _identities: dict[Hashable, int] = field(default_factory=dict)
    _leaf_types: dict[type, bool] = field(default_factory=dict)

    def open(self, place: Visit) -> Structure | int | None:
        """Record the leaves at or under `place`, and give it as a child of a `Structure`."""
        node = place.value
        owner = self.active.owner(node)
        if owner is None and self._is_leaf(node):
            return self._add_leaf(place)
        fixed = place.fixed
        if isinstance(node, self._fixing):
            contents, owner, fixed = read_wrapper(node), None, True
        else:
            contents = owner.read(node) if owner else read_pytree(node, self.active.claims)
        self._note(place, contents)
        children = []
        for keys, value, kind, state in contents.entries:
            # A bare tensor says nothing about whose names and layouts the dict around it has.
            is_bare = not keys and isinstance(value, ForeignArray)
            backend = place.backend if is_bare else owner or place.backend
            whole, kind = place.keys + keys, kind if keys else kind or place.kind
            plain = place.plain if backend else len(whole)
            visit = Visit(whole, value, kind, state or place.state, backend, plain, fixed)
            children.append(self.open(visit))
        as_pytree = contents.as_pytree
        if owner is not None and as_pytree is None and self._is_leaf(node):
            as_pytree = _ByKeys(tuple(".".join(map(str, e.keys)) for e in contents.entries))
        is_box = [entry.keys for entry in contents.entries] == [()]
        return Structure(contents.rebuild, as_pytree, tuple(children), is_box)

    def _add_leaf(self, place: Visit) -> int | None:
        """Gives the position of the earlier leaf that this one is tied to, if there is one."""
        if isinstance(place.value, ForeignArray) and place.value.identity is not None:
            first = self._identities.setdefault(place.value.identity, len(self.leaves))
            if first < len(self.leaves):
                self.ties[place.keys] = self.leaves[first].keys
                self.tied_entries.setdefault(self.leaves[first].keys, []).append(place)
                return first
        self.leaves.append(place)
        return None

    def _is_leaf(self, node: Any) -> bool:
        cls = type(node)
        if cls not in self._leaf_types:
            self._leaf_types[cls] = jax.tree_util.all_leaves([node])
        return self._leaf_types[cls]

    def _note(self, place: Visit, contents: Contents) -> None:
        at = place.keys
        self.ties |= {at + alias: at + holder for alias, holder in contents.ties.items()}
        self.anchors |= {name: at + keys for keys, name in contents.anchors.items()}
        self.homes |= {at + keys: name for keys, name in contents.homes.items()}
        for keys, info in contents.info.items():
            said = self.info.get(at + keys)
            self.info[at + keys] = info if said is None else _added_to(said, info)
        if contents.is_parameter and (said := self.info.get(at, EntryInfo())).trains is None:
            self.info[at] = said._replace(trains=True)
        first = (
            self._parameters.setdefault(id(place.value), place) if contents.is_parameter else place
        )
        if first is not place:
            one, other = (spelt(split_keys(visit.keys)) for visit in (first, place))
            warn(
                f"'{one}' and '{other}' are one parameter, but in separate modules they are read "
                "as two and would drift apart. Hold both in one module, such as an nnx.Dict."
            )


def _added_to(of_layer: EntryInfo, of_box: EntryInfo) -> EntryInfo:
    """What a layer has said of an entry, with what the box in that entry adds."""
    columns = zip(of_layer, of_box, EntryInfo(), strict=True)
    return EntryInfo._make(outer if inner == unset else inner for outer, inner, unset in columns)
