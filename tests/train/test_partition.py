"""`partition`, `combine` and `stop_gradient`, on whole arrays and on slices."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from flax import nnx
from train.loops import assert_close, assert_same_bits, jit, noise

import unifreeze

SLICES = {
    "rows": ("train table[-2:]", [np.s_[-2:]]),
    "columns": ("train table[:, 1:3]", [np.s_[:, 1:3]]),
    "corner": ("train table[2:, :3]", [np.s_[2:, :3]]),
    "strided": ("train table[1::8]", [np.s_[1::8]]),
    "finely strided": ("train table[::2, ::2]", [np.s_[::2, ::2]]),
    "L": ("train table[:2], table[:, -1:]", [np.s_[:2], np.s_[:, -1:]]),
    "ring": ("train table except table[1:-1, 1:-1]", [0, -1, np.s_[:, 0], np.s_[:, -1]]),
}


@pytest.mark.parametrize("name", SLICES)
def test_a_slice_comes_out_and_goes_back(name):
    dtype = jnp.bfloat16 if "strided" in name else jnp.float32
    spec, indices = SLICES[name]
    table, mask = np.arange(100).reshape(20, 5).astype(dtype), np.zeros((20, 5), bool)
    for index in indices:
        mask[index] = True
    params = {"table": jnp.asarray(table), "other": jnp.ones(2)}

    @jit
    def run(params):
        trainable, frozen = unifreeze.partition(params, spec)
        negated = unifreeze.combine(jax.tree.map(jnp.negative, trainable), frozen)
        stopped, pull_back = jax.vjp(lambda p: unifreeze.stop_gradient(p, spec), params)
        return trainable, frozen, negated, stopped, pull_back(params)[0]

    trainable, frozen, negated, stopped, grads = run(params)
    assert trainable["other"] is None
    assert sorted(trainable["table"].ravel().tolist()) == table[mask].tolist()
    if len(indices) == 1:
        assert_same_bits(trainable["table"], table[indices[0]])
    assert_same_bits(jit(unifreeze.combine)(trainable, frozen), params)
    assert_same_bits(negated, params | {"table": np.where(mask, -table, table)})
    assert_same_bits(stopped, params)
    assert_close(grads, {"table": table * mask, "other": np.zeros(2, np.float32)})


def is_trained(name):
    return name.startswith(("blocks.1.", "blocks.3.", "head.")) and "running" not in name


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
@pytest.mark.parametrize(("name", "stacked"), [("mlp", True), ("convnet", False)])
def test_every_framework_under_jit(name, framework, stacked):
    model, weights = zoo.build(name, framework, stacked), zoo.weights(name)
    spec = "train @blocks[1::2], head"

    @eqx.filter_jit
    def doubled(trainable, frozen):
        return unifreeze.combine(jax.tree.map(lambda x: 2 * x, trainable), frozen)

    trainable, frozen = unifreeze.partition(model.params, spec)
    size = sum(array.size for key, array in weights.items() if is_trained(key))
    assert sum(x.size for x in jax.tree.leaves(trainable)) == size
    whole = doubled(trainable, frozen)
    assert type(whole) is type(model.params)
    expected = {key: array * (1 + is_trained(key)) for key, array in weights.items()}
    assert_same_bits(model.to_reference(whole), expected)


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_stop_gradient_on_a_stack(framework):
    model = zoo.build("mlp", framework, stacked=True)

    def loss(params):
        return model.loss(unifreeze.stop_gradient(params, "train @blocks[1::2], head"), model.batch)

    grads = model.to_reference(eqx.filter_jit(eqx.filter_grad(loss))(model.params))
    dense = DENSE(zoo.weights("mlp"), model.batch)
    assert_close(grads, {key: np.asarray(g) * is_trained(key) for key, g in dense.items()})


DENSE = jit(jax.grad(lambda flat, batch: zoo.reference.loss("mlp", flat, batch)))


def test_halves_that_do_not_belong_together_are_refused():
    params = noise({"a": (4, 2), "b": (2,)})
    trainable, frozen = unifreeze.partition(params, "train a[2:]")
    others = [unifreeze.partition(params, spec)[0] for spec in ("train a[1:]", "train a[2:], b")]
    for halves in [(frozen, trainable), *((other, frozen) for other in others)]:
        with pytest.raises(unifreeze.SpecError, match="two halves of one partition"):
            unifreeze.combine(*halves)


def test_the_frozen_half_may_be_stored_in_less_precision():
    trainable, frozen = unifreeze.partition({"a": jnp.full(2, 1 + 2**-12)}, "train a[1:]")
    whole = unifreeze.combine(trainable, jax.tree.map(lambda x: x.astype(jnp.bfloat16), frozen))
    assert whole["a"].tolist() == [1, 1 + 2**-12]


def test_halves_of_an_nnx_module_with_equal_shapes_are_not_mixed_up():
    model = nnx.Dict(a=nnx.Param(np.zeros(2, "f")), b=nnx.Param(np.ones(2, "f")))
    (trainable, _), (_, frozen) = (unifreeze.partition(model, f"train {name}") for name in "ab")
    with pytest.raises(unifreeze.SpecError, match="not the ones that the frozen half lacks"):
        unifreeze.combine(trainable, frozen)


@pytest.mark.filterwarnings("error")
def test_numpy_doubles_are_sliced_without_a_warning():
    whole = unifreeze.combine(*unifreeze.partition({"a": np.arange(2.0)}, "train a[1:]"))
    assert whole["a"].tolist() == [0, 1]
