"""AdamW on whole trees with unifreeze, and the usual recipes that it is compared with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from model import DEPTH, NEW_ROWS, join, loss, split

import unifreeze

LAST_TWO = "train @blocks[-2:], head"
ADAMW = optax.adamw(1e-4)
CLIP = optax.clip_by_global_norm(1.0)


class Recipe(NamedTuple):
    """`step(params, state, batch, *held)` gives `(params, state, metrics)`, the loss first."""

    step: Callable
    params: Any
    state: Any
    batch: Any
    held: tuple = ()
    """Weights that a step reads and does not return."""
    donated: tuple = (0, 1)


def _optax_loop(params, batch, tx, value_and_grad, log_norm=False, apply=optax.apply_updates):
    def step(params, state, batch):
        value, grads = value_and_grad(params, batch)
        updates, state = tx.update(grads, state, params)
        metrics = (value, optax.tree.norm(grads)) if log_norm else (value,)
        return apply(params, updates), state, metrics

    return Recipe(step, params, tx.init(params), batch)


def ours(params, batch, spec=LAST_TWO, clip=False, apply=optax.apply_updates):
    tx = unifreeze.optimizer(params, spec, ADAMW, before=CLIP if clip else None)
    return _optax_loop(params, batch, tx, unifreeze.value_and_grad(loss, spec), clip, apply)


def precomputed(params, batch, spec):
    trunk, rest = unifreeze.precompute(loss, params, spec)
    tx = unifreeze.optimizer(params, spec, ADAMW)
    return _optax_loop(params, trunk(batch), tx, unifreeze.value_and_grad(rest, spec))


def nothing_frozen(params, batch):
    return _optax_loop(params, batch, ADAMW, jax.value_and_grad(loss))


def _freeze(labels):
    return optax.multi_transform({True: ADAMW, False: optax.set_to_zero()}, labels)


def _last_two():
    return {"embed": False, "blocks": [i >= DEPTH - 2 for i in range(DEPTH)], "head": True}


def multi_transform(params, batch, clip=False):
    tx = optax.chain(CLIP, _freeze(_last_two())) if clip else _freeze(_last_two())
    return _optax_loop(params, batch, tx, jax.value_and_grad(loss), log_norm=clip)


def _masked(params, batch, labels, name, rows):
    """The last `rows` of the arrays under `name` train: the other updates are multiplied by 0."""

    def keep(update):
        trains = jnp.arange(len(update)) >= len(update) - rows
        return update * jnp.expand_dims(trains, range(1, update.ndim))

    mask = optax.stateless(lambda updates, _: updates | {name: jax.tree.map(keep, updates[name])})
    return _optax_loop(params, batch, optax.chain(_freeze(labels), mask), jax.value_and_grad(loss))


def masked_stack(params, batch):
    return _masked(params, batch, {"embed": False, "blocks": True, "head": True}, "blocks", 2)


def masked_rows(params, batch):
    return _masked(params, batch, {"embed": True, "head": False}, "embed", NEW_ROWS)


def by_hand(params, batch, unroll=False):
    """Two trees, of which the frozen one is passed in and never returned."""

    def step(trained, state, batch, frozen):
        value, grads = jax.value_and_grad(lambda t: loss(join(t, frozen), batch))(trained)
        updates, state = ADAMW.update(grads, state, trained)
        return optax.apply_updates(trained, updates), state, (value,)

    trained, frozen = split(params, unroll)
    return Recipe(step, trained, ADAMW.init(trained), batch, (frozen,))


def in_nnx(params, batch, by_hand):
    from flax import nnx

    class Node(nnx.Module):
        def __init__(self, tree):
            for name, value in tree.items():
                setattr(self, name, wrap(value))

    def wrap(value):
        if isinstance(value, list):
            return nnx.List(map(Node, value))
        return Node(value) if isinstance(value, dict) else nnx.Param(value)

    def model_loss(model, batch):
        tree = nnx.to_pure_dict(nnx.state(model))
        return loss(tree | {"blocks": [tree["blocks"][i] for i in range(DEPTH)]}, batch)

    def trains(path, _):
        return path[0] == "head" or (path[0] == "blocks" and path[1] >= DEPTH - 2)

    model = Node(params)
    if by_hand:
        optimizer = nnx.Optimizer(model, ADAMW, wrt=trains)
        value_and_grad = nnx.value_and_grad(model_loss, argnums=nnx.DiffState(0, trains))
    else:
        tx = unifreeze.optimizer(model, LAST_TWO, ADAMW)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        value_and_grad = unifreeze.value_and_grad(model_loss, LAST_TWO)

    def step(model, optimizer, batch):
        value, grads = value_and_grad(model, batch)
        optimizer.update(model, grads)
        return model, optimizer, (value,)

    return Recipe(step, model, optimizer, batch)


def in_equinox(params, batch, by_hand):
    import equinox as eqx

    class Model(eqx.Module):
        embed: dict
        blocks: list
        head: dict

    def model_loss(model, batch):
        return loss({"embed": model.embed, "blocks": model.blocks, "head": model.head}, batch)

    model = Model(**params)
    if not by_hand:
        tx = unifreeze.optimizer(model, LAST_TWO, ADAMW)
        return _optax_loop(model, batch, tx, unifreeze.value_and_grad(model_loss, LAST_TWO))
    trains = Model(**_last_two())

    def step(model, state, batch):
        trained, frozen = eqx.partition(model, trains)
        of_trained = eqx.filter_value_and_grad(lambda t: model_loss(eqx.combine(t, frozen), batch))
        value, grads = of_trained(trained)
        updates, state = ADAMW.update(grads, state, trained)
        return eqx.apply_updates(model, updates), state, (value,)

    return Recipe(step, model, ADAMW.init(eqx.filter(model, trains)), batch)
