"""Short digests of arrays, to notice that frozen values have changed."""

import hashlib
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from unifreeze.regions.grid import as_mask
from unifreeze.regions.region import Region
from unifreeze.view.leaf import key_data

# A JAX array cannot change, so each is read once.
_known: dict[tuple[int, Region | None], str] = {}


def digest(array: Any, trained: Region | None = None) -> str | None:
    """The digest of `array` outside `trained`, or `None` if its values cannot be seen from here."""
    if isinstance(array, Tracer):
        array = array.to_concrete_value()
    if array is None or isinstance(array, jax.ShapeDtypeStruct | jax.Ref):
        return None
    if not isinstance(array, jax.Array):
        return _digest(np.asarray(array), trained)
    if (key := (id(array), trained)) not in _known:
        if not array.is_fully_addressable:
            return None
        with jax.ensure_compile_time_eval():
            # Off the CPU, an array holds on to its host copy for life; a second handle does not.
            data = key_data(array)
            _known[key] = _digest(np.asarray(jax.device_put(data, data.sharding)), trained)
        weakref.finalize(array, _known.pop, key, None)
    return _known[key]


def _digest(values: np.ndarray, trained: Region | None) -> str:
    values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    zero = np.zeros((), values.dtype)
    if jnp.issubdtype(values.dtype, jnp.floating):
        # Adding a zero update may turn -0.0 or a denormal into 0.0.
        with np.errstate(invalid="ignore"):
            values = np.where(abs(values) < jnp.finfo(values.dtype).tiny, zero, values)
    if trained is not None:
        values = np.where(as_mask(trained), zero, values)
    return hashlib.sha256(values.ravel().view(np.uint8).data).hexdigest()[:16]
