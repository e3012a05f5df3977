"""The product of an array with a matrix in 8 bits, as one operation.

If the widening were an operation of its own, the compiler for CPUs would widen all matrices at the
start of a step and keep them for the backward pass, even under `jax.checkpoint`. Here each widening
waits for the other operand. The derivative is the same operation with other labels.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from unifreeze.autodiff.products import Labels
from unifreeze.planning.eight_bits import widen

# On a CPU a matrix is widened in chunks the size of the product's other arrays, within bounds.
_LEAST_CHUNK, _CHUNK = 2**18, 2**21

_PRODUCT = Primitive("widened_product")


def widened_product(
    other: Any,
    values: Any,
    scale: Any,
    *,
    labels: Labels,
    dtypes: tuple[Any, ...],
    result_dtype: Any,
    precision: Any,
) -> Any:
    """The `einsum` of `other` with `values * scale`, which is cast to each of `dtypes` in turn."""
    settings = {"dtypes": dtypes, "result_dtype": result_dtype, "precision": precision}
    return _PRODUCT.bind(other, values, lax.stop_gradient(scale), labels=labels, **settings)


def _result_shape(other: Any, values: Any, labels: Labels) -> tuple[int, ...]:
    lengths = dict(zip((*labels.other, *labels.weight), (*other.shape, *values.shape), strict=True))
    return tuple(lengths[label] for label in labels.result)


def _at_once(
    other: Any, values: Any, scale: Any, *, labels: Labels, dtypes: Any, **settings: Any
) -> Any:
    return jnp.einsum(
        other,
        labels.other,
        widen(values, scale, *dtypes),
        labels.weight,
        labels.result,
        precision=settings["precision"],
        preferred_element_type=settings["result_dtype"],
    )


def _behind_barrier(*arrays: Any, **params: Any) -> Any:
    return _at_once(*lax.optimization_barrier(arrays), **params)


def _on_cpu(other: Any, values: Any, scale: Any, **params: Any) -> Any:
    if other.size:
        # The condition is never true, but the compiler has to wait for `other` to find that out.
        first = other[(0,) * other.ndim]
        scale = jnp.where(jnp.isnan(first) & jnp.isinf(first), 0, scale)
    beside = other.size + math.prod(_result_shape(other, values, params["labels"]))
    size = min(max(beside, _LEAST_CHUNK), _CHUNK)
    if values.size > 2 * size:
        return _in_chunks(size, other, values, scale, **params)
    return _at_once(other, values, scale, **params)


def _in_chunks(size: int, other: Any, values: Any, scale: Any, **params: Any) -> Any:
    """The product, a few slices of the matrix's longest axis at a time."""
    labels, dtype = params["labels"], params["result_dtype"]
    length = max(values.shape)
    label = labels.weight[values.shape.index(length)]
    step = max(1, size * length // values.size)
    is_summed = label not in labels.result
    wide = jnp.promote_types(dtype, jnp.float32) if is_summed else dtype

    params["result_dtype"] = wide

    def with_chunk(result: Any, start: Any, count: int) -> Any:
        def cut(array: Any, own: tuple[int, ...]) -> Any:
            if label not in own or array.shape[axis := own.index(label)] == 1:
                return array
            return lax.dynamic_slice_in_dim(array, start, count, axis)

        arrays = cut(other, labels.other), cut(values, labels.weight), cut(scale, labels.weight)
        chunk = _at_once(*arrays, **params)
        if is_summed:
            return result + chunk
        return lax.dynamic_update_slice_in_dim(result, chunk, start, labels.result.index(label))

    result = jnp.zeros(_result_shape(other, values, labels), wide)
    result = lax.fori_loop(0, length // step, lambda i, x: with_chunk(x, i * step, step), result)
    if rest := length % step:
        result = with_chunk(result, length - rest, rest)
    return result.astype(dtype)


def _type(other: Any, values: Any, _: Any, *, labels: Labels, result_dtype: Any, **__: Any) -> Any:
    return ShapedArray(_result_shape(other, values, labels), result_dtype)


def _tangent(tangent: Any, _: Any, values: Any, scale: Any, **params: Any) -> Any:
    return _PRODUCT.bind(tangent, values, scale, **params)


def _transposed(cotangent: Any, other: Any, values: Any, scale: Any, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [ad.Zero(other.aval), None, None]
    labels = params["labels"]
    labels = labels._replace(other=labels.result, result=labels.other)
    params |= {"labels": labels, "result_dtype": other.aval.dtype}
    return [_PRODUCT.bind(cotangent, values, scale, **params), None, None]


def _batched(arrays: Any, axes: Any, *, labels: Labels, **params: Any) -> tuple[Any, int]:
    if axes[1] is not None or axes[2] is not None:  # An ensemble, each with matrices of its own.
        return jax.vmap(functools.partial(_at_once, labels=labels, **params), tuple(axes))(
            *arrays
        ), 0
    new = max((*labels.weight, *labels.other), default=0) + 1
    of_other = (*labels.other[: axes[0]], new, *labels.other[axes[0] :])
    labels = labels._replace(other=of_other, result=(new, *labels.result))
    return _PRODUCT.bind(*arrays, labels=labels, **params), 0


_PRODUCT.def_impl(_at_once)
_PRODUCT.def_abstract_eval(_type)
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_behind_barrier, multiple_results=False))
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
ad.defjvp(_PRODUCT, _tangent, None, None)
ad.primitive_transposes[_PRODUCT] = _transposed
batching.primitive_batchers[_PRODUCT] = _batched
