"""Inferred renames between other people's models, checked by values that name each array."""

import ast
import functools
import itertools
import re
import zlib

import jax
import numpy as np
import pytest
import real_trees
from real_trees.names import NAMES, shared_name

import unifreeze
from unifreeze import MismatchError, infer_rename, port, transfer

NARROW = {
    "res": {64: 4, 128: 8, 256: 16, 512: 32, 1000: 10},
    "vit": {768: 24, 2304: 72, 3072: 40, 64: 2, 16: 2, 197: 5, 1000: 10},
}
OWN_NAMES = {
    r"\.(kernel|w|scale|gamma)$": ".weight",
    r"\.(offset|b|beta)$": ".bias",
    r"\.(running_mean|mean_ema\.average)$": ".mean",
    r"\.(running_var|var_ema\.average)$": ".var",
}
UNSHARED = re.compile(r"num_batches|counter|hidden|position_ids")
PAIRS = [(a, b) for a, b in itertools.permutations(NAMES, 2) if a[:3] == b[:3]]
HINTS = {"resnet18_linen": 1, "vit_equinox": 3}
NORMS = {
    ("vit_equinox", "vit_nnx"): {"**.prenorm": "**.norm1"},
    ("vit_nnx", "vit_equinox"): {"**.norm1": "**.prenorm"},
}


@functools.cache
def marked(name):
    """The model, made narrow, with each array full of a number that stands for its shared name."""
    root = {}
    for keys, lengths, dtype in real_trees.MODELS[name]["leaves"]:
        is_collection = keys[0] in ("params", "Param", "state", "batch_stats")
        path = ".".join(map(str, keys[is_collection:])).replace("/~/", ".").replace("/", ".")
        if keys[0].startswith("Rng") or path[0].isdigit():
            continue  # Equinox's bare state has no names.
        for pattern, common in OWN_NAMES.items():
            path = re.sub(pattern, common, path)
        path = shared_name(name, path)
        parts = [path.replace("#", str(k)) for k in range(12)] if "#" in path else [path]
        if "qkv" in path:
            parts = [path.replace("qkv", third) for third in ("query", "key", "value")]
        lengths = [NARROW[name[:3]].get(n, n) for n in lengths]
        marks = [0 if UNSHARED.search(x) else 1 + zlib.crc32(x.encode()) % 2**20 for x in parts]
        value = np.repeat(marks, np.prod(lengths, dtype=int) // len(parts)).reshape(lengths)
        node = root
        for key in ["params" if keys[0] == "Param" else keys[0], *keys[1:]][:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = value.astype(dtype)
    return root


def parameters_of(model):
    if "params" in model:
        return {"params": model["params"]}
    return {key: x for key, x in model.items() if not re.search("running|num_batches", key)}


def with_hints(source, target, **more):
    """The hints that the error shows, if there is one, and the dict that they lead to."""
    try:
        return {}, infer_rename(source, target)
    except MismatchError as error:
        hints = ast.literal_eval(str(error).rpartition("rename=")[2])
    return hints | more, infer_rename(source, target, rename=hints | more)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
@pytest.mark.filterwarnings("ignore:.*vision_position_ids")
def test_every_array_reaches_its_place(ours, theirs):
    source, expected = marked(ours), marked(theirs)
    if ours == "resnet18_equinox":
        expected = parameters_of(expected)
    blank = jax.tree.map(np.zeros_like, expected)
    norms = NORMS.get((ours, theirs), {})
    hints, rename = with_hints(source, blank, **norms)
    assert len(hints) == HINTS.get(ours, 0) + HINTS.get(theirs, 0) + len(norms)
    assert len(rename) <= (37 if ours.startswith("res") else 15)
    reset = "**.vision_position_ids" if theirs == "vit_nnx" else None
    loaded = jax.tree.leaves(transfer(source, blank, rename=rename, reset=reset)[0])
    for (path, wanted), found in zip(jax.tree.leaves_with_path(expected), loaded, strict=True):
        assert not wanted.any() or (found == wanted).all(), path
    spec = "train @blocks[-2:], @head"
    assert str(port(spec, source, marked(theirs), rename=rename)) == spec


def test_the_vit_of_transformers_5_into_its_flax_one():
    source, target = real_trees.tree("vit_torch"), real_trees.tree("vit_linen")
    assert infer_rename(source, target) == {
        "vit.layers": "vit.encoder.layer",
        "vit.layers.*.attention.q_proj": "vit.encoder.layer.*.attention.attention.query",
        "vit.layers.*.attention.k_proj": "vit.encoder.layer.*.attention.attention.key",
        "vit.layers.*.attention.v_proj": "vit.encoder.layer.*.attention.attention.value",
        "vit.layers.*.attention.o_proj": "vit.encoder.layer.*.attention.output.dense",
        "vit.layers.*.mlp.fc1": "vit.encoder.layer.*.intermediate.dense",
        "vit.layers.*.mlp.fc2": "vit.encoder.layer.*.output.dense",
    }


def test_port_follows_the_dict_into_a_fused_layer():
    source, target = marked("vit_torch"), marked("vit_equinox")
    rename = with_hints(source, target)[1]
    assert infer_rename(source, target, rename=rename) == rename
    ported = port("train vit.layers[3].**.k_proj", source, target, rename=rename)
    expected = "train @blocks[3].attn.qkv.*[24:48]"
    assert unifreeze.plan(target, ported).trained == unifreeze.plan(target, expected).trained


@pytest.mark.parametrize(
    ("source", "target"), [("resnet18_torch", "vit_linen"), ("t5_linen", "resnet18_haiku")]
)
def test_other_architectures_are_refused(source, target):
    with pytest.raises(MismatchError):
        infer_rename(real_trees.tree(source), real_trees.tree(target))
