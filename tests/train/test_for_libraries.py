"""Optimizers made before there is a model, config objects, and resetting one group."""

import equinox as eqx
import jax
import jax.numpy as jnp
import ml_collections
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from train.loops import assert_same_bits, jit, noise, train

import unifreeze
from unifreeze import SpecError

SHAPES = {"head": {"kernel": (3, 2)}, "stack": (4, 2), "body": {"kernel": (2, 2)}}
SPEC = "train body, stack[1:]; set stack[[1, 3]] as new; train head as new from 1"
ADAMS = {"train": optax.adam(0.1), "new": optax.adam(0.2)}


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_an_optimizer_without_a_model_moves_what_the_spec_says(framework):
    model = zoo.build("mlp", framework, stacked=True)
    spec = "train @head; train @blocks[-2:] decay 0.5"
    params = nnx.state(model.params, nnx.Param) if framework == "nnx" else model.params
    params = eqx.filter(params, eqx.is_array)
    state = unifreeze.optimizer(None, spec, optax.sgd(1.0)).init(params)
    # Another object, as after a restart, and one that never sees the parameters.
    tx = unifreeze.optimizer(None, spec, optax.sgd(1.0))
    updates, _ = jit(tx.update)(jax.tree.map(np.ones_like, params), state)
    rates = {"head": 1, "blocks.3": 1, "blocks.2": 0.5}
    for name, update in model.to_reference(updates).items():
        assert (update == -rates.get(name.rsplit(".", 2)[0], 0)).all(), name


def test_it_has_the_state_of_one_made_with_the_model_and_serves_several_models():
    tx = unifreeze.optimizer(None, SPEC, ADAMS)
    models = noise(SHAPES), noise(SHAPES | {"stack": (6, 2)})
    states = [tx.init(params) for params in models]
    for params, state in zip(models, states, strict=True):
        bound = unifreeze.optimizer(params, SPEC, ADAMS)
        assert_same_bits(state, bound.init(params))
        assert_same_bits(jit(tx.update)(params, state), jit(bound.update)(params, state))


def test_it_works_in_nnx_and_with_tree_map_params():
    model = zoo.build("mlp", "nnx")
    tx = unifreeze.optimizer(None, "train @head", optax.sgd(1.0, momentum=0.9))
    with pytest.raises(SpecError, match="Call init first"):
        optax.tree_map_params(tx, lambda x: x, ())
    params = nnx.state(model.params, nnx.Param)
    shifted = optax.tree_map_params(tx, lambda x: x + 1, tx.init(params))
    assert [x.min() for x in jax.tree.leaves(shifted)] == [1, 1]
    nnx.Optimizer(model.params, tx, wrt=nnx.Param).update(model.params, params)
    moved = {name for name, x in model.to_reference(model.params).items() if not x.any()}
    assert moved == {"head.weight", "head.bias"}


def test_what_needs_no_model_is_checked_at_once():
    for spec, transforms, message in [
        ("trian head", optax.sgd(1), "expected 'train'"),
        ("train head as new", {"mew": optax.sgd(1)}, "Did you mean 'new'"),
        ("train head", 0.1, "must be an optax optimizer"),
    ]:
        with pytest.raises(SpecError, match=message):
            unifreeze.optimizer(None, spec, transforms)


def test_a_half_needs_a_plan():
    params, spec = noise(SHAPES), "train head, stack[1:]"
    trainable, _ = unifreeze.partition(params, spec)
    with pytest.raises(SpecError, match=r"'body\.kernel' is None"):
        unifreeze.optimizer(None, spec, optax.adam(1)).init(trainable)
    state = unifreeze.optimizer(None, unifreeze.plan(params, spec), optax.adam(1)).init(trainable)
    assert optax.tree.get(state, "mu")["stack"].shape == (3, 2)
    norm = eqx.nn.LayerNorm(2, use_weight=False)
    whole = eqx.nn.Sequential([norm, eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0))])
    assert len(jax.tree.leaves(unifreeze.optimizer(None, "", optax.adam(1)).init(whole))) == 5


def test_other_parts_of_a_model_are_refused_too():
    spec, sgd = "freeze blocks[-1]", optax.sgd(1)
    listed = {"blocks": [{"W": jnp.ones((2, 2))} for _ in range(3)]}
    stacked = {"blocks": {"kernel": jnp.ones((4, 2, 2)), "bias": jnp.ones((4, 2))}}
    for model in (listed, stacked, zoo.build("mlp", "nnx").params):
        with pytest.raises(SpecError, match="only a part of the model"):
            unifreeze.optimizer(None, spec, sgd).init(unifreeze.partition(model, spec)[0])
    masked = optax.masked(unifreeze.optimizer(None, spec, sgd), {"blocks": [True, True, False]})
    with pytest.raises(SpecError, match=r"'blocks\.2' is masked"):
        masked.init(listed)


def test_what_only_some_layers_have_is_no_sign_of_a_half():
    one = jnp.ones((2, 2))
    params = {
        "blocks": [{"w1": one, "proj": None}, {"w1": one, "proj": one}],
        "z": [one, None, one],
    }
    assert len(jax.tree.leaves(unifreeze.optimizer(None, "", optax.trace(0.9)).init(params))) == 5


def test_a_filtered_model_that_has_lost_its_tie_is_refused_and_the_fix_works():
    key = jax.random.key(0)
    layers = eqx.nn.Embedding(3, 2, key=key), eqx.nn.Linear(2, 3, use_bias=False, key=key)
    tied = eqx.nn.Shared(layers, lambda x: x[1].weight, lambda x: x[0].weight)
    arrays = eqx.filter(tied, eqx.is_array)
    with pytest.raises(SpecError, match="the model or its shapes in place of None"):
        unifreeze.optimizer(None, "", optax.trace(0.9)).init(arrays)
    state = unifreeze.optimizer(tied, "", optax.trace(0.9)).init(arrays)
    assert [x.shape for x in jax.tree.leaves(state)] == [(3, 2)]


@pytest.mark.parametrize("config", [ml_collections.ConfigDict, ml_collections.FrozenConfigDict])
def test_a_config_dict_is_a_spec_and_a_dict_of_optimizers(config):
    params = noise(SHAPES)
    spec = config({"**": "frozen", "head/kernel": "new", "body": "train"})
    tx = unifreeze.optimizer(params, spec, config({"train": optax.sgd(1), "new": optax.sgd(2)}))
    updates, _ = tx.update(jax.tree.map(np.ones_like, params), tx.init(params))
    assert jax.tree.map(lambda x: x.max(), updates) == {
        "head": {"kernel": -2},
        "body": {"kernel": -1},
        "stack": 0,
    }


def of_new_group(new, others):
    """The elements of the group `new` from one tree, and all others from another."""
    rows = np.array([False, True, False, True])[:, None]
    return others | {"head": new["head"], "stack": jnp.where(rows, new["stack"], others["stack"])}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (jnp.float32, {}),
        (jnp.bfloat16, {"master": jnp.float32, "compact": True, "before": optax.trace(0.5)}),
    ],
)
def test_a_reset_group_runs_as_from_the_start_and_the_others_as_if_nothing_happened(dtype, options):
    spec = SPEC.removesuffix(" from 1")
    params, grads = noise(SHAPES, dtype=dtype), noise(SHAPES, 1, (2,), dtype)
    tx = optax.chain(optax.identity(), unifreeze.optimizer(params, spec, ADAMS, **options))

    @jit
    def run(params, state):
        def step(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, state), grads)[0]

    before, state = run(params, tx.init(params))
    params = of_new_group(noise(SHAPES, 2, dtype=dtype), before)
    reset = jit(
        lambda state, params: unifreeze.reset_group(state, tx.init(params), params, spec, "new")
    )
    expected = of_new_group(run(params, tx.init(params))[0], run(before, state)[0])
    assert_same_bits(run(params, reset(state, params))[0], expected)


def test_a_reset_reaches_every_stage_and_keeps_the_runs_step():
    params = noise(SHAPES)
    plan = unifreeze.plan(params, SPEC)
    half, tx = unifreeze.partition(params, plan)[0], unifreeze.optimizer(params, plan, ADAMS)
    _, state = train(tx, half, noise(half, 1, (3,)))
    state = unifreeze.reset_group(state, tx.init(half), half, plan, "new")
    names = ("train", "new", "new from 1")
    assert [optax.tree.get(state.inner_states[name], "count") for name in names] == [3, 0, 0]
    assert state.step == 3
    with pytest.raises(SpecError, match=r"'mew' is no group.*Did you mean 'new'"):
        unifreeze.reset_group(state, state, params, SPEC, "mew")
    with pytest.raises(SpecError, match="states of one optimizer"):
        unifreeze.reset_group(state, optax.adam(1).init(params), params, SPEC, "new")


def test_a_count_that_serves_all_groups_is_reset_only_if_there_is_one_group():
    params, before = noise(SHAPES), optax.scale_by_adam()
    fresh = unifreeze.optimizer(params, SPEC, ADAMS, before=before).init(params)
    with pytest.raises(SpecError, match="one step count for all groups"):
        unifreeze.reset_group(fresh, fresh, params, SPEC, "new")
    fresh = unifreeze.optimizer(params, "train head", optax.sgd(1), before=before).init(params)
    used = jax.tree.map(lambda x: np.ones_like(x), fresh)
    state = unifreeze.reset_group(used, fresh, params, "train head", "train")
    assert_same_bits(state.before, fresh.before)
    assert state.step == 1


@pytest.mark.parametrize(
    "spec",
    ["train stack[:1] from 500; train stack[1:] from 1000", "train head; train body until 2"],
)
def test_a_reset_does_not_depend_on_the_order_of_keys_that_jit_leaves(spec):
    params = noise(SHAPES)
    tx = unifreeze.optimizer(params, spec, optax.adam(1.0))
    used = jit(tx.update)(params, tx.init(params))[1]
    reset = unifreeze.reset_group(used, tx.init(params), params, spec, "train")
    assert_same_bits(reset.inner_states, tx.init(params).inner_states)
