"""The optimizer drops into each framework's own training loop, unchanged."""

import functools
import re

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
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import unifreeze

SPEC = "train @blocks[-2:], @head"
ADAMW = optax.adamw(1e-2, weight_decay=0.1, eps=1e-4)
STEPS = 3
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def trains(name):
    return re.match(r"blocks\.[23]\.|head\.", name) is not None


@functools.cache
def mlp_by_hand():
    flat = zoo.weights("mlp")
    grad = jax.jit(jax.grad(lambda own: zoo.reference.loss("mlp", flat | own, zoo.batch("mlp"))))
    own = {name: array for name, array in flat.items() if trains(name)}
    state = ADAMW.init(own)
    for _ in range(STEPS):
        updates, state = ADAMW.update(grad(own), state, own)
        own = optax.apply_updates(own, updates)
    return flat | own


def assert_mlp_trained(result):
    chex.assert_trees_all_close(result, mlp_by_hand(), **CLOSE)
    for name, start in zoo.weights("mlp").items():
        assert (np.asarray(result[name]).tobytes() != start.tobytes()) == trains(name), name


def box(params):
    return jax.tree.map(lambda array: nn.Partitioned(array, (None,) * array.ndim), params)


def own_grad(fn):
    return unifreeze.grad(fn, SPEC)


@pytest.mark.parametrize(
    ("container", "stacked", "grad"),
    [
        pytest.param(dict, False, jax.grad, id="dict"),
        pytest.param(FrozenDict, False, own_grad, id="FrozenDict"),
        pytest.param(box, False, jax.grad, id="boxed"),
        pytest.param(lambda tree: FrozenDict(box(tree)), True, own_grad, id="stacked and boxed"),
    ],
)
def test_flax_train_state(container, stacked, grad):
    model = zoo.build("mlp", "linen", stacked)
    params = container(model.params["params"])
    tx = unifreeze.optimizer(params, SPEC, ADAMW)
    state = TrainState.create(apply_fn=None, params=params, tx=tx)

    @jax.jit
    def step(state):
        grads = grad(lambda p: model.loss({"params": nn.unbox(p)}, model.batch))(state.params)
        return state.apply_gradients(grads=grads)

    for _ in range(STEPS):
        state = step(state)
    assert jax.tree.structure(state.params) == jax.tree.structure(params)
    assert_mlp_trained(model.to_reference(nn.unbox(state.params)))


@pytest.mark.parametrize("stacked", [False, True], ids=["listed", "stacked"])
@pytest.mark.parametrize("grad", [nnx.grad, own_grad], ids=["nnx", "own"])
def test_nnx_optimizer(stacked, grad):
    model = zoo.build("mlp", "nnx", stacked)
    module = model.params
    optimizer = nnx.Optimizer(module, unifreeze.optimizer(module, SPEC, ADAMW), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer):
        optimizer.update(module, grad(model.loss)(module, model.batch))

    for _ in range(STEPS):
        step(module, optimizer)
    assert_mlp_trained(model.to_reference(module))


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.stem = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(self.stem(x))))


def train_noisy(module, optimizer, value_and_grad, jit):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(16, 4)), jnp.float32)

    def loss(module):
        y = module(x)
        return jnp.mean((y - 1) ** 2), y

    @jit
    def step(module, optimizer):
        (_, y), grads = value_and_grad(loss, has_aux=True)(module)
        optimizer.update(module, grads)
        return y

    outputs = [step(module, optimizer) for _ in range(STEPS)]
    return outputs, nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngKey)))


@functools.cache
def noisy_by_hand():
    module, wrt = Noisy(), nnx.All(nnx.Param, nnx.Not(nnx.PathContains("stem")))
    value_and_grad = functools.partial(nnx.value_and_grad, argnums=nnx.DiffState(0, wrt))
    return train_noisy(module, nnx.Optimizer(module, ADAMW, wrt=wrt), value_and_grad, nnx.jit)


@pytest.mark.parametrize("jit", [nnx.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.parametrize(
    "value_and_grad",
    [nnx.value_and_grad, functools.partial(unifreeze.value_and_grad, spec="freeze stem")],
    ids=["nnx", "own"],
)
def test_nnx_dropout_and_batch_norm_advance(value_and_grad, jit):
    module, start = Noisy(), Noisy()
    tx = unifreeze.optimizer(module, "freeze stem", ADAMW)
    result = train_noisy(module, nnx.Optimizer(module, tx, wrt=nnx.Param), value_and_grad, jit)
    chex.assert_trees_all_close(result, noisy_by_hand(), **CLOSE)
    assert module.dropout.rngs.count[...] == start.dropout.rngs.count[...] + STEPS
    assert np.all(module.norm.mean[...] != start.norm.mean[...])
    chex.assert_trees_all_equal(jax.tree.leaves(module.stem), jax.tree.leaves(start.stem))


@pytest.mark.parametrize("stacked", [False, True], ids=["listed", "stacked"])
@pytest.mark.parametrize("grad", [eqx.filter_grad, own_grad], ids=["equinox", "own"])
def test_equinox_apply_updates(stacked, grad):
    # A function and an integer table, which Equinox's own loop filters out or turns into None.
    model = zoo.build("mlp", "equinox", stacked)
    tree = {"net": model.params, "activation": jax.nn.relu, "table": jnp.arange(3)}
    tx = unifreeze.optimizer(tree, SPEC, ADAMW)

    @eqx.filter_jit
    def step(tree, state):
        grads = grad(lambda tree: model.loss(tree["net"], model.batch))(tree)
        updates, state = tx.update(grads, state, eqx.filter(tree, eqx.is_array))
        return eqx.apply_updates(tree, updates), state

    state = tx.init(eqx.filter(tree, eqx.is_array))
    for _ in range(STEPS):
        tree, state = step(tree, state)
    assert_mlp_trained(model.to_reference(tree["net"]))
    assert tree["activation"] is jax.nn.relu
    chex.assert_trees_all_equal(tree["table"], jnp.arange(3), strict=True)


def optax_loop(params, spec, loss):
    tx = unifreeze.optimizer(params, spec, ADAMW)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(STEPS):
        params, state = step(params, state)
    return params


def test_haiku_with_optax_apply_updates():
    model = zoo.build("mlp", "haiku")
    params = optax_loop(model.params, SPEC, lambda params: model.loss(params, model.batch))
    assert_mlp_trained(model.to_reference(params))


def test_a_pytorch_style_flat_dict():
    flat = jax.tree.map(jnp.asarray, zoo.weights("mlp"))
    assert_mlp_trained(
        optax_loop(flat, SPEC, lambda flat: zoo.reference.loss("mlp", flat, zoo.batch("mlp")))
    )


def test_four_frameworks_in_one_tree():
    models = {name: zoo.build("mlp", name, stacked=name == "nnx") for name in zoo.FRAMEWORKS}
    spec = [f"train {name}.@blocks[-2:], {name}.@head" for name in models]

    def loss(tree):
        return sum(model.loss(tree[name], model.batch) for name, model in models.items())

    tree = optax_loop({name: model.params for name, model in models.items()}, spec, loss)
    for name, model in models.items():
        assert_mlp_trained(model.to_reference(tree[name]))
