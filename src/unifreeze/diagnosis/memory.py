"""The memory of one training step on the halves, by the compiler's count."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import NamedSharding

from unifreeze.autodiff.arrays import split_arrays
from unifreeze.autodiff.on_parts import on_parts
from unifreeze.autodiff.shaped_call import ARRAYS_OR_SHAPES, ShapedCall
from unifreeze.backends import mutable
from unifreeze.backends.flat import flatten
from unifreeze.errors import SpecError, SpecWarning
from unifreeze.train.sharding import state_shardings


class Memory(NamedTuple):
    """In bytes, on one device."""

    frozen: int
    trained: int
    optimizer: int
    peak: int


def measured_later(call: ShapedCall, halves: tuple[Any, Any], tx: Any) -> Callable[[], Memory]:
    """A function that measures a step once, under the mesh that is set now."""
    mesh = None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()

    @functools.cache
    def measure() -> Memory:
        with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
            return _measured(call, halves, tx)

    return measure


def _measured(call: ShapedCall, halves: tuple[Any, Any], tx: Any) -> Memory:
    """Compiles a step that donates the trainable half and the optimizer's state.

    It returns its loss, as nearly all do. Without that, the compiler may need far less memory.
    """
    frozen_arrays, frozen_others = split_arrays(halves[1], ARRAYS_OR_SHAPES)
    trainable, frozen_arrays = _on_one_mesh((halves[0], frozen_arrays))
    on_halves = on_parts(functools.partial(_loss_and_results, call))

    def step(trainable: Any, state: Any, frozen_arrays: list[Any], arguments: list[Any]) -> Any:
        def loss(trainable: Any) -> Any:
            return on_halves(trainable, frozen_others.fill(frozen_arrays), arguments)

        (value, results), grads = jax.value_and_grad(loss, has_aux=True)(trainable)
        # Most optimizers ignore these. Line searches and schedules that watch the loss need them.
        extra = {"value": value, "grad": grads, "value_fn": lambda half: loss(half)[0]}
        updates, state = tx.update(grads, state, trainable, **extra)
        return optax.apply_updates(trainable, updates), state, (value, results)

    # What these would say has been said already, as a warning or as a problem.
    with warnings.catch_warnings(action="ignore", category=SpecWarning):
        state, placed = _first_state(tx, trainable)
        # An array that the step never reads takes its room on the device all the same.
        jitted = jax.jit(step, donate_argnums=(0, 1), keep_unused=True, out_shardings=placed)
        compiled = jitted.lower(trainable, state, frozen_arrays, call.arguments).compile()
    found = compiled.memory_analysis()
    if found is None:
        raise SpecError(f"the compiler for {jax.default_backend()} gives no figures for memory")
    results = found.output_size_in_bytes - found.alias_size_in_bytes
    peak = found.argument_size_in_bytes + results + found.temp_size_in_bytes
    return Memory(_bytes(frozen_arrays), _bytes(trainable), _bytes(state), peak)


def _loss_and_results(call: ShapedCall, model: Any, arguments: list[Any]) -> tuple[Any, list[Any]]:
    """The results are the auxiliary ones and the model's new state, but none of its parameters."""
    flat = flatten(model := mutable.detach(model))
    weights = {
        id(x) for x, leaf in zip(flat.values, flat.view.leaves, strict=True) if leaf.can_train
    }
    watch = mutable.Watch(model)
    loss, aux = call.run(model, arguments)
    arrays, _ = split_arrays((aux, mutable.without(*watch.changes())))
    return loss, [array for array in arrays if id(array) not in weights]


def _on_one_mesh(shapes: Any) -> Any:
    """If any array is on a mesh, the others have a copy on each of its devices."""
    named = [x.sharding for x in jax.tree.leaves(shapes) if isinstance(x.sharding, NamedSharding)]
    if not named:
        return shapes
    copied = NamedSharding(named[0].mesh, jax.P())
    return jax.tree.map(
        lambda x: x if isinstance(x.sharding, NamedSharding) else x.update(sharding=copied), shapes
    )


def _first_state(tx: Any, trainable: Any) -> tuple[Any, Any]:
    """The shapes of the optimizer's state, and the shardings of a step's results if it has any."""
    state = jax.eval_shape(tx.init, trainable)
    own = jax.tree.map(lambda array: array.sharding, trainable)
    if {type(x.sharding) for x in jax.tree.leaves(trainable)} != {NamedSharding}:
        return state, None
    shardings = state_shardings(tx, trainable)
    return jax.tree.map(lambda x, s: x.update(sharding=s), state, shardings), (own, shardings, None)


def _bytes(tree: Any) -> int:
    def on_one_device(array: Any) -> int:
        shape = array.sharding.shard_shape(array.shape) if array.sharding else array.shape
        return math.prod(shape) * jax.typeof(array).dtype.itemsize

    return sum(map(on_one_device, jax.tree.leaves(tree)))
