"""Writing safetensors part by part, and whole checkpoints in the form of another."""

import errno
import itertools
import json
import os
import shutil
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import unifreeze
from unifreeze import CheckpointError, MismatchError, SpecError, SpecWarning
from unifreeze.weights import writing
from unifreeze.weights.folders import prepare
from unifreeze.weights.formats import READABLE, SAFETENSORS_DTYPES
from unifreeze.weights.tensor_file import Tensor, write_tensors

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="it needs modes and links"),
    pytest.mark.filterwarnings("error::unifreeze.SpecWarning"),
]

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
PLACES = {"a.weight": SHARDS[0], "a.bias": SHARDS[1], "b.weight": SHARDS[1]}
OTHERS = [".gitattributes", "config.json", "1_Pooling/config.json", "2_Dense/pytorch_model.bin"]
OLD = ["pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "onnx/model.onnx_data"]


def arrays(value):
    return {name: np.full((2, 3), value, "f") for name in PLACES}


def in_one_part(name, array):
    tile = tuple(slice(0, length) for length in array.shape)
    return Tensor(name, array.shape, array.dtype, lambda: [(tile, array)])


def tensors(value=2):
    return [in_one_part(name, array) for name, array in arrays(value).items()]


def values(*files):
    return {float(array.mean()) for file in files for array in load_file(file).values()}


def metadata(file):
    with safe_open(file, "numpy") as opened:
        return opened.metadata()


def contents(folder):
    """Everything in a folder: where links lead, the bytes of files, and `False` for folders."""
    return {
        str(x.relative_to(folder)): x.readlink()
        if x.is_symlink()
        else x.is_file() and x.read_bytes()
        for x in folder.rglob("*")
    }


def files(folder):
    return {name for name, found in contents(folder).items() if found}


def put(file, text="text"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.fixture
def hub(tmp_path):
    """A folder as the hub's cache has it: relative links to read-only files."""
    folder = tmp_path / "cache" / "snapshot"
    for name in OTHERS:
        put(folder / name, name)
    for shard in SHARDS:
        held = {name: array for name, array in arrays(1).items() if PLACES[name] == shard}
        save_file(held, folder / shard, {"format": "pt", "shard": shard})
    put(folder / INDEX, json.dumps({"metadata": {"total_parameters": 18}, "weight_map": PLACES}))
    for i, name in enumerate(files(folder)):
        blob = (folder / name).rename(folder.parent / f"blob{i}")
        blob.chmod(0o444)
        (folder / name).symlink_to(os.path.relpath(blob, (folder / name).parent))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("found", [None, {"format": 'größe "pt"\n'}])
def test_the_bytes_are_those_of_the_library(found, tmp_path):
    shapes = [(3, 5), (), (0, 2), (2, 0)]
    given = {
        f"größe.{-i}.{dtype}": np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)
        for dtype in READABLE
        for i, shape in enumerate(shapes)
    }
    save_file(given, tmp_path / "theirs", found)
    write_tensors(tmp_path / "ours", [in_one_part(*item) for item in given.items()], found)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_every_dtype_has_its_code(out):
    given = [in_one_part(code, np.ones(3, dtype)) for code, dtype in SAFETENSORS_DTYPES.items()]
    write_tensors(out, given, None)
    with safe_open(out, "numpy") as opened:
        assert all(opened.get_slice(code).get_dtype() == code for code in SAFETENSORS_DTYPES)


@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 3, 20_000), (40_000, 3, 3), (2, 200, 200)])
@pytest.mark.parametrize("axes", [(), (0,), (1,), (2,), (0, 1, 2)])
def test_tiles_in_any_order_and_layout(shape, axes, out):
    array = np.asfortranarray(np.arange(np.prod(shape), dtype="f").reshape(shape))
    array.flags.writeable = False
    cuts = [[slice(1, n), slice(0, 1)] if i in axes else [slice(0, n)] for i, n in enumerate(shape)]
    tensor = Tensor(
        "w", shape, array.dtype, lambda: ((x, array[x]) for x in itertools.product(*cuts))
    )
    write_tensors(out, [*tensors(), tensor], None)
    loaded = load_file(out)
    np.testing.assert_array_equal(loaded.pop("w"), array)
    np.testing.assert_equal(loaded, arrays(2))


def test_one_part_is_held_at_a_time(out):
    made = []

    def layer():
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(array := np.ones((1, 1500, 1500), "f")))
        return array.transpose(0, 2, 1)

    def parts():
        return (((slice(i, i + 1), slice(0, 1500), slice(0, 1500)), layer()) for i in range(2))

    tracemalloc.start()
    try:
        write_tensors(out, [Tensor(x, (2, 1500, 1500), np.dtype("f"), parts) for x in "ab"], None)
        assert tracemalloc.get_traced_memory()[1] < 1.4 * 1500 * 1500 * 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("w", "c16", "'w' is complex128"),
        ("a.bias", "f", "2 arrays"),
        ("__metadata__", "f", "keeps"),
    ],
)
def test_what_the_format_cannot_hold(name, dtype, message, out):
    with pytest.raises(SpecError, match=message):
        write_tensors(out, [*tensors(), in_one_part(name, np.ones(2, dtype))], None)
    assert not out.exists()


def test_a_header_that_the_library_would_refuse(out, monkeypatch):
    monkeypatch.setattr("unifreeze.weights.tensor_file.LARGEST_HEADER", 100)
    with pytest.raises(SpecError, match="100 MB"):
        write_tensors(out, tensors(), None)


@pytest.mark.parametrize(
    ("stop", "part"), [(2, np.ones(2, "f")), (3, np.ones(3)), (4, np.ones(4, "f"))]
)
def test_parts_that_do_not_make_up_the_array(stop, part, out):
    tensor = Tensor("w", (3,), np.dtype("f"), lambda: [((slice(0, stop),), part)])
    with pytest.raises(ValueError, match="of 'w'"):
        writing.write(out / "deep" / "file", [tensor], None)
    assert not out.exists()


def test_a_running_write_keeps_its_draft_and_a_killed_one_does_not(hub, out, tmp_path):
    def parts():
        [draft] = tmp_path.glob(".unifreeze-draft-*")
        shutil.copytree(draft, tmp_path / ".unifreeze-draft-killed")
        writing.write(tmp_path / "second", tensors(), None)
        return last.parts()

    *first, last = tensors()
    prepare(out, hub).write([*first, last._replace(parts=parts)])
    assert sorted(os.listdir(tmp_path)) == ["cache", "out", "second"]


def test_a_new_folder_is_like_the_hub_folder_without_its_old_weights(hub, out):
    for name in [*OLD, ".cache/note", "consolidated.safetensors"]:
        put(hub / name)
    for name, held in {"step-5": arrays(1), "vocoder": {"own": np.ones(2)}}.items():
        (hub / name).mkdir()
        save_file(held, hub / name / SINGLE)
    (hub / "loop").symlink_to(".")
    destination = prepare(out, hub)
    assert not out.exists()
    destination.write(tensors())
    assert files(out) == {*SHARDS, INDEX, *OTHERS, f"vocoder/{SINGLE}"}
    put(plain := out.parent / "plain" / "file")
    assert {x.lstat().st_mode for x in (out, *out.rglob("*"))} == {
        x.stat().st_mode for x in (plain, plain.parent)
    }
    assert {name: shard for shard in SHARDS for name in load_file(out / shard)} == PLACES
    assert values(*(out / shard for shard in SHARDS)) == {2}
    assert all(metadata(out / shard) == metadata(hub / shard) for shard in SHARDS)
    assert json.loads((out / INDEX).read_text()) == {
        "metadata": {"total_parameters": 18, "total_size": 72},
        "weight_map": PLACES,
    }


def test_one_file_has_everything_and_the_shared_metadata(hub, tmp_path):
    for value in (2, 3):
        prepare(file := tmp_path / "all.safetensors", hub).write(tensors(value))
        np.testing.assert_equal(load_file(file), arrays(value))
    assert metadata(file) == {"format": "pt"}


@pytest.mark.parametrize(
    ("like", "written"),
    [
        (None, [SINGLE]),
        ("base.npz", [SINGLE]),
        ("blob", [SINGLE]),
        ("base.safetensors", ["base.safetensors"]),
        (f"cache/snapshot/{INDEX}", [*SHARDS, INDEX]),
    ],
)
def test_the_files_of_a_folder_follow_like(like, written, hub, out, tmp_path):
    np.savez(tmp_path / "base.npz", **arrays(1))
    for name in ("blob", "base.safetensors"):
        save_file(arrays(1), tmp_path / name)
    prepare(out, like and tmp_path / like).write(tensors())
    assert files(out) == set(written)


def test_a_single_file_in_like_beats_its_index(hub, out):
    save_file(arrays(1), hub / SINGLE)
    prepare(out, hub).write(tensors())
    assert files(out) == {SINGLE, *OTHERS}


def test_the_names_must_be_those_of_like(hub, out):
    with pytest.raises(MismatchError, match=r"a\.weight"):
        prepare(out, hub).write(tensors()[1:])


@pytest.mark.parametrize(
    "kind", ["files", "links", "hard links", "broken links", "export", "empty"]
)
def test_an_existing_folder_gets_new_weights_and_keeps_the_rest(kind, hub, out):
    before = contents(hub.parent)
    link = {"links": os.symlink, "hard links": lambda x, y: os.link(os.path.realpath(x), y)}
    if kind == "export":
        prepare(out, hub).write(tensors(3))
    elif kind == "empty":
        out.mkdir()
    else:
        shutil.copytree(hub, out, kind == "broken links", None, link.get(kind, shutil.copy))
    (out / "config.json").unlink(missing_ok=True)
    put(out / "config.json", "edited")
    prepare(out, hub).write(tensors())
    assert contents(out).keys() == contents(hub).keys()
    assert values(*(out / shard for shard in SHARDS)) == {2}
    assert [(out / name).read_text() for name in OTHERS[1:]] == ["edited", *OTHERS[2:]]
    assert contents(hub.parent) == before


def test_nothing_is_written_through_a_link_in_the_destination(hub, out, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    save_file(arrays(1), elsewhere / SINGLE)
    out.mkdir()
    (out / "1_Pooling").symlink_to(elsewhere)
    (link := tmp_path / "link.safetensors").symlink_to(elsewhere / SINGLE)
    before = contents(elsewhere)
    prepare(out, hub).write(tensors())
    prepare(link, hub).write(tensors())
    assert contents(elsewhere) == before and values(link) == {2}


def test_a_folder_inside_like_is_not_copied_into_itself(hub):
    for value in (2, 3):
        prepare(hub / "tuned", hub).write(tensors(value))
    assert files(hub / "tuned") == {*SHARDS, INDEX, *OTHERS}


def test_a_source_inside_the_destination_is_not_called_old(hub):
    prepare(hub.parent, hub).write(tensors())
    assert values(hub / SHARDS[0]) == {1} and values(hub.parent / SHARDS[0]) == {2}


def test_old_weights_that_stay_are_named(hub, out):
    old = [*OLD, "consolidated.safetensors"]
    for name in [*old, "training_args.bin"]:
        put(out / name)
    unifreeze.save(out / "delta.safetensors", arrays(1), "train a")
    with pytest.warns(SpecWarning, match="still hold the old weights") as caught:
        prepare(out, hub).write(tensors())
    named = str(caught[0].message).split("\n", 1)[1].replace(",", " ").split()
    assert sorted(named) == sorted(old)


@pytest.mark.parametrize(
    ("sharded", "rival"),
    [
        (True, SINGLE),
        (True, "other.safetensors.index.json"),
        (False, INDEX),
        (False, SHARDS[0]),
        (False, "other.safetensors"),
    ],
)
def test_weights_that_would_hide_the_new_ones_or_mix_with_them(sharded, rival, hub, out):
    put(out / rival)
    with pytest.raises(CheckpointError, match=f"prefer.*\n  {rival}"):
        prepare(out, hub if sharded else None)


def test_one_file_hides_no_shards(hub):
    with pytest.raises(CheckpointError, match="would hide the shards"):
        prepare(hub / SINGLE, None)


def test_never_over_the_source(hub, out, tmp_path):
    (alias := tmp_path / "alias").symlink_to(hub)
    (link := tmp_path / "link.safetensors").symlink_to(hub / SHARDS[0])
    (to_new := tmp_path / "to_new.safetensors").symlink_to(hub / "new.safetensors")
    shutil.copytree(hub, view := tmp_path / "view", copy_function=os.symlink)
    shutil.copytree(hub, out)
    shutil.copytree(out, view_of_out := tmp_path / "other", copy_function=os.symlink)
    for path, like in [
        *itertools.product([hub, alias, hub / "missing" / ".."], [hub, alias, hub / INDEX, view]),
        *itertools.product([hub / SHARDS[0], link], [hub, hub / INDEX, link, view]),
        (hub, hub / SHARDS[0]),
        (out, view_of_out),
    ]:
        with pytest.raises(CheckpointError, match="its own source"):
            prepare(path, like)
    for path, like in itertools.product([alias / "new.safetensors", to_new], [hub, alias]):
        with pytest.raises(CheckpointError, match="the folder that is read"):
            prepare(path, like)
    prepare(hub / "new.safetensors", hub / SHARDS[0])


def test_what_is_never_replaced(hub, out, tmp_path):
    unifreeze.save(out / SINGLE, arrays(1), "train a")
    put(tmp_path / "text" / SINGLE)
    put(tmp_path / "index" / INDEX)
    (tmp_path / "folder.safetensors").mkdir()
    for path, like, message in [
        (out, None, "that save wrote"),
        (out / SINGLE, None, "that save wrote"),
        (tmp_path / "text", None, "is not safetensors"),
        (tmp_path / "text" / SINGLE, None, "is not safetensors"),
        (tmp_path / "folder.safetensors", None, "is not safetensors"),
        (tmp_path / "index", hub, "is not an index"),
        (tmp_path / "index" / INDEX, None, "names a folder"),
        (tmp_path / "new", out, "pass the base"),
        ("gs://bucket/x", None, "export writes local files only"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            prepare(path, like)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
@pytest.mark.parametrize("path", ["out", "new/deep/folder", "new/file.safetensors"])
def test_a_failure_while_writing_changes_nothing(error, path, hub, out, tmp_path):
    def fail():
        raise error

    shutil.copytree(hub, out)
    before = contents(tmp_path)
    *first, last = tensors()
    with pytest.raises(type(error)):
        prepare(tmp_path / path, hub).write([*first, last._replace(parts=fail)])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("after_the_move", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_failure_at_any_move_is_undone_and_no_moment_has_a_mixture(
    sharded, after_the_move, hub, out, monkeypatch
):
    if not sharded:
        save_file(arrays(1), hub / SINGLE)
    prepare(out, hub).write(tensors(1))
    shutil.rmtree(out / "1_Pooling")
    before, replace = contents(out), Path.replace
    weights = [out / name for name in (SHARDS if sharded else [SINGLE])]
    last = out / (INDEX if sharded else SINGLE)

    def move(source, target):
        fails = next(calls) == failing
        if after_the_move or not fails:
            replace(source, target)
        there = [file for file in weights if file.exists()]
        assert len(values(*there)) <= 1
        assert there == weights or (sharded and not last.exists())
        if fails and not (after_the_move and target == last):
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", move)
    for failing in itertools.count():  # noqa: B007 (`move` reads it)
        calls = itertools.count()
        try:
            prepare(out, hub).write(tensors())
            break
        except KeyboardInterrupt:
            assert contents(out) == before
    assert failing >= (6 if sharded else 1) and values(*weights) == {2}
    assert contents(out).keys() == {*before, "1_Pooling", "1_Pooling/config.json"}


def test_the_old_shards_outlive_a_failure_to_put_them_back(hub, out, monkeypatch):
    shutil.copytree(hub, out)
    replace = Path.replace

    def move_nothing_in(source, target):
        if target.parent == out:
            raise OSError(errno.EIO, "Input/output error")
        replace(source, target)

    monkeypatch.setattr(Path, "replace", move_nothing_in)
    with pytest.raises(OSError, match="Input/output"):
        prepare(out, hub).write(tensors())
    assert files(*out.glob(".unifreeze-old-*")) == {*SHARDS, INDEX}


def test_a_file_that_may_not_be_weights_is_left_out_with_a_warning(hub, out):
    (hub / "speakers.pt").write_bytes(b"voices")
    with pytest.warns(SpecWarning, match=r"not copied.*\n.*speakers\.pt"):
        prepare(out, hub).write(tensors())
    with pytest.raises(CheckpointError, match="is one shard"):
        prepare(out / SHARDS[0], hub)
