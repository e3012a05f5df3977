"""Moving the arrays of an optimizer state from one region of a parameter to another."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import auto_axes

from unifreeze.regions.region import Region
from unifreeze.train.read_state import Cell, StateTuple
from unifreeze.view.leaf import is_key, key_data


def moved(i: int, name: Any, sources: list[StateTuple], target: StateTuple) -> Any:
    """The field `name` of leaf `i` for `target`, or `None` if `sources` cannot give it exactly."""
    fresh, region = target.moments[i][name].value, target.scope.regions[i]
    if not all(name in source.moments[i] for source in sources):
        return None
    values = [source.moments[i][name].value for source in sources]
    regions = tuple(source.scope.regions[i] for source in sources)
    if regions == (region,):
        return values[0] if jnp.shape(values[0]) == jnp.shape(fresh) else None
    pairs = zip([fresh, *values], [region, *regions], strict=True)
    if all(jnp.shape(value) == where.joined_shape for value, where in pairs):
        return _spliced([fresh, *values], (region, *regions))
    # Adafactor has a placeholder in each field that it does not use.
    return fresh if all(equal(value, fresh) for value in values) else None


@functools.partial(jax.jit, static_argnums=1)
def _spliced(values: list[Any], regions: tuple[Region, ...]) -> Any:
    """The first region, after writing each value into its region in turn."""

    def splice(values: list[Any]) -> Any:
        whole = jnp.zeros(regions[0].shape, values[0].dtype)
        for value, region in zip(values, regions, strict=True):
            whole = region.put(whole, value.astype(whole.dtype))
        return regions[0].take(whole)

    sharding = jax.typeof(values[0]).sharding
    explicit = sharding.mesh.explicit_axes
    return (auto_axes(splice, out_sharding=sharding) if explicit else splice)(values)


def store(cell: Cell, value: Any) -> None:
    """Put a copy of `value` in `cell`, as the same kind of array as the one it replaces."""
    like = cell.value
    placed = getattr(like, "committed", False)
    if not placed and getattr(value, "committed", False):
        value = jax.device_get(value)
    value = jnp.array(value, None if is_key(like) else jnp.result_type(like))
    cell.value = jax.device_put(value, like.sharding) if placed else value


def equal(first: Any, second: Any) -> bool:
    first, second = key_data(first), key_data(second)
    return jnp.shape(first) == jnp.shape(second) and np.array_equal(first, second)
