"""`save` and `restore`."""

import json
import os
import pathlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
import zoo
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors import safe_open

import unifreeze
from unifreeze import SpecError
from unifreeze.weights.files import saved_spec

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
SPEC = "train @blocks[-2:], head"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuned.safetensors"


def tuned_weights(name):
    """The zoo's weights, with other values wherever training under `SPEC` would put them."""
    before, after = zoo.weights(name), zoo.weights(name, seed=1)
    moves = ("blocks.2", "blocks.3", "head")
    return {k: after[k] if k.startswith(moves) or "running" in k else before[k] for k in before}


def metadata(file):
    return safe_open(file, "numpy").metadata()


def small(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"embed": {"embedding": (6, 4)}, "head": {"kernel": (4, 4), "bias": (4,)}}
    return {
        layer: {name: rng.normal(size=shape).astype(np.float32) for name, shape in leaves.items()}
        for layer, leaves in shapes.items()
    }


@pytest.mark.parametrize("name", ["convnet", "transformer"])
def test_a_file_from_any_form_restores_into_any_other(name, file):
    models = [zoo.build(*case) for case in zoo.CASES if case[0] == name]
    expected, fingerprints = tuned_weights(name), set()
    for i, model in enumerate(models):
        unifreeze.save(file, model.from_reference(expected), SPEC)
        fingerprints.add(metadata(file)["unifreeze.fingerprint"])
        for step in (0, 1, 3) if name == "transformer" else range(4):
            base = models[(i + step) % len(models)]
            found = base.to_reference(unifreeze.restore(file, base.params))
            for key, array in expected.items():
                np.testing.assert_array_equal(found[key], array, err_msg=key)
    assert len(fingerprints) == 1


def test_only_the_trained_slices_are_written(file):
    unifreeze.save(file, zoo.build("mlp", "linen", stacked=True).params, SPEC)
    arrays, weights = safetensors.numpy.load_file(file), zoo.weights("mlp")
    assert set(arrays) == {"blocks.linear.kernel", "blocks.linear.bias", "head.kernel", "head.bias"}
    last_two = [weights[f"blocks.{i}.linear.weight"] for i in (2, 3)]
    np.testing.assert_array_equal(arrays["blocks.linear.kernel"], last_two)
    assert saved_spec(file) == SPEC


def test_rows_and_columns_cross_to_a_transposed_layout(file):
    base, tuned, other = small(), small(), small(1)
    tuned["embed"]["embedding"][-2:] = other["embed"]["embedding"][-2:]
    tuned["head"]["kernel"][:, 1] = other["head"]["kernel"][:, 1]
    tuned["head"]["kernel"][2] = other["head"]["kernel"][2]
    unifreeze.save(file, tuned, "train embed.weight[-2:], head.weight[:, 1], head.weight[2]")
    assert sum(array.size for array in safetensors.numpy.load_file(file).values()) == 8 + 7
    torch = {
        "embed.weight": base["embed"]["embedding"],
        "head.weight": base["head"]["kernel"].T,
        "head.bias": base["head"]["bias"],
    }
    restored = unifreeze.restore(file, torch)
    np.testing.assert_array_equal(restored["embed.weight"], tuned["embed"]["embedding"])
    np.testing.assert_array_equal(restored["head.weight"], tuned["head"]["kernel"].T)
    np.testing.assert_array_equal(torch["head.weight"], small()["head"]["kernel"].T)


@pytest.mark.parametrize("width", [2, 3])
def test_a_stack_on_axis_one_restores_into_a_list(width, file):
    def stack(weights):
        return {"blocks": {"kernel": np.stack(weights, 1)}}

    def listed(weights):
        return {f"blocks_{i}": {"kernel": weight} for i, weight in enumerate(weights)}

    *before, new = np.random.default_rng(0).normal(size=(4, width, width)).astype(np.float32)
    after = [*before[:2], new]
    unifreeze.save(file, stack(after), "stacked blocks axis 1; train blocks[-1]")
    jax.tree.map(
        np.testing.assert_array_equal, unifreeze.restore(file, listed(before)), listed(after)
    )


@pytest.mark.parametrize("stacked", [False, True])
def test_a_wrong_base_is_refused_with_the_leaves_that_differ(stacked, file):
    unifreeze.save(file, zoo.build("mlp", "haiku", stacked).params, SPEC)
    weights = zoo.weights("mlp")
    weights["blocks.1.linear.weight"] = weights["blocks.1.linear.weight"].T
    with pytest.raises(SpecError, match="another base") as error:
        unifreeze.restore(file, zoo.build("mlp", "equinox").from_reference(weights))
    expected = "net.blocks.linear.weight[1]" if stacked else "net.blocks_1.linear.weight"
    assert str(error.value).splitlines()[1:] == [f"  {expected}"]


def test_frozen_layers_in_another_order_are_another_base(file):
    model = zoo.build("mlp", "linen", stacked=True)
    unifreeze.save(file, model.params, "train head")
    swapped = dict(model.params["params"])
    swapped["blocks"] = jax.tree.map(lambda x: x[::-1], swapped["blocks"])
    with pytest.raises(SpecError, match="another base"):
        unifreeze.restore(file, swapped)


def test_integer_tables_are_part_of_the_base(file):
    unifreeze.save(file, small() | {"index": np.array([16777217])}, "train head")
    with pytest.raises(SpecError, match=r"another base.*\n  index"):
        unifreeze.restore(file, small() | {"index": np.array([16777216])})


def test_another_architecture_is_refused(file):
    unifreeze.save(file, small(), "train head")
    base = {
        "head": {"kernel": np.ones((4, 5)), "bias": np.ones(4)},
        "extra": {"kernel": np.ones(2)},
    }
    with pytest.raises(SpecError) as error:
        unifreeze.restore(file, base)
    for text in ("(4, 5)", "base has these:\n  extra.weight", "model has these:\n  embed.weight"):
        assert text in str(error.value)


def test_statistics_are_not_dropped_for_a_base_without_them(file):
    variables = zoo.build("convnet", "linen").params
    unifreeze.save(file, variables, "train head")
    with pytest.raises(SpecError, match=r"blocks_0\.norm\.mean"):
        unifreeze.restore(file, variables["params"])


def test_other_names_take_a_rename(file):
    unifreeze.save(file, small() | {"head": small(1)["head"]}, "train head")
    base = {"embed": small()["embed"], "fc": small()["head"]}
    restored = unifreeze.restore(file, base, rename={"head": "fc"})
    np.testing.assert_array_equal(restored["fc"]["kernel"], small(1)["head"]["kernel"])


def test_a_base_cast_to_bfloat16_is_the_same_base(file):
    def cast(tree):
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), tree)

    tuned = small() | {"head": small(1)["head"]}
    unifreeze.save(file, tuned, "train head")
    restored = unifreeze.restore(file, small() | {"embed": cast(small()["embed"])})
    assert restored["embed"]["embedding"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(restored["head"]["kernel"], tuned["head"]["kernel"])
    with pytest.warns(UserWarning, match=r"(?s)rounded.*head\.weight"):
        unifreeze.restore(file, cast(small()))

    unifreeze.save(file, cast(small()), "train embed.weight[-1:]")
    restored = unifreeze.restore(file, small())["embed"]["embedding"]
    np.testing.assert_array_equal(restored[:-1], small()["embed"]["embedding"][:-1])


def test_zeros_that_optax_normalises_are_the_same_base(file):
    base, trained = small(), small()
    base["head"]["bias"][:2], trained["head"]["bias"][:2] = (-0.0, 1e-39), 0.0
    unifreeze.save(file, trained, "train embed")
    assert np.signbit(unifreeze.restore(file, base)["head"]["bias"][0])


def test_what_was_trained_needs_only_a_shape_in_the_base(file):
    unifreeze.save(file, small(), "train head")
    shapes = jax.eval_shape(small)
    restored = unifreeze.restore(file, small() | {"head": shapes["head"]})
    np.testing.assert_array_equal(restored["head"]["kernel"], small()["head"]["kernel"])
    with pytest.raises(SpecError, match=r"'embed\.weight' in the base is a shape"):
        unifreeze.restore(file, shapes)


def test_donating_the_result_spares_the_base(file):
    unifreeze.save(file, small(), "train head")
    base = jax.device_put(small())
    restored = unifreeze.restore(file, base)
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(restored)
    assert restored["embed"]["embedding"].is_deleted()
    jax.tree.map(np.testing.assert_array_equal, base, small())


def test_arrays_that_are_not_contiguous(file):
    """safetensors writes an array's memory as it lies, whatever its strides."""
    head = small(1)["head"]
    tuned = small() | {"head": {"kernel": head["kernel"].T, "bias": head["kernel"][:, 0]}}
    unifreeze.save(file, tuned, "train head")
    jax.tree.map(np.testing.assert_array_equal, unifreeze.restore(file, small()), tuned)


def test_the_result_is_sharded_like_the_base(file):
    unifreeze.save(file, small(), "train head")
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:2], "x"), PartitionSpec("x"))
    restored = unifreeze.restore(file, jax.device_put(small(), sharding))
    assert {leaf.sharding for leaf in jax.tree.leaves(restored)} == {sharding}


def test_a_missing_folder_is_made(tmp_path):
    unifreeze.save(tmp_path / "run" / "1" / "tuned", small(), "train head")
    assert saved_spec(tmp_path / "run" / "1" / "tuned") == "train head"


def test_train_states(file):
    def state(params):
        return TrainState.create(apply_fn=nn.relu, params={"params": params}, tx=optax.adam(1.0))

    unifreeze.save(file, state(small() | {"head": small(1)["head"]}), "train head")
    restored = unifreeze.restore(file, state(small()))
    assert jax.tree.structure(restored.params) == jax.tree.structure({"params": small()})
    np.testing.assert_array_equal(
        restored.params["params"]["head"]["bias"], small(1)["head"]["bias"]
    )


def test_scalars_and_nothing_trained(file):
    unifreeze.save(file, {"gain": jnp.float32(2), "shift": jnp.float32(3)}, "train gain")
    assert unifreeze.restore(file, {"gain": 0.0, "shift": 3.0}) == {"gain": 2.0, "shift": 3.0}
    unifreeze.save(file, small(), "freeze **")
    jax.tree.map(np.testing.assert_array_equal, unifreeze.restore(file, small()), small())


def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    unifreeze.save(file, small(), "train head")
    before = file.read_bytes()

    def run_out_of_space(path, tensors, metadata):
        pathlib.Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("unifreeze.weights.writing.write_tensors", run_out_of_space)
    with pytest.raises(OSError, match="No space"):
        unifreeze.save(file, small(1), "train head")
    assert file.read_bytes() == before
    assert os.listdir(file.parent) == [file.name]


def test_the_file_has_the_usual_permissions(file):
    unifreeze.save(file, small(), "train head")
    (file.parent / "plain").touch()
    assert file.stat().st_mode == (file.parent / "plain").stat().st_mode


def test_truncated_newer_and_foreign_files_are_refused(file):
    unifreeze.save(file, small(), "train head")
    data, arrays, found = file.read_bytes(), safetensors.numpy.load_file(file), metadata(file)
    with pytest.raises(SpecError, match="use restore"):
        unifreeze.transfer(file, small())
    file.write_bytes(data[:-1])
    with pytest.raises(SpecError, match=r"tuned\.safetensors.*truncated"):
        unifreeze.restore(file, small())
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(SpecError, match="checksum"):
        unifreeze.restore(file, small())
    safetensors.numpy.save_file(arrays, file, found | {"unifreeze.format": "3"})
    with pytest.raises(SpecError, match=r"version '3'.*upgrade"):
        unifreeze.restore(file, small())
    safetensors.numpy.save_file(arrays, file)
    assert saved_spec(file) is None
    with pytest.raises(SpecError, match="use transfer"):
        unifreeze.restore(file, small())


@pytest.mark.parametrize(("name", "framework"), [("convnet", "linen"), ("transformer", "equinox")])
def test_files_of_format_1_still_restore(name, framework):
    """The convnet's was saved from Equinox, and the transformer's from a Haiku stack."""
    file = FIXTURES / f"format1-{name}.safetensors"
    assert json.loads(metadata(file)["unifreeze.format"]) == 1
    base = zoo.build(name, framework)
    found = base.to_reference(unifreeze.restore(file, base.params))
    for key, array in tuned_weights(name).items():
        np.testing.assert_array_equal(found[key], array, err_msg=key)
