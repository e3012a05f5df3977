"""Tuned models go back to PyTorch, which loads them and computes the same."""

import copy
import filecmp
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo

import unifreeze
from unifreeze.cli.main import main

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
twins = pytest.importorskip("pytorch.twins")
in_torch = pytest.importorskip("zoo.in_torch")
pytestmark = pytest.mark.torch


def tune(params, spec, logits):
    """The halves after two steps on `TOKENS`, with what trains in float32."""
    trainable, frozen = unifreeze.partition(params, spec, master=jnp.float32)
    tx = unifreeze.optimizer(params, spec, optax.adam(1e-3))

    @unifreeze.on_parts
    def loss(params):
        guesses, labels = logits(params)[:, :-1], twins.TOKENS[:, 1:]
        return optax.softmax_cross_entropy_with_integer_labels(guesses, labels).mean()

    @jax.jit
    def step(trainable, state, frozen):
        value, grads = jax.value_and_grad(loss)(trainable, frozen)
        updates, state = tx.update(grads, state, trainable)
        return value, optax.apply_updates(trainable, updates), state

    first, trainable, state = step(trainable, jax.jit(tx.init)(trainable), frozen)
    second, trainable, _ = step(trainable, state, frozen)
    assert second < first
    return trainable, frozen


def nudged(params, spec):
    trainable, frozen = unifreeze.partition(params, spec)
    return jax.tree.map(lambda x: np.asarray(x) * np.float32(1.25), trainable), frozen


def export_by_command(base, delta, out, rename, *options):
    renames = [f"--rename={old}={new}" for old, new in rename.items()]
    assert main(["export", str(base), str(delta), str(out), *renames, *options]) == 0


def assert_same_bytes(first, second):
    names = sorted(file.name for file in first.iterdir())
    assert names == sorted(file.name for file in second.iterdir())
    assert filecmp.cmpfiles(first, second, names, shallow=False)[0] == names


SPEC = "train blocks[-2:], embed.weight[:32]"


@pytest.fixture(scope="module")
def smollm2():
    return twins.download("HuggingFaceTB/SmolLM2-135M")


@pytest.fixture(scope="module")
def config(smollm2):
    return transformers.AutoConfig.from_pretrained(smollm2)


@pytest.fixture(scope="module")
def halves(smollm2, config):
    shapes = twins.decoder_shapes(config, jnp.bfloat16)
    params, report = unifreeze.transfer(smollm2, shapes, rename=twins.LLAMA)
    assert report.unused == ()
    return tune(params, SPEC, twins.decoder(config))


@pytest.fixture(scope="module")
def exported(smollm2, halves, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2") / "new"
    unifreeze.export(folder, halves, smollm2, rename=twins.LLAMA)
    return folder


@pytest.mark.pretrained
def test_transformers_gives_the_logits_of_a_tuned_smollm2(smollm2, config, halves, exported):
    """Both compute in float32, from a master copy that is rounded to bfloat16."""
    ours = jax.jit(unifreeze.on_parts(twins.decoder(config)))(*halves)
    twins.assert_close(ours, twins.logits_of(twins.load(exported)), 1e-3)
    assert np.abs(ours - twins.logits_of(twins.load(smollm2))).max() > 1


@pytest.mark.pretrained
def test_what_trained_is_rounded_once_and_the_rest_is_untouched(smollm2, halves, exported):
    def rounded(master):
        assert master.dtype == np.float32 and (master.astype(jnp.bfloat16) != master).any()
        return torch.tensor(master).bfloat16()

    trainable = jax.tree.map(np.asarray, halves[0])
    blocks, expected = trainable["blocks"], twins.tensors_in(smollm2)
    table = expected["model.embed_tokens.weight"]
    [rows] = jax.tree.leaves(trainable["embed"])
    expected["model.embed_tokens.weight"] = torch.cat([rounded(rows), table[32:]])
    layers = {"input_layernorm": blocks["norm1"], "post_attention_layernorm": blocks["norm2"]}
    layers |= {f"self_attn.{name}_proj": layer for name, layer in blocks["attn"].items()}
    layers |= {f"mlp.{name}_proj": layer for name, layer in blocks["mlp"].items()}
    for name, layer in layers.items():
        [stack] = jax.tree.leaves(layer)
        for i, master in zip((28, 29), stack, strict=True):
            expected[f"model.layers.{i}.{name}.weight"] = rounded(master.T.copy())
    twins.assert_same_bits(twins.tensors_in(exported), expected)


@pytest.mark.pretrained
def test_a_copy_of_the_hub_folder_gets_the_same_bytes(smollm2, halves, exported, tmp_path):
    own = shutil.copytree(smollm2, tmp_path / "copy")
    unifreeze.export(own, halves, smollm2, rename=twins.LLAMA)
    assert_same_bytes(own, exported)


@pytest.mark.pretrained
def test_the_command_writes_the_same_bytes(smollm2, halves, exported, tmp_path):
    unifreeze.save(tmp_path / "delta.safetensors", halves, SPEC)
    export_by_command(smollm2, tmp_path / "delta.safetensors", tmp_path / "out", twins.LLAMA)
    assert_same_bytes(tmp_path / "out", exported)


def test_a_float32_model_is_rounded_to_the_shards_of_a_bfloat16_base(tmp_path):
    base, exported, delta = tmp_path / "base", tmp_path / "exported", tmp_path / "delta.safetensors"
    module = twins.small("llama").bfloat16()
    module.save_pretrained(base, max_shard_size="3KB")
    rename, spec = twins.LLAMA | twins.HEAD, "train blocks[-1:], head"
    params, _ = unifreeze.transfer(base, twins.decoder_shapes(module.config), rename=rename)
    logits = twins.decoder(module.config)
    tuned = unifreeze.combine(*nudged(params, spec))
    unifreeze.export(exported, tuned, base, rename=rename)

    theirs = twins.logits_of(twins.load(exported))
    rounded = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16).astype(np.float32), tuned)
    twins.assert_close(logits(rounded), theirs, 3e-5)
    assert np.abs(logits(tuned) - theirs).max() > 1e-3

    unifreeze.save(delta, tuned, spec)
    export_by_command(base, delta, tmp_path / "out", rename)
    assert_same_bytes(tmp_path / "out", exported)


def test_the_command_joins_one_tuned_layer_with_its_frozen_neighbours(tmp_path):
    base, exported, delta = tmp_path / "base", tmp_path / "exported", tmp_path / "delta.safetensors"
    module = twins.small("gpt2", bos_token_id=0, eos_token_id=0)
    module.save_pretrained(base)
    (shapes, apply), rename = twins.gpt2(module.config), twins.gpt2_rename(16)
    arguments, spec = {"rename": rename, "layouts": {"**.attn": "same"}}, "train h_1.attn.{key,out}"
    halves = nudged(unifreeze.transfer(base, shapes, **arguments)[0], spec)
    unifreeze.export(exported, halves, base, **arguments)
    ours = apply(unifreeze.combine(*halves), twins.TOKENS)
    twins.assert_close(ours, twins.logits_of(twins.load(exported)), 2e-5)
    assert np.abs(ours - twins.logits_of(module)).max() > 0.1

    unifreeze.save(delta, halves, spec)
    export_by_command(base, delta, tmp_path / "out", rename, "--layout=**.attn=same", "--strict")
    assert_same_bytes(tmp_path / "out", exported)


def test_the_command_puts_one_tuned_expert_into_its_shard(tmp_path):
    base, delta = tmp_path / "base", tmp_path / "delta.safetensors"
    module = twins.small("mixtral", num_hidden_layers=3, num_local_experts=3, intermediate_size=8)
    module.save_pretrained(base, max_shard_size="8KB")
    rename, spec = twins.mixtral_rename("folder", 8), "train blocks.mlp.experts.*.weight[2, 1, :]"
    params, _ = unifreeze.transfer(base, twins.decoder_shapes(module.config), rename=rename)
    unifreeze.save(delta, nudged(params, spec), spec, base=params)
    export_by_command(base, delta, tmp_path / "out", rename)

    expected = module.state_dict()
    for name in ("gate_up_proj", "down_proj"):
        expected[f"model.layers.2.mlp.experts.{name}"][1] *= 1.25
    twins.assert_same_bits(twins.load(tmp_path / "out").state_dict(), expected)


def test_a_copy_that_links_into_a_cache_leaves_the_cache_alone(tmp_path):
    cache, own = tmp_path / "cache", tmp_path / "own"
    module = twins.small("llama")
    module.save_pretrained(cache)
    before = shutil.copytree(cache, tmp_path / "before")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in cache.iterdir():
        (snapshot / file.name).symlink_to(file)
    shutil.copytree(snapshot, own, symlinks=True)

    rename = twins.LLAMA | twins.HEAD
    params, _ = unifreeze.transfer(snapshot, twins.decoder_shapes(module.config), rename=rename)
    unifreeze.export(own, nudged(params, "train head"), snapshot, rename=rename)
    assert_same_bytes(cache, before)
    expected = module.state_dict() | {"lm_head.weight": module.lm_head.weight * 1.25}
    twins.assert_same_bits(twins.load(own).state_dict(), expected)


@pytest.mark.parametrize("framework", ["haiku", "equinox"])
def test_running_statistics_go_back_as_inference_reads_them(framework, tmp_path):
    module, twin = in_torch.build("convnet"), zoo.build("convnet", framework, seed=1)
    images = twin.batch[0]
    params, _ = unifreeze.transfer(module, twin.params)
    unifreeze.export(tmp_path / "same", params, module)
    twins.assert_same_bits(twins.tensors_in(tmp_path / "same"), module.state_dict())

    _, advanced = eqx.filter_jit(twin.train_loss)(params, twin.batch)
    unifreeze.export(tmp_path / "advanced", advanced, module)
    back = copy.deepcopy(module)
    back.load_state_dict(twins.tensors_in(tmp_path / "advanced"))
    twins.assert_close(eqx.filter_jit(twin.logits)(advanced, images), back(images), 5e-6)
    assert (back(images) - module(images)).abs().max() > 1e-3


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_as_like_gives_what_save_pretrained_writes(device, tmp_path):
    """That is one copy of a tied table, and no buffer that is not persistent."""
    saved, exported = tmp_path / "saved", tmp_path / "exported"
    module = twins.small("llama", tie_word_embeddings=True)
    assert dict(module.named_buffers()).keys() - module.state_dict().keys()
    module.save_pretrained(saved)
    params, _ = unifreeze.transfer(module, twins.decoder_shapes(module.config), rename=twins.LLAMA)
    with torch.device(device):
        like = type(module)(module.config)
    unifreeze.export(exported, params, like, rename=twins.LLAMA)
    twins.assert_same_bits(twins.tensors_in(exported), twins.tensors_in(saved))
    unifreeze.export(tmp_path / "of_dict", params, dict(module.state_dict()), rename=twins.LLAMA)
    assert twins.tensors_in(tmp_path / "of_dict").keys() == twins.tensors_in(saved).keys()

    module.config.save_pretrained(exported)
    loaded = twins.load(exported)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    twins.assert_close(twins.logits_of(loaded), twins.logits_of(module), 1e-6)


def test_the_command_rounds_to_the_base_as_export_does(tmp_path):
    base, delta = tmp_path / "base", tmp_path / "delta.safetensors"
    module, rename = twins.small("llama").bfloat16(), twins.LLAMA | twins.HEAD
    module.save_pretrained(base)
    params, _ = unifreeze.transfer(base, twins.decoder_shapes(module.config), rename=rename)
    unifreeze.save(delta, tuned := nudged(params, "train head"), "train head")
    export_by_command(base, delta, tmp_path / "out", rename, "--strict")
    unifreeze.export(tmp_path / "own", tuned, base, rename=rename)
    out, own, old = (
        (tmp_path / x / "model.safetensors").read_bytes() for x in ("out", "own", "base")
    )
    assert out == own != old
