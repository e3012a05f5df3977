"""What a backend is."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax

from unifreeze.view.leaf import Kind

Keys = tuple[Any, ...]

_KEY_FIELDS: dict[type, str] = {
    jax.tree_util.DictKey: "key",
    jax.tree_util.FlattenedIndexKey: "key",
    jax.tree_util.GetAttrKey: "name",
    jax.tree_util.SequenceKey: "idx",
}


class Entry(NamedTuple):
    """One thing that a container holds: an array, or any container of more."""

    keys: Keys
    """Where it is, from the container. No keys at all make the container vanish from paths."""
    value: Any
    kind: Kind | None = None
    """`"linear"`, `"conv"`, `"norm"` or `"embedding"`, if the layer's type tells."""
    state: bool = False
    """Whether it is state, which never trains."""


@dataclass(frozen=True)
class Contents:
    """A container, opened."""

    entries: Sequence[Entry]
    rebuild: Callable[[list[Any]], Any]
    """Makes a new container from one value per entry. The values need not be arrays."""
    ties: Mapping[Keys, Keys] = field(default_factory=dict)
    """Places that share a parameter or a whole layer, mapped to the place that holds it."""


@dataclass(frozen=True)
class FrameworkContents(Contents):
    """The further things that only the built-in backends have to say."""

    as_pytree: Callable[[list[Any]], Any] | None = None
    """Like `rebuild`, for a container that `jax.tree.map` would damage. Leaves out `None`."""
    anchors: Mapping[Keys, Hashable] = field(default_factory=dict)
    """Names for places in a model that own state which is stored elsewhere."""
    homes: Mapping[Keys, Hashable] = field(default_factory=dict)
    """For such state, the name of the place that owns it."""


class Backend:
    """Teaches unifreeze one kind of container. Subclass it and call `register_backend`."""

    name: str
    """What `backend=` and error messages call it."""

    module: str | None = None
    """The backend sleeps until this module is imported, so it may import it in its methods."""

    layout: Literal["in_out", "out_in"] | None = None
    """How a linear layer's matrix is stored. Convolutions are HWIO or OIHW to match."""

    bare_is_first: bool = False
    """Whether repeats are named `x`, `x_1`, `x_2`, so that `x` is member 0 of the family."""

    def types(self) -> tuple[type, ...]:
        """The classes of the containers that it reads."""
        raise NotImplementedError

    def read(self, node: Any) -> Contents:
        """Open one container. Containers among its entries are opened in their turn."""
        raise NotImplementedError


class Framework(Backend):
    """A built-in backend. Third-party backends get these defaults."""

    filters_leaves = False
    """Whether numbers and PRNG keys are settings, with `None` for a gradient."""

    def types(self) -> tuple[type, ...]:
        return ()

    def recognises(self, layer_keys: Collection[str], leaf_names: Collection[str]) -> bool:
        """Whether plain dicts with these last two levels of keys come from this framework."""
        return False

    def is_parameter_object(self, node: Any) -> bool:
        """Whether `node` is a parameter that the framework ties by holding the object twice."""
        return False

    def axis_names(self, node: Any) -> Sequence[Any] | None:
        """The sharding annotation of `node`, if it is an annotated box around one array."""
        return None

    def with_axis_names(self, node: Any, names: tuple[Any, ...]) -> Any:
        """A copy of such a box with another annotation."""
        raise NotImplementedError


def read_pytree(node: Any, is_leaf: Callable[[Any], bool]) -> Contents:
    """Open a pytree down to its leaves, or to the nodes under it for which `is_leaf` holds."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(
        node, is_leaf=lambda child: child is not node and is_leaf(child)
    )
    return Contents([Entry(plain_keys(path), value) for path, value in pairs], treedef.unflatten)


def read_children(node: Any) -> Contents:
    """Open one level of a pytree."""
    return read_pytree(node, lambda _: True)


def plain_keys(path: Sequence[Any]) -> Keys:
    return tuple(map(_plain_key, path))


def _plain_key(key: Any) -> Any:
    name = _KEY_FIELDS.get(type(key))
    return key if name is None else getattr(key, name)
