import sys
import weakref
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from safetensors.numpy import save_file

import unifreeze
from unifreeze.diagnosis import compare
from unifreeze.weights.file_array import FileArray

A, B = "a.safetensors", "b.safetensors"


@pytest.fixture
def diff(run):
    def diff(before, after, *flags):
        save_file(before, A)
        save_file(after, B)
        ran = run("diff", A, B, "--json", *flags)
        assert run("diff", A, B, *flags).code == ran.code
        return ran.code, {change["path"]: change for change in ran.json["changes"]}

    return diff


def edited(weights, name, where, value):
    array = weights[name].copy()
    array[where] = value
    return {**weights, name: array}


def test_equal_files(run):
    assert run("diff", A, A) == (0, "0 of 18 arrays differ.\n", "")
    assert run("diff", A, A, "--spec", "train head").out.endswith("Nothing frozen moved.\n")


def test_the_largest_change_is_that_of_all_chunks(diff, weights, monkeypatch):
    monkeypatch.setattr(compare, "_CHUNK", 7)
    rows = weights["embed.weight"][[0, 9]] + np.float32([[4], [1]])
    changes = diff(weights, edited(weights, "embed.weight", [0, 9], rows))[1]
    assert changes["embed.weight"]["largest"] == pytest.approx(4)


def test_slices(diff, weights, run, monkeypatch):
    monkeypatch.setattr(compare, "_CHUNK", 7)
    after = edited(weights, "embed.weight", [2, 8, 9], weights["embed.weight"][[2, 8, 9]] + 0.5)
    assert diff(weights, after)[0] == 0
    assert diff(weights, after, "--spec", "train embed.weight[2], embed.weight[-2:]")[0] == 0
    assert diff(weights, after, "--spec", "train embed.weight[-2:]") == (
        1,
        {
            "embed.weight": {
                "path": "embed.weight",
                "status": "changed",
                "state": False,
                "before": {"shape": [10, 3], "dtype": "float32"},
                "after": {"shape": [10, 3], "dtype": "float32"},
                "changed": 9,
                "where": [[[2, 3], [8, 10]], [[0, 3]]],
                "largest": pytest.approx(0.5),
                "not_finite": 0,
                "frozen_changed": 3,
                "frozen_unmatched": False,
            }
        },
    )
    out = run("diff", A, B, "--spec", "train embed.weight[:, 0]").out
    assert "embed.weight[2|8:10]  changed  9 of 30  0.5      FROZEN: 6 moved" in out


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_bits_decide(diff, dtype):
    dtype = jnp.dtype(dtype)
    tiny = jnp.finfo(dtype).smallest_subnormal
    before = {"x": np.array([np.nan, np.inf, -0.0, tiny, 1, 1], dtype), "y": np.ones((), dtype)}
    assert diff(before, before, "--spec", "freeze **") == (0, {})
    after = {"x": np.array([np.nan, np.inf, 0.0, 0, np.nan, 1], dtype), "y": np.zeros((), dtype)}
    code, found = diff(before, after, "--spec", "freeze **")
    assert (code, found["x"]["where"], found["x"]["not_finite"]) == (1, [[[2, 5]]], 1)
    assert (found["x"]["largest"], found["y"]["frozen_changed"]) == (float(tiny), 1)


def test_a_cast_moves_only_what_it_rounds(diff):
    before = {"x": np.array([1.5, np.nan, -0.0], np.float32), "y": np.array([0.1], np.float32)}
    after = {name: array.astype(jnp.bfloat16) for name, array in before.items()}
    code, found = diff(before, after, "--spec", "train y")
    assert (code, found["x"]["status"], found["x"]["changed"]) == (0, "retyped", 0)
    assert diff(before, after, "--spec", "train x")[0] == 1


def test_a_grown_array_is_compared_where_it_overlaps(diff, weights):
    grown = {**weights, "embed.weight": np.pad(weights["embed.weight"], [(0, 2), (0, 0)])}
    code, found = diff(weights, grown, "--spec", "train embed.weight[-2:]")
    assert (code, found["embed.weight"]["status"]) == (0, "reshaped")
    assert diff(weights, grown, "--spec", "train embed.weight[10:]")[0] == 0
    assert diff(weights, grown, "--spec", "train embed.weight[-1:]")[0] == 5
    assert diff(grown, weights, "--spec", "train head")[0] == 5
    moved = edited(grown, "embed.weight", 9, 0)
    assert diff(weights, moved, "--spec", "train embed.weight[-2:]")[0] == 1


def test_added_removed_and_reshaped(diff, weights):
    after = {**weights, "lora.a": np.ones(2, np.float32), "head.weight": np.ones(6, np.float32)}
    del after["embed.weight"]
    code, found = diff(weights, after)
    assert code == 0
    assert {path: change["status"] for path, change in found.items()} == {
        "embed.weight": "removed",
        "head.weight": "reshaped",
        "lora.a": "added",
    }
    assert diff(weights, after, "--spec", "freeze layers")[0] == 0
    code, found = diff(weights, after, "--spec", "train lora")
    assert code == 5
    assert [found[path]["frozen_unmatched"] for path in sorted(found)] == [True, True, False]


def test_state_and_counters_may_move_but_an_integer_table_may_not(diff, weights, run):
    before = weights | {
        "norm.weight": np.ones(3, np.float32),
        "norm.running_mean": np.zeros(3, np.float32),
        "epoch": np.array(1),
        "rng": np.array([0, 1], np.uint32),
        "index": np.array([2**60 + 1, 0]),
    }
    after = before | {name: before[name] + 1 for name in ("norm.running_mean", "epoch", "rng")}
    after["epoch"] = np.array(2)
    code, found = diff(before, after, "--spec", "train norm", "--strict")
    assert (code, len(found), found["norm.running_mean"]["state"]) == (0, 3, True)
    ran = run("diff", A, B, "--spec", "train head")
    assert ran.code == 0
    assert "frozen layers moved in 1 arrays, first 'norm.running_mean'" in ran.err
    assert diff(before, edited(after, "index", 0, 2**60), "--spec", "train **")[0] == 1


def test_stacked_blocks_across_formats(run):
    from flax.serialization import msgpack_serialize

    layer = {"kernel": np.ones((4, 3, 3), np.float32), "bias": np.ones((4, 3), np.float32)}
    np.savez("a.npz", **{f"params/blocks/mlp/{name}": array for name, array in layer.items()})
    with open("b.msgpack", "wb") as file:
        after = {"params": {"blocks": {"mlp": edited(layer, "kernel", 2, 0)}}}
        file.write(msgpack_serialize(after))
    assert run("diff", "a.npz", "b.msgpack", "--spec", "train blocks[-2:]").code == 0
    assert run("diff", "a.npz", "b.msgpack", "--spec", "train blocks[-1:]").code == 1


def test_one_pair_of_arrays_is_in_memory_at_a_time(run, monkeypatch):
    read, loaded, alive = FileArray.read, [], []

    def tracked(self):
        loaded.append(weakref.ref(array := read(self)))
        alive.append(sum(ref() is not None for ref in loaded))
        return array

    monkeypatch.setattr(FileArray, "read", tracked)
    assert run("diff", A, A).code == 0
    assert (len(loaded), max(alive)) == (36, 2)


def test_the_progress_bar_is_on_a_terminals_stderr(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    ran = run("diff", A, A, "--json")
    assert ran.json["changes"] == []
    assert "/528" in ran.err


def test_a_file_of_trained_parts_is_not_taken_for_a_model(run, weights):
    spec = "train embed.weight[-2:]"
    unifreeze.save(B, weights, spec)
    ran = run("diff", A, B, "--spec", spec)
    assert (ran.code, ran.out) == (4, "")
    assert "written by save" in ran.err
    assert run("diff", B, B).code == 0
    assert run("show", B, "--json").json["saved_spec"] == spec


def test_what_trains_and_did_not_move_is_told_and_is_no_failure(run):
    before = {
        "blocks.mlp.weight": np.ones((4, 3, 3), "f4"),
        "blocks.mlp.bias": np.ones((4, 3), "f4"),
    }
    after = edited(edited(before, "blocks.mlp.weight", 3, 0), "blocks.mlp.bias", [2, 3], 0)
    save_file(before, A)
    save_file(after, B)
    spec = "train blocks[2:] as top from 5"
    ran = run("diff", A, B, "--spec", spec, "--strict")
    assert ran.code == 0
    assert ran.out.endswith(f"\n\n{unifreeze.diff(before, after, spec)}\n")
    assert "Trains from 5, and did not move:\n  blocks.mlp.weight[2]\n" in ran.out
    assert run("diff", A, B, "--spec", spec, "--json").json["unmoved"] == [
        {
            "path": "blocks.mlp.weight",
            "slice": [[[2, 3]], [[0, 3]], [[0, 3]]],
            "group": "top",
            "stage": {"from": 5, "until": None},
        }
    ]
    assert run("diff", A, B, "--json").json["unmoved"] == []


def test_layers_in_a_list_of_a_msgpack_file_are_compared(run):
    for name, value in (("before", 1), ("after", 2)):
        layers = [{"kernel": np.full((2, 2), x, np.float32)} for x in (0, value)]
        tree = {"layers": layers, "head": layers[0]}
        Path(name).write_bytes(serialization.msgpack_serialize(tree))
    ran = run("diff", "before", "after", "--spec", "train head", "--json")
    assert (ran.code, [x["path"] for x in ran.json["changes"]]) == (1, ["layers.1.weight"])
