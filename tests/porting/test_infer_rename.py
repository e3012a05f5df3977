"""What `infer_rename` takes for sure, what it asks about, and what it lets pass."""

import ast
import itertools

import equinox as eqx
import jax
import numpy as np
import pytest
import zoo
from safetensors.numpy import save_file

from unifreeze import MismatchError, SpecError, infer_rename, transfer

marks = itertools.count(1)


def full(*shape):
    return np.full(shape, next(marks), np.float32)


def dense(inputs, outputs, *stacked):
    return {"kernel": full(*stacked, inputs, outputs), "bias": full(*stacked, outputs)}


def norm(width=4):
    return {"scale": full(width), "bias": full(width)}


def blocks(make, name="blocks", depth=3):
    return {name: [make() for _ in range(depth)]}


def hint(source, target, match, **options):
    with pytest.raises(MismatchError, match=match) as caught:
        infer_rename(source, target, **options)
    return ast.literal_eval(str(caught.value).rpartition("rename=")[2])


@pytest.mark.parametrize("name", ["convnet", "transformer"])
def test_names_that_line_up_need_nothing(name):
    listed, other = (
        zoo.build(name, "haiku").params,
        zoo.build(name, "linen", name != "convnet").params,
    )
    assert infer_rename(listed, other) == infer_rename(other, listed) == {}


@pytest.mark.parametrize("case", [("convnet", "equinox"), ("transformer", "linen", True)], ids=str)
def test_a_file_with_other_names_computes_the_same(case, tmp_path):
    def renamed(key):
        for old, new in {"blocks": "h", "stem": "first", "head": "fc", "query": "q_proj"}.items():
            key = key.replace(old, new)
        return key.replace(".conv.", ".c.").replace("mlp.up", "ffn.fc1").replace("attn", "att")

    def in_torch(key, value):
        axes = (3, 2, 0, 1) if value.ndim == 4 else None
        return np.ascontiguousarray(value if "embed" in key else value.transpose(axes))

    weights, model = zoo.weights(case[0], seed=1), zoo.build(*case)
    save_file({renamed(k): in_torch(k, x) for k, x in weights.items()}, tmp_path / "m.safetensors")
    rename = infer_rename(tmp_path / "m.safetensors", model.params)
    loaded, _ = transfer(tmp_path / "m.safetensors", model.params, rename=rename)
    expected = jax.jit(zoo.reference.loss, static_argnums=0)(case[0], weights, model.batch)
    np.testing.assert_allclose(eqx.filter_jit(model.loss)(loaded, model.batch), expected, rtol=1e-5)


def test_a_train_state_and_shapes():
    source = {"params": {"a": dense(3, 4), "b": dense(4, 2)}, "opt_state": {"a": dense(3, 4)}}
    target = jax.eval_shape(lambda: {"x": dense(3, 4), "y": dense(4, 2)})
    assert infer_rename(source, target) == {"a": "x", "b": "y"}


class TestNumbers:
    def test_of_layers_side_by_side_show_nothing(self):
        source = blocks(lambda: {f"Dense_{i}": dense(4, 4) for i in range(3)})
        target = blocks(lambda: {f"w{i + 1}": dense(4, 4) for i in range(3)})
        shown = hint(source, target, r"(?s)'blocks.0.Dense_0.weight'.*'blocks.0.w1.weight'")
        assert shown == {"**.Dense_1": "**.w2", "**.Dense_2": "**.w3"}
        rename = infer_rename(source, target, rename={"**.Dense_0": "**.w3", "**.Dense_1": "**.w1"})
        loaded, _ = transfer(source, target, rename=rename)
        assert loaded["blocks"][2]["w2"]["bias"][0] == source["blocks"][2]["Dense_2"]["bias"][0]

    def test_of_an_mlps_equal_layers_show_nothing(self):
        widths = list(itertools.pairwise((3, 8, 8, 8, 2)))
        source = {f"Dense_{i}": dense(*pair) for i, pair in enumerate(widths)}
        target = {f"fc{i + 1}": dense(*pair) for i, pair in enumerate(widths)}
        shown = hint(source, target, "nothing says for sure")
        assert infer_rename(source, target, rename=shown) == {
            f"Dense_{i}": f"fc{i + 1}" for i in range(4)
        }

    def test_do_not_count_through_the_head(self):
        source = {"Dense_0": dense(4, 4), "Dense_1": dense(4, 4)}
        hint(source, {"fc1": dense(4, 4), "fc2": dense(4, 4)}, "nothing says for sure")

    def test_of_two_lists_are_their_order(self):
        source = {"net": {i: dense(4, 4) for i in (0, 2, 4)}}
        rename = infer_rename(source, {"layers": [dense(4, 4) for _ in range(3)]})
        assert rename == {"net": "layers", "net.2": "layers.1", "net.4": "layers.2"}

    def test_count_where_shapes_show_them_in_another_block(self):
        def model(first, second, inputs):
            return {"blocks": [{first: dense(n, 4), second: dense(4, 4)} for n in inputs]}

        rename = infer_rename(model("conv1", "conv2", (3, 4)), model("conv_0", "conv_1", (3, 4)))
        assert rename == {"blocks.*.conv1": "blocks.*.conv_0", "blocks.*.conv2": "blocks.*.conv_1"}
        hint(model("conv1", "conv2", (4, 4)), model("conv_0", "conv_1", (4, 4)), "for sure")
        hint(model("conv1", "conv2", (3, 4)), model("conv_1", "conv_0", (3, 4)), "for sure")

    def test_of_three_norms_are_not_their_order(self):
        """One model makes the shortcut first, and the other last."""

        def model(linear, scale, widths):
            def block():
                layers = {f"{linear}_{i}": dense(*pair) for i, pair in enumerate(widths)}
                return layers | {f"{scale}_{i}": norm() for i in range(3)}

            return blocks(block)

        source = model("linear", "layer_norm", [(2, 4), (3, 4), (4, 4)])
        hint(source, model("Dense", "LayerNorm", [(3, 4), (4, 4), (2, 4)]), "layer_norm_0")


@pytest.mark.parametrize(
    ("ours", "theirs"), [("ln_pre", "ln_post"), ("q_proj", "key"), ("query_key_value", "qkv")]
)
def test_a_size_does_not_join_what_names_tell_apart(ours, theirs):
    source, target = ({name: dense(4, 12), "fc": dense(4, 2)} for name in (ours, theirs))
    assert hint(source, target, "for sure") == {ours: theirs}
    assert infer_rename(source, target, rename={ours: theirs}) == {ours: theirs}


class TestModelsThatDiffer:
    @staticmethod
    def body(name="blocks"):
        return blocks(lambda: {"mix": dense(4, 4), "norm": norm()}, name)

    def test_in_their_heads(self):
        source, target = self.body("h") | {"fc": dense(4, 9)}, self.body() | {"head": dense(4, 2)}
        assert infer_rename(source, target) == {"h": "blocks"}
        assert infer_rename(source, self.body("h") | {"fc": dense(4, 2)}) == {}

    def test_in_a_layer_that_only_one_has(self):
        source = self.body("h") | {"pooler": dense(4, 4), "fc": dense(4, 2)}
        target = self.body() | {"fc": dense(4, 2)}
        assert infer_rename(source, target) == {"h": "blocks"}
        assert infer_rename(target, source) == {"blocks": "h"}

    def test_in_two_layers_that_happen_to_be_as_large(self):
        source = self.body("h") | {"pooler": dense(4, 4), "head": dense(4, 2)}
        target = self.body() | {"transform": dense(4, 4), "ln": norm(), "head": dense(4, 9)}
        hint(source, target, r"(?s)pooler.*transform")

    def test_in_one_of_two_norms(self):
        source = self.body("h") | {"first": norm(), "last": norm(), "fc": dense(4, 2)}
        target = self.body() | {"ln": norm(), "fc": dense(4, 2)}
        hint(source, target, r"(?s)'first.weight'.*'last.weight'.*'ln.weight'")
        assert infer_rename(source, target, rename={"last": "ln"}) == {"h": "blocks", "last": "ln"}

    def test_in_a_table_that_a_hint_names(self):
        source = self.body("h") | {"wte": {"embedding": full(9, 4)}}
        target = self.body() | {"embed": {"embedding": full(11, 4)}}
        rename = infer_rename(source, target, rename={"wte": "embed"})
        assert transfer(source, target, rename=rename, grow="embed")[1].grown == ("embed.weight",)

    def test_in_a_tied_head(self):
        source = self.body("h") | {"wte": {"embedding": full(9, 4)}}
        target = self.body() | {"embed": {"embedding": full(9, 4)}, "out": {"kernel": full(4, 9)}}
        rename = infer_rename(source, target, rename={"wte": ["embed", "out"]})
        assert rename == {"h": "blocks", "wte": ["embed", "out"]}

    def test_in_their_depth(self):
        teacher = blocks(lambda: {"a": dense(4, 6), "b": dense(6, 4)}, "h", 6)
        student = blocks(lambda: {"up": dense(4, 6), "down": dense(6, 4)}, "blocks", 2)
        teacher["fc"], student["fc"] = dense(4, 2), dense(4, 2)
        hint(teacher, student, "for sure")
        rename = infer_rename(teacher, student, rename={"h.0": "blocks.0", "h.5": "blocks.1"})
        loaded, _ = transfer(teacher, student, rename=rename)
        assert loaded["blocks"][1]["down"]["bias"][0] == teacher["h"][5]["b"]["bias"][0]


def test_a_fused_layer_shows_the_brackets_for_its_own_sizes():
    separate = blocks(lambda: {"q": dense(8, 8), "k": dense(8, 2), "v": dense(8, 2)})
    fused = blocks(lambda: {"qkv": dense(8, 12)}, "h")
    shown = hint(separate, fused, "is fused")
    assert shown == {"**.q": "**.qkv[:8]", "**.k": "**.qkv[8:10]", "**.v": "**.qkv[10:]"}
    loaded, _ = transfer(separate, fused, rename=infer_rename(separate, fused, rename=shown))
    expected = [separate["blocks"][1][name]["bias"] for name in "qkv"]
    assert (loaded["h"][1]["qkv"]["bias"] == np.concatenate(expected)).all()


def test_experts_in_a_stack_of_layers():
    def expert(names, *axes):
        return dict(zip(names, (dense(4, 6, *axes), dense(6, 4, *axes)), strict=True))

    source = blocks(lambda: {"experts": [expert("ab") for _ in range(5)], "gate": dense(4, 5)}, "h")
    target = {"layers": {"experts": expert(["up", "down"], 3, 5), "router": dense(4, 5, 3)}}
    loaded, _ = transfer(source, target, rename=infer_rename(source, target))
    expected = [[x["b"]["bias"] for x in block["experts"]] for block in source["h"]]
    assert (loaded["layers"]["experts"]["down"]["bias"] == np.array(expected)).all()


def test_statistics_without_parameters_need_their_own_entries():
    def model(layer, *norms):
        stats = {name: {"mean": full(4), "var": full(4)} for name in norms}
        return {"params": {layer: dense(3, 4), "fc": dense(4, 2)}, "batch_stats": stats}

    source, target = model("a", "bn1", "bn2"), model("b", "bn_0", "bn_1")
    with pytest.raises(MismatchError, match="running statistics and no parameters"):
        infer_rename(source, target)
    hints = {"bn1": "bn_0", "bn2": "bn_1"}
    assert infer_rename(source, target, rename=hints) == {"a": "b", **hints}


@pytest.mark.parametrize(
    ("rename", "message"),
    [({"c": "x"}, "nothing in the source matches"), ({"a": "z"}, "target"), ("a", "is a dict")],
)
def test_a_bad_hint(rename, message):
    with pytest.raises(SpecError, match=message):
        infer_rename(
            {"a": dense(3, 4), "b": dense(4, 2)},
            {"x": dense(3, 4), "y": dense(4, 2)},
            rename=rename,
        )
