"""Weights that are split, stacked, chosen, added or resized, against PyTorch's own outputs."""

import copy

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import unifreeze
from unifreeze import MismatchError, SpecError, SpecWarning

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
twins = pytest.importorskip("pytorch.twins")
pytestmark = pytest.mark.torch

KEY = jax.random.key(0)
SEQUENCE = np.random.default_rng(0).standard_normal((5, 8), np.float32)


@pytest.mark.pretrained
def test_distilgpt2_is_split_into_heads_and_joined_again(tmp_path):
    folder = twins.download("distilbert/distilgpt2")
    module = twins.load(folder)
    shapes, apply = twins.gpt2(module.config)
    arguments = {"rename": twins.gpt2_rename(768), "layouts": {"**.attn": "same"}}
    params, report = unifreeze.transfer(folder, shapes, **arguments)
    assert params["params"]["h_0"]["attn"]["key"]["kernel"].shape == (768, 12, 64)
    causal_masks = tuple(f"transformer.h.{i}.attn.bias" for i in range(6))
    assert report.unused == causal_masks
    twins.assert_close(apply(params, twins.TOKENS), twins.logits_of(module), 5e-4)

    unifreeze.export(tmp_path, params, folder, keep="**.attn.bias", **arguments)
    twins.assert_same_checkpoints(tmp_path, folder)


def test_a_gpt2_module_says_which_way_round_it_is_and_its_file_does_not(tmp_path):
    module = twins.small("gpt2", bos_token_id=0, eos_token_id=0)
    (shapes, apply), rename = twins.gpt2(module.config), twins.gpt2_rename(16)
    params, _ = unifreeze.transfer(module, shapes, rename=rename)
    twins.assert_close(apply(params, twins.TOKENS), twins.logits_of(module), 2e-5)
    module.save_pretrained(tmp_path)
    with pytest.raises(MismatchError, match="layouts="):
        unifreeze.transfer(tmp_path, shapes, rename=rename)


def attention_in(framework):
    """The layer, its self-attention, and its names for the query, key, value and output."""
    x, names = SEQUENCE, ("query", "key", "value", "out")
    if framework == "linen":
        layer = nn.MultiHeadDotProductAttention(2)
        return jax.eval_shape(layer.init, KEY, x), lambda p: jax.jit(layer.apply)(p, x), names
    if framework == "nnx":
        layer = nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0)))
        return layer, nnx.jit(lambda layer: layer(x)), names
    names = ("query", "key", "value", "output")
    biases = {f"use_{name}_bias": True for name in names}
    layer = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, 2, 8, key=KEY, **biases)
    return layer, eqx.filter_jit(lambda layer: layer(x, x, x)), [f"{n}_proj" for n in names]


@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])
def test_the_attention_of_torch_is_split_and_joined(framework, tmp_path):
    module, x = twins.randomized(torch.nn.MultiheadAttention(8, 2)), torch.tensor(SEQUENCE)
    target, apply, (query, key, value, out) = attention_in(framework)
    rename = {
        "in_proj_*[:8]": f"{query}.*",
        "in_proj_*[8:16]": f"{key}.*",
        "in_proj_*[16:]": f"{value}.*",
        "out_proj": out,
    }
    params, _ = unifreeze.transfer(module, target, rename=rename)
    twins.assert_close(apply(params), module(x, x, x)[0], 2e-6)

    fresh = torch.nn.MultiheadAttention(8, 2)
    back, _ = unifreeze.transfer(params, fresh, rename={new: old for old, new in rename.items()})
    twins.assert_same_bits(back.state_dict(), module.state_dict())
    unifreeze.export(tmp_path, params, fresh, rename=rename)
    twins.assert_same_bits(twins.tensors_in(tmp_path), module.state_dict())


def lstm_in(framework):
    """The cell, one step of it, and the entries of `rename` that fill it."""
    if framework == "equinox":
        rename = {"weight_*_l0": "weight_*", "bias_ih_l0": "bias", "bias_hh_l0": "bias"}
        cell = eqx.filter_eval_shape(eqx.nn.LSTMCell, 8, 8, key=KEY)
        return cell, lambda cell, carry, x: ((new := cell(x, carry)), new[0]), rename
    rename = {}
    for i, gate in enumerate("ifgo"):
        rows = f"[{8 * i}:{8 * i + 8}]"
        rename |= {f"weight_{side}h_l0{rows}": f"{side}{gate}.weight" for side in "ih"}
        rename |= {f"bias_{side}h_l0{rows}": f"h{gate}.bias" for side in "ih"}
    cell = nn.LSTMCell(8)
    return jax.eval_shape(cell.init, KEY, tuple(SEQUENCE[:2]), SEQUENCE[0]), cell.apply, rename


@pytest.mark.parametrize("framework", ["linen", "equinox"])
def test_the_two_biases_of_an_lstm_add_up(framework, tmp_path):
    module, x = twins.randomized(torch.nn.LSTM(8, 8)), torch.tensor(SEQUENCE)
    target, step, rename = lstm_in(framework)
    with pytest.raises(SpecError, match="convert="):
        unifreeze.transfer(module, target, rename=rename)
    params, _ = unifreeze.transfer(module, target, rename=rename, convert={"**.bias": np.add})
    start = (np.zeros(8, np.float32),) * 2
    _, outputs = jax.lax.scan(lambda carry, x: step(params, carry, x), start, SEQUENCE)
    twins.assert_close(outputs, module(x)[0], 1e-6)

    fresh = torch.nn.LSTM(8, 8)
    unifreeze.export(tmp_path, params, fresh, rename=rename, convert={"bias_hh_l0": np.zeros_like})
    fresh.load_state_dict(twins.tensors_in(tmp_path))
    folded = {"bias_ih_l0": module.bias_ih_l0 + module.bias_hh_l0, "bias_hh_l0": torch.zeros(32)}
    twins.assert_same_bits(fresh.state_dict(), module.state_dict() | folded)
    twins.assert_close(outputs, fresh(x)[0], 1e-6)


@pytest.fixture(
    scope="module",
    params=[(2, 4, 24), (3, 3, 8)],
    ids=["all sizes differ", "as many layers as experts, and square fused experts"],
)
def mixtral(request):
    sizes = ("num_hidden_layers", "num_local_experts", "intermediate_size")
    module = twins.small("mixtral", **dict(zip(sizes, request.param, strict=True)))
    return module, twins.decoder_shapes(module.config), twins.decoder(module.config)


def test_the_fused_experts_of_a_mixtral_are_stacked_and_fused_again(mixtral, tmp_path):
    module, shapes, logits = mixtral
    config = module.config
    arguments = {"rename": twins.mixtral_rename("module", config.intermediate_size)}
    if config.hidden_size == 2 * config.intermediate_size:
        arguments["layouts"] = {"**.experts": "transposed"}
    params, report = unifreeze.transfer(module, shapes, **arguments)
    assert report.unused == ()
    twins.assert_close(logits(params), twins.logits_of(module), 3e-5)

    unifreeze.export(tmp_path, params, copy.deepcopy(module).to("meta"), **arguments)
    twins.assert_same_bits(twins.tensors_in(tmp_path), module.state_dict())
    config.save_pretrained(tmp_path)
    twins.assert_same_bits(twins.load(tmp_path).state_dict(), module.state_dict())


def test_the_listed_experts_of_a_mixtral_are_stacked_and_listed_again(mixtral, tmp_path):
    module, shapes, logits = mixtral
    saved, exported = tmp_path / "saved", tmp_path / "exported"
    module.save_pretrained(saved, max_shard_size="8KB")
    assert len(list(saved.glob("*.safetensors"))) > 3
    rename = twins.mixtral_rename("folder", module.config.intermediate_size)
    params, report = unifreeze.transfer(saved, shapes, rename=rename)
    assert report.unused == ()
    twins.assert_close(logits(params), twins.logits_of(module), 3e-5)

    unifreeze.export(exported, params, saved, rename=rename)
    twins.assert_same_checkpoints(exported, saved)
    twins.assert_same_bits(twins.load(exported).state_dict(), module.state_dict())


CHOSEN = (0, 3, 1)


@pytest.fixture(scope="module")
def teacher():
    """A Llama of five layers, and its logits with only the chosen ones, in that order."""
    module = twins.small("llama", num_hidden_layers=5, use_cache=False)
    cut = copy.deepcopy(module)
    cut.model.layers = torch.nn.ModuleList(cut.model.layers[i] for i in CHOSEN)
    return module, twins.logits_of(cut)


def test_a_student_in_torch(teacher):
    module, expected = teacher
    rename = {"model.layers.3": "model.layers.1", "model.layers.1": "model.layers.2"}
    student, _ = unifreeze.transfer(
        module, twins.small("llama", num_hidden_layers=3), rename=rename
    )
    twins.assert_close(twins.logits_of(student), expected, 1e-6)


@pytest.mark.parametrize("stacked", [True, False], ids=["stacked", "listed"])
def test_a_student_in_jax(teacher, stacked):
    module, expected = teacher
    config, names = module.config, twins.LLAMA | twins.HEAD
    shapes, logits = twins.decoder_shapes(config, stacked=stacked, depth=3), twins.decoder(config)
    rename = {
        old.replace("layers.*", f"layers.{theirs}"): new.replace("blocks.*", f"blocks.{ours}")
        for old, new in names.items()
        for ours, theirs in enumerate(CHOSEN)
    }
    student, report = unifreeze.transfer(module, shapes, rename=rename)
    assert {path.split(".")[2] for path in report.unused} == {"2", "4"}
    twins.assert_close(logits(student), expected, 3e-5)

    scanned, _ = unifreeze.transfer(module, twins.decoder_shapes(config), rename=names)
    rename = {"blocks.3": "blocks.1", "blocks.1": "blocks.2"}
    student, _ = unifreeze.transfer(scanned, shapes, rename=rename)
    twins.assert_close(logits(student), expected, 3e-5)


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(16, (4, 4), 4, name="patches")(images).reshape(1, -1, 16)
        x = jnp.concatenate([self.param("cls_token", nn.initializers.zeros, (1, 1, 16)), x], 1)
        x += self.param("positions", nn.initializers.zeros, x.shape)
        for i in range(2):
            x = twins.Block(2, 24, 1e-12, approximate=False, name=f"blocks_{i}")(x)
        return nn.LayerNorm(1e-12, name="layernorm")(x)


VIT = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "positions",
    "embeddings.patch_embeddings.projection": "patches",
    "encoder.layer.*.layernorm_before": "blocks.*.ln_1",
    "encoder.layer.*.attention.attention": "blocks.*.attn",
    "encoder.layer.*.attention.output.dense": "blocks.*.attn.out",
    "encoder.layer.*.layernorm_after": "blocks.*.ln_2",
    "encoder.layer.*.intermediate.dense": "blocks.*.up",
    "encoder.layer.*.output.dense": "blocks.*.down",
}


def interpolated(module, pixels):
    tokens = torch.zeros(
        1, (pixels // module.config.patch_size) ** 2 + 1, module.config.hidden_size
    )
    return module.embeddings.interpolate_pos_encoding(tokens, pixels, pixels)


def test_a_vit_at_a_higher_resolution(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "image_size": 16, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    module = twins.randomized(transformers.ViTModel(config, add_pooling_layer=False))
    module.save_pretrained(tmp_path)
    images = np.random.default_rng(0).standard_normal((1, 28, 28, 3), np.float32)
    shapes = jax.eval_shape(ViT().init, KEY, images)
    with pytest.raises(MismatchError, match="resize=") as error:
        unifreeze.transfer(tmp_path, shapes, rename=VIT)
    assert "grow=" not in str(error.value)

    params, report = unifreeze.transfer(tmp_path, shapes, rename=VIT, resize="positions")
    assert (report.resized, report.unused) == (("positions",), ())
    twins.assert_close(params["params"]["positions"], interpolated(module, 28), 2e-6)
    theirs = module(torch.tensor(images).permute(0, 3, 1, 2), interpolate_pos_encoding=True)
    twins.assert_close(jax.jit(ViT().apply)(params, images), theirs.last_hidden_state, 2e-5)


@pytest.mark.pretrained
@pytest.mark.parametrize("pixels", [224, 644])
def test_the_position_table_of_dinov2_at_other_resolutions(pixels):
    folder = twins.download("facebook/dinov2-small")
    expected = interpolated(transformers.AutoModel.from_pretrained(folder), pixels)
    shapes = {"positions": jax.ShapeDtypeStruct(tuple(expected.shape), np.float32)}
    rename = {"embeddings.position_embeddings": "positions"}
    params, _ = unifreeze.transfer(folder, shapes, rename=rename, resize="positions")
    twins.assert_close(params["positions"], expected, 5e-6)


def test_the_adapters_of_peft_are_merged_or_give_a_warning():
    plain = twins.small("llama")
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"])
    adapted = twins.randomized(peft.get_peft_model(twins.small("llama"), config))
    rename = {"**.base_layer": "**"}
    with pytest.warns(SpecWarning, match=r"(?s)adapters.*convert=.*lora_A"):
        bare, _ = unifreeze.transfer(adapted, plain, rename=rename)
    with adapted.disable_adapter():
        twins.assert_close(twins.logits_of(bare), twins.logits_of(adapted), 1e-6)

    rename |= {"**.lora_A.default": "**", "**.lora_B.default": "**"}
    convert = {"**.{q_proj,down_proj}": lambda weight, a, b: weight + 3 * b @ a}
    merged, report = unifreeze.transfer(adapted, plain, rename=rename, convert=convert)
    assert report.unused == ()
    twins.assert_close(twins.logits_of(merged), twins.logits_of(adapted), 3e-5)
