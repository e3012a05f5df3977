"""Values from wherever a model keeps them to the host, and back to where its like is."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import AbstractMesh, NamedSharding

from unifreeze.backends.protocol import ForeignArray
from unifreeze.errors import SpecError
from unifreeze.view.leaf import key_data
from unifreeze.weights.file_array import FileArray
from unifreeze.weights.values import tiles
from unifreeze.weights.values.tiles import LazyArray, Surplus, Tile, shape_of, whole

# JAX on the CPU reads NumPy's memory without a copy if it starts at a multiple of this.
_ALIGNMENT = 64


def on_host(array: Any) -> np.ndarray:
    # Off the CPU, an array holds on to its host copy for life; a second handle does not.
    if isinstance(array, jax.Array):
        array = jax.device_put(array, array.sharding)
    return np.asarray(array)


def has_values(value: Any) -> bool:
    if isinstance(value, ForeignArray):
        return value.has_values
    return not isinstance(value, jax.ShapeDtypeStruct)


def lazily(
    value: Any, name: Callable[[], str], dtype: Any, stack: int | None, surplus: Surplus
) -> LazyArray:
    """A leaf of a model, to be read in tiles. `name` gives what errors call it."""
    if isinstance(value, LazyArray):
        return value
    shape, dtype = tuple(getattr(value, "shape", ())), jnp.dtype(dtype)
    everything, is_file = whole(shape), isinstance(value, FileArray)

    def load(tile: Tile) -> np.ndarray:
        if tile == everything:
            return np.asarray(read_whole(value, name), dtype)  # A Python number has none.
        if isinstance(value, FileArray):
            return value.read_tile(tile)
        if isinstance(value, jax.Array) and not _is_in_host_memory(_readable(value, name)):
            return _from_shards(value, tile)
        return read_whole(value, name)[tile]

    if isinstance(value, FileArray):
        free = range(len(shape) if value.reads_tiles else 0)
    elif isinstance(value, np.ndarray) or _is_in_host_memory(value):
        free = range(len(shape))
    else:
        free = _axes_to_cut(value, dtype.itemsize, stack) if isinstance(value, jax.Array) else []
    return LazyArray(shape, dtype, load, free, is_file, surplus)


def _axes_to_cut(array: jax.Array, itemsize: int, stack: int | None) -> Sequence[int]:
    """Each shape that is cut out on a device takes a compilation, so only what is large is cut."""
    if (size := array.size * itemsize) <= tiles.LARGE_BYTES:
        return []
    layer = size if stack is None else size // array.shape[stack]
    if layer > tiles.LARGE_BYTES and not isinstance(array, Tracer) and array.is_fully_addressable:
        return range(array.ndim)
    return [] if stack is None else [stack]


def read_whole(value: Any, name: Callable[[], str]) -> np.ndarray:
    """The values on the host, and for PRNG keys their bits. They may share the array's memory."""
    value = _readable(value[...] if isinstance(value, jax.Ref) else value, name)
    if isinstance(value, ForeignArray):
        return value.read()
    return on_host(key_data(value) if isinstance(value, jax.Array) else value)


def _readable(value: Any, name: Callable[[], str]) -> Any:
    if not has_values(value) or isinstance(value, Tracer):
        raise SpecError(f"{name()} is a shape without values")
    if isinstance(value, jax.Array) and value.is_deleted():
        raise SpecError(f"{name()} was donated and is gone")
    return value


def _is_in_host_memory(value: Any) -> bool:
    if not isinstance(value, jax.Array) or isinstance(value, Tracer):
        return False
    return [device.platform for device in value.sharding.device_set] == ["cpu"]


def _from_shards(array: jax.Array, tile: Tile) -> np.ndarray:
    """One tile, cut out on each device that has some of it."""
    if not array.is_fully_addressable:
        return on_host(array)[tile]
    values = np.empty(shape_of(tile), array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0 and (met := _meeting(tile, shard.index, array.shape)):
            in_tile, in_shard = met
            if _is_in_host_memory(shard.data):
                values[in_tile] = np.asarray(shard.data)[in_shard]
                continue
            with jax.set_mesh(None):
                part = jax.lax.dynamic_slice(shard.data, _starts(in_shard), shape_of(in_shard))
            if part.shape == values.shape:
                return np.asarray(part)
            values[in_tile] = part
    return values


def _meeting(
    tile: Tile, index: Sequence[slice], shape: tuple[int, ...]
) -> tuple[Tile, Tile] | None:
    """What a tile and a shard have in common, counted from the start of each."""
    in_tile, in_shard = [], []
    for ours, theirs, length in zip(tile, index, shape, strict=True):
        first, last, _ = theirs.indices(length)
        start, stop = max(ours.start, first), min(ours.stop, last)
        if start >= stop:
            return None
        in_tile.append(slice(start - ours.start, stop - ours.start))
        in_shard.append(slice(start - first, stop - first))
    return tuple(in_tile), tuple(in_shard)


def _starts(tile: Tile) -> list[int]:
    return [part.start for part in tile]


def placed_like(array: Any, like: Any) -> Any:
    """`array` as the same sort of array as `like`, and on its devices."""
    if isinstance(like, ForeignArray):
        return like.like(array)
    if isinstance(like, jax.Ref):
        return jax.new_ref(placed_like(array, like[...]))
    if isinstance(like, np.ndarray):
        return array
    if isinstance(like, (np.generic, bool, int, float, complex)):
        return type(like)(array)
    placed = jax.device_put(array, _sharding(like))
    if isinstance(array, np.ndarray) and _borrows(placed, array):
        placed = jax.device_put(placed, may_alias=False)
    return placed.block_until_ready()


def _borrows(placed: jax.Array, array: np.ndarray) -> bool:
    """Whether it lies in NumPy's memory, which a step that donates it could not use again."""
    if any(device.platform != "cpu" for device in placed.sharding.device_set):
        return False
    shards = [placed] if _is_in_host_memory(placed) else [x.data for x in placed.addressable_shards]
    return any(0 <= x.unsafe_buffer_pointer() - array.ctypes.data < array.nbytes for x in shards)


def placed_by_layer(
    array: LazyArray, like: Any, axis: int | None, advance: Callable[[int], object]
) -> Any:
    """The same, with a stack on `axis` written into its devices' memory one layer at a time."""
    layers = array.layers(axis)
    if len(layers) == 1 or not isinstance(like, (jax.Array, jax.ShapeDtypeStruct)):
        placed = placed_like(array.take(), like)
        advance(array.nbytes)
        return placed
    memory = np.empty(math.prod(shape_of(layers[0])) * array.dtype.itemsize + _ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % _ALIGNMENT :]
    # A source that must be unpacked whole is done with that before the stack takes its memory.
    array.read_into(layers[0], np.ndarray(shape_of(layers[0]), array.dtype, memory))
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    empty = jnp.zeros(array.shape, dtype, device=_sharding(like))
    sharding, is_committed = empty.sharding, empty.committed
    places = [shard.index for shard in empty.addressable_shards]
    shards = [shard.data for shard in empty.addressable_shards] if is_committed else [empty]
    del empty
    for tile in layers:
        layer = np.ndarray(shape_of(tile), array.dtype, memory)
        if tile != layers[0]:
            array.read_into(tile, layer)
        for k, place in enumerate(places):
            if met := _meeting(tile, place, array.shape):
                with jax.set_mesh(None):
                    shards[k] = _written(shards[k], layer[met[0]], _starts(met[1]))
        jax.block_until_ready(shards)
        advance(layer.nbytes)
    if not is_committed:
        return shards[0]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards, dtype=dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _written(stack: jax.Array, layer: jax.Array, starts: list[int]) -> jax.Array:
    return jax.lax.dynamic_update_slice(stack, layer, starts)


def _sharding(like: Any) -> Any:
    sharding = getattr(like, "sharding", None)
    if isinstance(like, jax.Array) and not like.committed:
        return None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # `eval_shape` names the axes of the mesh in force, without its devices.
        return (
            None if sharding.mesh.empty else NamedSharding(jax.sharding.get_mesh(), sharding.spec)
        )
    return sharding
