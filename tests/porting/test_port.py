import functools
import itertools
import random

import jax
import numpy as np
import pytest
import real_trees
import resnet
import zoo

import unifreeze
from unifreeze import Spec, SpecError, port

build = functools.cache(zoo.build)


def dense(inputs, outputs, style="linen"):
    if style == "torch":
        return {"weight": np.ones((outputs, inputs)), "bias": np.ones(outputs)}
    weight, bias = ("w", "b") if style == "haiku" else ("kernel", "bias")
    return {weight: np.ones((inputs, outputs)), bias: np.ones(outputs)}


def mlp(names, style="linen", widths=(3, 8, 8, 8, 2)):
    layers = (dense(a, b, style) for a, b in itertools.pairwise(widths))
    return dict(zip(names, layers, strict=True))


def rates(model, spec):
    """The rate of every element, in the zoo's own reference names and layout."""
    plan = unifreeze.plan(model.params, str(spec))
    values = []
    for value, pieces in zip(jax.tree.leaves(model.params), plan.pieces, strict=True):
        values.append(np.zeros(value.shape, np.float32) if pieces else value)
        for piece in (piece for piece in pieces if piece.label != "frozen"):
            for box in piece.region.boxes:
                where = np.ix_(*([i for run in runs for i in range(*run)] for runs in box))
                values[-1][where] = piece.rate + piece.stage.start + 10 * len(piece.label)
    return model.to_reference(jax.tree.unflatten(jax.tree.structure(model.params), values))


@pytest.mark.parametrize("name", zoo.MODELS)
def test_random_specs_with_slices_mean_the_same_all_over_the_zoo(name):
    rng, cases = random.Random(name), [case for case in zoo.CASES if case[0] == name]
    for ours, theirs in rng.sample(list(itertools.permutations(cases, 2)), 12):
        source, target = build(*ours), build(*theirs)
        view = unifreeze.plan(source.params, "").view
        lines = [f"train @blocks[{rng.randrange(3)}:] as body decay 0.5"]
        for i in rng.sample([i for i, leaf in enumerate(view.leaves) if leaf.can_train], 4):
            cuts = [rng.choice([":", ":-1", "::2"]) if n > 1 else ":" for n in view.leaves[i].shape]
            option = rng.choice(["", "lr 0.25", "from 3", "as other"])
            lines.append(f"train {view.path(i)}[{', '.join(cuts)}] {option}")
        ported = port(lines, source.params, target.params)
        wanted, found = rates(source, Spec.parse(lines)), rates(target, ported)
        for key in (key for key in wanted if "running" not in key):
            np.testing.assert_array_equal(found[key], wanted[key], f"{ours} {theirs} {key}")


MLPS = {
    "Dense_2": {"params": mlp([f"Dense_{i}" for i in range(4)])},
    "linear_2": mlp(["net/linear", "net/linear_1", "net/linear_2", "net/linear_3"], "haiku"),
    "layers[4]": {"layers": mlp([0, 2, 4, 6], "torch")},
    "fc3": mlp(["fc1", "fc2", "fc3", "fc4"], "torch"),
    "linear_3": mlp(["linear_1", "linear_2", "linear_3", "linear_4"], "haiku"),
    "hidden[-1]": {"stem": dense(3, 8), "hidden": [dense(8, 8), dense(8, 8)], "out": dense(8, 2)},
}


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.permutations(MLPS, 2)))
def test_numbered_layers_correspond_whatever_they_are_called(ours, theirs):
    assert str(port(f"train {ours}", MLPS[ours], MLPS[theirs])) == f"train {theirs}"


def test_numbers_are_in_numeric_order():
    source = mlp([f"Dense_{i}" for i in range(12)], widths=[4] * 13)
    target = {"layers": [dense(4, 4, "torch") for _ in range(12)]}
    assert str(port("train Dense_2, Dense_10", source, target)) == "train layers[2], layers[10]"


def test_numbers_are_not_trusted_when_shapes_show_that_they_run_the_other_way():
    source, target = mlp([f"Dense_{i}" for i in (3, 2, 1, 0)]), MLPS["fc3"]
    assert str(port("train Dense_0", source, target)) == "train fc4"
    with pytest.raises(SpecError, match="nothing says which is which"):
        port("train Dense_1", source, target)
    assert str(port("train Dense_1", source, target, rename={"Dense_1": "fc3"})) == "train fc3"


class TestEqualShapes:
    source = mlp(["first", "left", "right", "last"])
    target = mlp(["a", "b", "c", "d"], "torch")

    def test_do_not_matter_if_the_spec_treats_them_alike(self):
        assert str(port("freeze first, last", self.source, self.target)) == "train b, c"

    @pytest.mark.parametrize("spec", ["train left", "train left; train right lr 2"])
    def test_are_listed_if_it_does_not(self, spec):
        listing = r"(?s)'left\.weight' \(8, 8\), 'right\.weight'.*'b\.weight'.*'c\.weight'.*rename="
        with pytest.raises(SpecError, match=listing):
            port(spec, self.source, self.target)

    @pytest.mark.parametrize("rename", [{"left": "c"}, {"right": "b"}, {"**.left": "**.c"}])
    def test_are_settled_by_one_rename(self, rename):
        assert str(port("train left", self.source, self.target, rename=rename)) == "train c"

    @pytest.mark.parametrize(
        ("rename", "message"),
        [
            ({"lfet": "b"}, "nothing in the source matches 'lfet'"),
            ({"left": "e"}, "nothing in the target matches 'e'"),
            ({"left": "d"}, "Check 'rename'"),
            ({"left": "b", "right": "b"}, "Check 'rename'"),
            ({"left": "b[:9]"}, r"\[:9\] is not among the 8 outputs"),
            ({"left": "b[:4]", "right": "b[2:]"}, "and to another"),
            ({"left": None}, "maps a path to a path"),
            ({"left": ["b[:4]", "c"]}, "one path and no list"),
            ("left", "rename is a dict"),
        ],
    )
    def test_a_bad_rename(self, rename, message):
        with pytest.raises(SpecError, match=message):
            port("train left", self.source, self.target, rename=rename)


def test_a_rename_overrules_equal_names():
    model = mlp(["first", "left", "right", "last"])
    swapped = {"left": "right", "right": "left"}
    assert str(port("train left", model, model, rename=swapped)) == "train right"


def test_a_rename_means_what_it_means_to_transfer():
    """A list for an array that only the source ties, and numbers in the source's spelling."""
    source = {f"b_{i}": {"x": dense(2, 2), "y": dense(2, 2)} for i in range(2)}
    target = {"h": [{"p": dense(2, 2), "q": dense(2, 2)} for _ in range(2)]}
    source["embed"] = {"embedding": np.ones((6, 2))}
    target |= {"tok": {"embedding": np.ones((6, 2))}, "out": {"kernel": np.ones((2, 6))}}
    rename = {"b_*.x": "h_*.q", "b_*.y": "h_*.p", "embed": ["tok", "out"]}
    assert not unifreeze.transfer(source, target, rename=rename)[1].unused
    ported = port("train b_1.x, embed.weight[-2:]", source, target, rename=rename)
    expected = "train h[1].q, tok.weight[-2:], out.weight[:, -2:]"
    assert unifreeze.plan(target, ported).trained == unifreeze.plan(target, expected).trained


def test_unnamed_attention_against_a_fused_one():
    source = {
        f"Block_{i}": {**{f"Dense_{j}": dense(4, 4) for j in range(4)}, "up": dense(4, 6)}
        for i in range(2)
    }
    block = {"qkv": dense(4, 12, "torch"), "o": dense(4, 4, "torch"), "up": dense(4, 6, "torch")}
    target = jax.tree.map(np.copy, {"h": [block, block]})
    assert str(port("train Block_1", source, target)) == "train h[-1]"
    with pytest.raises(SpecError, match="A fused layer does not show"):
        port("train **.Dense_3", source, target)
    assert (
        str(port("train **.Dense_3", source, target, rename={"**.Dense_3": "**.o"})) == "train **.o"
    )


def test_fewer_keys_than_queries_against_a_fused_layer():
    source = {"q": dense(8, 8), "k": dense(8, 2), "v": dense(8, 2), "o": dense(8, 8)}
    target = {"qkv": dense(8, 12, "torch"), "proj": dense(8, 8, "torch")}
    assert str(port("train o", source, target)) == "train proj"
    with pytest.raises(SpecError, match="the spec cuts 'qkv"):
        port("train q", source, target)


def test_any_fused_layer_can_be_named():
    source = {"gate": dense(4, 6), "up": dense(4, 6), "down": dense(6, 4)}
    target = {"gate_up": dense(4, 12, "torch"), "down": dense(6, 4, "torch")}
    with pytest.raises(SpecError, match="If one layer holds what the other model keeps in several"):
        port("train up", source, target)
    ported = port("train up.kernel[1, :2]", source, target, rename={"gate": "gate_up[:6]"})
    assert str(ported) == "train gate_up.weight[6:8, 1]"


def test_the_layout_of_a_square_matrix_comes_from_the_backend():
    source, spec = {"a": dense(4, 4), "b": dense(4, 2)}, "train a.weight[:1]"
    target = {"a": dense(4, 4, "torch"), "b": dense(4, 2, "torch")}
    assert str(port(spec, source, target)) == "train a.weight[:, 0]"
    assert str(port(spec, source, source)) == spec
    with pytest.raises(SpecError, match=r"either way round.*layouts="):
        port(spec, source, target, backend="pytree")


def test_layouts_say_where_a_slice_goes():
    source, target = {"c_proj": dense(4, 4, "torch")}, {"c_proj": dense(4, 4)}
    spec = "train c_proj.weight[:2]"
    with pytest.raises(SpecError, match=r"GPT-2.*layouts="):
        port(spec, source, target)
    assert str(port(spec, source, target, layouts={"c_proj": "same"})) == spec
    ported = port(spec, source, target, layouts={"c_proj": "transposed"})
    assert str(ported) == "train weight[:, :2]"


def test_a_slice_of_a_window_follows_a_flipped_kernel():
    """PyTorch's transposed convolution has its window the other way round from Flax's."""
    source, target = {"up.weight": np.ones((2, 2, 3, 3))}, {"up": {"kernel": np.ones((3, 3, 2, 2))}}
    for layout, row in (("conv_transpose", -1), ("conv_transpose_kernel", 0)):
        ported = port("train up.weight[:, :, 0]", source, target, layouts={"up": layout})
        assert str(ported) == f"train weight[{row}]"


def test_a_stack_on_another_axis():
    stacked = {"blocks": {"kernel": np.ones((5, 3, 5)), "bias": np.ones((5, 3))}}
    listed = {"h": [dense(5, 5, "torch") for _ in range(3)]}
    spec = "stacked blocks axis 1; train blocks[-2:]"
    assert str(port(spec, stacked, listed)) == "train h[1:]"
    assert str(port(spec, stacked, stacked)) == spec


def test_the_groups_stay_even_if_one_is_empty():
    spec = "train Dense_3; train Dense[:0] as body"
    ported = port(spec, MLPS["Dense_2"], MLPS["fc3"])
    assert unifreeze.plan(MLPS["fc3"], ported).groups == ("train", "body")
    assert unifreeze.summary(MLPS["fc3"], ported).trainable == 18


@pytest.mark.parametrize(
    "target",
    [
        mlp(["fc1", "fc2", "fc3", "fc4"], widths=(3, 8, 8, 8, 5)),
        mlp(["fc1", "fc2", "fc3"], widths=(3, 8, 8, 2)),
        mlp(["fc1", "fc2", "fc3", "fc4"], widths=(3, 8, 9, 8, 2)),
        {"ids": np.arange(3)},
    ],
)
def test_another_architecture_is_an_error_even_where_the_text_would_compile(target):
    with pytest.raises(SpecError, match="not the same architecture"):
        port("train **", MLPS["fc3"], target)


@pytest.mark.parametrize("other", [{"a": (5, 1), "b": (4, 6)}, {"a": (3, 8), "b": (5, 1)}])
def test_equal_sizes_are_not_enough(other):
    source = {"a": np.ones((4, 6)), "b": np.ones((5, 1))}
    with pytest.raises(SpecError, match="not the same architecture"):
        port("train a", source, {name: np.ones(shape) for name, shape in other.items()})


def norms(*names):
    return {name: {"scale": np.ones(4)} for name in names}


BLOCK_NORMS = [
    ("input_layernorm", "post_attention_layernorm"),
    ("attention_norm", "ffn_norm"),
    ("attn_norm", "pre_mlp_norm"),
    ("pre_norm", "post_norm"),
    ("ln_1", "ln_2"),
    ("self_attn_layer_norm", "final_layer_norm"),
]


def test_the_two_norms_of_a_block_are_told_by_their_order_and_not_by_a_shared_word():
    def model(names):
        return {"blocks": [{**norms(*names), "dense": dense(4, 4)} for _ in range(2)]}

    for ours, theirs in itertools.permutations(BLOCK_NORMS, 2):
        ported = port(f"train **.{ours[0]}", model(ours), model(theirs))
        block = unifreeze.mask(model(theirs), ported)["blocks"][1]
        assert [block[name]["scale"] for name in theirs] == [True, False], (ours, theirs)


def test_a_container_that_holds_different_things_in_the_two_models_is_no_clue():
    source = {"stem": {**norms("norm"), "dense": dense(3, 4)}, "encoder": norms("norm")}
    target = {"encoder": {**norms("ln"), "fc": dense(3, 4)}, "top": norms("ln")}
    with pytest.raises(SpecError, match="nothing says which is which"):
        port("train encoder", source, target)


def test_two_stacks_side_by_side_have_no_known_order():
    stack = {name: {"kernel": np.ones((2, 4, 4)), "bias": np.ones((2, 4))} for name in "ab"}
    source = {"stages": jax.tree.map(np.copy, [stack, stack]), "head": dense(4, 2)}
    stages = [[{name: dense(4, 4) for name in "ab"} for _ in range(2)] for _ in range(2)]
    with pytest.raises(SpecError, match="nothing says which is which"):
        port("train stages.1", source, {"stages": stages, "head": dense(4, 2)})


def test_the_resnet_of_the_examples_against_other_peoples():
    target = jax.eval_shape(lambda: resnet.build("linen")[0])
    spec = "train block_group_3.*.{conv_0,shortcut_batchnorm}, logits"
    ported = port(spec, real_trees.tree("resnet18_haiku"), target)
    assert unifreeze.summary(target, ported).trainable == 9 * 512 * (256 + 512) + 1024 + 513_000
