"""`lr` and `decay` equal a learning rate for each block."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from train.loops import assert_close, at, jit, noise, train

import unifreeze

SPEC = "train head lr 2; train @blocks[1:] lr 0.5 decay 0.8"
RATES = {"head": 2, "blocks.3": 0.5, "blocks.2": 0.5 * 0.8, "blocks.1": 0.5 * 0.8**2}


def adamw(rate=1.0):
    return optax.adamw(0.1 * rate, weight_decay=0.3)


@functools.cache
def by_hand():
    weights = zoo.weights("mlp")
    labels = {name: next(filter(name.startswith, RATES), "rest") for name in weights}
    groups = {layer: adamw(rate) for layer, rate in RATES.items()} | {"rest": optax.set_to_zero()}
    grads = noise(weights, 1, (3,))
    return grads, train(optax.multi_transform(groups, labels), weights, grads)[0]


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
@pytest.mark.parametrize("stacked", [False, True])
def test_each_block_has_its_own_adamw_rate(framework, stacked):
    model, (grads, expected) = zoo.build("mlp", framework, stacked), by_hand()
    tx = unifreeze.optimizer(model.params, SPEC, adamw())
    steps = [eqx.filter(model.from_reference(at(grads, i)), eqx.is_array) for i in range(3)]
    ours, _ = train(
        tx,
        eqx.filter(model.params, eqx.is_array),
        jax.tree.map(lambda *arrays: np.stack(arrays), *steps),
        apply=unifreeze.apply_updates,
    )
    assert_close(model.to_reference(ours), expected)


def rates(params, spec):
    """What one unit of update becomes, for each element."""
    tx = unifreeze.optimizer(params, spec, optax.identity())
    return jit(lambda ones: tx.update(ones, tx.init(ones))[0])(jax.tree.map(np.ones_like, params))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("train @blocks[:] decay 0.5", [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]),
        ("train @blocks[:3] decay 0.5", [1 / 4, 1 / 2, 1, 0, 0]),
        ("train @blocks[::2] lr 3 decay 0.5", [3 / 16, 0, 3 / 4, 0, 3]),
        ("train @blocks[:] decay 0.5; train @blocks[3] lr 7", [1 / 16, 1 / 8, 1 / 4, 7, 1]),
        ("train @blocks[:] decay 0.5; freeze @blocks[1]", [1 / 16, 0, 1 / 4, 1 / 2, 1]),
        ("train @blocks[1], blocks[3] decay 0.5", [0, 1 / 4, 0, 1, 0]),
        ("@blocks = blocks; train @blocks[1], blocks[3] decay 0.5", [0, 1 / 4, 0, 1, 0]),
        ("@blocks = blocks[::2]; train @blocks[:] decay 0.5", [1 / 4, 0, 1 / 2, 0, 1]),
    ],
)
def test_distance_counts_from_the_last_block_selected(spec, expected):
    listed = {"blocks": [noise({"kernel": (2, 3), "bias": (3,)}) for _ in range(5)]}
    stacked = {"blocks": noise({"kernel": (5, 2, 3), "bias": (5, 3)})}
    for name in ("kernel", "bias"):
        found = [float(block[name].mean()) for block in rates(listed, spec)["blocks"]]
        assert found == pytest.approx(expected)
    assert rates(stacked, spec)["blocks"]["bias"][:, 0].tolist() == pytest.approx(expected)


def test_a_stack_on_its_second_axis():
    params = {"blocks": noise({"kernel": (2, 3, 2), "bias": (2, 3)})}
    found = rates(params, "stacked blocks axis 1; train blocks[1:] decay 0.5")["blocks"]
    assert found["bias"].tolist() == found["kernel"][..., 1].tolist() == [[0, 0.5, 1]] * 2


def test_crossing_slices_of_one_array_have_their_own_rates():
    found = rates({"a": jnp.ones((3, 3))}, "train a[0] lr 2; train a[:, 2] lr 4")
    assert found["a"].tolist() == [[2, 2, 4], [0, 0, 4], [0, 0, 4]]


def test_rates_share_one_optimizer_and_leave_its_state_alone():
    params, grads = noise({"a": (4,), "b": (2,)}), noise({"a": (4,), "b": (2,)}, 1, (2,))
    inner = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, 0.9))
    tx = unifreeze.optimizer(params, "train a, b; train a[2:] lr 0.25", inner)
    (ours, state), (plain, plain_state) = train(tx, params, grads), train(inner, params, grads)
    assert_close(state.inner_states["train"].inner_state, plain_state)
    moved = (plain["a"] - params["a"]) * np.float32([1, 1, 0.25, 0.25])
    assert_close(ours, plain | {"a": params["a"] + moved})
