"""Adapters cross to PEFT and back, and train as they do there."""

import copy
import functools
import json
import re
import warnings

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import unifreeze
from unifreeze import MismatchError, Spec, SpecError, SpecWarning

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
twins = pytest.importorskip("pytorch.twins")
pytestmark = pytest.mark.torch

KEY = jax.random.key(0)


def blank(params, spec):
    """The halves with zeros in all that trains, which takes no compilation."""
    shapes, _ = jax.eval_shape(lambda x: unifreeze.partition(x, spec, key=KEY), params)
    frozen = jax.jit(lambda x: unifreeze.partition(x, spec, key=KEY)[1])(params)
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), frozen


combined = jax.jit(unifreeze.combine)


def moved(halves):
    """The halves as after training, with no factor at zero."""
    rng = np.random.default_rng(0)

    def nudge(x):
        return np.asarray(x) + rng.normal(0, 0.2, x.shape).astype(x.dtype)

    return jax.tree.map(nudge, halves[0]), halves[1]


def loaded(module, folder, **options):
    with warnings.catch_warnings(action="error"):
        return peft.PeftModel.from_pretrained(copy.deepcopy(module), folder, **options)


def config_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@functools.cache
def llama(*, tied=False, stacked=True):
    """The module, its twin's parameters, the rename between them, and the twin's logits."""
    module = twins.small("llama", tie_word_embeddings=tied, num_hidden_layers=3)
    rename = twins.LLAMA if tied else twins.LLAMA | twins.HEAD
    shapes = twins.decoder_shapes(module.config, stacked=stacked)
    params, _ = unifreeze.transfer(module, shapes, rename=rename)
    return module, params, rename, twins.decoder(module.config)


@pytest.mark.parametrize(
    ("spec", "model", "form"),
    [
        (
            "train blocks[1:].attn.q lora 2; train blocks[2].attn.q, head lora 3 alpha 5",
            {},
            "module",
        ),
        ("train embed, blocks[0].attn.q lora 2; train blocks[2].mlp, norm, head", {}, "folder"),
        ("train blocks.1.attn.q lora 2; train embed.embedding[:3]", {"stacked": False}, "folder"),
        ("train embed lora 2", {"tied": True}, "module"),
        ("train embed lora 2", {"tied": True}, "folder"),
        ("train embed; train blocks.attn.q lora 2", {"tied": True}, "folder"),
        ("train embed.embedding[[2, 5, 31]]; train blocks.attn.q lora 2", {"tied": True}, "module"),
    ],
)
def test_peft_gives_the_logits_of_a_tuned_llama(tmp_path, spec, model, form):
    module, params, rename, logits = llama(**model)
    halves, like = moved(blank(params, spec)), module
    if form == "folder":
        module.save_pretrained(like := tmp_path / "base")
    unifreeze.export_peft(tmp_path / "out", halves, like, rename=rename)
    ours = logits(combined(*halves))
    twins.assert_close(ours, twins.logits_of(loaded(module, tmp_path / "out")), 2e-5)
    assert np.abs(ours - logits(params)).max() > 0.01
    fresh = blank(params, spec)
    back, _ = unifreeze.import_peft(tmp_path / "out", fresh, rename=rename)
    jax.tree.map(np.testing.assert_array_equal, back, halves[0])


def in_peft(module, **options):
    """With random values in all that trains."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(**options))
    with torch.no_grad():
        for tensor in filter(lambda x: x.requires_grad, model.parameters()):
            tensor += 0.1 * torch.randn(tensor.shape)
    return model.eval()


def saved(model, folder):
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (
            False,
            {"target_modules": "all-linear", "use_rslora": True, "exclude_modules": ["o_proj"]},
        ),
        (False, {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1, 2]}),
        (False, {"target_modules": r".*\.2\..*v_proj|lm_head", "rank_pattern": {"v_proj": 3}}),
        (False, {"target_modules": ["embed_tokens"], "modules_to_save": ["norm", "1.mlp"]}),
        (True, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        (True, {"trainable_token_indices": [31, 2], "alpha_pattern": {"0.self_attn.q_proj": 1}}),
    ],
)
def test_an_adapter_of_peft_runs_on_a_stacked_llama(tmp_path, tied, options):
    module, params, rename, logits = llama(tied=True) if tied else llama()
    model = in_peft(module, r=2, lora_alpha=3, task_type="CAUSAL_LM", **options)
    folder = saved(model, tmp_path)
    spec = unifreeze.port(Spec.from_dialect("peft", folder, module), module, params, rename=rename)
    halves = unifreeze.import_peft(folder, blank(params, spec), rename=rename)
    twins.assert_close(logits(combined(*halves)), twins.logits_of(model), 2e-5)


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_a_tied_table_is_not_adapted_on_one_side(tmp_path, targets):
    module, params, rename, _ = llama(tied=True)
    folder = saved(in_peft(module, r=2, target_modules=targets, task_type="CAUSAL_LM"), tmp_path)
    halves = blank(params, "train embed lora 2 alpha 8")
    with pytest.raises(MismatchError, match="a head of its own"):
        unifreeze.import_peft(folder, halves, rename=rename)
    with pytest.raises(MismatchError, match="a head of its own"):
        Spec.from_dialect("peft", folder, module)


def test_a_head_of_its_own_takes_one_side_of_a_tie(tmp_path):
    both = twins.LLAMA | {"model.embed_tokens": ["embed", "head"]}
    module, (_, shapes, rename, logits) = llama(tied=True)[0], llama()
    params, _ = unifreeze.transfer(module, shapes, rename=both)
    model = in_peft(module, r=2, target_modules=["lm_head"])
    halves = blank(params, "train head lora 2 alpha 8")
    halves = unifreeze.import_peft(saved(model, tmp_path), halves, rename=rename)
    twins.assert_close(logits(combined(*halves)), twins.logits_of(model), 2e-5)
    unifreeze.export_peft(tmp_path / "again", halves, module, rename=both)
    assert config_in(tmp_path / "again")["target_modules"] == ["lm_head"]


@functools.cache
def gpt2():
    config = transformers.GPT2Config(
        n_embd=8, n_head=2, n_layer=2, n_positions=12, vocab_size=40, bos_token_id=0, eos_token_id=0
    )
    module = twins.randomized(transformers.GPT2LMHeadModel(config))
    shapes, apply = twins.gpt2(config)
    params, _ = unifreeze.transfer(module, shapes, rename=twins.gpt2_rename(8))
    return module, params, twins.gpt2_rename(8), lambda params: apply(params, twins.TOKENS)


@pytest.mark.parametrize(
    ("spec", "form"),
    [
        ("train **.{query,value,out} lora 2 alpha 3; train h_0.attn.out.bias, ln_f", "folder"),
        ("train h_1.attn.key lora 2 alpha 3; train @bias", "module"),
    ],
)
def test_heads_go_into_the_fused_conv1d_of_gpt2(tmp_path, spec, form):
    module, params, rename, logits = gpt2()
    halves, like = moved(fresh := blank(params, spec)), module
    if form == "folder":
        module.save_pretrained(like := tmp_path / "base")
    pairing = {"rename": rename, "layouts": {"**.attn.out": "same"} if form == "folder" else None}
    unifreeze.export_peft(folder := tmp_path / "out", halves, like, **pairing)
    theirs = twins.logits_of(loaded(module, folder))
    twins.assert_close(logits(combined(*halves)), theirs, 2e-5)
    back, _ = unifreeze.import_peft(folder, fresh, **pairing)
    jax.tree.map(np.testing.assert_array_equal, back, halves[0])


def test_an_adapter_on_a_fused_layer_is_split(tmp_path):
    module, params, rename, logits = gpt2()
    options = {"target_modules": ["c_attn", "c_proj"], "bias": "all", "modules_to_save": ["ln_f"]}
    folder = saved(model := in_peft(module, r=2, **options), tmp_path)
    with pytest.warns(SpecWarning, match="A fused layer has one adapter"):
        spec = unifreeze.port(
            Spec.from_dialect("peft", folder, module), module, params, rename=rename
        )
    halves = unifreeze.import_peft(folder, blank(params, spec), rename=rename)
    twins.assert_close(logits(combined(*halves)), twins.logits_of(model), 2e-5)
    fewer = blank(params, f"{spec}; freeze **.key.kernel")
    with pytest.raises(MismatchError, match="only some of the layers that rename cuts it into"):
        unifreeze.import_peft(folder, fewer, rename=rename)


def test_experts_go_to_peft_under_the_names_of_the_checkpoint(tmp_path):
    module = twins.small("mixtral", num_local_experts=3)
    module.save_pretrained(base := tmp_path / "base")
    rename = twins.mixtral_rename("files", 24)
    params, _ = unifreeze.transfer(base, twins.decoder_shapes(module.config), rename=rename)
    spec = "train blocks.mlp.experts lora 2 alpha 3; train blocks.attn.q lora 1"
    halves = moved(blank(params, spec))
    unifreeze.export_peft(folder := tmp_path / "out", halves, base, rename=rename)
    ours = twins.decoder(module.config)(combined(*halves))
    twins.assert_close(ours, twins.logits_of(loaded(module, folder)), 2e-5)
    with pytest.raises(MismatchError, match="pass its checkpoint as like"):
        unifreeze.export_peft(folder, halves, module, rename=twins.mixtral_rename("module", 24))
    some = blank(params, "train blocks[1].mlp.experts lora 2")
    with pytest.raises(MismatchError, match="all the experts of all layers"):
        unifreeze.export_peft(folder, some, base, rename=rename)
    routers = blank(params, "train blocks.attn.q lora 1; train blocks.mlp.router")
    with pytest.raises(MismatchError, match="would not find it among the fused experts"):
        unifreeze.export_peft(folder, routers, base, rename=rename)


@functools.cache
def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 3, "vocab_size": 40}
    config = transformers.BertConfig(num_attention_heads=2, max_position_embeddings=9, **sizes)
    return transformers.BertForSequenceClassification(config)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["dense"], "layers_to_transform": 1, "bias": "lora_only"},
        {"target_modules": ["key", "value"], "layers_to_transform": [0], "layers_pattern": "layer"},
        {"target_modules": ["dense"], "exclude_modules": ".*output.*", "bias": "all"},
        {
            "target_modules": ["word_embeddings", "dense"],
            "modules_to_save": ["pooler", "LayerNorm"],
        },
        {"target_modules": ["dense"], "rank_pattern": {r"1\..*": 3, "output.dense": 5}},
        {"target_modules": ".*(query|key)", "alpha_pattern": {"key": 5}, "use_rslora": True},
    ],
)
def test_the_dialect_chooses_as_peft_does(options):
    options = {"r": 2, "task_type": "SEQ_CLS", **options}
    spec = Spec.from_dialect("peft", peft.LoraConfig(**options), bert())
    plan, model = unifreeze.plan(bert(), spec), in_peft(bert(), **options).get_base_model()
    pieces = {plan.view.path(i): piece for i, own in enumerate(plan.pieces) for piece in own}
    ours = {name: (x.lora.rank, x.lora.alpha / x.lora.rank) for name, x in pieces.items() if x.lora}
    layers = [x for x in model.named_modules() if isinstance(x[1], peft.tuners.lora.LoraLayer)]
    theirs = {f"{name}.weight": (x.r["default"], x.scaling["default"]) for name, x in layers}
    assert ours == {name: pytest.approx(size) for name, size in theirs.items()}
    trained = [name for name, x in model.named_parameters() if x.requires_grad]
    wrappers = r"\.(base_layer|original_module|modules_to_save\.default)"
    whole = {re.sub(wrappers, "", name) for name in trained if "lora_" not in name}
    assert {name for name, x in pieces.items() if x.label == "train" and not x.lora} == whole


class Convnet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Conv(6, (3, 2), padding="VALID", name="first")(x))
        x = nn.Conv(6, (2, 2), strides=2, padding="VALID", name="second")(x)
        x = nn.BatchNorm(use_running_average=True, name="norm")(x)
        return nn.Dense(5, name="head")(nn.tanh(x).mean((1, 2)))


class TorchConvnet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Conv2d(3, 6, (3, 2)), torch.nn.Conv2d(6, 6, 2, 2)
        self.norm, self.head = torch.nn.BatchNorm2d(6), torch.nn.Linear(6, 5)

    def forward(self, x):
        return self.head(self.norm(self.second(self.first(x).tanh())).tanh().mean((2, 3)))


IMAGES = np.random.default_rng(0).normal(size=(5, 8, 7, 3)).astype("float32")


@functools.cache
def convnet():
    torch.manual_seed(0)
    module = TorchConvnet().eval()
    params, _ = unifreeze.transfer(module, jax.eval_shape(Convnet().init, KEY, IMAGES))
    return module, params, None, jax.jit(lambda params: Convnet().apply(params, IMAGES))


def outputs_of(model):
    if isinstance(model.get_base_model(), TorchConvnet):
        return model(torch.tensor(IMAGES).permute(0, 3, 1, 2))
    return model(torch.tensor(twins.TOKENS).long()).logits[0]


def test_running_statistics_that_moved_go_along(tmp_path):
    module, params, _, logits = convnet()
    tuned = params | {"batch_stats": jax.tree.map(lambda x: x + 0.5, params["batch_stats"])}
    halves = moved(blank(tuned, "train second lora 2"))
    unifreeze.export_peft(tmp_path, halves, module)
    assert config_in(tmp_path)["modules_to_save"] == ["norm"]
    theirs = outputs_of(loaded(module, tmp_path))
    twins.assert_close(logits(combined(*halves)), theirs, 1e-5)
    back = unifreeze.import_peft(tmp_path, blank(params, "train second lora 2"))
    twins.assert_close(logits(combined(*back)), theirs, 1e-5)


@pytest.mark.parametrize(
    ("twin", "spec"),
    [
        (llama, "train embed, blocks.attn.{q,v}, blocks[1:].mlp.down lora 2 alpha 4"),
        (convnet, "train first, second lora 3 alpha 2; train head"),
    ],
)
def test_twenty_steps_of_adamw_are_pefts(tmp_path, twin, spec):
    module, params, rename, logits = twin()
    trainable, frozen = fresh = unifreeze.partition(params, spec, key=KEY)
    unifreeze.export_peft(tmp_path / "first", fresh, module, rename=rename)
    model = loaded(module, tmp_path / "first", is_trainable=True).eval()
    labels = np.arange(len(outputs_of(model)))
    theirs = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-2)
    tx = unifreeze.optimizer(params, spec, optax.adamw(1e-2, weight_decay=1e-2))

    @unifreeze.on_parts
    def loss(params):
        guesses = logits(params).reshape(len(labels), -1)
        return optax.softmax_cross_entropy_with_integer_labels(guesses, labels).mean()

    @jax.jit
    def step(trainable, state):
        value, grads = jax.value_and_grad(loss)(trainable, frozen)
        updates, state = tx.update(grads, state, trainable)
        return value, optax.apply_updates(trainable, updates), state

    state, losses = jax.jit(tx.init)(trainable), []
    for _ in range(20):
        value, trainable, state = step(trainable, state)
        theirs.zero_grad()
        (
            other := torch.nn.functional.cross_entropy(outputs_of(model), torch.tensor(labels))
        ).backward()
        theirs.step()
        losses.append((float(value), other.item()))
    assert losses[-1][0] < losses[0][0] - 0.1
    twins.assert_close(*np.transpose(losses), 5e-5)
    back, _ = unifreeze.import_peft(saved(model, tmp_path / "last"), fresh, rename=rename)
    jax.tree.map(functools.partial(twins.assert_close, tolerance=1e-4), trainable, back)


def test_first_factors_are_drawn_as_pefts(tmp_path):
    layers = {
        "linear": torch.nn.Linear(300, 200),
        "conv": torch.nn.Conv2d(40, 200, (3, 2)),
        "embed": torch.nn.Embedding(100, 250),
    }
    module = torch.nn.ModuleDict(layers)
    params = {
        "linear": {"kernel": np.zeros((300, 200), "float32")},
        "conv": {"kernel": np.zeros((3, 2, 40, 200), "float32")},
        "embed": {"embedding": np.zeros((100, 250), "float32")},
    }
    torch.manual_seed(0)
    saved(
        peft.get_peft_model(module, peft.LoraConfig(r=32, lora_alpha=32, target_modules=[*layers])),
        tmp_path,
    )
    halves = unifreeze.partition(params, "train ** lora 32", key=KEY)
    with pytest.warns(SpecWarning, match="If this table is also the output layer"):
        theirs, _ = unifreeze.import_peft(tmp_path, halves)
    for ours, other in zip(*map(jax.tree.leaves, (halves[0], theirs)), strict=True):
        quantiles = [np.quantile(x, np.linspace(0.02, 0.98, 25)) for x in (ours, other)]
        twins.assert_close(*quantiles, 0.12 * np.std(other))


@pytest.mark.parametrize(
    ("layer", "path", "message"),
    [
        (lambda: torch.nn.Conv1d(4, 6, 3, groups=2), "layer", "grouped convolution"),
        (lambda: torch.nn.ConvTranspose1d(4, 6, 3), "layer", "transposed or grouped"),
        (lambda: torch.nn.MultiheadAttention(4, 2), "layer.out_proj", "would not run an adapter"),
    ],
)
def test_layers_that_peft_adapts_differently_are_refused(tmp_path, layer, path, message):
    module = torch.nn.ModuleDict({"layer": layer()})
    params = {name: x.numpy() for name, x in module.state_dict().items()}
    halves = unifreeze.partition(params, f"train {path} lora 2", key=KEY)
    with pytest.raises(MismatchError, match=message):
        unifreeze.export_peft(tmp_path / "out", halves, module)


def test_a_namesake_without_weights_is_not_targeted(tmp_path):
    layers = {"first": torch.nn.Identity(), "second": torch.nn.Linear(4, 6)}
    module = torch.nn.ModuleDict({k: torch.nn.ModuleDict({"skip": x}) for k, x in layers.items()})
    params = {name: x.numpy() for name, x in module.state_dict().items()}
    unifreeze.export_peft(tmp_path, blank(params, "train second lora 2"), module)
    assert loaded(module, tmp_path).targeted_module_names == ["second.skip"]


def test_param_groups_points_to_peft():
    with pytest.raises(SpecError, match=r"peft\.get_peft_model") as error:
        unifreeze.param_groups(convnet()[0], "train first lora 2", {"lr": 0.1})
    model = in_peft(convnet()[0], target_modules=["first"])
    [group] = unifreeze.param_groups(model, str(error.value).split("'")[-2], {"lr": 0.1})
    assert len(group["params"]) == 2
