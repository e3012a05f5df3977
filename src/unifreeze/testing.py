"""The checks that every backend should pass, for the authors of backends."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from unifreeze.autodiff.gradients import grad
from unifreeze.backends.flat import FlatModel, flatten
from unifreeze.backends.registry import ActiveBackends
from unifreeze.planning.masks import mask, paths
from unifreeze.spec.syntax import Name
from unifreeze.train.optimizer import optimizer
from unifreeze.train.partition import combine, partition
from unifreeze.train.updates import apply_updates
from unifreeze.view.leaf import LeafType

__all__ = ["check_backend"]


def check_backend(model: Any, *, parameters: Collection[str], backend: str | None = None) -> None:
    """Check that unifreeze handles `model` rightly, and raise `AssertionError` if not.

    It reads and rebuilds the model, masks and partitions it, and takes a gradient and an optimizer
    step with one parameter trained, comparing each result with one worked out by hand.

    Args:
        model: A small model with at least two parameters. Include state and shared parameters if
            the container can hold them. It is not changed.
        parameters: The common paths that its trainable parameters should have, all of them.
            A shared one is listed once, under its entry's path.
        backend: The name of the backend that should read them.
    """
    flat = flatten(model)
    view = flat.view
    found = {view.path(i): i for i, x in enumerate(view.leaves) if x.type is LeafType.PARAMETER}
    _require(
        set(found) == set(parameters),
        f"the parameters are not those given. Missing: {sorted(set(parameters) - set(found))}; "
        f"unexpected: {sorted(set(found) - set(parameters))}; all paths: {paths(model)}",
    )
    _require(len(found) > 1, "the checks need a model with at least two parameters")
    readers = {view.leaves[i].backend for i in found.values()}
    _require(backend is None or backend in readers, f"it was read by {sorted(readers)}")
    before = [_bits(value) for value in flat.values]

    _same(flat, flatten(model), before, "reading the model twice")
    rebuilt = flat.rebuild(flat.values)
    _require(type(rebuilt) is type(model), f"rebuild gives a {type(rebuilt).__name__}")
    _require(
        rebuilt is not model or not ActiveBackends().claims(model), "rebuild gives no new container"
    )
    _same(flat, flatten(rebuilt), before, "rebuilding the model")
    for path in (min(found), max(found)):
        spec = "train " + ".".join(str(Name.literal(s)) for s in view.node(found[path]).path)
        flags = flatten(mask(model, spec)).values
        _require(
            [i for i, flag in enumerate(flags) if flag] == [found[path]],
            f"the mask for {spec!r} is wrong: does rebuild take its values in the entries' order?",
        )
        trainable, frozen = partition(model, spec)
        _require(len(jax.tree.leaves(trainable)) == 1, f"partition by {spec!r} is not one array")
        _same(flat, flatten(combine(trainable, frozen)), before, "partition and combine")
        _check_step(model, flat, spec, found[path], found.values())
    _same(flat, flatten(model), before, "the original, after everything else")


def _check_step(
    model: Any, flat: FlatModel, spec: str, live: int, parameters: Collection[int]
) -> None:
    def loss(model: Any) -> Any:
        values = flatten(model).values
        return sum(jnp.sum(values[i]) for i in parameters)

    tx = optimizer(model, spec, optax.sgd(1.0, momentum=0.5))
    state = tx.init(model)
    _require(len(jax.tree.leaves(state)) == 1, f"the state for {spec!r} is not one array")
    updates, _ = tx.update(grad(loss, spec)(model), state, model)
    expected = [_bits(value) for value in flat.values]
    expected[live] = _bits(jnp.asarray(flat.values[live]) - 1)
    _same(flat, flatten(apply_updates(model, updates)), expected, f"a step under {spec!r}")


def _same(flat: FlatModel, other: FlatModel, expected: list[Any], action: str) -> None:
    shapes = [[(x.address, x.shape, x.type) for x in f.view.leaves] for f in (flat, other)]
    _require(shapes[0] == shapes[1], f"{action} changes the leaves: {shapes[0]} to {shapes[1]}")
    for i, value in enumerate(other.values):
        _require(_bits(value) == expected[i], f"{action} gives a wrong '{flat.view.path(i)}'")


def _bits(value: Any) -> Any:
    if not hasattr(value, "dtype"):
        return value
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(jnp.asarray(value)).tobytes()


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)
