"""A model as `precompute` traces a loss on it."""

import operator
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from unifreeze.autodiff import frozen, unread
from unifreeze.autodiff.arrays import WithoutArrays, split_arrays
from unifreeze.autodiff.closures import trace_for_later
from unifreeze.autodiff.digests import digest
from unifreeze.autodiff.scanned_axes import check_layer_axes
from unifreeze.autodiff.stored import ARRAYS, Signature, types_of
from unifreeze.autodiff.trunk import Split, split
from unifreeze.autodiff.writes import only_passed_along
from unifreeze.backends import mutable
from unifreeze.backends.flat import FlatModel
from unifreeze.planning.guessed_layers import guessed_layers
from unifreeze.planning.plan import Plan, bind


class TracedModel:
    """A model as the arrays that are traced, and the way back."""

    def __init__(self, flat: FlatModel, plan: Plan) -> None:
        self._flat, self._plan = flat, plan
        self._positions = [
            i for i, value in enumerate(flat.values) if plan.pieces[i] or isinstance(value, ARRAYS)
        ]
        self.arrays = [flat.values[i] for i in self._positions]
        self.regions = [plan.trained[i] for i in self._positions]
        self._state = [k for k, i in enumerate(self._positions) if not plan.pieces[i]]

    def path(self, position: int) -> str:
        return self._plan.view.path(self._positions[position])

    def without_gradient(self) -> list[Any]:
        arrays = [frozen.guarded(self._flat.values[i], self._plan, i) for i in self._positions]
        return lax.stop_gradient(arrays)

    def digests(self, parts: Split) -> tuple[str | None, ...]:
        """Of all that the trunk reads besides the batch: the model's arrays, then constants."""
        own = (digest(self.arrays[i], self.regions[i]) for i in parts.read_by_trunk)
        return (*own, *parts.trunk_constants())

    def split(
        self, fn: Callable[..., Any], batch: Signature, fresh: Signature
    ) -> tuple[Split, WithoutArrays]:
        """`fn` split, and the shape of its result and of the state that it changes in place."""
        result_trees, written = [], []

        def run(arrays: list[Any], batch_arrays: list[Any], fresh_arrays: list[Any]) -> Any:
            params = self._flat.replaced(dict(zip(self._positions, arrays, strict=True)))
            kwargs = fresh.others.fill(fresh_arrays)
            watch = mutable.Watch((params, kwargs))
            result = fn(params, *unread.with_stand_ins(batch.others).fill(batch_arrays), **kwargs)
            return result, *watch.changes()

        def on_arrays(arrays: list[Any], *other_arrays: list[Any]) -> Any:
            result, changes, replaced = run(arrays, *other_arrays)
            unchanged = only_passed_along(replaced, lambda: run(arrays, *other_arrays)[-1])
            old = {id(x) for place in replaced.keys() - unchanged for x in replaced[place][0]}
            written.extend(i for i, array in enumerate(arrays) if id(array) in old)
            results, others = split_arrays((result, mutable.without(changes, unchanged)))
            result_trees.append(others)
            return results

        types = list(map(list, (types_of(self.arrays), batch.types, fresh.types)))
        trained = [i for i, region in enumerate(self.regions) if region is not None]
        first_fresh = len(self.arrays) + len(batch.types)
        varying = [*trained, *range(first_fresh, first_fresh + len(fresh.types))]
        traced = trace_for_later(on_arrays, types, varying)
        check_layer_axes(guessed_layers(self._plan), traced, self._positions)
        return split(traced, types, self.regions, self._state, written), result_trees[0]


class LatestModel:
    """A model that may change in place. Reading one is slow, so it is read only if it has."""

    def __init__(self, params: Any, plan: Plan, backend: str | None) -> None:
        self._params, self._plan, self._backend = params, plan, backend
        self._last: tuple[TracedModel, Any, list[Any]] | None = None

    def read(self) -> tuple[TracedModel, Any]:
        """The model as it is now, and its structure as a pytree."""
        leaves, structure = jax.tree.flatten(self._params)
        if self._last is not None:
            model, old_structure, old_leaves = self._last
            if structure == old_structure and all(map(operator.is_, leaves, old_leaves)):
                return model, structure
        model = TracedModel(*bind(self._params, self._plan, self._backend, takes_lora=True))
        # A container that is no pytree can change its arrays and still be the same leaf.
        shows_all = set(map(id, model.arrays)) <= set(map(id, leaves))
        self._last = (model, structure, leaves) if shows_all else None
        return model, structure
