"""Porting between models that hold the same layers in different numbers of arrays."""

import jax
import numpy as np
import pytest
import real_trees

import unifreeze
from unifreeze import MismatchError, SpecError, SpecWarning, port


def shape(*lengths):
    return jax.ShapeDtypeStruct(lengths, np.float32)


def linen(inputs, outputs, *stacked):
    return {"kernel": shape(*stacked, inputs, outputs), "bias": shape(*stacked, outputs)}


def torch(inputs, outputs):
    return {"weight": shape(outputs, inputs), "bias": shape(outputs)}


def assert_means(model, found, expected):
    assert unifreeze.plan(model, found).trained == unifreeze.plan(model, expected).trained, found


TABLES = ["shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"]


def t5_with_copies():
    """As a PyTorch checkpoint that stores each name of the tied table."""
    found = {f"{name}.weight": shape(32128, 512) for name in TABLES}
    for keys, lengths, _ in real_trees.MODELS["t5_linen"]["leaves"]:
        *layer, own = [key for key in keys if key != "params"]
        found[".".join([*layer, "weight"])] = shape(*lengths[:: -1 if own == "kernel" else 1])
    return found


class TestCopies:
    copies, tied = t5_with_copies(), real_trees.tree("t5_linen")

    def test_are_not_mentioned_while_they_are_frozen(self):
        spec = "train decoder.block[-1]"
        assert str(port(spec, self.copies, self.tied)) == spec
        assert str(port(spec, self.tied, self.copies)) == spec

    def test_a_slice_goes_to_each_and_comes_back(self):
        each = "train " + ", ".join(f"{name}.weight[-4:]" for name in TABLES)
        with pytest.warns(SpecWarning, match="taken for copies of 'shared.weight'.*drift apart"):
            assert_means(
                self.copies, port("train shared.weight[-4:]", self.tied, self.copies), each
            )
        with pytest.warns(SpecWarning, match="taken for copies of one array"):
            assert_means(self.tied, port(each, self.copies, self.tied), "train shared.weight[-4:]")

    def test_must_be_treated_alike_unless_rename_says_which_counts(self):
        with pytest.raises(MismatchError, match=r"not treat.*rename=\{'shared': 'shared'\}"):
            port("train decoder", self.copies, self.tied)
        with pytest.warns(SpecWarning, match="'decoder.embed_tokens.weight'.* no counterpart"):
            ported = port("train decoder", self.copies, self.tied, rename={"shared": "shared"})
        assert str(ported) == "train decoder"

    def test_a_head_that_both_models_have_is_no_copy(self):
        untied = self.tied.get("params", self.tied) | {"lm_head": {"kernel": shape(512, 32128)}}
        assert_means(untied, port("train lm_head", self.copies, untied), "train lm_head")

    def test_a_table_of_positions_is_no_copy(self):
        source = {"embed": {"embedding": shape(9, 4)}, "fc": linen(4, 2)}
        with pytest.raises(MismatchError, match="not the same architecture"):
            port("train fc", source, source | {"pos_embed": {"embedding": shape(9, 4)}})


def wrapped(*, lora=True, adapters=("default",)):
    def block():
        query = {"base_layer": torch(4, 4)}
        if lora:
            query["lora_A"] = {"default": {"weight": shape(2, 4)}}
            query["lora_B"] = {"default": {"weight": shape(4, 2)}}
        return {"q_proj": query, "v_proj": torch(4, 4)}

    saved = {name: torch(4, 3) for name in adapters}
    head = {"original_module": torch(4, 3), "modules_to_save": saved}
    return {"base_model": {"model": {"layers": [block(), block()], "score": head}}}


def unwrapped():
    blocks = {f"block_{i}": {"query": linen(4, 4), "value": linen(4, 4)} for i in range(2)}
    return blocks | {"head": linen(4, 3)}


class TestWrappedLayers:
    plain = unwrapped()

    @pytest.mark.parametrize("lora", [False, True])
    def test_the_saved_copy_and_the_base_layer_are_the_layer(self, lora):
        spec = "train **.modules_to_save, **.layers[1].q_proj.base_layer.weight[:1]"
        ported = port(spec, wrapped(lora=lora), self.plain)
        assert_means(self.plain, ported, "train head, block_1.query.kernel[:, :1]")
        with pytest.warns(SpecWarning, match="only the target has .* leaves that frozen"):
            assert_means(wrapped(lora=lora), port(ported, self.plain, wrapped(lora=lora)), spec)

    @pytest.mark.parametrize("added", ["lora_A", "original_module"])
    def test_what_trains_beside_them_is_mentioned(self, added):
        with pytest.warns(SpecWarning, match=f"trains .*{added}.* no counterpart"):
            ported = port(f"train **.{added}, **.v_proj", wrapped(), self.plain)
        assert_means(self.plain, ported, "train **.value")

    def test_two_wrapped_models_keep_every_array(self):
        spec = "train **.lora_B, **.original_module"
        assert str(port(spec, wrapped(), wrapped())) == spec

    def test_one_of_several_adapters_must_be_named(self):
        source = wrapped(adapters=("a", "b"))
        with pytest.raises(MismatchError, match=r"several adapters.*'score.modules_to_save.a'"):
            port("train **.b", source, self.plain)
        rename = {"score.modules_to_save.b": "head"}
        spec = "train **.modules_to_save.b"
        assert_means(self.plain, port(spec, source, self.plain, rename=rename), "train head")


def tower(depth, stacked, name="layers"):
    def block(*axes):
        return {"up": linen(4, 6, *axes), "down": linen(6, 4, *axes)}

    blocks = block(depth) if stacked else [block() for _ in range(depth)]
    return {name: blocks, "head": linen(4, 2)}


@pytest.mark.parametrize("stacked", [(False, False), (False, True), (True, False), (True, True)])
class TestStudent:
    def test_has_the_rules_of_the_chosen_layers(self, stacked):
        teacher, student = tower(7, stacked[0]), tower(3, stacked[1], "blocks")
        rename = {"layers.1": "blocks.0", "layers.3": "blocks.1", "layers.6": "blocks.2"}
        ported = port("train layers[-1], layers[1].up", teacher, student, rename=rename)
        assert_means(student, ported, "train blocks[2], blocks[0].up")
        with pytest.warns(SpecWarning, match="no counterpart"):
            ported = port("train layers[3:5]", teacher, student, rename=rename)
        assert_means(student, ported, "train blocks[1]")

    def test_an_entry_displaces_the_layer_of_that_name(self, stacked):
        teacher, student = tower(7, stacked[0]), tower(3, stacked[1])
        rename = {"layers.6": "layers.2"}
        ported = port("train layers[0], layers[6].up", teacher, student, rename=rename)
        assert_means(student, ported, "train layers[0], layers[2].up")
        with pytest.warns(SpecWarning, match="no counterpart"):
            ported = port("train layers[1:3]", teacher, student, rename=rename)
        assert_means(student, ported, "train layers[1]")

    def test_needs_every_layer_chosen(self, stacked):
        teacher, student = tower(7, stacked[0]), tower(3, stacked[1], "blocks")
        with pytest.raises(SpecError, match="not the same architecture"):
            port("train head", teacher, student, rename={"layers.6": "blocks.2"})


@pytest.mark.parametrize(
    "rename",
    [
        {"**.in_proj_*[8:]": "**.value.*"},
        {"**.in_proj_weight[8:]": "**.value.kernel", "**.in_proj_bias[8:]": "**.value.bias"},
    ],
)
def test_brackets_on_arrays_with_names_of_their_own(rename):
    fused = {"in_proj_weight": shape(12, 4), "in_proj_bias": shape(12), "out_proj": torch(4, 4)}
    source = {"attn": fused}
    target = {"attn": {name: linen(4, 4) for name in ("query", "key", "value", "out")}}
    spec = "train attn.in_proj_weight[8:10], attn.in_proj_bias[8:]"
    ported = port(spec, source, target, rename=rename)
    assert_means(target, ported, "train attn.value.kernel[:, :2], attn.value.bias")


@pytest.mark.parametrize("rename", [{"layers.a": "h.y"}, {"layers.*.a": "h.*.y"}])
def test_an_entry_for_a_stack_may_leave_the_number_out(rename):
    stacked = {"layers": {name: linen(4, 4, 3) for name in "ab"}, "head": linen(4, 2)}
    listed = {"h": [{name: linen(4, 4) for name in "xy"} for _ in range(3)], "head": linen(4, 2)}
    assert_means(listed, port("train layers[1].a", stacked, listed, rename=rename), "train h[1].y")


@pytest.mark.parametrize("second", [{}, {"blocks.*.fc2": "net.layer_*.linear_1"}])
def test_an_entry_for_a_stack_does_not_name_numbered_siblings(second):
    stacked = {"blocks": {name: linen(4, 4, 3) for name in ("fc1", "fc2")}}
    paths = (f"net/layer_{i}/{name}" for i in range(3) for name in ("linear", "linear_1"))
    haiku = {path: {"w": shape(4, 4), "b": shape(4)} for path in paths}
    rename = {"blocks.*.fc1": "net.layer_*.linear"} | second
    assert (
        str(port("train blocks[1].fc1", stacked, haiku, rename=rename)) == "train layer_1.linear_0"
    )


def test_a_stack_on_the_last_axis():
    def last(inputs, outputs):
        return {"kernel": shape(inputs, outputs, 3), "bias": shape(outputs, 3)}

    stacked = {"layers": {"up": last(4, 6), "down": last(6, 4)}, "head": linen(4, 2)}
    spec = "stacked layers axis -1; train layers[1].up, layers[2].down.kernel[:2]"
    listed = "train layers[1].up, layers[2].down.kernel[:2]"
    assert_means(tower(3, False), port(spec, stacked, tower(3, False)), listed)
    assert_means(stacked, port(listed, tower(3, False), stacked), spec)


def mixture(layers_stacked, experts_stacked):
    def expert(*axes):
        return {"up": linen(4, 6, *axes), "down": linen(6, 4, *axes)}

    def block(*axes):
        experts = expert(*axes, 5) if experts_stacked else [expert(*axes) for _ in range(5)]
        return {
            "experts": experts,
            "router": linen(4, 5, *axes),
            "norm": {"scale": shape(*axes, 4)},
        }

    return {
        "layers": block(3) if layers_stacked else [block() for _ in range(3)],
        "head": linen(4, 2),
    }


@pytest.mark.parametrize("form", [(False, False), (False, True), (True, False)])
def test_experts_that_are_stacked_inside_stacked_layers(form):
    spec = "train layers[1].experts[3].up, layers[2].router"
    ours, both = mixture(*form), mixture(True, True)
    own = "train layers.experts.up.*[1:2, 3:4], layers.router.*[2]"
    assert_means(both, port(spec, ours, both), own)
    assert_means(ours, port(own, both, ours), spec)
