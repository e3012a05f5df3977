"""Ensembles, experts, cycles and stacks on other axes: right, or refused with fixes that work."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import unifreeze
from unifreeze import SelectorError


def dense(takes, gives, bias=True):
    return {"kernel": np.ones((takes, gives))} | ({"bias": np.ones(gives)} if bias else {})


def block(width=4, hidden=8):
    return {
        "up": dense(width, hidden),
        "down": dense(hidden, width),
        "norm": {"scale": np.ones(width)},
    }


def stack(tree, count, axis=0):
    return jax.tree.map(lambda x: np.stack([x] * count, axis), tree)


def with_ends(blocks, width=4):
    return {"embed": {"embedding": np.ones((11, width))}, **blocks, "head": dense(width, 3)}


def slices(params, spec):
    """What trains of each leaf, as the summary spells it."""
    plan = unifreeze.plan(params, spec)
    return {plan.view.path(i): str(x) for i, x in enumerate(plan.trained) if x is not None}


def offered(params, spec):
    """The lines that the refusal of `spec` offers, each with what it then trains."""
    with pytest.raises(SelectorError) as error:
        unifreeze.plan(params, spec)
    lines = re.findall(
        r"((?:stacked [^'\n]* axis -?\d|@blocks = [^'#\n]*[^'#\s]))", str(error.value)
    )
    return {line: slices(params, f"{line}; {spec}") for line in lines}


def under(found, *names):
    """Whether `found` is all of these modules, and nothing else."""
    return {path.split(".")[0] for path in found} == set(names) and set(found.values()) == {""}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(x.shape[-1])(nn.Dense(8)(nn.LayerNorm()(x)))


@pytest.mark.parametrize("head", ["head", None])
def test_the_blocks_of_an_ensemble_are_those_of_each_member(head):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(6):
                x = Block()(x)
            return nn.Dense(3, name=head)(x)

    init = jax.vmap(lambda key: Net().init(key, jnp.ones(4)))
    params = jax.eval_shape(init, jax.random.split(jax.random.key(0), 5))
    line = "" if head else "@blocks = Block[:];"
    if not head:
        assert under(offered(params, "train @blocks[-2:]")[line[:-1]], "Block_4", "Block_5")
        assert line[:-1] in offered(params, "train ** decay 0.5")
    assert under(slices(params, f"{line} train @blocks[-2:]"), "Block_4", "Block_5")
    plan = unifreeze.plan(params, f"{line} train ** decay 0.5")
    rates = {plan.view.path(i): [x.rate for x in pieces] for i, pieces in enumerate(plan.pieces)}
    assert [rates[f"Block_{i}.Dense_0.bias"] for i in range(6)] == [[2.0**i] for i in range(-5, 1)]


def test_blocks_that_are_an_ensemble_beside_a_shared_layer_are_not_stages():
    params = with_ends({f"Block_{i}": stack(block(), 5) for i in range(3)})
    fixes = offered(params, "train @blocks[-1]")
    assert under(fixes["@blocks = Block[:]"], "Block_2")
    assert set(fixes["@blocks = Block_*"].values()) == {"[4]"}


@pytest.mark.parametrize("name", ["q", "VmapCritic_0"])
def test_critics_are_not_the_blocks_of_a_critic(name):
    layers = {"Dense_0": dense(5, 8), "Dense_1": dense(8, 8), "Dense_2": dense(8, 1)}
    params = {"actor": layers, name: stack(layers, 2)}
    spec = f"train {name}.@blocks[-1]"
    found = offered(params, spec)["@blocks = q.Dense[:]"] if name == "q" else slices(params, spec)
    assert found == {f"{name}.Dense_2.weight": "", f"{name}.Dense_2.bias": ""}
    assert set(slices(params, f"train {name}[1]").values()) == {"[1]"}


def test_norms_go_with_their_layers_although_the_last_has_none():
    params = {f"Dense_{i}": dense(4, 4) for i in range(3)}
    params |= {f"LayerNorm_{i}": block()["norm"] for i in range(2)}
    assert under(slices(params, "train @blocks[1:]"), "Dense_1", "LayerNorm_1", "Dense_2")


def test_a_stack_that_is_named_an_ensemble_needs_no_line():
    params = {"ensemble": stack({"Dense_0": dense(5, 8), "Dense_1": dense(8, 1)}, 3)}
    assert set(slices(params, "train @blocks[-1]")) == {
        "ensemble.Dense_1.weight",
        "ensemble.Dense_1.bias",
    }


@pytest.mark.parametrize("leaves", [("up.kernel",), ("gate_up_proj", "down_proj"), ("w1",)])
def test_brackets_after_experts_count_experts(leaves):
    experts = {name: np.ones((4, 8, 6, 10)) for name in leaves}
    params = {"layers": {"experts": experts, "norm": {"scale": np.ones((4, 6))}}}
    for selector in ("**.experts[2]", "layers[:].experts[2]", "layers.experts[2]"):
        found = slices(params, f"train {selector}")
        assert list(found.values()) == ["[:, 2]"] * len(leaves)
    assert set(slices(params, "train layers[1].experts[2]").values()) == {"[1, 2]"}
    assert set(slices(params, "train layers.norm[2]").values()) == {"[2]"}
    assert set(slices(params, "train @blocks[-1]").values()) == {"[3]"}
    array = f"layers.experts.{leaves[0]}"
    assert list(slices(params, f"train {array}[2]").values()) == ["[2]"]
    assert list(slices(params, f"train layers[1].experts.{leaves[0]}[2]").values()) == ["[1, 2]"]


def test_experts_without_an_axis_of_their_own_do_not_take_that_of_the_layers():
    experts = {"text": dense(4, 8), "image": dense(4, 8)}
    params = with_ends({"layers": stack(block() | {"experts": experts}, 3)})
    with pytest.raises(SelectorError, match="shows no axis for them"):
        unifreeze.plan(params, "train **.experts[1]")
    found = slices(params, "stacked layers.experts axis 0; train **.experts[1]")
    assert set(found.values()) == {"[1]"}


def test_a_third_axis_inside_a_stack_may_be_heads_or_a_stack():
    attention = {name: {"kernel": np.ones((4, 2, 2))} for name in ("wq", "wk")}
    params = with_ends({"layers": stack(block() | {"attn": attention}, 3)})
    fixes = offered(params, "train layers.attn[1]")
    assert set(fixes["stacked layers axis 0"].values()) == {"[1]"}
    assert set(fixes["stacked layers.attn axis 1"].values()) == {"[:, 1]"}


def scanned(hidden, boxed, layers=6):
    def init(*names):
        return nn.with_partitioning(nn.initializers.ones, names) if boxed else nn.initializers.ones

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            y = nn.RMSNorm(scale_init=init("embed"))(x)
            y = nn.Dense(hidden, use_bias=False, kernel_init=init("embed", "mlp"), name="wi")(y)
            return nn.Dense(8, use_bias=False, kernel_init=init("mlp", "embed"), name="wo")(y), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            loop = nn.scan(
                Layer,
                variable_axes={"params": 1},
                split_rngs={"params": True},
                length=layers,
                metadata_params={nn.PARTITION_NAME: "layers"},
            )
            return nn.Dense(3, name="head")(loop(name="layers")(x, None)[0])

    return Net(), jax.eval_shape(Net().init, jax.random.key(0), jnp.ones(8))


@pytest.mark.parametrize(("hidden", "boxed"), [(8, True), (16, True), (16, False)])
def test_a_scan_over_axis_1(hidden, boxed):
    assert set(slices(scanned(hidden, boxed)[1], "train @blocks[-2:]").values()) == {"[:, 4:6]"}


def test_a_scan_over_axis_1_that_axis_0_fits_too_is_refused():
    fixes = offered(scanned(8, boxed=False)[1], "train @blocks[-2:]")
    assert {line: set(found.values()) for line, found in fixes.items()} == {
        "stacked layers axis 0": {"[6:8]"},
        "stacked layers axis 1": {"[:, 4:6]"},
    }


def test_one_typed_square_layer_on_axis_1_is_not_taken_for_an_oblong_one():
    make = nnx.vmap(lambda key: nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(key)), out_axes=1)
    model = nnx.Dict(body=make(jax.random.split(jax.random.key(0), 3)))
    assert offered(model, "train body[-1]")["stacked body axis 1"] == {"body.weight": "[:, 2]"}


def test_nnx_names_the_axis_of_a_scan():
    @nnx.vmap(out_axes=1, transform_metadata={nnx.PARTITION_NAME: "layers"})
    def make(key):
        names = {"out_sharding": (None, None), "eager_sharding": False}
        return nnx.Linear(4, 4, use_bias=False, kernel_metadata=names, rngs=nnx.Rngs(key))

    model = nnx.Dict(body=make(jax.random.split(jax.random.key(0), 4)))
    assert slices(model, "train body[-1]") == {"body.weight": "[:, 3]"}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("holder", ["layers", None])
def test_a_scanned_cycle_is_refused(axis, holder):
    cycle = {f"layers_{i}": stack(block(), 3, axis) for i in range(2)}
    params = with_ends({holder: cycle} if holder else cycle)
    with pytest.raises(SelectorError, match=r"in doubt|counted in 2 ways") as error:
        unifreeze.plan(params, "train @blocks[-1:]")
    if holder:
        line = "@blocks = layers[:].layers[:]"
        assert line in str(error.value)
        found = slices(params, f"{line}; train @blocks[-3:]")
        spans = {path.split(".")[1]: x.replace(":, ", "") for path, x in found.items()}
        assert spans == {"layers_0": "[2]", "layers_1": "[1:3]"}
    elif not axis:
        [last] = re.findall(r"the last is '([^']*)'", str(error.value))
        found = slices(params, f"train {last}")
        assert all("layers_1" in path for path in found)
        assert list(found.values()) == ["[2]"] * 5


def test_two_stacks_of_one_length_are_two_stacks():
    towers = {name: {"layers": stack(block(), 3)} for name in ("encoder", "decoder")}
    with pytest.raises(SelectorError, match="several runs"):
        unifreeze.plan(towers, "train @blocks[-1]")
    stages = {"stages": [{"blocks": stack(block(), 3)} for _ in range(2)]}
    found = slices(with_ends(stages), "train @blocks[-1]")
    assert all(path.startswith("stages.1") and x == "[2]" for path, x in found.items())


def test_a_stack_with_two_axes_and_one_name_is_refused():
    params = with_ends({"layers": stack(stack(block(), 3), 2)})
    for selector in ("@blocks[-1]", "layers[-1]"):
        fixes = offered(params, f"train {selector}")
        assert [set(found.values()) for found in fixes.values()] == [{"[1]"}, {"[:, 2]"}]


def test_blocks_within_one_layer_of_a_stack_are_those_of_the_listed_form():
    inner = {"mlp": {f"Dense_{i}": dense(4, 4) for i in range(2)}, "norm": {"scale": np.ones(4)}}
    found = slices(with_ends({"layers": stack(inner, 3)}), "train layers[2].mlp.@blocks[0]")
    assert found == {"layers.mlp.Dense_0.weight": "[2]", "layers.mlp.Dense_0.bias": "[2]"}


def test_experts_beside_their_router_are_not_taken_for_layers():
    mixture = {"gate": dense(4, 5), "wi_0": np.ones((5, 4, 8)), "wo": np.ones((5, 8, 4))}
    params = with_ends({"layers": stack({"norm": block()["norm"], "ffn": mixture}, 3, axis=1)})
    with pytest.raises(SelectorError, match=r"'layers.ffn.wi_0\[0\]'"):
        unifreeze.plan(params, "train **.ffn[1]")
    [found] = offered(params, "train **.ffn[1]").values()
    assert set(found.values()) == {"[:, 1]"}
    assert {"layers.ffn.wi_0", "layers.ffn.wo"} <= set(slices(params, "train @linear"))


def test_a_stack_whose_boxes_show_in_its_paths():
    inner = {f"ln_{i}": {"weight": [np.ones(4)], "bias": [np.ones(4)]} for i in (1, 2)}
    inner |= {"mlp": {"weight": [np.ones((4, 4))], "bias": [np.ones(4)]}}
    found = slices(with_ends({"blocks": {"stacked": stack(inner, 5)}}), "train @blocks[-1]")
    assert list(found.values()) == ["[4]"] * 6


def test_the_parts_of_a_hand_written_stack_are_not_its_blocks():
    inner = {f"ffn_{i}": {"w1": np.ones((4, 8)), "gain": np.ones(4)} for i in (1, 2)}
    fixes = offered(with_ends({"layers": stack(inner, 5)}), "train @blocks[-1]")
    assert list(fixes["stacked layers axis 0"].values()) == ["[4]"] * 4


def test_the_members_of_a_listed_ensemble_are_no_blocks():
    critic = {"hidden_0": dense(5, 8), "hidden_1": dense(8, 8), "hidden_2": dense(8, 1)}
    network = with_ends({"blocks": [block(), block()]})
    for params in ({"MLP_0": critic, "MLP_1": critic}, {"nets": [network] * 3}):
        with pytest.raises(SelectorError, match="several runs"):
            unifreeze.plan(params, "train @blocks[-1]")


def test_a_stack_that_takes_one_width_and_gives_another_is_no_run_of_blocks():
    critics = stack({"hidden": dense(8, 32), "out": dense(32, 1)}, 5)
    for spec in ("train @blocks[-1]", "train ** decay 0.5"):
        with pytest.raises(SelectorError, match="members of an ensemble"):
            unifreeze.plan({"encoder": dense(3, 8), "critic": critics}, spec)


def test_a_stack_beside_a_router_is_one_of_experts():
    mixture = {"router": dense(4, 5), "ffn": stack(block(), 5)}
    with pytest.raises(SelectorError, match="no run of repeated blocks"):
        unifreeze.plan(with_ends({"moe": mixture}), "train @blocks[-1]")


def test_the_convolutions_of_a_scanned_block_are_not_its_blocks():
    inner = {f"Conv_{i}": {"kernel": np.ones((3, 3, 8, 8))} for i in range(2)}
    fixes = offered(with_ends({"blocks": stack(inner, 6)}), "train @blocks[-1]")
    assert list(fixes["stacked blocks axis 0"].values()) == ["[5]"] * 2


@pytest.mark.parametrize(
    "model",
    [
        {
            "embed": {"embedding": np.ones((50, 4))},
            "output": dense(4, 50),
            "value_head": dense(4, 1),
        },
        {"Dense_0": dense(7, 4)},
    ],
)
def test_an_ensemble_has_no_head_where_one_member_has_none(model):
    model = model | {f"Block_{i}": block() | {"fc": dense(4, 4)} for i in range(2)}
    for params in (model, stack(model, 5)):
        with pytest.raises(SelectorError, match="@head = "):
            unifreeze.plan(params, "train @head")


def test_an_ensemble_of_layers_with_norms_is_counted_as_one_member_is():
    model = {f"Dense_{i}": dense(3 + i, 4 + i) for i in range(2)}
    model |= {f"BatchNorm_{i}": {"scale": np.ones(4 + i)} for i in range(2)}
    with pytest.raises(SelectorError, match="a key called 'ensemble'"):
        unifreeze.plan(stack(model, 6), "train @blocks[-1]")
    found = slices({"ensemble": stack(model, 6)}, "train @blocks[-1]")
    assert set(found) == {f"ensemble.{path}" for path in slices(model, "train @blocks[-1]")}
    found = slices(stack(model | {"head": dense(5, 1)}, 6), "train @blocks[-1]")
    assert under(found, "Dense_1", "BatchNorm_1")


def test_a_declared_stack_settles_what_the_axis_around_it_counts():
    params = stack({"inp": dense(3, 4), "layers": stack(block(), 3), "out": dense(4, 2)}, 2)
    found = slices(params, "stacked layers axis 1; train @blocks[-1]")
    assert list(found.values()) == ["[:, 2]"] * 5


def test_an_axis_around_a_whole_model_and_its_stack_counts_no_blocks():
    model = {"inp": dense(4, 4), "trunk": stack({"proj": dense(4, 4)}, 3), "out": dense(4, 4)}
    fixes = offered(stack(model, 2), "train @blocks[-1]")
    assert fixes["@blocks = trunk"] == {"trunk.proj.weight": "[:, 2]", "trunk.proj.bias": "[:, 2]"}


def test_brackets_do_not_fall_to_an_ensemble_past_what_may_be_a_stack():
    trunk = stack({"conv": {"kernel": np.ones((3, 4, 4))}}, 5)
    params = stack({"inp": dense(2, 4, bias=False), "trunk": trunk}, 2)
    with pytest.raises(SelectorError, match="a stack of its own"):
        unifreeze.plan(params, "train trunk[-1]")
    assert slices(params, "train inp[-1]") == {"inp.weight": "[1]"}


def test_a_definition_counts_what_its_last_brackets_count():
    spec = "@blocks = stages[:].blocks[:]; train @blocks[-1].norm"
    listed = {"stages": [{"blocks": [block() for _ in range(count)]} for count in (2, 3)]}
    assert slices(listed, spec) == {"stages.1.blocks.2.norm.weight": ""}
    by_stage = slices(listed, "@blocks = stages[:]; train @blocks[-1].blocks[:].norm")
    assert set(by_stage) == {f"stages.1.blocks.{i}.norm.weight" for i in range(3)}
    halves = {"stages": [{"blocks": stack(block(), count)} for count in (2, 3)]}
    assert slices(halves, spec) == {"stages.1.blocks.norm.weight": "[2]"}
    nested = with_ends({"stages": stack({"blocks": stack(block(), 3)}, 2)})
    assert slices(nested, spec) == {"stages.blocks.norm.weight": "[1, 2]"}
    assert spec.partition(";")[0] in offered(nested, "train @blocks[-1]")


@pytest.mark.parametrize(
    ("dialect", "setting"),
    [("axolotl", ["layers.2.*"]), ("llama_factory", {"freeze_trainable_layers": 1})],
)
def test_other_tools_count_the_layers_of_a_stack_on_the_last_axis(dialect, setting):
    params = with_ends({"layers": stack(block(), 3, axis=-1)})
    found = slices(params, unifreeze.Spec.from_dialect(dialect, setting, params))
    assert found == slices(params, "train layers[2]")


def test_other_tools_do_not_count_the_turns_of_a_cycle_as_layers():
    params = with_ends({"layers": stack({f"layers_{i}": block() for i in range(2)}, 3)})
    with pytest.raises(unifreeze.SpecError, match="in doubt"):
        unifreeze.Spec.from_dialect("llama_factory", {"freeze_trainable_layers": 1}, params)


def test_a_pattern_may_number_a_turn_of_a_cycle():
    params = with_ends({"layers": stack({f"layers_{i}": block() for i in range(2)}, 3)})
    spec = unifreeze.Spec.from_dialect("axolotl", ["layers.2.layers_1.norm.*"], params)
    assert slices(params, spec) == {"layers.layers_1.norm.weight": "[2]"}


def test_a_pattern_that_misses_says_when_the_blocks_are_in_doubt():
    params = with_ends({"trunk": stack({f"layers_{i}": block() for i in range(2)}, 3)})
    with pytest.warns(unifreeze.SpecWarning, match="in doubt what the blocks of 'trunk' are"):
        unifreeze.Spec.from_dialect("axolotl", ["trunk.2.*", "head.*"], params)


def rates(params, spec):
    """What one unit of update becomes, for each element of a model that is all ones."""
    tx = unifreeze.optimizer(params, spec, optax.identity())
    return tx.update(params, tx.init(params))[0]


def stacked(trees, axis=0):
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis), *trees)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    ("blocks", "expected"), [("layers[2:]", [1, 1, 0.5, 1]), ("layers[::2]", [0.5, 1, 1, 1])]
)
def test_decay_leaves_the_layers_outside_the_defined_blocks_at_the_rules_rate(
    axis, blocks, expected
):
    spec = f"@blocks = {blocks}; train ** decay 0.5"
    listed = rates(with_ends({"layers": [block() for _ in range(4)]}), spec)["layers"]
    assert [layer["norm"]["scale"][0] for layer in listed] == expected
    params = with_ends({"layers": stack(block(), 4, axis)})
    found = rates(params, f"stacked layers axis {axis}; {spec}")["layers"]
    jax.tree.map(np.testing.assert_array_equal, found, stacked(listed, axis))


@pytest.mark.parametrize("rule", ["**", "**.norm", "**.norm.weight", "** except **.up"])
@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ("stages[:].blocks[:]", [[1 / 32, 1 / 16, 1 / 8], [1 / 4, 1 / 2, 1]]),
        ("stages[-1].blocks[:]", [[1, 1, 1], [1 / 4, 1 / 2, 1]]),
        ("stages[:].blocks[1:]", [[1, 1 / 8, 1 / 4], [1, 1 / 2, 1]]),
    ],
)
def test_decay_counts_the_defined_blocks_of_a_stack_within_a_stack(rule, blocks, expected):
    spec = f"@blocks = {blocks}; train {rule} decay 0.5"
    listed = {"stages": [{"blocks": [block() for _ in range(3)]} for _ in range(2)]}
    by_stage = [{"blocks": stacked(x["blocks"])} for x in rates(with_ends(listed), spec)["stages"]]
    nested = {"stages": stack({"blocks": stack(block(), 3)}, 2)}
    found = rates(with_ends(nested), spec)["stages"]
    assert found["blocks"]["norm"]["scale"][..., 0].tolist() == expected
    jax.tree.map(np.testing.assert_array_equal, found, stacked(by_stage))
