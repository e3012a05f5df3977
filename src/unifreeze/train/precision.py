"""Storing frozen parameters in fewer bits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from unifreeze.backends.flat import Params
from unifreeze.backends.mutable import refuse_refs, sharing_state
from unifreeze.errors import SpecError
from unifreeze.planning.plan import SpecLike, bind
from unifreeze.view.leaf import LeafType


def cast_frozen(
    params: Params, spec: SpecLike, dtype: Any = jnp.bfloat16, *, backend: str | None = None
) -> Params:
    """The model with its frozen parameters in `dtype`, sharded as they were.

    Use it once, before training, to halve the memory of frozen weights. An array of which any part
    trains, at any stage, stays as it is, and so do state, fixed leaves and collections beside
    `params`.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> params = unifreeze.cast_frozen(params, "train @head")
        >>> print(params["body"]["kernel"].dtype, params["head"]["kernel"].dtype)
        bfloat16 float32

    Args:
        params: The model, in any framework. Shapes will do for arrays.
        spec: What trains.
        dtype: A floating-point dtype. A value that it cannot hold is an error.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        The new model. A new NNX module shares its state with the old one.
    """
    dtype = floating_dtype(dtype, "cast_frozen", "bfloat16")
    flat, plan = bind(params, spec, backend, takes_lora=True)
    refuse_refs(flat)
    values = list(flat.values)
    for i, leaf in enumerate(flat.view.leaves):
        frozen = leaf.type is LeafType.PARAMETER and plan.direct[i] is None
        if not (frozen and jnp.issubdtype(leaf.dtype, jnp.floating)) or leaf.dtype == dtype:
            continue
        if _overflows(values[i], dtype):
            raise SpecError(
                f"'{flat.view.path(i)}' has values beyond ±{float(jnp.finfo(dtype).max):g}, which "
                f"{dtype} cannot hold. Use bfloat16, or a spec that leaves this array out."
            )
        if isinstance(values[i], jax.ShapeDtypeStruct):
            values[i] = values[i].update(dtype=dtype, weak_type=False)
        elif hasattr(values[i], "astype"):
            values[i] = values[i].astype(dtype)
    return sharing_state(flat.rebuild(values), params)


def floating_dtype(dtype: Any, taker: str, example: str) -> np.dtype:
    try:
        if dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jnp.dtype(dtype)
    except TypeError:
        pass
    raise SpecError(f"{taker} takes a floating-point dtype such as {example}, not {dtype!r}")


def _overflows(value: Any, dtype: np.dtype) -> bool:
    if not isinstance(value, (np.ndarray, jax.Array)) or isinstance(value, Tracer):
        return False
    if jnp.finfo(dtype).maxexp >= jnp.finfo(value.dtype).maxexp:
        return False
    with jax.ensure_compile_time_eval():
        return bool((jnp.isfinite(value) & (abs(value) > float(jnp.finfo(dtype).max))).any())
