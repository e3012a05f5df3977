"""Tells the parameters that a loss wrote to from those that it only passed along.

A framework's own `jit`, `remat` or `scan` gives every parameter a new array with the old values.
To write those back would copy the model on every step.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.copies import Origin, origins
from unifreeze.backends.mutable import Place, Replaced
from unifreeze.view.leaf import key_data


def only_passed_along(replaced: Replaced, run_again: Callable[[], Replaced]) -> set[Place]:
    """Which of the `replaced` parameters are sure to have the values that they had.

    If those values are not known yet, the loss is traced once more, with `run_again`.
    """
    same: Callable[[Any, Any], bool] = _equal_values
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(replaced)):
        try:
            traced, shapes = jax.make_jaxpr(run_again, return_shape=True)()
        except jaxprs.NEEDS_VALUES:
            return set()
        found = origins(jaxprs.opened(traced)[0])
        replaced, same = jax.tree.structure(shapes).unflatten(found), Origin.__eq__
    return {
        place
        for place, (old, new) in replaced.items()
        if len(old) == len(new) and all(map(same, old, new))
    }


def _equal_values(old: Any, new: Any) -> bool:
    return np.array_equal(key_data(old), key_data(new))
