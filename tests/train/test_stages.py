"""`from`: parts of a model join one run, each with an optimizer of its own."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from train.loops import assert_close, assert_same_bits, at, jit, noise, train

import unifreeze

STEPS = 5
SHAPES = {"head": (3,), "stack": (4, 2), "body": (2,)}
SPEC = "train head; train stack[2:] from 2; train stack[1], body from 4"
STARTS = {"head": 0, "stack": np.array([[99], [4], [2], [2]]), "body": 4}


def adamw():
    return optax.adamw(optax.linear_schedule(0.1, 0.01, 4), weight_decay=0.3)


def by_hand(params, grads, starts=STARTS, clip=np.inf):
    """`adamw()` in NumPy, in which every element counts its steps from its own start."""
    params = jax.tree.map(np.array, params)
    mu, nu = jax.tree.map(np.zeros_like, params), jax.tree.map(np.zeros_like, params)
    for step in range(len(jax.tree.leaves(grads)[0])):
        live = {k: np.where(step >= starts[k], g, 0) for k, g in at(grads, step).items()}
        norm = np.sqrt(sum(np.sum(g**2) for g in live.values()))
        for k, g in live.items():
            g, n = g * min(1, clip / norm), np.maximum(step - starts[k], 0) + 1
            mu[k], nu[k] = 0.9 * mu[k] + 0.1 * g, 0.999 * nu[k] + 0.001 * g**2
            direction = mu[k] / (1 - 0.9**n) / (np.sqrt(nu[k] / (1 - 0.999**n)) + 1e-8)
            rate = np.interp(n - 1, [0, 4], [0.1, 0.01]) * (step >= starts[k])
            params[k] -= rate * (direction + 0.3 * params[k])
    return params


def waiting_with_nan(grads):
    def spoilt(name):
        return np.stack([np.where(i >= STARTS[name], g, np.nan) for i, g in enumerate(grads[name])])

    return {name: spoilt(name) for name in grads}


@pytest.mark.parametrize("clip", [np.inf, 0.5])
def test_each_stage_starts_fresh_and_the_others_go_on(clip):
    params, grads = noise(SHAPES), waiting_with_nan(at(noise(SHAPES, 1, (STEPS,)), ()))
    before = optax.clip_by_global_norm(clip) if clip < np.inf else None
    ours, state = train(unifreeze.optimizer(params, SPEC, adamw(), before=before), params, grads)
    assert_close(ours, by_hand(params, grads, clip=clip))
    for name, count in {"train": 5, "train from 2": 3, "train from 4": 1}.items():
        assert state.inner_states[name].inner_state[0].count == count
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


def test_without_jit_a_waiting_stage_is_untouched():
    params, grads = noise(SHAPES), waiting_with_nan(at(noise(SHAPES, 1, (3,)), ()))
    tx = unifreeze.optimizer(params, SPEC, adamw())
    ours, state = params, tx.init(params)
    for i in range(3):
        updates, state = tx.update(at(grads, i), state, ours)
        ours = unifreeze.apply_updates(ours, updates)
    assert_close(ours, by_hand(params, grads))
    assert_same_bits(at(ours["stack"], np.s_[:2]), at(params["stack"], np.s_[:2]))
    waiting = "train from 4"
    assert_same_bits(state.inner_states[waiting], tx.init(params).inner_states[waiting])


def test_before_sees_neither_gradients_nor_values_of_what_waits():
    params, grads = noise(SHAPES), noise(SHAPES, 1, (3,))
    spy = optax.GradientTransformation(
        lambda _: (jnp.float32(0), jnp.float32(0)),
        lambda grads, _, params: (grads, (optax.tree.sum(grads), optax.tree.sum(params))),
    )
    tx = unifreeze.optimizer(params, SPEC, optax.set_to_zero(), before=spy)
    seen = train(tx, params, grads)[1].before
    assert_close(
        seen, tuple(x["head"].sum() + x["stack"][2:].sum() for x in (at(grads, 2), params))
    )


def test_a_run_may_begin_with_nothing_live():
    params, grads = noise({"a": (2,)}), noise({"a": (2,)}, 1, (3,))
    tx = unifreeze.optimizer(params, "train a from 2", adamw(), before=optax.clip_by_global_norm(1))
    expected = by_hand(params, at(grads, np.s_[2:]), {"a": 0}, clip=1)
    assert_close(train(tx, params, grads)[0], expected)


def test_under_vmap_each_run_has_its_own_step():
    params, grads = noise(SHAPES), waiting_with_nan(at(noise(SHAPES, 1, (STEPS,)), ()))
    tx = unifreeze.optimizer(params, SPEC, adamw())

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    later = train(tx, params, at(grads, np.s_[:2]))
    both = jax.tree.map(lambda *arrays: np.stack(arrays), (params, tx.init(params)), later)
    ours, _ = jit(jax.vmap(step))(both, at(grads, [0, 2]))
    assert_close(at(ours, 0), by_hand(params, at(grads, np.s_[:1])))
    assert_close(at(ours, 1), by_hand(params, at(grads, np.s_[:3])))


@pytest.mark.parametrize(("where", "first_move"), [("inside", 4), ("outside", 6)])
def test_a_step_is_one_call_of_update(where, first_move):
    params = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    spec, accumulate = (
        "train a; train b from 2",
        functools.partial(optax.MultiSteps, every_k_schedule=2),
    )
    if where == "inside":
        tx = unifreeze.optimizer(params, spec, accumulate(optax.sgd(1.0)))
    else:
        tx = accumulate(unifreeze.optimizer(params, spec, optax.sgd(1.0)))

    def call(state, _):
        return tx.update({"a": jnp.float32(1), "b": jnp.float32(1)}, state)[::-1]

    updates = jit(lambda: jax.lax.scan(call, tx.init(params), length=6)[1])()
    assert np.flatnonzero(updates["a"]).tolist() == [1, 3, 5]
    assert np.flatnonzero(updates["b"])[0] + 1 == first_move


MODEL_SPEC = unifreeze.Spec.parse("train head; train @blocks[-2:] from 1")


@functools.cache
def model_by_hand():
    weights, batch = zoo.weights("mlp"), zoo.batch("mlp")
    firsts = {"head": 0, "blocks.2": 1, "blocks.3": 1}
    starts = {k: firsts.get(next(filter(k.startswith, firsts), None), 99) for k in weights}
    gradient, seen, params = (
        jit(jax.grad(functools.partial(zoo.reference.loss, "mlp"))),
        [],
        weights,
    )
    for _ in range(3):
        seen.append(gradient(params, batch))
        params = by_hand(weights, jax.tree.map(lambda *g: np.stack(g), *seen), starts)
    return params


@pytest.mark.parametrize(("framework", "stacked"), [("haiku", False), ("equinox", True)])
def test_gradients_for_the_spec_in_force(framework, stacked):
    model, traced = zoo.build("mlp", framework, stacked), []
    tx = unifreeze.optimizer(model.params, MODEL_SPEC, adamw())

    @eqx.filter_jit
    def step(params, state, spec):
        traced.append(spec)
        updates, state = tx.update(
            unifreeze.grad(model.loss, spec)(params, model.batch), state, params
        )
        return unifreeze.apply_updates(params, updates), state

    params, state = model.params, tx.init(model.params)
    for i in range(3):
        params, state = step(params, state, MODEL_SPEC.at(i))
    assert_close(model.to_reference(params), model_by_hand(), 1e-4)
    assert len(traced) == 2


def test_under_nnx_optimizer():
    model = zoo.build("mlp", "nnx", stacked=True)
    tx = unifreeze.optimizer(model.params, MODEL_SPEC, adamw())
    optimizer = nnx.Optimizer(model.params, tx, wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer):
        optimizer.update(module, unifreeze.grad(model.loss, MODEL_SPEC)(module, model.batch))

    for _ in range(3):
        step(model.params, optimizer)
    assert_close(model.to_reference(model.params), model_by_hand(), 1e-4)


@pytest.mark.parametrize(
    "inner", [optax.lbfgs(), optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau())]
)
def test_extra_arguments_reach_a_stage(inner):
    def loss(params):
        return jnp.sum((params["a"] - jnp.arange(3.0)) ** 2)

    def run(tx, params, loss, steps):
        def step(carry, _):
            value, grads = jax.value_and_grad(loss)(carry[0])
            extra = {"value": value, "grad": grads, "value_fn": loss}
            updates, state = tx.update(grads, carry[1], carry[0], **extra)
            return (optax.apply_updates(carry[0], updates), state), None

        return jit(lambda: jax.lax.scan(step, (params, tx.init(params)), length=steps)[0][0])()

    params = {"a": jnp.full(3, 5.0)}
    ours = run(unifreeze.optimizer(params, "train a[1:] from 1", inner), params, loss, 3)
    part = run(inner, params["a"][1:], lambda x: loss({"a": jnp.append(5.0, x)}), 2)
    assert_close(ours, {"a": jnp.append(5.0, part)})
