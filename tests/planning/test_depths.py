"""`@stem`, and the depths that `layerwise` goes by.

`timm_depths.json.gz` has the names and shapes of small models of timm 1.0.32 (Apache-2.0), and the
exponent of each array's `lr_scale` from `timm.optim.param_groups_layer_decay`.
"""

import gzip
import json
import math
import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import real_trees
import zoo

import unifreeze
from unifreeze import SpecError

TIMM = json.loads(gzip.decompress(Path(__file__).with_name("timm_depths.json.gz").read_bytes()))
ALL = "train ** layerwise 0.5"


def shape(*lengths):
    return jax.ShapeDtypeStruct(lengths, np.float32)


def dense(takes=8, gives=8):
    return {"kernel": shape(takes, gives), "bias": shape(gives)}


def conv(takes=8, gives=8):
    return {"kernel": shape(2, 2, takes, gives)}


def norm(width=8):
    return {"scale": shape(width), "bias": shape(width)}


def table():
    return {"embedding": shape(50, 8)}


def block(width=8):
    return {"norm": norm(width), "up": dense(width, 4 * width), "down": dense(4 * width, width)}


def residual(width=8):
    return {"Conv_0": conv(width, width), "Conv_1": conv(width, width), "BatchNorm_0": norm(width)}


def stacked(layer, count):
    return jax.tree.map(lambda x: shape(count, *x.shape), layer)


def model(**beside):
    """Three blocks, so the stem's exponent is 4."""
    return {"blocks": [block()] * 3, **beside}


def exponents(params, spec=ALL):
    """For each array that trains, the exponent of one half in its rate, or one for each layer."""
    found = {}
    for row in unifreeze.plan(params, spec).rows():
        if row["rate"] is not None:
            ranges = row["slice"][0] if row["slice"] else [(0, 1)]
            layers = (i for start, stop in ranges for i in range(start, stop))
            found.setdefault(row["path"], {}).update(dict.fromkeys(layers, -math.log2(row["rate"])))
    lists = {path: [x[i] for i in sorted(x)] for path, x in found.items()}
    return {path: values if values[1:] else values[0] for path, values in lists.items()}


def of_layers(params, spec=ALL):
    """The exponents of the layers outside `blocks`."""
    found = exponents(params, spec).items()
    return {re.sub(r"\.(weight|bias)$", "", k): v for k, v in found if not k.startswith("blocks")}


def trained(params, spec):
    return set(exponents(params, spec))


def offered(params, spec, match):
    with pytest.raises(SpecError, match=match) as error:
        unifreeze.plan(params, spec)
    return re.findall(r"^    (@\w+ = .*  #.*)$", str(error.value), re.MULTILINE)


@pytest.mark.parametrize("name", TIMM["models"])
def test_the_exponents_are_those_of_timm(name):
    arrays = TIMM["models"][name]["arrays"]
    params = {path: shape(*lengths) for path, (lengths, _) in arrays.items()}
    plan = unifreeze.plan(params, ALL)
    keys = {plan.view.path(i): leaf.keys[0] for i, leaf in enumerate(plan.view.leaves)}
    expected = {path: exponent for path, (_, exponent) in arrays.items()}
    assert {keys[path]: x for path, x in exponents(params).items()} == expected
    deepest = {path for path in expected if expected[path] == max(expected.values())}
    assert {keys[path] for path in trained(params, "train @stem")} == deepest


@pytest.mark.parametrize(("name", "framework", "is_stacked"), zoo.CASES)
def test_every_framework_agrees_listed_or_stacked(name, framework, is_stacked):
    found = exponents(zoo.build(name, framework, is_stacked).params)
    by_module = {}
    for path, value in found.items():
        module, count = re.search(r"(blocks|stem|embed|norm|head)[._]?(\d*)", path).groups()
        for i, x in enumerate(value) if isinstance(value, list) else [(count, value)]:
            by_module.setdefault(f"{module}{i}", set()).add(x)
    expected = {f"blocks{i}": {zoo.DEPTH - i} for i in range(zoo.DEPTH)} | {"head": {0}}
    first = {"embed": {5}, "norm": {1}} if name == "transformer" else {"stem": {5}}
    assert by_module == expected | first


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("bert_minilm_equinox", "embeddings"),
        ("gpt2_linen", "transformer.{wte,wpe}"),
        ("resnet18_equinox", "conv1, bn"),
        ("resnet18_haiku", "initial_conv, initial_batchnorm"),
        ("vit_equinox", "cls_token, global_pos_embed, patch_embed"),
        ("vit_linen", "vit.embeddings"),
    ],
)
def test_the_stems_of_real_models(name, stem):
    params = real_trees.tree(name)
    assert trained(params, "train @stem") == trained(params, f"train {stem}")


def test_depth_is_that_in_the_whole_model_whatever_is_selected():
    listed = model(embed=table(), head=dense(8, 3))
    assert set(exponents(listed, "train blocks[0] layerwise 0.5").values()) == {3}
    assert of_layers(listed, "train embed layerwise 0.5 lr 0.25") == {"embed": 6}
    scanned = listed | {"blocks": stacked(block(), 4)}
    assert exponents(scanned, "train blocks[1:3].up.bias layerwise 0.5") == {
        "blocks.up.bias": [3, 2]
    }
    assert exponents(scanned, "train blocks.up.bias[:, :2] layerwise 0.5") == {
        "blocks.up.bias": [4, 3, 2, 1]
    }


@pytest.mark.parametrize(
    "layers",
    [
        {"embed": (table(), 4), "LayerNorm_0": (norm(), 1)},
        {"Embed_0": (table(), 4), "Embed_1": (table(), 4), "Dense_0": (dense(8, 50), 0)},
        {"Dense_0": (dense(5, 8), 4), "Dense_1": (dense(8, 3), 0)},
        {"Dense_0": (dense(5, 6), 4), "Dense_1": (dense(6, 8), 4), "Dense_2": (dense(8, 3), 0)},
        {"Conv_0": (conv(3, 8), 4), "LayerNorm_0": (norm(), 1), "cls": (shape(1, 1, 8), 4)},
        {"conv1": (conv(5, 8), 4), "conv2": (conv(), 4), "layer_norm": (norm(), 1)},
        {"post_embed_norm": (norm(), 4), "ln_f": (norm(), 1), "fc_norm": (norm(), 0)},
        {"pooler": (dense(), 0), "mlm_head": (dense(8, 50), 0), "nsp_head": (dense(8, 2), 0)},
        {f"LayerNorm_{i}": (norm(), 3 - i) for i in range(3)},
        {"Dense_0": (dense(48, 8), 4), "pos_embed": (table(), 4), "Dense_1": (dense(40, 3), 0)},
        {"aux_input": (dense(3, 8), 4), "aux_embed": (table(), 4), "token_head": (dense(), 0)},
        {"embed": (table(), 4), "head": (dense(40, 8), 0)},
        {"pre_logits": (dense(8, 13), 0), "classifier": (dense(13, 8), 0)},
    ],
    ids=",".join,
)
def test_layers_beside_the_blocks(layers):
    params = model(**{name: layer for name, (layer, _) in layers.items()})
    assert of_layers(params) == {name: exponent for name, (_, exponent) in layers.items()}


def test_a_batch_norm_goes_with_its_convolution():
    params = {f"blocks_{i}": residual() for i in range(3)}
    params |= {"Conv_0": conv(3, 8), "BatchNorm_0": norm(), "BatchNorm_1": norm()}
    assert of_layers(params) == {"Conv_0": 4, "BatchNorm_0": 4, "BatchNorm_1": 1}


def test_a_sequence_is_read_in_its_order():
    layers = [dense(), norm(), block(), block(), dense(), block(), norm(), dense(), norm(), dense()]
    found = exponents({"layers": layers})
    outside = [found[f"layers.{i}.bias"] for i in (0, 1, 4, 6, 7, 8, 9)]
    assert outside == [4, 4, 1, 1, 0, 0, 0]


WIDTHS = (8, 12, 20)
MERGES = [dense(4 * 8, 12), dense(4 * 12, 20)]


def stages(first, second, third, *, scanned=False):
    sizes = zip(WIDTHS, (3, 2, 2), strict=True)
    blocks = [stacked(block(n), count) if scanned else [block(n)] * count for n, count in sizes]
    beside = ({"downsample": x} if x else {} for x in (first, second, third))
    return {"stages": [{"blocks": x} | more for x, more in zip(blocks, beside, strict=True)]}


@pytest.mark.parametrize(
    "params",
    [
        stages(None, *MERGES),
        stages(*MERGES, None),
        stages(*MERGES, None, scanned=True),
        stages(None, None, None) | {"downsample_layers": MERGES},
        {f"Block_{i}": block(WIDTHS[i // 2]) for i in range(6)}
        | {f"PatchMerging_{i}": merge for i, merge in enumerate(MERGES)},
    ],
    ids=["ahead", "behind", "scanned", "apart", "flat"],
)
def test_a_downsampling_goes_with_the_next_block_wherever_it_is_stored(params):
    params = params | {"embed": table()}
    blocks = ["@blocks = stages[:].blocks[:]"] if "stages" in params else []
    found = exponents(params, [*blocks, ALL])
    between = [x for path, x in found.items() if re.search("(sample|Merging).*bias", path)]
    assert between == [4, 2]
    assert trained(params, [*blocks, "train @stem"]) == {"embed.weight"}


def test_a_list_of_downsamplings_may_start_with_the_stem():
    params = stages(None, None, None) | {"downsample_layers": [conv(3, 8), *MERGES]}
    assert trained(params, "train @stem") == {"downsample_layers.0.weight"}


class Tied(eqx.Module):
    blocks: list
    embed: eqx.nn.Embedding
    lm_head: eqx.nn.Linear


def test_a_tied_table_is_stem_at_both_of_its_paths():
    def build():
        key = jax.random.key(0)
        blocks = [eqx.nn.MLP(8, 8, 8, 1, key=key)] * 3
        both = Tied(blocks, eqx.nn.Embedding(50, 8, key=key), eqx.nn.Linear(8, 50, key=key))
        return eqx.nn.Shared(both, lambda m: m.lm_head.weight, lambda m: m.embed.weight)

    params = eqx.filter_eval_shape(build)
    for spec in (ALL, "train **.lm_head layerwise 0.5"):
        found = {k.split(".", k.count(".") - 1)[-1]: v for k, v in exponents(params, spec).items()}
        assert (found["embed.weight"], found["lm_head.bias"]) == (4, 0)
    found = exponents(params, ["@head = **.lm_head", ALL])
    assert [x for path, x in found.items() if "embed" in path] == [0]


def test_stored_order_counts_only_where_a_container_keeps_it():
    class Model(eqx.Module):
        warp: dict
        blocks: list
        adapt: dict

    layers = {"warp": dense(), "blocks": [block()] * 3, "adapt": dense()}
    assert of_layers(Model(**layers)) == {"warp": 4, "adapt": 0}
    assert offered(layers, ALL, "depth of 'adapt', 'warp'")


@pytest.mark.torch
@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_torch_module_agrees_with_the_others(name):
    in_torch = pytest.importorskip("zoo.in_torch", exc_type=ModuleNotFoundError)
    assert exponents(in_torch.build(name)) == exponents(zoo.build(name, "nnx").params)


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("mystery", {"mystery": dense(), "embed": table(), "head": dense(8, 3)}),
        ("mystery", {"mystery": shape(8)}),
        ("Dense_0", {"Dense_0": dense(), "Dense_1": dense(8, 3)}),
        ("LayerNorm_0", {"LayerNorm_0": norm(), "LayerNorm_1": norm(), "embed": table()}),
        ("norm", {"norm": norm(), "final_norm": norm()}),
        ("fc", {"fc": dense(5, 8), "out": dense(8, 3)}),
        ("class_embed", {"class_embed": dense(8, 3)}),
        # A head on the flattened features, or a second way in.
        ("Dense_0", {"embed": table(), "Dense_0": dense(40, 8), "Dense_1": dense(8, 3)}),
        ("linear", {"embed": table(), "linear": dense(40, 8)}),
        ("Conv_0", {"embed": table(), "Conv_0": conv()}),
        ("linear", {"linear": dense()}),
        # The name says one end, and the widths or another word the other.
        ("head_camera", {"embed": table(), "head_camera": dense(3, 8)}),
        ("aux_encoder", {"aux_encoder": {"a": dense(16, 12), "b": dense(12, 8)}}),
        ("last_action_proj", {"last_action_proj": dense(3, 8)}),
        ("readout_token", {"readout_token": shape(1, 1, 8), "head": dense(8, 3)}),
        ("token_decoder", {"token_decoder": dense()}),
        ("embedding_proj", {"embedding_proj": dense(8, 32)}),
        ("token_mlp", {"token_mlp": {"a": dense(), "b": dense(8, 11)}}),
    ],
)
def test_a_layer_in_doubt_is_an_error_only_if_selected_and_each_fix_works(name, beside):
    params = model(**beside)
    lines = offered(params, ALL, f"depth of '{name}'")
    others = of_layers(params, f"train ** except {name} layerwise 0.5")
    assert others.keys() == beside.keys() - {name}
    layers = of_layers(params, f"train {name}")
    for line, exponent in zip(lines, (4, 1, 0), strict=True):
        assert of_layers(params, [line, ALL]) == others | dict.fromkeys(layers, exponent)
    own = trained(params, f"train {name}")
    with_it, *without = offered(params, "train @stem", f"holds '{name}'")
    assert own <= trained(params, [with_it, "train @stem"])
    for line in without:
        assert trained(params, [line, "train @stem"]) == {"embed.weight"}


def test_the_fixes_build_on_the_definitions_of_the_spec():
    params = model(embed=table(), a=dense(), b=dense(), head=dense(8, 3))
    own = ["@stem = embed, a", "@head = head"]
    before, last, head = offered(params, [*own, ALL], "(?s)depth of 'b'.*in place of your own")
    assert of_layers(params, [before, own[1], ALL])["b"] == 4
    assert of_layers(params, [last, own[1], ALL])["b"] == 1
    found = of_layers(params, [own[0], head, ALL])
    assert found == {"embed": 4, "a": 4, "b": 0, "head": 0}


def test_in_its_own_definition_the_stem_is_the_built_in_one():
    params = model(embed=table(), a=shape(8), b=shape(8))
    assert trained(params, "@stem = @stem, a except b; train @stem") == {"embed.weight", "a"}
    assert trained(params, "@head = a, b; train @stem") == {"embed.weight"}
    for line in offered(params, "@stem = @stem, a; train @stem", "holds 'b'"):
        found = trained(params, [line, "train @stem"])
        assert found == {"embed.weight", "a"} | ({"b"} if "if so" in line else set())
    spec = "@stem = @stem, a, b; @head = ** except @stem, @blocks; train @head"
    assert trained(params | {"c": dense(8, 3)}, spec) == {"c.weight", "c.bias"}


def test_the_definitions_of_a_spec_win():
    params = model(embed=table(), embedding_norm=norm(), head=dense(8, 3))
    assert of_layers(params)["embedding_norm"] == 4
    assert of_layers(params, ["@stem = embed", ALL])["embedding_norm"] == 1
    assert of_layers(params, ["@head = embed", "@stem = head", ALL])["embed"] == 0
    found = exponents(params, ["@head = head, blocks[-1]", ALL])
    assert [found[f"blocks.{i}.up.bias"] for i in range(3)] == [2, 1, 0]


def test_layers_that_are_no_blocks_go_by_their_place_listed_or_stacked():
    blocks = "@blocks = blocks[1:3], blocks[4]"
    listed = exponents({"blocks": [block()] * 6}, [blocks, ALL])
    scanned = {"blocks": stacked(block(), 6)}
    assert [listed[f"blocks.{i}.up.bias"] for i in range(6)] == [4, 3, 2, 1, 1, 0]
    assert exponents(scanned, [blocks, ALL])["blocks.up.bias"] == [4, 3, 2, 1, 1, 0]
    assert exponents(scanned, [blocks, "train @stem layerwise 0.5"])["blocks.up.bias"] == 4


def test_two_towers_are_an_error_that_says_what_to_define():
    tower = model(embed=table(), norm=norm())
    params = {"decoder": tower, "encoder": tower, "head": dense(8, 3)}
    both, encoder, _ = offered(params, ALL, "several runs of blocks")
    found = exponents(params, [both, ALL])
    names = ("encoder.embed.weight", "decoder.embed.weight", "encoder.blocks.0.up.bias")
    assert [found[name] for name in names] == [7, 7, 6]
    assert [found[f"{name}.bias"] for name in ("encoder.norm", "decoder.norm", "head")] == [3, 1, 0]
    assert exponents(params, [encoder, "train encoder layerwise 0.5"])[names[0]] == 4
    assert offered(params, [encoder, ALL], "depth of 'decoder'")
    assert trained(params, "train decoder.@stem") == {"decoder.embed.weight"}
    with pytest.raises(SpecError, match="several runs"):
        unifreeze.plan(params, "train @stem")


def test_a_model_may_have_no_stem_or_no_blocks():
    params = model(head=dense(8, 3))
    with pytest.raises(SpecError, match="nothing with parameters comes before"):
        unifreeze.plan(params, "train @stem")
    assert trained(params, "train @stem?, head") == {"head.weight", "head.bias"}
    with pytest.raises(SpecError, match="no run of repeated blocks"):
        unifreeze.plan({"head": dense()}, ALL)


def test_a_stack_may_hold_leaves_without_a_layer_axis():
    def layer(key):
        return [eqx.nn.MLP(8, 8, 8, 1, key=key), eqx.nn.Dropout(0.1)]

    keys = jax.ShapeDtypeStruct((3, 2), np.uint32)
    params = {"embed": table(), "blocks": eqx.filter_eval_shape(eqx.filter_vmap(layer), keys)}
    assert exponents(params)["blocks.0.layers.0.bias"] == [3, 2, 1]
    assert trained(params, "train @stem") == {"embed.weight"}


def test_what_a_definition_leaves_out_is_not_where_it_was_inferred():
    params = model(embed=table(), token_proj=dense(), pooler=dense(), head=dense(8, 3))
    inferred = {"embed": 4, "token_proj": 4, "pooler": 0, "head": 0}
    assert of_layers(params) == of_layers(params, ["@head = head", ALL]) == inferred
    for line in ("@stem = @stem except token_proj", "@stem = embed except token_proj"):
        assert of_layers(params, [line, ALL]) == inferred | {"token_proj": 1}
    assert of_layers(params, ["@head = @head except pooler", ALL]) == inferred | {"pooler": 1}
    lines = offered(params, ["@stem = embed", ALL], "depth of 'token_proj'")
    assert [of_layers(params, [line, ALL])["token_proj"] for line in lines] == [4, 1, 0]


@pytest.mark.parametrize(
    ("beside", "meant"),
    [
        ({"Conv_0": conv(3, 8), "Conv_1": conv(), "head": dense(8, 3)}, [4, 1, 0]),
        ({"Dense_0": dense(3, 8), "Dense_1": dense()}, [4, 4]),
        ({"encoder": dense(), "decoder": dense()}, [4, 0]),
        ({"LayerNorm_0": norm(), "Dense_0": dense(), "LayerNorm_1": norm()}, [1, 0, 0]),
    ],
    ids=["convolutions", "inputs", "both ends", "masked head"],
)
def test_one_of_the_offered_lines_is_right(beside, meant):
    params, expected = model(**beside), dict(zip(beside, meant, strict=True))
    assert expected in [of_layers(params, [line, ALL]) for line in offered(params, ALL, "depth of")]
    if stem := [name for name in beside if expected[name] == 4]:
        lines = offered(params, "train @stem", "in doubt")
        stems = [trained(params, [line, "train @stem"]) for line in lines]
        assert trained(params, f"train {', '.join(stem)}") in stems


def test_the_offered_exception_and_head_leave_nothing_out():
    params = model(Dense_0=dense(3, 8), Dense_1=dense(), Dense_2=dense(8, 3), odd=dense())
    with pytest.raises(SpecError) as error:
        unifreeze.plan(params, ALL)
    excepted = re.search("'(except .*?)'", str(error.value))[1]
    assert of_layers(params, f"train ** {excepted} layerwise 0.5") == {"Dense_0": 4, "Dense_2": 0}
    head = offered(params, ALL, "depth of")[2]
    assert trained(params, [head, "train @head"]) == trained(params, "train Dense_{1,2}, odd")


MLP = [dense(3, 8), dense(), dense(), dense(8, 2)]
CNN = {"Conv_0": conv(3, 8), "Conv_1": conv(8, 16), "Dense_0": dense(1600, 8), "Dense_1": MLP[-1]}


@pytest.mark.parametrize(
    ("params", "meant"),
    [
        ({"layers": MLP}, [3, 2, 1, 0]),
        ({f"Dense_{i}": layer for i, layer in enumerate(MLP)}, [3, 2, 1, 0]),
        (CNN, [2, 2, 1, 0]),
    ],
    ids=["list", "numbered", "cnn"],
)
def test_the_output_layer_of_a_plain_network_is_no_block(params, meant):
    head, block = offered(params, ALL, "is the output layer")
    assert list(of_layers(params, [head, ALL]).values()) == meant
    assert list(of_layers(params, [block, ALL]).values()) == [x + 1 for x in meant]


def test_a_plain_network_needs_no_line_if_its_head_is_named():
    params = {"fc1": MLP[0], "fc2": MLP[1], "out": MLP[-1]}
    assert of_layers(params) == {"fc1": 2, "fc2": 1, "out": 0}


def test_convolutions_and_dense_layers_are_offered_in_order_up_to_the_output():
    params = CNN | {"Dense_0": dense(64, 8)}
    first, *_ = offered(params, ALL, "several runs")
    assert list(of_layers(params, [first, ALL]).values()) == [3, 2, 1, 0]


def test_the_stem_of_several_runs_offers_their_order_and_the_stems_that_they_have():
    params = {"embed": table(), "dense_layers": [block()] * 2, "moe_layers": [block()] * 3}
    first, *_ = offered(params, "train @stem", "several runs")
    assert trained(params, [first, "train @stem"]) == {"embed.weight"}
    assert exponents(params, [first, ALL])["dense_layers.0.up.bias"] == 5
    with pytest.raises(SpecError, match=r"one tower, write 'encoder.@stem'\.$"):
        unifreeze.plan({"encoder": model(embed=table()), "decoder": model()}, "train @stem")


def test_layers_that_lie_side_by_side_are_no_towers():
    params = {f"attention_{i}": {name: dense() for name in "qkvo"} for i in range(2)}
    params |= {f"linear_{i}": dense(*[8, 32][:: (-1) ** i]) for i in range(4)}
    for spec in (ALL, "train @stem"):
        assert not offered(params, spec, "side by side")


TWO_STAGES = {f"blocks_{i}": residual(width) for i, width in enumerate((8, 8, 16, 16))}
TWO_STAGES |= {"Conv_0": conv(3, 8), "BatchNorm_0": norm(), "Dense_0": dense(16, 3)}


def test_a_plain_layer_between_stages_goes_with_the_next_block_and_its_norm_with_it():
    params = TWO_STAGES | {"Conv_1": conv(8, 16), "BatchNorm_1": norm(16)}
    expected = {"Conv_0": 5, "BatchNorm_0": 5, "Conv_1": 2, "BatchNorm_1": 2, "Dense_0": 0}
    assert of_layers(params) == expected
    assert of_layers(params | {"BatchNorm_2": norm(16)}) == expected | {"BatchNorm_2": 1}
    assert of_layers(params, "train @stem").keys() == {"Conv_0", "BatchNorm_0"}
    as_block = "@blocks = blocks[:2], Conv_1, blocks[2:]"
    assert list(of_layers(params, [as_block, ALL]).values()) == [6, 3, 6, 3, 0]
    assert of_layers(params, [as_block, "train @stem"]).keys() == {"Conv_0", "BatchNorm_0"}


def test_numbers_do_not_place_a_layer_where_other_blocks_may_run_between():
    params = model(Conv_0=conv(3, 8), Conv_1=conv(), Conv_2=conv())
    assert offered(params, ["@blocks = blocks[0], Conv_1, blocks[1:]", ALL], "depth of 'Conv_2' ")
    params = model(convs=[conv(3, 8), conv()])
    blocks = "@blocks = blocks[0], convs[1], blocks[1:]"
    stem, *_ = offered(params, [blocks, ALL], "depth of 'convs.0'")
    assert of_layers(params, [blocks, stem, ALL]) == {"convs.0": 5, "convs.1": 3}
    assert offered(params, [blocks, "train @stem"], "holds 'convs.0'")


def test_a_norm_that_fits_a_downsampling_and_the_last_block_is_in_doubt():
    params = TWO_STAGES | {"Downsample_0": conv(8, 16), "BatchNorm_1": norm(16)}
    _, final, _ = offered(params, ALL, "(?s)depth of 'BatchNorm_1'.*to the power 2")
    assert of_layers(params, [final, ALL])["BatchNorm_1"] == 1
    found = of_layers(
        params, "train ** except BatchNorm_1 layerwise 0.5; train BatchNorm_1 lr 0.25"
    )
    assert found["BatchNorm_1"] == found["Downsample_0"] == 2


class WithShared(eqx.Module):
    shared: eqx.nn.Shared
    pos_embed: jax.Array
    blocks: list

    def __init__(self, owner, *, bias):
        key = jax.random.key(0)
        both = eqx.nn.Embedding(50, 8, key=key), eqx.nn.Linear(8, 50, use_bias=bias, key=key)
        self.shared = eqx.nn.Shared(both, lambda m: m[1 - owner].weight, lambda m: m[owner].weight)
        self.pos_embed, self.blocks = shape(5, 8), [block()] * 3


@pytest.mark.parametrize("bias", [False, True])
def test_a_table_that_is_tied_in_a_module_beside_the_blocks_is_stem(bias):
    params = eqx.filter_eval_shape(WithShared, 0, bias=bias)
    stem = {"shared.pytree.0.weight", "pos_embed"}
    assert trained(params, "train @stem") == stem
    found = {k: v for k, v in exponents(params).items() if not k.startswith("blocks")}
    assert found == dict.fromkeys(stem, 4) | ({"shared.pytree.1.bias": 0} if bias else {})


def test_a_tied_matrix_that_is_not_known_as_a_table_is_in_doubt():
    params = eqx.filter_eval_shape(WithShared, 1, bias=False)
    line, _ = offered(params, "train @stem", "holds 'shared'")
    assert trained(params, [line, "train @stem"]) == {"shared.pytree.1.weight", "pos_embed"}


@pytest.mark.parametrize("keys", [None, ("W", "b"), ("weights", "biases")])
def test_a_list_of_bare_matrices_and_biases_may_end_in_its_output(keys):
    pairs = [(layer["kernel"], layer["bias"]) for layer in MLP]
    params = [dict(zip(keys, pair, strict=True)) if keys else pair for pair in pairs]
    head, _ = offered(params, ALL, "'3' is the output layer")
    assert list(exponents(params, [head, ALL]).values())[::2] == [3, 2, 1, 0]


def test_the_norms_of_a_plain_network_go_with_their_layers_under_either_line():
    params = {f"Dense_{i}": layer for i, layer in enumerate(MLP[1:])}
    params |= {"BatchNorm_0": norm(), "BatchNorm_1": norm()}
    head, block = offered(params, ALL, "is the output layer")
    assert list(of_layers(params, [head, ALL]).values()) == [2, 1, 2, 1, 0]
    assert list(of_layers(params, [block, ALL]).values()) == [3, 2, 3, 2, 1]


@pytest.mark.parametrize(
    ("name", "takes"), [("Dense_0", 32), ("Dense_0", 64), ("to_patch_embedding", 16)]
)
def test_patches_may_have_a_size_that_also_occurs_in_the_blocks(name, takes):
    assert of_layers(model(**{name: dense(takes, 8)}, Dense_1=dense(8, 3)))[name] == 4


@pytest.mark.parametrize(
    ("params", "name"),
    [
        (TWO_STAGES, "BatchNorm_0"),
        (model(Conv_0=conv(3, 8), embed_norm=norm(), norm=norm()), "embed_norm"),
        (model(Conv_0=conv(3, 8), norm_pre=norm()), "norm_pre"),
    ],
)
def test_a_norm_that_a_stem_leaves_out_is_in_doubt_if_it_cannot_be_the_final_one(params, name):
    stem, last, _ = offered(params, ["@stem = Conv_0", ALL], f"depth of '{name}'")
    assert of_layers(params, [stem, ALL]) == of_layers(params)
    assert of_layers(params, [last, ALL])[name] == 1
