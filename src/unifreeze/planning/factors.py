"""The arithmetic of an adapter's factors: how they line up with their array, and the merge."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from unifreeze.planning.adapters import Adapter
from unifreeze.planning.matrices import Axes, Matrix
from unifreeze.regions.region import Region, dividing


class Factors(NamedTuple):
    """An adapter with its values. Inside `shard_map` its region is that of this device's shard."""

    adapter: Adapter
    a: Any
    b: Any


def lined_up(factors: Factors, matrix: Matrix) -> tuple[Any, Any]:
    """`a`, and `b` times the scale, each with the axes of the array and then one for the rank.

    An axis that a factor lacks has length 1, so the update is `(a * b).sum(-1)`.
    """
    adapter, a, b = factors
    shape = adapter.region.joined_shape

    def spread(factor: Any, own: Axes, other: Axes) -> Any:
        present = (*matrix.layers, *own)
        factor = factor.reshape(*(shape[axis] for axis in present), *[1] * len(other), adapter.rank)
        return factor.transpose(*np.argsort((*present, *other)).tolist(), len(shape))

    b = jnp.swapaxes(b if adapter.scale == 1 else b * adapter.scale, -1, -2)
    return spread(a, matrix.inputs, matrix.outputs), spread(b, matrix.outputs, matrix.inputs)


def with_update(array: Any, a: Any, b: Any) -> Any:
    """`array` plus the product of two factors that are lined up with it, rounded only once."""
    wide = jnp.promote_types(jnp.result_type(array, a), jnp.float32)
    axes = list(range(a.ndim))
    update = jnp.einsum(
        a.astype(wide), axes, b.astype(wide), axes, axes[:-1], precision=jax.lax.Precision.HIGHEST
    )
    return (array.astype(wide) + update).astype(array.dtype)


def merged(array: Any, all_factors: Sequence[Factors], matrix: Matrix) -> Any:
    """`array` with its adapters added. Layers that have none keep their bits."""
    for adapter, a, b in all_factors:
        result = _merged(array, a, b, adapter, matrix)
        is_placed = isinstance(array, jax.Array) and not isinstance(result, Tracer)
        is_sharded = is_placed and isinstance(array.sharding, NamedSharding)
        array = jax.device_put(result, array.sharding) if is_sharded else result
    return array


@functools.partial(jax.jit, static_argnums=(3, 4))
def _merged(array: Any, a: Any, b: Any, adapter: Adapter, matrix: Matrix) -> Any:
    def merge(array: Any, a: Any, b: Any) -> Any:
        wide = jnp.promote_types(b.dtype, jnp.float32)
        region, factors = adapter.region, Factors(adapter, a, b.astype(wide))
        return region.put(array, with_update(region.take(array), *lined_up(factors, matrix)))

    sharding = jax.typeof(array).sharding
    if not any(any(jax.typeof(x).sharding.spec) for x in (array, a, b)):
        return merge(array, a, b)
    explicit = sharding.mesh.explicit_axes
    automatic: Any = jax.sharding.auto_axes(merge, axes=explicit, out_sharding=sharding)
    return automatic(array, a, b)


def factor_shardings(
    sharding: NamedSharding, region: Region, matrix: Matrix
) -> list[NamedSharding]:
    """Those of `a` and `b`, for the layers in `region` of an array with `sharding`."""
    shape = region.joined_shape
    spec = (*sharding.spec, *[None] * len(shape))
    fitted = [dividing(x, n, sharding.mesh.shape) for x, n in zip(spec, shape, strict=False)]
    return [sharding.update(spec=PartitionSpec(*x)) for x in matrix.for_factors(fitted, shape)]
