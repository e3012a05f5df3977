"""What one array shows about the layout of another, and stacks that are not on the first axis."""

import itertools

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import unifreeze
from unifreeze import MismatchError, SpecError

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def mlp(name, outputs_first, bias):
    """An oblong layer and a square one."""
    model = {}
    for layer, outputs in (("wide", 8), ("square", 4)):
        model[layer] = {name: noise(outputs, 4) if outputs_first else noise(4, outputs)}
        model[layer] |= {"bias": noise(outputs)} if bias else {}
    return model


def typed_mlp(bias):
    layers = {"wide": 8, "square": 4}
    return {k: nnx.Linear(4, n, use_bias=bias, rngs=nnx.Rngs(0)) for k, n in layers.items()}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("source", "target", "word"),
    [
        (("weight", False), ("weight", True), "transposed"),  # GPT-2's Conv1D into Linear.
        (("weight", True), ("weight", False), "transposed"),
        (("kernel", True), ("kernel", False), "transposed"),  # transformers' Flax GPT-2.
        (("kernel", True), None, "transposed"),
        (("kernel", True), ("weight", True), "same"),
        (("weight", False), None, "same"),
    ],
)
def test_one_contrary_matrix_puts_the_square_ones_in_doubt(source, target, word, bias, tmp_path):
    name, source = source[0], mlp(*source, bias)
    target = mlp(*target, bias) if target else typed_mlp(bias)
    unifreeze.save(tmp_path / "all", source, "")
    for layouts in (None, {"wide": word}):
        with pytest.raises(MismatchError, match=rf"Say '{word}' if.*\n  square.weight"):
            unifreeze.transfer(source, target, layouts=layouts)
        with pytest.raises(MismatchError, match=r"square\.weight"):
            unifreeze.restore(tmp_path / "all", target, layouts=layouts)
    with pytest.raises(SpecError, match="either way round"):
        unifreeze.port("train square.weight[:1]", source, target)
    # A bias shows which way round the oblong one is.
    found, _ = unifreeze.transfer(source, target, layouts={"square" if bias else "**": word})
    for layer, arrays in source.items():
        expected = arrays[name].T if word == "transposed" else arrays[name]
        np.testing.assert_array_equal(jax.tree.leaves(found[layer])[-1], expected)


def test_a_matrix_with_no_bias_is_not_turned_round_to_make_it_fit():
    source = {"w1.weight": noise(8, 4), "w2.weight": noise(4, 8)}
    target = {"up": {"kernel": noise(4, 8)}, "down": {"kernel": noise(8, 4)}}
    with pytest.raises(MismatchError, match="Check that the two are the same layer"):
        unifreeze.transfer(source, target, rename={"w1": "down", "w2": "up"})


def test_a_convolution_with_a_bias_shows_whose_dict_it_is():
    source = {"a.weight": noise(2, 2, 3), "a.bias": noise(2, 1), "b.weight": noise(2, 2, 3)}
    rngs = nnx.Rngs(0)
    target = {
        "a": nnx.Conv(2, 2, 3, rngs=rngs),
        "b": nnx.ConvTranspose(2, 2, 3, padding="VALID", use_bias=False, rngs=rngs),
    }
    layer = eqx.nn.ConvTranspose1d(2, 2, 3, use_bias=False, key=jax.random.key(0))
    layer, x = eqx.tree_at(lambda m: m.weight, layer, source["b.weight"]), noise(2, 4)
    np.testing.assert_allclose(
        unifreeze.transfer(source, target)[0]["b"](x.T).T, layer(x), atol=1e-5
    )


@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 1)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_depthwise_kernel_in_a_form_of_its_own(shape, bias):
    source = {"conv.weight": noise(4, 1, 3)} | ({"conv.bias": noise(4)} if bias else {})
    target = {"conv": {"kernel": noise(*shape)} | ({"bias": noise(4)} if bias else {})}
    layouts = None
    if len(shape) == 3 and not bias:  # So is a transposed convolution from 4 channels to 1.
        with pytest.raises(MismatchError, match="Say 'conv' if"):
            unifreeze.transfer(source, target)
        layouts = {"conv": "conv"}
    found = unifreeze.transfer(source, target, layouts=layouts)[0]["conv"]["kernel"]
    np.testing.assert_array_equal(found.reshape(3, 4), source["conv.weight"][:, 0].T)


def test_a_declared_convolution_is_no_stack():
    source, target = {"a.weight": noise(4, 4, 4)}, {"a": {"kernel": noise(4, 4, 4)}}
    for word, axes in (("conv", (2, 1, 0)), ("transposed", (0, 2, 1))):
        with pytest.raises(MismatchError, match=f"Say '{word}' if"):
            unifreeze.transfer(source, target)
        found = unifreeze.transfer(source, target, layouts={"a": word})[0]["a"]["kernel"]
        np.testing.assert_array_equal(found, source["a.weight"].transpose(axes))


def stacked(layers, name, axis, boxed):
    """Blocks that are given as (in, out) matrices and vectors, as a framework would stack them."""

    def stack(arrays):
        array = np.stack([x.T if name == "weight" else x for x in arrays], axis)
        names = tuple("layers" if i == axis else None for i in range(array.ndim))
        return nn.Partitioned(array, names) if boxed and name == "kernel" else array

    names = {"kernel": name, "bias": "b" if name == "w" else "bias"}
    blocks = {
        k: {names[own]: stack(x) for own, x in leaves.items()} for k, leaves in layers.items()
    }
    return {"blocks": blocks, "gain": np.ones(1, "f")}


@pytest.mark.halved
@pytest.mark.parametrize("boxed", [False, True])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("sizes", [(3, 4, 6), (3, 4, 4), (4, 4, 6), (4, 4, 4)])
def test_a_stack_on_axis_one_is_right_or_refused(sizes, bias, boxed):
    depth, width, hidden = sizes
    layers = {}
    for layer, shape in (("up", (width, hidden)), ("down", (hidden, width))):
        layers[layer] = {"kernel": noise(depth, *shape)}
        layers[layer] |= {"bias": noise(depth, shape[1])} if bias else {}
    is_cube = depth == width == hidden
    # Without boxes, cubes are stacked on axis 0 for all that anyone can see.
    forms = [
        (name, axis)
        for name, axis in itertools.product(("kernel", "w", "weight"), (0, 1))
        if not (axis and is_cube) or (boxed and name == "kernel")
    ]
    for ours, theirs in itertools.product(forms, forms):
        expected = stacked(layers, *theirs, boxed)
        models = stacked(layers, *ours, boxed), jax.tree.map(np.zeros_like, expected)
        try:
            found, _ = unifreeze.transfer(*models)
        except MismatchError:
            is_in_doubt = not bias and (is_cube or ours[1] == 1)
            assert ours[1] != theirs[1] or is_in_doubt, (ours, theirs)
        else:
            assert eqx.tree_equal(found, expected), (ours, theirs)


def test_a_tie_of_which_the_backend_says_nothing_more():
    rngs = nnx.Rngs(0)
    options = {"padding": "VALID", "use_bias": False, "rngs": rngs}
    source = nnx.Dict(
        a=nnx.Conv(2, 2, 3, **options),
        b=nnx.ConvTranspose(2, 2, 3, transpose_kernel=True, **options),
    )
    source.b.kernel = source.a.kernel
    options = {"use_bias": False, "key": jax.random.key(0)}
    target = {
        "a": eqx.nn.Conv1d(2, 2, 3, **options),
        "b": eqx.nn.ConvTranspose1d(2, 2, 3, **options),
    }
    with pytest.raises(MismatchError, match=r"tied between layers.*\n  b.weight"):
        unifreeze.transfer(source, target)
    found, _ = unifreeze.transfer(source, target, layouts={"b": "conv_transpose_kernel"})
    x = noise(4, 2)
    for name in "ab":
        np.testing.assert_allclose(found[name](x.T).T, source[name](x), atol=1e-5)


def test_an_oblong_transposed_convolution_puts_the_square_ones_of_its_series_in_doubt():
    source = {k: {"w": noise(3, 3, 2, n), "b": noise(2)} for k, n in (("dec1", 4), ("dec2", 2))}
    source["enc1"] = {"w": noise(3, 3, 2, 2), "b": noise(2)}
    target = {k: {"kernel": 0 * x["w"].swapaxes(2, 3), "bias": x["b"]} for k, x in source.items()}
    with pytest.raises(MismatchError, match=r"apart from numbers.*:\n  dec2.weight$"):
        unifreeze.transfer(source, target)
    found, _ = unifreeze.transfer(source, target, layouts={"dec2": "conv_transpose"})
    np.testing.assert_array_equal(found["dec2"]["kernel"], source["dec2"]["w"].swapaxes(2, 3))
    np.testing.assert_array_equal(found["enc1"]["kernel"], source["enc1"]["w"])
    # Whoever names the transposed ones of a series has said that the others are ordinary.
    found, _ = unifreeze.transfer(source, target, layouts={"dec1": "conv_transpose"})
    np.testing.assert_array_equal(found["dec2"]["kernel"], source["dec2"]["w"])


def test_an_oblong_transposed_convolution_shows_whose_dict_the_square_ones_are_in():
    source, target = {}, {}
    for name, inputs in (("wide", 4), ("square", 2)):
        source[name] = eqx.nn.ConvTranspose2d(inputs, 2, 3, use_bias=False, key=jax.random.key(0))
        options = {"padding": "VALID", "use_bias": False, "rngs": nnx.Rngs(0)}
        target[name] = nnx.ConvTranspose(inputs, 2, (3, 3), **options)
    found, _ = unifreeze.transfer({f"{k}.weight": x.weight for k, x in source.items()}, target)
    x = noise(3, 3, 2)
    expected = source["square"](x.transpose(2, 0, 1)).transpose(1, 2, 0)
    np.testing.assert_allclose(found["square"](x), expected, atol=1e-5)
