"""Adding updates to parameters without touching what does not move."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer

from unifreeze.backends.flat import Params, flatten
from unifreeze.backends.mutable import refuse_refs
from unifreeze.errors import SpecError
from unifreeze.regions.region import Region
from unifreeze.view.paths import dotted

# Older compilers write part of a bfloat16 array by way of float32, which loses a NaN's payload.
_WIDENS_BFLOAT16 = jax.__version_info__ < (0, 12, 1)

# Each run is a write of its own in the compiled program.
_MAX_RUNS = 32

# The updates that are zero outside a region, by their `id` and for as long as they live.
_sparse: dict[int, tuple[Region, Any]] = {}


def update_in(region: Region, joined: Any, like: Any) -> Any:
    """An update for an array `like` this one, which is `joined` in `region` and zero elsewhere.

    The compiler turns a plain sum with it into a write of that region. It does not see through
    what `apply_updates` does to keep every bit, so the region is remembered for that.
    """
    if region.whole:
        return joined
    update = region.add(jnp.zeros_like(like, jnp.result_type(joined)), joined)
    _sparse[id(update)] = region, joined
    weakref.finalize(update, _sparse.pop, id(update), None)
    return update


def apply_updates(params: Params, updates: Any) -> Params:
    """Like `optax.apply_updates`, but where an update is zero the value is kept bit for bit.

    Use it for a model that holds more than float arrays, or where frozen weights must stay exactly
    as they are. PRNG keys, non-arrays and leaves whose update is `None` pass through.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"w": jnp.array([-0.0, 1.0])}
        >>> print(unifreeze.apply_updates(params, {"w": jnp.array([0.0, 0.5])})["w"])
        [-0.   1.5]

    Args:
        params: The model, in any framework.
        updates: What an optimizer's `update` gave.

    Returns:
        The updated model. An NNX module comes back as a new module.
    """
    flat, moves = flatten(params), flatten(updates)
    flat.require_jax()
    refuse_refs(flat)
    values = list(flat.values)
    for leaf, update in zip(moves.view.leaves, moves.values, strict=True):
        i = flat.view.index.get(leaf.address)
        if i is None:
            raise SpecError(f"the updates have '{dotted(leaf.address)}', and the parameters do not")
        own = flat.view.leaves[i]
        if not (_is_number(own.dtype) and _is_number(leaf.dtype)):
            continue
        if leaf.shape not in (own.shape, ()):
            raise SpecError(
                f"the update for '{flat.view.path(i)}' has the shape {leaf.shape}, not {own.shape}"
            )
        values[i] = _updated(jnp.asarray(values[i]), update)
    return flat.rebuild(values)


def _updated(value: Any, update: Any) -> Any:
    if id(update) not in _sparse:
        return _moved(value, _sharded_like(value, update))
    region, joined = _sparse[id(update)]
    # Written one at a time, the runs need no joined copy.
    moves = {x: joined if x == region else x.within(region).take(joined) for x in _runs(region)}
    if not (value.dtype == jnp.bfloat16 and _WIDENS_BFLOAT16):
        for run, move in moves.items():
            part = run.take(value)
            value = run.put(value, _moved(part, _sharded_like(part, move)))
        return value
    # One pass over the whole array needs no copy either, if the update is only padded.
    is_plain = isinstance(value, Tracer) and not any(jax.typeof(value).sharding.spec)
    if is_plain and all(run.contiguous for run in moves):
        update = sum(_padded(run, move) for run, move in moves.items())
    return _moved(value, _sharded_like(value, update))


def _sharded_like(value: Any, update: Any) -> Any:
    sharding = jax.typeof(value).sharding
    differs = jnp.ndim(update) and jax.typeof(update).sharding.spec != sharding.spec
    return jax.sharding.reshard(update, sharding) if differs else update


def _padded(region: Region, joined: Any) -> Any:
    ends = zip(region.boxes[0], region.shape, strict=True)
    return jnp.pad(joined, [(runs[0][0], length - runs[0][1]) for runs, length in ends])


def _runs(region: Region) -> list[Region]:
    """`region`, divided along its first cut axis if that makes only a few parts."""
    if len(region.boxes) > 1:
        return [region]
    [box], [axis, *_] = list(region.boxes), list(region.cut_axes)
    runs = [Region(region.shape, ((*box[:axis], (run,), *box[axis + 1 :]),)) for run in box[axis]]
    return runs if len(runs) <= _MAX_RUNS else [region]


@jax.custom_jvp
def _moved(value: Any, update: Any) -> Any:
    total = _sum(value, update)
    if value.dtype != jnp.bfloat16:
        return jnp.where(update == 0, value, total)
    # XLA may select bfloat16 by way of float32, which loses a NaN's payload.
    bits = jnp.where(update == 0, value.view(jnp.uint16), total.view(jnp.uint16))
    return bits.view(value.dtype)


@_moved.defjvp
def _moved_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    """An update that happens to be zero still has a derivative, which meta-learning needs."""
    return _moved(*primals), jax.jvp(_sum, primals, tangents)[1]


def _sum(value: Any, update: Any) -> Any:
    return (value + update).astype(value.dtype)


def _is_number(dtype: Any) -> bool:
    return dtype is not None and dtype != jax.dtypes.float0 and jnp.issubdtype(dtype, jnp.number)
