"""A model of 1,000 tiny arrays in each framework, so that a step is all the host's work.

Each function gives, by name, calls that take one step and return its loss. A step is under the
framework's own `jit`, and donates what it replaces.
"""

from functools import partial

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from recipes import ADAMW

import unifreeze

LAYERS, TRAINED, WIDTH = 500, 50, 4
SPEC = f"train @blocks[-{TRAINED}:]"
KEY = jax.random.key(0)


def _batch():
    return jnp.asarray(np.random.default_rng(0).standard_normal((2, WIDTH), np.float32))


def _through(layers, x):
    for layer in layers:
        x = x + 0.01 * jnp.tanh(layer(x))
    return jnp.mean(x**2)


def _repeat(step, *carried):
    """`step(*carried)` gives the next `carried`, and then the loss."""
    carried = jax.tree.map(jnp.array, carried)

    def call():
        nonlocal carried
        *carried, value = step(*carried)
        return value

    return call


def _update(tx, value_and_grad, params, state, *rest, apply=optax.apply_updates):
    value, grads = value_and_grad(params, *rest)
    updates, state = tx.update(grads, state, params)
    return apply(params, updates), state, value


def _optax_loop(tx, value_and_grad, params, *held):
    step = jax.jit(partial(_update, tx, value_and_grad), donate_argnums=(0, 1))
    return _repeat(lambda params, state: step(params, state, *held), params, tx.init(params))


def _ours(model, loss, whole, halves=_optax_loop):
    calls, (trainable, frozen) = {}, unifreeze.partition(model, SPEC)
    for compact, suffix in ((False, ""), (True, ", compact")):
        tx = unifreeze.optimizer(model, SPEC, ADAMW, compact=compact)
        calls[f"unifreeze, whole trees{suffix}"] = whole(tx, unifreeze.value_and_grad(loss, SPEC))
        of_halves = jax.value_and_grad(unifreeze.on_parts(loss))
        calls[f"unifreeze, halves{suffix}"] = halves(tx, of_halves, trainable, frozen, _batch())
    return calls


def _on_dicts(params, loss):
    def whole(tx, value_and_grad):
        return _optax_loop(tx, value_and_grad, params, _batch())

    labels = {name: int(name.rpartition("_")[2]) >= LAYERS - TRAINED for name in params}
    tx = optax.multi_transform({True: ADAMW, False: optax.set_to_zero()}, labels)
    halves = [{k: v for k, v in params.items() if labels[k] == trains} for trains in (True, False)]
    of_halves = jax.value_and_grad(lambda trained, frozen, x: loss(trained | frozen, x))
    return _ours(params, loss, whole) | {
        "multi_transform": whole(tx, jax.value_and_grad(loss)),
        "halves by hand": _optax_loop(ADAMW, of_halves, *halves, _batch()),
    }


def in_haiku():
    def forward(x):
        return _through([hk.Linear(WIDTH, name=f"layer_{i}") for i in range(LAYERS)], x)

    model = hk.without_apply_rng(hk.transform(forward))
    return _on_dicts(model.init(KEY, _batch()), model.apply)


def in_linen():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return _through([nn.Dense(WIDTH) for _ in range(LAYERS)], x)

    params = Model().init(KEY, _batch())["params"]
    return _on_dicts(params, lambda params, x: Model().apply({"params": params}, x))


def in_nnx():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List(nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(LAYERS))

    def loss(model, x):
        return _through(model.layers, x)

    def whole(tx, value_and_grad, wrt=nnx.Param):
        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer, x):
            value, grads = value_and_grad(model, x)
            optimizer.update(model, grads)
            return value

        model = Model(nnx.Rngs(0))
        return partial(step, model, nnx.Optimizer(model, tx, wrt=wrt), _batch())

    def trains(path, _):
        return path[1] >= LAYERS - TRAINED

    own = whole(ADAMW, nnx.value_and_grad(loss, argnums=nnx.DiffState(0, trains)), trains)
    return _ours(Model(nnx.Rngs(0)), loss, whole) | {"nnx.DiffState": own}


def in_equinox():
    class Model(eqx.Module):
        layers: list

    def loss(model, x):
        return _through(map(jax.vmap, model.layers), x)

    def loop(update, params, state, *held):
        step = eqx.filter_jit(lambda held, *own: update(*own, *held), donate="all-except-first")
        return _repeat(partial(step, held), params, state)

    def optax_loop(tx, value_and_grad, params, *held):
        update = partial(_update, tx, value_and_grad, apply=eqx.apply_updates)
        return loop(update, params, tx.init(params), *held)

    def own(model, state, x):
        trained, frozen = eqx.partition(model, trains)
        value, grads = eqx.filter_value_and_grad(lambda t: loss(eqx.combine(t, frozen), x))(trained)
        updates, state = ADAMW.update(grads, state, trained)
        return eqx.apply_updates(model, updates), state, value

    model = Model([eqx.nn.Linear(WIDTH, WIDTH, key=key) for key in jax.random.split(KEY, LAYERS)])
    trains = Model([i >= LAYERS - TRAINED for i in range(LAYERS)])
    halves = eqx.partition(model, trains)
    of_halves = eqx.filter_value_and_grad(lambda t, frozen, x: loss(eqx.combine(t, frozen), x))
    return _ours(model, loss, lambda *how: optax_loop(*how, model, _batch()), optax_loop) | {
        "eqx.partition": loop(own, model, ADAMW.init(halves[0]), _batch()),
        "halves by hand": optax_loop(ADAMW, of_halves, *halves, _batch()),
    }
