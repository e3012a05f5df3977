"""`cast_frozen`, against weights rounded by hand."""

import functools

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import unifreeze
from unifreeze import SpecError, cast_frozen

SPEC = "train @blocks[-2:], @head"
TRAINED = ("blocks.2", "blocks.3", "head")


def dtypes(tree):
    return jax.tree.map(lambda x: str(x.dtype), tree)


def test_only_what_never_trains_is_cast():
    names = ("frozen", "trained", "later", "sliced")
    params = {name: jnp.ones((4, 2)) for name in names}
    params |= {"index": jnp.int32(16777217), "key": jax.random.key(0), "wave": jnp.ones(2) * 1j}
    tree = {"params": params, "batch_stats": {"mean": jnp.ones(2)}}
    cast = cast_frozen(tree, "train trained, sliced[:1]; train later from 9")
    assert cast["params"].pop("frozen").dtype == jnp.bfloat16
    assert all(value is params[name] for name, value in cast["params"].items())
    assert cast["batch_stats"]["mean"] is tree["batch_stats"]["mean"]


def test_an_unknown_sibling_of_params_is_not_cast():
    tree = {"params": {"w": jnp.ones(2)}, "noise": {"n": jnp.ones(2)}}
    cast = dtypes(cast_frozen(tree, "freeze w, noise"))
    assert cast == {"params": {"w": "bfloat16"}, "noise": {"n": "float32"}}


def test_sharding_boxes_numpy_and_shapes():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    sharding = NamedSharding(mesh, P("x"))
    tree = {
        "array": nn.Partitioned(jax.device_put(np.ones(4, np.float32), sharding), ("x",)),
        "shape": jax.ShapeDtypeStruct((4,), jnp.float32, sharding=sharding),
        "host": np.ones(4, np.float32),
    }
    cast = cast_frozen(tree, "freeze **")
    assert [x.dtype for x in jax.tree.leaves(cast)] == [jnp.bfloat16] * 3
    assert jax.tree.map(type, cast) == jax.tree.map(type, tree)
    assert cast["array"].value.sharding == cast["shape"].sharding == sharding


def test_the_summary_shows_the_bytes_saved():
    tree = {"body": np.ones((100, 50), np.float32), "head": np.ones(10, np.float32)}
    assert "saved" not in str(unifreeze.summary(tree, "train head"))
    summary = unifreeze.summary(cast_frozen(tree, "train head"), "train head")
    assert (summary.frozen_bytes, summary.trainable_bytes) == (10_000, 40)
    assert "10.0 kB saved" in str(summary)


@pytest.mark.parametrize("dtype", [jnp.int8, "bf16", None])
def test_a_dtype_that_is_not_floating(dtype):
    with pytest.raises(SpecError, match="floating-point dtype"):
        cast_frozen({"w": jnp.ones(2)}, "freeze w", dtype)


def test_values_that_the_dtype_cannot_hold():
    assert cast_frozen({"w": jnp.array([-np.inf, 6e4])}, "freeze w", "float16")["w"][1] == 6e4
    with pytest.raises(SpecError, match=r"'big' has values beyond ±65504"):
        cast_frozen({"big": jnp.array([1.0, -1e5])}, "freeze big", "float16")


@functools.cache
def step_by_hand(name):
    """The weights with the frozen ones rounded, and after one step of SGD."""
    start = {
        key: value
        if key.startswith(TRAINED) or "running" in key
        else value.astype(jnp.bfloat16).astype(np.float32)
        for key, value in zoo.weights(name).items()
    }
    grads = jax.jit(jax.grad(functools.partial(zoo.reference.loss, name)))(start, zoo.batch(name))
    moves = {k: 0.1 * g for k, g in grads.items() if k.startswith(TRAINED) and "running" not in k}
    return {key: value - np.asarray(moves.get(key, 0)) for key, value in start.items()}


@pytest.mark.parametrize(
    ("framework", "name"),
    [*((f, "convnet") for f in zoo.FRAMEWORKS), ("haiku", "mlp"), ("equinox", "mlp")],
)
def test_an_optimizer_and_a_plan_made_before_the_cast_train_the_model(framework, name):
    model = zoo.build(name, framework)
    plan = unifreeze.plan(model.params, SPEC)
    tx = unifreeze.optimizer(model.params, plan, optax.sgd(0.1, momentum=0.9))
    # The convolutions of these two do not promote their operands.
    widen = name == "convnet" and framework in ("haiku", "equinox")

    def loss(params):
        return model.loss(cast_frozen(params, plan, jnp.float32) if widen else params, model.batch)

    @eqx.filter_jit
    def step(params, state):
        updates, _ = tx.update(unifreeze.grad(loss, plan)(params), state, params)
        return unifreeze.apply_updates(params, updates)

    after = model.to_reference(step(cast_frozen(model.params, plan), tx.init(model.params)))
    for key, expected in step_by_hand(name).items():
        kept = key.startswith(TRAINED) or "running" in key
        assert after[key].dtype == (np.float32 if kept else jnp.bfloat16)
        chex.assert_trees_all_close(after[key].astype(np.float32), expected, atol=1e-5)


def test_an_nnx_module_widened_inside_a_held_loss_still_advances_its_statistics():
    model = zoo.build("convnet", "nnx")
    module = cast_frozen(model.params, SPEC)

    def loss(module):
        return cast_frozen(module, SPEC, jnp.float32)(model.batch[0]).sum()

    nnx.jit(unifreeze.hold_norms(loss, SPEC))(module)
    before, after = zoo.weights("convnet"), model.to_reference(module)
    means = [f"blocks.{i}.norm.running_mean" for i in range(zoo.DEPTH)]
    assert [(before[key] != after[key]).any() for key in means] == [False, False, True, True]
