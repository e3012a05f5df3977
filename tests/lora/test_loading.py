"""`transfer` and `export` with halves that have adapters or 8 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from lora.by_hand import KEY, halves, noise, rounded
from lora.trees import assert_same, shapes_of
from safetensors.numpy import load_file, save_file

import unifreeze

SPEC = "train head, embed.weight[-2:]; train @blocks[1:].attn lora 2 alpha 3; train @blocks[-1]"


@pytest.mark.parametrize(
    ("framework", "stacked", "bits"), [("linen", True, 8), ("nnx", False, 8), ("haiku", True, None)]
)
def test_filled_halves_are_the_partition_of_the_loaded_model(framework, stacked, bits):
    source = zoo.build("transformer", "equinox").params
    shapes = shapes_of(zoo.build("transformer", framework, stacked).params, jnp.bfloat16)
    options = {"key": KEY, "bits": bits, "master": jnp.float32}
    found, report = unifreeze.transfer(source, unifreeze.partition(shapes, SPEC, **options))
    model, expected_report = unifreeze.transfer(source, shapes)
    assert_same(found, unifreeze.partition(model, SPEC, **options))
    assert report == expected_report


def test_sharded_halves_are_filled_from_a_file_a_layer_at_a_time(tmp_path, in_tiles):
    stored = {f"layers.{i}.up.weight": (16, 8) for i in range(3)} | {"embed.weight": (24, 8)}
    save_file(arrays := jax.device_get(noise(stored)), tmp_path / "model.safetensors")
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))

    def shape(lengths, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.ShapeDtypeStruct(lengths, jnp.float32, sharding=sharding)

    shapes = {
        "embed": {"embedding": shape((24, 8), "x")},
        "layers": {"up": {"kernel": shape((3, 8, 16), None, None, "x")}},
    }
    spec = "stacked layers axis 0; train layers[1:] lora 2"
    empty = unifreeze.partition(shapes, spec, key=KEY, bits=8)
    found, _ = unifreeze.transfer(tmp_path, empty)
    expected = unifreeze.partition(unifreeze.transfer(tmp_path, shapes)[0], spec, key=KEY, bits=8)
    assert_same(found, expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
    stack = unifreeze.combine(*found)["layers"]["up"]["kernel"]
    np.testing.assert_allclose(stack[2], rounded(arrays["layers.2.up.weight"], 1).T, atol=1e-6)


def test_a_new_head_is_kept_and_must_have_values():
    params = noise({"body": {"kernel": (4, 4)}, "head": {"kernel": (4, 2)}})
    target = unifreeze.partition(shapes_of(params), "train head", bits=8)
    with pytest.raises(unifreeze.MismatchError, match="only their shapes"):
        unifreeze.transfer({"body": params["body"]}, target, reset="head")
    target = unifreeze.partition(shapes_of(params) | {"head": params["head"]}, "train head", bits=8)
    found, _ = unifreeze.transfer({"body": params["body"]}, target, reset="head")
    assert_same(found, unifreeze.partition(params, "train head", bits=8))


@pytest.mark.parametrize("bits", [None, 8])
def test_halves_are_exported_and_transferred_merged(bits, tmp_path, in_tiles):
    params = noise({"layers": {"up": {"kernel": (3, 8, 16)}}})
    spec = "stacked layers axis 0; train layers[1] lora 2 alpha 3; train layers[2]"
    pair = halves(params, spec, bits=bits)
    own, stack = jax.device_get(
        (pair[0]["layers"]["up"]["kernel"], params["layers"]["up"]["kernel"])
    )
    stack = rounded(stack, 1) if bits else stack
    expected = stack[0], stack[1] + 1.5 * own["lora_a"][0] @ own["lora_b"][0], own["slice"][0]
    like = {f"layers.{i}.up.weight": np.zeros((16, 8), np.float32) for i in range(3)}
    unifreeze.export(tmp_path, pair, like)
    for found in (load_file(tmp_path / "model.safetensors"), unifreeze.transfer(pair, like)[0]):
        for i, layer in enumerate(expected):
            np.testing.assert_allclose(found[f"layers.{i}.up.weight"], layer.T, atol=1e-6)


def test_shapes_from_eval_shape_are_filled_on_the_mesh_in_force(in_tiles):
    params = noise({"layers": {"up": {"kernel": (3, 8, 16)}}})
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        shapes = jax.eval_shape(lambda x: jax.sharding.reshard(x, jax.P(None, "x")), params)
        [stack] = jax.tree.leaves(unifreeze.transfer(params, shapes)[0])
    assert stack.addressable_shards[0].data.shape == (3, 4, 16)
    np.testing.assert_array_equal(stack, params["layers"]["up"]["kernel"])


def test_a_python_number_that_trains_is_saved(tmp_path):
    unifreeze.save(tmp_path / "tuned", {"temperature": 2.0}, "train temperature")
    assert unifreeze.restore(tmp_path / "tuned", {"temperature": 1.0}) == {"temperature": 2.0}
