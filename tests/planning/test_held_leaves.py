"""Leaves that no wildcard trains: quantisers' scales, wrapped layers, and state known by name."""

import re
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import unifreeze
from unifreeze import Spec, SpecError, SpecWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


def by_name(tree):
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in pairs}


def trained(params, spec):
    return {name for name, flag in by_name(unifreeze.mask(params, spec)).items() if flag}


def total(params):
    return sum(x.astype("float32").sum() for x in jax.tree.leaves(params))


INT8 = ones(16, 8, dtype="int8")
# Each layout holds a matrix of 128 weights, as the library named stores it.
LAYOUTS = {
    "qwix": {"kernel": {"array": {"qvalue": INT8, "scale": ones(1, 8), "zero_point": ones(1, 8)}}},
    "qwix with static inputs": {
        "kernel": {"array": {"qvalue": INT8, "scale": ones(1, 8)}},
        "dot_general0_lhs_scale": {"array": ones(1, 1)},
    },
    "AQT": {"frozen": {"qvalue": INT8, "scale": [ones(1, 8)], "bias": [ones(1, 8)]}},
    "compressed-tensors": {"weight": INT8, "weight_scale": ones(16, 1), "input_scale": ones()},
    "FP8": {"weight": ones(16, 8, dtype="float8_e4m3fn"), "weight_scale_inv": ones(2, 1)},
    "GPTQ": {
        "qweight": ones(2, 8, dtype="int32"),
        "qzeros": ones(2, 1, dtype="int32"),
        "scales": ones(2, 8, dtype="float16"),
        "g_idx": ones(16, dtype="int32"),
    },
    "bitsandbytes": {"weight": INT8, "SCB": ones(16)},
    "nested names": {"weight": ones(128, 1, dtype="uint8"), "weight.absmax": ones(2)},
    "MLX": {"weight": ones(16, 8, dtype="uint32"), "scales": ones(16, 1), "biases": ones(16, 1)},
    "Haiku names": {"w": INT8, "scale": ones(8)},
    "own names": {"up": INT8, "up_scale": ones(8), "up_zero_point": ones(8)},
    "a longer name than its scale's": {"gate_up_kernel": INT8, "gate_up_scale": ones(8)},
    "a dtype in the name": {"w_in_int8": INT8, "w_in_scale": ones(8)},
    "numbered scales": {"kernel": INT8, "scales_0": ones(8), "zeros_0": ones(8)},
    "an everyday name": {"values": INT8, "scale": ones(8)},
    "own names and a column of scales": {"m": INT8, "scale": ones(16, 1)},
}
ADAPTER = {"lora_a": ones(16, 2), "lora_b": ones(2, 8), "lora_scale": ones(), "bias": ones(8)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_quantised_weight_is_frozen_and_its_adapter_trains(layout):
    params = {"fc": LAYOUTS[layout] | ADAPTER, "norm": {"scale": ones(8)}}
    for spec in ("", "train **", "train fc, @norm", "train **.lora_*, @bias, **.scale"):
        assert trained(params, spec) == {"norm.scale", *(f"fc.{name}" for name in ADAPTER)}
        summary = unifreeze.summary(params, spec)
        assert (summary.trainable, summary.frozen) == (32 + 16 + 1 + 8 + 8, 128)
    assert re.search(r"frozen +\w+ +128\n", str(summary))


@pytest.mark.parametrize(
    "other",
    [
        {"count": ones(dtype="int32")},
        {"steps": ones(8, dtype="uint8")},
        {"relative_position_index": ones(8, 8, dtype="int32")},
        {"table": ones(8, 8, dtype="int32")},
        {"table": ones(8, 8, dtype="uint8")},
        {"weight_mask": ones(8, 8, dtype="uint8")},
        {"bias": ones(1, 1, 8, 8, dtype="uint8")},
        {"w": INT8, "w_scale": ones(8)},
    ],
)
@pytest.mark.parametrize("shape", [(8,), (4, 8)])
def test_a_scale_beside_other_integers_trains(other, shape):
    if shape == (4, 8):  # As a stack of four layers.
        other = {name: np.stack([x] * 4) for name, x in other.items()}
    assert trained({"layer": {"scale": ones(*shape), **other}}, "train **") == {"layer.scale"}


def test_float8_without_a_scale_is_a_parameter():
    assert trained({"kernel": ones(2, 2, dtype="float8_e4m3fn")}, "") == {"kernel"}


def test_a_scale_does_not_move_in_an_nnx_module():
    model = nnx.Dict(
        kernel=nnx.Dict(qvalue=nnx.Param(jnp.array(INT8)), scale=nnx.Param(jnp.ones((1, 8)))),
        lora_a=nnx.LoRAParam(jnp.ones((16, 8))),
    )

    def loss(model):
        return (model.kernel.qvalue[...] * model.kernel.scale[...] + model.lora_a[...]).sum()

    tx = unifreeze.optimizer(model, "", optax.adamw(0.1))
    updates, _ = tx.update(unifreeze.grad(loss, "")(model), tx.init(model), model)
    new = unifreeze.apply_updates(model, updates)
    assert (new.kernel.scale[...] == 1).all()
    assert (new.lora_a[...] < 1).all()


def test_scales_get_no_gradient_and_keep_their_precision():
    params = jax.tree.map(jnp.array, {"fc": LAYOUTS["own names"], "b": ones(2)})
    grads = jax.grad(lambda p: total(unifreeze.stop_gradient(p, "")), allow_int=True)(params)
    assert not grads["fc"]["up_scale"].any()
    assert unifreeze.cast_frozen(params, "train b")["fc"]["up_scale"].dtype == jnp.float32


def test_quantising_a_layer_renumbers_nothing():
    params = {"layers": [{"w": ones(16, 8)}, {"w": ones(16, 8)}, LAYOUTS["Haiku names"]]}
    assert trained(params, "train layers[-2:]") == {"layers.1.w"}
    assert trained(params, "freeze layers[2]") == {"layers.0.w", "layers.1.w"}


def test_everyday_names_on_scalars_are_parameters():
    params = {
        "gp": {"mean": 0.0, "var": 1.0, "scale": 1.0},
        "running_cost": 1.0,
        "sir": {"beta": 1.0, "gamma": 1.0},
    }
    assert trained(params, "train **") == set(by_name(params))
    unlike = {"mean": ones(3), "var": ones(3, 3), "scale": ones(3)}
    assert trained({"gp": unlike}, "") == {"gp.mean", "gp.var", "gp.scale"}
    assert trained({"norm": params["gp"]}, "") == {"norm.scale"}


def test_an_nnx_param_is_no_state_whatever_its_name():
    model = nnx.Dict({name: nnx.Param(jnp.ones(3)) for name in ("mean", "var", "scale")})
    assert unifreeze.summary(model, "").trainable == 9


HELD = {
    "gp": {"mean": ones(3), "var": ones(3), "scale": ones(3)},
    "obs": {"running_mean": ones(3)},
    "fc": {"qvalue": INT8, "scale": ones(1, 8)},
    "aqt": {"qvalue": INT8, "scale": [ones(1, 8)]},
}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("train **", "gp.scale"),
        ("train gp, gp.*, re'gp.(mean|scale)'", "gp.scale"),
        ("train gp.mean", "gp.mean"),
        ("train gp.{mean,scale}", "gp.mean gp.scale"),
        ("train **.{mean,running_mean}", "gp.mean obs.running_mean"),
        ("train **.scale", "gp.scale"),
        ("train {gp,fc}.scale", "gp.scale fc.scale"),
        ("train aqt.scale[0]", "aqt.scale.0"),
        ("@moments = gp.mean, gp.var; train @moments", "gp.mean gp.var"),
        ("train **, gp.{mean,var} except gp.var", "gp.mean gp.scale"),
        ("train gp.mean, fc.scale; freeze gp", "fc.scale"),
        ("freeze gp.mean; train gp", "gp.scale"),
        ({"**": "frozen", "gp.mean": "train"}, "gp.mean"),
        ({"gp.mean": "slow"}, "gp.mean gp.scale"),
    ],
)
def test_only_an_exact_name_trains_them(spec, expected):
    assert trained(HELD, spec) == set(expected.split())


def test_a_dict_whose_entries_disagree_about_one_is_an_error():
    with pytest.raises(SpecError, match="both match"):
        unifreeze.plan(HELD, {"gp": "frozen", "gp.mean": "train"})


@pytest.mark.parametrize(
    ("selector", "leaf"), [("obs", "obs.running_mean"), ("fc", "fc.scale"), ("aqt", "aqt.scale.0")]
)
def test_the_error_shows_the_name_that_works(selector, leaf):
    with pytest.raises(SpecError, match="cannot train") as caught:
        unifreeze.plan(HELD, f"train {selector}")
    assert trained(HELD, re.search(r"exactly: '(.*)'", str(caught.value))[1]) == {leaf}


def test_state_that_the_model_declares_cannot_be_named():
    params = {"params": {"w": ones(2)}, "batch_stats": {"bn": {"mean": ones(2), "var": ones(2)}}}
    with pytest.raises(SpecError, match=r"is state\.$"):
        unifreeze.plan(params, "train batch_stats.bn.mean")


def test_what_is_named_trains_in_every_function(tmp_path):
    params, spec = jax.tree.map(jnp.array, HELD), "train gp.mean[1:], fc.scale"
    wanted = {name: np.zeros(x.shape) for name, x in by_name(params).items()}
    wanted |= {"gp.mean": np.array([0, 1, 1]), "fc.scale": np.ones((1, 8))}

    np.testing.assert_equal(by_name(jax.device_get(unifreeze.grad(total, spec)(params))), wanted)
    halves = unifreeze.partition(params, spec)
    assert {k: x.size for k, x in by_name(halves[0]).items()} == {"gp.mean": 2, "fc.scale": 8}
    summary = unifreeze.summary(params, spec)
    assert summary.trainable == 10
    assert re.search(r"gp.mean\[1:3\] +train.*\n(.*\n)*gp.var +state", str(summary))

    tx = unifreeze.optimizer(params, spec, optax.sgd(1.0, momentum=0.9))
    dense = jax.grad(total, allow_int=True)(params)
    new = unifreeze.apply_updates(params, tx.update(dense, tx.init(params), params)[0])
    np.testing.assert_equal({k: 1 - np.array(x) for k, x in by_name(new).items()}, wanted)

    # Without its integers and its siblings, nothing in a tree shows what its leaves are.
    filtered = eqx.filter(params, eqx.is_inexact_array)
    filtered["gp"]["var"] = None
    updates, _ = tx.update(filtered, tx.init(filtered), filtered)
    np.testing.assert_equal(
        {k: -np.array(x) for k, x in by_name(updates).items()},
        {k: wanted[k] for k in by_name(filtered)},
    )

    unifreeze.save(file := tmp_path / "tuned.safetensors", new, spec)
    assert "fc.scale" in load_file(file)
    assert eqx.tree_equal(unifreeze.restore(file, params), new)


def test_a_waiting_rule_that_would_freeze_what_is_named_gets_a_warning():
    with pytest.warns(SpecWarning, match="'gp.mean' trains at step 9"):
        unifreeze.plan(HELD, "train gp.mean; train gp from 10")
    unifreeze.plan(HELD, "train gp from 10; train gp.mean")


def test_a_mask_that_is_true_for_a_scale_says_how_to_keep_it():
    params = {"fc": HELD["fc"], "b": ones(2)}
    with pytest.warns(SpecWarning, match="add 'train fc.scale'"):
        spec = Spec.from_mask(params, jax.tree.map(lambda _: True, params))
    assert trained(params, spec) == {"b"}
    assert trained(params, f"{spec}; train fc.scale") == {"b", "fc.scale"}


@pytest.mark.torch
def test_a_torch_recipe_that_trains_scales_names_them():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(4, 4)
    layer.weight = torch.nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    layer.weight_scale = torch.nn.Parameter(torch.ones(4, 1))
    spec, _ = unifreeze.from_torch(layer)
    unifreeze.param_groups(layer, "train **", {})
    assert (layer.bias.requires_grad, layer.weight_scale.requires_grad) == (True, False)
    unifreeze.param_groups(layer, spec, {})
    assert (layer.bias.requires_grad, layer.weight_scale.requires_grad) == (True, True)


class NonTrainable(eqx.Module):
    """Stored as paramax stores its wrapper of this name."""

    tree: object


def each_array(layer):
    return jax.tree.map(NonTrainable, layer)


@pytest.mark.parametrize("wrap", [NonTrainable, each_array])
def test_a_wrapped_layer_stays_fixed_and_keeps_its_paths(wrap, monkeypatch):
    monkeypatch.setitem(sys.modules, "paramax", types.SimpleNamespace(NonTrainable=NonTrainable))
    plain = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=jax.random.key(i)) for i in range(3)])
    model = eqx.tree_at(lambda m: m.layers[2], plain, replace_fn=wrap)
    assert unifreeze.paths(model) == unifreeze.paths(plain)
    assert unifreeze.summary(model, "train @blocks[-2:]").trainable == 6
    assert unifreeze.summary(model, "freeze layers[2]").trainable == 12
    old_path = "layers[2].tree.weight" if wrap is NonTrainable else "layers[2].weight.tree"
    assert unifreeze.summary(model, f"freeze {old_path}").trainable == 12
    with pytest.raises(SpecError, match="marked as fixed"):
        unifreeze.plan(model, "train layers[2].weight")

    def is_wrapper(node):
        return isinstance(node, NonTrainable)

    tx = unifreeze.optimizer(model, "train **", optax.adamw(0.1, weight_decay=0.5))
    # flowjax hands its optimizer a tree that has `None` in each wrapper's place.
    for params in (model, eqx.filter(model, eqx.is_inexact_array, is_leaf=is_wrapper)):
        updates, _ = tx.update(params, tx.init(params), params)
        assert all(x.all() for x in jax.tree.leaves(updates.layers[:2]))
        assert not any(x.any() for x in jax.tree.leaves(updates.layers[2]))


def test_two_views_of_one_memory_get_the_warning_for_one_array():
    table = np.ones((4, 4), "float32")
    with pytest.warns(SpecWarning, match="'head.weight' and 'wte.weight' are one array"):
        unifreeze.plan({"wte.weight": table[...], "head.weight": table[...]}, "train head")
    blank = np.zeros((), "float32")
    for first, second in [
        (table[:2], table[2:]),
        (table, table.copy()),
        (np.broadcast_to(blank, (4, 4)), np.broadcast_to(blank, (4, 4))),
    ]:
        unifreeze.plan({"wte.weight": first, "head.weight": second}, "train head")


@pytest.mark.parametrize(
    "params",
    [
        {"data": np.ones((100, 8), "uint8"), "scale": np.ones(8), "loc": np.ones(8)},
        {"causal": np.ones((8, 8), "uint8"), "scale": np.ones((1, 1))},
    ],
)
def test_a_scale_beside_bytes_that_are_no_weights_trains(params):
    assert unifreeze.mask(params, "train **")["scale"]


def test_a_weight_in_a_wrapper_has_the_kind_of_its_layer():
    class Masked(eqx.Module):
        args: tuple

    layer = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    masked = eqx.tree_at(lambda x: x.weight, layer, Masked((layer.weight > 0, layer.weight)))
    assert unifreeze.summary(masked, "train @linear").trainable == 6 + 3
