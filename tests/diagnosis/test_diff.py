import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from flax.training.train_state import TrainState

import unifreeze
from unifreeze import SpecError, SpecWarning, diff
from unifreeze.diagnosis import sides


def stack(dtype="f4"):
    layer = {"kernel": np.ones((4, 3, 3), dtype), "bias": np.ones((4, 3), dtype)}
    return {"blocks": {"mlp": layer}, "head": {"kernel": np.ones((3, 2), dtype)}}


def lists(report):
    return report.moved, report.frozen_moved, report.unmoved, report.unmatched


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_one_frozen_bit_and_one_dead_layer_are_named(framework, stacked):
    model, weights = zoo.build("mlp", framework, stacked), zoo.weights("mlp")
    trained = ("blocks.1", "blocks.3", "blocks.2.linear.bias", "head")
    weights = {name: x + name.startswith(trained) for name, x in weights.items()}
    weights["blocks.0.linear.bias"].view("u4")[1] ^= 1
    report = diff(model.params, model.from_reference(weights), "train blocks[1:], head")
    [leaked], [dead] = report.frozen_moved, report.unmoved
    assert leaked.endswith("linear.bias") and (stacked or "0" in leaked)
    assert dead.endswith("linear.weight[2]" if stacked else "2.linear.weight")
    assert leaked in report.moved and not report.unmatched
    assert all(text in str(report) for text in (leaked, dead, "FROZEN: 1 moved"))
    assert "head" not in str(report)


def test_experts_groups_and_stages_are_judged_apart():
    before = {"layers": {"experts": {"w": np.ones((2, 3, 4, 4))}}, "table": np.ones((6, 2))}
    after = copy.deepcopy(before)
    after["layers"]["experts"]["w"][[0, 0, 0, 1, 1], [0, 1, 2, 0, 2], 1, 1] = 0
    after["table"][0, 0] = 0
    spec = "stacked layers axis 0; stacked layers.experts axis 1; train **"
    report = diff(before, after, f"{spec}; train table[2:] as new; train table[4:] from 7")
    assert report.unmoved == ("layers.experts.weight[1, 1]", "table[2:4]", "table[4:6]")
    assert "Trains from 7, and did not move:\n  table[4:6]\n" in str(report)


def test_a_frozen_change_does_not_make_a_layer_alive():
    after = stack()
    after["blocks"]["mlp"]["kernel"][:, 0] = 0
    after["blocks"]["mlp"]["kernel"][1:, 1] = 0
    report = diff(stack(), after, "train blocks.mlp.kernel[:, 1:]")
    path = "blocks.mlp.weight"
    assert lists(report) == ((path,), (path,), (f"{path}[0, 1:3]",), ())


def test_halves_in_every_form():
    params, spec = stack(jnp.bfloat16), "train blocks[2:], head"
    plan = unifreeze.plan(params, spec)
    before = trainable, frozen = unifreeze.partition(params, spec, master=jnp.float32)
    after = jax.tree.map(lambda x: np.array(x) + np.float32(1e-6), trainable)  # Lost in bfloat16.
    after["blocks"]["mlp"]["bias"][0] = 1
    expected = tuple(unifreeze.paths(params)), (), ("blocks.mlp.bias[2]",), ()
    for report in diff(before, (after, frozen), spec), diff(params, (after, frozen), plan):
        assert lists(report) == expected
        assert str(report).startswith("3 of 3") and str(report).endswith("Nothing frozen moved.")
    assert lists(alone := diff(trainable, after, plan)) == expected
    assert str(alone).endswith("nothing frozen was compared.")
    leaked = copy.deepcopy(frozen)
    leaked["blocks"]["mlp"]["bias"].array[0] = 2
    assert diff(before, (after, leaked), spec).frozen_moved == ("blocks.mlp.bias",)
    with pytest.raises(SpecError, match="'after' is only the trainable half"):
        diff(params, after, plan)
    with pytest.raises(SpecError, match="frozen half"):
        diff(frozen, params, spec)


def test_an_array_that_both_hold_is_not_read(monkeypatch):
    before = jax.tree.map(jnp.asarray, stack())
    monkeypatch.setattr(sides, "on_host", pytest.fail)
    assert lists(diff(before, dict(before), "train head")) == ((), (), ("head.weight",), ())


def test_a_train_state_keys_and_numbers():
    params = {"gain": 0.1, "w": np.ones(2, "f4"), "key": jax.random.key(0)}
    after = {"gain": jnp.float32(0.1), "w": np.zeros(2, "f4"), "key": jax.random.key(1)}
    assert lists(report := diff(params, after, "train w")) == (("key", "weight"), (), (), ())
    states = [TrainState(i, None, x, optax.sgd(1), (i,)) for i, x in enumerate([params, after])]
    assert diff(*states, "train w") == report


def test_what_is_missing_or_not_finite_is_shown():
    after = stack()
    after["head"]["kernel"][0] = np.nan
    del after["blocks"]["mlp"]["bias"]
    report = diff(stack(), after, "train head")
    assert lists(report) == (("head.weight",), (), (), ("blocks.mlp.bias",))
    assert "2 now NaN" in str(report) and "Nothing frozen moved" not in str(report)
    with pytest.raises(SpecError, match="no array's path in common"):
        diff({"old": stack()}, after, "train head")


def test_a_long_report_is_short_and_keys_stay_text():
    before = {"blocks": [{"w\x1b": np.ones(1)} for _ in range(200)]}
    after = {"blocks": [{"w\x1b": np.full(1, float(i >= 100))} for i in range(200)]}
    report = diff(before, after, "train blocks[100:]")
    assert len(report.frozen_moved) == len(report.unmoved) == 100
    assert len(lines := str(report).split("\n")) < 30 and "".join(lines).isprintable()
    assert "80 more" in str(report)


def test_arrays_without_values_are_named():
    before = jax.tree.map(jnp.asarray, stack())
    with pytest.raises(SpecError, match=r"'blocks\.mlp\.bias' in 'after' is a shape"):
        diff(before, jax.eval_shape(lambda x: x, before), "train head")
    with pytest.raises(SpecError, match="outside jit"):
        jax.eval_shape(lambda x: diff(before, x, "train head"), before)
    kept, halves = copy.deepcopy(before), unifreeze.partition(before, "train blocks[-1]")
    before["blocks"]["mlp"]["kernel"].delete()
    for gone in before, halves:
        with pytest.raises(SpecError, match=r"'blocks\.mlp\.weight' in 'before' was donated"):
            diff(gone, stack(), "train blocks[-1]")
    assert diff(kept, stack(), "train head").moved == ()


def test_a_model_that_changes_in_place_needs_a_copy():
    model = nnx.Dict(body=nnx.Param(np.ones(2)), head=nnx.Param(np.ones(2)))
    kept, state = copy.deepcopy(model), nnx.state(model)
    half_kept = nnx.Dict(body=model.body, head=nnx.Param(np.ones(2)))
    nnx.update(model, {"body": np.zeros(2)})
    assert diff(kept, model, "train head").frozen_moved == ("body",)
    assert not state["body"][...].any()
    for before in model, state:
        with pytest.raises(SpecError, match=r"share their parameters.*deepcopy"):
            diff(before, model, "train head")
    with pytest.warns(SpecWarning, match="share 1 of their parameters"):
        diff(half_kept, model, "train head")
    with pytest.warns(SpecWarning, match="one object"):
        diff(params := stack(), params, "train head")


def test_arrays_on_another_device_may_be_shared_unseen():
    class Far(unifreeze.ForeignArray):
        shape, dtype = (2,), np.dtype("f4")

        def read(self):
            return np.ones(2, "f4")

    with pytest.warns(SpecWarning, match="may share its memory"):
        diff({"w": Far()}, {"w": Far()}, "train w")


@pytest.mark.torch
def test_torch_modules_and_state_dicts_with_a_tie():
    torch = pytest.importorskip("torch")
    layers = {"embed": torch.nn.Embedding(4, 2), "mid": torch.nn.Linear(2, 2)}
    module = torch.nn.ModuleDict(layers | {"out": torch.nn.Linear(2, 4, bias=False)}).bfloat16()
    module.out.weight = module.embed.weight
    module.register_buffer("table", torch.ones(2), persistent=False)
    shared = module.state_dict()
    cloned = {name: tensor.clone() for name, tensor in shared.items()}
    copies = (
        copy.deepcopy(module),
        copy.deepcopy(shared),
        copy.deepcopy(dict(reversed(shared.items()))),
    )
    with torch.no_grad():
        module.out.weight[0] += 1
        module.mid.bias += 1
    moved, spec = ("embed.weight", "mid.bias"), "train embed, mid.weight"
    for before in copies:
        assert lists(diff(before, module, spec)) == (moved, ("mid.bias",), ("mid.weight",), ())
        assert diff(before, module.state_dict(), spec).frozen_moved == ("mid.bias",)
    report = diff(cloned, module, spec)
    assert (set(report.moved), report.unmatched) == ({*moved, "out.weight"}, ())
    assert report.frozen_moved == ("mid.bias",)
    for before in module, shared, dict(module.named_parameters()):
        with pytest.raises(SpecError, match="share their parameters"):
            diff(before, module, spec)
    with pytest.raises(SpecError, match="shape without values"):
        diff(copy.deepcopy(module).to("meta"), module, spec)


def test_no_dead_layer_is_left_out_of_a_long_list():
    before = {"blocks": {"kernel": np.ones((12, 3, 3)), "bias": np.ones((12, 3))}}
    after = {"blocks": {"kernel": np.ones((12, 3, 3)), "bias": np.zeros((12, 3))}}
    after["blocks"]["kernel"][::2] = 0
    dead = tuple(f"blocks.weight[{i}]" for i in range(1, 12, 2))
    assert diff(before, after, "train blocks").unmoved == dead


@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_statistics_may_move_with_a_warning_where_their_layer_is_frozen(framework):
    model, weights = zoo.build("convnet", framework), zoo.weights("convnet")
    weights["blocks.0.norm.running_mean"] = weights["blocks.0.norm.running_mean"] + 1
    after = model.from_reference(weights)
    report = diff(model.params, after, "train @blocks[0]")
    assert report.moved and not report.frozen_moved
    with pytest.warns(SpecWarning, match="state of frozen layers moved"):
        diff(model.params, after, "train head")
