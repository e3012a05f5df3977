import gc
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import real_trees
from flax import nnx

import unifreeze
from unifreeze import SpecError

PARAMS = {"body": {"kernel": np.ones((4, 4), "f")}, "head": {"kernel": np.ones((4, 2), "f")}}


def test_a_plan_needs_only_shapes_and_is_a_static_argument():
    plan = unifreeze.plan(jax.eval_shape(lambda: PARAMS), "train head")
    assert plan == unifreeze.plan(PARAMS, "train head") == pickle.loads(pickle.dumps(plan))
    assert plan != unifreeze.plan(PARAMS, "train body")
    live = jax.jit(lambda params, plan: unifreeze.partition(params, plan)[0], static_argnums=1)
    assert [x.shape for x in jax.tree.leaves(live(PARAMS, plan))] == [(4, 2)]


def test_a_plan_at_a_step_is_the_plan_of_the_spec_at_that_step():
    spec = unifreeze.Spec.parse("train body.kernel[2:] lr 0.5 from 5; train head as top")
    for step in (4, 5):
        expected = unifreeze.plan(PARAMS, spec.at(step))
        assert unifreeze.plan(PARAMS, spec).at(step).trained == expected.trained
        assert unifreeze.plan(PARAMS, spec).at(step).groups == expected.groups
    assert unifreeze.plan(PARAMS, spec).at(4).trained[0] is None


def test_a_waiting_first_rule_leaves_a_tie_to_the_rule_that_names_it():
    table = nnx.Param(np.ones(3, "f"))
    model = nnx.Dict(body=nnx.Param(np.ones(1, "f")), embed=table, head=table)
    spec = unifreeze.Spec.parse("train body from 5; train head")
    assert [unifreeze.summary(model, spec.at(step)).trainable for step in (4, 5)] == [3, 4]


@pytest.mark.parametrize(
    ("other", "where"),
    [
        ({"body": PARAMS["body"]}, "'head.weight': it is in the plan"),
        ({**PARAMS, "tail": np.ones(1)}, "'tail': it is in this tree"),
        ({**PARAMS, "head": PARAMS["body"]}, r"'head.weight'.*\[4, 2\].*\[4, 4\]"),
        ({**PARAMS, "head": {"kernel": np.ones((4, 2), "int8")}}, "'head.weight'.*int8"),
    ],
)
def test_a_plan_refuses_another_tree(other, where):
    with pytest.raises(SpecError, match=where):
        unifreeze.mask(other, unifreeze.plan(PARAMS, "train head"))


def test_labels_and_masks_are_loud_about_what_they_cannot_hold():
    for whole_arrays in (unifreeze.labels, unifreeze.mask):
        with pytest.raises(SpecError, match=r"'head\.weight'.*unifreeze\.optimizer"):
            whole_arrays(PARAMS, "train head.kernel[1:]")
    with pytest.warns(UserWarning, match="ignores these"):
        unifreeze.labels(PARAMS, "train head lr 0.1")
    assert unifreeze.mask(PARAMS, "train head.kernel[:1], head.kernel[1:]")["head"]["kernel"]


def test_swapped_arguments_and_paths_that_collide_are_errors():
    with pytest.raises(SpecError):
        unifreeze.plan("train head", PARAMS)
    with pytest.raises(SpecError, match="no floating-point parameters"):
        unifreeze.plan(object(), "")
    with pytest.raises(SpecError, match=r"two leaves have the path 'a\.b'"):
        unifreeze.paths({"a.b": np.ones(1), "a": {"b": np.ones(1)}})


def big_tree(blocks):
    leaf = jax.ShapeDtypeStruct((2, 2), jnp.float32)
    layers = {f"linear_{j}": {"kernel": leaf, "bias": leaf} for j in range(5)}
    return {"head": {"kernel": jax.ShapeDtypeStruct((3, 3), jnp.float32)}} | {
        f"block_{i}": layers for i in range(blocks)
    }


def calls(action):
    """How many Python functions `action` calls: a measure of work that no clock disturbs."""
    count = 0

    def tally(frame, event, arg):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


def test_the_work_is_linear_in_the_leaves():
    def work(blocks):
        rules = [f"train block[{i}].linear_0 as g" for i in range(blocks)]
        spec = ["train @blocks[-2:], @head, **.linear[-1]", "freeze @norm?, **.bias", *rules]
        return calls(lambda: str(unifreeze.summary(big_tree(blocks), spec)))

    assert work(300) < 11 * work(30)


def test_a_megabyte_of_spec_compiles_for_100_000_leaves():
    spec = "\n".join(f"train block_{i // 5}.linear_{i % 5}.kernel" for i in range(31_000))
    assert 10**6 < len(spec) < 2**20
    assert unifreeze.summary(big_tree(10_000), spec).trainable == 31_000 * 4


def test_no_glob_backtracks():
    params = {"a" * 200: np.ones(1), "deep": np.ones(1)}
    for _ in range(40):
        params["deep"] = {"a": params["deep"]}
    for selector in ("*a" * 60 + "*b", "**.a." * 30 + "b", ".".join(["{a,*,**}"] * 60) + ".b"):
        with pytest.raises(SpecError, match="nothing matches"):
            unifreeze.plan(params, f"train {selector}")


def test_the_summary_folds_repeats_and_names_the_deciding_rule():
    layer = {"kernel": np.ones((4, 4), "f"), "bias": np.ones(4, "f")}
    norm = {"scale": np.ones(4, "f")}
    params = {"blocks": [{"mlp": layer, "norm": norm}] * 48, "ids": np.arange(3, dtype="int32")}
    shapes = jax.eval_shape(lambda: params)
    summary = unifreeze.summary(shapes, "train blocks[-2:] decay 0.5; train @norm as slow from 9")
    assert str(summary).splitlines() == [
        "path                             group          kind    size  rule",
        "blocks[0:46].mlp.{weight,bias}   frozen         linear   920  (default)",
        "blocks[0:46].norm.weight         slow from 9    norm     184  train @norm as slow from 9",
        "blocks[46:48].mlp.{weight,bias}  train x0.5..1  linear    40  train blocks[-2:] decay 0.5",
        "blocks[46:48].norm.weight        slow from 9    norm       8  train @norm as slow from 9",
        "ids                              fixed          int32      3",
        "",
        "trainable    232   20.1%  928 B",
        "frozen       920   79.9%  3.7 kB",
        "state and fixed leaves: 12 B",
    ]


@pytest.mark.filterwarnings("ignore:'noise_consts'")
@pytest.mark.parametrize("name", real_trees.MODELS)
def test_the_rows_of_a_real_model_fit_a_screen_and_add_up(name):
    summary = unifreeze.summary(real_trees.tree(name), "freeze @blocks[0]" * ("t5" not in name))
    rows = [line.split("  ") for line in str(summary).split("\n\n")[0].splitlines()[1:]]
    rows = [[cell.strip() for cell in row if cell] for row in rows]
    sizes = [int(row[-2].replace(",", "")) for row in rows if row[1] in ("train", "frozen")]
    assert len(rows) < 50
    assert sum(sizes) == summary.trainable + summary.frozen


def test_keys_stay_text_in_the_summary():
    summary = unifreeze.summary({"<b>[i]\n\x1b\x9b": np.ones(1)}, "")
    assert "&lt;b&gt;[i]" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()
    assert str(summary).splitlines()[1].startswith(r'"<b>[i]\n\u001b\u009b"  train')


def test_keys_stay_text_in_an_error():
    with pytest.raises(SpecError) as error:
        unifreeze.plan({"a\x1b[31m": np.ones(1)}, "train x")
    assert r"a\x1b[31m" in str(error.value)


def test_the_garbage_collector_is_never_switched_off(monkeypatch):
    monkeypatch.setattr(gc, "disable", lambda: pytest.fail("the collector was switched off"))
    unifreeze.optimizer(PARAMS, "train head", optax.sgd(1.0)).init(PARAMS)
