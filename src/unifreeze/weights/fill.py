"""Moving the values: one array at a time, onto the target's dtype and devices."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from unifreeze.errors import SpecError
from unifreeze.weights.links import Link, constant
from unifreeze.weights.model import Arrays, Model, Part


def fill(
    source: Arrays, target: Model, links: Sequence[Link], kept: Mapping[int, np.ndarray]
) -> dict[int, Any]:
    """The new value of each linked part. It keeps the target's own where `kept` is true."""
    by_target: dict[int, list[Link]] = defaultdict(list)
    # In the source's order, so that a stack is read once for all of its layers.
    for link in sorted(links, key=lambda link: link.source.part):
        by_target[link.target.part].append(link)
    source = Arrays(source.parts, functools.lru_cache(maxsize=2)(source.read))
    return {j: _filled(source, target, j, found, kept.get(j)) for j, found in by_target.items()}


def _filled(source: Arrays, target: Model, j: int, links: list[Link], kept: Any) -> Any:
    part, old = target.parts[j], target.values[j]
    if part.dtype.startswith("key"):
        data = jnp.array(source.read(links[0].source.part))
        return _place(jax.random.wrap_key_data(data, dtype=old.dtype), old)
    # Always a new buffer: on the CPU, JAX and NumPy share memory where they can.
    new = np.empty(part.shape, jnp.dtype(part.dtype))
    if kept is not None or any(link.grows for link in links):
        new[...] = target.arrays.read(j)
    done: dict[object, Link] = {}
    for link in links:
        value = _cast(_value(source, link, part), new.dtype, part)
        place = new[(*link.target.where, ...)][(*map(slice, value.shape), ...)]
        first = done.setdefault(link.target, link)
        if first is not link and place.tobytes() != value.tobytes():
            raise SpecError(
                f"'{part}' is tied in the target, but '{source.parts[first.source.part]}' and "
                f"'{source.parts[link.source.part]}' differ in the source. Leave one of them out."
            )
        place[...] = value
    if kept is not None:
        np.copyto(new, target.arrays.read(j), where=kept)
    return _place(new, old)


def _value(source: Arrays, link: Link, target: Part) -> np.ndarray:
    i, part = link.source.part, source.parts[link.source.part]
    if (settled := constant(part, target)) is not None:
        return np.asarray(settled)
    array = source.read(i) if part.statistic == target.statistic else source.statistic(i)
    array = array[(*link.source.where, ...)]
    return array if target.role == "transient" else link.forward(array)


def _cast(value: np.ndarray, dtype: np.dtype, part: Part) -> np.ndarray:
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


def _place(array: Any, like: Any) -> Any:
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
