"""`unifreeze export`, and the flags that it shares with `port`."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unifreeze

A = "a.safetensors"
RENAME = ["--rename", "layers=blocks"]


@pytest.fixture(autouse=True)
def deltas(weights):
    """`head` and `last`, from a scanned model with other names whose values have all moved by 1."""
    layer = {"kernel": np.zeros((4, 3, 3), "f"), "bias": np.zeros((4, 3), "f")}
    shapes = {
        "embed": {"embedding": np.zeros((10, 3), "f")},
        "head": {"kernel": np.zeros((3, 2), "f")},
    }
    shapes["blocks"] = {"attn": layer, "mlp": layer}
    params = unifreeze.transfer(A, shapes, rename={"layers": "blocks"})[0]
    unifreeze.save(
        "head", params | {"head": {"kernel": params["head"]["kernel"] + 1}}, "train head"
    )
    params["blocks"]["mlp"]["kernel"][-1] += 1
    unifreeze.save("last", params, "train blocks[-1].mlp.kernel")


def assert_moved(file, weights, *names):
    np.testing.assert_equal(load_file(file), weights | {name: weights[name] + 1 for name in names})


def test_a_base_and_its_deltas_become_one_checkpoint(run, weights):
    ran = run("export", A, "head", "last", "out.safetensors", *RENAME, "--json")
    assert (ran.code, ran.json["tuned"]) == (0, ["head.weight", "layers.3.mlp.weight"])
    assert_moved("out.safetensors", weights, "head.weight", "layers.3.mlp.weight")
    assert (
        run("export", A, "head", "out", *RENAME).out
        == "wrote out: 1 of 18 arrays have tuned values\n"
    )
    assert_moved(f"out/{A}", weights, "head.weight")


@pytest.mark.parametrize(
    ("argv", "code", "problem"),
    [
        ([A, "head", A], 4, "never writes over its own source"),
        ([A, "head", "last"], 4, "is a file"),
        ([A, "head", f"{A}/out"], 4, "cannot write it"),
        ([A, "missing", "out"], 4, "no file or folder"),
        (["head", A, "out"], 4, "was written by save"),
        ([A, "head", "head", "out"], 3, "both change"),
        ([A, "head", "out", "--layout", "head=sideways"], 2, "The layouts are same,"),
    ],
)
def test_refusals_write_nothing(run, argv, code, problem):
    before = {file: file.read_bytes() for file in Path().iterdir()}
    ran = run("export", *argv, *RENAME)
    assert (ran.code, problem in ran.err) == (code, True), ran.err
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_another_base_must_be_accepted_and_its_extra_layers_are_named(run, weights):
    other = weights | {"embed.weight": -weights["embed.weight"], "pooler.bias": np.ones(3, "f")}
    save_file(other, "b.safetensors")
    argv = ["export", "b.safetensors", "head", "out.safetensors", *RENAME]
    assert run(*argv).code == 3
    ran = run(*argv, "--may-differ", "embed")
    assert (ran.code, "pooler.bias" in ran.err) == (0, True)
    assert_moved("out.safetensors", other, "head.weight")


@pytest.mark.parametrize(("layout", "cut"), [("same", "[0]"), ("Transposed", "[:, 0]")])
def test_port_takes_layouts(run, layout, cut):
    np.savez("gpt2.npz", **{"c_proj.weight": np.ones((3, 3)), "head.weight": np.ones((2, 3))})
    np.savez("flax.npz", **{"c_proj.kernel": np.ones((3, 3)), "head.kernel": np.ones((3, 2))})
    argv = ["port", "train c_proj.weight[0]", "gpt2.npz", "flax.npz"]
    assert "either way round" in run(*argv).err
    assert run(*argv, "--layout", f"c_proj={layout}").out == f"train c_proj.weight{cut}\n"


def test_a_copy_of_a_table_is_tuned_with_it(run, weights):
    base = weights | {"lm_head.weight": weights["embed.weight"].copy()}
    save_file(base, "b.safetensors")
    unifreeze.save("embed", weights | {"embed.weight": weights["embed.weight"] + 1}, "train embed")
    assert run("export", "b.safetensors", "embed", "out.safetensors", "--strict").code == 0
    assert_moved("out.safetensors", base, "embed.weight", "lm_head.weight")


def test_a_layout_says_where_the_outputs_of_a_square_layer_are(run):
    fused = {"c_attn.weight": np.arange(16, dtype="f").reshape(4, 4)}
    save_file(fused, "b.safetensors")
    k, v = np.split(fused["c_attn.weight"], 2, 1)
    unifreeze.save("kv", {"k": {"kernel": k + 1}, "v": {"kernel": v + 1}}, "train **")
    argv = ["export", "b.safetensors", "kv", "out.safetensors"]
    argv += ["--rename", "c_attn[:2]=k", "--rename", "c_attn[2:]=v"]
    assert "which axis" in run(*argv).err
    assert run(*argv, "--layout", "{k,v}=same").code == 0
    assert_moved("out.safetensors", fused, "c_attn.weight")


@pytest.mark.parametrize("name", ["head.weight", "added.weight"])
def test_a_delta_in_the_folder_of_its_base_is_no_shard_of_it(run, weights, name):
    Path("hub").mkdir()
    save_file(weights, "hub/model.safetensors")
    tuned = weights | {name: np.zeros((2, 3), "f")}
    unifreeze.save("hub/tuned.safetensors", tuned, f"train {name}")
    assert run("diff", "hub", A, "--json").json["changes"] == []


def test_two_deltas_in_a_folder_are_no_checkpoint(run, weights):
    for name in ("embed", "head"):
        unifreeze.save(f"runs/{name}.safetensors", weights, f"train {name}.weight[:1]")
    ran = run("show", "runs")
    assert ran.code == 4
    assert "name one checkpoint in it: embed.safetensors, head.safetensors" in ran.err


def test_the_lists_of_an_error_are_joined_by_single_spaces(run):
    ran = run("export", A, "head", "out")
    assert (ran.code, ran.err.count("\n")) == (3, 1)
    assert "has these: blocks" in ran.err
