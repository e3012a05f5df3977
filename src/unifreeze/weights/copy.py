"""Moving the values: one array at a time, onto the target's dtype and devices."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from unifreeze.backends.protocol import ForeignArray
from unifreeze.errors import SpecError
from unifreeze.regions.grid import as_mask
from unifreeze.regions.region import Region
from unifreeze.weights.conversions import Conversion, constant
from unifreeze.weights.model import Arrays, Model, ModelArray


def fill(
    source: Arrays, target: Model, conversions: Sequence[Conversion], kept: Mapping[int, Region]
) -> dict[int, Any]:
    """The new value of each part that a conversion fills. It keeps its own in the region `kept`."""
    by_target: dict[int, list[Conversion]] = defaultdict(list)
    # In the source's order, so that a stack is read once for all of its layers.
    for conversion in sorted(conversions, key=lambda conversion: conversion.source.part):
        by_target[conversion.target.part].append(conversion)
    source = Arrays(source.parts, functools.lru_cache(maxsize=2)(source.read))
    return {j: _filled(source, target, j, found, kept.get(j)) for j, found in by_target.items()}


def _filled(source: Arrays, target: Model, j: int, conversions: list[Conversion], kept: Any) -> Any:
    part, old = target.parts[j], target.values[j]
    if part.dtype.startswith("key"):
        data = jnp.array(source.read(conversions[0].source.part))
        return placed_like(jax.random.wrap_key_data(data, dtype=old.dtype), old)
    # Always a new buffer: on the CPU, JAX and NumPy share memory where they can.
    new = np.empty(part.shape, jnp.dtype(part.dtype))
    if kept is not None or any(conversion.grows for conversion in conversions):
        new[...] = target.arrays.read(j)
    done: dict[object, Conversion] = {}
    for conversion in conversions:
        value = _cast(_value(source, conversion, part), new.dtype, part)
        place = new[conversion.target.where][(*map(slice, value.shape), ...)]
        first = done.setdefault(conversion.target, conversion)
        if first is not conversion and place.tobytes() != value.tobytes():
            raise SpecError(
                f"'{part}' is tied in the target, but '{source.parts[first.source.part]}' and "
                f"'{source.parts[conversion.source.part]}' differ in the source. "
                "Leave one of them out."
            )
        place[...] = value
    if kept is not None:
        np.copyto(new, target.arrays.read(j), where=as_mask(kept))
    return placed_like(new, old)


def _value(source: Arrays, conversion: Conversion, target: ModelArray) -> np.ndarray:
    i, part = conversion.source.part, source.parts[conversion.source.part]
    if (settled := constant(part, target)) is not None:
        return np.asarray(settled)
    array = source.read(i) if part.statistic == target.statistic else source.statistic(i)
    array = array[conversion.source.where]
    return array if target.purpose == "transient" else conversion.move.forward(array)


def _cast(value: np.ndarray, dtype: np.dtype, part: ModelArray) -> np.ndarray:
    """Rounding is what a narrower dtype asks for; overflow is not."""
    if value.dtype == dtype:
        return value
    if np.iscomplexobj(value) and dtype.kind != "c":
        raise SpecError(f"'{part}' is {dtype}, but the source is complex")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = value.astype(dtype)
        floating = jnp.issubdtype(dtype, jnp.inexact)
        lost = np.isfinite(value) & ~np.isfinite(cast) if floating else cast != value
    if lost.any():
        raise SpecError(f"'{part}' is {dtype}, which cannot hold the source's {value[lost][0]}")
    return cast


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
    sharding = getattr(like, "sharding", None)
    if isinstance(like, jax.Array) and not like.committed:
        sharding = None
    elif isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # `eval_shape` names the axes of the mesh in force, without its devices.
        sharding = None if sharding.mesh.empty else sharding.spec
    return jax.block_until_ready(jax.device_put(array, sharding))
