"""Products and lookups with an adapted array.

Each is done with the base, and beside that with one factor after the other. So no array as large as
the matrix is made, and no gradient either.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.products import Labels, on_automatic_axes
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import LowRank, Trained, Value, array_of
from unifreeze.planning.factors import with_update

ACROSS_AXES = "a product that mixes its inputs with its outputs"
"""Why an array is merged. It is a sign that its axes were misread."""

Results = list[Value] | None


def _with_base(replay: Replay, eqn: JaxprEqn, args: list[Value], update: Results) -> Results:
    """The result for the base of the adapted argument, plus `update`."""
    if update is None:
        return None
    bases = [arg.base if isinstance(arg, LowRank) else arg for arg in args]
    result = array_of(replay.apply(eqn, bases, [True])[0])
    return [Trained(result + array_of(update[0]).astype(result.dtype))]


def _long_axes(part: Any) -> set[int]:
    return {axis for axis, length in enumerate(part.shape[:-1]) if length > 1}


def _in_order(weight: LowRank, summed: Any) -> tuple[Any, Any]:
    """The factor that meets the other operand, and the other one. A tied head meets `b` first."""
    a, b = (math.prod(part.shape[axis] for axis in summed) for part in weight.parts)
    return (weight.a, weight.b) if a >= b else (weight.b, weight.a)


def _settings(eqn: JaxprEqn) -> dict[str, Any]:
    return {name: eqn.params[name] for name in ("precision", "preferred_element_type")}


def dot_general(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    side = 1 if isinstance(args[1], LowRank) else 0
    weight, other = args[side], args[1 - side]
    if isinstance(other, LowRank) and weight.source == other.source:
        return None
    labels, shape = Labels.of(eqn, side), jaxprs.types(eqn.invars)[side].shape
    summed, free = (set(labels.weight) - set(x) for x in (labels.result, labels.other))
    of_a, of_b = map(_long_axes, weight.parts)
    if any(axes & (of_a - of_b) and axes & (of_b - of_a) for axes in (summed, free)):
        replay.dense[weight.source] = ACROSS_AXES
        return None
    if (set(labels.weight) - summed - free) & (of_a ^ of_b):
        replay.doubts.add((weight.source, "heads"))
    if summed & of_a & of_b:
        replay.doubts.add((weight.source, "layers"))
    rank = max((*labels.weight, *labels.other)) + 1

    def labelled(part: Any) -> tuple[Any, list[int]]:
        kept = [axis for axis, length in enumerate(shape) if part.shape[axis] == length]
        return part.reshape(*(shape[axis] for axis in kept), part.shape[-1]), [*kept, rank]

    def update(other: Any, *factors: Any) -> Any:
        (first, of_first), (second, of_second) = map(labelled, factors)
        known = {*labels.other, *of_first}
        between = [label for label in dict.fromkeys([*labels.result, *of_second]) if label in known]
        narrow = jnp.einsum(other, labels.other, first, of_first, between, **_settings(eqn))
        narrow = narrow.astype(jnp.result_type(other, first))
        return jnp.einsum(narrow, between, second, of_second, labels.result, **_settings(eqn))

    args = [weight if i == side else replay.whole(other, "dot_general") for i in (0, 1)]
    factors = _in_order(weight, summed)
    found = on_automatic_axes(eqn, update, array_of(args[1 - side]), *factors)
    return _with_base(replay, eqn, args, found)


def ragged_dot(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    """Rows that are sorted into groups, each times the matrix of its group."""
    numbers, weight = eqn.params["ragged_dot_dimension_numbers"], args[1]
    (row_axes, summed), _ = numbers.dot_dimension_numbers
    is_usual = [x.ndim for x in jaxprs.types(eqn.invars)] == [2, 3, 1] and tuple(row_axes) == (1,)
    if not (is_usual and isinstance(weight, LowRank) and numbers.rhs_group_dimensions):
        return None
    shape, [groups], [inputs] = (
        jaxprs.types(eqn.invars)[1].shape,
        numbers.rhs_group_dimensions,
        summed,
    )
    order = (groups, inputs, 3 - groups - inputs)
    first, second = (part.transpose(*order, 3) for part in _in_order(weight, summed))
    count, rows, columns = (shape[axis] for axis in order)
    fits = first.shape[:3] == (count, rows, 1) and second.shape[:3] == (count, 1, columns)
    if not fits or eqn.params["group_offset"] is not None:
        return None

    def update(rows: Any, first: Any, second: Any, sizes: Any) -> Any:
        narrow = lax.ragged_dot(rows, first[:, :, 0], sizes, **_settings(eqn))
        return lax.ragged_dot(narrow.astype(second.dtype), second[:, 0].mT, sizes, **_settings(eqn))

    args = [replay.whole(args[0], "ragged_dot_general"), weight, args[2]]
    found = on_automatic_axes(eqn, update, array_of(args[0]), first, second, array_of(args[2]))
    return _with_base(replay, eqn, args, found)


def convolution(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    """A convolution to as many channels as the rank, and a pointwise one; or the reverse."""
    params, weight = eqn.params, args[1]
    if (
        not isinstance(weight, LowRank)
        or params["feature_group_count"] * params["batch_group_count"] > 1
    ):
        return None
    numbers, shape = params["dimension_numbers"], jaxprs.types(eqn.invars)[1].shape
    outputs, inputs = numbers.rhs_spec[:2]
    ends = (
        (axis, pair)
        for axis in (outputs, inputs)
        for pair in (weight.parts, weight.parts[::-1])
        if _long_axes(pair[0]) <= {axis} and pair[0].shape[axis] == shape[axis]
        if pair[1].shape[:-1] == tuple(1 if i == axis else n for i, n in enumerate(shape))
    )
    if (found := next(ends, None)) is None:
        replay.doubts.add((weight.source, "layers"))
        return None
    axis, (pointwise, windowed) = found
    kept = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")

    def convolved(x: Any, windowed: Any) -> Any:
        kernel = jnp.swapaxes(windowed, axis, -1)[..., 0]
        return lax.conv_general_dilated(x, kernel, **{k: params[k] for k in kept}, **_settings(eqn))

    def mixed(x: Any, matrix: Any, channels: int) -> Any:
        y = jnp.tensordot(x.astype(matrix.dtype), matrix, (channels, 0), **_settings(eqn))
        return jnp.moveaxis(y, -1, channels)

    def update(x: Any, pointwise: Any, windowed: Any) -> Any:
        matrix = pointwise.reshape(shape[axis], -1)
        if axis == outputs:
            return mixed(convolved(x, windowed), matrix.T, numbers.out_spec[1])
        return convolved(mixed(x, matrix, numbers.lhs_spec[1]).astype(x.dtype), windowed)

    args = [replay.whole(args[0], "conv_general_dilated"), weight]
    found = on_automatic_axes(eqn, update, array_of(args[0]), pointwise, windowed)
    return _with_base(replay, eqn, args, found)


def gather(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> Results:
    """Rows of a table are merged once they are looked up. Whole experts stay in their parts."""
    table, indices = args[0], array_of(args[1])
    shape, indexed = jaxprs.types(eqn.invars)[0].shape, _indexed(eqn)
    are_matrices = all(part.shape[axis] == shape[axis] for part in table.parts for axis in indexed)
    if are_matrices and not jaxprs.is_sharded(indices, *jaxprs.types(eqn.outvars)):
        [base] = replay.apply(eqn, [table.base, indices], [True])
        return [table.rebuilt(base, [_look_up_factor(eqn, x, indices) for x in table.parts])]

    def update(indices: Any, *parts: Any) -> Any:
        a, b = (_look_up_factor(eqn, part, indices) for part in parts)
        return with_update(jnp.zeros(jaxprs.types(eqn.outvars)[0].shape, a.dtype), a, b)

    return _with_base(replay, eqn, args, on_automatic_axes(eqn, update, indices, *table.parts))


def _look_up_factor(eqn: JaxprEqn, factor: Any, indices: Any) -> Any:
    """One that is the same for all the indices only gets axes of length 1 in their place."""
    numbers, shape = eqn.params["dimension_numbers"], jaxprs.types(eqn.invars)[0].shape
    is_shared = all(factor.shape[axis] < shape[axis] for axis in _indexed(eqn))
    pairs = zip(factor.shape, eqn.params["slice_sizes"], strict=False)
    if not (is_shared and all(length in (1, size) for length, size in pairs)):
        return look_up_part(eqn, factor, indices, fill_value=0)
    axes = range(jaxprs.types(eqn.outvars)[0].ndim)
    factor = factor.squeeze((*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    return jnp.expand_dims(factor, [axis for axis in axes if axis not in numbers.offset_dims])


def look_up_part(eqn: JaxprEqn, part: Any, indices: Any, fill_value: Any) -> Any:
    """The `gather` of `eqn` for a part of a `Composite`. It is a part of the result."""
    numbers, shape = eqn.params["dimension_numbers"], jaxprs.types(eqn.invars)[0].shape
    spread = (shape[axis] if axis in _indexed(eqn) else n for axis, n in enumerate(part.shape))
    part = jnp.broadcast_to(part, tuple(spread))
    return lax.gather(
        part,
        indices,
        numbers._replace(offset_dims=(*numbers.offset_dims, jaxprs.types(eqn.outvars)[0].ndim)),
        (*map(min, eqn.params["slice_sizes"], part.shape), part.shape[-1]),
        mode=eqn.params["mode"],
        fill_value=fill_value,
    )


def _indexed(gather: JaxprEqn) -> tuple[int, ...]:
    numbers = gather.params["dimension_numbers"]
    return *numbers.start_index_map, *numbers.operand_batching_dims
