"""`param_groups` and `from_torch`, held against torch's own flags, counts and groups."""

import copy
import random
import re

import ml_collections
import numpy as np
import pytest
from flax import nnx

import unifreeze
from unifreeze import Spec, SpecError, SpecWarning

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.torch
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def gpt2():
    sizes = {"n_layer": 4, "n_embd": 8, "n_head": 2, "n_positions": 8, "vocab_size": 11}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def t5():
    sizes = {"num_layers": 3, "d_model": 8, "d_kv": 4, "num_heads": 2, "d_ff": 8, "vocab_size": 11}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


def lora():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(), config)


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [2, 2], "layer_type": "basic"}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def small():
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in ("stem", "body", "head")})


def flags(module):
    return {name: parameter.requires_grad for name, parameter in module.named_parameters()}


def count(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def option(module, optimizer, key):
    names = {parameter: name for name, parameter in module.named_parameters()}
    return {names[p]: group[key] for group in optimizer.param_groups for p in group["params"]}


@pytest.mark.parametrize(
    ("make", "spec", "pattern"),
    [
        (gpt2, "", "."),
        (gpt2, "train @blocks[-2:], lm_head", r"h\.[23]\.|wte"),
        (gpt2, "train @linear except lm_head, @bias", r"c_\w+\.weight"),
        (gpt2, "train @norm, @embedding", r"ln_|wte|wpe"),
        (t5, "", "."),
        (t5, "train decoder.@blocks[-1], shared", r"decoder\.block\.2|shared"),
        (t5, "train @norm", "layer_norm"),
        (lora, "train **.lora_*", "lora_"),
        (lora, "train @blocks[-1].**.lora_*", r"h\.3.*lora_"),
        (resnet, "", "."),
        (resnet, "train @blocks[-2:], @head", r"stages\.1|classifier"),
        (resnet, "train @norm", "normalization"),
    ],
)
def test_a_spec_trains_what_it_says_and_counts_as_torch_does(make, spec, pattern):
    module = make()
    counted = unifreeze.summary(module, spec)
    optimizer = torch.optim.AdamW(unifreeze.param_groups(module, spec, {"lr": 0.1}))
    expected = {name: bool(re.search(pattern, name)) for name in flags(module)}
    assert flags(module) == expected
    assert set(option(module, optimizer, "lr")) == {name for name in expected if expected[name]}
    assert counted.trainable == count(module) > 0
    assert counted.trainable + counted.frozen == sum(p.numel() for p in module.parameters())


def test_pefts_own_flags_and_count():
    module = lora()
    spec, settings = unifreeze.from_torch(module)
    summary = unifreeze.summary(module, spec)
    trainable, total = module.get_nb_trainable_parameters()
    assert (summary.trainable, summary.frozen) == (trainable, total - trainable)
    fresh = lora().requires_grad_(True)
    unifreeze.param_groups(fresh, spec, settings)
    assert flags(fresh) == flags(module) and len(str(spec)) < 50


def layer_wise(name, parameter, rng):
    depth = int(found[0]) if (found := re.findall(r"\d+", name)) else 4
    return depth > 0, 3e-4 * 0.75 ** (4 - depth), 0.05 if parameter.ndim > 1 else 0.0


def at_random(name, parameter, rng):
    return rng.random() < 0.6, rng.choice([0.0, 1e-5, 3e-4, 7e-3]), rng.choice([0.0, 0.01, 0.1])


@pytest.mark.parametrize("make", [gpt2, t5, lora, resnet])
@pytest.mark.parametrize(("recipe", "seed"), [(layer_wise, 0), (at_random, 1), (at_random, 2)])
def test_flags_and_rates_come_back(make, recipe, seed):
    module, rng, groups = make(), random.Random(seed), []
    for name, parameter in module.named_parameters():
        parameter.requires_grad, lr, decay = recipe(name, parameter, rng)
        if parameter.requires_grad:
            groups.append({"params": [parameter], "lr": lr, "weight_decay": decay})
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9))
    spec, settings = unifreeze.from_torch(module, optimizer)
    assert unifreeze.summary(module, spec).trainable == count(module)
    fresh = make()
    again = torch.optim.AdamW(unifreeze.param_groups(fresh, str(spec), settings))
    assert flags(fresh) == flags(module)
    assert option(fresh, again, "lr") == pytest.approx(option(module, optimizer, "lr"), 1e-10, 0)
    for key in ("weight_decay", "betas"):
        assert option(fresh, again, key) == option(module, optimizer, key)


def test_a_rate_is_the_initial_one_times_its_scale():
    module = small()
    groups = [{"params": module.body.parameters(), "lr_scale": 0.25}]
    optimizer = torch.optim.SGD([*groups, {"params": module.head.parameters()}], lr=0.4)
    torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.01)
    with pytest.warns(SpecWarning, match=r"the optimizer lacks 'stem\.weight'"):
        spec, settings = unifreeze.from_torch(module, optimizer)
    assert (str(spec), settings["train"]["lr"]) == ("train body lr 0.25; train head", 0.4)


def test_an_optimizer_of_another_module_is_refused():
    with pytest.raises(SpecError, match="the very module"):
        unifreeze.from_torch(small(), torch.optim.SGD(small().parameters()))


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        ("train head.weight[:1]", {"lr": 1}, "cuts 'head.weight'.*Select all of it"),
        ("train head; train body from 5", {"lr": 1}, r"from step 5.*at\(step\)"),
        ("train head lr 0.5", {"train": {}}, "need an 'lr'"),
        ("train head as fast", {"fsat": {"lr": 1}}, "Did you mean 'fast'"),
        ("train head", {"train": {"lr": 1}, "eps": 1}, "a dict of options for each group"),
        ("train haed", {"lr": 1}, "Did you mean 'head'"),
    ],
)
def test_what_groups_cannot_say_is_an_error_that_changes_nothing(spec, settings, message):
    module = small()
    with pytest.raises(SpecError, match=message):
        unifreeze.param_groups(module, spec, settings)
    assert all(flags(module).values())


def test_each_stage_has_its_groups():
    module, spec = small(), Spec("train head; train body from 5")
    for step, expected in ((0, 6), (5, 12)):
        unifreeze.param_groups(module, spec.at(step), {"lr": 1})
        assert count(module) == expected


@pytest.mark.parametrize("model", [lambda: small().state_dict(), lambda: {"w": np.ones(2, "f")}])
def test_only_live_parameters_have_flags(model):
    with pytest.raises(SpecError, match=r"is no nn\.Parameter"):
        unifreeze.param_groups(model(), "", {"lr": 1})


def test_gpt2s_square_conv1d_needs_no_layout():
    layer, x = gpt2().transformer.h[0].attn.c_proj, torch.ones(1, 8).cumsum(1)
    twin, _ = unifreeze.transfer(layer, nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    np.testing.assert_allclose(twin(x.numpy()), layer(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "make", [gpt2, lambda: nn.ModuleDict({"proj": transformers.pytorch_utils.Conv1D(4, 4)})]
)
def test_conv1d_layers_load_their_own_state_dict(make, tmp_path):
    module = make()
    state = module.state_dict()
    unifreeze.save(tmp_path / "of_module", module, "")
    unifreeze.save(tmp_path / "of_state", state, "")
    for found in (
        unifreeze.transfer(state, make())[0].state_dict(),
        unifreeze.transfer(module, make().state_dict())[0],
        unifreeze.restore(tmp_path / "of_module", make().state_dict()),
        unifreeze.restore(tmp_path / "of_state", make()).state_dict(),
    ):
        torch.testing.assert_close(dict(found), dict(state), rtol=0, atol=0)
    ported = unifreeze.port("train **.*proj.weight[:1]", module, state)
    assert ":, " not in str(ported)


@pytest.mark.parametrize("order", [1, -1])
def test_conv1d_into_linear_layers_needs_a_word_for_the_square_one_too(order):
    conv1d = transformers.pytorch_utils.Conv1D
    modules = [
        nn.ModuleDict({"c_fc": conv1d(8, 4), "c_proj": conv1d(4, 4)}),
        nn.ModuleDict({"c_fc": nn.Linear(4, 8), "c_proj": nn.Linear(4, 4)}),
    ]
    source, target = modules[::order]
    with pytest.raises(SpecError, match=r"other matrices are transposed.*\n.*c_proj"):
        unifreeze.transfer(source.state_dict(), target, layouts={"c_fc": "transposed"})
    for found, _ in (
        unifreeze.transfer(source.state_dict(), target, layouts={"c_*": "transposed"}),
        unifreeze.transfer(source, target),
    ):
        torch.testing.assert_close(found.c_proj(torch.eye(4)), source.c_proj(torch.eye(4)))


def test_what_is_frozen_loses_its_gradient():
    module = small()
    sum(parameter.sum() for parameter in module.parameters()).backward()
    unifreeze.param_groups(module, "train head", {"lr": 0.1})
    assert module.stem.weight.grad is None and module.head.weight.grad is not None


def test_groups_that_no_spec_can_say_are_not_passed_over():
    module = small()
    everything = {"params": list(module.parameters()), "lr": 0.1}
    with pytest.raises(SpecError, match=r"'head\.bias' is in several groups"):
        unifreeze.from_torch(module, [everything, {"params": [module.head.bias], "lr": 0.2}])
    module.register_buffer("gain", torch.ones(2, requires_grad=True))
    with pytest.warns(SpecWarning, match="trains 'gain'"):
        unifreeze.from_torch(module, [everything, {"params": [module.gain], "lr": 0.1}])


@pytest.mark.pretrained
def test_a_pretrained_recipe_trains_alike_in_jax(capsys):
    import torch_to_jax

    gaps, apart_over_moved, losses = torch_to_jax.main()
    assert max(gaps.values()) < 1e-3 and apart_over_moved < 1e-3
    assert len(losses) == 20 and losses[-1] < losses[0] / 5
    assert "Trainable: 7,246,466 in PyTorch, 7,246,466 in JAX" in capsys.readouterr().out


def test_set_trains_as_groups_that_are_written_by_hand():
    torch.manual_seed(0)
    ours = resnet()
    theirs = copy.deepcopy(ours)
    # ResNet's norms and biases are its only vectors.
    groups = [
        {
            "params": [parameter],
            "lr": 0.01 if name.startswith("classifier") else 0.001,
            "weight_decay": 0.5 if parameter.ndim > 1 else 0,
        }
        for name, parameter in theirs.named_parameters()
    ]
    settings = {
        "train": {"lr": 0.01, "weight_decay": 0.5},
        "plain": {"lr": 0.01, "weight_decay": 0},
    }
    spec = "train **; set resnet lr 0.1; set @norm, @bias as plain"
    found = unifreeze.param_groups(ours, spec, ml_collections.ConfigDict(settings))
    images = torch.randn(2, 3, 16, 16)
    for module, given in ((ours, found), (theirs, groups)):
        optimizer = torch.optim.AdamW(given)
        for _ in range(2):
            optimizer.zero_grad()
            module(images).logits.square().sum().backward()
            optimizer.step()
    assert len(found) == 4
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-6, atol=1e-7)


def test_one_settings_dict_serves_every_step():
    module, spec = small(), Spec("train head until 9; train body as late from 5; set body lr 0.5")
    settings = {"train": {"lr": 1}, "late": {"lr": 4}}
    with pytest.raises(SpecError, match="until step 9, but parameter groups have no stages"):
        unifreeze.param_groups(module, "train head until 9", settings["train"])
    for step, rates in ((0, [1]), (5, [1, 2]), (9, [2])):
        assert (
            sorted(x["lr"] for x in unifreeze.param_groups(module, spec.at(step), settings))
            == rates
        )
        assert module.head.weight.requires_grad == (step < 9)
