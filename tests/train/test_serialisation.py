"""A staged run resumes exactly from a checkpoint of any step."""

import functools
from pathlib import Path

import equinox as eqx
import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from train.loops import assert_close, assert_same_bits, at, jit, noise

import unifreeze

FIXTURES = Path(__file__).parent / "fixtures"
STEPS = 5
SHAPES = {"head": {"kernel": (3, 2)}, "blocks": {"kernel": (4, 3, 3), "bias": (4, 3)}, "stem": (3,)}


def optimizer(params):
    return unifreeze.optimizer(
        params,
        unifreeze.Spec.load(FIXTURES / "0.1.spec"),
        {"train": optax.adamw(0.1), "slow": optax.sgd(0.01, momentum=0.9)},
        before=optax.chain(optax.clip_by_global_norm(1.0), optax.trace(0.5)),
    )


@functools.cache
def run():
    """The step function, and the parameters and state before each step and after the last."""
    params, grads = noise(SHAPES), noise(SHAPES, 1, (STEPS,))
    tx = optimizer(params)

    @jit
    def compiled(saved, grads):
        updates, state = tx.update(grads, saved["state"], saved["params"])
        return {"params": unifreeze.apply_updates(saved["params"], updates), "state": state}

    def step(saved, i):
        return compiled(saved, at(grads, i))

    history = [{"params": params, "state": tx.init(params)}]
    for i in range(STEPS):
        history.append(step(history[-1], i))
    return step, history


def through_orbax(tree, like, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, like)


def through_flax(tree, like, path):
    return flax.serialization.from_bytes(like, flax.serialization.to_bytes(tree))


def through_equinox(tree, like, path):
    eqx.tree_serialise_leaves(path, tree)
    return eqx.tree_deserialise_leaves(path, like)


@pytest.mark.parametrize("through", [through_orbax, through_flax, through_equinox])
def test_resuming_from_any_step_is_exact(through, tmp_path):
    step, history = run()
    for start in range(STEPS):
        saved = through(history[start], history[0], tmp_path / str(start))
        assert_same_bits(saved, history[start])
        assert_same_bits(functools.reduce(step, range(start, STEPS), saved), history[-1])


@pytest.mark.parametrize("through", [through_orbax, through_flax, through_equinox])
def test_a_state_without_stages_beside_leaves_that_never_train(through, tmp_path):
    params = noise(SHAPES) | {"index": np.arange(3), "nothing": None}
    like = unifreeze.optimizer(params, "train head, @blocks[2:]", optax.adam(0.1)).init(params)
    state = jax.tree.map(lambda x: np.arange(1, x.size + 1, dtype=x.dtype).reshape(x.shape), like)
    assert_same_bits(through(state, like, tmp_path / "state"), state)


@pytest.mark.parametrize("through", [through_orbax, through_flax])
def test_a_checkpoint_of_other_slices_is_refused(through, tmp_path):
    params = noise(SHAPES)
    first, last = (
        unifreeze.optimizer(params, spec, optax.adam(0.1)).init(params)
        for spec in ("train @blocks[:2]", "train @blocks[-2:]")
    )
    with pytest.raises(ValueError, match="slices"):
        through(first, last, tmp_path / "state")


@pytest.mark.parametrize("suffix", ["msgpack", "eqx"])
def test_a_checkpoint_of_release_0_1_opens_and_goes_on(suffix):
    """Flax's format pins the names in the state, and Equinox's their order. Never rewrite them."""
    step, history = run()
    path = FIXTURES / f"0.1-step-2.{suffix}"
    if suffix == "eqx":
        saved = eqx.tree_deserialise_leaves(path, history[0])
    else:
        saved = flax.serialization.from_bytes(history[0], path.read_bytes())
    assert_close(saved, history[2])
    assert_close(functools.reduce(step, range(2, STEPS), saved), history[-1])
