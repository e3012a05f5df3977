"""A 16-bit model with a master copy, against plain optax on the float32 model."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from train.loops import assert_close, assert_same_bits, jit, noise, train

import unifreeze
from unifreeze import SpecError, SpecWarning, combine, partition

SHAPES = {"layers": {"kernel": (6, 8, 8), "bias": (6, 8)}, "head": {"kernel": (8, 3)}}
PARAMS = jax.tree.map(lambda x: x / 2, noise(SHAPES, dtype=jnp.bfloat16))
SPEC, ADAMW, STEPS = "train layers[-2:], head", optax.adamw(1e-4), 60
X = noise({"x": (16, 8)}, 1)["x"]


def widened(tree):
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


def loss(params):
    def layer(x, p):
        return x + jnp.tanh(x @ p["kernel"] + p["bias"]), None

    return ((jax.lax.scan(layer, X, params["layers"])[0] @ params["head"]["kernel"]) ** 2).mean()


def run(tx, params, grad):
    def step(carry, _):
        updates, state = tx.update(grad(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=STEPS)[0])(params)


def test_a_bfloat16_model_with_a_master_copy_follows_a_float32_run():
    def joined(top):
        layers = jax.tree.map(
            lambda x, y: jnp.concatenate([x[:4], y]), PARAMS["layers"], top["layers"]
        )
        return top | {"layers": layers}

    start = widened(PARAMS | {"layers": jax.tree.map(lambda x: x[4:], PARAMS["layers"])})
    want, _ = run(ADAMW, start, jax.grad(lambda top: loss(joined(top))))

    def error(trained):
        distance = optax.tree.norm(optax.tree.sub(widened(trained), want))
        return distance / optax.tree.norm(optax.tree.sub(want, start))

    trainable, frozen = partition(PARAMS, SPEC, master=jnp.float32)
    tx = unifreeze.optimizer(PARAMS, SPEC, ADAMW)
    halves, _ = run(tx, trainable, lambda t: jax.grad(unifreeze.on_parts(loss))(t, frozen))
    with_copies = unifreeze.optimizer(PARAMS, SPEC, ADAMW, master=jnp.float32)
    whole, state = run(with_copies, PARAMS, unifreeze.grad(loss, SPEC))
    with pytest.warns(SpecWarning, match="no master copy"):
        stalled, _ = run(tx, PARAMS, unifreeze.grad(loss, SPEC))
    assert error(halves) < 0.05
    assert error(state.copies) < 0.05
    assert error(partition(stalled, SPEC)[0]) > 0.8
    assert_same_bits(whole, combine(state.copies, frozen))


def test_a_stack_is_stored_once_with_copies_of_its_trained_layers():
    halves = partition(PARAMS, SPEC, master=jnp.float32)
    assert halves[1]["layers"]["kernel"].array is PARAMS["layers"]["kernel"]
    assert sum(x.nbytes for x in jax.tree.leaves(halves)) == 2 * 6 * 72 + 4 * (2 * 72 + 24)
    assert_same_bits(combine(*halves), PARAMS)


def test_inner_optimizers_see_the_master_and_wide_arrays_get_no_copy():
    params = {"narrow": jnp.array([1, np.inf], jnp.bfloat16), "wide": jnp.ones(2)}
    tx = unifreeze.optimizer(
        params,
        "train **",
        optax.sgd(1.0, momentum=0.0),
        master=jnp.float32,
        around=lambda tx: optax.MultiSteps(tx, 2),
    )
    grads = jax.tree.map(lambda x: jnp.full((16, 2), 2**-10, x.dtype), params)
    moved, state = train(tx, params, grads)
    assert_same_bits(moved["narrow"], jnp.array([1 - 2**-7, np.inf], jnp.bfloat16))
    assert_close(moved["wide"], jnp.full(2, 1 - 2**-7))
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.ndim} == {"float32"}
    assert len(jax.tree.leaves(state.copies)) == 1
    with pytest.raises(SpecError, match="needs the parameters"):
        tx.update(params, state)


def test_both_masters_are_an_error():
    tx = unifreeze.optimizer(PARAMS, SPEC, ADAMW, master=jnp.float32)
    with pytest.raises(SpecError, match="not to both"):
        tx.init(partition(PARAMS, SPEC, master=jnp.float32)[0])
    assert_same_bits(tx.init(partition(PARAMS, SPEC)[0]), tx.init(PARAMS))


@pytest.mark.parametrize(
    ("master", "message"),
    [(jnp.float16, "would lose"), (True, "floating-point dtype"), ("float64", "jax_enable_x64")],
)
def test_a_master_must_hold_the_parameters(master, message):
    with pytest.raises(SpecError, match=message):
        partition(PARAMS, SPEC, master=master)
    with pytest.raises(SpecError, match=message):
        unifreeze.optimizer(PARAMS, SPEC, ADAMW, master=master)


def test_the_warning_comes_once_and_only_for_what_trains_in_16_bits():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tx = unifreeze.optimizer(PARAMS, SPEC, ADAMW)
        tx.init(partition(PARAMS, SPEC, master=jnp.float32)[0])
        unifreeze.optimizer(mixed := PARAMS | widened({"new": X}), "train new", ADAMW).init(mixed)
        assert not caught
        tx.init(PARAMS)
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    assert [str(x.message)[:44] for x in caught] == ["'head.weight' and 2 more train in bfloat16 w"]


def test_carry_state_keeps_the_copies():
    specs, sgd = ("train layers[-1:]", "train layers[-2:]"), optax.sgd(1e-4)
    old, new = (unifreeze.optimizer(PARAMS, x, sgd, master=jnp.float32) for x in specs)
    params, state = train(old, PARAMS, noise(SHAPES, 2, (1,), jnp.bfloat16))
    carried, _ = unifreeze.carry_state(state, new.init(params), params, *specs)
    copies = carried.copies["layers"]["kernel"]
    assert_same_bits(copies[1:], state.copies["layers"]["kernel"])
    assert_same_bits(copies[0], widened(PARAMS["layers"]["kernel"][4]))
    assert not np.array_equal(copies[1], widened(params["layers"]["kernel"][5]))
