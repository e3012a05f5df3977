"""A library must be able to rebuild what a plan does from its rows alone."""

import json

import jax
import numpy as np
import optax
import pytest
import real_trees
from flax import nnx

import unifreeze


def rows_of(params, spec):
    rows = unifreeze.plan(params, spec).rows()
    assert json.loads(json.dumps(rows, allow_nan=False)) == rows
    totals = unifreeze.summary(params, spec)
    assert sum(row["size"] for row in rows if row["group"] != "frozen") == totals.trainable
    assert sum(row["size"] for row in rows if row["group"] == "frozen") == totals.frozen
    return rows


def index(row):
    ranges = row["slice"] or ()
    return np.ix_(*(np.concatenate([np.arange(*run) for run in runs]) for runs in ranges))


def stacked():
    shapes = {"embed.weight": (9, 3), "blocks.fc.weight": (4, 3, 3), "blocks.fc.bias": (4, 3)}
    return {
        name: np.ones(shape, "f4") for name, shape in (shapes | {"head.weight": (2, 3)}).items()
    }


@pytest.mark.parametrize("name", ["resnet18_torch", "vit_linen"])
def test_whole_arrays_agree_with_the_mask(name):
    params, spec = real_trees.tree(name), "train @blocks[-2:], @head; train @norm as norms"
    trained = [row for row in rows_of(params, spec) if row["group"] != "frozen"]
    kept = jax.tree.map(lambda x, on: x if on else None, params, unifreeze.mask(params, spec))
    assert [row["path"] for row in trained] == unifreeze.paths(kept)
    assert {row["slice"] for row in trained} == {None}
    assert {row["kind"] for row in trained if row["group"] == "norms"} == {"norm"}


def test_slices_rates_and_stages_agree_with_the_optimizer():
    params, speeds = stacked(), {"train": 1.0, "fast": 10.0}
    spec = """train blocks[1:] decay 0.5; freeze blocks[-1].fc.weight[1:, :2]
        train embed.weight[[0, 4, 5]] as fast from 1; train head until 1
        set blocks[2].fc.bias as fast lr 3"""
    rows = rows_of(params, spec)
    tx = unifreeze.optimizer(params, spec, {name: optax.scale(x) for name, x in speeds.items()})
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(2):
        updates, state = update(params, state, params)
        rebuilt = {name: np.full(x.shape, np.nan) for name, x in params.items()}
        for row in rows:
            stage, array = row["stage"], rebuilt[row["path"]]
            runs = stage and stage["from"] <= step < (stage["until"] or np.inf)
            assert np.isnan(array[index(row)]).sum() == row["size"] == array[index(row)].size
            array[index(row)] = row["rate"] * speeds[row["group"]] if runs else 0
        jax.tree.map(np.testing.assert_array_equal, rebuilt, updates)
    assert "train blocks[1:] decay 0.5; set blocks[2].fc.bias as fast lr 3.0" in (
        row["rule"] for row in rows
    )


def test_a_tie_has_one_row_that_names_its_other_paths():
    table = nnx.Param(np.ones((4, 2), "f2"))
    model = nnx.Dict(embed=table, out=table, mid=nnx.Param(np.ones(2)), seen=nnx.BatchStat(1.0))
    [first, second] = rows_of(model, "train out")
    assert (first["path"], first["tied"], first["dtype"]) == ("embed", ["out"], "float16")
    assert (second["path"], second["tied"], second["rule"]) == ("mid", [], None)
    mask = unifreeze.mask(model, "train out")
    for row in first, second:
        for path in row["path"], *row["tied"]:
            assert mask[path].get_value() == (row["group"] != "frozen")


def test_ten_thousand_scattered_ids_are_all_there():
    ids = np.sort(np.random.default_rng(0).choice(50_000, 10_000, replace=False))
    params = {"table": jax.ShapeDtypeStruct((50_000, 2), "float32")}
    rows = unifreeze.plan(params, f"train table[{ids.tolist()}]").rows()
    found = {row["group"]: index(row)[0].ravel() for row in rows}
    np.testing.assert_array_equal(found["train"], ids)
    np.testing.assert_array_equal(found["frozen"], np.setdiff1d(np.arange(50_000), ids))


def test_quantised_weights_count_and_state_does_not():
    layer = {"qweight": np.ones((2, 16), "i4"), "scales": np.ones((1, 16), "f2")}
    layer |= {"qzeros": np.ones((1, 2), "i4"), "g_idx": np.ones(16, "i4")}
    norm = {"weight": np.ones(16), "running_mean": np.ones(16), "running_var": np.ones(16)}
    rows = rows_of({"fc": layer, "bn": norm}, "train bn, bn.running_var")
    sizes = {row["path"]: row["size"] for row in rows}
    assert sizes == {"bn.running_var": 16, "bn.weight": 16, "fc.qweight": 16 * 16}
