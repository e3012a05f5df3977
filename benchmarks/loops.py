"""Training loops on two halves. Each runs unchanged on unifreeze's halves and on hand-made ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from recipes import ADAMW, Recipe

import unifreeze


class Halves(NamedTuple):
    trainable: Any
    frozen: Any
    loss: Callable
    """Of `(trainable, frozen, batch)`."""
    optimizer: Callable
    """Gives AdamW, inside `around=` if there is one."""


def ours(loss, params, spec, master=None, **options):
    shapes = jax.eval_shape(lambda: params)

    def optimizer(around=None):
        return unifreeze.optimizer(shapes, spec, ADAMW, around=around)

    halves = unifreeze.partition(params, spec, master=master, **options)
    return Halves(*halves, unifreeze.on_parts(loss), optimizer)


def by_hand(loss, halves, join):
    def of_halves(trained, frozen, batch):
        return loss(join(trained, frozen), batch)

    return Halves(*halves, of_halves, lambda around=lambda tx: tx: around(ADAMW))


def _loop(halves, batch, value_and_grad, tx=None, also=()):
    tx = tx or halves.optimizer()

    def step(trainable, state, batch, *held):
        value, grads = value_and_grad(trainable, *held, batch)
        updates, state = tx.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state, (value,)

    state = jax.eval_shape(tx.init, halves.trainable)
    if not isinstance(jax.tree.leaves(halves.trainable)[0], jax.ShapeDtypeStruct):
        state = tx.init(halves.trainable)
    return Recipe(step, halves.trainable, state, batch, (*also, halves.frozen))


def plain(halves, batch):
    return _loop(halves, batch, jax.value_and_grad(halves.loss))


def not_donated(halves, batch):
    return plain(halves, batch)._replace(donated=())


def microbatches(halves, batch):
    def value_and_grad(trainable, frozen, batch):
        def add(total, small):
            found = jax.value_and_grad(halves.loss)(trainable, frozen, small)
            return optax.tree.add_scale(total, 1 / 4, found), None

        smalls = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
        return jax.lax.scan(add, (0.0, optax.tree.zeros_like(trainable)), smalls)[0]

    return _loop(halves, batch, value_and_grad)


def multi_steps(halves, batch):
    tx = halves.optimizer(around=lambda tx: optax.MultiSteps(tx, 2))
    return _loop(halves, batch, jax.value_and_grad(halves.loss), tx)


def loss_scaled(halves, batch):
    tx, scale = halves.optimizer(), 2.0**15

    def step(trainable, state, batch, frozen):
        scaled = jax.value_and_grad(lambda t: scale * halves.loss(t, frozen, batch))(trainable)
        value, grads = optax.tree.scale(1 / scale, scaled)
        finite = jnp.stack([jnp.isfinite(grad).all() for grad in jax.tree.leaves(grads)]).all()
        updates, new_state = tx.update(grads, state, trainable)
        new = optax.apply_updates(trainable, updates), new_state
        return *optax.tree.where(finite, new, (trainable, state)), (value,)

    return Recipe(step, halves.trainable, tx.init(halves.trainable), batch, (halves.frozen,))


def dpo(halves, batch):
    """Half of the batch is preferred to the other. The reference shares the frozen half."""

    def margin(trainable, frozen, batch):
        chosen, rejected = zip(*(jnp.split(array, 2) for array in batch), strict=True)
        return halves.loss(trainable, frozen, rejected) - halves.loss(trainable, frozen, chosen)

    def loss(trainable, reference, frozen, batch):
        gain = margin(trainable, frozen, batch) - margin(reference, frozen, batch)
        return -jax.nn.log_sigmoid(gain)

    return _loop(halves, batch, jax.value_and_grad(loss), also=[halves.trainable])


def per_example(halves, batch):
    """Each example's gradient is clipped by itself, as in differentially private training."""

    def value_and_grad(trainable, frozen, batch):
        def clipped(example):
            one = jax.tree.map(lambda x: x[None], example)
            value, grads = jax.value_and_grad(halves.loss)(trainable, frozen, one)
            return value, optax.tree.scale(1 / jnp.maximum(optax.tree.norm(grads), 1), grads)

        return jax.tree.map(lambda x: x.mean(0), jax.vmap(clipped)(batch))

    return _loop(halves, batch, value_and_grad)
