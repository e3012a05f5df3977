"""An inferred layer axis is held against the loops of the loss."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import unifreeze
from unifreeze import SelectorError

X = jnp.linspace(-1, 1, 4)


def square_stack():
    """As many layers as features, so that shapes cannot tell the axes apart."""
    kernel, bias = (jax.random.normal(jax.random.key(n), (4,) * n) for n in (3, 2))
    return {"layers": {"kernel": kernel, "bias": bias}, "head": {"kernel": jnp.ones((4, 2))}}


def scanning(axis, wrap=lambda fn: fn):
    def run(layers, x):
        layers = jax.tree.map(lambda a: jnp.moveaxis(a.astype("bfloat16"), axis, 0), layers)
        return lax.scan(lambda x, p: (jnp.tanh(x @ p["kernel"] + p["bias"]), None), x, layers)[0]

    return lambda params, x: (wrap(run)(params["layers"], x) @ params["head"]["kernel"]).sum()


def in_a_branch(fn):
    return lambda layers, x: lax.cond(x[0] < 0, fn, lambda _, x: x, layers, x)


def in_a_loop(fn):
    return lambda layers, x: lax.scan(lambda x, _: (fn(layers, x), None), x, length=2)[0]


def through_precompute(loss, params, spec):
    trunk, rest = unifreeze.precompute(loss, params, spec)
    return unifreeze.grad(rest, spec)(params, trunk(X))


def through_halves(loss, params, spec):
    trainable, frozen = unifreeze.partition(params, spec)
    zeros = unifreeze.partition(jax.tree.map(jnp.zeros_like, params), spec)[1]
    grads = jax.jit(jax.grad(unifreeze.on_parts(loss)))(trainable, frozen, X)
    return unifreeze.combine(grads, zeros)


WAYS = {
    "eager": lambda loss, params, spec: unifreeze.grad(loss, spec)(params, X),
    "jit": lambda loss, params, spec: jax.jit(unifreeze.grad(loss, spec))(params, X),
    "precompute": through_precompute,
    "halves": through_halves,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("axis", [1, -1])
def test_another_scanned_axis_is_an_error_whose_line_works(way, axis):
    params, loss, spec = square_stack(), scanning(axis), "train @blocks[-2:]"
    with pytest.raises(SelectorError, match="but the loss scans its axis") as error:
        WAYS[way](loss, params, spec)
    line = re.findall(r"'(stacked [^']*)'", str(error.value))[0]
    assert line == f"stacked layers axis {axis}"
    found = WAYS[way](loss, params, f"{line}; {spec}")["layers"]["kernel"]
    expected = jnp.moveaxis(jax.grad(loss)(params, X)["layers"]["kernel"], axis, 0).at[:2].set(0)
    np.testing.assert_allclose(jnp.moveaxis(found, axis, 0), expected, atol=0.02)
    assert np.abs(expected).max() > 0.2


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, in_a_branch, in_a_loop])
def test_the_scan_is_found_inside_other_operations(wrap):
    params, spec = square_stack(), "train @blocks[-2:]"
    for run in (WAYS["eager"], lambda *args: unifreeze.dense_arrays(*args, X)):
        with pytest.raises(SelectorError, match="stacked layers axis 1"):
            run(scanning(1, wrap), params, spec)
    assert "head.weight" not in unifreeze.dense_arrays(scanning(0, wrap), params, spec, X)


def test_a_linen_scan_over_axis_1_with_square_shapes():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(4)(x), None

    model = nn.scan(Layer, variable_axes={"params": 1}, split_rngs={"params": True}, length=4)()
    params = jax.eval_shape(model.init, jax.random.key(0), X, None)
    with pytest.raises(SelectorError, match="axis 1"):
        unifreeze.dense_arrays(
            lambda p: model.apply(p, X, None)[0].sum(), params, "train @blocks[-1]"
        )


@pytest.mark.parametrize(
    "spec", ["stacked layers axis 0; train @blocks[-2:]", "train layers.kernel[:, 2:]"]
)
def test_a_declared_axis_and_a_slice_of_another_are_left_alone(spec):
    assert np.any(WAYS["jit"](scanning(1), square_stack(), spec)["layers"]["kernel"])


def test_a_second_loop_within_the_layers_is_no_contradiction():
    def loss(params, x):
        def layer(x, p):
            return lax.scan(lambda x, row: (x + row, None), x, p["kernel"])[0] + p["bias"], None

        return lax.scan(layer, x, params["layers"])[0].sum()

    found = WAYS["jit"](loss, square_stack(), "train @blocks[-1]")["layers"]["kernel"]
    np.testing.assert_array_equal(found.sum((1, 2)), [0, 0, 0, 16])
