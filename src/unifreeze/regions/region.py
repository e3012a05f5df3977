"""A set of elements of one array, and how to take it out and put it back."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec, auto_axes

from unifreeze.regions.intervals import Box, Intervals, Layer, counted_within, merged, positions
from unifreeze.text import abridged

# Up to here a few copies of contiguous memory beat one gather or scatter.
_FEW_RUNS = 8
_ASCENDING = {"indices_are_sorted": True, "unique_indices": True}


@dataclass(frozen=True, slots=True)
class Region:
    """Disjoint boxes in an array of `shape`.

    Its elements join into one array: a single box keeps the array's rank, and several (an L
    shape, say) are laid end to end in a vector.
    """

    shape: tuple[int, ...]
    boxes: tuple[Box, ...]

    @classmethod
    def all(cls, shape: tuple[int, ...]) -> Self:
        return cls(shape, (tuple(((0, length),) for length in shape),))

    @classmethod
    def along(cls, shape: tuple[int, ...], axis: int, runs: Intervals) -> Self:
        """The slices `runs` of one axis, and the whole of the others."""
        box = tuple(runs if i == axis else ((0, length),) for i, length in enumerate(shape))
        return cls(shape, (box,))

    @classmethod
    def of_layer(cls, shape: tuple[int, ...], layer: Layer | None) -> Self:
        return cls.all(shape) if layer is None else cls.along(shape, *layer.cuts[0])

    @property
    def size(self) -> int:
        return sum(math.prod(box_shape(box)) for box in self.boxes)

    @property
    def joined_shape(self) -> tuple[int, ...]:
        return box_shape(self.boxes[0]) if len(self.boxes) == 1 else (self.size,)

    @property
    def cut_axes(self) -> tuple[int, ...]:
        return tuple(
            axis
            for axis, length in enumerate(self.shape)
            if any(box[axis] != ((0, length),) for box in self.boxes)
        )

    @property
    def whole(self) -> bool:
        return self.joined_shape == self.shape

    @property
    def contiguous(self) -> bool:
        return len(self.boxes) == 1 and all(len(runs) == 1 for runs in self.boxes[0])

    @property
    def enclosing_box(self) -> "Region":
        """The smallest region of one box that holds this one."""
        box = tuple(merged(sum(runs, ())) for runs in zip(*self.boxes, strict=True))
        return Region(self.shape, (box,))

    def within(self, outer: "Region") -> "Region":
        """The same elements in the joined array of `outer`, a single box that holds them."""
        boxes = tuple(tuple(map(counted_within, box, outer.boxes[0])) for box in self.boxes)
        return Region(outer.joined_shape, boxes)

    def joined_sharding(self, sharding: NamedSharding) -> NamedSharding:
        """The sharding of this region, joined, in an array that has `sharding`."""
        return _fitted(sharding, self.joined_shape if len(self.boxes) == 1 else ())

    def take(self, array: Any) -> Any:
        """This region of `array`, joined. Of a shape it gives a shape."""
        if self.whole:
            return array
        if isinstance(array, jax.ShapeDtypeStruct):
            sharding = array.sharding
            if isinstance(sharding, NamedSharding):
                sharding = self.joined_sharding(sharding)
            return array.update(shape=self.joined_shape, sharding=sharding)
        if sharding := self._awkward_sharding(array):
            return _automatically(Region.take, self.joined_sharding(sharding), self, array)
        taken = [_take(array, box) for box in self.boxes]
        return taken[0] if len(taken) == 1 else jnp.concatenate([part.ravel() for part in taken])

    def put(self, array: Any, joined: Any) -> Any:
        """A copy of `array` with `joined` in this region, in the wider of their dtypes."""
        if self.whole:
            return joined
        if array.dtype != joined.dtype:
            dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(array.dtype, joined.dtype))
            array, joined = array.astype(dtype), joined.astype(dtype)
        if sharding := self._awkward_sharding(array) or self._shared_sharding(array, joined):
            return _automatically(Region.put, sharding, self, array, joined)
        for box, part in self._parts(joined):
            array = _put(array, box, part)
        return array

    def add(self, array: Any, joined: Any) -> Any:
        """A copy of `array` with `joined` added in this region.

        Make updates with this: XLA turns `params + add(zeros, update)` into a write of the region
        alone, where with `put` it would go over the whole array.
        """
        if self.whole:
            return array + joined
        if sharding := self._awkward_sharding(array) or self._shared_sharding(array, joined):
            return _automatically(Region.add, sharding, self, array, joined)
        axis, *others = list(self.cut_axes)
        box, *more = list(self.boxes)
        if others or more:
            return self.put(array, self.take(array) + joined)
        return _at(array, axis, box[axis]).add(joined, **_ASCENDING)

    def put_on_host(self, array: np.ndarray, joined: np.ndarray) -> np.ndarray:
        """Like `put`, for NumPy."""
        array = array.astype(jnp.promote_types(array.dtype, joined.dtype))
        for box, part in self._parts(joined):
            array[np.ix_(*map(positions, box))] = part
        return array

    def _parts(self, joined: Any) -> Iterator[tuple[Box, Any]]:
        """Each box with its share of `joined`."""
        start = 0
        for box in self.boxes:
            stop = start + math.prod(shape := box_shape(box))
            yield box, joined if len(self.boxes) == 1 else joined[start:stop].reshape(shape)
            start = stop

    def _awkward_sharding(self, array: Any) -> NamedSharding | None:
        """The sharding of `array`, if JAX would lose it, or refuse to follow it through a cut."""
        if isinstance(array, jax.Array) and not isinstance(array, Tracer):
            placed = None if array.is_fully_replicated else array.sharding
            return placed if isinstance(placed, NamedSharding) else None
        sharding = jax.typeof(array).sharding
        sharded = {axis for axis, names in enumerate(sharding.spec) if names is not None}
        is_awkward = sharded and (sharded & set(self.cut_axes) or not self.contiguous)
        # While no mesh is set, the zeros in the derivative of a write would be on none.
        is_unset = sharding.mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
        return sharding if is_awkward or is_unset else None

    def _shared_sharding(self, array: Any, joined: Any) -> NamedSharding | None:
        """The sharding for a result, if the types of `array` and `joined` hold different ones."""
        ours, theirs = jax.typeof(array).sharding, jax.typeof(joined).sharding
        differ = ours.spec != theirs.spec and any((*ours.spec, *theirs.spec))
        # Zeros that were made while no mesh was set are on none.
        if not (differ or (ours.mesh.empty and theirs.mesh.explicit_axes)):
            return None
        if any(ours.spec):
            return ours
        return _fitted(theirs, self.shape if len(self.boxes) == 1 else ())

    def __str__(self) -> str:
        if self.whole:
            return ""
        rank = max(self.cut_axes, default=-1) + 1
        return "+".join(
            f"[{', '.join(map(_runs_text, box[:rank], self.shape))}]" for box in self.boxes
        )


def dividing(entry: Any, length: int, sizes: Mapping[str, int]) -> Any:
    """One entry of a `PartitionSpec`, less its last mesh axes until they divide `length`."""
    names = entry if isinstance(entry, tuple) else (entry,)
    if length % math.prod(sizes.get(name, 1) for name in names) == 0:
        return entry
    return dividing(names[:-1] or None, length, sizes)


def _fitted(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    pairs = zip(sharding.spec, shape, strict=False)
    spec = (dividing(entry, length, sharding.mesh.shape) for entry, length in pairs)
    return sharding.update(spec=PartitionSpec(*spec))


def _automatically(
    method: Callable[..., Any], result: NamedSharding, region: Region, *arrays: Any
) -> Any:
    """`method(region, *arrays)`, leaving it to the compiler to move data between devices."""
    if isinstance(result.mesh, Mesh):
        return jax.jit(method, static_argnums=0, out_shardings=result)(region, *arrays)
    of_arrays = functools.partial(method, region)
    return auto_axes(of_arrays, axes=result.mesh.explicit_axes, out_sharding=result)(*arrays)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in runs) for runs in box)


def _runs_text(runs: Intervals, length: int) -> str:
    if runs == ((0, length),):
        return ":"
    texts = [str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in runs]
    return abridged(texts, 4, "|")


def _take(array: Any, box: Box) -> Any:
    for axis, runs in enumerate(box):
        if runs == ((0, array.shape[axis]),):
            continue
        if len(runs) <= _FEW_RUNS:
            parts = [lax.slice_in_dim(array, *run, axis=axis) for run in runs]
            array = jnp.concatenate(parts, axis)
        else:
            array = jnp.take(array, positions(runs), axis, mode="clip")
    return array


def _at(array: Any, axis: int, runs: Intervals) -> Any:
    picked = slice(*runs[0]) if len(runs) == 1 else positions(runs)
    return jnp.asarray(array).at[(slice(None),) * axis + (picked,)]


def _put(array: Any, box: Box, joined: Any) -> Any:
    cuts = [axis for axis, runs in enumerate(box) if runs != ((0, array.shape[axis]),)]
    axis, runs = cuts[0], box[cuts[0]]
    if len(cuts) > 1:
        slab = Region.along(array.shape, axis, runs).take(array)
        joined = _put(slab, (*box[:axis], ((0, slab.shape[axis]),), *box[axis + 1 :]), joined)
    if len(runs) > _FEW_RUNS:
        return _at(array, axis, runs).set(joined, **_ASCENDING)
    offset = 0
    for start, stop in runs:
        part = lax.slice_in_dim(joined, offset, offset + stop - start, axis=axis)
        array = lax.dynamic_update_slice_in_dim(array, part, start, axis)
        offset += stop - start
    return array
