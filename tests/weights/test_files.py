"""Reading checkpoints, whole and damaged."""

import json
import pickle
import random
import shutil
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import zoo
from flax import nnx, serialization
from flax.training.train_state import TrainState
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import unifreeze
from unifreeze import SpecError
from unifreeze.weights.files import read_checkpoint

TREE = {
    "embed": {"embedding": np.arange(6).reshape(3, 2).astype(jnp.bfloat16)},
    "head": {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3), "count": np.array(7)},
}
FLAT = {f"{layer}.{name}": x for layer, leaves in TREE.items() for name, x in leaves.items()}


def write(kind, folder):
    path = folder / "model"
    if kind == "safetensors":
        save_file(FLAT, path := path.with_suffix(".safetensors"))
    elif kind in ("index", "folder", "folder without index"):
        places = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(FLAT)}
        for shard in set(places.values()):
            save_file({name: FLAT[name] for name in FLAT if places[name] == shard}, folder / shard)
        if kind != "folder without index":
            path = folder / "model.safetensors.index.json"
            path.write_text(json.dumps({"weight_map": places}), encoding="utf-8-sig")
        return path if kind == "index" else folder
    elif kind == "msgpack":
        path.write_bytes(serialization.to_bytes(TREE))
    elif kind == "orbax":
        ocp.PyTreeCheckpointer().save(path, TREE)
    else:
        arrays = {name.replace(".", "/"): array for name, array in FLAT.items()}
        (np.savez if kind == "npz" else np.savez_compressed)(path := folder / "model.npz", **arrays)
    return path


@pytest.mark.parametrize(
    "kind",
    ["safetensors", "index", "folder", "folder without index", "msgpack", "orbax", "npz", "zipped"],
)
def test_every_format_gives_the_tree_back(kind, tmp_path):
    tree = read_checkpoint(write(kind, tmp_path))
    assert jax.tree.structure(tree) == jax.tree.structure(TREE)
    for stored, array in zip(jax.tree.leaves(tree), jax.tree.leaves(TREE), strict=True):
        assert (stored.shape, stored.dtype) == (array.shape, array.dtype)
        np.testing.assert_array_equal(np.asarray(stored), array, strict=True)
    assert unifreeze.summary(tree, "train head").trainable == 6


def test_msgpack_arrays_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 8)
    stored = read_checkpoint(write("msgpack", tmp_path))["head"]["kernel"]
    np.testing.assert_array_equal(stored.read(), TREE["head"]["kernel"])


def test_a_step_of_orbaxs_manager_that_holds_an_nnx_state(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        state = nnx.state(zoo.build("convnet", "nnx").params)
        manager.save(3, args=ocp.args.StandardSave(state), force=True)
    with pytest.raises(SpecError, match="name one checkpoint in it: 3"):
        read_checkpoint(tmp_path)
    target = zoo.build("convnet", "equinox", seed=1)
    result, _ = unifreeze.transfer(tmp_path / "3", target.params)
    jax.tree.map(np.testing.assert_array_equal, target.to_reference(result), zoo.weights("convnet"))


def test_a_saved_train_state_gives_its_weights_and_not_its_moments(tmp_path):
    variables = zoo.build("convnet", "linen").params
    state = TrainState.create(apply_fn=None, params=variables, tx=optax.adam(1.0))
    (tmp_path / "checkpoint_0").write_bytes(serialization.to_bytes(state))
    target = zoo.build("convnet", "haiku", seed=1)
    result, report = unifreeze.transfer(str(tmp_path / "checkpoint_0"), target.params)
    jax.tree.map(np.testing.assert_array_equal, target.to_reference(result), zoo.weights("convnet"))
    assert report.unused == ()


def test_an_array_with_more_under_its_name(tmp_path):
    np.savez(tmp_path / "q.npz", **{"l.weight": np.ones(2), "l.weight.absmax": np.ones(1)})
    assert unifreeze.paths(read_checkpoint(tmp_path / "q.npz")) == ["l.weight", "l.weight.absmax"]


def test_pickles_are_never_opened(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(TREE))
    np.savez(tmp_path / "b.npz", params=np.array(TREE, object))
    with zipfile.ZipFile(tmp_path / "c.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(TREE))
    for file in tmp_path.iterdir():
        with pytest.raises(SpecError, match=f"{file.name}.*Pickles can run code"):
            read_checkpoint(file)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.safetensors", None, "No such file"),
        ("a.safetensors", b"", "is empty"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.safetensors", b"<html>Not found</html>", "cannot read it as safetensors"),
        ("a.txt", b"hello", "not a checkpoint in a known format"),
        ("a.eqx", b"\x93NUMPY", "without names"),
        ("config.json", b"[]", "no 'weight_map'"),
        ("index.json", b'{"weight_map": {"w": "gone.safetensors"}}', "not a file beside it"),
    ],
)
def test_wrong_files(name, content, problem, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SpecError, match=f"{name}.*{problem}"):
        read_checkpoint(tmp_path / name)


def test_two_versions_in_a_folder_are_not_shards(tmp_path):
    shutil.copy(write("safetensors", tmp_path), tmp_path / "model.fp16.safetensors")
    with pytest.raises(SpecError, match="Name the file"):
        read_checkpoint(tmp_path)


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    path = write("orbax", tmp_path)
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(SpecError, match="'files' extra"):
        read_checkpoint(path)


def flipped(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] ^= rng.randrange(1, 256)
    return data


@pytest.mark.parametrize("kind", ["safetensors", "index", "msgpack", "npz", "zipped"])
def test_damaged_files_give_only_our_error(kind, tmp_path):
    path, rng = write(kind, tmp_path), random.Random(0)
    data, refused = path.read_bytes(), 0
    for _ in range(50):
        path.write_bytes(data[: rng.randrange(len(data))])
        with pytest.raises(SpecError, match=path.name):
            read_checkpoint(path)
    for _ in range(200):
        path.write_bytes(flipped(data, rng))
        try:
            unifreeze.transfer(path, TREE)
        except SpecError:
            refused += 1
    assert refused > 50


def test_a_damaged_orbax_checkpoint_gives_only_our_error(tmp_path):
    path = write("orbax", tmp_path)
    for name in ("_METADATA", "manifest.ocdbt"):
        data = (path / name).read_bytes()
        (path / name).write_bytes(data[: len(data) // 2])
        with pytest.raises(SpecError, match="cannot read"):
            unifreeze.transfer(path, TREE)
        (path / name).write_bytes(data)


def test_no_damage_to_a_saved_file_is_restored(tmp_path):
    path, rng = tmp_path / "tuned.safetensors", random.Random(0)
    unifreeze.save(path, TREE, "train head, embed.weight[-1:]")
    data, arrays, metadata = path.read_bytes(), load_file(path), safe_open(path, "np").metadata()
    for _ in range(150):
        key = rng.choice(sorted(metadata))
        mangled = flipped(metadata[key].encode(), rng).decode("latin-1")
        missing = {other: text for other, text in metadata.items() if other != key}
        for damage in (
            lambda: path.write_bytes(data[: rng.randrange(len(data))]),
            lambda: path.write_bytes(flipped(data, rng)),
            lambda changed=metadata | {key: mangled}: save_file(arrays, path, changed),
            lambda changed=missing: save_file(arrays, path, changed),
        ):
            damage()
            with pytest.raises(SpecError):
                unifreeze.restore(path, TREE)


def boxes_of(shape, rng, count=40):
    yield tuple(slice(0, n) for n in shape)
    for _ in range(count):
        ends = [sorted((rng.randint(0, n), rng.randint(0, n))) for n in shape]
        yield tuple(
            slice(*pair) if rng.random() < 0.6 else slice(0, n)
            for pair, n in zip(ends, shape, strict=True)
        )


def test_boxes_are_what_slicing_gives(tmp_path):
    shapes = [(), (0, 3), (9,), (3, 4, 5), (700, 300), (3, 5, 2500), (2, 300, 3, 7)]
    arrays = {f"a{i}": np.arange(np.prod(s), dtype="f4").reshape(s) for i, s in enumerate(shapes)}
    save_file(arrays, tmp_path / "a.safetensors")
    for name, stored in read_checkpoint(tmp_path / "a.safetensors").items():
        for box in boxes_of(stored.shape, random.Random(0)):
            np.testing.assert_array_equal(stored.read_box(box), arrays[name][box], strict=True)
