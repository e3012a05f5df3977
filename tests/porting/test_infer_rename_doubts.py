"""Pairs that look right one by one and are wrong, and the hints that `infer_rename` offers."""

import ast
import warnings

import numpy as np
import pytest

from unifreeze import MismatchError, infer_rename, port, transfer

MLP = [("fc1", "fc1", (6, 4)), ("fc2", "fc2", (4, 6))]


def models(rows):
    """Two models from rows of a path in each and a shape. Counterparts have equal values."""
    source, target = {}, {}
    for mark, (*paths, shape) in enumerate(rows, 1):
        for model, path in zip((source, target), paths, strict=True):
            if path:
                model[f"{path}.weight"] = np.full(shape, mark, np.float32)
    return source, target


def blocks(rows, ours="h", theirs="blocks"):
    return [(f"{ours}.{i}.{a}", f"{theirs}.{i}.{b}", s) for i in range(3) for a, b, s in rows]


def offered(source, target, **options):
    with pytest.raises(MismatchError, match="for sure") as caught:
        infer_rename(source, target, **options)
    _, found, text = str(caught.value).rpartition("rename=")
    return ast.literal_eval(text) if found else None


def assert_fills(source, target, hint):
    rename = infer_rename(source, target, rename=hint)
    blank = {key: np.zeros_like(value) for key, value in target.items()}
    np.testing.assert_equal(transfer(source, blank, rename=rename)[0], target)


def decoder():
    """Its stages are numbered backwards in the source, and the first two are equally wide."""
    rows, inputs = [], 16
    for i, width in enumerate((16, 16, 8, 4)):
        ours, theirs = f"decoder.up.{3 - i}", f"decoder.up_blocks.{i}"
        for j in range(2):
            shapes = {"norm1": (inputs,), "conv1": (width, inputs, 3, 3), "norm2": (width,)}
            for name, shape in shapes.items():
                rows.append((f"{ours}.block.{j}.{name}", f"{theirs}.resnets.{j}.{name}", shape))
            inputs = width
        if i < 3:
            rows.append((f"{ours}.upsample", f"{theirs}.upsamplers.0", (width, width, 3, 3)))
    return rows


def short_decoder():
    shapes = [(8, 3), (8, 8), (8, 8), (5, 8)]
    return [(f"dec.{3 - i}.conv", f"dec_blocks.{i}.conv", (*s, 3, 3)) for i, s in enumerate(shapes)]


@pytest.mark.parametrize("rows", [decoder, short_decoder])
@pytest.mark.parametrize("step", [1, -1])
def test_stages_that_are_numbered_backwards(rows, step):
    source, target = models(rows())[::step]
    assert_fills(source, target, offered(source, target))


def test_a_module_is_not_torn_apart():
    """The source has its gates in the first two stages, and the target in the last two."""
    rows = [(f"layers.{i}.mix", f"stages.{i}.mix", (5 + i, 4)) for i in range(3)]
    gates = [(f"layers.{i}.gate", f"stages.{i + 1}.gate", (2 + i, 4)) for i in range(2)]
    source, target = models(rows + gates)
    with pytest.raises(MismatchError, match=r"(?s)'layers.0.gate.weight'.*'stages.1.gate.weight'"):
        infer_rename(source, target)
    assert_fills(source, target, {ours: theirs for ours, theirs, _ in rows + gates})


class TestLayersThatOnlyTheirSizeJoins:
    def test_get_no_entry_around_one_body(self):
        ends = [("mlm.dense", None, (4, 4)), ("mlm.norm", None, (4,)), (None, "pooler", (4, 4))]
        source, target = models(blocks(MLP, "h", "h") + ends)
        assert infer_rename(source, target) == infer_rename(target, source) == {}
        assert infer_rename(source, target, rename={"mlm.dense": "pooler"}) == {
            "mlm.dense": "pooler"
        }

    @pytest.mark.parametrize(
        ("name", "rows"),
        [
            ("h", [("mask_token", "cls_token", (1, 1, 4))]),
            ("h", [("qa_outputs", "classifier", (2, 4))]),
            ("h", blocks([("input_layernorm", "post_mlp_layernorm", (4,))], "h", "h")),
            ("blocks", [("pooler.dense", "mlm.transform", (4, 4))]),
            ("blocks", [("mask_token", "cls_token", (1, 1, 4)), ("extra", None, (7,))]),
        ],
    )
    def test_are_in_doubt(self, name, rows):
        source, target = models(blocks(MLP, "h", name) + rows)
        assert_fills(source, target, offered(source, target))


@pytest.mark.parametrize(
    ("rows", "hint"),
    [
        (
            blocks(
                [
                    (f"{ours}.{name}", f"{theirs}.{name}", (4, 4))
                    for ours, theirs in [("attn", "sa"), ("xattn", "cross_attention")]
                    for name in "qkv"
                ]
            ),
            {"**.attn": "**.sa"},
        ),
        (
            blocks(MLP, "text_encoder.h", "txt.h") + blocks(MLP, "visual.h", "img_encoder.h"),
            {"visual": "img_encoder"},
        ),
        (
            [("embedding", "tokens", (9, 4)), ("pe", "pos_embedding", (9, 4))],
            {"pe": "pos_embedding"},
        ),
    ],
)
def test_a_word_that_is_shared_by_chance(rows, hint):
    source, target = models(rows)
    assert offered(source, target)
    assert_fills(source, target, hint)


class TestTwoNorms:
    @staticmethod
    def models(ours, theirs=("norm1", "norm2")):
        return models(blocks(MLP + [(a, b, (4,)) for a, b in zip(ours, theirs, strict=True)]))

    @pytest.mark.parametrize(
        "names",
        [
            ("norm", "pre_moe_norm"),
            ("mixer_norm", "pre_feed_forward_norm"),
            ("post_sa_norm", "output_norm"),
            ("self_norm", "cross_attn_norm"),
            ("post_attn_norm", "pre_moe_norm"),
        ],
    )
    def test_that_their_words_do_not_place(self, names):
        source, target = self.models(names)
        assert offered(source, target)
        assert_fills(source, target, {f"**.{names[0]}": "**.norm1"})

    @pytest.mark.parametrize("names", [("norm1", "norm2"), ("attn.norm", "mlp.input_norm")])
    def test_that_their_words_place(self, names):
        assert_fills(*self.models(("input_layernorm", "post_attention_layernorm"), names), None)


class TestHints:
    @pytest.mark.parametrize(
        "rows",
        [
            blocks([(f"experts.{e}.fc", f"expert_{e}.fc", (6, 4)) for e in range(4)]),
            blocks(MLP, "decoder.h", "audio.h") + blocks(MLP, "encoder.h", "text.h"),
        ],
    )
    def test_reach_a_doubt_in_a_parent(self, rows):
        source, target = models(rows)
        assert_fills(source, target, offered(source, target))

    def test_of_port_say_something(self):
        source, target = models([("a.fc", "x.fc", (4, 4)), ("b.fc", "y.fc", (4, 4))])
        with pytest.raises(MismatchError, match=r"rename=\{'a.fc': 'x.fc'\}"):
            port("train a", source, target)

    def test_do_not_join_arrays_that_fit_elsewhere(self):
        with pytest.raises(MismatchError):
            infer_rename(*models(short_decoder()), rename={"**.conv": "**.conv"})

    def test_that_transfer_warns_of_are_written_anew(self):
        rows = [(f"layers.{i}.{x}", f"layers.{i}.{y}", s) for i in (0, 1) for x, y, s in MLP]
        source, target = models([(a, b.replace("fc2", "out"), s) for a, b, s in rows])
        hint = {"layers.0": "layers.1", "layers.1": "layers.0", "**.fc2": "**.out"}
        with warnings.catch_warnings(record=True, action="always") as caught:
            transfer(source, target, rename=infer_rename(source, target, rename=hint))
        assert not caught


def test_blocks_numbered_from_one():
    rows = [(f"layers.{i}.{x}", f"block_{i + 1}.{y}", s) for i in range(40) for x, y, s in MLP]
    assert infer_rename(*models(rows)) == {f"layers.{i}": f"block_{i + 1}" for i in range(40)}
