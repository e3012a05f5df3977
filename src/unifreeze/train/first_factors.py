"""The values that the factors of adapters start with.

They are drawn as PEFT draws them. Each matrix has a key of its own, which depends only on where it
stands in the model, so it is the same under any spec and in any framework, stacked or listed.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding

from unifreeze.errors import SpecError
from unifreeze.planning.adapters import Adapter
from unifreeze.planning.factors import factor_shardings
from unifreeze.planning.matrices import Matrix
from unifreeze.planning.plan import Plan
from unifreeze.regions.intervals import positions
from unifreeze.view.leaf import is_key
from unifreeze.view.node import Node, holding_parameters, number


class FirstFactors:
    """Makes those of one plan. Without a `key` it can make only their shapes."""

    def __init__(self, plan: Plan, key: Any) -> None:
        is_raw = getattr(key, "shape", None) == (2,) and key.dtype == np.uint32
        if key is not None and not (is_raw or (is_key(key) and key.shape == ())):
            raise SpecError(f"key must be one PRNG key, such as jax.random.key(0), not {key!r}")
        self._plan, self._key = plan, key
        self._members = functools.cache(_members)

    def of(self, i: int, array: Any, dtype: Any) -> dict[str, Any]:
        """The factors of leaf `i` by their names, placed on the devices as its `array` is."""
        adapters, found = self._plan.adapters[i], {}
        if self._key is None and not isinstance(array, jax.ShapeDtypeStruct):
            raise SpecError(
                f"'{self._plan.view.path(i)}' gets an adapter, which starts at random: pass "
                "partition(params, spec, key=jax.random.key(0))"
            )
        for adapter in adapters.each:
            shapes = adapters.factor_shapes(adapter)
            if self._key is None:
                pair = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
            else:
                places = self._places_of(i, adapter, adapters.matrix)
                pair = _drawn(self._key, places, shapes, adapters.matrix.is_table, dtype)
            found.update(
                zip(adapter.names, _placed(pair, array, adapter, adapters.matrix), strict=True)
            )
        return found

    def _places_of(self, i: int, adapter: Adapter, matrix: Matrix) -> np.ndarray:
        [box] = adapter.region.boxes
        places = self._places[i]
        if matrix.layers != self._plan.matrices.likeliest(self._plan.view.node(i)).layers:
            # The spec has overruled the reading by which all the matrices were counted.
            layers = [adapter.region.shape[axis] for axis in matrix.layers]
            first = places.reshape(-1, places.shape[-1])[0]
            rows = [(*first, *layer) for layer in np.ndindex(*layers)]
            places = np.array(rows, np.uint32).reshape(*layers, -1)
        return places[np.ix_(*(positions(box[axis]) for axis in matrix.layers))]

    @functools.cached_property
    def _places(self) -> dict[int, np.ndarray]:
        """For each leaf with matrices, a row of numbers for each matrix in it, which no other has.

        A row has the numbers of the blocks and experts that hold the matrix, and then its place
        among all the matrices with those numbers, adapted or not.
        """
        plan, seen, found = self._plan, Counter[tuple[int, ...]](), {}
        view, matrices = plan.view, plan.matrices
        nodes = {i: view.node(i) for i in view.ordered if matrices.could_be_one(view.node(i))}
        for i in sorted(nodes, key=lambda i: not matrices.is_one(nodes[i])):
            matrix, rows = matrices.likeliest(nodes[i]), []
            for numbers in self._numbers(nodes[i], matrix):
                rows.append((len(numbers), *numbers, seen[numbers]))
                seen[numbers] += 1
            layers = (view.leaves[i].shape[axis] for axis in matrix.layers)
            found[i] = np.array(rows, np.uint32).reshape(*layers, -1)
        return found

    def _numbers(self, node: Node, matrix: Matrix) -> Iterator[tuple[int, ...]]:
        """For each matrix of a leaf, its positions in lists and in stacks, the outermost first."""
        shape, lineage = self._plan.view.leaf(node).shape, node.lineage()
        listed = [
            (depth, members[numbered[1]])
            for depth, (parent, child) in enumerate(itertools.pairwise(lineage), 1)
            if (numbered := number(child.name))
            and len(members := self._members(parent, numbered[0])) > 1
        ]
        depths = {
            stack.axis % len(shape): len(stack.node.lineage()) - 1
            for stack in self._plan.matrices.stacks(node)
        }
        # Experts that no stack accounts for lie between the array and the module that holds it.
        stacked = [depths.get(axis, len(lineage) - 1.5) for axis in matrix.layers]
        for layer in np.ndindex(*(shape[axis] for axis in matrix.layers)):
            found = sorted([*listed, *zip(stacked, layer, strict=True)], key=lambda pair: pair[0])
            yield tuple(position for _, position in found)


def _members(parent: Node, stem: str) -> dict[int, int]:
    """The position of each number in a family, counting only members that hold parameters."""
    return {count: i for i, count in enumerate(holding_parameters(parent.families[stem]))}


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _drawn(key: Any, places: Any, shapes: Any, is_table: bool, dtype: Any) -> list[Any]:
    """A table's `b` is normal. Any other `a` is uniform within `inputs ** -0.5`. The rest is 0."""
    of_a, of_b = shapes

    def draw(place: Any) -> Any:
        own = functools.reduce(jax.random.fold_in, place, key)
        if is_table:
            return jax.random.normal(own, of_b[-2:], jnp.float32)
        bound = of_a[-2] ** -0.5
        return jax.random.uniform(own, of_a[-2:], jnp.float32, -bound, bound)

    # Under `vmap` some kinds of key would give a layer other numbers beside other layers.
    drawn = jax.lax.map(draw, places.reshape(-1, places.shape[-1])).astype(dtype)
    if is_table:
        return [jnp.zeros(of_a, dtype), drawn.reshape(of_b)]
    return [drawn.reshape(of_a), jnp.zeros(of_b, dtype)]


def _placed(pair: list[Any], array: Any, adapter: Adapter, matrix: Matrix) -> list[Any]:
    is_traced = isinstance(array, Tracer)
    sharding = jax.typeof(array).sharding if is_traced else getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        is_pinned = isinstance(array, jax.Array) and array.committed
        return jax.device_put(pair, sharding) if is_pinned else pair
    shardings = factor_shardings(sharding, adapter.region, matrix)
    if isinstance(pair[0], jax.ShapeDtypeStruct):
        return [x.update(sharding=own) for x, own in zip(pair, shardings, strict=True)]
    if isinstance(sharding.mesh, Mesh):
        return jax.device_put(pair, shardings)
    return jax.sharding.reshard(pair, shardings) if is_traced and any(sharding.spec) else pair
