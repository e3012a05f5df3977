"""Freeze part of a Haiku model in the middle of a run, and unfreeze it again, through checkpoints.

The parameter tree is the same whatever is frozen, so any run opens any other's checkpoint.
`carry_state` converts the optimizer state, which the frozen run keeps only for what it trains.
"""

import tempfile
from pathlib import Path

import haiku as hk
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import unifreeze

SPEC = "freeze encoder"
ADAM = optax.adam(1e-2)
STEPS = 30

X = np.random.default_rng(0).standard_normal((32, 8), np.float32)
Y = np.sin(X)


@hk.without_apply_rng
@hk.transform
def net(x):
    x = hk.nets.MLP([8, 8], activation=jax.nn.tanh, activate_final=True, name="encoder")(x)
    return hk.Linear(8, name="head")(x)


def loss_fn(params):
    return optax.squared_error(net.apply(params, X), Y).mean()


def train(params, state, tx, value_and_grad, title):
    @jax.jit
    def step(params, state):
        loss, grads = value_and_grad(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    for _ in range(STEPS):
        params, state, loss = step(params, state)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    print(f"{title}: loss {loss:.4f}, optimizer state {size:,} bytes\n")
    return params, state


def save_and_load(path, params, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, (params, state))
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, (params, state))


def main():
    params = net.init(jax.random.key(0), X)
    frozen_tx = unifreeze.optimizer(params, SPEC, ADAM)

    with tempfile.TemporaryDirectory() as folder:
        run = train(params, ADAM.init(params), ADAM, jax.value_and_grad(loss_fn), "Plain optax")
        params, state = save_and_load(Path(folder, "plain"), *run)

        # `None` stands for a plain optax run. The head keeps its moments and its step count.
        state, report = unifreeze.carry_state(state, frozen_tx.init(params), params, None, SPEC)
        print(report)
        run = train(params, state, frozen_tx, unifreeze.value_and_grad(loss_fn, SPEC), "Frozen")
        params, state = save_and_load(Path(folder, "frozen"), *run)

    # Plain Adam has one step count for all. The encoder's moments start again from zero, and an
    # old count would make its first steps several times too large.
    state, report = unifreeze.carry_state(state, ADAM.init(params), params, SPEC, None, count=0)
    print(report)
    return train(params, state, ADAM, jax.value_and_grad(loss_fn), "Plain optax again")


if __name__ == "__main__":
    main()
