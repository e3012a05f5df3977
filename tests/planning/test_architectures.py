"""Roles and kinds on the ways in which model zoos arrange their layers."""

import numpy as np
import pytest

import unifreeze
from unifreeze import SpecError


def conv(path, width=4):
    return {f"{path}.weight": np.ones((width, 4, 3, 3))}


def linear(path, takes=4, gives=4):
    return {f"{path}.weight": np.ones((gives, takes)), f"{path}.bias": np.ones(gives)}


def norm(path):
    return {f"{path}.weight": np.ones(4), f"{path}.bias": np.ones(4)}


def unit(path):
    return conv(f"{path}.0") | norm(f"{path}.1")


def mlp(path):
    return norm(f"{path}.norm") | linear(f"{path}.up") | linear(f"{path}.down")


def inverted(path):
    gate = conv(f"{path}.block.2.fc1") | conv(f"{path}.block.2.fc2")
    return unit(f"{path}.block.0") | unit(f"{path}.block.1") | gate | unit(f"{path}.block.3")


def scaled(path):
    return {f"{path}.layer_scale": np.ones((4, 1, 1))} | mlp(f"{path}.block")


def model(**places):
    """A sequence called `features`, with each sort of part at the places given for it."""
    params = {}
    for make in (conv, norm, unit, mlp, inverted, scaled):
        for place in places.get(make.__name__, "").split():
            params |= make(f"features.{place}")
    return params


@pytest.mark.parametrize(
    ("params", "blocks"),
    [
        # Stages between a stem and downsamplings, as in Swin, ConvNeXt and EfficientNet.
        (model(unit="0 2", mlp="1.0 1.1 3.0 3.1"), "1.0 1.1 3.0 3.1"),
        (model(unit="0 2", scaled="1.0 1.1 3.0 3.1"), "1.0 1.1 3.0 3.1"),
        (model(unit="0 3", inverted="1.0 1.1 2.0"), "1.0 1.1 2.0"),
        # The list inside a MobileNet's block is no stage.
        (model(unit="0 3", inverted="1 2"), "1 2"),
        (model(unit="0 1 2"), "0 1 2"),
        # A norm goes with its layer, whichever comes first.
        (model(conv="0 3", norm="1 4"), "{0,1} {3,4}"),
        (model(norm="0 3", conv="1 4"), "{0,1} {3,4}"),
        # The classifier outweighs the convolutions, as in AlexNet.
        (model(conv="0 3") | linear("classifier.1", 900, 900) | linear("classifier.4", 900), "0 3"),
    ],
)
def test_the_blocks_of_a_sequence(params, blocks):
    blocks = blocks.split()
    for i, block in enumerate(blocks):
        expected = unifreeze.mask(params, f"train features.{block}")
        assert unifreeze.mask(params, f"train @blocks[{i}]") == expected
    with pytest.raises(SpecError, match="out of range"):
        unifreeze.plan(params, f"train @blocks[{len(blocks)}]")


def test_attention_heads_are_no_stack_of_blocks():
    weights = {name: {"kernel": np.ones((8, 2, 4))} for name in ("wq", "wk")}
    with pytest.raises(SpecError, match="no run of repeated blocks"):
        unifreeze.plan({"attn": weights} | linear("head"), "train @blocks[-1]")
    assert unifreeze.summary({"layers": weights}, "train @blocks[-1]").trainable == 16


@pytest.mark.parametrize(
    ("others", "head"),
    [
        (
            linear("cls.predictions") | linear("cls.seq_relationship") | linear("pooler.dense"),
            "cls",
        ),
        (linear("dense") | linear("predictions"), "predictions"),
        (conv("conv_head") | linear("classifier"), "classifier"),
        (conv("conv_in") | conv("conv_out"), "conv_out"),
        (linear("fc") | linear("fc2"), None),
        (linear("fc") | linear("out"), None),
        (linear("Dense_0", takes=4, gives=9), "Dense_0"),
        (linear("Dense_0", takes=9, gives=4), None),
    ],
)
def test_the_head(others, head):
    params = mlp("blocks.0") | mlp("blocks.1") | others
    if head is None:
        with pytest.raises(SpecError, match="@head = "):
            unifreeze.plan(params, "train @head")
    else:
        assert unifreeze.mask(params, "train @head") == unifreeze.mask(params, f"train {head}")


def test_kinds_of_arrays_with_unusual_names_and_ranks():
    shapes = {
        "conv": {"pos.weight_g": (1, 1, 3), "pos.weight_v": (4, 2, 3), "pos.bias": (4,)}
        | {"stem.w": (3, 3, 2, 4), "stem.b": (1, 1, 4)},
        "linear": {"kv_einsum.w": (2, 3, 4, 5), "qkv.kernel": (4, 3, 2, 2), "qkv.bias": (3, 2, 2)}
        | {"mlp.w1": (4, 8), "mlp.W_out": (8, 4), "w_unembed": (4, 9)},
        "embedding": {"w_embed": (9, 4)},
        "other": {"mlp.b1": (8,), "mlp.b_out": (4,), "w_avg": (4,), "b_matrix": (4, 4)},
    }
    params = {path: np.ones(shape) for group in shapes.values() for path, shape in group.items()}
    expected = shapes | {"bias": {"pos.bias", "stem.b", "qkv.bias", "mlp.b1", "mlp.b_out"}}
    for role in ("conv", "linear", "embedding", "bias"):
        mask = unifreeze.mask(params, f"train @{role}")
        assert {path for path in mask if mask[path]} == set(expected[role])
