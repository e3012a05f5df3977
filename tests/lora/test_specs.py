"""What a `lora` rule says, which arrays it takes, and how their axes are read."""

import jax
import numpy as np
import pytest
from lora.by_hand import KEY

import unifreeze
from unifreeze import Spec, SpecError


def shapes(tree):
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x, np.float32), tree, is_leaf=lambda x: type(x) is tuple
    )


def factors(tree, spec="train ** lora 2"):
    return [x.shape for x in jax.tree.leaves(unifreeze.partition(shapes(tree), spec)[0])]


LAYERS = {"norm": {"scale": (4, 8)}, "mlp": {"kernel": (4, 8, 8), "bias": (4, 8)}}
MODEL = shapes({"embed": {"embedding": (20, 8)}, "layers": LAYERS})


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("train a lora 8", "train a lora 8"),
        ("train a LoRA 8 Alpha 8.0", "train a lora 8"),
        ("train a as b\talpha 0.5 lora 4 from 3", "train a lora 4 alpha 0.5 as b from 3"),
        ("train a lora 4 alpha 16 inputs [ 1,0 ]", "train a lora 4 alpha 16 inputs [1, 0]"),
        ("train lora, alpha except inputs as lora", "train lora, alpha except inputs as lora"),
    ],
)
def test_it_prints_as_it_parses(written, printed):
    assert str(Spec(written)) == printed
    assert Spec(printed) == Spec(written)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train a lora", "expected a number"),
        ("train a lora 0", "whole number from 1"),
        ("train a lora 2.5", "whole number from 1"),
        ("train a alpha 2", "goes with 'lora RANK'"),
        ("train a lora 2 alpha 0", "above 0"),
        ("train a lora 2 lora 2", "given twice"),
        ("train a lora 2 inputs 0", "list of different axes"),
        ("train a lora 2 inputs [0, 0]", "list of different axes"),
        ("set a lora 2", "'set' takes"),
        ("freeze a lora 2 lr 3", "only a 'train' rule"),
    ],
)
def test_bad_syntax(text, message):
    with pytest.raises(unifreeze.SpecSyntaxError, match=message):
        Spec(text)


def test_biases_and_norms_keep_their_earlier_rule():
    assert unifreeze.summary(MODEL, "train layers lora 2").trainable == 4 * 32
    assert unifreeze.summary(MODEL, "train layers; train layers lora 2").trainable == 4 * (32 + 16)


def test_a_waiting_rule_freezes_only_its_matrices():
    spec = Spec("train layers; train layers lora 2 from 5")
    for step, count in (0, 4 * 16), (5, 4 * 48):
        assert unifreeze.summary(MODEL, str(spec.at(step))).trainable == count
        assert unifreeze.summary(MODEL, unifreeze.plan(MODEL, spec).at(step)).trainable == count


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("train embed.weight[:4] lora 2", r"only 'embed.weight\[0:4\]'"),
        ("train embed lora 2; train embed.weight[-2:]", r"only 'embed.weight\[0:18\]'"),
        ("train layers.mlp.weight[:, :2] lora 2", "adapts whole matrices"),
        ("train embed, @norm lora 2", "'@norm' matches no weight"),
        ("train embed lora 2 inputs [0, 1]", "leave at least one"),
    ],
)
def test_what_cannot_be_adapted(spec, message):
    with pytest.raises(SpecError, match=message):
        unifreeze.plan(MODEL, spec)


def test_an_array_of_no_kind_must_be_named():
    model = {"mixer": {"A_log": (8, 4), "dense": {"kernel": (8, 8)}}}
    with pytest.warns(unifreeze.SpecWarning, match="leaves out 'mixer.A_log'"):
        assert factors(model) == [(8, 2), (2, 8)]
    assert factors(model, "train ** except **.A_log lora 2") == [(8, 2), (2, 8)]
    assert factors(model, "train mixer.A_log lora 2") == [(8, 2), (2, 4)]
    frozen = unifreeze.partition(shapes(model), "freeze **", bits=8)[1]
    assert frozen["mixer"]["A_log"].dtype == np.float32


NORM = {"norm": {"scale": (16,)}}


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"dense": {"weight": (5, 16), "bias": (5,)}}, (16, 5)),
        ({"c_fc": {"weight": (16, 64), "bias": (64,)}}, (16, 64)),
        ({"conv": {"weight": (5, 16, 3, 3)}}, (144, 5)),
        ({"conv": {"kernel": (3, 16, 5), "bias": (5,)}}, (48, 5)),
        ({"conv2_d_transpose": {"w": (3, 3, 5, 16)}}, (144, 5)),
        ({"proj": {"kernel": (16, 3, 4), "bias": (3, 4)}}, (16, 12)),
        ({"q_proj": {"kernel": (16, 3, 4)}}, (16, 12)),
        ({"o_proj": {"kernel": (3, 4, 16)}}, (12, 16)),
        ({"qkv": {"kernel": (16, 3, 2, 4)}}, (16, 24)),
        ({"q_einsum": {"w": (3, 16, 4)}}, (16, 12)),
        ({"kv_einsum": {"w": (2, 3, 16, 4)}}, (16, 24)),
        ({"attn_vec_einsum": {"w": (3, 4, 16)}}, (12, 16)),
        ({"out": {"kernel": (3, 16, 5)}}, (3, 16, 5)),
        ({"attn": {"proj": {"kernel": (3, 4, 16)}}}, (12, 16)),
        ({"Einsum_0": {"kernel": (2, 16, 8)}}, (16, 16)),
        ({"mlp": {"w_gating": {"kernel": (16, 2)}, "wo": {"kernel": (2, 8, 16)}}}, (2, 8, 16)),
        (
            {"action_expert": {"o_proj": {"kernel": (3, 4, 16)}, "q_proj": {"kernel": (16, 3, 4)}}},
            (16, 12),
        ),
        ({"wi": {"kernel": (16, 2, 40)}}, (16, 80)),
        ({"experts": {"up": {"kernel": (3, 16, 40)}}}, (3, 16, 40)),
        ({"experts": {"up": {"kernel": (16, 16, 40)}}}, (16, 16, 40)),
        ({"moe": {"router": {"kernel": (16, 3)}, "wi": (3, 16, 40)}}, (3, 16, 40)),
    ],
)
def test_layers_inputs_and_outputs(layer, expected):
    *layers, inputs, outputs = expected
    found = factors({"block": layer | NORM})[-2:]
    assert found == [(*layers, inputs, 2), (*layers, 2, outputs)]


def test_axes_in_doubt_are_an_error_whose_fixes_work():
    model = {"einsum": {"w": (16, 3, 16), "other": (5,)}} | NORM
    with pytest.raises(SpecError, match=r"'inputs \[0\]' or 'inputs \[0, 1\]'"):
        factors(model)
    assert factors(model, "train ** lora 2 inputs [0]") == [(16, 2), (2, 48)]
    assert factors(model, "train ** lora 2 inputs [0, 1]") == [(48, 2), (2, 16)]


def test_inputs_are_counted_within_one_expert():
    model = {"moe": {"router": {"kernel": (16, 3)}, "wi": (3, 16, 2, 16)}} | NORM
    with pytest.raises(SpecError, match=r"\(16, 2, 16\).*'inputs \[0\]'"):
        factors(model, "train moe.wi lora 2")
    assert factors(model, "train moe.wi lora 2 inputs [0]") == [(3, 16, 2), (3, 2, 32)]


def test_a_loss_that_scans_another_axis_is_an_error():
    params = {"layers": {"kernel": np.ones((8, 8, 8), "f")}}

    def loss(params):
        stack = params["layers"]["kernel"].swapaxes(0, 1)
        return jax.lax.scan(lambda x, w: (x @ w, None), np.ones(8, "f"), stack)[0].sum()

    with pytest.raises(unifreeze.SelectorError, match="stacked layers axis 1"):
        jax.jit(unifreeze.on_parts(loss))(*unifreeze.partition(params, "train ** lora 2", key=KEY))
    assert not unifreeze.dense_arrays(loss, params, "stacked layers axis 1; train ** lora 2")


def test_the_summary_and_the_rows_have_ranks_and_true_counts():
    spec = "train layers[2:] lora 2 alpha 4; train layers[-1] lora 1 lr 0.5"
    summary = unifreeze.summary(MODEL, spec)
    assert (summary.trainable, summary.frozen) == (32 + 16, 160 + 4 * 80)
    lines = [" ".join(line.split()) for line in str(summary).splitlines()]
    assert any(x.startswith("layers.mlp.weight[2] train lora 2 alpha 4 linear 32 ") for x in lines)
    assert any(x.startswith("layers.mlp.weight[3] train lora 1 x0.5 linear 16 ") for x in lines)
    assert "<svg" in summary._repr_html_()
    rows = unifreeze.plan(MODEL, spec).rows()
    assert [(x["size"], x["lora"]) for x in rows if x["group"] == "train"] == [
        (32, {"rank": 2, "alpha": 4}),
        (16, {"rank": 1, "alpha": 1}),
    ]
    assert sum(x["size"] for x in rows if x["group"] == "frozen") == summary.frozen


def test_the_summary_of_halves_counts_eight_bits():
    halves = unifreeze.partition(MODEL, "train layers lora 2", bits=8)
    matrices, scales, vectors = 160 + 4 * 64, 20 + 4 * 8, 4 * 16
    expected = matrices + 4 * (scales + vectors)
    assert unifreeze.summary(halves, "train layers lora 2").frozen_bytes == expected
