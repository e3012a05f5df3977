"""Start a molecular potential from a base checkpoint, with some layers reset (Flax `TrainState`).

Every parameter is copied except those of the layers in `RESET_LAYERS`, at whatever depth they sit.
"""

import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import serialization
from flax.core import freeze
from flax.training.train_state import TrainState

import unifreeze

RESET_LAYERS = ["dense_2", "scale_shift"]
WIDTH = 8


class Readout(nn.Module):
    @nn.compact
    def __call__(self, x):
        for i in range(2):
            x = nn.silu(nn.Dense(WIDTH, name=f"dense_{i}")(x))
        return nn.Dense(WIDTH, name="dense_2")(x)


class Potential(nn.Module):
    """A molecule's energy: the sum over its atoms of a function of their descriptors."""

    @nn.compact
    def __call__(self, descriptors):
        x = Readout(name="readout")(nn.Dense(WIDTH, name="descriptor")(descriptors))
        return nn.Dense(1, name="scale_shift")(x).sum((-2, -1))


def make_state(seed):
    params = freeze(Potential().init(jax.random.key(seed), np.zeros((1, WIDTH), np.float32)))
    return TrainState.create(apply_fn=Potential().apply, params=params, tx=optax.adam(1e-2))


@jax.jit
def train_step(state, descriptors, energies):
    def loss_fn(params):
        return optax.squared_error(state.apply_fn(params, descriptors), energies).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(state, descriptors, energies, title):
    for _ in range(100):
        state, loss = train_step(state, descriptors, energies)
    print(f"{title}: loss {loss:.4f}")
    return state


def main():
    descriptors = np.random.default_rng(0).standard_normal((32, 5, WIDTH), np.float32)
    energies = np.tanh(descriptors).sum((1, 2))
    base = train(make_state(seed=0), descriptors, energies, "Base model")

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "base.msgpack")
        checkpoint.write_bytes(serialization.to_bytes(base))
        reset = [f"**.{layer}" for layer in RESET_LAYERS]
        state, report = unifreeze.transfer(checkpoint, make_state(seed=1), reset=reset)
    print(report)

    train(state, descriptors, 0.5 * energies - 1, "New level of theory")
    return base, state


if __name__ == "__main__":
    main()
