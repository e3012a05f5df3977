"""Different optimizers for the parts of an Equinox module: SGD for one matrix, Adam for the rest.

With `optax.multi_transform` this fails, because a tree of labels shaped like a module is callable
and optax calls it. Here the module goes in whole, activation functions and all.
"""

import equinox as eqx
import jax
import numpy as np
import optax

import unifreeze

SPEC = "train **; train layers[-1].weight as last"
OPTIMIZERS = {"train": optax.adam(1e-2), "last": optax.sgd(1e-1)}

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(16, 2)
Y = np.sin(3 * X)


def make_mlp():
    return eqx.nn.MLP(2, 2, width_size=16, depth=1, activation=jax.nn.tanh, key=jax.random.key(0))


def loss_fn(mlp):
    return optax.squared_error(jax.vmap(mlp)(X), Y).mean()


def train(mlp, steps):
    tx = unifreeze.optimizer(mlp, SPEC, OPTIMIZERS)

    @eqx.filter_jit
    def step(mlp, state):
        updates, state = tx.update(eqx.filter_grad(loss_fn)(mlp), state, mlp)
        return eqx.apply_updates(mlp, updates), state

    state = tx.init(mlp)
    for _ in range(steps):
        mlp, state = step(mlp, state)
    return mlp


def main():
    mlp = make_mlp()
    print(unifreeze.summary(mlp, SPEC))
    print(f"Loss: {loss_fn(mlp):.4f} before, {loss_fn(train(mlp, 300)):.4f} after")


if __name__ == "__main__":
    main()
