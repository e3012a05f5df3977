"""`until`, `set` and lists in an optimizer, held against runs that switch by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from train.loops import assert_close, assert_same_bits, at, noise, train

import unifreeze
from unifreeze import Spec, SpecError

SHAPES = {"head": (3,), "stack": (4, 2), "body": (2,)}
SPEC = """
train head
train body until 2
train stack[[0, 3]] as late from 1 until 3
set stack[3] lr 0.5
"""
ROWS = np.array([0, 3])
STEPS = 4


def adamw():
    return optax.adamw(optax.linear_schedule(0.1, 0.01, 4), weight_decay=0.3)


def optimizer(params, spec=SPEC, **options):
    return unifreeze.optimizer(params, spec, {"train": adamw(), "late": adamw()}, **options)


def by_hand(params, grads):
    """Plain optax, with a loop that stops calling each optimizer. Clipping sees what runs."""
    parts = params | {"stack": params["stack"][ROWS]}
    steps = {"head": range(STEPS), "body": range(2), "stack": range(1, 3)}
    states, update = {k: adamw().init(x) for k, x in parts.items()}, jax.jit(adamw().update)
    for step in range(STEPS):
        now = at(grads, step)
        now = {k: g[ROWS] if k == "stack" else g for k, g in now.items() if step in steps[k]}
        scale = min(1, 1 / np.sqrt(sum(np.sum(g**2) for g in now.values())))
        for k, g in now.items():
            move, states[k] = update(g * scale, states[k], parts[k])
            parts[k] += move * (np.float32([[1], [0.5]]) if k == "stack" else 1)
    return parts | {"stack": params["stack"].at[ROWS].set(parts["stack"])}


def grads_with_nan_outside_their_stages():
    grads = jax.tree.map(np.array, noise(SHAPES, 1, (STEPS,)))
    grads["body"][2:] = grads["stack"][[0, 3]] = grads["stack"][:, 1:3] = np.nan
    return grads


CLIP = optax.clip_by_global_norm(1.0)


@pytest.mark.parametrize(
    "options", [{"before": CLIP}, {"around": lambda tx: optax.chain(CLIP, tx), "compact": True}]
)
def test_until_is_a_run_that_switches_by_hand(options):
    params, grads = noise(SHAPES), grads_with_nan_outside_their_stages()
    assert_close(train(optimizer(params, **options), params, grads)[0], by_hand(params, grads))


def test_what_has_stopped_keeps_its_bits_and_its_state():
    params, grads = noise(SHAPES), noise(SHAPES, 1, (STEPS,))
    tx = optimizer(params)
    stopped, state = train(tx, params, grads)
    assert {"train", "train until 2", "late from 1 until 3"} < set(state.inner_states)
    updates, after = tx.update(at(grads, 0), state, stopped)
    moved = optax.apply_updates(stopped, updates)
    assert_same_bits(moved | {"head": None}, stopped | {"head": None})
    assert_same_bits(after.inner_states["train until 2"], state.inner_states["train until 2"])
    assert (moved["head"] != stopped["head"]).all()


def test_at_follows_both_ends():
    spec = Spec("train a until 2; train b from 1 until 3")
    assert [str(spec.at(step)) for step in range(4)] == [
        "train a; freeze b",
        "train a; train b",
        "freeze **; freeze a; train b",
        "freeze **; freeze a; freeze b",
    ]


@pytest.mark.parametrize("step", range(4))
def test_one_dict_serves_every_step_of_a_spec(step):
    params = noise(SHAPES)
    spec = Spec("train head until 2; train body as late from 1")
    for now in (spec.at(step), unifreeze.plan(params, spec).at(step), [spec.at(step).at(0)]):
        tx = optimizer(params, now)
        running = {"train": step < 2, "late": step >= 1}
        assert set(tx.init(params).inner_states) == {x for x in running if running[x]}
    with pytest.raises(SpecError, match="'lat' has no group"):
        unifreeze.optimizer(params, spec.at(step), dict.fromkeys(["train", "late", "lat"], adamw()))


def test_an_equal_spec_that_at_did_not_make_still_refuses_a_spare_optimizer():
    params, now = noise(SHAPES), Spec("train head; train body as late from 1").at(0)
    optimizer(params, now)
    with pytest.raises(SpecError, match="'late' has no group"):
        optimizer(params, str(now))


def test_carry_state_follows_until_and_set():
    params, grads = noise(SHAPES), noise(SHAPES, 1, (STEPS,))
    old, new = "train head, body", "train head, body; set body as late; train head until 3"
    half, state = train(unifreeze.optimizer(params, old, adamw()), params, at(grads, slice(2)))
    tx = optimizer(params, new)
    with pytest.raises(SpecError, match="Pass step="):
        unifreeze.carry_state(state, tx.init(half), half, old, new)
    state, _ = unifreeze.carry_state(state, tx.init(half), half, old, new, step=2)
    resumed = train(tx, half, at(grads, slice(2, None)), state)[0]
    assert_close(resumed, train(tx, params, grads)[0])


def test_save_keeps_what_trained_at_any_time(tmp_path):
    base, tuned = noise(SHAPES), noise(SHAPES, 1)
    unifreeze.save(tmp_path / "delta.safetensors", tuned, SPEC)
    frozen_as_tuned = base | {"stack": base["stack"].at[1:3].set(tuned["stack"][1:3])}
    assert_same_bits(unifreeze.restore(tmp_path / "delta.safetensors", frozen_as_tuned), tuned)


def test_what_cannot_know_the_step_says_so():
    with pytest.warns(unifreeze.SpecWarning, match="labels cannot hold"):
        unifreeze.labels(noise(SHAPES), "train head until 2")
    variables = {
        "params": {"bn": {"scale": jnp.ones(2), "bias": jnp.ones(2)}},
        "batch_stats": {"bn": {"mean": jnp.ones(2), "var": jnp.ones(2)}},
    }
    with pytest.raises(SpecError, match="trains until step 2, and hold_norms"):
        unifreeze.hold_norms(lambda variables: 0, "train bn until 2")(variables)
