"""The halves of a partition as one model for a file, and back, with no master copy rounded."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from unifreeze.errors import SpecError
from unifreeze.planning.halves import Around, Halves, Pair
from unifreeze.weights.copy import placed_like
from unifreeze.weights.model import on_host


def joined_on_host(halves: Halves) -> Any:
    """The model, whose sliced arrays are put together on the host in the wider dtype."""

    def joined(pair: Pair) -> Any:
        if pair.trained is None:
            return pair.rest
        if (region := pair.region) is None:
            return pair.trained
        return region.put_on_host(_read(pair, pair.rest.array), _read(pair, pair.trained))

    return halves.rebuild(map(joined, halves.pairs))


def split_like(halves: Halves, model: Any) -> tuple[Any, Any]:
    """`model`, which is like `joined_on_host(halves)`, as halves of the same types."""

    def split(pair: Pair, value: Any) -> Pair:
        if pair.trained is None:
            return pair._replace(rest=value)
        if not isinstance(around := pair.rest, Around):
            return pair._replace(trained=value)
        trained = around.region.take_on_host(value).astype(pair.trained.dtype)
        array = placed_like(value.astype(around.array.dtype), around.array)
        return Pair(placed_like(trained, pair.trained), replace(around, array=array), pair.keys)

    return halves.with_pairs(list(map(split, halves.pairs, halves.leaves_of(model))))


def _read(pair: Pair, array: Any) -> np.ndarray:
    if isinstance(array, jax.ShapeDtypeStruct):
        raise SpecError(f"'{pair.path}' is a shape without values")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise SpecError(f"'{pair.path}' was donated and is gone")
    return on_host(array)
