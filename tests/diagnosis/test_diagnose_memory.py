"""The memory that `diagnose` gives, against steps that are written and compiled by hand."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import unifreeze

SPEC = "train @blocks[-2:], head"
WIDTH = 16_384
SHAPES = {
    "blocks": {
        "kernel": jax.ShapeDtypeStruct((40, WIDTH, WIDTH), jnp.bfloat16),
        "bias": jax.ShapeDtypeStruct((40, WIDTH), jnp.bfloat16),
    },
    "head": {"kernel": jax.ShapeDtypeStruct((WIDTH, 8), jnp.bfloat16)},
}
X = jax.ShapeDtypeStruct((16, WIDTH), jnp.bfloat16)


def peak_by_hand(loss, halves, tx, batch, results=3):
    """That of a donated step, whose third result is its loss, and the compiler's other figures."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(trainable, state, frozen, batch):
        value, grads = jax.value_and_grad(unifreeze.on_parts(loss))(trainable, frozen, batch)
        updates, state = tx.update(grads, state, trainable)
        return (optax.apply_updates(trainable, updates), state, value)[:results]

    state = jax.eval_shape(tx.init, halves[0])
    memory = step.lower(halves[0], state, halves[1], batch).compile().memory_analysis()
    new = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + new + memory.temp_size_in_bytes, memory


def loss(params, x):
    def block(x, layer):
        return jnp.tanh(x @ layer["kernel"] + layer["bias"]), None

    return (jax.lax.scan(block, x, params["blocks"])[0] @ params["head"]["kernel"]).sum()


def test_the_peak_is_that_of_a_donated_step_on_a_model_of_21_gb():
    halves = unifreeze.partition(SHAPES, SPEC, master=jnp.float32)
    peak, memory = peak_by_hand(loss, halves, unifreeze.optimizer(SHAPES, SPEC, optax.adamw(1)), X)
    found = unifreeze.diagnose(loss, SHAPES, SPEC, X, master=jnp.float32)
    assert found.problems == []
    assert found.peak_bytes == peak
    assert found.frozen_bytes == 2 * 40 * (WIDTH + 1) * WIDTH
    assert found.trained_bytes == 4 * (2 * (WIDTH + 1) + 8) * WIDTH
    assert found.optimizer_bytes == 2 * found.trained_bytes + 4
    batch = 2 * 16 * WIDTH
    assert found.temporary_bytes == pytest.approx(memory.temp_size_in_bytes + batch, rel=1e-4)
    assert str(found).startswith("No problems found.") and "21.5 GB" in str(found)


def test_the_peak_counts_what_it_takes_to_return_the_loss():
    def loss(params, x):
        return jax.nn.logsumexp(jax.lax.stop_gradient(x @ x.T)).sum() * 1e-3 + (x @ params).sum()

    params, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(8, 8), (4096, 8)])
    halves, sgd = unifreeze.partition(params, "train **"), optax.sgd(0.1)
    with_loss, without = (peak_by_hand(loss, halves, sgd, x, n)[0] for n in (3, 2))
    assert unifreeze.diagnose(loss, params, "train **", x, transforms=sgd).peak_bytes == with_loss
    assert with_loss > 2 * without


def test_the_figures_are_of_one_device_under_the_mesh_of_the_call():
    def sharded(rows):
        return jax.ShapeDtypeStruct((rows, 8), jnp.float32, sharding=jax.P("model", None))

    def loss(params):
        body = jax.lax.with_sharding_constraint(params["body"]["kernel"], jax.P())
        return (params["head"]["kernel"] @ body @ params["new"]).sum()

    with jax.set_mesh(jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,))):
        params = {name: {"kernel": sharded(n)} for name, n in [("body", 8), ("head", 64), ("x", 4)]}
        params["new"] = jax.ShapeDtypeStruct((8,), jnp.float32)  # On no mesh, so on each device.
        momentum = optax.sgd(0.1, momentum=0.9)
        found = unifreeze.diagnose(loss, params, "train head, new", transforms=momentum)
    assert found.trained_bytes == found.optimizer_bytes == 64 * 8 * 4 // 4 + 8 * 4
    assert found.frozen_bytes == (8 + 4) * 8 * 4 // 4
    assert found.temporary_bytes > 0


def test_a_model_and_its_arguments_are_left_as_they_are():
    rngs = nnx.Rngs(0)
    model = nnx.Dict(norm=nnx.BatchNorm(2, rngs=rngs), dropout=nnx.Dropout(0.5))

    def loss(model, rngs, x):
        return model.dropout(model.norm(x), rngs=rngs).sum(), model

    before = jax.tree.leaves((model, rngs))
    watching = optax.contrib.reduce_on_plateau()
    x = jax.ShapeDtypeStruct((3, 2), jnp.float32)
    found = unifreeze.diagnose(
        loss, model, "train norm", rngs, x, transforms=watching, has_aux=True
    )
    assert found.trained_bytes == found.frozen_bytes == 2 * 2 * 4
    assert all(a is b for a, b in zip(before, jax.tree.leaves((model, rngs)), strict=True))
