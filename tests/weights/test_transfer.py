"""`transfer`: its arguments, its errors, and where the values end up."""

import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from flax.core import FrozenDict, freeze
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from unifreeze import SpecError, restore, save, transfer
from unifreeze.weights.file_array import FileArray

KEY = jax.random.key(0)


def dense(value, shape=(2, 3)):
    return {"kernel": np.full(shape, value, np.float32), "bias": np.full(shape[-1], value, "f")}


def values(layers):
    return {name: float(layer["kernel"].mean()) for name, layer in layers.items()}


def test_one_error_lists_every_gap_and_every_misfit():
    source = {"a": dense(1), "b": dense(1), "old": dense(1), "int": {"kernel": np.ones(2, "int8")}}
    target = {"a": dense(0, (2, 5)), "b": dense(0, (1, 3)), "new": dense(0)}
    with pytest.raises(SpecError) as error:
        transfer(source, target | {"int": {"kernel": np.ones(2)}})
    for text in (
        "has (2, 3), and the target (2, 5). To keep the source's weights, name it in grow= or "
        "convert=; to discard them, in reset=:\n  a.weight",
        "has (3,), and the target (5,)",
        "has (2, 3), and the target (1, 3). To keep the source's weights, name it in shrink= or "
        "convert=; to discard them, in reset=:\n  b.weight",
        "holds int8, and the target float64:\n  int.weight",
        "unifreeze.infer_rename(source, target)",
        "own values:\n  new.bias, new.weight",
        "to spare:\n  old.bias, old.weight",
    ):
        assert text in str(error.value)


def test_the_report():
    source = {"a": dense(1), "b": dense(1), "c": dense(1), "old": dense(1)}
    target = {"a": dense(0), "b": dense(0, (4, 3)), "c": dense(0, (2, 9))}
    _, report = transfer(source, target, grow="b", reset="c")
    assert str(report) == (
        "3 copied, 1 grown, 2 reset, 2 unused\n"
        "copied:\n  a.bias, a.weight, b.bias\n"
        "grown:\n  b.weight\n"
        "reset:\n  c.bias, c.weight\n"
        "unused:\n  old.bias, old.weight"
    )
    model = {"head": dense(1)} | {f"block_{i}": dense(1) for i in range(48)}
    folded = str(transfer(model, model)[1]).splitlines()[2:]
    assert folded == ["  block_{0-47}.{bias,weight}, head.{bias,weight}"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"reset": "a, haed"}, "reset, in the target: nothing matches 'haed'(.|\n)*mean 'head'"),
        ({"grow": ["haed"]}, "grow, in the target: nothing matches"),
        ({"grow": "head.weight[1:]"}, "whole arrays"),
        ({"reset": 3}, "takes a selector"),
        ({"rename": {"haed": "head"}}, "nothing in the source matches 'haed'.*head"),
        ({"rename": {"a": "nowhere"}}, "'a' leads to nothing"),
        ({"rename": {"a": "head[:2].bias"}}, "leads to nothing.*without brackets"),
        ({"rename": {"a": "head[:2]"}}, r"target \(2,\), once cut. Check the brackets"),
        ({"rename": {"a[:9]": "head"}}, r"\[:9\] is not among the 3 outputs of 'a.bias'"),
        ({"rename": {"a[:1, :1]": "head"}}, "several axes"),
        (
            {"rename": {"a[:2]": "head[:2]", "a[1:]": "head[1:]"}},
            r"'head.bias\[1:2\]' from several",
        ),
        ({"shrink": "head.weight[1:]"}, "shrink takes whole arrays"),
        ({"convert": {"head": 2}}, "convert is a dict of"),
        ({"convert": {"haed": abs}}, "convert, in the target: nothing matches"),
        ({"convert": {"head.weight[1:]": abs}}, "selects a slice"),
        ({"convert": {"head.weight": np.transpose}}, r"is float32\[2, 3\], but its function made"),
        ({"convert": {"head.bias": lambda x: None}}, "its function made object"),
        ({"rename": {"a[0].bias": "head"}}, "nothing in the source matches.*without brackets"),
        ({"rename": {"*": "head"}}, "as many wildcards"),
        ({"rename": {"a": "head", "head": "head"}}, "sends both"),
        ({"rename": {"h*": "x*", "*d": "y*"}}, "both match"),
        ({"rename": {"a*": "x*", "a.*": "a.*"}}, "does nothing"),
        ({"rename": ["a"]}, "is a dict"),
        ({"layouts": {"head": "sideways"}}, "no layout 'sideways'"),
        ({"layouts": {"haed": "same"}}, "layouts, in the target: nothing matches"),
    ],
)
def test_bad_arguments(options, problem):
    model = {"a": dense(1), "head": dense(1)}
    with pytest.raises(SpecError, match=problem):
        transfer(model, model, **options)


def test_rename():
    source = {"bert": {"layer": [dense(1), dense(2)], "pool": dense(3)}}
    target = {"net": {"block_0": dense(0), "block_1": dense(0), "x": dense(0), "y": dense(0)}}
    for names in (
        {"bert.layer.*": "net.block.*", "bert/pool": ["net.x", "net.y"]},
        {"layer": "block", "**.pool": ["**.x", "**.y"]},
    ):
        result, _ = transfer(source, target, rename=names)
        assert values(result["net"]) == {"block_0": 1, "block_1": 2, "x": 3, "y": 3}


def test_rename_can_swap_add_and_drop_segments():
    model = {"a": dense(1), "b": dense(2)}
    assert values(transfer(model, model, rename={"a": "b", "b": "a"})[0]) == {"a": 2, "b": 1}
    wrapped = {"trunk": {"a": dense(0), "b": dense(0)}, "head": dense(7)}
    wrapped, _ = transfer(model, wrapped, rename={"": "trunk"}, reset="head")
    assert values(wrapped["trunk"]) == {"a": 1, "b": 2}
    result, report = transfer(wrapped, {"a": dense(0), "b": dense(0)}, rename={"trunk": ""})
    assert (values(result), report.unused) == ({"a": 1, "b": 2}, ("head.bias", "head.weight"))


def test_rename_takes_no_exponential_time():
    model = {"a" * 60 + "bc": dense(1), "x": dense(1)}
    with pytest.raises(SpecError, match="nothing in the source matches"):
        transfer(model, model, rename={"*a" * 16 + "c": "*x" * 16})


def test_spellings_line_up_and_near_twins_stay_apart():
    source = {"layer1": [dense(1)], "layer10": [dense(10)], "conv1": dense(2), "conv_1": dense(3)}
    target = {name: dense(0) for name in ("layer1_0", "layer_10_0", "conv1", "conv_1")}
    expected = {"layer1_0": 1, "layer_10_0": 10, "conv1": 2, "conv_1": 3}
    assert values(transfer(source, target)[0]) == expected
    del source["conv_1"]
    with pytest.raises(SpecError, match=r"conv_1\.weight"):
        transfer(source, target)


def test_haikus_bare_first_member():
    source = {"linear": {"w": np.ones((2, 3))}, "linear_1": {"w": np.full((2, 3), 2.0)}}
    target = {"linear": [{"kernel": np.zeros((2, 3))} for _ in range(2)]}
    assert [x["kernel"][0, 0] for x in transfer(source, target)[0]["linear"]] == [1, 2]
    assert transfer(source, {"linear": {"w": np.zeros((2, 3))}})[0]["linear"]["w"][0, 0] == 1


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_reset_takes_a_layers_statistics_with_it(framework):
    target = zoo.build("convnet", framework, seed=1)
    result, _ = transfer(zoo.build("convnet", "linen").params, target.params, reset="@blocks[-1]")
    for key, array in target.to_reference(result).items():
        np.testing.assert_array_equal(array, zoo.weights("convnet", int("blocks.3" in key))[key])


@pytest.mark.parametrize("stacked", [False, True])
def test_reset_cuts_a_stack(stacked):
    target = zoo.build("mlp", "equinox", stacked=True, seed=1)
    source = zoo.build("mlp", "haiku", stacked).params
    result, _ = transfer(source, target.params, reset="@blocks[-2:] except @bias")
    for key, array in target.to_reference(result).items():
        own = key in ("blocks.2.linear.weight", "blocks.3.linear.weight")
        np.testing.assert_array_equal(array, zoo.weights("mlp", int(own))[key])


def test_stacks_of_another_depth():
    def stack(*layers):
        return {"blocks": jax.tree.map(lambda *x: np.stack(x), *map(dense, layers)), "h": dense(0)}

    def layers(tree):
        return tree["blocks"]["bias"][:, 0].tolist()

    two = {"blocks": [dense(1), dense(2)], "h": dense(0)}
    with pytest.raises(SpecError, match=r"blocks\.bias\[2\], blocks\.weight\[2\]"):
        transfer(two, stack(7, 8, 9))
    assert layers(transfer(two, stack(7, 8, 9), reset="blocks[-1]")[0]) == [1, 2, 9]
    assert layers(transfer(stack(1, 2), stack(7, 8, 9), grow="blocks")[0]) == [1, 2, 9]
    result, report = transfer(stack(7, 8, 9), two)
    assert [layer["bias"][0] for layer in result["blocks"]] == [7, 8]
    assert report.unused == ("blocks.bias[2]", "blocks.weight[2]")


def test_a_stack_on_axis_one():
    listed = {"layers": [dense(i, (2, 3)) for i in range(4)], "h": dense(0)}
    stacked = listed | {"layers": jax.tree.map(lambda *x: np.stack(x, 1), *listed["layers"])}
    for source, target in ((listed, stacked), (stacked, listed)):
        result, _ = transfer(source, jax.tree.map(np.zeros_like, target))
        jax.tree.map(np.testing.assert_array_equal, result, target)


def test_a_stack_on_axis_one_without_biases():
    """By its looks alone, each kernel is a stack on axis 0."""
    kernels = np.arange(24.0).reshape(3, 2, 4)
    listed = {"layers": [{"up": {"kernel": k}, "down": {"kernel": -k.T}} for k in kernels]}
    stacked = {"layers": jax.tree.map(lambda *x: np.stack(x, 1), *listed["layers"])}
    for source, target in ((listed, stacked), (stacked, listed)):
        result, _ = transfer(source, jax.tree.map(np.zeros_like, target))
        jax.tree.map(np.testing.assert_array_equal, result, target)


def test_the_axis_of_a_stack_is_not_guessed():
    listed = {f"gate_{i}": np.full((2, 3), float(i)) for i in range(2)}
    stacked = {"gate": np.zeros((2, 2, 3))}
    for source, target in ((listed, stacked), (stacked, listed)):
        with pytest.raises(SpecError, match=r"each of the axes \[0, 1\]"):
            transfer(source, target)


def test_grow_across_layouts():
    source = {"conv": {"kernel": np.arange(24.0).reshape(2, 2, 2, 3), "bias": np.arange(3.0)}}
    shapes = jax.eval_shape(lambda: {"conv": eqx.nn.Conv2d(2, 5, 2, key=KEY)})
    target = jax.tree.map(lambda x: -1.0 - np.arange(x.size).reshape(x.shape), shapes)
    result, report = transfer(source, target, grow="conv")
    new, old = result["conv"], target["conv"]
    np.testing.assert_array_equal(new.weight[:3], source["conv"]["kernel"].transpose(3, 2, 0, 1))
    np.testing.assert_array_equal(new.weight[3:], old.weight[3:])
    np.testing.assert_array_equal(new.bias.ravel(), [0, 1, 2, *old.bias.ravel()[3:]])
    assert report.grown == ("conv.bias", "conv.weight")


def test_dtypes_are_the_targets_and_nothing_overflows():
    target = {"w": jnp.zeros(1, jnp.bfloat16), "index": jnp.zeros(1, jnp.int32), "gain": 0.0}
    source = {"w": np.array([1.5]), "index": np.array([16777217]), "gain": np.float32(2)}
    result, _ = transfer(source, target)
    assert (result["w"].dtype, result["index"].dtype) == (jnp.bfloat16, jnp.int32)
    assert (result["w"][0], result["index"][0], repr(result["gain"])) == (1.5, 16777217, "2.0")
    with pytest.raises(SpecError, match="'index' is int32, which cannot hold"):
        transfer(source | {"index": np.array([2**40])}, target)
    with pytest.raises(SpecError, match="float16, which cannot hold"):
        transfer(source | {"w": np.array([1e6])}, target | {"w": jnp.zeros(1, jnp.float16)})


def test_sharding_is_the_targets():
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")), "x"), PartitionSpec("x"))
    source = {"l.weight": np.arange(16.0).reshape(2, 8)}
    shape = jax.ShapeDtypeStruct((8, 2), jnp.float32, sharding=sharding)
    for leaf in (shape, jax.device_put(jnp.zeros((8, 2)), sharding)):
        result = transfer(source, {"l": {"kernel": leaf}})[0]["l"]["kernel"]
        assert result.sharding == sharding
        np.testing.assert_array_equal(result, source["l.weight"].T)
    assert not transfer(source, {"l": {"kernel": jnp.zeros((8, 2))}})[0]["l"]["kernel"].committed


def test_shapes_from_under_an_explicit_mesh():
    explicit = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(Mesh(np.array(jax.devices("cpu")), "x", axis_types=explicit)):
        shapes = jax.eval_shape(lambda: {"w": jnp.zeros(8, out_sharding=PartitionSpec("x"))})
        result = transfer({"w": np.arange(8.0)}, shapes)[0]["w"]
    assert [shard.data.shape for shard in result.addressable_shards] == [(1,)] * 8


def test_a_shapes_only_target_cannot_keep_values():
    shapes = jax.eval_shape(lambda: {"a": dense(0), "b": dense(0, (4, 3))})
    with pytest.raises(SpecError, match=r"only their shapes.*\n  a.bias, a.weight$"):
        transfer({"b": dense(1)}, shapes, reset="a", grow="b")
    with pytest.raises(SpecError, match=r"only their shapes.*\n  ids$"):
        transfer({"ids": np.arange(2)}, {"ids": jax.ShapeDtypeStruct((3,), "int32")}, grow="ids")


def test_donating_the_result_spares_the_source():
    source = {"w": jnp.ones(1024), "b": np.ones(1024, np.float32)}
    result, _ = transfer(source, jax.tree.map(jnp.zeros_like, source))
    assert result["w"].unsafe_buffer_pointer() != source["w"].unsafe_buffer_pointer()
    jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)(result)
    assert result["w"].is_deleted()
    np.testing.assert_array_equal([source["w"], source["b"]], 1)


def test_few_source_arrays_are_alive_at_once_and_each_is_read_once(tmp_path):
    loaded, alive = [], []

    def stored(*shape):
        def load():
            array = np.ones(shape, np.float32)
            loaded.append(weakref.ref(array))
            alive.append(sum(ref() is not None for ref in loaded))
            return array

        return FileArray(tmp_path, "", shape, np.dtype("float32"), load)

    source = {"blocks": {name: {"kernel": stored(4, 2, 3)} for name in "abcdefgh"}}
    block = {name: {"kernel": jnp.zeros((2, 3))} for name in "abcdefgh"}
    transfer(source, {"blocks": [block] * 4})
    assert len(loaded) == 8
    assert max(alive) <= 3


def test_a_train_state_comes_back_as_it_came():
    class State(TrainState):
        batch_stats: dict
        dropout_key: jax.Array

    def state(seed, nested):
        variables = zoo.build("convnet", "linen", seed=seed).params
        params = freeze({"params": variables["params"]} if nested else variables["params"])
        extras = {"batch_stats": variables["batch_stats"], "dropout_key": jax.random.PRNGKey(seed)}
        return State.create(apply_fn=nn.relu, params=params, tx=optax.adam(1.0), **extras)

    for nested in (False, True):
        target = state(1, nested)
        result, report = transfer(state(0, not nested).replace(step=5), target)
        assert jax.tree.structure(result) == jax.tree.structure(target)
        assert isinstance(result.params, FrozenDict)
        assert (result.step, report.unused) == (0, ())
        assert result.opt_state is target.opt_state
        assert result.dropout_key is target.dropout_key
        expected = state(0, nested)
        for name in ("params", "batch_stats"):
            jax.tree.map(
                np.testing.assert_array_equal, *(getattr(x, name) for x in (result, expected))
            )


def test_boxes_stay():
    boxed = {"l": {"kernel": nn.Partitioned(jnp.zeros((2, 3)), ("a", None))}}
    result = transfer({"l.weight": np.ones((3, 2))}, boxed)[0]["l"]["kernel"]
    assert (result.names, result.value.sum()) == (("a", None), 6)


def test_random_state_stays_the_targets_unless_it_has_none():
    def model(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def dropped(module):
        return np.asarray(module(jnp.ones(2)) == 0).tolist()

    target = model(1)
    result, report = transfer(model(0), target)
    assert (report.copied, report.unused) == (("layers.0.bias", "layers.0.weight"), ())
    assert dropped(result) == dropped(model(1))
    np.testing.assert_array_equal(target.layers[0].kernel[...], model(1).layers[0].kernel[...])
    assert dropped(transfer(model(0), nnx.eval_shape(lambda: model(1)))[0]) == dropped(model(0))
    weights = {"layers.0.weight": np.ones((64, 2)), "layers.0.bias": np.ones(64)}
    with pytest.raises(SpecError, match=r"only their shapes.*\n.*rngs\.key"):
        transfer(weights, nnx.eval_shape(lambda: model(1)))


def test_ties():
    class Tied(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(3, 3, rngs=nnx.Rngs(0))
            self.unembed = self.embed

    table = np.arange(9.0).reshape(3, 3)
    for names in (["embed"], ["unembed"], ["embed", "unembed"]):
        source = {f"{name}.weight": table for name in names} | {"x.bias": np.ones(1)}
        result, report = transfer(source, Tied())
        assert result.embed is result.unembed
        assert report.unused == ("x.bias",)
        np.testing.assert_array_equal(result.embed.embedding[...], table)
    with pytest.raises(SpecError, match="is tied in the target"):
        transfer({"embed.weight": table, "unembed.weight": -table}, Tied())
    untied = {"embed": {"embedding": np.eye(3)}, "unembed": {"kernel": np.eye(3)}}
    np.testing.assert_array_equal(transfer(result, untied)[0]["unembed"]["kernel"], table.T)


def test_refs_are_read_and_stay_refs(tmp_path):
    source = {"fc": {"kernel": jax.new_ref(jnp.full((2, 3), 7.0))}}
    target = {"fc": {"kernel": jax.new_ref(jnp.zeros((2, 3)))}}
    save(tmp_path / "fc.safetensors", source, "train fc")
    moved = transfer(source, target)[0]
    for model in (moved, restore(tmp_path / "fc.safetensors", target)):
        assert isinstance(model["fc"]["kernel"], jax.Ref)
        np.testing.assert_array_equal(model["fc"]["kernel"][...], np.full((2, 3), 7.0))
    assert not target["fc"]["kernel"][...].any()


def test_a_ref_that_keeps_its_values_is_not_shared_with_the_result(tmp_path):
    model = {name: {"kernel": jax.new_ref(jnp.ones((2, 3)))} for name in ("body", "fc")}
    save(tmp_path / "fc.safetensors", model, "train fc")
    restored = restore(tmp_path / "fc.safetensors", model)
    for result in (restored, transfer(model, model, reset="body")[0]):
        result["body"]["kernel"][...] += 1
        np.testing.assert_array_equal(result["body"]["kernel"][...], np.full((2, 3), 2.0))
        np.testing.assert_array_equal(model["body"]["kernel"][...], np.ones((2, 3)))
