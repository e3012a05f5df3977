"""`apply_updates` adds like optax's, and keeps the bits of what does not move."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from train.loops import assert_close, assert_same_bits, bits, noise

import unifreeze

pytestmark = pytest.mark.optimised

# -0.0, the smallest and a negative denormal, infinity, a quiet and a signalling NaN with payloads.
ODD = {
    jnp.float32: np.uint32([0x80000000, 1, 0x80000123, 0x7F800000, 0x7FC01234, 0xFF800001]),
    jnp.bfloat16: np.uint16([0x8000, 1, 0x8012, 0x7F80, 0x7FD5, 0xFF81]),
    jnp.float16: np.uint16([0x8000, 1, 0x8012, 0x7C00, 0x7E55, 0xFC01]),
}


@pytest.mark.parametrize("dtype", ODD)
@pytest.mark.parametrize("jit", ["eager", "apart", "together"])
def test_frozen_values_keep_every_bit(dtype, jit):
    odd = ODD[dtype].view(dtype)
    rows = np.stack([odd, np.ones(6, dtype), odd])
    params = jax.tree.map(jnp.asarray, {"frozen": odd, "rows": rows, "late": odd})
    tx = unifreeze.optimizer(params, "train rows[1]; train late from 5", optax.sgd(0.5))

    def step(params, state):
        apply = jax.jit(unifreeze.apply_updates) if jit == "apart" else unifreeze.apply_updates
        return apply(params, tx.update(params, state)[0])

    moved = (jax.jit(step) if jit == "together" else step)(params, tx.init(params))
    expected = np.stack([odd, np.full(6, 0.5, dtype), odd])
    assert_same_bits(moved, {"frozen": odd, "rows": expected, "late": odd})


def test_it_adds_what_optax_adds():
    params = noise({"a": (3, 2), "half": (4,)}) | {"count": jnp.int32(3), "z": jnp.array([1 + 2j])}
    updates = noise({"a": (3, 2), "half": (4,)}, 1) | {"count": jnp.int32(1), "z": jnp.array([1j])}
    params["half"] = params["half"].astype(jnp.bfloat16)
    assert_same_bits(unifreeze.apply_updates(params, updates), optax.apply_updates(params, updates))


def test_a_nan_update_is_not_mistaken_for_zero():
    assert np.isnan(unifreeze.apply_updates({"a": jnp.ones(1)}, {"a": jnp.array([np.nan])})["a"])


def test_its_derivative_is_that_of_a_sum_even_where_the_update_is_zero():
    def total(params, updates):
        return jnp.sum(unifreeze.apply_updates(params, updates)["a"] * jnp.array([2.0, 3.0]))

    params, updates = {"a": jnp.ones(2, jnp.bfloat16)}, {"a": jnp.array([0.0, 1.0])}
    of_params, of_updates = jax.grad(total, (0, 1))(params, updates)
    assert of_params["a"].tolist() == of_updates["a"].tolist() == [2, 3]


def test_what_is_not_a_number_passes_through():
    params = {"key": jax.random.key(1), "f": jnp.tanh, "big": jnp.int32(2**24 + 1), "a": 1.0}
    params |= {"flag": jnp.array(True), "kept": jnp.ones(2)}
    updates = {"key": jnp.zeros(()), "f": None, "big": jnp.zeros(()), "a": 0.5, "kept": None}
    moved = unifreeze.apply_updates(params, updates | {"flag": jnp.zeros(())})
    assert all(moved[name] is params[name] for name in ("key", "f", "flag", "kept"))
    assert (moved["big"].dtype, moved["big"], moved["a"]) == (jnp.int32, 2**24 + 1, 1.5)


def test_modules_come_back_as_new_modules():
    linear = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    kernel = np.array(linear.kernel[...])
    doubled = unifreeze.apply_updates(linear, nnx.state(linear))
    assert_close([doubled.kernel[...], linear.kernel[...]], [2 * kernel, kernel])
    mlp = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    doubled = unifreeze.apply_updates(mlp, eqx.filter(mlp, eqx.is_array))
    assert doubled.activation is mlp.activation
    np.testing.assert_array_equal(bits(doubled.layers[0].bias), bits(2 * mlp.layers[0].bias))


@pytest.mark.parametrize(
    ("updates", "message"),
    [
        ({"a": jnp.ones(3), "b": jnp.ones(3)}, "the updates have 'b'"),
        ({"a": jnp.ones(1)}, r"'a' has the shape \(1,\), not \(3,\)"),
    ],
)
def test_updates_that_do_not_fit_are_refused(updates, message):
    with pytest.raises(unifreeze.SpecError, match=message):
        unifreeze.apply_updates({"a": jnp.ones(3)}, updates)


@pytest.mark.filterwarnings("ignore:.*no master copy")
@pytest.mark.parametrize("rows", ["w[:2], w[-2:]", "w[1:3, ::2]", "w[0], w[:, 0]"])
def test_slices_of_bfloat16_get_what_optax_adds(rows):
    params = noise({"w": (9, 3)}, dtype=jnp.bfloat16)
    tx = unifreeze.optimizer(params, f"train {rows}", optax.sgd(0.5))

    @jax.jit
    def step(params):
        updates, _ = tx.update(params, tx.init(params))
        return unifreeze.apply_updates(params, updates), optax.apply_updates(params, updates)

    assert_same_bits(*step(params))


@pytest.mark.parametrize("rows", ["w[-2:]", "w[:2], w[-2:]"])
def test_only_the_trained_slices_are_read(rows):
    params = {"w": jnp.arange(27.0).reshape(9, 3)}
    tx = unifreeze.optimizer(params, f"train {rows}", optax.sgd(1))

    def step(apply, params):
        return apply(params, tx.update(params, tx.init(params))[0])

    program = str(jax.make_jaxpr(step, static_argnums=0)(unifreeze.apply_updates, params))
    assert "bool[2,3]" in program and "bool[9,3]" not in program
    assert_same_bits(step(unifreeze.apply_updates, params), step(optax.apply_updates, params))
