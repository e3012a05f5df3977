"""A layer that crosses between frameworks gives the same output, or is refused with a true fix."""

import ast
import itertools
import re

import numpy as np
import pytest
from weights import drawn_layers
from weights.drawn_layers import Layer

import unifreeze

SEEDS = range(8)
LAYERS = [
    *map(drawn_layers.draw, SEEDS),
    Layer("dec", 8, 4, (2, 2), transposed=True, groups=1, bias=True),
    Layer("up1", 4, 1, (2, 2), transposed=True, groups=1, bias=False),
    Layer("layer", 4, 4, (4,), transposed=False, groups=1, bias=False),
    Layer("layer", 4, 4, (4,), transposed=False, groups=4, bias=False),
    Layer("layer", 3, 3, (3,), transposed=True, groups=1, bias=False),
    Layer("layer", 2, 4, (3,), transposed=True, groups=1, bias=False),
    Layer("layer", 4, 6, (4, 4), transposed=True, groups=2, bias=True),
]


def offered(error, name):
    """The arguments of each fix in the message."""
    for word, others in re.findall(r"Say ('\w+'|\(.*?\))((?: with \w+='\w+')*) if", str(error)):
        yield {
            "layouts": {name: ast.literal_eval(word)},
            **dict(re.findall(r"(\w+)='(\w+)'", others)),
        }


def outcome(layer, source, target):
    """`equal`, `refused` or `exempt`. Anything else fails."""
    x = drawn_layers.sample(layer)
    expected = source.run(source.model, x)

    def is_right(**arguments):
        model, _ = unifreeze.transfer(source.model, target.model, **arguments)
        return np.allclose(target.run(model, x), expected, atol=1e-4)

    case = f"{layer} from {source.backend, source.is_dict} to {target.backend, target.is_dict}"
    try:
        if is_right():
            return "equal"
    except unifreeze.MismatchError as error:
        assert source.is_dict or target.is_dict, f"{case}: typed layers are refused: {error}"
        right = [fix for fix in offered(error, layer.name) if is_right(**fix)]
        assert right, f"{case}: no fix helps: {error}"
        return "refused"
    assert drawn_layers.looks_ordinary(layer, source, target), f"{case}: wrong in silence"
    layouts = {layer.name: (source.word, target.word)}
    is_cured = is_right(layouts=layouts, source_backend=source.backend, backend=target.backend)
    assert is_cured, f"{case}: wrong although declared"
    return "exempt"


def check(layer, pairs):
    outcomes = {outcome(layer, *pair) for pair in pairs}
    if not layer.transposed and layer.bias and layer.name in ("layer", "dec", "conv"):
        assert outcomes == {"equal"}


@pytest.mark.halved
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_between_jax_frameworks(layer):
    check(layer, itertools.permutations(drawn_layers.jax_forms(layer), 2))


@pytest.mark.torch
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_to_and_from_pytorch(layer):
    pytest.importorskip("torch")
    forms = drawn_layers.jax_forms(layer) + drawn_layers.torch_forms(layer)
    pairs = itertools.permutations(forms, 2)
    check(layer, [(a, b) for a, b in pairs if "torch" in (a.backend, b.backend)])
