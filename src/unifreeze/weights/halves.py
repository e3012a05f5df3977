"""The halves of a partition as one model for a file, and back, with no master copy rounded."""

from dataclasses import replace
from typing import Any

import numpy as np

from unifreeze.planning.halves import Around, Halves, Pair, are_halves, refuse_frozen_half
from unifreeze.weights.values.devices import lazily, placed_by_layer
from unifreeze.weights.values.progress import Advance
from unifreeze.weights.values.sliced import put, taken
from unifreeze.weights.values.tiles import LazyArray, Surplus, filled_by


def whole_model(params: Any) -> Any:
    """`params`, or the model that it is the halves of."""
    if are_halves(params):
        return joined_lazily(Halves(*params))
    refuse_frozen_half(params, "the model, or the tuple (trainable, frozen)")
    return params


def joined_lazily(halves: Halves) -> Any:
    """The model, whose sliced arrays are put together in the wider dtype when they are read."""
    surplus = Surplus()

    def joined(pair: Pair) -> Any:
        if pair.trained is None:
            return pair.rest
        if (region := pair.region) is None:
            return pair.trained
        trained, array = (
            lazily(x, lambda: f"'{pair.path}'", x.dtype, _layer_axis(pair), surplus)
            for x in (pair.trained, pair.rest.array)
        )
        return put(region, trained, array, None)

    return halves.rebuild(map(joined, halves.pairs))


def split_like(halves: Halves, model: Any, advance: Advance) -> tuple[Any, Any]:
    """`model`, which is like `joined_lazily(halves)`, as halves of the same types."""

    def placed(array: LazyArray, like: Any, axis: int) -> Any:
        return placed_by_layer(_in_dtype(array, like.dtype), like, axis, advance)

    def split(pair: Pair, value: Any) -> Pair:
        if pair.trained is None:
            return pair._replace(rest=value)
        if not isinstance(around := pair.rest, Around):
            return pair._replace(trained=value)
        trained = placed(taken(around.region, value), pair.trained, 0)
        array = placed(value, around.array, _layer_axis(pair))
        return Pair(trained, replace(around, array=array), pair.keys)

    return halves.with_pairs(list(map(split, halves.pairs, halves.leaves_of(model))))


def _layer_axis(pair: Pair) -> int:
    around = pair.rest
    return around.guess.axis if around.guess else next(iter(around.region.cut_axes), 0)


def _in_dtype(array: LazyArray, dtype: Any) -> LazyArray:
    if array.dtype == dtype:
        return array
    return filled_by(array.read_into, array.shape, np.dtype(dtype), array.free_axes)
