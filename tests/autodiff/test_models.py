"""Random specs on real framework models, against plain JAX and optax on the reference model."""

import random
from functools import cache, partial

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import zoo
from zoo.reference import DEPTH, VOCABULARY

import unifreeze

ADAMW = optax.adamw(0.01, eps=1e-4, weight_decay=0.1)
STEPS = 3
PARTS = {
    "mlp": ["linear.weight", "linear.bias"],
    "convnet": ["conv", "norm"],
    "transformer": ["attn", "mlp", "norm2"],
}


def random_slice(rng, length):
    start = rng.randrange(length)
    stop, step = rng.randint(start + 1, length), rng.choice([1, 1, 2])
    text = f"{start - length if rng.random() < 0.5 else start}:{stop if stop < length else ''}"
    return f"[{text}:{step}]", slice(start, stop, step)


def random_spec(model, seed):
    """A spec, and where it trains, worked out on the reference's names."""
    rng = random.Random(seed)
    weights = zoo.weights(model)
    mask = {name: np.zeros(array.shape, bool) for name, array in weights.items()}
    rules = []

    def rule(verb, selector, prefixes, rows=...):
        rules.append(f"{verb} {selector}")
        for name in mask:
            if f"{name}.".startswith(tuple(prefixes)) and "running" not in name:
                mask[name][rows] = verb == "train"

    for i in range(rng.randint(1, 3)):
        text, members = random_slice(rng, DEPTH)
        part = rng.choice(["", f".{rng.choice(PARTS[model])}"]) if i else ""
        verb = rng.choice(["train", "freeze"]) if part else "train"
        rule(verb, f"@blocks{text}{part}", [f"blocks.{j}{part}." for j in range(DEPTH)[members]])
    if model == "transformer":
        text, rows = random_slice(rng, VOCABULARY)
        rule("train", f"embed.weight{text}", ["embed."], rows)
    rule("train", "@head", ["head."])
    return "; ".join(rules), mask


@cache
def reference_step(model):
    @jax.jit
    def step(weights, state, mask):
        loss = partial(zoo.reference.loss, model, batch=zoo.batch(model))
        value, grads = jax.value_and_grad(loss)(weights)
        grads = jax.tree.map(jax.numpy.multiply, grads, mask)
        updates, state = ADAMW.update(grads, state, weights)
        updates = jax.tree.map(jax.numpy.multiply, updates, mask)
        return optax.apply_updates(weights, updates), state, value, grads

    return step


def assert_close(got, want, spec):
    assert set(got) == set(want)
    for name in want:
        message = f"{name} under {spec!r}"
        np.testing.assert_allclose(got[name], want[name], rtol=1e-3, atol=3e-5, err_msg=message)


SAMPLES = [(*case, i) for case in zoo.CASES for i in range(2 if case[0] == "mlp" else 1)]


@pytest.mark.halved
@pytest.mark.parametrize(("name", "framework", "stacked", "sample"), SAMPLES)
def test_gradients_and_training_equal_the_masked_reference(name, framework, stacked, sample):
    """The seed leaves out `stacked`, so both forms of a model have to reach the same numbers."""
    spec, mask = random_spec(name, f"{name} {framework} {sample}")
    model = zoo.build(name, framework, stacked)
    tx = unifreeze.optimizer(model.params, spec, ADAMW)

    @eqx.filter_jit
    def step(params, state):
        value, grads = unifreeze.value_and_grad(model.loss, spec)(params, model.batch)
        updates, state = tx.update(grads, state, params)
        return unifreeze.apply_updates(params, updates), state, value, grads

    params, state = model.params, eqx.filter_jit(tx.init)(model.params)
    weights = start = zoo.weights(name)
    reference_state = jax.jit(ADAMW.init)(weights)
    for _ in range(STEPS):
        params, state, value, grads = step(params, state)
        weights, reference_state, want, dense = reference_step(name)(weights, reference_state, mask)
        np.testing.assert_allclose(value, want, rtol=1e-4)
        assert_close(model.to_reference(grads), dense, spec)
    trained = model.to_reference(params)
    assert_close(trained, weights, spec)
    for key, trains in mask.items():
        np.testing.assert_array_equal(trained[key][~trains], start[key][~trains])
        assert not model.to_reference(grads)[key][~trains].any()


@pytest.mark.halved
@pytest.mark.parametrize(
    ("name", "framework", "stacked"),
    [case for case in zoo.CASES if case[::2] not in (("transformer", False), ("mlp", True))],
)
def test_training_on_the_halves_equals_the_masked_reference(name, framework, stacked):
    spec, mask = random_spec(name, f"halves {name} {framework}")
    model = zoo.build(name, framework, stacked)
    trainable, frozen = unifreeze.partition(model.params, spec)
    tx = unifreeze.optimizer(model.params, spec, ADAMW, compact=stacked)

    @eqx.filter_jit
    def step(trainable, state, frozen):
        loss = unifreeze.on_parts(model.loss)
        value, grads = jax.value_and_grad(loss)(trainable, frozen, model.batch)
        updates, state = tx.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state, value

    state = jax.jit(tx.init)(trainable)
    assert jax.tree.structure(state) == jax.tree.structure(
        eqx.filter_eval_shape(tx.init, model.params)
    )
    weights = zoo.weights(name)
    reference_state = jax.jit(ADAMW.init)(weights)
    for _ in range(STEPS):
        trainable, state, value = step(trainable, state, frozen)
        weights, reference_state, want, _ = reference_step(name)(weights, reference_state, mask)
        np.testing.assert_allclose(value, want, rtol=1e-4)
    trained = eqx.filter_jit(unifreeze.combine)(trainable, frozen)
    assert_close(model.to_reference(trained), weights, spec)


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_every_frameworks_stack_and_embedding_are_rewritten(framework):
    model = zoo.build("transformer", framework, stacked=True)
    spec = "train embed.weight[-2:], @blocks[-1:]"
    assert unifreeze.dense_arrays(model.loss, model.params, spec, model.batch) == {}

    gradient = unifreeze.grad(model.loss, "train @blocks[-1:]")
    program = str(eqx.filter_make_jaxpr(gradient)(model.params, model.batch)[0])
    assert program.count(" scan[") == 1
    assert f"length={DEPTH - 1}" in program
