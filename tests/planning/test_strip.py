"""The picture in a notebook, read back as a reader would see it."""

import re
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
import real_trees
from flax import nnx

import unifreeze
from unifreeze.planning import strip_columns, summary


def shape(*lengths):
    return jax.ShapeDtypeStruct(lengths, "float32")


def decoder(stacked):
    def block(*axes):
        return {
            name: {"kernel": shape(*axes, 8, 8), "bias": shape(*axes, 8)} for name in ("a", "b")
        }

    return {
        "wte": {"embedding": shape(1000, 8)},
        "layers": block(3) if stacked else [block()] * 3,
        "final_norm": {"scale": shape(8)},
        "classifier": {"kernel": shape(8, 2)},
    }


class Picture:
    def __init__(self, params, spec):
        self.html = unifreeze.summary(params, spec)._repr_html_()
        self.svg = re.match("<svg.*</svg>", self.html, re.DOTALL)[0]
        self.root = ElementTree.fromstring(re.sub(' xmlns="[^"]*"', "", self.svg))
        self.texts = [text.text for text in self.root.iter("text")]
        self.columns = [(g[0].text.partition(": ")[0], g[1:]) for g in self.root.iter("g")]
        self.names = [name for name, _ in self.columns]

    def fill(self, label):
        """That of the key before a label of the legend."""
        shapes = list(self.root)
        return shapes[max(i for i, x in enumerate(shapes) if x.text == label) - 1].get("fill")

    def shares(self, label):
        def height(rects):
            return sum(float(rect.get("height")) for rect in rects)

        fill = self.fill(label)
        return [
            height(x for x in rects if x.get("fill") == fill) / height(rects)
            for _, rects in self.columns
        ]


def test_a_stack_is_drawn_as_its_list_is():
    spec = "train wte.weight[-1] as new from 5 until 9; train layers[1].a, layers[2] decay 0.5"
    picture = Picture(decoder(stacked=True), spec)
    assert picture.svg == Picture(decoder(stacked=False), spec).svg
    assert picture.names == ["wte", "0", "1", "2", "final_norm", "classifier"]
    assert picture.shares("train") == [0, 0, 0.5, 1, 0, 0]
    assert picture.shares("frozen")[1:] == [1, 0.5, 0, 1, 1]
    one_row, *others = picture.shares("new from 5 until 9")
    assert 0.05 < one_row < 0.1 and not any(others)
    assert {"stem", "blocks", "head", "lr \u00d70.5 to \u00d71"} <= set(picture.texts)


def test_a_lanes_bars_are_as_high_as_the_rates():
    picture = Picture(decoder(stacked=True), "train layers[:] decay 0.5")
    _key, *bars = (x for x in picture.root.findall("rect") if x.get("fill"))
    heights = np.array([float(bar.get("height")) for bar in bars])
    assert heights / heights[-1] == pytest.approx([0.25, 0.5, 1], abs=0.01)
    assert [bar.get("x") for bar in bars] == [x[0].get("x") for _, x in picture.columns[1:4]]


def test_the_specs_own_roles_decide_the_order():
    params = {name: {"fc": {"kernel": shape(4, 4)}} for name in ("a", "b", "c", "d")}
    picture = Picture(params, "@blocks = c, b; @head = a; train c")
    assert picture.names == ["0", "1", "a", "d"]
    assert picture.shares("train") == [1, 0, 0, 0]
    assert "order unknown" in picture.texts


@pytest.mark.parametrize("name", ["resnet18_haiku", "stylegan2_d_linen", "t5_linen"])
def test_every_parameter_of_a_real_model_is_drawn_once(name):
    plan = unifreeze.plan(params := real_trees.tree(name), "train @linear")
    columns, totals = strip_columns.columns(plan), unifreeze.summary(params, plan)
    assert sum(column.trained.total() for column in columns) == totals.trainable
    assert sum(column.size for column in columns) == totals.trainable + totals.frozen
    towers = [x.section for x in columns if "coder" in x.section]
    assert towers == sorted(towers, reverse=True)


@pytest.mark.parametrize(
    "params", [shape(3), {"gain": 1.0, "none": shape(0)}, {"a": shape(2), "b": {"c": shape(2)}}]
)
def test_a_model_without_blocks_is_drawn(params):
    assert set(Picture(params, "train **").shares("train")) == {1}


def test_each_layer_of_a_tie_names_the_other():
    table = nnx.Param(np.ones((10, 4), "f"))
    layers = {"embed": {"embedding": table}, "lm_head": {"kernel": table}}
    model = nnx.Dict({name: nnx.Dict(x) for name, x in layers.items()}, gain=nnx.Param(1.0))
    titles = [title.text for title in Picture(model, "train embed").root.iter("title")]
    assert {x.partition(":")[0]: re.findall("tied to (.*)", x) for x in titles} == {
        "embed": ["lm_head.weight"],
        "lm_head": ["embed.weight"],
        "gain": [],
    }


def test_the_size_is_bounded(monkeypatch):
    monkeypatch.setattr(summary, "_MOST_HTML_ROWS", 5)
    params = {"blocks": [{"fc": {"kernel": shape(2, 2)}}] * 600}
    rules = [f"train blocks[{i}::60] as g{i % 20} from {i}" for i in range(60)]
    picture = Picture(params, rules)
    assert len(picture.columns) <= 130 and len(picture.html) < 120_000
    assert {"13 more groups", "g0 in 3 stages"} <= set(picture.texts)
    assert not any(picture.shares("frozen")) and "55 more rows" in picture.html


def test_a_models_text_stays_text():
    picture = Picture({'<script>&"\x07': shape(2), "x": shape(2)}, "train x")
    assert {element.tag for element in picture.root.iter()} == {"svg", "g", "title", "rect", "text"}
    assert "<script" not in picture.html
    assert any("<script>&" in text for text in picture.texts)


def test_a_layer_that_the_spec_adds_to_the_stem_is_drawn_first():
    params = decoder(stacked=False) | {"gizmo": {"kernel": shape(8, 8)}}
    assert Picture(params, "train @head").names[-1] == "gizmo"
    assert set(Picture(params, "@stem = wte, gizmo; train @stem").names[:2]) == {"wte", "gizmo"}
