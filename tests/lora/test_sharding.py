"""On eight devices: factors and scales lie beside their base, and the numbers are the same."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from lora.by_hand import KEY, assert_close, halves, noise

import unifreeze
from unifreeze.autodiff import widened_product

PARAMS = noise(
    {
        "embed": {"embedding": (16, 8)},
        "layers": {
            "query": {"kernel": (4, 8, 2, 3)},
            "out": {"kernel": (4, 2, 3, 8)},
            "norm": {"scale": (4, 8)},
        },
    }
)
SPECS = {
    "embed": {"embedding": P("model", None)},
    "layers": {
        "query": {"kernel": P(None, "data", "model", None)},
        "out": {"kernel": P(None, "model", None, "data")},
        "norm": {"scale": P()},
    },
}
SPEC = "train embed, layers[1:] lora 3"
IDS = np.arange(8) * 2


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))


def placed(mesh, tree=PARAMS):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), SPECS))


def loss(params, rows=None):
    def layer(x, own):
        heads = jnp.einsum("ti,ihd->thd", x, own["query"]["kernel"], out_sharding=rows)
        return x + jnp.einsum("thd,hdo->to", heads, own["out"]["kernel"], out_sharding=rows), None

    table = params["embed"]["embedding"]
    x = jax.lax.scan(layer, table.at[IDS].get(out_sharding=rows), params["layers"])[0]
    return jnp.sin(jnp.einsum("ti,vi->tv", x, table, out_sharding=rows)).sum()


def gradient(loss, *parts):
    return jax.jit(jax.value_and_grad(unifreeze.on_parts(loss)))(*parts)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_follows_the_base(kind, bits):
    on_one = halves(PARAMS, SPEC, bits=bits)
    expected, merged = gradient(loss, *on_one), unifreeze.combine(*on_one)
    with jax.set_mesh(mesh := make_mesh(kind)):
        first, frozen = unifreeze.partition(placed(mesh), SPEC, key=KEY, bits=bits)
        shardings = jax.tree.map(lambda x: x.sharding, first)
        assert jax.tree.map(lambda x: x.spec, shardings["layers"]["query"]["kernel"]) == {
            "lora_a": P(None, "data", None),
            "lora_b": P(None, None, "model"),
        }
        trainable = jax.device_put(on_one[0], shardings)
        rows = P("data") if kind is AxisType.Explicit else None
        assert_close(gradient(lambda p: loss(p, rows), trainable, frozen), expected)
        combined = unifreeze.combine(trainable, frozen)
        assert_close(combined, merged)
        for found, base in zip(*map(jax.tree.leaves, (combined, placed(mesh))), strict=True):
            assert found.sharding.is_equivalent_to(base.sharding, base.ndim)
        tx = unifreeze.optimizer(PARAMS, SPEC, optax.sgd(0.1, momentum=0.9))
        of_state = jax.tree.leaves(unifreeze.state_shardings(tx, trainable))
        assert [x.spec for x in of_state] == [x.spec for x in jax.tree.leaves(shardings)]


def test_shapes_give_placed_factors():
    mesh = make_mesh(AxisType.Auto)
    real = placed(mesh)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), real
    )
    expected = unifreeze.partition(real, SPEC, key=KEY)[0]
    assert_close(unifreeze.partition(shapes, SPEC, key=KEY)[0], expected)
    for key in (KEY, None):
        found = unifreeze.partition(shapes, SPEC, key=key)[0]
        assert all(
            jax.tree.leaves(jax.tree.map(lambda x, y: x.sharding == y.sharding, found, expected))
        )


def on_shards(params):
    """Tensor parallel on one axis of the mesh, with the weights gathered over the other."""

    def layer(x, own):
        query = jax.lax.all_gather(own["query"]["kernel"], "data", axis=0, tiled=True)
        out = jax.lax.all_gather(own["out"]["kernel"], "data", axis=2, tiled=True)
        heads = jnp.einsum("ti,ihd->thd", x, query)
        return x + jax.lax.psum(jnp.einsum("thd,hdo->to", heads, out), "model"), None

    x = jax.lax.pcast(jnp.ones((2, 8)), "data", to="varying")
    return jax.lax.pmean(jnp.sin(jax.lax.scan(layer, x, params["layers"])[0]).sum(), "data")


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_shard_map_inside_the_loss(kind, bits):
    spec, mesh = "train layers[1:] lora 3", make_mesh(kind)
    on_one = halves(PARAMS, spec, bits=bits)
    mapped = jax.shard_map(on_shards, mesh=mesh, in_specs=(SPECS,), out_specs=P())
    with jax.set_mesh(mesh):
        first, frozen = unifreeze.partition(placed(mesh), spec, key=KEY, bits=bits)
        trainable = jax.device_put(on_one[0], jax.tree.map(lambda x: x.sharding, first))
        merged = jax.value_and_grad(lambda half, rest: mapped(unifreeze.combine(half, rest)))
        assert_close(gradient(mapped, trainable, frozen), jax.jit(merged)(trainable, frozen))
        assert unifreeze.dense_arrays(mapped, placed(mesh), spec) == {}


@pytest.mark.parametrize("bits", [None, 8])
def test_on_parts_inside_a_shard_map(bits):
    spec, mesh = "train layers[1:] lora 3", make_mesh(AxisType.Auto)
    on_one = halves(PARAMS, spec, bits=bits)
    parts = unifreeze.partition(placed(mesh), spec, key=KEY, bits=bits)
    specs = jax.tree.map(lambda x: getattr(x.sharding, "spec", P()), parts)
    mapped = jax.shard_map(unifreeze.on_parts(on_shards), mesh=mesh, in_specs=specs, out_specs=P())
    outside = jax.shard_map(on_shards, mesh=mesh, in_specs=(SPECS,), out_specs=P())
    expected = jax.value_and_grad(lambda half, rest: outside(unifreeze.combine(half, rest)))
    assert_close(jax.jit(jax.value_and_grad(mapped))(*on_one), jax.jit(expected)(*on_one))


def test_boxed_parameters_train():
    init = nn.with_partitioning(nn.initializers.normal(1.0), (None, "model"))
    module, x = nn.Dense(8, kernel_init=init), jnp.ones((2, 6))
    params = module.init(KEY, x)
    trainable, frozen = halves(params, "train kernel lora 3", bits=8)
    tx = unifreeze.optimizer(params, "train kernel lora 3", optax.adam(0.1))
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        of_factors = nn.get_partition_spec(trainable)["params"]["kernel"]
        assert of_factors == {"lora_a": P(None, None), "lora_b": P(None, "model")}
        before, grads = gradient(lambda p: (module.apply(p, x) ** 2).sum(), trainable, frozen)
        updates, _ = jax.jit(tx.update)(grads, tx.init(trainable), trainable)
        tuned = unifreeze.combine(optax.apply_updates(trainable, updates), frozen)
        assert tuned["params"]["kernel"].names == (None, "model")
        assert (module.apply(tuned, x) ** 2).sum() < before


def test_eight_bits_are_widened_in_chunks_inside_a_shard_map(monkeypatch):
    monkeypatch.setattr(widened_product, "_CHUNK", 12)
    parts, x = halves(PARAMS, "train embed lora 3", bits=8), noise((8, 8))

    def own(params, x):
        table = params["embed"]["embedding"]
        return jnp.sin(jnp.tanh(x @ table.T) @ table).sum()

    mapped = jax.shard_map(
        lambda *args: jax.lax.psum(unifreeze.on_parts(own)(*args), "data"),
        mesh=make_mesh(AxisType.Auto),
        in_specs=(P(), P(), P("data")),
        out_specs=P(),
    )
    expected = jax.grad(lambda half: own(unifreeze.combine(half, parts[1]), x))(parts[0])
    assert_close(jax.jit(jax.grad(mapped))(*parts, x), expected)
