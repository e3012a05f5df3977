import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import unifreeze
from unifreeze.cli import inputs
from unifreeze.weights.file_array import FileArray

A = "a.safetensors"


def test_show(run):
    shown = run("show", A, "train @blocks[-1] lr 0.5 from 3; train head as top", "--json").json
    assert (shown["trainable"], shown["frozen"], shown["frozen_bytes"]) == (30, 102, 408)
    assert (shown["status"], shown["error"], shown["groups"]) == ("ok", None, ["train", "top"])
    assert sum(row["size"] for row in shown["rows"]) == 132
    assert {
        "path": "layers.3.mlp.{weight,bias}",
        "group": "train",
        "kind": "linear",
        "size": 12,
        "rule": "train @blocks[-1] lr 0.5 from 3",
        "rates": [0.5],
        "from": 3,
    } in shown["rows"]
    code, out, err = run("show", A)
    assert (code, err) == (0, "")
    assert "layers[0:4].attn.{weight,bias}" in out


def test_show_has_the_rows_of_the_plan(run, weights):
    spec = "train embed.weight[[1, 5]] until 4; train layers[:] decay 0.5"
    assert run("show", A, spec, "--json").json["pieces"] == unifreeze.plan(weights, spec).rows()


def test_show_and_check_read_no_array(run, monkeypatch):
    monkeypatch.setattr(FileArray, "read", lambda _: pytest.fail("an array was read"))
    assert run("show", A, "train head").code == 0
    assert run("check", A, "train head") == (0, "6 of 132 parameters train (4.5%)\n", "")


def test_a_bad_spec_keeps_its_carets(run):
    code, out, err = run("check", A, "train layres[-1]")
    assert (code, out) == (3, "")
    assert "    train layres[-1]\n          ^^^^^^" in err
    failed = run("check", A, "train layres[-1]", "--json")
    assert (failed.code, failed.json["status"]) == (3, "spec")
    assert "layres" in failed.json["error"]


@pytest.mark.parametrize(("spec", "warning"), [("", "no rules"), ("freeze **", "trains nothing")])
def test_strict_fails_on_a_warning(run, spec, warning):
    assert run("check", A, spec).code == 0
    ran = run("check", A, spec, "--strict", "--json")
    assert (ran.code, ran.json["status"]) == (6, "warned")
    assert warning in ran.err
    assert warning in ran.json["warnings"][0]


@pytest.mark.parametrize("name", ["train.spec", "my spec.txt", "freeze"])
def test_a_spec_file(run, name):
    Path(name).write_bytes(b"\xef\xbb\xbf# the top\r\n\r\n\ttrain head \r\n")
    assert run("check", A, name, "--json").json["spec"] == "train head"


def test_what_is_both_text_and_a_file_is_refused(run):
    Path("train head").write_text("train embed")
    assert run("check", A, "train head").code == 2
    assert run("check", A, "./train head", "--json").json["trainable"] == 30
    assert run("check", A, "train head;", "--json").json["trainable"] == 6


@pytest.mark.parametrize(
    ("argv", "code", "message"),
    [
        ([], 2, "required: COMMAND"),
        (["shwo"], 2, "invalid choice"),
        (["check", A], 2, "required: SPEC"),
        (["show", A, "--backend", "keras"], 2, "invalid choice"),
        (["show", A, "--js\non"], 2, "unrecognized"),
        (["port", "train head", A, A, "--rename", "head"], 2, "not OLD=NEW"),
        (["port", "train head", A, A, "--rename", "a=b", "--rename", "a=c"], 2, "twice"),
        (["show", "none.npz"], 4, "no file or folder 'none.npz'"),
        (["show", "cut.safetensors"], 4, "truncated"),
        (["show", "empty"], 4, "is empty"),
        (["check", "train head", A], 3, "UTF-8"),
        (["show", "train head"], 4, "swapped"),
        (["check", A, "spec.txt"], 4, "no spec file 'spec.txt'"),
        (["check", A, "."], 4, "cannot read"),
        (["diff", A, "cut.safetensors"], 4, "truncated"),
    ],
)
def test_bad_input_gets_one_line(run, argv, code, message):
    Path("cut.safetensors").write_bytes(Path(A).read_bytes()[:-8])
    Path("empty").touch()
    ran = run(*argv)
    assert (ran.code, ran.out, ran.err.count("\n")) == (code, "", 1)
    assert message in ran.err
    assert message in run(*argv, "--json").json["error"]


@pytest.mark.parametrize(
    "argv", [["show", "odd.npz"], ["check", "odd.npz", "train x"], ["diff", A, "odd.npz"]]
)
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_keys_stay_text(run, argv, flags):
    np.savez("odd.npz", **{"red\x1b[31m\x9b\u202e\r\x07\nforged/w": np.ones(2, np.float32)})
    _, out, err = run(*argv, *flags)
    assert "red" in out + err
    assert (out + err).replace("\n", "").isprintable()
    assert "\nforged" not in out + err


def test_port(run):
    def dense(name, inputs, outputs):
        return {
            f"params/{name}/kernel": np.ones((inputs, outputs), np.float32),
            f"params/{name}/bias": np.ones(outputs, np.float32),
        }

    np.savez("b.npz", **dense("left", 3, 3), **dense("right", 3, 3), **dense("fc", 3, 2))
    np.savez("c.npz", **dense("up", 3, 3), **dense("down", 3, 3), **dense("logits", 3, 2))
    assert run("port", "train fc lr 0.5", "b.npz", "c.npz") == (0, "train logits lr 0.5\n", "")
    unsure = run("port", "train left", "b.npz", "c.npz")
    assert (unsure.code, unsure.out, unsure.err.count("\n")) == (3, "", 1)
    told = run("port", "train left", "b.npz", "c.npz", "--rename", "left=down", "--json").json
    assert (told["spec"], told["trainable"]) == ("train down", 12)


def test_help(run):
    code, out, _ = run("diff", "--help")
    assert code == 0
    assert "--spec" in out


@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt, 130), (ZeroDivisionError, 70)])
def test_an_interrupt_is_quiet_and_a_bug_is_not(run, monkeypatch, error, code):
    def fail(_):
        raise error

    monkeypatch.setattr(inputs, "read_checkpoint", fail)
    ran = run("show", A)
    assert (ran.code, ran.out, bool(ran.err)) == (code, "", code == 70)


@pytest.mark.parametrize(
    ("argv", "code", "extra"),
    [
        (["show", "orbax"], 4, "files"),
        (["check", "orbax", "train head"], 4, "files"),
        (["port", "train head", A, "orbax"], 4, "files"),
        (["import", "octo", "config.yaml", A], 2, "cli"),
    ],
)
def test_a_missing_extra_is_named_in_one_line(run, monkeypatch, argv, code, extra):
    Path("config.yaml").write_text("frozen_keys: []")
    np.savez("b.npz", gain=np.ones(2))
    Path("orbax").mkdir()
    Path("orbax/_METADATA").write_text("{}")
    for module in ("safetensors", "tensorstore", "ruamel.yaml", "tqdm"):
        monkeypatch.setitem(sys.modules, module, None)
    ran = run(*argv)
    [line] = ran.err.splitlines()
    assert ran.code == code
    assert line.endswith(f"Install unifreeze's '{extra}' extra.")
    assert run("check", "b.npz", "train gain").code == 0
    assert run("check", A, "train head").code == 0


def test_as_a_module_on_an_ascii_terminal():
    save_file({"größe.weight": np.ones((2, 2), np.float32)}, "b.safetensors")
    done = subprocess.run(
        [sys.executable, "-m", "unifreeze", "diff", A, "b.safetensors", "--spec", "freeze **"],
        capture_output=True,
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
    )
    assert (done.returncode, done.stderr) == (5, b"")
    assert rb"gr\xf6\xdfe.weight" in done.stdout


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    argv = [sys.executable, "-m", "unifreeze", "show", A]
    done = subprocess.run(argv, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_file_of_save_does_not_pass_for_the_model(run, weights):
    unifreeze.save("delta", weights, "train layers[:2]")
    for argv in (["check", "delta", "train layers[-1]"], ["port", "train **", "delta", "delta"]):
        ran = run(*argv, "--strict")
        assert ran.code == 6
        assert "delta was written by save" in ran.err
    assert run("show", "delta", "--strict").code == 0
