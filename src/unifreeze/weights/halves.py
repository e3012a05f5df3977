"""The halves of a partition as one model, whose arrays are put together only when they are read."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze.planning.adapters import SLICE
from unifreeze.planning.eight_bits import EightBits
from unifreeze.planning.factors import Factors
from unifreeze.planning.halves import (
    Adapted,
    Around,
    Halves,
    Pair,
    are_halves,
    refuse_frozen_half,
)
from unifreeze.weights.eight_bits import rounded_like, widened
from unifreeze.weights.factors import update_of, with_update
from unifreeze.weights.model import Model
from unifreeze.weights.values.devices import has_values, lazily, placed_by_layer
from unifreeze.weights.values.progress import Advance
from unifreeze.weights.values.sliced import put, taken
from unifreeze.weights.values.tiles import LazyArray, Surplus, in_chunks, in_memory


def whole_model(params: Any) -> Any:
    """`params`, or the model that it is the halves of, with any adapters merged."""
    if are_halves(params):
        return joined_lazily(Halves(*params))
    refuse_frozen_half(params, "the model, or the tuple (trainable, frozen)")
    return params


def joined_lazily(halves: Halves) -> Any:
    """The model. An adapted array has the model's dtype, and any other that of its master copy."""
    surplus = Surplus()

    def joined(pair: Pair) -> Any:
        if pair.is_adapted:
            return merged(pair, pair.dtype, surplus)
        if pair.region is not None or isinstance(pair.base, EightBits):
            return unmerged(pair, _layer_axis(pair), surplus)
        return pair.rest if pair.trained is None else pair.trained

    return halves.rebuild(map(joined, halves.pairs))


def unmerged(pair: Pair, axis: int | None, surplus: Surplus) -> LazyArray:
    """The array without its adapters, and with no master copy rounded. It has layers on `axis`."""
    plain = pair.without_adapters()

    def opened(x: Any) -> LazyArray:
        return lazily(x, lambda: f"'{pair.path}'", _dtype(x), axis, surplus)

    if (base := plain.base) is None:
        return opened(plain.trained)
    is_rounded = isinstance(base, EightBits)
    array = widened(base, opened(base.values), opened(base.scale)) if is_rounded else opened(base)
    return array if plain.region is None else put(plain.region, opened(plain.trained), array, None)


def merged(pair: Pair, dtype: Any, surplus: Surplus) -> LazyArray:
    """An adapted array with its adapters added, in `dtype`."""
    update = update_of(factors_of(pair), pair.rest.adapters.matrix)
    return with_update(unmerged(pair, _layer_axis(pair), surplus), update, dtype)


def factors_of(pair: Pair) -> list[Factors]:
    """Its factors as `LazyArray`s. They are small, so each comes to the host whole, and once."""

    def opened(x: Any) -> LazyArray:
        array = lazily(x, lambda: f"a factor of '{pair.path}'", x.dtype, None, Surplus())
        values = functools.cache(lambda: in_memory(array.read()))
        return replace(array, load=lambda tile: values().read(tile), free_axes=range(x.ndim))

    return [Factors(adapter, opened(a), opened(b)) for adapter, a, b in pair.factors()]


class ModelOrHalves(Model):
    """A model, or the one that halves stand for, without its adapters. It rebuilds as it came."""

    pairs: dict[int, Pair]
    """Of halves, the parts that train or are in 8 bits."""

    def __init__(
        self, tree: Any, backend: str | None, what: str, keeps_master: bool = True
    ) -> None:
        """If it `keeps_master`, an array with a master copy has that dtype, and not the model's."""
        self.halves = Halves(*tree) if are_halves(tree) else None
        pairs = self.halves.pairs if self.halves else []
        shapes = {
            k: _shape(pair, keeps_master)
            for k, pair in enumerate(pairs)
            if pair.trained is not None or isinstance(pair.base, EightBits)
        }
        if self.halves:
            tree = self.halves.rebuild(shapes.get(k, pair.rest) for k, pair in enumerate(pairs))
        else:
            tree = whole_model(tree)
        super().__init__(tree, backend, what)
        places, surplus = {id(shape): k for k, shape in shapes.items()}, Surplus()
        self._places = {j: places[id(x)] for j, x in enumerate(self.values) if id(x) in places}
        self.pairs = {j: pairs[k] for j, k in self._places.items()}
        for j, pair in self.pairs.items():
            array = unmerged(pair, self.parts[j].layer_axis, surplus)
            self.values[j] = in_dtype(array, jnp.dtype(self.parts[j].dtype))

    @functools.cached_property
    def rounded(self) -> dict[int, EightBits]:
        """The parts that are in 8 bits."""
        return {j: x.base for j, x in self.pairs.items() if isinstance(x.base, EightBits)}

    def has_value(self, i: int) -> bool:
        if i not in self.pairs:
            return super().has_value(i)
        plain = self.pairs[i].without_adapters()
        return all(map(has_values, jax.tree.leaves((plain.trained, plain.base))))

    def placed(self, j: int, array: LazyArray, axis: int | None, advance: Advance) -> Any:
        """What `rebuild` takes for part `j` to have these values, whose layers are on `axis`."""
        if (pair := self.pairs.get(j)) is None:
            return placed_by_layer(array, self.values[j], axis, advance)
        if (base := pair.base) is None:
            return pair._replace(trained=_placed(array, pair.trained, axis, advance))
        if isinstance(base, EightBits):
            base = rounded_like(array, base, pair.without_adapters().region, advance)
        else:
            base = _placed(array, base, axis, advance)
        is_inside = isinstance(pair.rest, Around | Adapted)
        rest = replace(pair.rest, array=base) if is_inside else base
        return with_slice_of(array, pair._replace(rest=rest))

    def rebuild(self, changed: dict[int, Any]) -> Any:
        model = super().rebuild({j: x for j, x in changed.items() if j not in self.pairs})
        if self.halves is None:
            return model
        pairs = [Pair(None, value, ()) for value in self.halves.leaves_of(model)]
        for j, k in self._places.items():
            pairs[k] = changed.get(j, self.pairs[j])
        return self.halves.with_pairs(pairs)


def with_slice_of(array: LazyArray, pair: Pair) -> Pair:
    """`pair`, in which the slice that trains, if there is one, has the values of `array`."""
    plain = pair.without_adapters()
    if plain.region is None:
        return pair
    values = _placed(taken(plain.region, array), plain.trained, 0, lambda _: None)
    return pair._replace(trained={**pair.trained, SLICE: values} if pair.is_adapted else values)


def in_dtype(array: LazyArray, dtype: Any) -> LazyArray:
    """The same values, cast. They are read in their own dtype first, so that they round to it."""
    if array.dtype == dtype:
        return array
    return in_chunks(lambda x: array.read(x).astype(dtype), array.shape, dtype, array.free_axes)


def _placed(array: LazyArray, like: Any, axis: int | None, advance: Advance) -> Any:
    return placed_by_layer(in_dtype(array, _dtype(like)), like, axis, advance)


def _shape(pair: Pair, keeps_master: bool) -> jax.ShapeDtypeStruct:
    plain = pair.without_adapters()
    base = plain.base.like() if isinstance(plain.base, EightBits) else plain.base
    arrays = [x for x in (base, plain.trained) if x is not None]
    dtype = functools.reduce(jnp.promote_types, map(_dtype, arrays))
    is_rounded = pair.has_master and not keeps_master
    return jax.ShapeDtypeStruct(np.shape(arrays[0]), pair.dtype if is_rounded else dtype)


def _dtype(array: Any) -> np.dtype:
    return array.dtype if hasattr(array, "dtype") else jnp.result_type(array)


def _layer_axis(pair: Pair) -> int | None:
    if isinstance(pair.base, EightBits):
        return pair.base.hashing.stack
    if pair.is_adapted:
        return next(iter(pair.rest.adapters.matrix.layers), None)
    around = pair.rest
    return around.guess.axis if around.guess else next(iter(around.region.cut_axes), 0)
