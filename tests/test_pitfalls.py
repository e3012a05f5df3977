"""The ways that freezing with plain optax goes wrong, in every container that can reach them."""

import warnings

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

import unifreeze


class NNXLayer(nnx.Module):
    def __init__(self, value):
        self.kernel = nnx.Param(value) if value is not None else nnx.data(None)


class NNXModel(nnx.Module):
    def __init__(self, layers):
        for name, value in layers.items():
            setattr(self, name, NNXLayer(value))


class EquinoxLayer(eqx.Module):
    weight: jax.Array | None


class EquinoxModel(eqx.Module):
    a: EquinoxLayer
    b: EquinoxLayer
    c: EquinoxLayer | None = None
    d: EquinoxLayer | None = None

    def __call__(self, x):
        raise AssertionError("the model was mistaken for a function that gives labels")


def linen(layers, box=lambda value: value):
    return {"params": {name: {"kernel": box(value)} for name, value in layers.items()}}


def boxed(value):
    return None if value is None else nn.Partitioned(value, (None,) * value.ndim)


CONTAINERS = {
    "haiku": lambda layers: {f"net/~/{name}": {"w": value} for name, value in layers.items()},
    "linen": linen,
    "frozen dict": lambda layers: FrozenDict(linen(layers)),
    "boxed": lambda layers: linen(layers, boxed),
    "nnx": NNXModel,
    "nnx state": lambda layers: nnx.state(NNXModel(layers)),
    "equinox": lambda layers: EquinoxModel(*map(EquinoxLayer, layers.values())),
    "torch": lambda layers: {f"{name}.weight": value for name, value in layers.items()},
    "plain": dict,
}


@pytest.fixture(params=CONTAINERS)
def make(request):
    """`make(a=..., b=...)` is a model with one array a layer; it flattens in that order."""

    def make(**layers):
        arrays = {name: None if x is None else jnp.asarray(x) for name, x in layers.items()}
        return CONTAINERS[request.param](arrays)

    return make


def step(tx, params, grads, steps=1):
    state = tx.init(params)
    for _ in range(steps):
        updates, state = tx.update(grads, state, params)
        params = unifreeze.apply_updates(params, updates)
    return params


def bits(array):
    return np.asarray(array).tobytes()


def test_a_frozen_leaf_does_not_receive_its_raw_gradient(make):
    params, grads = make(a=1.0, b=1.0), make(a=1.0, b=1.0)
    tx = unifreeze.optimizer(params, "train a", optax.sgd(0.25))
    updates, _ = tx.update(grads, tx.init(params), params)
    assert jax.tree.leaves(optax.apply_updates(params, updates)) == [0.75, 1.0]


def test_weight_decay_does_not_shrink_a_frozen_leaf(make):
    params = make(a=1.0, b=1.0)
    tx = unifreeze.optimizer(params, "freeze b", optax.adamw(0.5, weight_decay=0.5))
    assert jax.tree.leaves(step(tx, params, make(a=0.0, b=0.0))) == [0.75, 1.0]


def test_weight_decay_does_not_shrink_frozen_rows(make):
    params = make(a=np.ones((4, 2)), b=1.0)
    (table,) = [path for path in unifreeze.paths(params) if "a" in path.split(".")]
    tx = unifreeze.optimizer(params, f"train {table}[-1:]", optax.adamw(0.5, weight_decay=0.5))
    a, b = jax.tree.leaves(step(tx, params, make(a=np.zeros((4, 2)), b=0.0)))
    np.testing.assert_array_equal(a, [[1, 1], [1, 1], [1, 1], [0.75, 0.75]])
    assert b == 1.0


@pytest.mark.parametrize("where", ["before", "inside"])
def test_clipping_counts_trainable_gradients_only(make, where):
    params, clip = make(a=[0.0, 0.0], b=1.0), optax.clip_by_global_norm(1.0)
    if where == "before":
        tx = unifreeze.optimizer(params, "freeze b", optax.sgd(1.0), before=clip)
    else:
        tx = unifreeze.optimizer(params, "freeze b", optax.chain(clip, optax.sgd(1.0)))
    a, b = jax.tree.leaves(step(tx, params, make(a=[3.0, 4.0], b=1e6)))
    np.testing.assert_allclose(a, [-0.6, -0.8], rtol=1e-6)
    assert b == 1.0


def test_clipping_before_takes_one_norm_over_all_groups(make):
    params = make(a=0.0, b=1.0, c=0.0)
    groups = {"train": optax.sgd(1.0), "fast": optax.sgd(10.0)}
    clip = optax.clip_by_global_norm(1.0)
    tx = unifreeze.optimizer(params, "train a; train c as fast", groups, before=clip)
    result = jax.tree.leaves(step(tx, params, make(a=3.0, b=1e6, c=4.0)))
    np.testing.assert_allclose(result, [-0.6, 1.0, -8.0], rtol=1e-6)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_frozen_gradient_that_is_not_finite_harms_nothing(make, poison):
    params = make(a=1.0, b=1.0)
    guarded = optax.apply_if_finite(optax.sgd(0.25), max_consecutive_errors=5)
    tx = unifreeze.optimizer(params, "freeze b", guarded, before=optax.clip_by_global_norm(2.0))
    assert jax.tree.leaves(step(tx, params, make(a=1.0, b=poison))) == [0.75, 1.0]


def test_a_nan_in_frozen_rows_harms_nothing(make):
    params = make(a=[1.0, 1.0], b=1.0)
    (table,) = [path for path in unifreeze.paths(params) if "a" in path.split(".")]
    guarded = optax.apply_if_finite(optax.sgd(0.25), max_consecutive_errors=5)
    tx = unifreeze.optimizer(params, f"train {table}[1:]", guarded)
    a, _ = jax.tree.leaves(step(tx, params, make(a=[np.nan, 1.0], b=0.0)))
    np.testing.assert_array_equal(a, [1.0, 0.75])


def test_every_tree_comes_back_in_the_container_that_went_in(make):
    params, spec = make(a=1.0, b=2.0), "freeze b"
    tx = unifreeze.optimizer(params, spec, optax.adam(0.1))
    grads = unifreeze.grad(lambda params: sum(jax.tree.leaves(params)), spec)(params)
    updates, _ = tx.update(grads, tx.init(params), params)
    trees = [
        (grads, [1.0, 0.0]),
        (unifreeze.labels(params, spec), ["train", "frozen"]),
        (unifreeze.mask(params, spec), [True, False]),
        (unifreeze.stop_gradient(params, spec), [1.0, 2.0]),
        (unifreeze.combine(*unifreeze.partition(params, spec)), [1.0, 2.0]),
        (updates, [pytest.approx(-0.1, rel=1e-4), 0.0]),
        (unifreeze.apply_updates(params, updates), [pytest.approx(0.9, rel=1e-4), 2.0]),
    ]
    for tree, leaves in trees:
        assert type(tree) is type(params)
        assert jax.tree.structure(tree) == jax.tree.structure(params)
        assert jax.tree.leaves(tree) == leaves


def test_a_callable_module_is_never_called():
    params = CONTAINERS["equinox"]({"a": jnp.array(1.0), "b": jnp.array(1.0)})
    assert callable(unifreeze.labels(params, "train a"))
    groups = {"train": optax.sgd(0.25), "fast": optax.sgd(0.5)}
    tx = unifreeze.optimizer(params, "train a; train b as fast", groups)
    assert jax.tree.leaves(step(tx, params, params)) == [0.75, 0.5]


@pytest.mark.parametrize("held", [lambda model: model, nnx.state], ids=["module", "state"])
def test_nnx_optimizer_accepts_it(held):
    model = NNXModel({"a": jnp.array(1.0), "b": jnp.array(1.0)})
    tx = unifreeze.optimizer(held(model), "freeze b", optax.sgd(0.25, momentum=0.5))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, nnx.grad(lambda m: m.a.kernel[...] + m.b.kernel[...])(model))
    assert jax.tree.leaves(model) == [0.375, 1.0]


@pytest.mark.parametrize(
    "inner",
    [optax.adamw(0.1), optax.lamb(0.1), optax.adafactor(0.1), optax.contrib.muon(0.1)],
    ids=["adamw", "lamb", "adafactor", "muon"],
)
def test_none_in_the_tree(make, inner):
    a, b, grad = np.random.default_rng(0).normal(size=(3, 4, 3)).astype(np.float32)
    params = make(a=a, b=b, c=None)
    tx = unifreeze.optimizer(params, "freeze b", inner)
    result = step(tx, params, make(a=grad, b=grad, c=None))
    alone = {"a": jnp.asarray(a)}
    updates, _ = inner.update({"a": jnp.asarray(grad)}, inner.init(alone), alone)
    assert jax.tree.structure(result) == jax.tree.structure(params)
    np.testing.assert_allclose(jax.tree.leaves(result)[0], a + updates["a"], rtol=1e-5)
    assert bits(jax.tree.leaves(result)[1]) == bits(b)


@pytest.mark.parametrize("gradient", ["unifreeze", "allow_int"])
def test_integers_and_keys_need_no_rule(make, gradient):
    key = jax.random.key(7)
    params = make(a=1.0, b=np.int32(2**24 + 1), c=key, d=True)
    tx = unifreeze.optimizer(params, "", optax.adamw(0.5, weight_decay=0.5))

    def loss(params):
        return 0.0 * jax.tree.leaves(params)[0]

    grad = unifreeze.grad(loss, "") if gradient == "unifreeze" else jax.grad(loss, allow_int=True)
    a, b, c, d = jax.tree.leaves(step(tx, params, grad(params)))
    assert a == 0.75
    assert (b.dtype, int(b)) == (jnp.int32, 2**24 + 1)
    assert c.dtype == key.dtype and c == key
    assert d.dtype == jnp.bool_ and d


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_negative_zero_and_denormals_keep_their_bits(make, jit):
    delicate = np.array([-0.0, 1e-42, -1e-42, 1.0], np.float32)
    params, grads = make(a=delicate, b=delicate.copy()), make(a=np.ones(4), b=np.ones(4))
    (table,) = [path for path in unifreeze.paths(params) if "a" in path.split(".")]
    tx = unifreeze.optimizer(params, f"train {table}[-1:]", optax.sgd(0.25))
    a, b = jax.tree.leaves(jit(lambda params, grads: step(tx, params, grads))(params, grads))
    assert bits(a) == bits(delicate[:3]) + bits(np.float32(0.75))
    assert bits(b) == bits(delicate)


def test_one_array_at_two_paths_is_a_warning_that_names_both(make):
    shared = jnp.ones(3)
    params = make(a=shared, b=shared)
    with pytest.warns(UserWarning) as caught:
        unifreeze.optimizer(params, "freeze b", optax.sgd(0.1))
    (message,) = [str(warning.message) for warning in caught]
    for path in unifreeze.paths(params):
        assert f"'{path}'" in message


def test_equal_arrays_are_not_mistaken_for_one(make):
    params = make(a=np.ones(3), b=np.ones(3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unifreeze.optimizer(params, "freeze b", optax.sgd(0.1))
    assert not caught


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
@pytest.mark.parametrize(
    ("wrong", "hint"),
    [("embde", "embed"), ("blocks[0].atn", "attn"), ("attn.query", "**.attn.query")],
)
def test_a_wrong_path_beside_a_good_one_is_an_error(framework, wrong, hint):
    params = zoo.build("transformer", framework).params
    for spec in (f"freeze head, {wrong}", f"freeze {wrong}; freeze head"):
        with pytest.raises(unifreeze.SpecError) as error:
            unifreeze.optimizer(params, spec, optax.sgd(0.1))
        assert f"'{wrong}'" in str(error.value)
        assert hint in str(error.value)


def test_accumulation_keeps_a_buffer_for_what_trains(make):
    params = make(a=np.ones(3), b=np.ones(1000))
    tx = unifreeze.optimizer(params, "freeze b", optax.MultiSteps(optax.sgd(0.25), 2))
    state = tx.init(params)
    assert [leaf.shape for leaf in jax.tree.leaves(state) if leaf.ndim] == [(3,)]
    for size, expected in [(1.0, 1.0), (3.0, 0.5)]:
        updates, state = tx.update(make(a=np.full(3, size), b=np.ones(1000)), state, params)
        params = unifreeze.apply_updates(params, updates)
        chex.assert_trees_all_equal(jax.tree.leaves(params), [np.full(3, expected), np.ones(1000)])
