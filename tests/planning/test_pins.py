"""The summary says what rests on names alone, in lines that pin it."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import real_trees
from flax import nnx

import unifreeze

LAYER = {"kernel": np.ones((12, 8, 8)), "bias": np.ones((12, 8))}
STACKED = {"layers": LAYER, "classifier": {"kernel": np.ones((8, 3))}}


def pins(params, spec):
    text = str(unifreeze.summary(params, spec))
    _, heading, lines = text.partition("To pin it, add to the spec:\n")
    assert bool(heading) == ("Inferred" in text)
    return [line.strip() for line in lines.splitlines()]


def test_each_guess_gets_its_line_and_a_pinned_spec_none():
    spec = "train @blocks[-2:], @head"
    lines = pins(STACKED, spec)
    assert lines == ["stacked layers axis 0", "@blocks = layers", "@head = classifier"]
    assert pins(STACKED, [*lines, spec]) == []
    assert pins(STACKED, "train ** decay 0.5") == lines[:2]
    assert pins(STACKED, "train classifier, @bias") == []
    assert pins({"layers": LAYER}, "train @blocks[-1]") == lines[:2]
    assert pins(LAYER, "train @blocks[-1]") == [
        "stacked ** axis 0",
        "# @blocks, which no short line can state",
    ]
    assert "@head = classifier" in unifreeze.summary(STACKED, spec)._repr_html_()


def test_a_pinned_role_outlasts_a_change_of_the_model():
    lines = pins(STACKED, "train @head")
    changed = STACKED | {"lm_head": {"kernel": np.ones((8, 5))}}
    assert unifreeze.summary(changed, [*lines, "train @head"]).trainable == 24


def test_what_the_model_says_itself_is_no_guess():
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, ("layers", *[None] * (x.ndim - 1))), LAYER)
    assert pins({"layers": boxed}, "train layers[-1]") == []
    model = nnx.Dict(ln=nnx.LayerNorm(4, rngs=nnx.Rngs(0)), fc=nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    assert pins(model, "train @norm") == []
    assert pins(nnx.to_pure_dict(nnx.state(model)), "train @norm") == ["@norm = ln"]


@pytest.mark.filterwarnings("ignore:'noise_consts'")
@pytest.mark.parametrize("name", sorted(set(real_trees.MODELS) - {"stylegan2_d_linen"}))
def test_the_lines_for_real_models_are_short_and_change_nothing(name):
    params = real_trees.tree(name)
    scope = "decoder." * ("t5" in name)
    spec = f"train {scope}@blocks[-2:] decay 0.5; train @norm? as slow"
    lines = pins(params, spec)
    assert any(line.startswith("@blocks = ") for line in lines)
    assert all(len(line) < 200 and not line.startswith("#") for line in lines)
    before, after = (unifreeze.plan(params, x).pieces for x in (spec, [*lines, spec]))
    assert before == after


def test_layerwise_and_the_stem_offer_the_roles_that_they_rest_on():
    params = STACKED | {"embed": {"embedding": np.ones((5, 8))}, "cls_token": np.ones(8)}
    spec = "train ** layerwise 0.5"
    lines = pins(params, spec)
    assert lines == [
        "stacked layers axis 0",
        "@blocks = layers",
        "@head = classifier",
        "@stem = cls_token, embed",
    ]
    assert pins(params, [*lines, spec]) == []
    assert pins(params, "freeze @stem") == lines[-1:]
    params["pooler"] = {"kernel": np.ones((8, 8))}
    assert "@head = classifier, pooler" in pins(params, spec)
    assert "@head = classifier" in pins(params, [spec, "freeze @head"])


def test_the_parts_of_a_block_get_their_lines():
    params = real_trees.tree("gpt2_linen")
    spec = "train @attention; train @mlp as slow"
    lines = pins(params, spec)
    assert lines == ["@attention = **.attn", "@mlp = **.mlp"]
    assert pins(params, [*lines, spec]) == []
