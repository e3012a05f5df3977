"""The two halves of a partition: what the frozen one holds, and how the two line up.

Users pickle these classes, so a new field needs a default.
"""

import functools
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from unifreeze.backends.flat import flatten
from unifreeze.backends.walk import Structure
from unifreeze.errors import SpecError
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
    region: Region = field(metadata={"static": True})
    dtype: Any = field(default=None, metadata={"static": True})
    """The model's dtype, if the trainable tree has a master copy in a wider one."""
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
    """The frozen half of a model that JAX's tree functions would damage, such as an NNX module."""

    values: list[Any]
    shell: Structure
    holes: tuple[int, ...]
    """Which of the values each leaf of the trainable tree belongs to."""


class Pair(NamedTuple):
    """What the two halves have at one leaf of the model."""

    trained: Any
    rest: Any
    keys: tuple[Any, ...]
    """Where the trainable tree has it, if it trains."""

    @property
    def region(self) -> Region | None:
        """What trains of an array that is sliced. Inside `shard_map`, of this device's shard."""
        if not isinstance(self.rest, Around):
            return None
        region, shape = self.rest.region, jnp.shape(self.rest.array)
        if inside_shard_map() and is_shard(shape, region.shape):
            return on_shard(region, shape, self.path)
        return region

    @property
    def path(self) -> str:
        return jax.tree_util.keystr(self.keys, simple=True, separator=".")

    @property
    def has_master(self) -> bool:
        return isinstance(self.rest, Around | Rounded) and self.rest.dtype is not None

    @property
    def dtype(self) -> Any:
        """The dtype that the model sees, if anything trains here."""
        if self.has_master:
            return self.rest.dtype
        arrays = [self.trained, *([self.rest.array] if isinstance(self.rest, Around) else [])]
        return jnp.result_type(*arrays)

    def live(self) -> Any:
        """What trains, as the model sees it."""
        return self.trained.astype(self.dtype) if self.has_master else self.trained

    def joined(self) -> Any:
        """The model's leaf."""
        if self.trained is None:
            return self.rest
        if isinstance(self.trained, jax.ShapeDtypeStruct):
            return self.shape()
        region = self.region
        return self.live() if region is None else region.put(self.rest.array, self.live())

    def shape(self) -> Any:
        """The model's leaf, or a shape in its place if it would have to be computed."""
        if not isinstance(self.rest, Around | Rounded):
            return self.rest if self.trained is None else self.trained
        like = self.rest.array if isinstance(self.rest, Around) else self.trained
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
        if not isinstance(frozen, Remainder):
            found, self._treedef = jax.tree.flatten_with_path(trainable, is_leaf=_is_none)
            rests = self._treedef.flatten_up_to(frozen)
            self.pairs = [Pair(x, rest, keys) for (keys, x), rest in zip(found, rests, strict=True)]
            self.rebuild = self._treedef.unflatten
            return
        found = jax.tree.leaves_with_path(trainable)
        holes = {i: i for i in frozen.holes}
        own = frozen.shell.fill(map(holes.get, range(len(frozen.values))), as_pytree=True)
        if [keys for keys, _ in jax.tree.leaves_with_path(own)] != [keys for keys, _ in found]:
            raise ValueError("the trainable leaves are not the ones that the frozen half lacks")
        self.pairs = [Pair(None, rest, ()) for rest in frozen.values]
        for i, (keys, trained) in zip(frozen.holes, found, strict=True):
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
        trainable = jax.tree.structure(self._trainable).unflatten(trained[i] for i in frozen.holes)
        return trainable, Remainder(rests, frozen.shell, frozen.holes)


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
    marks = (Around, Rounded, Remainder)
    return any(type(x) in marks for x in jax.tree.leaves(tree, lambda x: type(x) in marks))


def _is_none(node: Any) -> bool:
    return node is None


def _check(pair: Pair) -> None:
    if (region := pair.region) is not None:
        if jnp.shape(pair.rest.array) != region.shape:
            raise ValueError(f"the frozen array for '{pair.path}' should be {region.shape}")
        if getattr(pair.trained, "shape", None) != region.joined_shape:
            raise ValueError(f"the slice of '{pair.path}' should be {region.joined_shape}")
    elif isinstance(pair.rest, Rounded):
        if pair.trained is None:
            raise ValueError(f"neither holds '{pair.path}'")
    elif pair.trained is not None and pair.rest is not None:
        raise ValueError(f"both hold '{pair.path}'")
