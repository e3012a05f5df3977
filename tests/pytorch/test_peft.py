"""Adapters cross to PEFT and back, and train as they do there."""

import copy
import functools
import json
import warnings

import jax
import numpy as np
import pytest

import unifreeze

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
twins = pytest.importorskip("pytorch.twins")
pytestmark = pytest.mark.torch

KEY = jax.random.key(0)


def moved(halves):
    """The halves as after training, with no factor at zero."""
    rng = np.random.default_rng(0)

    def nudge(x):
        return np.asarray(x) + rng.normal(0, 0.1, x.shape).astype(x.dtype)

    return jax.tree.map(nudge, halves[0]), halves[1]


def loaded(module, folder, **options):
    with warnings.catch_warnings(action="error"):
        return peft.PeftModel.from_pretrained(copy.deepcopy(module), folder, **options)


def config_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@functools.cache
def llama(tied=False, stacked=True):
    """The module, its twin's parameters, the rename between them, and the twin's logits."""
    module = twins.small("llama", tie_word_embeddings=tied, num_hidden_layers=3)
    rename = twins.LLAMA if tied else twins.LLAMA | twins.HEAD
    shapes = twins.decoder_shapes(module.config, stacked=stacked)
    params, _ = unifreeze.transfer(module, shapes, rename=rename)
    return module, params, rename, twins.decoder(module.config)


@pytest.mark.parametrize("form", ["module", "folder"])
@pytest.mark.parametrize(
    ("spec", "tied", "stacked"),
    [
        ("train blocks.attn.{q,v} lora 2 alpha 6", False, True),
        ("train blocks[1:].mlp lora 2; train blocks[2].mlp.up, head lora 3 alpha 1.5", False, True),
        ("train blocks[0] lora 2; train blocks[2], norm, head", False, True),
        ("train embed, blocks.*.attn.o lora 2; train blocks[1].mlp.up.kernel[:3]", False, False),
        ("train embed lora 3 alpha 2; train blocks.attn.k lora 2", True, True),
        ("train embed; train blocks.attn.k lora 2", True, True),
        ("train embed.embedding[[2, 5, 31]]; train blocks.attn.k lora 2", True, True),
    ],
)
def test_peft_gives_the_logits_of_a_tuned_llama(tmp_path, spec, tied, stacked, form):
    module, params, rename, logits = llama(tied, stacked)
    halves, like = moved(unifreeze.partition(params, spec, key=KEY)), module
    if form == "folder":
        module.save_pretrained(like := tmp_path / "base")
    unifreeze.export_peft(tmp_path / "out", halves, like, rename=rename)
    ours = logits(unifreeze.combine(*halves))
    twins.assert_close(ours, twins.logits_of(loaded(module, tmp_path / "out")), 2e-5)
    assert np.abs(ours - logits(params)).max() > 0.01
