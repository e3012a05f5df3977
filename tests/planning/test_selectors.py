import itertools
import random
import re
import warnings

import jax
import numpy as np
import optax
import pytest

import unifreeze
from unifreeze import SpecError


def layer(*shape):
    return {"kernel": np.ones(shape), "bias": np.ones(shape[:-2] + shape[-1:])}


def block(*stack):
    norm = {"scale": np.ones((*stack, 4)), "bias": np.ones((*stack, 4))}
    return {"up": layer(*stack, 4, 8), "down": layer(*stack, 8, 4), "norm": norm}


def model(blocks):
    return {"embed": {"embedding": np.ones((10, 4))}, **blocks, "head": layer(4, 3)}


LISTED = model({"blocks": [block() for _ in range(12)]})
SPELLINGS = {
    "list": LISTED,
    "digits": model({"blocks": {str(i): block() for i in range(12)}}),
    "underscore": model({f"blocks_{i}": block() for i in range(12)}),
    "joined": model({f"blocks{i}": block() for i in range(12)}),
}
STACKED = model({"blocks": block(12)})
SMALL = {
    "encoder": {"attn": {"q_proj": layer(2, 2), "value": layer(2, 2)}, "lora_a": np.ones(2)},
    "odd key": np.ones(2),
    "fc": layer(2, 2),
}


def trained(params, spec, **options):
    """The paths of the leaves that train."""
    return set(unifreeze.paths(unifreeze.partition(params, spec, **options)[0], **options))


def elements(params, spec):
    """A tree with 1 in each element that trains."""
    live, rest = unifreeze.partition(jax.tree.map(np.zeros_like, params), spec)
    return unifreeze.combine(jax.tree.map(np.ones_like, live), rest)


def numbers(params, spec):
    """The numbers of the blocks that train."""
    if params is STACKED:
        return np.flatnonzero(elements(params, spec)["blocks"]["up"]["bias"][:, 0]).tolist()
    found = (re.fullmatch(r"blocks\D?(\d+)\.up\.bias", path) for path in trained(params, spec))
    return sorted(int(match[1]) for match in found if match)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("encoder/attn/value", "encoder.attn.value.weight encoder.attn.value.bias"),
        ("encoder.attn.value.kernel", "encoder.attn.value.weight"),
        ("**.lora_*", "encoder.lora_a"),
        ("*.*.*_proj.weight", "encoder.attn.q_proj.weight"),
        ("*.bias", "fc.bias"),
        ("encoder.**.bias", "encoder.attn.q_proj.bias encoder.attn.value.bias"),
        ("**.{q,v}_proj.bias", "encoder.attn.q_proj.bias"),
        ("{head,fc,logits}.weight", "fc.weight"),
        ("{head.w,encoder.lora_a}", "encoder.lora_a"),
        ("head?, fc.bias?", "fc.bias"),
        (r're".*value\.w.*"', "encoder.attn.value.weight"),
        ("encoder.@bias", "encoder.attn.q_proj.bias encoder.attn.value.bias"),
        ("@linear.weight except encoder", "fc.weight"),
        ("@head", "fc.weight fc.bias"),
    ],
)
def test_selectors(selector, expected):
    assert trained(SMALL, f"train {selector}") == set(expected.split())


def test_a_quoted_segment_is_exact():
    assert trained(SMALL, 'train "odd key"') == {'"odd key"'}
    assert trained({"a*": np.ones(1), "ab": np.ones(1)}, 'train "a*"') == {'"a*"'}


def test_segments_match_whole():
    assert numbers(SPELLINGS["underscore"], "train blocks_1") == [1]


@pytest.mark.parametrize("params", [*SPELLINGS.values(), STACKED], ids=[*SPELLINGS, "stacked"])
@pytest.mark.parametrize("name", ["blocks", "@blocks"])
@pytest.mark.filterwarnings("ignore:.*selects nothing")
def test_brackets_pick_what_python_picks(params, name):
    bounds = [None, 0, 1, 5, 12, -1, -5, -12]
    cases = list(itertools.product(bounds, bounds, [None, 2, 5, -1, -3]))
    for start, stop, step in random.Random(0).sample(cases, 40):
        text = ":".join("" if bound is None else str(bound) for bound in (start, stop, step))
        assert numbers(params, f"train {name}[{text}]") == sorted(range(12)[start:stop:step]), text
    for index in (0, 11, -1, -12):
        assert numbers(params, f"train {name}[{index}]") == [range(12)[index]]
    assert numbers(params, f"train {name}") == list(range(12))
    assert numbers(params, f"train {name}[-0:]") == []
    assert numbers(params, f"train {name}[:-0]") == list(range(12))
    for past in ("12", "-13", "-0", ":13", "13:", "-13:"):
        with pytest.raises(SpecError, match=r"out of range(.|\n)*0 to 11"):
            unifreeze.plan(params, f"train {name}[{past}]")


def test_numbers_are_the_models_own_and_negatives_count_members_with_parameters():
    params = {"layers": [layer(2, 2), {"f": len}, layer(2, 2), {"f": len}], "stage1": layer(2, 2)}
    params |= {"stage2": layer(2, 2), "stage3": layer(2, 2)}
    assert trained(params, "train layers[-1].bias") == {"layers.2.bias"}
    assert trained(params, "train layers[-2].bias") == {"layers.0.bias"}
    assert trained(params, "train layers[1:4].bias") == {"layers.2.bias"}
    assert trained(params, "train stage[:3].bias") == {"stage1.bias", "stage2.bias"}
    for absent in ("layers[1]", "stage[0]", "stage[:1]"):
        with pytest.raises(SpecError, match="out of range"):
            unifreeze.plan(params, f"train {absent}")


def test_a_glob_before_brackets_counts_the_family():
    assert numbers(SPELLINGS["underscore"], "train blo*[-2:]") == [10, 11]
    assert numbers(LISTED, "train *[-2:]") == [10, 11]


def test_haikus_bare_name_is_number_zero():
    params = {f"net/~/linear{end}": {"w": np.ones((2, 3))} for end in ("", "_1", "_2")}
    assert unifreeze.paths(params) == [f"net.linear_{i}.weight" for i in range(3)]
    for first in ("linear[0]", "linear_0", '"linear"'):
        assert unifreeze.mask(params, f"train {first}")["net/~/linear"] == {"w": True}
        assert unifreeze.summary(params, f"train {first}").trainable == 6
    with pytest.raises(SpecError, match=r"'linear\[:\]'.*'linear\[0\]'"):
        unifreeze.plan(params, "train linear")
    assert unifreeze.paths(params, backend="linen")[0] == "net.linear.weight"
    assert unifreeze.summary(params, "train linear", backend="linen").trainable == 6


def test_the_full_path_is_tried_before_shared_segments_are_left_out():
    params = {"net": {"net": layer(2, 2), "head": layer(2, 2)}}
    assert len(trained(params, "train net")) == 4
    assert trained(params, "train head.bias") == {"net.head.bias"}


@pytest.mark.filterwarnings("ignore:.*does nothing")
def test_the_last_rule_wins_and_the_first_sets_the_default():
    params = {name: np.ones(1) for name in "xyz"}
    for spec, expected in {
        "": "train train train",
        "freeze x": "frozen train train",
        "train x": "train frozen frozen",
        "train x, y as g; freeze y": "g frozen frozen",
        "freeze y; train x, y as g": "g g train",
        "train x; train ** except x, y as g": "train frozen g",
    }.items():
        assert list(unifreeze.labels(params, spec).values()) == expected.split()


def test_a_dict_has_no_order():
    params = {"x": {"u": np.ones(4), "v": np.ones(1)}, "y": np.ones(1)}
    assert jax.tree.leaves(unifreeze.labels(params, {"x": "frozen"})) == ["frozen"] * 2 + ["train"]
    for spec in ({"y": "g", "**": "frozen"}, {"**": "frozen", "y": "g"}):
        assert jax.tree.leaves(unifreeze.labels(params, spec)) == ["frozen", "frozen", "g"]
    assert unifreeze.summary(params, {"x.u[:2]": "frozen", "x.u[2:]": "g"}).frozen == 2
    for spec in ({"x": "frozen", "x.u": "g"}, {"x.u[:3]": "frozen", "x.u[2:]": "g"}):
        with pytest.raises(SpecError, match=r"both match 'x\.u'"):
            unifreeze.plan(params, spec)


@pytest.mark.filterwarnings("ignore:.*(does|selects) nothing")
def test_overlapping_slices_resolve_element_by_element():
    rng = random.Random(1)
    for _ in range(60):
        expected, rules = np.zeros((5, 6, 2)), ["freeze **"]

        def random_slices():
            ends = [sorted(rng.choices(range(n + 1), k=2)) for n in (5, 6, 2)[: rng.randint(1, 3)]]
            slices = tuple(slice(*pair, rng.choice([1, 1, 2])) for pair in ends)
            where = np.zeros((5, 6, 2), bool)
            where[slices] = True
            return "x[" + ",".join(f"{s.start}:{s.stop}:{s.step}" for s in slices) + "]", where

        for _ in range(rng.randint(1, 4)):
            (text, where), (spared, kept), trains = (
                random_slices(),
                random_slices(),
                rng.random() < 0.7,
            )
            rules.append(f"{'train' if trains else 'freeze'} {text} except {spared}")
            expected[where & ~kept] = trains
        params = {"x": np.ones((5, 6, 2))}
        region = unifreeze.plan(params, rules).trained[0]
        found = np.zeros((5, 6, 2))
        for box in region.boxes if region else ():
            found[np.ix_(*(np.concatenate([np.arange(*run) for run in runs]) for runs in box))] += 1
        np.testing.assert_array_equal(found, expected, err_msg=str(rules))


def test_after_a_layer_of_a_stack_the_axes_are_that_layers():
    spec = "train blocks[-2:].up.weight[:, 6:]"
    listed = np.stack([b["up"]["kernel"] for b in elements(LISTED, spec)["blocks"]])
    np.testing.assert_array_equal(elements(STACKED, spec)["blocks"]["up"]["kernel"], listed)
    assert listed.sum() == 2 * 4 * 2


def test_brackets_may_follow_a_row_or_a_slice_of_a_list():
    assert unifreeze.summary({"x": np.ones((2, 5))}, "train x[1][2:]").trainable == 3
    assert (
        unifreeze.summary({"x": [np.ones(5) for _ in range(3)]}, "train x[1:][2:]").trainable == 6
    )


def test_a_stack_on_another_axis_is_found_or_declared():
    params = model({"blocks": jax.tree.map(lambda x: np.moveaxis(x, 0, 1), block(12))})
    for name, line in itertools.product(("blocks", "@blocks"), ("", "stacked blocks axis 1;")):
        found = elements(params, f"{line} train {name}[-2:]")["blocks"]
        assert all(x[:, 10:].all() and not x[:, :10].any() for x in jax.tree.leaves(found))
    with pytest.raises(SpecError, match="no common length on axis 0"):
        unifreeze.plan(params, "stacked blocks axis 0; train blocks[-2:]")


@pytest.mark.parametrize(
    "module",
    [
        {"weight": np.ones((4, 4)), "bias": np.ones(4)},
        {"weight": np.ones((4, 4, 3, 3)), "bias": np.ones((4, 1, 1))},
        {"conv_a": {"kernel": np.ones((3, 4, 4))}, "conv_b": {"kernel": np.ones((3, 4, 4))}},
    ],
)
def test_a_common_first_axis_alone_makes_no_stack(module):
    with pytest.raises(SpecError, match="does not look stacked"):
        unifreeze.plan({"module": module, "x": np.ones(7)}, "train module[-2:]")


def test_roles_can_be_defined_and_corrected():
    assert trained(SMALL, "@head = encoder.lora_a; train @head") == {"encoder.lora_a"}
    assert trained(SMALL, "train @head; @head = @head.bias, **.lora_a") == {
        "fc.bias",
        "encoder.lora_a",
    }
    assert trained(SMALL, "@b = @bias except **.value; train encoder.@b") == {
        "encoder.attn.q_proj.bias"
    }
    for params in (LISTED, STACKED, SPELLINGS["joined"]):
        assert numbers(params, "@blocks = embed, blocks, head; train @blocks[-3:]") == [10, 11]
        assert numbers(params, "@blocks = @blocks[:6]; train @blocks[-2:]") == [4, 5]
    with pytest.raises(SpecError, match="circle"):
        unifreeze.plan(SMALL, "@a = @b; @b = @a; train @a")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("train blokcs[-2:]", "there are: blocks (12), embed, head. Did you mean 'blocks[-2:]'?"),
        ("train up", "Did you mean '**.up'?"),
        ("train blocks_3", "Did you mean 'blocks[3]'?"),
        ("train params.head", "Did you mean 'head'?"),
        ("train blocks[:0].upp", "nothing matches 'blocks[:0].upp'"),
        ("train {fc,logits}", "nothing matches '{fc,logits}'"),
        ("train head except head.bais", "Did you mean 'head.bias'?"),
        ("train @conv, head", "nothing matches '@conv'"),
        ("train @nrom", "Did you mean @norm?"),
        ("train @linear[-1]", "a kind has no numbered members"),
        ("train head.weight[:, 4:]", "Its shape is (4, 3)"),
        ("train head.bias[:, 1]", "too many axes"),
        ("train head.weight[2:][:1]", "one pair of brackets"),
        ("train blocks[0, 1]", "takes one index"),
        ("@stem = embd; train head", "Did you mean"),
        ("train head decay 0.5", "'decay' finds no blocks"),
    ],
)
def test_errors_say_what_would_work(spec, message):
    with pytest.raises(SpecError) as error:
        unifreeze.plan(LISTED, spec)
    assert message in str(error.value)


def test_every_selector_that_fails_is_reported_with_its_line():
    with pytest.raises(SpecError) as error:
        unifreeze.plan({"encoder": LISTED, "x": np.ones(1)}, "train x, y\nfreeze encoder[-2:], hed")
    for part in ("'y' (line 1)", "'encoder.@blocks[-2:]'", "'hed' (line 2)", "'**.head'"):
        assert part in str(error.value)


def test_an_except_that_takes_nothing_away_warns():
    params = {"encoder": block(), "norm": {"scale": np.ones(4)}}
    with pytest.warns(UserWarning, match=r"\*\*\.norm"):
        unifreeze.plan(params, "freeze encoder except norm")


def test_state_and_fixed_leaves_need_no_rule_and_cannot_be_trained():
    params = {
        "params": {"bn": {"scale": np.ones(2)}, "index": np.arange(3), "key": jax.random.key(0)},
        "batch_stats": {"bn": {"mean": np.ones(2)}},
    }
    assert trained(params, "train **") == trained(params, "") == {"bn.weight"}
    for selector, why in [("index", "int64"), ("key", "key"), ("batch_stats", "is state")]:
        with pytest.raises(SpecError, match=f"(?s)only leaves that cannot train.*{why}"):
            unifreeze.plan(params, f"train {selector}")


def test_a_sibling_of_params_trains_only_by_name():
    params = {"params": {"fc": layer(2, 2)}, "lora": {"fc": {"down": np.ones(2)}}}
    for spec in ("", "train **", "train **.fc", "freeze fc.bias"):
        with pytest.warns(UserWarning, match="'lora' is beside 'params'") as caught:
            assert "lora.fc.down" not in trained(params, spec)
        assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert trained(params, "train lora") == trained(params, 'train re"lora.*"')
        assert trained(params, "train lora") == {"lora.fc.down"}
        assert trained(params, "freeze lora") == {"fc.weight", "fc.bias"}
    with pytest.raises(SpecError, match="must start with its name"):
        unifreeze.plan(params, "train **.down")


def rates(params, spec):
    tx = unifreeze.optimizer(params, spec, optax.identity())
    return tx.update(params, tx.init(params))[0]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("train @blocks[8:11], head decay 0.5 lr 2", [0] * 8 + [0.5, 1, 2, 0]),
        ("train blocks[7], blocks[10] decay 0.5", [0] * 7 + [1 / 8, 0, 0, 1, 0]),
        ("train blocks[-3:] except blocks[-1] decay 0.5", [0] * 9 + [0.5, 1, 0]),
        ("train blocks[-3:] decay 0.5; freeze blocks[-1]", [0] * 9 + [0.25, 0.5, 0]),
        ("train ** decay 0.5", [0.5**i for i in range(11, -1, -1)]),
        ("train @linear decay 0.5", [0.5**i for i in range(11, -1, -1)]),
    ],
)
def test_decay_counts_from_the_last_block_selected(spec, expected):
    listed = [block["up"]["bias"][0] for block in rates(LISTED, spec)["blocks"]]
    np.testing.assert_allclose(listed, expected)
    np.testing.assert_allclose(rates(STACKED, spec)["blocks"]["up"]["bias"][:, 0], expected)


def test_a_name_with_two_numbers_is_in_two_families():
    params = {f"layer{stage}_{i}": layer(2, 2) for stage in (1, 2) for i in (0, 1)}
    assert trained(params, "train layer[-1].bias") == {"layer2_0.bias", "layer2_1.bias"}
    assert trained(params, "train layer1[-1].bias") == {"layer1_1.bias"}
