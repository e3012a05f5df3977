"""Layers and containers that do not look as their framework's own do."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import unifreeze
from unifreeze import SpecError


def random(*shape):
    return jax.random.normal(jax.random.key(0), shape)


class OutputsFirst(nnx.Module):
    def __init__(self, inputs, outputs):
        self.weight, self.bias = nnx.Param(random(outputs, inputs)), nnx.Param(random(outputs))


class InputsFirst(eqx.Module):
    w: jax.Array
    b: jax.Array

    def __init__(self, inputs, outputs):
        self.w, self.b = random(inputs, outputs), random(outputs)


@pytest.mark.parametrize("layer", [OutputsFirst, InputsFirst])
def test_a_hand_written_stem_is_no_head(layer):
    blocks = [{"a": layer(8, 8), "b": layer(8, 8)} for _ in range(3)]
    assert (
        unifreeze.summary({"linear": layer(8, 3), "blocks": blocks}, "train @head").trainable == 27
    )
    with pytest.raises(SpecError, match="no output layer"):
        unifreeze.plan({"linear": layer(3, 8), "blocks": blocks}, "train @head")


@pytest.mark.parametrize("base", [nnx.Conv, nnx.ConvTranspose, nnx.LinearGeneral])
def test_a_subclass_without_the_settings_of_its_base(base):
    class Own(base):
        def __init__(self):
            self.kernel = nnx.Param(random(3, 1, 4))

    assert unifreeze.paths(nnx.Dict(a=Own())) == ["a.weight"]


def test_norms_are_held_under_tuple_keys():
    net = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(x, True))
    params, state = net.init(jax.random.key(0), jnp.ones((2, 3)))
    agents = {("agent", 0): params, ("agent", 1): jax.tree.map(jnp.copy, params)}

    def moves(i):
        def run(agents):
            return net.apply(agents["agent", i], state, None, random(2, 3))[1]

        return not eqx.tree_equal(unifreeze.hold_norms(run, "freeze agent.0")(agents), state)

    assert [moves(0), moves(1)] == [False, True]


@pytest.mark.parametrize("names", [("moving_mean", "moving_variance"), ("mean", "var")])
def test_statistics_that_an_equinox_layer_still_holds(names):
    source = {"bn": {"weight": random(2), "running_mean": random(2), "running_var": jnp.ones(2)}}
    layer = {name: eqx.nn.StateIndex(jnp.zeros(2)) for name in names}
    found, _ = unifreeze.transfer(source, {"bn": {"weight": jnp.zeros(2), **layer}})
    np.testing.assert_array_equal(found["bn"][names[0]].init, random(2))


def test_linear_layers_stacked_on_their_middle_axis():
    def transfer(outputs):
        layer = nnx.Linear(4, outputs, rngs=nnx.Rngs(0))
        stack = jax.tree.map(lambda x: jnp.stack([x] * 7, 1), layer)
        source = {"l.weight": random(outputs, 7, 4), "l.bias": random(outputs, 7)}
        return unifreeze.transfer(source, {"l": stack})[0]["l"]

    for outputs in (4, 5):
        np.testing.assert_array_equal(transfer(outputs).kernel[:, 3], random(outputs, 7, 4)[:, 3].T)


@pytest.mark.parametrize("rows", [4, 5])
@pytest.mark.parametrize("name", ["embedding", "embeddings"])
def test_tables_with_two_axes_of_layers(rows, name):
    tables = jax.tree.map(
        lambda _: jnp.zeros((3, 2, rows, 4)), nnx.Embed(rows, 4, rngs=nnx.Rngs(0))
    )
    found, _ = unifreeze.transfer({"embed": {name: random(3, 2, rows, 4)}}, {"embed": tables})
    np.testing.assert_array_equal(found["embed"].embedding[...], random(3, 2, rows, 4))


def test_a_transposed_convolution_loads_a_dict_that_can_only_be_its_own():
    def layer(inputs, outputs):
        return eqx.nn.ConvTranspose1d(inputs, outputs, 3, use_bias=False, key=jax.random.key(0))

    for outputs in (5, 8):
        found, _ = unifreeze.transfer({"l.weight": random(outputs, 4, 3)}, {"l": layer(4, outputs)})
        np.testing.assert_array_equal(found["l"].weight, random(outputs, 4, 3))
    with pytest.raises(SpecError, match="'same'"):
        unifreeze.transfer({"l.weight": random(4, 4, 3)}, {"l": layer(4, 4)})
