"""Operations that move the elements of an adapted or 8-bit array, and leave it in its parts.

The base goes through the operation itself. Each small part goes through the same on the axes that
it has, and stays as it is on those along which it is broadcast.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec, reshard

from unifreeze.autodiff import frozen, jaxprs
from unifreeze.autodiff.replay import PrimitiveRule, Replay
from unifreeze.autodiff.reshapes import axes_that_correspond
from unifreeze.autodiff.values import Composite, LowRank, Scaled, Value, array_of
from unifreeze.regions.intervals import Cuts, clip

Results = list[Value] | None


def _moved(
    replay: Replay, eqn: JaxprEqn, value: Composite, move: Callable[[Any], Any], cuts: Cuts = ()
) -> Results:
    """`move` gives a part after the operation, or `None` if it would no longer broadcast."""
    parts = list(map(move, value.parts))
    if any(part is None for part in parts):
        return None
    return [value.rebuilt(replay.lazily(eqn, value.base), parts, cuts)]


def _shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return jaxprs.types(eqn.invars)[0].shape


def _base_alone(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    [value, *others] = args
    return None if others else _moved(replay, eqn, value, lambda part: part, value.cuts)


def _reshard(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    """The parts stay whole on each device, but follow the base to a mesh of other axis types."""
    whole = eqn.params["dst_sharding"].update(spec=PartitionSpec())
    return _moved(replay, eqn, args[0], lambda part: reshard(part, whole), args[0].cuts)


def _stop_gradient(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    return _moved(replay, eqn, args[0], lax.stop_gradient, args[0].cuts)


def _frozen_outside(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> Results:
    if isinstance(args[0], LowRank):
        frozen.check(_shape(eqn), **eqn.params)
    return args


def _convert(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    [value], dtype = args, eqn.params["new_dtype"]
    if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize == 1:
        return None
    if isinstance(value, Scaled):
        return [replace(value, dtypes=(*value.dtypes, dtype))]
    return _moved(replay, eqn, value, lambda part: part.astype(dtype), value.cuts)


def _transpose(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    [value], order = args, eqn.params["permutation"]
    cuts = tuple((order.index(axis), runs) for axis, runs in value.cuts)
    return _moved(replay, eqn, value, lambda part: part.transpose(*order, len(order)), cuts)


def _reverse(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    return _moved(replay, eqn, args[0], lambda part: lax.rev(part, eqn.params["dimensions"]))


def _reshape(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    """Also for `squeeze`, and for a `broadcast_in_dim` that only adds axes of length 1."""
    before, after = _shape(eqn), jaxprs.types(eqn.outvars)[0].shape
    order = list(eqn.params.get("dimensions") or eqn.params.get("broadcast_dimensions", ()))
    if order != sorted(order) or math.prod(before) != math.prod(after):
        return None

    def move(part: Any) -> Any:
        shape = [1] * len(after)
        for old, new in axes_that_correspond(before, after):
            if part.shape[old] == before[old]:
                shape[new] = after[new]
            elif math.prod(part.shape[old]) > 1:
                return None
        return part.reshape(*shape, part.shape[-1])

    return _moved(replay, eqn, args[0], move)


def _window(value: Composite, base: Value, slices: Sequence[slice]) -> Value:
    """`value[slices]`, given that of its base. Layers without an adapter are only their base."""
    cuts = tuple(
        (axis, clip(runs, slices[axis].start, slices[axis].stop))
        for axis, runs in value.cuts
        if slices[axis].step in (None, 1)
    )
    if not all(runs for _, runs in cuts):
        return base

    def move(part: Any) -> Any:
        for axis, taken in enumerate(slices):
            if part.shape[axis] > 1:
                part = lax.slice_in_dim(part, taken.start, taken.stop, taken.step or 1, axis)
        return part

    return value.rebuilt(base, list(map(move, value.parts)), cuts)


def _slice(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    [value], params = args, eqn.params
    strides = params["strides"] or itertools.repeat(1)
    slices = list(map(slice, params["start_indices"], params["limit_indices"], strides))
    return [_window(value, replay.lazily(eqn, value.base), slices)]


def _split(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> Results:
    """Also for `unstack`, whose results lose the axis."""
    [value], axis, shape = args, eqn.params["axis"], _shape(eqn)
    sizes = eqn.params.get("sizes", [1] * shape[axis])
    edges = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    results = []
    for base, ends in zip(replay.apply(eqn, [value.base], wanted), edges, strict=True):
        slices = [slice(*ends) if i == axis else slice(0, n) for i, n in enumerate(shape)]
        result = _window(value, base, slices)
        if result is not base and "sizes" not in eqn.params:
            result = result.rebuilt(base, [part.squeeze(axis) for part in result.parts])
        results.append(result)
    return results


def _dynamic_slice(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> Results:
    value, starts = args[0], list(map(array_of, args[1:]))

    def move(part: Any) -> Any:
        # A start is clamped to its axis, so on one of length 1 it is 0.
        sizes = (*map(min, eqn.params["slice_sizes"], part.shape), part.shape[-1])
        return lax.dynamic_slice(
            part, [*starts, jnp.zeros_like(starts[0])], sizes, allow_negative_indices=False
        )

    [base] = replay.apply(eqn, [value.base, *starts], wanted)
    return [value.rebuilt(base, list(map(move, value.parts)))]


def _all_gather(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    params = eqn.params
    axis = params["all_gather_dimension"]
    if not params["tiled"]:
        return None

    def move(part: Any) -> Any:
        if part.shape[axis] != _shape(eqn)[axis]:
            return part
        groups = params["axis_index_groups"]
        return lax.all_gather(
            part, params["axis_name"], axis_index_groups=groups, axis=axis, tiled=True
        )

    # A part that is broadcast along the axis must be the same on all the devices.
    names = params["axis_name"] if isinstance(params["axis_name"], tuple) else [params["axis_name"]]
    kept = (part for part in args[0].parts if part.shape[axis] != _shape(eqn)[axis])
    if any(jaxprs.varying_axes(part).intersection(names) for part in kept):
        return None
    return _moved(replay, eqn, args[0], move)


MOVES: dict[str, PrimitiveRule] = {
    "transpose": _transpose,
    "rev": _reverse,
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _reshape,
    "slice": _slice,
    "split": _split,
    "unstack": _split,
    "dynamic_slice": _dynamic_slice,
    "all_gather": _all_gather,
    "convert_element_type": _convert,
    "stop_gradient": _stop_gradient,
    "sharding_constraint": _base_alone,
    "reshard": _reshard,
    "device_put": _base_alone,
    "copy": _base_alone,
    "name": _base_alone,
    "pvary": _base_alone,
    frozen.FROZEN_OUTSIDE.name: _frozen_outside,
}
