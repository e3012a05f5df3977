"""The public gradient functions, on what is particular to them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import unifreeze

IDS = np.array([0, 8, 9, 9])


def tables():
    rng = np.random.default_rng(0)
    return {name: {"embedding": rng.normal(size=(10, 3)).astype("f")} for name in ("one", "two")}


def tied(params, ids, scale=1):
    x = params["one"]["embedding"][ids] + params["two"]["embedding"][ids]
    return scale * jax.nn.logsumexp(x @ params["two"]["embedding"].T)


def test_dense_arrays_names_the_path_and_the_operation():
    def decayed(params, ids, scale):
        return tied(params, ids, scale) + jnp.abs(params["two"]["embedding"]).sum()

    shapes, ids = jax.eval_shape(lambda: (tables(), IDS))
    found = unifreeze.dense_arrays(decayed, shapes, "train *.weight[-2:]", ids, scale=2)
    assert found == {"two.weight": "abs"}
    assert unifreeze.dense_arrays(decayed, shapes, "train two", ids, 2) == {}
    assert unifreeze.dense_arrays(tied, shapes, "train *.weight[-2:]", ids) == {}


def test_stop_gradient_with_slices_inside_the_loss_holds_and_is_reported():
    def loss(params):
        return unifreeze.stop_gradient(params, "train one.weight[9:]")["one"]["embedding"][
            IDS
        ].sum()

    params, spec = tables(), "train one.weight[8:]"
    grads = jax.jit(unifreeze.grad(loss, spec))(params)
    assert grads["one"]["embedding"][:, 0].tolist() == [0] * 9 + [2]
    assert unifreeze.dense_arrays(loss, params, spec) == {"one.weight": "custom_jvp_call"}


def test_frozen_numpy_parameters_can_be_indexed_by_tracers():
    params = tables()
    ours = jax.jit(lambda ids: unifreeze.grad(tied, "train two.weight[8:]")(params, ids))(IDS)
    dense = jax.grad(tied)(params, IDS)["two"]["embedding"]
    np.testing.assert_allclose(ours["two"]["embedding"][8:], dense[8:], rtol=1e-5)
    assert not ours["two"]["embedding"][:8].any()
    assert not ours["one"]["embedding"].any()


@pytest.mark.parametrize("spec", ["train two", "train two.weight[8:]"])
def test_a_wrong_result_is_refused(spec):
    def two_numbers(params):
        return params["two"]["embedding"][9, :2]

    with pytest.raises(TypeError, match="pair"):
        unifreeze.grad(two_numbers, spec, has_aux=True)(tables())
    with pytest.raises(TypeError, match="scalar"):
        unifreeze.grad(two_numbers, spec)(tables())


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        y = nn.Dense(3, dtype=jnp.float32, bias_init=nn.initializers.normal())(x)
        return x + nn.Dropout(0.3, deterministic=False)(nn.gelu(y)), x


class Stack(nn.Module):
    axis: int

    @nn.compact
    def __call__(self, x):
        split = {"params": True, "dropout": True}
        block = nn.remat(Block, prevent_cse=False)
        scan = nn.scan(block, variable_axes={"params": self.axis}, split_rngs=split, length=5)
        x, every = scan(name="blocks")(x, None)
        return (x**2).mean() + every.std()


@pytest.mark.parametrize("axis", [0, 1])
def test_linen_scan_with_remat_and_dropout(axis):
    model, x, key = Stack(axis), np.ones((2, 3), "f"), jax.random.key(0)
    params = jax.jit(model.init)(key, x)
    spec = f"stacked blocks axis {axis}; train blocks[-2:]"

    def loss(params):
        return model.apply(params, x, rngs={"dropout": key})

    assert unifreeze.dense_arrays(loss, params, spec) == {}
    ours, dense = (jax.jit(f)(params) for f in (unifreeze.grad(loss, spec), jax.grad(loss)))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(dense), strict=True):
        a, b = np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0)
        np.testing.assert_allclose(a[3:], b[3:], rtol=1e-4, atol=1e-6)
        assert not a[:3].any()


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)


class Scanned(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 5)
        self.blocks = nnx.vmap(lambda key: Layer(nnx.Rngs(key)))(keys)


def test_nnx_scan_advances_statistics_and_keys_as_nnx_grad_does():
    def loss(model):
        def layer(x, block):
            return x + block.dropout(jnp.tanh(block.norm(block.linear(x))))

        x = np.arange(12, dtype="f").reshape(4, 3) ** 0.5
        return nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, model.blocks).std()

    ours, theirs, spec = Scanned(), Scanned(), "train @blocks[-2:]"
    assert unifreeze.dense_arrays(loss, ours, spec) == {}
    our_step, their_step = nnx.jit(unifreeze.grad(loss, spec)), nnx.jit(nnx.grad(loss))
    for _ in range(2):
        a, b = (g.blocks.linear.kernel[...] for g in (our_step(ours), their_step(theirs)))
        np.testing.assert_allclose(a[3:], b[3:], rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(ours.blocks.norm.var[...], theirs.blocks.norm.var[...], rtol=1e-5)
    assert ours.blocks.dropout.rngs.count[...].tolist() == [2] * 5


def test_two_objects_that_draw_from_one_rngs_are_refused():
    def loss(model, rngs):
        return model.w[...].sum(), (model.rngs(), rngs())

    rngs = nnx.Rngs(0)
    model = nnx.Dict(w=nnx.Param(np.ones(1, "f")), rngs=rngs)
    gradient = unifreeze.grad(loss, "", has_aux=True)
    with pytest.raises(unifreeze.SpecError, match=r"rngs\.default\.count' and .* one variable"):
        gradient(model, rngs)
    first, second = gradient(model, rngs.fork())[1]
    assert first != second
