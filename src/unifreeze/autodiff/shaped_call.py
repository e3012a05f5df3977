"""A call of a loss in which every array is only a shape, so that it can be traced at any time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding

from unifreeze.autodiff.arrays import is_array, split_arrays
from unifreeze.backends import mutable
from unifreeze.backends.flat import FlatModel

ARRAYS_OR_SHAPES = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class ShapedCall:
    """It keeps none of the arrays that it is given.

    Attributes:
        arrays: The shapes of the model's arrays, by the position of each leaf.
        model: The model with those shapes in it.
        arguments: The shapes of the arrays in `(args, kwargs)`.
        others: The rest of `(args, kwargs)`.
    """

    def __init__(
        self, fn: Callable[..., Any], flat: FlatModel, arguments: Any, has_aux: bool
    ) -> None:
        self.fn, self.has_aux = fn, has_aux
        self.arrays = {
            i: _shape_of(value)
            for i, (leaf, value) in enumerate(zip(flat.view.leaves, flat.values, strict=True))
            if is_array(value, ARRAYS_OR_SHAPES) or (leaf.can_train and np.isscalar(value))
        }
        self.model = replace(
            flat, values=[self.arrays.get(i, x) for i, x in enumerate(flat.values)]
        )
        arrays, self.others = split_arrays(arguments, ARRAYS_OR_SHAPES)
        self.arguments = list(map(_shape_of, arrays))

    def holding(self, arrays: Mapping[int, Any]) -> FlatModel:
        """The model with other arrays at some positions."""
        values = [arrays.get(i, value) for i, value in enumerate(self.model.values)]
        return replace(self.model, values=values)

    def run(self, model: Any, arguments: list[Any]) -> tuple[Any, Any]:
        """The loss and the auxiliary result. The call may change `model`, but no other argument."""
        args, kwargs = mutable.detach(self.others.fill(arguments))
        return loss_and_aux(self.fn(model, *args, **kwargs), self.has_aux)


def loss_and_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("with has_aux=True the function must return a pair, (loss, aux)")
    return tuple(result) if has_aux else (result, None)


def _shape_of(array: Any) -> Any:
    """A tracer stays, since its type may say more than a shape can, as inside `shard_map`."""
    if isinstance(array, jax.ShapeDtypeStruct | Tracer):
        return array
    aval, sharding = jax.typeof(array), getattr(array, "sharding", None)
    sharding = sharding if isinstance(sharding, NamedSharding) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
