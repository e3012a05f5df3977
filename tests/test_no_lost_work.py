"""Specs and files that would lose a run or a checkpoint if they were taken at face value."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import unifreeze
from unifreeze import CheckpointError, Spec, SpecError, SpecWarning
from unifreeze.weights.tensor_file import write_tensors

posix = pytest.mark.skipif(os.name != "posix", reason="it needs modes, links and signals")


def model(value=1.0):
    return {name: {"w": np.full((2, 2), value, "f")} for name in ("enc", "head")}


def flat(value=1.0):
    return {f"{name}.w": layer["w"] for name, layer in model(value).items()}


@pytest.mark.parametrize("text", ["freeze enc", ("freeze enc",), ["freeze enc"], {"enc": "frozen"}])
def test_the_constructor_parses(text):
    assert Spec(text) == Spec.parse(text) == Spec(Spec(text))
    assert unifreeze.summary(model(), Spec(text)).trainable == 4


def test_the_spec_of_a_plan():
    plan = unifreeze.plan(model(), "train head; train enc from 5")
    assert Spec.parse(plan) == Spec(plan) == Spec("train head; train enc from 5")
    assert type(Spec(plan).at(0)) is Spec


def test_a_dict_has_no_order_as_text_either():
    spec = Spec({"enc": "frozen", "*.w": "x"})
    assert spec == Spec({"*.w": "x", " enc ": "frozen"})
    assert spec != Spec("train **; train *.w as x; freeze enc")
    assert json.loads(str(spec)) == {"**": "train", "*.w": "x", "enc": "frozen"}
    for same in (spec, Spec(str(spec)), pickle.loads(pickle.dumps(spec)), spec.at(0)):
        assert same == spec
        with pytest.raises(SpecError, match="no order"):
            unifreeze.plan(model(), same)


def test_the_text_of_a_dict_goes_with_other_statements():
    spec = Spec({"@top": "frozen", "enc": "slow"})
    longer = Spec(f"@top = head; {spec}; train enc.w[0] as fast")
    assert Spec(str(longer)) == longer
    assert unifreeze.plan(model(), longer).groups == ("train", "slow", "fast")
    assert unifreeze.summary(model(), longer).trainable == 4


def test_the_text_of_a_dict_undoes_earlier_rules():
    spec = Spec(["freeze head", str(Spec({"enc": "frozen"}))])
    assert spec == Spec("freeze head; train **; freeze enc") == Spec(str(spec))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"enc": "frozen", "enc": "train"}', "two different labels"),
        ("{'enc': 'frozen'}", "written as JSON"),
        ('{"enc": {"w": "frozen"}}', "maps selectors to labels"),
    ],
)
def test_bad_dicts_in_text(text, message):
    with pytest.raises(unifreeze.SpecSyntaxError, match=message):
        Spec(text)


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "# to do\n"])
def test_an_empty_spec_file_is_a_warning(text, tmp_path):
    (tmp_path / "spec").write_text(text, encoding="utf-8")
    with pytest.warns(SpecWarning, match="no rules, so everything trains"):
        assert Spec.load(tmp_path / "spec") == Spec()


@pytest.mark.parametrize("kind", ["safetensors", "npz", "text", "folder", "link"])
def test_save_replaces_nothing_that_it_did_not_write(kind, tmp_path):
    path = base = tmp_path / "base.npz"
    if kind == "npz":
        np.savez(base, **flat())
    elif kind == "text":
        base.write_text("notes")
    else:
        save_file(flat(), base)
    if kind == "link":
        (path := tmp_path / "link").symlink_to(base)
    before = base.read_bytes()
    with pytest.raises(CheckpointError, match="not a file that save wrote"):
        unifreeze.save(tmp_path if kind == "folder" else path, model(), "train head")
    assert base.read_bytes() == before


def test_save_replaces_an_empty_file_and_its_own(tmp_path):
    (file := tmp_path / "tuned").touch()
    for value in (2.0, 3.0):
        unifreeze.save(file, model(value), "train **")
        assert unifreeze.restore(file, model())["head"]["w"][0, 0] == value


@pytest.mark.parametrize("kind", [str, Path])
def test_save_refuses_a_url(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="local files only"):
        unifreeze.save(kind("gs://bucket/x"), model(), "train head")
    assert os.listdir() == []


@posix
def test_save_keeps_a_mode_and_a_link(tmp_path):
    file, link = tmp_path / "tuned", tmp_path / "latest"
    unifreeze.save(file, model(), "train **")
    file.chmod(0o600)
    link.symlink_to(file.name)
    unifreeze.save(link, model(2.0), "train **")
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert unifreeze.restore(file, model())["head"]["w"][0, 0] == 2


@posix
def test_a_size_limit_is_an_os_error_and_a_killed_save_is_cleaned_up(tmp_path):
    script = """
import os, resource, numpy, unifreeze
model = {"w": numpy.ones(100_000, "f")}
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
try:
    unifreeze.save("first", model, "train w")
except OSError:
    assert os.listdir() == []
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    os.fsync = lambda _: os.kill(os.getpid(), 9)
    unifreeze.save("first", model, "train w")
"""
    assert subprocess.run([sys.executable, "-Bc", script], cwd=tmp_path).returncode == -9
    assert len(os.listdir(tmp_path)) == 1
    unifreeze.save(tmp_path / "second", model(), "train head")
    assert os.listdir(tmp_path) == ["second"]


def test_the_draft_of_a_running_save_is_left_alone(tmp_path, monkeypatch):
    def write_while_another_saves(*args):
        write_tensors(*args)
        monkeypatch.undo()
        unifreeze.save(tmp_path / "second", model(), "train head")

    monkeypatch.setattr("unifreeze.weights.writing.write_tensors", write_while_another_saves)
    unifreeze.save(tmp_path / "first", model(), "train head")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def write_shards(folder, first=1, value=1.0):
    names = [f"model-{first + i:05}-of-00002.safetensors" for i in range(2)]
    for name, (key, array) in zip(names, flat(value).items(), strict=True):
        save_file({key: array}, folder / name)
    return names


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_folder_with_a_shard_missing(first, lost, tmp_path):
    names = write_shards(tmp_path, first)
    assert len(unifreeze.transfer(tmp_path, model(0))[1].copied) == 2
    (tmp_path / names[lost]).unlink()
    with pytest.raises(CheckpointError, match="only part of a checkpoint"):
        unifreeze.transfer(tmp_path, {"enc": model()["enc"]})


@pytest.mark.parametrize("name", ["model-{}-of-10.safetensors", "model_{:05}_of_00010.safetensors"])
def test_shards_are_counted_however_they_are_spelt(name, tmp_path):
    whole = {f"l{i}.bias": np.ones(2, "f") for i in range(1, 11)}
    for i, (key, array) in enumerate(whole.items(), 1):
        save_file({key: array}, tmp_path / name.format(i))
    assert len(unifreeze.transfer(tmp_path, whole)[1].copied) == 10
    (tmp_path / name.format(7)).unlink()
    with pytest.raises(CheckpointError, match="lacks shard 7 of 10"):
        unifreeze.transfer(tmp_path, whole)


def test_save_hides_no_shards(tmp_path):
    write_shards(tmp_path)
    with pytest.raises(CheckpointError, match="would hide the shards"):
        unifreeze.save(tmp_path / "model.safetensors", model(2.0), "train head")


def test_a_saved_file_is_no_whole_model_by_way_of_its_folder(tmp_path):
    unifreeze.save(tmp_path / "model.safetensors", model(2.0), "train head")
    with pytest.raises(SpecError, match="restore"):
        unifreeze.transfer(tmp_path, model(), reset="enc")


@pytest.mark.parametrize("folder", [".unifreeze-runs", ".unifreeze-draft-of-my-own"])
def test_save_removes_no_folder_of_the_users(folder, tmp_path):
    unifreeze.save(tmp_path / folder / "first", model(), "train head")
    unifreeze.save(tmp_path / "second", model(), "train head")
    assert os.listdir(tmp_path / folder) == ["first"]


@pytest.mark.parametrize("indexed", [True, False])
def test_a_single_file_beats_older_shards(indexed, tmp_path):
    places = dict(zip(flat(), write_shards(tmp_path), strict=True))
    if indexed:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    save_file(flat(2.0), tmp_path / "model.safetensors")
    assert unifreeze.transfer(tmp_path, model(0))[0]["enc"]["w"][0, 0] == 2


@pytest.mark.parametrize(
    ("error", "action"),
    [
        (unifreeze.SpecSyntaxError, lambda: Spec("trian head")),
        (unifreeze.SelectorError, lambda: unifreeze.plan(model(), "train haed")),
        (unifreeze.SelectorError, lambda: unifreeze.transfer(model(), model(), reset="haed")),
        (unifreeze.MismatchError, lambda: unifreeze.transfer({"enc": model()["enc"]}, model())),
        (unifreeze.MismatchError, lambda: unifreeze.port("", model(), {"w": np.ones(3)})),
        (CheckpointError, lambda: unifreeze.transfer("no such file", model())),
    ],
)
def test_each_cause_has_an_error_of_its_own(error, action):
    with pytest.raises(SpecError) as caught:
        action()
    assert caught.type is error
