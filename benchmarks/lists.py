"""Times what a list of 10,000 scattered token ids costs, beside a slice of as many rows."""

import random
import time

import jax
import jax.numpy as jnp
import optax

import unifreeze

ROWS, TRAINED = 128_000, 10_000


def loss(params, tokens):
    table = params["embed"]["embedding"]
    return jnp.mean((table[tokens] @ table.T) ** 2)


def seconds(params, brackets):
    """How long the spec takes to become an optimizer, and then a step to compile."""
    spec, start = f"train embed.weight[{brackets}]", time.perf_counter()
    tx = unifreeze.optimizer(params, spec, optax.adam(1e-3))
    building = time.perf_counter() - start
    trainable, frozen = unifreeze.partition(params, spec)
    state = tx.init(trainable)

    def step(trainable, state, frozen, tokens):
        grads = jax.grad(unifreeze.on_parts(loss))(trainable, frozen, tokens)
        updates, state = tx.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state

    start = time.perf_counter()
    jax.jit(step).lower(trainable, state, frozen, jnp.arange(8)).compile()
    return building, time.perf_counter() - start


def main():
    params = {"embed": {"embedding": jnp.ones((ROWS, 16))}}
    seconds(params, ":1")  # The first compilation also starts the compiler.
    ids = random.Random(0).sample(range(ROWS), TRAINED)
    for name, brackets in (("slice", f"-{TRAINED}:"), ("list", ids)):
        building, compiling = seconds(params, brackets)
        print(f"{name}: optimizer {building:.2f} s, step {compiling:.2f} s")


if __name__ == "__main__":
    main()
