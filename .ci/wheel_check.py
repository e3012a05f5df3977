"""Fine-tune the top of a scanned stack with the installed wheel, and no framework present."""

import importlib.resources
import importlib.util

import jax
import jax.numpy as jnp
import optax

import unifreeze

assert "site-packages" in unifreeze.__file__
assert importlib.resources.files("unifreeze").joinpath("py.typed").is_file()
assert not any(map(importlib.util.find_spec, ["flax", "haiku", "equinox", "torch", "safetensors"]))

kernels = jax.random.normal(jax.random.key(0), (4, 8, 8)) / 3
start = {"blocks": {"kernel": kernels, "bias": jnp.zeros((4, 8))}, "head": {"kernel": kernels[0]}}
spec = "train @blocks[-2:], @head"


def loss(params, x):
    def block(x, layer):
        return jnp.tanh(x @ layer["kernel"] + layer["bias"]), None

    return jnp.mean((jax.lax.scan(block, x, params["blocks"])[0] @ params["head"]["kernel"]) ** 2)


@jax.jit
def step(params, state):
    value, grads = unifreeze.value_and_grad(loss, spec)(params, jnp.eye(8))
    updates, state = tx.update(grads, state, params)
    return unifreeze.apply_updates(params, updates), state, value


tx = unifreeze.optimizer(start, spec, optax.adamw(0.02))
params, state = start, tx.init(start)
for _ in range(30):
    params, state, value = step(params, state)

moved = (params["blocks"]["kernel"] != kernels).any(axis=(1, 2))
assert moved.tolist() == [False, False, True, True]
assert value < loss(start, jnp.eye(8)) / 2
assert not unifreeze.dense_arrays(loss, params, spec, jnp.eye(8))
print(f"the wheel works with jax {jax.__version__} and optax {optax.__version__}")
