"""Valid specs that seldom mean what was meant get a warning, and their neighbours get none."""

import warnings

import numpy as np
import pytest

import unifreeze
from unifreeze import SpecError


def layer():
    return {"kernel": np.ones((2, 2)), "bias": np.ones(2)}


def norm():
    return {"scale": np.ones(2)}


PARAMS = {
    "encoder": {"blocks": [{"fc": layer(), "norm": norm()} for _ in range(4)]},
    "final_norm": norm(),
    "lm_head": layer(),
}


@pytest.mark.parametrize(
    ("slip", "message", "meant"),
    [
        ("freeze *.bias", r"1 of the 5 .* '\*\*\.bias'", "freeze **.bias"),
        ("freeze *norm*", r"1 of the 5 .* '\*\*\.\*norm\*'", "freeze *_head"),
        ("train @blocks[-1:-3]", "stops before it starts", "train @blocks[-3:-1]"),
        ("train @blocks[3:1]", "stops before it starts", "train @blocks[3:1:-1]"),
        (
            "train @blocks[-2:0]",
            "stops before it starts",
            "train lm_head, @blocks[-0:], @blocks[:0]",
        ),
        ("train lm_head lr 1e-4", "does not set it", "train lm_head lr 0.01"),
        (
            "train @blocks[-1]; freeze encoder",
            "'freeze encoder' comes after it",
            "freeze encoder; train @blocks[-1]",
        ),
        ("train lm_head; train ** from 9", "comes after it", "train lm_head; train **"),
        ("train lm_head except @linear", "takes away all", "train lm_head except @bias"),
        ({"lm_head": "train"}, "trains everything", {"lm_head": "train", "**": "frozen"}),
        ("@heads = final_norm; train @head", "correct @head", "@heads = lm_head; train @heads"),
    ],
)
def test_a_slip_warns_and_what_was_meant_does_not(slip, message, meant):
    with pytest.warns(UserWarning, match=message):
        unifreeze.plan(PARAMS, slip)
    with warnings.catch_warnings(action="error"):
        unifreeze.plan(PARAMS, meant)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [(".*(kernel|bias)", 30), (".*weight", 30), ("(?!.*kernel).*", 20), (r"\w+\.\bbias", 2)],
)
def test_a_regular_expression_sees_the_leaf_name_that_it_spells(pattern, count):
    assert unifreeze.summary(PARAMS, f'train re"{pattern}"').trainable == count


def test_a_regular_expression_for_part_of_a_path_gets_a_hint():
    with pytest.raises(SpecError, match="must match a whole path"):
        unifreeze.plan(PARAMS, 'train re"head"')


def test_brackets_never_skip_an_unnumbered_first_member():
    params = {name: layer() for name in ("dense", "dense_1", "dense_2")}
    for index in ("[:]", "[:2]", "[0]"):
        with pytest.raises(SpecError, match="'dense' has no number"):
            unifreeze.plan(params, f"freeze dense{index}")
    for spec, expected in {"dense[1:]": "dense_1 dense_2", "@blocks[:2]": "dense dense_1"}.items():
        mask = unifreeze.mask(params, f"train {spec}")
        assert [name for name in mask if mask[name]["kernel"]] == expected.split()


def test_a_waiting_rule_that_would_freeze_a_sibling_of_params_warns():
    params = {"params": {"fc": layer()}, "lora": {"fc": norm(), "out": norm()}}
    with pytest.warns(UserWarning, match=r"'lora\.fc\.\w+' trains at step 4, but spec\.at\(4\)"):
        unifreeze.plan(params, "train lora; train **.fc from 5")
    with warnings.catch_warnings(action="error"):
        unifreeze.plan(params, "train **.fc from 5; train lora")
