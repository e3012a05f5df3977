"""The two halves of a partition: what the frozen one holds, and how the two line up.

Users pickle these classes, so a new field needs a default.
"""

import functools
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from unifreeze.backends.flat import flatten
from unifreeze.backends.walk import Several, Structure
from unifreeze.errors import SpecError
from unifreeze.planning.adapters import SLICE, Adapters
from unifreeze.planning.eight_bits import EightBits
from unifreeze.planning.factors import Factors, merged
from unifreeze.planning.shards import inside_shard_map, is_shard, on_shard
from unifreeze.regions.region import Region


class GuessedLayers(NamedTuple):
    """Says that an array is cut into layers on an axis that was inferred, and may be wrong."""

    path: str
    stack: str
    """The selector by which a spec declares its stack."""
    axis: int
    layer_axes: tuple[int, ...]
    """The axes of all the stacks that hold the array. A loop may scan any of them."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Around:
    """A whole array, of which `region` is replaced from the trainable tree. Nothing is copied."""

    array: Any
    """An array, or `EightBits`."""
    region: Region = field(metadata={"static": True})
    dtype: Any = field(default=None, metadata={"static": True})
    """The model's dtype, if the trainable tree has a master copy in a wider one."""
    guess: GuessedLayers | None = field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted:
    """A whole array with adapters. In its place the trainable tree has a dict of their factors."""

    array: Any
    """An array, or `EightBits`."""
    adapters: Adapters = field(metadata={"static": True})
    dtype: Any = field(default=None, metadata={"static": True})
    """The model's dtype, if the trainable tree is in a wider one."""
    guess: GuessedLayers | None = field(default=None, metadata={"static": True})


@jax.tree_util.register_static
@dataclass(frozen=True)
class Rounded:
    """The place of an array that trains as a whole, and that the model sees in `dtype`."""

    dtype: Any


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["shell", "holes"]
)
@dataclass(frozen=True)
class Remainder:
    """The frozen half of a model that JAX's tree functions would damage, such as an NNX module.

    It also serves where the trainable half has another structure, with a box for each factor.
    """

    values: list[Any]
    shell: Structure
    holes: tuple[int, ...]
    """Which of the values each leaf of the trainable tree belongs to."""


_MARKS = (Around, Adapted, EightBits, Rounded, Remainder)


class Pair(NamedTuple):
    """What the two halves have at one leaf of the model."""

    trained: Any
    rest: Any
    keys: tuple[Any, ...]
    """Where the trainable tree has it, if it trains."""

    @property
    def base(self) -> Any:
        """The array or the `EightBits` that the frozen half holds here, if it holds one."""
        if isinstance(self.rest, Around | Adapted):
            return self.rest.array
        return None if isinstance(self.rest, Rounded) else self.rest

    @property
    def is_adapted(self) -> bool:
        return isinstance(self.rest, Adapted)

    def without_adapters(self) -> "Pair":
        """The pair that this would be if what its adapters change were frozen."""
        if not isinstance(rest := self.rest, Adapted):
            return self
        if (region := rest.adapters.direct) is None:
            return Pair(None, rest.array, self.keys)
        return Pair(
            self.trained[SLICE], Around(rest.array, region, rest.dtype, rest.guess), self.keys
        )

    def factors(self) -> list[Factors]:
        """Its adapters with their values, which have the dtype of the trainable half."""
        return [
            Factors(x._replace(region=self._local(x.region)), *(self.trained[n] for n in x.names))
            for x in (self.rest.adapters.each if self.is_adapted else ())
        ]

    @property
    def region(self) -> Region | None:
        """What trains of an array that is sliced. Inside `shard_map`, of this device's shard."""
        return self._local(self.rest.region) if isinstance(self.rest, Around) else None

    def _local(self, region: Region) -> Region:
        shape = _shape(self.base)
        if inside_shard_map() and is_shard(shape, region.shape):
            return on_shard(region, shape, self.path)
        return region

    @property
    def path(self) -> str:
        return jax.tree_util.keystr(self.keys, simple=True, separator=".")

    @property
    def has_master(self) -> bool:
        return isinstance(self.rest, Around | Adapted | Rounded) and self.rest.dtype is not None

    @property
    def dtype(self) -> Any:
        """The dtype that the model sees, if it has an array here."""
        if self.has_master:
            return self.rest.dtype
        base = self.base.like() if isinstance(self.base, EightBits) else self.base
        if self.is_adapted or self.trained is None:
            return jnp.result_type(base)
        return jnp.result_type(self.trained, *([] if base is None else [base]))

    def live(self) -> Any:
        """What trains, as the model sees it."""
        return self.trained.astype(self.dtype) if self.has_master else self.trained

    def joined(self) -> Any:
        """The model's leaf."""
        arrays = jax.tree.leaves((self.trained, self.base))
        if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays):
            return self.shape()
        if self.is_adapted:
            return merged(
                self.without_adapters().joined(), self.factors(), self.rest.adapters.matrix
            )
        base = self.base.widened() if isinstance(self.base, EightBits) else self.base
        if self.trained is None:
            return base
        region = self.region
        return self.live() if region is None else region.put(base, self.live())

    def shape(self) -> Any:
        """The model's leaf, or a shape in its place if it would have to be computed."""
        base = self.base.like() if isinstance(self.base, EightBits) else self.base
        if not isinstance(self.rest, Around | Adapted | Rounded):
            return base if self.trained is None else self.trained
        like = self.trained if base is None else base
        if isinstance(like, jax.ShapeDtypeStruct):
            return like.update(dtype=self.dtype)
        return jax.ShapeDtypeStruct(like.shape, self.dtype)


class Halves:
    """A trainable and a frozen tree, lined up. It is an error if they do not belong together."""

    pairs: list[Pair]
    rebuild: Callable[[Iterable[Any]], Any]
    """Makes the model from one value for each pair."""

    def __init__(self, trainable: Any, frozen: Any) -> None:
        self._trainable, self._frozen = trainable, frozen
        try:
            self._line_up(trainable, frozen)
            for pair in self.pairs:
                _check(pair)
        except SpecError:
            raise
        except ValueError as error:
            # JAX prints both trees, values and all.
            reason = textwrap.shorten(str(error), 200, placeholder=" ...")
            raise SpecError(
                f"expected the two halves of one partition, trainable first: {reason}"
            ) from None

    def _line_up(self, trainable: Any, frozen: Any) -> None:
        if not isinstance(frozen, Remainder) and _holds(frozen, Adapted):
            # The factors of one array are several leaves, so the frozen half shows the places.
            found, self._treedef = jax.tree.flatten_with_path(frozen, _is_none_or_mark)
            trained = self._treedef.flatten_up_to(trainable)
            self.pairs = [
                Pair(x, rest, keys) for (keys, rest), x in zip(found, trained, strict=True)
            ]
            self.rebuild = self._treedef.unflatten
            return
        if not isinstance(frozen, Remainder):
            found, self._treedef = jax.tree.flatten_with_path(trainable, is_leaf=_is_none)
            rests = self._treedef.flatten_up_to(frozen)
            self.pairs = [Pair(x, rest, keys) for (keys, x), rest in zip(found, rests, strict=True)]
            self.rebuild = self._treedef.unflatten
            return
        found = jax.tree.leaves_with_path(trainable)
        holes = {i: holes_at(i, frozen.values[i]) for i in frozen.holes}
        own = frozen.shell.fill(map(holes.get, range(len(frozen.values))), as_pytree=True)
        if [keys for keys, _ in jax.tree.leaves_with_path(own)] != [keys for keys, _ in found]:
            raise ValueError("the trainable leaves are not the ones that the frozen half lacks")
        self.pairs = [Pair(None, rest, ()) for rest in frozen.values]
        for i, (keys, trained) in zip(frozen.holes, found, strict=True):
            if isinstance(frozen.values[i], Adapted):
                earlier = self.pairs[i].trained or {}
                name = frozen.values[i].adapters.names[len(earlier)]
                depth = max(n for n, key in enumerate(keys) if getattr(key, "key", None) == name)
                trained, keys = earlier | {name: trained}, keys[:depth]
            self.pairs[i] = Pair(trained, frozen.values[i], keys)
        self.rebuild = lambda values: frozen.shell.fill(iter(values))

    def shapes(self) -> Any:
        """The model, for reading its shapes. No array is made."""
        return self.rebuild(pair.shape() for pair in self.pairs)

    def leaves_of(self, model: Any) -> list[Any]:
        """What a model like this one has at each pair."""
        if isinstance(self._frozen, Remainder):
            return flatten(model).values
        return self._treedef.flatten_up_to(model)

    def with_pairs(self, pairs: list[Pair]) -> tuple[Any, Any]:
        """Halves like these, which hold `pairs`."""
        trained, rests = [pair.trained for pair in pairs], [pair.rest for pair in pairs]
        if not isinstance(frozen := self._frozen, Remainder):
            return self.rebuild(trained), self.rebuild(rests)
        leaves = jax.tree.leaves([trained[i] for i in dict.fromkeys(frozen.holes)])
        trainable = jax.tree.structure(self._trainable).unflatten(leaves)
        return trainable, Remainder(rests, frozen.shell, frozen.holes)


def holes_at(i: int, rest: Any) -> Any:
    """`i` in the place of each array that the trainable half has beside `rest`."""
    return Several(dict.fromkeys(rest.adapters.names, i), {}) if isinstance(rest, Adapted) else i


def are_halves(value: Any) -> bool:
    """Whether this is the tuple that `partition` gives, and not a model that is a tuple."""
    if type(value) is not tuple or len(value) != 2:
        return False
    if _is_marked(value[1]):
        return True
    try:
        return any(pair.trained is not None for pair in Halves(*value).pairs)
    except SpecError:
        return False


def refuse_frozen_half(tree: Any, wanted: str) -> None:
    if _is_marked(tree):
        raise SpecError(
            "this holds the frozen half of a partition, and a spec is matched against the whole "
            f"model. Pass {wanted}."
        )


def _is_marked(tree: Any) -> bool:
    return _holds(tree, *_MARKS)


def _holds(tree: Any, *marks: type) -> bool:
    return any(type(x) in marks for x in jax.tree.leaves(tree, lambda x: type(x) in _MARKS))


def _is_none_or_mark(node: Any) -> bool:
    return node is None or type(node) in _MARKS


def _shape(base: Any) -> tuple[int, ...]:
    return base.shape if isinstance(base, EightBits) else jnp.shape(base)


def _is_none(node: Any) -> bool:
    return node is None


def _check(pair: Pair) -> None:
    if pair.is_adapted:
        _check_factors(pair)
        _check(pair.without_adapters())
    elif (region := pair.region) is not None:
        if _shape(pair.base) != region.shape:
            raise ValueError(f"the frozen array for '{pair.path}' should be {region.shape}")
        if getattr(pair.trained, "shape", None) != region.joined_shape:
            raise ValueError(f"the slice of '{pair.path}' should be {region.joined_shape}")
    elif isinstance(pair.rest, Rounded):
        if pair.trained is None:
            raise ValueError(f"neither holds '{pair.path}'")
    elif pair.trained is not None and pair.rest is not None:
        raise ValueError(f"both hold '{pair.path}'")


def _check_factors(pair: Pair) -> None:
    adapters = pair.rest.adapters
    if not isinstance(pair.trained, Mapping) or sorted(pair.trained) != adapters.names:
        raise ValueError(f"'{pair.path}' has adapters, so it should be a dict of {adapters.names}")
    for adapter, *values in pair.factors():
        if _shape(pair.base) != adapter.region.shape:
            raise ValueError(f"the frozen array for '{pair.path}' should be {adapter.region.shape}")
        shapes = adapters.factor_shapes(adapter)
        for name, value, shape in zip(adapter.names, values, shapes, strict=True):
            if getattr(value, "shape", None) != shape:
                raise ValueError(f"'{pair.path}.{name}' should be {shape}")
