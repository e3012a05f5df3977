"""Porting between other people's models, checked against a table of their layers' names."""

import functools
import itertools

import jax
import numpy as np
import pytest
import real_trees
from real_trees.names import shared_name

import unifreeze
from unifreeze import SpecError, port

tree = functools.cache(real_trees.tree)


def trained(name, spec):
    """For each shared name and each way of training, how many elements get it."""
    plan, found = unifreeze.plan(tree(name), spec), {}
    for i, (leaf, pieces) in enumerate(zip(plan.view.leaves, plan.pieces, strict=True)):
        pieces = [piece for piece in pieces if piece.label != "frozen"]
        path = shared_name(name, plan.view.path(i)) if pieces else ""
        parts = [path]
        if "#" in path:
            parts = [path.replace("#", str(layer)) for layer in range(12)]
        elif "qkv" in path:
            parts = [path.replace("qkv", third) for third in ("query", "key", "value")]
        for piece in pieces:
            rows = np.zeros(leaf.shape[0], int)
            for first, *others in piece.region.boxes:
                for start, stop in first:
                    rows[start:stop] += np.prod(
                        [sum(b - a for a, b in r) for r in others], dtype=int
                    )
            for part, count in zip(parts, rows.reshape(len(parts), -1).sum(1), strict=True):
                if count and "position_ids" not in part:
                    key = part, piece.label, piece.rate, piece.stage
                    found[key] = found.get(key, 0) + count
    return found


COMMON = [
    "train @blocks[-2:], @head",
    "train @bias, @norm",
    "train @head; train @blocks[-4:] as body lr 0.1 decay 0.8 from 1000; train @blocks[0].@norm",
]
OWN = {
    "resnet18_torch": ["train **.conv1", "freeze bn1, layer2, layer3[0].downsample, **.bn2.bias"],
    "resnet18_equinox": ["train layer4.blocks[1].conv2, bn; train **.downsample.bn as skip"],
    "resnet18_haiku": ["train **.conv_1, block_group_2.*.batchnorm_0, logits.w[:, -10:]"],
    "vit_linen": [
        "train **.attention",
        "train vit.encoder.layer[6:].{intermediate,output}",
        "train **.layernorm_before, **.cls_token; train **.attention.output as out",
    ],
    "vit_nnx": [
        "train encoder.layers[::2].attn",
        "freeze encoder.layers.mlp, encoder.patch_embeddings",
        "train encoder.layers[3].norm2, **.mlp.layers.0.kernel[:, :, :100], encoder.ln_post",
    ],
    "vit_equinox": ["train **.qkv, global_pos_embed.weight[1:]", "train **.mlp.fc2, **.prenorm"],
}
PAIRS = [(a, b) for a, b in itertools.permutations(OWN, 2) if a[:3] == b[:3]]


@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.filterwarnings("ignore:.*vision_position_ids")
def test_every_direction(source, target):
    for spec in COMMON + OWN[source]:
        ported = port(spec, tree(source), tree(target))
        assert trained(target, str(ported)) == trained(source, spec) != {}, (spec, ported)
        assert len(str(ported)) < 130, ported
        assert str(ported).replace("\n", "; ") == spec or spec not in COMMON


def test_a_text_that_compiles_but_means_something_else_is_not_kept():
    ported = port("train **.norm", tree("vit_equinox"), tree("vit_nnx"))
    assert str(ported) == "train encoder.layers.norm2, encoder.ln_post"
    ported = port("train **.conv[1]", tree("resnet18_haiku"), tree("resnet18_torch"))
    assert str(ported) == "train **.conv2"


@pytest.mark.parametrize("separate", ["vit_linen", "vit_nnx"])
def test_fused_attention_asks_for_a_rename(separate):
    fused, spec = "vit_equinox", "train @blocks[-2:].**.{query,value}"
    with pytest.raises(SpecError, match=r"(?s)query\.weight.*qkv\.weight.*\*\*\.qkv\[:768\]"):
        port(spec, tree(separate), tree(fused))
    rename = {"**.query": "**.qkv[:768]", "**.value": "**.qkv[1536:]"}
    ported = port(spec, tree(separate), tree(fused), rename=rename)
    assert trained(fused, ported) == trained(separate, spec)
    with pytest.raises(SpecError, match=r"cuts .*qkv.* does not fuse"):
        port(ported, tree(fused), tree(separate))
    back = port(ported, tree(fused), tree(separate), rename={b: a for a, b in rename.items()})
    assert trained(separate, back) == trained(separate, spec)


def test_one_third_of_a_fused_layer_is_enough_if_the_others_are_alike():
    rename = {"**.key": "**.qkv[768:1536]"}
    ported = port("freeze **.key", tree("vit_linen"), tree("vit_equinox"), rename=rename)
    assert trained("vit_equinox", ported) == trained("vit_linen", "freeze **.key")


def test_columns_become_heads():
    ported = port("train **.query.kernel[:, :128]", tree("vit_linen"), tree("vit_nnx"))
    assert str(ported) == "train encoder.layers.attn.query.weight[:, :, :2]"
    ported = port("train @blocks[0].attn.out.kernel[3]", tree("vit_nnx"), tree("vit_equinox"))
    assert str(ported).endswith("attn.proj.weight[:, 192:256]")


def test_a_constant_that_one_model_stores_as_a_parameter_is_mentioned():
    with pytest.warns(UserWarning, match="only the target has 'encoder.vision_position_ids'"):
        assert str(port("freeze @head", tree("vit_linen"), tree("vit_nnx"))) == "freeze @head"
    with pytest.warns(UserWarning, match="trains 'encoder.vision_position_ids'.* no counterpart"):
        port("train encoder", tree("vit_nnx"), tree("vit_linen"))


def flax_minilm():
    """The tree of `transformers.FlaxBertModel`: the same names in Flax's layout, and a pooler."""

    def convert(name, node):
        if "weight" not in node:
            return {key: convert(key, child) for key, child in node.items()}
        weight, rest = node["weight"], {k: v for k, v in node.items() if k != "weight"}
        if "embeddings" in str(name):
            return {"embedding": weight}
        stored = jax.ShapeDtypeStruct(weight.shape[::-1], weight.dtype)
        return {"scale" if name == "LayerNorm" else "kernel": stored, **rest}

    params = convert("", tree("bert_minilm_equinox")["params"])
    pooler = {"kernel": np.ones((384, 384), np.float32), "bias": np.ones(384, np.float32)}
    return {**params, "pooler": {"dense": pooler}}


def test_the_two_minilms():
    equinox, flax = tree("bert_minilm_equinox"), flax_minilm()
    spec = (
        "train encoder.layer[-2:] decay 0.5; train **.word_embeddings.weight[-16:]\n"
        "train encoder.layer[0].attention.self.query.weight[:32] as head0 from 2"
    )
    with pytest.warns(UserWarning, match=r"only the target has 'pooler\.dense\.bias'.* frozen"):
        ported = port(spec, equinox, flax)
    assert str(ported).splitlines() == [
        "train encoder.layer[-2:] decay 0.5",
        "train **.word_embeddings.weight[-16:]",
        "train encoder.layer[0].attention.self.query.weight[:, :32] as head0 from 2",
    ]
    assert unifreeze.summary(flax, ported).trainable == 3_548_928 + 16 * 384 + 32 * 384
    back = port(ported, flax, equinox)
    assert back == unifreeze.Spec.parse(spec)
    assert unifreeze.summary(equinox, back).trainable == 3_548_928 + 16 * 384 + 32 * 384


@pytest.mark.parametrize(
    ("source", "target"),
    [("resnet18_torch", "vit_linen"), ("gpt2_linen", "distilgpt2_torch"), ("t5_linen", "vit_nnx")],
)
def test_other_architectures_are_refused(source, target):
    with pytest.raises(SpecError, match="not the same architecture"):
        port("train @norm", tree(source), tree(target))
