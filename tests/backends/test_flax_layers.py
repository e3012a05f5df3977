"""What Flax's layers and boxes say about their arrays, and its bridge between linen and NNX."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import unifreeze
from unifreeze.backends.flat import flatten
from unifreeze.backends.linen import Linen

X = np.random.default_rng(0).normal(size=(4, 3)).astype("f")
KEY = jax.random.key(0)


def info(model):
    return next(x.info for x in flatten(model).view.leaves if x.address[-1] == "kernel")


@pytest.mark.parametrize(
    ("equation", "axes"),
    [
        ("bi,oi->bo", ("out", "in")),
        ("...i, io -> ...o", ("in", "out")),
        ("btd,ndh->btnh", ("out", "in", "out")),
        ("bei,eoi->beo", ("out", "in")),
        ("bei,ieo->beo", ()),
        ("bi,ijo->bo", ()),
        ("bi,ioo->bo", ()),
        ("...i,...io->...o", ()),
    ],
)
def test_an_einsum_reads_its_equation(equation, axes):
    shape = (2,) * len(equation.split(",")[1].split("->")[0].strip(" ."))
    layer = nnx.eval_shape(lambda: nnx.Einsum(equation, shape, rngs=nnx.Rngs(0)))
    assert info(layer).axes == axes


@pytest.mark.parametrize("equation", ["bi,oi->bo", "bi,io->bo"])
def test_a_square_matrix_arrives_in_an_einsum_the_right_way_round(equation):
    source = {"layer.weight": X[:3], "layer.bias": X[3]}
    target = nnx.Dict(layer=nnx.Einsum(equation, (3, 3), (3,), rngs=nnx.Rngs(0)))
    model, _ = unifreeze.transfer(source, target)
    np.testing.assert_allclose(model.layer(X), X @ X[:3].T + X[3], rtol=1e-5)


def test_a_convolution_reports_its_groups():
    conv = nnx.eval_shape(lambda: nnx.Conv(4, 6, 3, feature_group_count=2, rngs=nnx.Rngs(0)))
    assert info(conv).groups == 2


NAMES = ("embed", "mlp")


@pytest.mark.parametrize("transform", [nnx.vmap, nnx.scan])
def test_nnx_transforms_name_the_layer_axis(transform):
    def layer(key):
        init = nnx.with_partitioning(nnx.initializers.ones, NAMES)
        return nnx.Linear(3, 3, kernel_init=init, rngs=nnx.Rngs(key))

    named = {nnx.PARTITION_NAME: "layers"}
    with nnx.use_eager_sharding(False):
        model = transform(layer, in_axes=0, out_axes=1, transform_metadata=named)(
            jax.random.split(KEY, 4)
        )
    assert info(model).axis_names == info(nnx.state(model)).axis_names == ("embed", "layers", "mlp")


@pytest.mark.parametrize("box", [nn.with_partitioning, nn.with_logical_partitioning])
def test_linen_boxes_name_the_layer_axis(box):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(3, kernel_init=box(nn.initializers.ones, NAMES))(x), None

    options = {"split_rngs": {"params": True}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
    stack = nn.scan(Block, variable_axes={"params": 1}, length=4, **options)()
    assert info(jax.eval_shape(stack.init, KEY, X, None)).axis_names == ("embed", "layers", "mlp")


def test_a_bridged_variable_keeps_its_names():
    init = nnx.with_partitioning(nnx.initializers.ones, NAMES)
    with nnx.use_eager_sharding(False):
        variables = nnx.bridge.to_linen(nnx.Linear, 3, 3, kernel_init=init).init(KEY, X)
    assert info(variables).axis_names == NAMES
    renamed = Linen().with_axis_names(variables["params"]["kernel"], (None, "mlp"))
    assert info({"kernel": renamed}).axis_names == (None, "mlp")


class TwoNorms(nnx.Module):
    def __init__(self, rngs):
        self.norms = nnx.List(nnx.BatchNorm(3, rngs=rngs) for _ in range(2))

    def __call__(self, x, held=False):
        return self.norms[1](self.norms[0](x, use_running_average=held) ** 2)


@pytest.mark.filterwarnings("error")
def test_a_batch_norm_is_held_under_the_bridge():
    model = nnx.bridge.to_linen(TwoNorms)
    variables = jax.jit(model.init)(KEY, X)

    def run(variables, **options):
        return model.apply(variables, X, mutable=["batch_stats"], **options)

    ours = jax.jit(unifreeze.hold_norms(run, "freeze norms.0"))(variables)
    chex.assert_trees_all_close(ours, jax.jit(lambda v: run(v, held=True))(variables), atol=1e-6)
    assert not ours[1]["batch_stats"]["norms"][0]["mean"].any()
    assert ours[1]["batch_stats"]["norms"][1]["mean"].all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("affine", [True, False])
def test_bridged_batch_norms_in_a_scan_are_held_layer_by_layer(affine):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            options = {"use_scale": affine, "use_bias": affine, "name": "norm"}
            return nnx.bridge.to_linen(nnx.BatchNorm, 3, **options)(nn.Dense(3)(x) + 1), None

    axes = {"params": 0, "batch_stats": 0}
    model = nn.scan(Block, variable_axes=axes, split_rngs={"params": True}, length=2)()
    variables = jax.jit(model.init)(KEY, X, None)
    spec = "train **.*[1]" if affine else "freeze **"
    run = unifreeze.hold_norms(lambda v: model.apply(v, X, None, mutable=True)[1], spec)
    after = jax.jit(run)(variables)
    assert jax.tree.structure(after) == jax.tree.structure(variables)
    assert jnp.any(after["batch_stats"]["norm"]["mean"], 1).tolist() == [False, affine]
