"""Roles where names and shapes can be read in several ways: they agree, or it is an error."""

import re
import time

import jax
import numpy as np
import pytest

import unifreeze
from unifreeze import SpecError
from unifreeze.planning import roles
from unifreeze.spec.syntax import Role


def arrays(**shapes):
    return {path.replace("__", "."): np.ones(shape) for path, shape in shapes.items()}


def linear(path, takes=4, gives=4):
    return {f"{path}.weight": np.ones((gives, takes)), f"{path}.bias": np.ones(gives)}


def unit(path, width=4, depth=()):
    """A convolution with its norm."""
    shapes = {"conv.kernel": (3, 3, width, width), "bn.scale": (width,), "bn.bias": (width,)}
    return {f"{path}.{name}": np.ones(depth + shape) for name, shape in shapes.items()}


def residual(path, width=4, depth=()):
    return unit(f"{path}.a", width, depth) | unit(f"{path}.b", width, depth)


def attention(path, width=4):
    return join(linear(f"{path}.{name}", width, width) for name in "qkv")


def mlp(path, width=4):
    return linear(f"{path}.up", width, 9) | linear(f"{path}.down", 9, width)


def transformer(path, width=4):
    return attention(f"{path}.attn", width) | mlp(f"{path}.mlp", width)


def join(parts):
    return {path: array for part in parts for path, array in part.items()}


def places(pattern, depths):
    return [pattern.format(i, j) for i, depth in enumerate(depths) for j in range(depth)]


def staged(pattern, depths, make=residual, widen=True):
    return join(
        make(pattern.format(i, j), 4 + 4 * i * widen)
        for i, depth in enumerate(depths)
        for j in range(depth)
    )


def each(count, *parts):
    """`count` members, each with a module made by `make` at `pattern`."""
    return join(make(pattern.format(i)) for i in range(count) for pattern, make in parts)


def trained(params, spec):
    return {path for path, trains in unifreeze.mask(params, spec).items() if trains}


def under(params, *prefixes):
    return {path for path in params if path.startswith(tuple(f"{p}." for p in prefixes))}


def assert_blocks(params, blocks, line=""):
    for i, block in enumerate(blocks):
        assert trained(params, f"{line}\ntrain @blocks[{i}]") == under(params, block)
    with pytest.raises(SpecError, match="out of range"):
        unifreeze.plan(params, f"{line}\ntrain @blocks[{len(blocks)}]")


def message(params, spec):
    with pytest.raises(SpecError) as error:
        unifreeze.plan(params, spec)
    return str(error.value)


@pytest.mark.parametrize(
    ("pattern", "depths", "others"),
    [
        ("s{}.b{}", (2, 3, 1), {}),
        ("levels.{}.encoder.{}", (2, 2), unit("levels.1.pool")),
        ("Stage_{}.MBConv_{}", (2, 2, 2), {}),
        ("dense_stages.{}.2.dense_block{}", (2, 2), unit("dense_stages.1.1")),
        ("denseblock{}.denselayer{}", (2, 3), unit("transition0") | unit("transition1")),
        ("stages.{}.blocks.{}", (1, 2), residual("stages.1.downsample", 8)),
    ],
)
def test_stages_are_opened_whatever_their_blocks_are_called(pattern, depths, others):
    assert_blocks(staged(pattern, depths) | others, places(pattern, depths))


def test_modules_that_alternate_with_norms_are_parts_of_a_block():
    params = staged("block{}.rep.{}0", (2, 3, 3))
    params |= {f"{at}.weight": np.ones(4) for at in places("block{}.rep.{}1", (2, 3, 3))}
    assert_blocks(params, ["block0", "block1", "block2"])


def test_one_odd_stage_does_not_turn_all_stages_into_blocks():
    params = staged("blocks.{}.{}", (1, 3, 2))
    blocks = places("blocks.{}.{}", (1, 3, 2))
    assert_blocks(params | unit("blocks.3.0"), [*blocks, "blocks.3.0"])
    assert_blocks(params | attention("blocks.2.2", 12), [*blocks, "blocks.2.2"])


@pytest.mark.parametrize(
    "parts",
    [
        [("layers.{}.layer.0", attention), ("layers.{}.layer.1", mlp)],
        [("layers.{}.0", attention), ("layers.{}.1", attention), ("layers.{}.2", mlp)],
        [("layers.{}.MlpBlock_0", mlp), ("layers.{}.MlpBlock_1", mlp)],
        [("layers.{}.gate", linear), ("layers.{}.routed.0", mlp), ("layers.{}.routed.1", mlp)],
    ],
)
def test_the_parts_of_a_block_are_no_blocks(parts):
    assert_blocks(each(3, *parts), ["layers.0", "layers.1", "layers.2"])


def numbered(stem, count):
    return [f"{stem}{i}" for i in range(count)]


DOUBTS = {
    "both are called blocks": (
        staged("block{}.unit{}", (2, 2, 2)),
        [numbered("block", 3), places("block{}.unit{}", (2, 2, 2))],
    ),
    "whole transformer layers in a block": (
        staged("blocks.{}.layers.{}", (2, 2), transformer, widen=False),
        [numbered("blocks.", 2), places("blocks.{}.layers.{}", (2, 2))],
    ),
    "single layers that are called blocks": (
        staged("Block_{}.ConvBlock_{}", (2, 3), unit),
        [numbered("Block_", 2), places("Block_{}.ConvBlock_{}", (2, 3))],
    ),
    "no numbers in the stages": (
        each(2, ("stage{}.left", residual), ("stage{}.right", residual)),
        [numbered("stage", 2), ["stage0.left", "stage0.right", "stage1.left", "stage1.right"]],
    ),
    "stages in stages": (
        join(staged(f"stages.{i}.blocks.{{}}.{{}}", (2,) * (i + 1), widen=False) for i in (0, 1)),
        [
            places("stages.{}.blocks.{}", (1, 2)),
            [f"{pair}.{k}" for pair in places("stages.{}.blocks.{}", (1, 2)) for k in (0, 1)],
        ],
    ),
    "a member that is no stage": (
        staged("my net.s{}.b{}", (2, 3)) | mlp("my net.s2"),
        [
            [*places("my net.s{}.b{}", (2, 3)), "my net.s2"],
            places("my net.s{}.b{}", (2, 3)),
        ],
    ),
    "unpacked blocks": (
        each(1, ("stages.0.blocks.0", unit), ("stages.0.blocks.1", attention))
        | each(1, ("stages.0.blocks.2", unit), ("stages.0.blocks.3", mlp))
        | mlp("stages.1.blocks.0"),
        [
            numbered("stages.", 2),
            places("stages.{}.blocks.{}", (4, 1)),
            ["stages.0.blocks.1", "stages.0.blocks.3", "stages.1.blocks.0"],
        ],
    ),
    "two runs side by side": (
        each(2, ("down{}", residual)) | each(3, ("up{}", residual)),
        [numbered("up", 3), numbered("down", 2)],
    ),
}


@pytest.mark.parametrize(("params", "readings"), DOUBTS.values(), ids=DOUBTS)
def test_each_reading_comes_with_a_line_that_gives_it(params, readings):
    lines = re.findall(r"@blocks = .*", message(params, "train @blocks[-2:]"))
    for line, blocks in zip(lines, readings, strict=True):
        assert f"# {len(blocks)} " in line
        assert_blocks(params, blocks, line)
    assert "decay" in message(params, "train ** decay 0.5")


def test_readings_answer_where_they_agree():
    params, _ = DOUBTS["a member that is no stage"]
    assert trained(params, "train @blocks[:2]") == under(params, "my net.s0")
    for spec in ("train @blocks[-1]", "train @blocks[5]", "train @blocks"):
        assert "counted in 2 ways" in message(params, spec)


def test_stacks_side_by_side_are_stages_unless_they_could_take_turns():
    def size(params, spec):
        return unifreeze.summary(params | linear("head"), spec).trainable

    stages = join(residual(f"layer{i}", 4 + 4 * i, (2,)) for i in (0, 1))
    assert size(stages, "train @blocks[-1]") == 2 * (9 * 64 + 16)
    cycle = join(residual(f"layer{i}", 4, (3,)) for i in (0, 1))
    whole, opened = re.findall(
        r"@blocks = .*", message(cycle | linear("head"), "train @blocks[-1]")
    )
    block = 2 * (9 * 16 + 8)
    assert size(cycle, f"{whole}\ntrain @blocks[-1]") == 3 * block
    assert size(cycle, f"{opened}\ntrain @blocks[-1]") == block


def test_a_block_kept_apart_from_its_stack_is_not_left_out_in_silence():
    params = each(2, ("stage{}.first", residual))
    params |= join(residual(f"stage{i}.blocks", 4, (2 + i,)) for i in (0, 1))
    assert "counted in 2 ways" in message(params, "train @blocks[:1]")


def test_reading_stages_takes_linear_time():
    def seconds(count):
        shape = jax.ShapeDtypeStruct((4, 4), np.float32)
        names = places("stages.{}.{}", (count, 2) + (1,) * count)
        params = {f"{name}.{layer}.weight": shape for name in names for layer in "ab"}
        start = time.process_time()
        unifreeze.plan(params | linear("head"), "train @blocks[-2:], @head, @linear")
        return time.process_time() - start

    assert seconds(1600) < 24 * seconds(200)


TOWERS = each(2, ("vision.layers.{}", transformer), ("text.layers.{}", transformer))
TOWERS |= arrays(text__embed_tokens__weight=(50, 4))
POOLER = mlp("vision.head") | arrays(vision__head__probe=(1, 1, 4))
ONE_TOWER = each(2, ("layers.{}", transformer))


@pytest.mark.parametrize(
    ("params", "head"),
    [
        (TOWERS | POOLER | linear("lm_head", 4, 50), "lm_head"),
        (TOWERS | POOLER | linear("text.output", 4, 50), "text.output"),
        (TOWERS | linear("classification_head", 4, 3), "classification_head"),
        (ONE_TOWER | linear("last_linear"), "last_linear"),
        (ONE_TOWER | linear("head", 4, 3) | linear("aux_head", 4, 3), "head"),
        (ONE_TOWER | mlp("head") | linear("classifier", 4, 3), "classifier"),
    ],
)
def test_the_head_among_others(params, head):
    assert trained(params, "train @head") == under(params, head)


@pytest.mark.parametrize(
    ("params", "offered"),
    [
        # The real head is tied, so a file does not have it.
        (TOWERS | POOLER, ["vision.head"]),
        (TOWERS | linear("vision.conv_out"), ["vision.conv_out"]),
        (TOWERS | linear("generation_head"), ["generation_head"]),
        (TOWERS | linear("lm_head", 4, 50) | linear("value_head", 4, 1), ["lm_head", "value_head"]),
        (ONE_TOWER | linear("head", 4, 1) | linear("classifier", 4, 3), ["classifier", "head"]),
        (TOWERS | linear("head") | linear("decoder", 4, 50), ["head", "decoder"]),
    ],
)
def test_a_head_in_doubt_is_offered_and_not_taken(params, offered):
    lines = re.findall(r"'(@head = .*?)'", message(params, "train @head"))
    for line, layer in zip(lines, offered, strict=True):
        assert trained(params, f"{line}; train @head") == under(params, layer)


def test_the_bias_that_a_tied_head_leaves_is_linear_and_no_head():
    params = TOWERS | arrays(lm_head__bias=(50,))
    assert "@head is tied" in message(params, "train @head")
    assert "lm_head.bias" in trained(params, "train @linear")


def test_a_distilled_model_has_two_layers_for_a_head():
    params = ONE_TOWER | linear("head", 4, 3) | linear("head_dist", 4, 3)
    outline = unifreeze.plan(params, "").outline
    assert list(map(str, roles.heads(outline, outline.view.root, Role("head")))) == [
        "head",
        "head_dist",
    ]


EXPERTS = {
    "mixtral": {"experts.gate_up_proj": (5, 12, 4), "experts.down_proj": (5, 4, 6)},
    "with biases": {"experts.gate_up_proj": (5, 4, 12), "experts.gate_up_proj_bias": (5, 12)}
    | {"experts.down_proj": (5, 6, 4), "experts.down_proj_bias": (5, 4)},
    "as layers": {"input_linear.weight": (5, 12, 4), "output_linear.weight": (5, 4, 6)},
    "t5x": {"experts.wi_0": (5, 4, 6), "experts.wi_1": (5, 4, 6), "experts.wo": (5, 6, 4)},
    "maxtext": {"MoeBlock_0.wi_0": (5, 4, 6), "MoeBlock_0.wo": (5, 6, 4)},
    "vmapped": {"experts.up.kernel": (5, 4, 6), "experts.up.bias": (5, 6)},
    "by hand": {"experts.w1": (5, 4, 6), "experts.b1": (5, 6), "experts.v": (5, 6, 4)},
    "narrow": {"experts.w1": (5, 4, 6), "experts.w2": (5, 6, 1)},
}


@pytest.mark.parametrize("depth", [None, 3], ids=["listed", "stacked"])
@pytest.mark.parametrize("experts", EXPERTS.values(), ids=EXPERTS)
def test_fused_experts_are_linear(experts, depth):
    shapes = {f"mlp.{name}": shape for name, shape in experts.items()}
    shapes |= {"mlp.router.kernel": (4, 5), "norm.scale": (4,), "attn.sinks": (2,)}
    layers, axis = (["layers"], (depth,)) if depth else (["layers.0", "layers.1"], ())
    params = {f"{at}.{name}": np.ones(axis + s) for at in layers for name, s in shapes.items()}
    params |= arrays(embed__embedding=(50, 4))
    assert trained(params, "train @linear") == {path for path in params if ".mlp." in path}
    biases = {path for path in params if path.endswith(("bias", "b1"))}
    assert trained(params, "train @bias, embed") == biases | {"embed.embedding"}


@pytest.mark.parametrize(
    ("shapes", "kind"),
    [
        ({"sir.beta": (), "sir.gamma": ()}, None),
        ({"affine.scale": (1,), "affine.bias": (1,)}, None),
        ({"affine.beta": (4,), "affine.gamma": (4,)}, "norm"),
        ({"norm.scale": ()}, "norm"),
        ({"grn.weight": (1, 1, 1, 4), "grn.bias": (1, 1, 1, 4)}, "norm"),
        ({"experts.w_scale": (5, 4, 6)}, None),
        ({"embeddings.0.weight": (9, 4), "embeddings.1.weight": (7, 4)}, "embedding"),
        ({"time_embed.0.weight": (9, 4), "time_embed.2.weight": (9, 9)}, "linear"),
        ({"patch_embedding.weight": (4, 12)}, "linear"),
        ({"pos.weight_orig": (4, 2, 3, 3), "pos.bias": (4,)}, "conv"),
        (
            {"pos.bias": (4,), "pos.parametrizations.weight.original0": (1, 1, 3)}
            | {"pos.parametrizations.weight.original1": (4, 2, 3)},
            "conv",
        ),
    ],
)
def test_kinds_from_names_and_shapes(shapes, kind):
    params = {path: np.ones(shape) for path, shape in shapes.items()} | arrays(other=(11,))
    for role in ("norm", "linear", "conv", "embedding"):
        expected = set(shapes) if role == kind else set()
        assert trained(params, f"train @{role}?, other") == expected | {"other"}


@pytest.mark.torch
def test_a_live_module_gives_its_experts_and_its_tied_head():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "head_dim": 4, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    with torch.device("meta"):
        model = transformers.GptOssForCausalLM(transformers.GptOssConfig(vocab_size=50, **sizes))
    experts = {name for name, _ in model.named_parameters() if ".experts." in name}
    assert len(experts) == 8 and experts <= trained(model, "train @linear")

    # Only the tie shows that `words` is the output layer.
    model.words, model.lm_head = model.lm_head, None
    model.words.weight = model.model.embed_tokens.weight
    assert "@head is tied: 'words.weight'" in message(model, "train @head")
