"""What a backend is. The built-in ones have no hook that is not here."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from unifreeze.view.leaf import Axis, EntryInfo, Kind, Order, Statistic
from unifreeze.view.parts.names import named_part

Keys = tuple[Any, ...]

SETTLED = 10**9
"""A count of steps by which `1 - momentum**count`, the divisor of a debiased average, is 1."""

_KEY_FIELDS: dict[type, str] = {
    jax.tree_util.DictKey: "key",
    jax.tree_util.FlattenedIndexKey: "key",
    jax.tree_util.GetAttrKey: "name",
    jax.tree_util.SequenceKey: "idx",
}


class Entry(NamedTuple):
    """One thing that a container holds: an array, or any container of more.

    Attributes:
        keys: Where it is, from the container. No keys at all make the container vanish from paths.
        value: A JAX or NumPy array, a `ForeignArray`, or a container.
        kind: `"linear"`, `"conv"`, `"norm"` or `"embedding"`, if the layer's type tells.
        state: Whether it is state, which never trains, with everything under it.
    """

    keys: Keys
    value: Any
    kind: Kind | None = None
    state: bool = False


@dataclass(frozen=True)
class Contents:
    """A container, opened.

    Attributes:
        entries: What it holds.
        rebuild: Makes a new container from one value per entry. The values need not be arrays.
        ties: Places that share a parameter or a whole layer, mapped to the place that holds it.
        info: What else is known about entries, by their keys.
        as_pytree: Like `rebuild`, for a container that `jax.tree.map` would damage. It makes the
            pytree that optimizers see in the container's place, and may leave out `None`.
        is_parameter: Whether the container is one parameter, which the framework ties by holding
            it twice. Meeting it in two separate models then gives a warning.
        anchors: For state that is stored apart from its layer: a name for each place in this
            container that owns some.
        homes: In the store of such state: the name of the place that owns each entry.
    """

    entries: Sequence[Entry]
    rebuild: Callable[[list[Any]], Any]
    ties: Mapping[Keys, Keys] = field(default_factory=dict)
    _: KW_ONLY
    info: Mapping[Keys, EntryInfo] = field(default_factory=dict)
    as_pytree: Callable[[list[Any]], Any] | None = None
    is_parameter: bool = False
    anchors: Mapping[Keys, Hashable] = field(default_factory=dict)
    homes: Mapping[Keys, Hashable] = field(default_factory=dict)


class ForeignArray:
    """Stands for an array that JAX cannot compute with, such as a PyTorch tensor. Subclass it.

    Functions that read shapes or move weights take models that hold these. The others refuse them.

    Attributes:
        shape: Its shape.
        dtype: Its NumPy dtype.
        original: The array itself, for users' own functions.
        identity: Arrays for which this is equal, and not `None`, are tied.
        has_values: `False` if it is only a shape.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    original: Any = None
    identity: Hashable = None
    has_values: bool = True

    def read(self) -> np.ndarray:
        """Its values on the host. They may share its memory."""
        raise NotImplementedError

    def like(self, values: np.ndarray) -> "ForeignArray":
        """A new array of the same sort and on the same device, which may keep `values`."""
        raise NotImplementedError

    def copy(self) -> "ForeignArray":
        """An equal array that shares no memory with this one."""
        return self.like(np.array(self.read()))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype, copy=copy)


class NormLayers(Protocol):
    """What `hold_norms` has decided. A layer is named by its keys from the top of the model."""

    def held(self, keys: Keys) -> bool | np.ndarray:
        """Whether this norm layer must use its running statistics and leave them alone.

        For a stack in which only some layers must, it gives booleans shaped like the parameters.
        """
        ...

    def has_parameters(self, keys: Keys) -> bool:
        """Whether the model has any parameters under these keys."""
        ...


class Backend:
    """Teaches unifreeze one framework or container. Subclass it and call `register_backend`.

    It needs a `name`, and for containers of its own `types` and `read`. The rest is optional.

    Attributes:
        name: What `backend=` and error messages call it.
        module: The backend sleeps until this module is imported, so its methods may import it.
            What it says about plain dicts holds even while it sleeps.
        layout: How a linear layer's matrix is stored, `"in_out"` or `"out_in"`, where no
            `EntryInfo` says. Convolutions are HWIO or OIHW to match.
        bare_is_first: Whether repeats are named `x`, `x_1`, `x_2`, so that `x` is member 0.
        running_statistics: What it calls the running statistics of norm layers.
        numbers_are_settings: Whether Python numbers and PRNG keys are settings, which have `None`
            for a gradient.
        family: A name that it shares with backends that store weights in just the same way.
        weight_name: What it calls the weight of a linear layer. An array of another name may be
            stored in another order.
        transposed_axes: For plain dicts: the axes of a 1-D transposed convolution under
            `"conv_transpose"`, and those of a second form under `"conv_transpose_kernel"`.
        transposed_groups: For plain dicts: whether a transposed convolution can have groups.
        reversed_layers: For plain dicts: names of layers that may store their matrix the other way
            round from `layout`.
    """

    name: str
    module: str | None = None
    layout: Order | None = None
    bare_is_first: bool = False
    running_statistics: Sequence[Statistic] = ()
    numbers_are_settings: bool = False
    family: str | None = None
    weight_name: str | None = None
    transposed_axes: Mapping[str, tuple[Axis, ...]] = {}
    transposed_groups: bool = False
    reversed_layers: Collection[str] = ()

    def types(self) -> tuple[type, ...]:
        """The classes of the containers that it reads. One that knows only dicts has none."""
        return ()

    def read(self, node: Any) -> Contents:
        """Open one container. Containers among its entries are opened in their turn."""
        raise NotImplementedError

    def recognises_dict(self, layer_keys: Collection[str], leaf_names: Collection[str]) -> bool:
        """Whether plain dicts with these last two levels of keys come from this framework."""
        return False

    def recognises_layer(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether a layer's shapes tell this framework from another with the same `weight_name`."""
        return False

    def guess_state(self, layer: str, leaf_names: Collection[str]) -> Collection[str]:
        """Which leaves of a layer, in any model, are state by their names alone."""
        return ()

    def with_axis_names(self, node: Any, names: tuple[Any, ...]) -> Any:
        """A copy of a box, with other `axis_names`. A backend that reports any needs this."""
        raise NotImplementedError

    def mark_norms(self, node: Any, keys: Keys, layers: NormLayers) -> Any:
        """`node`, made so that its norm layers do what `layers.held` says, or `None` to pass.

        `hold_norms` offers it each node of a model from the top down, with the node's keys. The
        mark must change the tree's structure, so that `jax.jit` does not reuse an older trace.
        """
        return None

    def unmark_norms(self, node: Any) -> Any:
        """`node` without the marks of `mark_norms`, or `None` to pass."""
        return None

    def intercept_norms(self, marked: Any) -> contextlib.AbstractContextManager[Any]:
        """A context around the call on the `marked` model, for layers that are not in the tree."""
        return contextlib.nullcontext()

    def changes_in_place(self, node: Any) -> bool:
        """Whether running this container changes its state. If so, the next three are needed."""
        return False

    def copy_objects(self, nodes: list[Any]) -> list[Any]:
        """Copies of such containers, which share among themselves what the originals share."""
        raise NotImplementedError

    def read_state(self, nodes: list[Any]) -> Mapping[Keys, Any]:
        """Each piece of their state as a pytree, by its container's position and its keys."""
        raise NotImplementedError

    def write_state(self, nodes: list[Any], changes: Mapping[Keys, Any]) -> None:
        """Write into `nodes` some of what `read_state` gave for their copies."""
        raise NotImplementedError


def read_pytree(node: Any, is_leaf: Callable[[Any], bool]) -> Contents:
    """Open a pytree down to its leaves, or to the nodes under it for which `is_leaf` holds."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(
        node, is_leaf=lambda child: child is not node and is_leaf(child)
    )
    return Contents([Entry(plain_keys(path), value) for path, value in pairs], Unflatten(treedef))


class Unflatten(NamedTuple):
    """`treedef.unflatten`, which pickle cannot write."""

    treedef: Any

    def __call__(self, values: list[Any]) -> Any:
        return self.treedef.unflatten(values)


def read_children(node: Any) -> Contents:
    """Open one level of a pytree."""
    return read_pytree(node, lambda _: True)


def plain_keys(path: Sequence[Any]) -> Keys:
    return tuple(getattr(key, _KEY_FIELDS.get(type(key), ""), key) for key in path)


def parts_info(modules: Iterable[tuple[Keys, Any]]) -> dict[Keys, EntryInfo]:
    """The `info` of those modules whose class, or a base of it, is named as a part of a block."""
    return {keys: info for keys, module in modules if (info := _part_info(type(module)))}


@functools.lru_cache(maxsize=2**10)
def _part_info(cls: type) -> EntryInfo | None:
    infos = (EntryInfo(part=named_part(base.__name__)) for base in cls.__mro__)
    return next((info for info in infos if info.part), None)


def axis_names_info(names: Any) -> dict[Keys, EntryInfo]:
    """The `info` of a box whose one array has these names, if they are a sequence of names."""
    if not isinstance(names, (tuple, list, jax.sharding.PartitionSpec)):
        return {}
    return {(): EntryInfo(axis_names=tuple(tuple(x) if type(x) is list else x for x in names))}
