import itertools
import random

import jax
import numpy as np
import pytest
import real_trees

import unifreeze
from unifreeze import Spec
from unifreeze.planning.pieces import Piece
from unifreeze.regions.region import Region
from unifreeze.spec.syntax import Stage
from unifreeze.spec_writer.writer import write_spec


def redescribed(params, spec, groups=()):
    plan = unifreeze.plan(params, spec)
    return str(write_spec(plan.view, plan.pieces, groups)).replace("\n", "; ")


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("resnet18_haiku", "train @blocks[-3:], logits"),
        ("resnet18_haiku", "train **.conv_0"),
        ("resnet18_haiku", "freeze @norm"),
        ("resnet18_haiku", "train @blocks[3:].@conv"),
        ("resnet18_haiku", "train @blocks lr 0.1 decay 0.8 from 100; train logits"),
        ("resnet18_torch", "train layer4, fc.bias"),
        ("resnet18_torch", "freeze **"),
        ("resnet18_torch", "train **"),
        ("resnet18_torch", "train ** as all lr 0.5; freeze fc"),
        ("vit_nnx", "train @blocks[::2].attn.{query,value}"),
        ("vit_nnx", "train @blocks[3:] decay 0.9; train @norm as norms"),
        ("vit_nnx", "train encoder.layers[-2:].attn.query.weight[:, :3]"),
        ("vit_linen", "train @blocks[-4:] except **.key"),
        ("vit_linen", "train **.{query,value}"),
        ("vit_equinox", "train blocks[0].blocks[:].attn.qkv.weight[:768]"),
        ("t5_linen", "train decoder.@blocks decay 0.5; train encoder.@blocks[-3:] decay 0.7"),
        ("stylegan2_g_linen", "train mapping_network; freeze noise_consts"),
        ("bert_minilm_equinox", "train embeddings.word_embeddings.weight[-16:]"),
    ],
)
def test_a_description_is_no_longer_than_what_a_person_wrote(name, spec):
    tree = real_trees.tree(name)
    text = redescribed(tree, spec)
    assert len(text) <= len(spec), text
    assert unifreeze.summary(tree, text).trainable == unifreeze.summary(tree, spec).trainable


def test_elements_that_no_piece_covers_are_frozen():
    view = unifreeze.plan({"a": np.ones((6, 2)), "b": np.ones(2)}, "").view
    rows = Piece(Region.along((6, 2), 0, ((1, 3),)), "rows", Stage(5), rate=0.5)
    assert str(write_spec(view, [[rows], []])) == "train a[1:3] as rows lr 0.5 from 5"


def test_a_group_that_holds_nothing_can_be_kept():
    params = {"a": np.ones(3), "b": np.ones(3)}
    text = redescribed(params, "train a; train b[:0] as late", groups=("train", "late"))
    assert unifreeze.plan(params, text).groups == ("train", "late")
    assert unifreeze.labels(params, text) == {"a": "train", "b": "frozen"}


@pytest.mark.parametrize("depths", [(2, 2, 2), (1, 1, 1), (1, 3, 1)])
def test_blocks_whose_names_hold_a_stage_and_a_position(depths):
    """`layer2_1` is in two families: `layer2`, and `layer` by its stage."""
    names = [f"layer{i + 1}_{j}" for i, depth in enumerate(depths) for j in range(depth)]
    params = {name: {"conv": {"kernel": np.ones((3, 3, 2, 2))}} for name in ["stem", *names]}
    for bits in itertools.product([False, True], repeat=len(names)):
        mask = dict(zip(params, (False, *bits), strict=True))
        spec = Spec.from_mask(params, mask)
        found = unifreeze.mask(params, spec)
        assert {name: found[name]["conv"]["kernel"] for name in params} == mask
        assert len(spec.rules) == 1, spec


@pytest.mark.filterwarnings("ignore:.*does nothing")
def test_random_recipes_keep_every_elements_group_rate_and_stage():
    def effect(spec):
        found = []
        for leaf, pieces in zip(plan.view.leaves, unifreeze.plan(params, spec).pieces, strict=True):
            cells = np.full(leaf.shape, "", object)
            for piece in (piece for piece in pieces if piece.label != "frozen"):
                for box in piece.region.boxes:
                    where = np.ix_(*([i for run in runs for i in range(*run)] for runs in box))
                    cells[where] = f"{piece.label} {piece.rate!r} {piece.stage}"
            found.append(cells.tolist())
        return found

    def layer(*stack):
        return {"kernel": np.ones((*stack, 3, 4)), "bias": np.ones((*stack, 4))}

    def block(*stack):
        return {"up": layer(*stack), "down": layer(*stack), "ln": {"scale": np.ones((*stack, 3))}}

    selectors = [
        "@blocks", "@blocks[-3:]", "@blocks[::2].up", "@blocks[1:5].@norm", "@blocks[2]",
        "@blocks[1:].down.weight[1:, :2]", "@blocks[:4].up.bias[::2]", "@blocks except @bias",
    ]  # fmt: skip
    options = ["", " as g", " lr 0.3", " decay 0.7", " as g lr 0.1 decay 0.9", " from 4"]
    rng = random.Random(0)
    for blocks in ([block() for _ in range(6)], block(6)):
        params = jax.tree.map(np.float32, {"blocks": blocks, "head": layer()})
        plan = unifreeze.plan(params, "")
        for _ in range(25):
            lines = [f"train {rng.choice(selectors)}{rng.choice(options)}" for _ in range(3)]
            lines.insert(rng.randrange(4), rng.choice(["freeze **.down", "train head", ""]))
            assert effect(Spec.parse(redescribed(params, lines))) == effect(lines), lines
