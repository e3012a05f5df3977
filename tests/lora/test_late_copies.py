"""A frozen matrix is copied out of its stack, or widened, only for the product that needs it."""

import jax
import jax.numpy as jnp
import pytest
from lora.by_hand import KEY, assert_close, halves, noise

import unifreeze


def loss(params, x):
    def block(x, layer):
        return x + jnp.tanh(x @ layer["up"]["kernel"]) @ layer["down"]["kernel"], None

    return (jax.lax.scan(block, x, params["layers"])[0] ** 2).mean()


def shapes(width):
    kernel = {"kernel": jax.ShapeDtypeStruct((8, width, width), jnp.float32)}
    return {"layers": {"up": kernel, "down": dict(kernel)}}


@pytest.mark.parametrize(("bits", "matrices"), [(None, 2.5), (8, 1)])
@pytest.mark.parametrize("selector", ["layers[-2:]", "layers[-4:].up"])
def test_a_step_holds_no_copy_of_the_adapted_layers(selector, bits, matrices):
    """The loop over the frozen layers holds one of them, which is two matrices."""
    parts = unifreeze.partition(shapes(1024), f"train {selector} lora 2", key=KEY, bits=bits)
    step = jax.jit(jax.grad(unifreeze.on_parts(loss))).lower(*parts, jnp.ones((4, 1024)))
    assert step.compile().memory_analysis().temp_size_in_bytes < matrices * 4 * 1024**2


@pytest.mark.parametrize("selector", ["layers[-3:].up", "layers[-6:]"])
def test_the_frozen_half_can_be_differentiated_and_mapped(selector):
    parts, x = halves(noise(shapes(6)), f"train {selector} lora 2"), noise((3, 6))
    several = jax.tree.map(lambda x: jnp.stack([x, x / 2]), parts)

    def results(fn):
        return jax.grad(fn, (0, 1))(*parts, x), jax.vmap(jax.grad(fn), (0, 0, None))(*several, x)

    run = jax.jit(results, static_argnums=0)
    expected = run(lambda trainable, frozen, x: loss(unifreeze.combine(trainable, frozen), x))
    assert_close(run(unifreeze.on_parts(loss)), expected, 1e-4)
