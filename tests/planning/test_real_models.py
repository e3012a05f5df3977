"""Roles and kinds on other people's models. The counts come from hand-written patterns."""

import numpy as np
import pytest
import real_trees

import unifreeze
from unifreeze import SpecError

RESNETS = ["resnet18_haiku", "resnet18_equinox", "resnet18_torch"]
VITS = ["vit_linen", "vit_equinox", "vit_nnx"]
COUNTS = [
    *((name, "train @head", 513_000) for name in RESNETS),
    *((name, "train @blocks[-2:], @head", 8_906_728) for name in RESNETS),
    *((name, "train @bias, @norm", 10_600) for name in RESNETS),
    *((name, "train @blocks[1:3]", 73_984 + 230_144) for name in RESNETS),
    *((name, "train @conv", 11_166_912) for name in RESNETS),
    *((name, "train @head", 769_000) for name in VITS),
    *((name, "train @blocks[-2:], @head", 14_944_744) for name in VITS),
    *((name, "train @bias, @norm", 123_112) for name in VITS),
    *((name, "train @conv", 590_592) for name in VITS),
    *((name, "train @embedding", 197 * 768) for name in VITS),
    ("vit_nnx", "train **.mlp.layers[0]", 12 * 769 * 3072),
    ("gpt2_linen", "train @blocks[-2:]", 14_175_744),
    ("gpt2_linen", "train @embedding", (50_257 + 1_024) * 768),
    ("distilgpt2_torch", "train @embedding", (50_257 + 1_024) * 768),
    ("bert_minilm_equinox", "train @blocks[-2:]", 3_548_928),
    ("t5_linen", "train decoder.@blocks[-2:]", 8_391_680),
    ("t5_linen", "train @bias, @norm", 16_384),
    ("stylegan2_d_linen", "train DiscriminatorBlock[:2]", 2_376_832),
]


@pytest.mark.parametrize(("name", "spec", "count"), COUNTS)
def test_counts(name, spec, count):
    assert unifreeze.summary(real_trees.tree(name), spec).trainable == count


def test_the_generators_noise_stays_fixed_with_a_warning():
    spec = "train mapping*, synthesis_network.SynthesisBlock[:2]"
    with pytest.warns(UserWarning, match="noise_consts"):
        assert unifreeze.summary(real_trees.tree("stylegan2_g_linen"), spec).trainable == 10_497_033


def test_blocks_go_by_number_and_not_by_the_order_of_keys():
    blocks = unifreeze.mask(real_trees.tree("gpt2_linen"), "train @blocks[-2:]")
    blocks = blocks["params"]["transformer"]["h"]
    assert {key for key, block in blocks.items() if block["ln_1"]["scale"]} == {"10", "11"}


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        ("gpt2_linen", "train @head", "tied"),
        ("bert_minilm_equinox", "train @head", "no output layer"),
        ("t5_linen", "train @blocks[-2:]", "'decoder.@blocks' or 'encoder.@blocks'"),
        ("t5_linen", "train @bias", "nothing matches"),
    ],
)
def test_doubt_is_an_error(name, spec, message):
    with pytest.raises(SpecError, match=message):
        unifreeze.plan(real_trees.tree(name), spec)


def tree(*layers):
    """A model with a square linear layer at each path."""
    return {f"{path}.{leaf}": np.ones((4,) * rank) for path in layers for leaf, rank in LINEAR}


LINEAR = (("kernel", 2), ("bias", 1))


def each(pattern, *counts):
    return [
        f"{pattern.format(*numbers)}.{part}"
        for numbers in np.ndindex(counts)
        for part in ("x", "y")
    ]


@pytest.mark.parametrize(
    ("layers", "last"),
    [
        # Stages with something else in them, as in Swin.
        ([*each("layers.{}.blocks.{}", 3, 2), "layers.0.downsample"], "layers.2.blocks.1"),
        (each("blocks.{}.{}", 3, 2), "blocks.2.1"),
        (each("layer{}_{}", 11, 2), "layer10_1"),
        # Repeats inside a block are not stages.
        (each("Block_{}.Attention_{}", 3, 2), "Block_2"),
        (each("Block_{}.ConvBlock_{}", 3, 2), "Block_2"),
        ([*each("layers.{}.experts.{}", 2, 8), "layers.0.gate", "layers.1.gate"], "layers.1"),
        (each("stages.{}.layers.{}.layer.{}", 2, 2, 2), "stages.1.layers.1"),
        # Wrappers, stems and heads are not blocks.
        (each("Encoder_0.Block_{}", 3), "Encoder_0.Block_2"),
        (["layers.0", *each("layers.1{}", 2), "layers.20"], "layers.11"),
        ([*each("blocks.{}", 4), "head.layers.0", "head.layers.1"], "blocks.3"),
        ([*each("blocks.{}", 1), "head"], "blocks.0"),
        (["Dense_0", "Dense_1", "Dense_2"], "Dense_2"),
    ],
)
def test_the_last_block(layers, last):
    params = tree(*layers)
    assert unifreeze.mask(params, "train @blocks[-1]") == unifreeze.mask(params, f"train {last}")


@pytest.mark.parametrize(
    ("others", "head"),
    [
        (["Dense_0"], "Dense_0"),
        (["pooler.dense", "classifier"], "classifier"),
        (["pre_logits", "head"], "head"),
        (["pre_classifier", "classifier"], "classifier"),
        (["head.fc"], "head"),
        (["stem.out", "output"], "output"),
        (["Dense_0", "Dense_1"], None),
        (["pooler.dense"], None),
        (["policy_head", "value_head"], None),
        (["multi_head_attention.query"], None),
    ],
)
def test_the_head(others, head):
    params = tree(*each("Block_{}.fc", 2), *others)
    if head is None:
        with pytest.raises(SpecError, match="@head = "):
            unifreeze.plan(params, "train @head")
    else:
        assert unifreeze.mask(params, "train @head") == unifreeze.mask(params, f"train {head}")
