"""Optimizers that call the loss or keep their own parameters, against plain optax."""

import pickle
import textwrap
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import unifreeze
from unifreeze import SpecError, SpecWarning

RNG = np.random.default_rng(0)
PARAMS = {
    "blocks": {"kernel": jnp.asarray(RNG.normal(size=(3, 2, 2)), "f"), "bias": jnp.ones((3, 2))},
    "head": {"kernel": jnp.asarray(RNG.normal(size=(2, 2)), "f")},
}
SPEC = "train head, blocks.kernel[-1:]"
PART = [PARAMS["blocks"]["kernel"][-1:], PARAMS["head"]["kernel"]]


def loss(params):
    x = (params["blocks"]["kernel"].sum(0) + params["blocks"]["bias"][0]) @ params["head"]["kernel"]
    return (jnp.tanh(x) ** 2).sum()


def whole(part):
    kernel = PARAMS["blocks"]["kernel"].at[-1:].set(part[0])
    return {"blocks": PARAMS["blocks"] | {"kernel": kernel}, "head": {"kernel": part[1]}}


def loss_of_part(part):
    return loss(whole(part))


def train(tx, params, fn, extra=lambda fn: {}):
    @jax.jit
    def step(params, state):
        grads = jax.grad(fn)(getattr(params, "fast", params))
        updates, state = tx.update(grads, state, params, **extra(fn))
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(3):
        params, state = step(params, state)
    return params, state


@pytest.mark.parametrize(
    ("tx", "extra"),
    [
        (contrib.sophia(0.01, gamma=50, update_interval=1), lambda fn: {"obj_fn": fn}),
        (
            contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True),
            lambda fn: {"grad_fn": lambda params, _: jax.grad(fn)(params)},
        ),
    ],
    ids=["sophia", "sam"],
)
def test_functions_of_the_whole_model_reach_the_optimizer(tx, extra):
    ours, _ = train(unifreeze.optimizer(PARAMS, SPEC, tx), PARAMS, loss, extra)
    chex.assert_trees_all_close(ours, whole(train(tx, PART, loss_of_part, extra)[0]), atol=1e-5)


def test_lookahead_goes_around():
    adam, synced = optax.adam(0.1), optax.LookaheadParams.init_synced
    with pytest.raises(SpecError, match=r"optax.lookahead\(unifreeze.optimizer\("):
        unifreeze.optimizer(PARAMS, SPEC, optax.lookahead(adam, 2, 0.5)).init(PARAMS)
    around = optax.lookahead(unifreeze.optimizer(PARAMS, SPEC, adam), 2, 0.5)
    ours, _ = train(around, synced(PARAMS), loss)
    theirs, _ = train(optax.lookahead(adam, 2, 0.5), synced(PART), loss_of_part)
    chex.assert_trees_all_close(tuple(ours), tuple(map(whole, theirs)), atol=1e-5)


@pytest.mark.parametrize("before", [None, optax.identity()])
def test_the_error_for_schedule_free_evaluation_shows_code_that_works(before):
    tx = contrib.schedule_free_adamw(0.1)
    params, state = train(unifreeze.optimizer(PARAMS, SPEC, tx, before=before), PARAMS, loss)
    state = pickle.loads(pickle.dumps(state))
    assert not hasattr(state, "b1")
    with pytest.raises(SpecError) as caught:
        contrib.schedule_free_eval_params(state, params)
    code = [line for line in str(caught.value).splitlines() if line.startswith(" ")]
    names = globals() | {"params": params, "state": state, "spec": SPEC}
    exec(textwrap.dedent("\n".join(code)), names)
    part, plain = train(tx, PART, loss_of_part)
    want = whole(contrib.schedule_free_eval_params(plain, part))
    chex.assert_trees_all_close(names["for_evaluation"], want, atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "tx"),
    [
        ("train head lr 0.1", contrib.schedule_free_adamw()),
        ("train @blocks decay 0.5", contrib.schedule_free_sgd()),
        ("train head; train blocks[0] lr 2 from 5", contrib.schedule_free_sgd()),
        ("train ** lr 0.1", optax.MultiSteps(optax.chain(contrib.schedule_free_sgd()), 2)),
        ("train ** lr 0.1", contrib.sam(optax.sgd(0.1), optax.sgd(0.1))),
    ],
)
def test_a_rate_warns_if_the_optimizer_keeps_its_own_parameters(spec, tx):
    with pytest.warns(SpecWarning, match="keeps its own copy"):
        unifreeze.optimizer(jax.eval_shape(lambda: PARAMS), spec, tx)


def test_other_rates_do_not_warn():
    groups = {"train": contrib.schedule_free_adamw(), "slow": optax.adamw(0.1)}
    with warnings.catch_warnings(action="error"):
        unifreeze.optimizer(PARAMS, "train head lr 1; train @blocks as slow decay 0.5", groups)
