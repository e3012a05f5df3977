"""The product of an array with a matrix that has to be made first, as one operation.

The matrix is widened from 8 bits, or copied out of its stack, or both. If that were an operation of
its own, the compiler for CPUs would make all matrices at the start of a step and keep them for the
backward pass, even under `jax.checkpoint`. Here each waits for the other operand. The derivative is
the same operation with other labels.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from unifreeze.autodiff.products import Labels
from unifreeze.autodiff.values import Scaled, Value, array_of
from unifreeze.planning.eight_bits import widen

# On a CPU a matrix is widened in chunks the size of the product's other arrays, within bounds.
_LEAST_CHUNK, _CHUNK = 2**18, 2**21

_PRODUCT = Primitive("widened_product")


class _Form(NamedTuple):
    """All about one product but its arrays, which are the other operand and what is stored."""

    read: Callable[..., list[Any]]
    """From what is stored to the matrix, or to its 8 bits and its scale."""
    shape: tuple[int, ...]
    dtypes: tuple[Any, ...]
    labels: Labels
    result_dtype: Any
    precision: Any

    def result_shape(self, other: Any) -> tuple[int, ...]:
        labels = (*self.labels.other, *self.labels.weight)
        lengths = dict(zip(labels, (*other.shape, *self.shape), strict=True))
        return tuple(lengths[label] for label in self.labels.result)


def widened_product(
    other: Any, weight: Value, *, labels: Labels, result_dtype: Any, precision: Any
) -> Any:
    """The `einsum` of `other` with `weight`, which is `Scaled`, or `Deferred` and frozen."""
    if is_scaled := isinstance(weight, Scaled):
        weight = weight.rebuilt(weight.base, [lax.stop_gradient(weight.scale)])

    def parts(weight: Value) -> list[Any]:
        return [array_of(weight.base), weight.scale[..., 0]] if is_scaled else [array_of(weight)]

    traced, [matrix, *_] = jax.make_jaxpr(parts, return_shape=True)(weight)
    dtypes = weight.dtypes if is_scaled else ()
    form = _Form(jaxpr_as_fun(traced), matrix.shape, dtypes, labels, result_dtype, precision)
    return _PRODUCT.bind(other, *jax.tree.leaves(weight), form=form)


def _multiply(form: _Form, other: Any, values: Any, scale: Any = None) -> Any:
    return jnp.einsum(
        other,
        form.labels.other,
        values if scale is None else widen(values, scale, *form.dtypes),
        form.labels.weight,
        form.labels.result,
        precision=form.precision,
        preferred_element_type=form.result_dtype,
    )


def _at_once(other: Any, *stored: Any, form: _Form) -> Any:
    return _multiply(form, other, *form.read(*stored))


def _behind_barrier(other: Any, *stored: Any, form: _Form) -> Any:
    """A stack stays outside the barrier, where it can be read in place."""
    other, numbers = lax.optimization_barrier((other, [None if x.ndim else x for x in stored]))
    parts = form.read(*(x if x.ndim else number for x, number in zip(stored, numbers, strict=True)))
    arrays = (other, *parts)
    return _multiply(form, *(lax.optimization_barrier(arrays) if form.dtypes else arrays))


def _after(other: Any, small: Any) -> Any:
    """`small`. The condition is never true, but the compiler must wait for `other` to find out."""
    if not other.size:
        return small
    first = other[(0,) * other.ndim]
    return jnp.where(jnp.isnan(first) & jnp.isinf(first), 0, small)


def _on_cpu(other: Any, *stored: Any, form: _Form) -> Any:
    # What has no axes is the number of a layer.
    values, *scales = form.read(*(x if x.ndim else _after(other, x) for x in stored))
    if not scales:
        return _multiply(form, other, values)
    scale = _after(other, scales[0])
    size = min(max(other.size + math.prod(form.result_shape(other)), _LEAST_CHUNK), _CHUNK)
    if values.size > 2 * size:
        return _in_chunks(form, other, values, scale, size)
    return _multiply(form, other, values, scale)


def _in_chunks(form: _Form, other: Any, values: Any, scale: Any, size: int) -> Any:
    """The product, a few slices of the matrix's longest axis at a time."""
    labels, dtype = form.labels, form.result_dtype
    length = max(values.shape)
    label = labels.weight[values.shape.index(length)]
    step = max(1, size * length // values.size)
    is_summed = label not in labels.result
    wide = jnp.promote_types(dtype, jnp.float32) if is_summed else dtype

    def with_chunk(result: Any, start: Any, count: int) -> Any:
        def cut(array: Any, own: tuple[int, ...]) -> Any:
            if label not in own or array.shape[axis := own.index(label)] == 1:
                return array
            return lax.dynamic_slice_in_dim(array, start, count, axis)

        arrays = cut(other, labels.other), cut(values, labels.weight), cut(scale, labels.weight)
        chunk = _multiply(form._replace(result_dtype=wide), *arrays)
        if is_summed:
            return result + chunk
        return lax.dynamic_update_slice_in_dim(result, chunk, start, labels.result.index(label))

    result = jnp.zeros_like(other, wide, form.result_shape(other))
    result = lax.fori_loop(0, length // step, lambda i, x: with_chunk(x, i * step, step), result)
    if rest := length % step:
        result = with_chunk(result, length - rest, rest)
    return result.astype(dtype)


def _type(other: Any, *_: Any, form: _Form) -> Any:
    """Inside `shard_map` both operands vary alike between the devices, and so does the result."""
    whole = other.sharding.update(spec=jax.P())
    return other.update(
        shape=form.result_shape(other), dtype=form.result_dtype, weak_type=False, sharding=whole
    )


def _with_tangent(arrays: Any, tangents: Any, *, form: _Form) -> Any:
    if all(isinstance(x, ad.Zero) for x in tangents[1:]):
        tangent = _PRODUCT.bind(ad.instantiate_zeros(tangents[0]), *arrays[1:], form=form)
        return _PRODUCT.bind(*arrays, form=form), tangent
    # The frozen half itself is differentiated.
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_at_once, form=form), tuple(arrays), tangents)


def _transposed(cotangent: Any, other: Any, *stored: Any, form: _Form) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [ad.Zero(other.aval), *[None] * len(stored)]
    labels = form.labels._replace(other=form.labels.result, result=form.labels.other)
    form = form._replace(labels=labels, result_dtype=other.aval.dtype)
    return [_PRODUCT.bind(cotangent, *stored, form=form), *[None] * len(stored)]


def _batched(arrays: Any, axes: Any, *, form: _Form) -> tuple[Any, int]:
    if any(axis is not None for axis in axes[1:]):  # An ensemble, each with matrices of its own.
        return jax.vmap(functools.partial(_at_once, form=form), tuple(axes))(*arrays), 0
    labels = form.labels
    new = max((*labels.weight, *labels.other), default=0) + 1
    of_other = (*labels.other[: axes[0]], new, *labels.other[axes[0] :])
    labels = labels._replace(other=of_other, result=(new, *labels.result))
    return _PRODUCT.bind(*arrays, form=form._replace(labels=labels)), 0


_PRODUCT.def_impl(_at_once)
_PRODUCT.def_abstract_eval(_type)
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_behind_barrier, multiple_results=False))
mlir.register_lowering(_PRODUCT, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
ad.primitive_jvps[_PRODUCT] = _with_tangent
ad.primitive_transposes[_PRODUCT] = _transposed
batching.primitive_batchers[_PRODUCT] = _batched
