"""A frozen matrix that is stored in 8 bits.

Users pickle the class with the frozen half, so a new field needs a default.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from unifreeze.planning.matrices import Axes, Matrix

_LARGEST = 127


class Hashing(NamedTuple):
    """How a saved file takes the digests of an array."""

    stack: int | None
    """Each position on this axis has a digest of its own."""
    order: Axes
    """The order in which the axes of one layer are read."""
    flipped: Axes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EightBits:
    """An array of `dtype`, as int8 `values` times a float32 `scale` that broadcasts to them."""

    values: Any
    scale: Any
    digests: Any
    """Those of the array before it was rounded, each as two uint32. Zeros stand for none."""
    dtype: Any = field(metadata={"static": True})
    hashing: Hashing = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def like(self) -> jax.ShapeDtypeStruct:
        """The shape of the array that it stands for."""
        if isinstance(self.values, jax.ShapeDtypeStruct):
            return self.values.update(dtype=self.dtype)
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def widened(self) -> Any:
        if isinstance(self.values, jax.ShapeDtypeStruct):
            return self.like()
        return _widened(self.values, self.scale, self.dtype)


def shared_axes(matrix: Matrix) -> Axes:
    """The axes along which one scale serves. A table has one for each row, as a tied head does."""
    return matrix.outputs if matrix.is_table else matrix.inputs


def in_eight_bits(array: Any, shared: Axes, hashing: Hashing) -> EightBits:
    """`array` with one scale along the `shared` axes, sharded as it is. A shape gives shapes.

    It has room for its digests, which are left to the caller.
    """
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    sharding = None if isinstance(array, Tracer) else getattr(array, "sharding", None)
    of_scale = of_digests = sharding
    if isinstance(sharding, NamedSharding):
        spec = (None if axis in shared else x for axis, x in enumerate(sharding.spec))
        of_scale = sharding.update(spec=PartitionSpec(*spec))
        of_digests = sharding.update(spec=PartitionSpec())
    room = np.zeros((1 if hashing.stack is None else array.shape[hashing.stack], 2), np.uint32)
    if isinstance(array, jax.ShapeDtypeStruct):
        shape = tuple(1 if axis in shared else n for axis, n in enumerate(array.shape))
        scale = jax.ShapeDtypeStruct(shape, np.float32, sharding=of_scale)
        digests = jax.ShapeDtypeStruct(room.shape, room.dtype, sharding=of_digests)
        values = array.update(dtype=np.int8, weak_type=False)
        return EightBits(values, scale, digests, dtype, hashing)
    values, scale = rounded(array, shared)
    if isinstance(sharding, NamedSharding):
        values, scale = jax.device_put((values, scale), (sharding, of_scale))
    digests = jax.device_put(room, of_digests if sharding and array.committed else None)
    return EightBits(values, scale, digests, dtype, hashing)


def widen(values: Any, scale: Any, *dtypes: Any) -> Any:
    """`values * scale`, cast to each of `dtypes` in turn."""
    return functools.reduce(
        lambda x, dtype: x.astype(dtype), dtypes, values.astype(scale.dtype) * scale
    )


_widened = jax.jit(widen, static_argnums=2)


@functools.partial(jax.jit, static_argnums=1)
def rounded(array: Any, shared: Axes) -> tuple[Any, Any]:
    """The int8 values of `array`, and their scale."""
    wide = array.astype(jnp.float32)
    scale = jnp.max(jnp.abs(wide), shared, keepdims=True) / _LARGEST
    steps = jnp.round(wide / jnp.where(scale > 0, scale, 1))
    return jnp.clip(steps, -_LARGEST, _LARGEST).astype(jnp.int8), scale
