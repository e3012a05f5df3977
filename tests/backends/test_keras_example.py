"""An outsider's backend, held against Keras's own outputs."""

import ast
from pathlib import Path

import flax.linen as nn
import jax
import keras_backend
import numpy as np
import pytest
from flax import nnx
from keras_backend import Keras, Weights, keras, layers

import unifreeze
from unifreeze.testing import check_backend

IMAGES = np.random.default_rng(0).normal(1, 2, (2, 4, 4, 2)).astype(np.float32)


@pytest.fixture(autouse=True)
def registered(own_registry):
    unifreeze.register_backend(Keras())


def network(width=3):
    """Its names mislead, and its transposed convolution is square if `width` is 3."""
    parts = [
        layers.Conv2D(3, 3, padding="same", name="a"),
        layers.BatchNormalization(name="first"),
        layers.Conv2DTranspose(width, (3, 2), 2, name="conv"),
        layers.BatchNormalization(name="second"),
        layers.Dense(width, name="norm"),
    ]
    weights = Weights.of(keras.Sequential([keras.Input(IMAGES.shape[1:]), *parts]))
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.uniform(0.5, 1.5, x.shape).astype(x.dtype) / 2, weights)


class Twin(nnx.Module):
    def __init__(self, width, transpose_kernel):
        rngs, norm = nnx.Rngs(0), {"epsilon": 1e-3, "use_running_average": True}
        self.a = nnx.Conv(2, 3, (3, 3), rngs=rngs)
        self.first = nnx.BatchNorm(3, **norm, rngs=rngs)
        self.conv = nnx.ConvTranspose(
            3, width, (3, 2), (2, 2), padding="VALID", transpose_kernel=transpose_kernel, rngs=rngs
        )
        self.second = nnx.BatchNorm(width, **norm, rngs=rngs)
        self.norm = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.second(self.conv(self.first(self.a(x)))))


def in_keras(weights):
    """The output of Keras's own model, once it holds these values."""
    weights.model.set_weights(weights.values)
    return weights.model(IMAGES)


def train(weights):
    return weights(IMAGES, training=True)


def test_it_uses_only_public_names():
    tree = ast.parse(Path(keras_backend.__file__).read_text(encoding="utf-8"))
    used = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("unifreeze"):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node).startswith("unifreeze."):
            used.add(ast.unparse(node))
    assert used and used <= {f"unifreeze.{name}" for name in unifreeze.__all__}


def test_it_conforms():
    names = ["a", "first", "conv", "second", "norm"]
    parameters = [f"{name}.{leaf}" for name in names for leaf in ("weight", "bias")]
    check_backend(network(5), parameters=parameters, backend="keras", forward=train)


def test_a_shared_layer_and_random_state_conform():
    shared = layers.Dense(2, name="shared")
    inner = keras.Sequential([shared, layers.Dropout(0.5)], name="inner")
    model = keras.Sequential([keras.Input((2,)), shared, inner, layers.Dense(3, name="head")])
    parameters = ["shared.weight", "shared.bias", "head.weight", "head.bias"]
    check_backend(Weights.of(model), parameters=parameters)
    assert unifreeze.summary(Weights.of(model), "train inner").trainable == 6


@pytest.mark.parametrize("width", [3, 5])
@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_weights_cross_both_ways(width, transpose_kernel):
    weights = network(width)
    twin, report = unifreeze.transfer(weights, Twin(width, transpose_kernel))
    assert report.unused == ()
    np.testing.assert_allclose(twin(IMAGES), in_keras(weights), rtol=1e-4, atol=1e-4)
    back, _ = unifreeze.transfer(twin, jax.tree.map(np.zeros_like, weights))
    np.testing.assert_allclose(in_keras(back), twin(IMAGES), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [3, 5])
def test_a_saved_file_is_restored_in_another_framework(width, tmp_path):
    base, spec = network(width), "train conv, second"
    trainable, frozen = unifreeze.partition(base, spec)
    tuned = unifreeze.combine(jax.tree.map(lambda x: x * 1.5, trainable), frozen)
    unifreeze.save(tmp_path / "tuned", tuned, spec)
    twin = unifreeze.restore(tmp_path / "tuned", unifreeze.transfer(base, Twin(width, False))[0])
    np.testing.assert_allclose(twin(IMAGES), in_keras(tuned), rtol=1e-4, atol=1e-4)


def test_a_saved_file_does_not_say_how_a_flax_dict_was_made(tmp_path):
    weights = Weights.of(
        keras.Sequential([keras.Input((4, 4, 2)), layers.Conv2DTranspose(2, 3, name="a")])
    )
    unifreeze.save(tmp_path / "all", weights, "")
    layer = nn.ConvTranspose(2, (3, 3), padding="VALID")
    base = {"a": jax.eval_shape(layer.init, jax.random.key(0), IMAGES)["params"]}
    with pytest.raises(unifreeze.MismatchError, match="transpose_kernel=False"):
        unifreeze.restore(tmp_path / "all", base)
    found = unifreeze.restore(tmp_path / "all", base, layouts={"a": "conv_transpose"})
    np.testing.assert_allclose(
        layer.apply({"params": found["a"]}, IMAGES), in_keras(weights), atol=1e-4
    )


def test_layers_inside_a_custom_layer_keep_their_types():
    class Block(layers.Layer):
        def __init__(self):
            super().__init__(name="block")
            self.parts = [layers.Conv2DTranspose(2, 3, name="c")]

        def call(self, x):
            return self.parts[0](x)

    weights = Weights.of(keras.Sequential([keras.Input(IMAGES.shape[1:]), Block()]))
    twin = nnx.Dict(c=nnx.ConvTranspose(2, 2, (3, 3), padding="VALID", rngs=nnx.Rngs(0)))
    loaded, _ = unifreeze.transfer(twin, weights)
    np.testing.assert_allclose(in_keras(loaded), twin.c(IMAGES), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trainable", [True, False])
def test_statistics_never_count_as_parameters(trainable):
    model = keras.Sequential([keras.Input((4,)), layers.Normalization(), layers.Dense(2)])
    model.trainable = trainable
    assert unifreeze.summary(Weights.of(model), "").trainable == 10


def test_hold_norms_does_what_keras_does_with_a_frozen_layer():
    weights, jitted = network(), jax.jit(train)
    jitted(weights)  # A trace without marks, which must not be used again.
    output, after = unifreeze.hold_norms(jitted, "freeze first")(weights)
    model = weights.model
    assert all(layer.trainable for layer in model.layers) and after.held == ()
    model.set_weights(weights.values)
    model.get_layer("first").trainable = False
    np.testing.assert_allclose(output, model(IMAGES, training=True), rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(after.values, model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_the_example_trains_only_its_head(capsys):
    start, tuned = keras_backend.main()
    moved = [not np.array_equal(*pair) for pair in zip(start.values, tuned.values, strict=True)]
    assert moved == [False] * 6 + [True] * 2
    *_, before, _, after, _ = capsys.readouterr().out.split()
    assert float(after) < float(before) / 10
