"""The axes that a backend gives for a weight decide how it crosses, even with no `layout`."""

import numpy as np
import pytest
from flax import nnx

import unifreeze
from unifreeze import Contents, Entry, EntryInfo


class Layer:
    def __init__(self, weight, kind, info):
        self.weight, self.kind, self.info = weight, kind, info


class Layers(unifreeze.Backend):
    name = "layers"

    def types(self):
        return (Layer,)

    def read(self, layer):
        return Contents(
            [Entry(("weight",), layer.weight, layer.kind)],
            lambda values: Layer(*values, layer.kind, layer.info),
            info={("weight",): layer.info},
        )


@pytest.fixture(autouse=True)
def registered(own_registry):
    unifreeze.register_backend(Layers())


@pytest.mark.parametrize("outputs", [3, 4])
def test_a_transposed_convolution(outputs):
    source = nnx.ConvTranspose(3, outputs, (3,), use_bias=False, rngs=nnx.Rngs(0))
    info = EntryInfo(("window", "out", "in"), transposed=True)
    found, _ = unifreeze.transfer(source, Layer(np.zeros((3, outputs, 3), "f"), "conv", info))
    np.testing.assert_array_equal(found.weight, source.kernel[...].transpose(0, 2, 1))


@pytest.mark.parametrize("rows", [3, 4])
def test_a_table_whose_rows_come_last(rows):
    source = nnx.Embed(rows, 3, rngs=nnx.Rngs(0))
    target = Layer(np.zeros((3, rows), "f"), "embedding", EntryInfo(("in", "out")))
    found, _ = unifreeze.transfer(source, target)
    np.testing.assert_array_equal(found.weight, source.embedding[...].T)


@pytest.mark.parametrize("equation", ["io", "oi", "ihd", "hid", "hdi"])
def test_inputs_and_outputs_in_any_order(equation, tmp_path):
    """`h` and `d` are the outputs by heads, and all three axes are as long."""
    shape, outputs = (2,) * len(equation), equation.replace("i", "")
    info = EntryInfo(tuple("in" if letter == "i" else "out" for letter in equation))
    layer = {"a": Layer(np.zeros(shape, "f"), "linear", info)}
    matrix = np.arange(2.0 ** len(equation), dtype="f").reshape(-1, 2)
    source, x = {"a.weight": matrix}, np.array([1, 10], "f")
    found, _ = unifreeze.transfer(source, layer)
    output = np.einsum(f"i,{equation}->{outputs}", x, found["a"].weight)
    np.testing.assert_array_equal(output.ravel(), matrix @ x)
    unifreeze.save(tmp_path / "all", found, "")
    back = unifreeze.restore(tmp_path / "all", {"a": {"kernel": 0 * matrix.T}})
    np.testing.assert_array_equal(back["a"]["kernel"], matrix.T)
