"""Reading checkpoints, whole and damaged."""

import io
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore
import zoo
from flax import nnx, serialization, traverse_util
from flax.training.train_state import TrainState
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import unifreeze
from unifreeze import SpecError
from unifreeze.cli.main import main
from unifreeze.errors import CheckpointError
from unifreeze.weights.files import read_checkpoint
from unifreeze.weights.formats import SAFETENSORS_DTYPES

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


def tiles_of(shape, rng, count=40):
    yield tuple(slice(0, n) for n in shape)
    for _ in range(count):
        ends = [sorted((rng.randint(0, n), rng.randint(0, n))) for n in shape]
        yield tuple(
            slice(*pair) if rng.random() < 0.6 else slice(0, n)
            for pair, n in zip(ends, shape, strict=True)
        )


def orbax_writer(**options):
    return lambda tree, path: ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(
        path, tree, force=True
    )


def npz_writer(save):
    def write(tree, path):
        with path.open("wb") as stream:
            save(stream, **traverse_util.flatten_dict(tree, sep="/"))

    return write


WRITERS = {
    "safetensors": lambda tree, path: save_file(traverse_util.flatten_dict(tree, sep="."), path),
    "npz": npz_writer(np.savez),
    "zipped": npz_writer(np.savez_compressed),
    "msgpack": lambda tree, path: path.write_bytes(serialization.to_bytes(tree)),
    "orbax": orbax_writer(),
    "orbax zarr3": orbax_writer(use_zarr3=True),
    "orbax in files": orbax_writer(use_ocdbt=False),
    "orbax zarr3 in files": orbax_writer(use_ocdbt=False, use_zarr3=True),
}
ORBAX = [kind for kind in WRITERS if kind.startswith("orbax")]
WITH_TILES = ["safetensors", "npz", "msgpack"]


def stored(kind, tree, folder):
    WRITERS[kind](tree, folder / "model")
    return read_checkpoint(folder / "model")


def counting(*shape, dtype="f4"):
    return np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def assert_same(array, expected):
    expected = np.asarray(expected)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.tobytes() == expected.tobytes()


@pytest.fixture
def bytes_read(monkeypatch):
    counts = []

    class Counted(io.FileIO):
        def readinto(self, buffer):
            counts.append(super().readinto(buffer))
            return counts[-1]

    monkeypatch.setattr(io, "FileIO", Counted)
    return counts


@pytest.mark.parametrize("kind", [*WITH_TILES, "zipped"])
def test_listing_reads_little_and_each_array_is_read_once(kind, tmp_path, bytes_read):
    rng = np.random.default_rng(0)
    tree = stored(kind, {f"a{i}": rng.random(2**15) for i in range(20)}, tmp_path)
    size = (tmp_path / "model").stat().st_size
    assert 0 < sum(bytes_read) < size / 8
    bytes_read.clear()
    for array in tree.values():
        array.read()
    assert 0.9 * size < sum(bytes_read) < 1.1 * size


@pytest.mark.parametrize("kind", [*WITH_TILES, "zipped"])
def test_reading_needs_no_second_copy(kind, tmp_path):
    array = stored(kind, {"a": np.ones(2**21, "f4")}, tmp_path)["a"]
    tracemalloc.start()
    try:
        array.read()
        assert tracemalloc.get_traced_memory()[1] < 1.2 * 2**23
    finally:
        tracemalloc.stop()


def test_orbax_decodes_its_index_once(tmp_path):
    def reads():
        [metric] = tensorstore.experimental_collect_matching_metrics(
            "/tensorstore/kvstore/file/open_read"
        )
        return metric["values"][0]["value"]

    tree = stored("orbax", {f"a{i}": np.ones(2) for i in range(40)}, tmp_path)
    before = reads()
    for array in tree.values():
        array.read()
    assert reads() - before < 5


@pytest.mark.parametrize("kind", WRITERS)
def test_arrays_are_new_and_writable(kind, tmp_path):
    arrays = {"small": counting(3), "scalar": counting(), "large": counting(300, 300)}
    for name, array in stored(kind, arrays, tmp_path).items():
        assert array.reads_tiles == (kind in WITH_TILES)
        whole = tuple(slice(0, n) for n in array.shape)
        array.read()[...] = array.read_tile(whole)[...] = -1
        assert_same(array.read(), arrays[name])


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_is_written_again_is_not_read(kind, tmp_path):
    array = stored(kind, {"a": counting(50_000)}, tmp_path)["a"]
    stored(kind, {"a": counting(50_000) + 1}, tmp_path)
    for read in (array.read, lambda: array.read_tile((slice(0, 2),))):
        with pytest.raises(CheckpointError, match="has changed since"):
            read()


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 1000)])
def test_a_file_that_is_cut_or_removed_is_not_read(kind, damage, tmp_path):
    array = stored(kind, {"a": np.random.default_rng(0).random(50_000)}, tmp_path)["a"]
    damage(max(tmp_path.rglob("*"), key=lambda file: file.stat().st_size))
    with pytest.raises(CheckpointError, match="model"):
        array.read()


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="descriptors cannot be listed")
@pytest.mark.parametrize("kind", [*WITH_TILES, "zipped"])
def test_no_file_stays_open(kind, tmp_path):
    before = len(os.listdir("/dev/fd"))
    tree = stored(kind, TREE, tmp_path)
    tree["head"]["kernel"].read()
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("kind", ORBAX)
def test_orbax_gives_what_its_own_loader_does(kind, tmp_path):
    dtypes = ["bfloat16", "float8_e4m3fn", "int4", "bool", "complex64", "int64"]
    tree = {
        "dtypes": {name: counting(2, 3, dtype=name) for name in dtypes},
        "scalars": [3, 0.5, np.float32(2), jnp.array(1.5)],
        "net/~/conv": {"w é%#?": jnp.zeros(3), "a.b": counting(2)},
        "numbered": {1: counting(1), 2: {}},
    }
    found = stored(kind, tree | {"text": "hello", "nothing": None}, tmp_path)
    own = ocp.PyTreeCheckpointer().restore(tmp_path / "model")
    assert set(found) == set(tree)
    leaves = jax.tree.leaves({key: own[key] for key in tree})
    for array, expected in zip(jax.tree.leaves(found), leaves, strict=True):
        np.testing.assert_array_equal(array.read(), expected)
        assert array.dtype == getattr(expected, "dtype", array.dtype)


def test_orbax_arrays_saved_from_several_devices(tmp_path):
    script = """
import sys, jax, numpy as np, orbax.checkpoint as ocp
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
array = jax.device_put(np.arange(48.0).reshape(6, 8), jax.NamedSharding(mesh, jax.P("x", "y")))
for name in ("ocdbt", "files"):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=name == "ocdbt", use_zarr3=name == "ocdbt")
    ocp.Checkpointer(handler).save(f"{sys.argv[1]}/{name}", {"a": array})
"""
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, env=env)
    for name in ("ocdbt", "files"):
        assert_same(read_checkpoint(tmp_path / name)["a"].read(), counting(6, 8))
    (tmp_path / "files" / "a" / "1.1").unlink()
    with pytest.raises(CheckpointError, match="cannot read 'a'"):
        read_checkpoint(tmp_path / "files")["a"].read()


def test_msgpack_gives_what_its_own_loader_does(tmp_path):
    numbers = [True, -1, -200, 200, 70_000, -(2**40), 2**40, 0.5, 1j, np.float16(2)]
    arrays = [counting(n, dtype="u1") for n in (*range(8), 300, 70_000)]
    arrays += [counting(2, 2, dtype=name) for name in ("bfloat16", "float8_e4m3fn", "int4")]
    kept = dict(enumerate(numbers)) | {"k" * 40 * (i + 1): x for i, x in enumerate(arrays)}
    others = {"text": "x" * 300, "bytes": b"abc", "none": None, "sizes": [1, 2], "empty": {}}
    tree = {"kept": kept, "list": [1, arrays[3]]} | others
    data = serialization.msgpack_serialize(tree, in_place=True)
    (tmp_path / "model").write_bytes(data)
    found, own = read_checkpoint(tmp_path / "model"), serialization.msgpack_restore(data)
    assert list(found) == ["kept", "list"]
    assert_same(found["list"]["1"].read(), own["list"][1])
    for key, expected in own["kept"].items():
        assert_same(found["kept"][str(key)].read(), expected)


def assert_tiles(array, expected):
    assert_same(array.read(), expected)
    for tile in tiles_of(array.shape, random.Random(0)):
        assert_same(array.read_tile(tile), expected[tile])


SHAPES = [(), (0, 3), (9,), (3, 4, 5), (700, 300), (3, 5, 2500), (2, 300, 3, 7)]


@pytest.mark.parametrize("kind", WITH_TILES)
def test_tiles_are_what_slicing_gives(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 10_004)
    arrays = {f"a{i}": counting(*shape) for i, shape in enumerate(SHAPES)}
    arrays["half"] = counting(5, 6, dtype="bfloat16")
    for name, array in stored(kind, arrays, tmp_path).items():
        assert_tiles(array, arrays[name])
    with pytest.raises(IndexError, match="not a tile"):
        array.read_tile(tuple(slice(0, n + 1) for n in array.shape))


@pytest.mark.parametrize("kind", ["npz", "zipped"])
def test_npz_in_other_orders_of_axes_and_bytes(kind, tmp_path):
    arrays = {
        f"{order}{i}": np.array(counting(3, 40, 50), dtype, order=order)
        for order in "CF"
        for i, dtype in enumerate(("<f4", ">f4", ">c8", ">i2"))
    }
    for name, array in stored(kind, arrays, tmp_path).items():
        assert_tiles(array, arrays[name].astype(arrays[name].dtype.name))


@pytest.mark.parametrize("kind", WITH_TILES)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_tile_reads_only_its_own_bytes(kind, axis, tmp_path, bytes_read):
    array = stored(kind, {"a": counting(8, 16, 2048)}, tmp_path)["a"]
    tile = tuple(
        slice(n // 4, n // 2) if i == axis else slice(0, n) for i, n in enumerate(array.shape)
    )
    array.read_tile(tile)  # The first tile of an .npz has the whole array's CRC checked.
    bytes_read.clear()
    assert array.read_tile(tile).nbytes == sum(bytes_read)


@pytest.mark.parametrize("kind", ["npz", "zipped"])
def test_a_changed_byte_in_an_npz_is_noticed(kind, tmp_path):
    WRITERS[kind]({"a": np.random.default_rng(0).random(100_000)}, path := tmp_path / "model")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="cannot read 'a'"):
        read_checkpoint(path)["a"].read()


def write_by_hand(path, tensors):
    """A safetensors file of `(dtype, shape, bytes)` by name, which NumPy's writer may not take."""
    header, data = {}, b""
    for name, (code, shape, content) in tensors.items():
        offsets = [len(data), len(data := data + content)]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    assert set(safe_open(path, "np").keys()) == set(tensors)
    return path


EIGHT_BITS = [code for code in SAFETENSORS_DTYPES if code.startswith("F8")]


@pytest.mark.parametrize("code", EIGHT_BITS)
def test_8_bit_floats_load_bit_for_bit(code, tmp_path):
    path = write_by_hand(tmp_path / "model", {"a": (code, [16, 16], bytes(range(256)))})
    expected = counting(16, 16, dtype="u1").view(SAFETENSORS_DTYPES[code])
    assert_tiles(read_checkpoint(path)["a"], expected)


@pytest.mark.torch
@pytest.mark.parametrize("code", EIGHT_BITS)
def test_8_bit_floats_mean_what_they_do_in_torch(code, tmp_path):
    pytest.importorskip("torch")
    from safetensors.torch import load_file

    path = write_by_hand(tmp_path / "model", {"a": (code, [256], bytes(range(256)))})
    values = read_checkpoint(path)["a"].read().astype("f4")
    np.testing.assert_array_equal(values, load_file(path)["a"].float().numpy())


@pytest.mark.parametrize(
    ("code", "bits"), [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6), *((x, 8) for x in EIGHT_BITS)]
)
def test_a_narrow_tensor_is_in_the_way_only_if_it_is_read(code, bits, tmp_path):
    tensors = {"head.kernel": ("F32", [2, 3], counting(2, 3).tobytes())}
    path = write_by_hand(tmp_path / "model", tensors | {"odd.kernel": (code, [2, 4], bytes(bits))})
    result, report = unifreeze.transfer(path, {"head": {"kernel": jnp.ones((2, 3))}})
    assert_same(np.asarray(result["head"]["kernel"]), counting(2, 3))
    assert report.unused == ("odd.weight",)
    assert main(["show", str(path)]) == 0
    unifreeze.plan(read_checkpoint(path), "train head")
    assert unifreeze.summary(read_checkpoint(path), "train odd").trainable == 8
    if bits < 8:
        with pytest.raises(CheckpointError, match=f"'odd.kernel' is {code}, whose values are"):
            read_checkpoint(path)["odd"]["kernel"].read()


def boxed(*shape):
    return nn.Partitioned(counting(*shape), (None,) * len(shape))


def variables(tree):
    return nnx.State(jax.tree.map(nnx.Param, tree))


W, B = counting(2, 3), counting(3)
DENSE = {"kernel": W, "bias": B}
TOLD_BY_THE_FILE = {
    "beside arrays": {"attn": {"query": W, "key": W + 1, "value": W + 2}},
    "alone in a layer": {"body": DENSE, "head": {"value": W}},
    "beside an array at the top": {"params": {"cls": B, "head": {"value": W}}},
    "in each block": {f"block_{i}": {"mlp": DENSE, "gate": {"value": B + i}} for i in range(2)},
    "alone in the file": {"head": {"value": W}},
    "at the top": {"body": DENSE, "value": W},
    "all there is": {"value": W},
    "boxed": {"body": {"kernel": boxed(2, 3), "bias": boxed(3)}, "head": {"value": boxed(2)}},
    "boxed kernels": {"body": {"kernel": boxed(2, 3), "bias": B}, "cls": boxed(3)},
    "a box in a layer": {"body": DENSE | {"mix": boxed(3)}, "head": DENSE},
    "a boxed table": {"body": DENSE, "pos_embedding": boxed(4, 3)},
    "variables": variables({"body": DENSE, "head": {"value": W}, "value": B}),
    "oddly named variables": variables({"ssm": {"A": W, "D": B}}),
}
TOLD_BY_THE_MODEL = {
    "an oddly named box": {"body": DENSE, "cls": boxed(3)},
    "a name among boxes": {"body": {"kernel": boxed(2, 3), "bias": B}, "head": {"value": W}},
    "nothing but the name": {"actor": {"value": W}, "critic": {"value": B}},
    "a layer named like an array": {"body": DENSE, "embedding": {"value": W}},
    "both": {"a": {"head": {"value": W}}, "b": {"head": boxed(3)}},
    "both, numbered": {"head_0": {"value": W}, "head_1": boxed(3)},
    "one variable": variables({"cls": B}),
}


def write_leaves(kind, tree, path):
    if kind == "orbax":
        return WRITERS[kind](tree, path)
    pairs = jax.tree.leaves_with_path(tree)
    flat = {jax.tree_util.keystr(keys, simple=True, separator="."): x for keys, x in pairs}
    return WRITERS[kind](traverse_util.unflatten_dict(flat, sep="."), path)


def assert_fills(source, tree):
    result, report = unifreeze.transfer(source, jax.tree.map(np.zeros_like, tree))
    jax.tree.map(np.testing.assert_array_equal, result, tree)
    assert report.unused == ()


@pytest.mark.parametrize("kind", [*WITH_TILES, "orbax"])
@pytest.mark.parametrize("case", TOLD_BY_THE_FILE)
def test_an_array_named_value_is_told_from_a_box(kind, case, tmp_path):
    write_leaves(kind, tree := TOLD_BY_THE_FILE[case], path := tmp_path / "model")
    assert sorted(unifreeze.paths(read_checkpoint(path))) == sorted(unifreeze.paths(tree))
    assert_fills(path, tree)


@pytest.mark.parametrize("case", TOLD_BY_THE_FILE | TOLD_BY_THE_MODEL)
def test_the_model_tells_what_the_file_cannot(case, tmp_path):
    tree = (TOLD_BY_THE_FILE | TOLD_BY_THE_MODEL)[case]
    write_leaves("msgpack", tree, path := tmp_path / "model")
    assert_fills(path, tree)


def test_a_damaged_npz_is_noticed_when_it_is_read_by_layers(tmp_path):
    np.savez(path := tmp_path / "stack.npz", **{"layers.kernel": np.ones((3, 64, 32), "f")})
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(unifreeze.CheckpointError, match="CRC"):
        unifreeze.transfer(path, {"layers": [{"kernel": np.zeros((64, 32), "f")} for _ in "abc"]})
