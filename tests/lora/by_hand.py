"""Adapters and 8 bits as one would write them without unifreeze."""

import jax
import jax.numpy as jnp
import numpy as np

import unifreeze

KEY = jax.random.key(0)


def noise(tree, seed=0, size=0.3):
    """Random arrays in the place of shapes, which may be tuples."""
    rng = np.random.default_rng(seed)

    def draw(x):
        shape, dtype = (x, np.float32) if isinstance(x, tuple) else (x.shape, x.dtype)
        return jnp.asarray(rng.normal(0, size, shape), dtype)

    return jax.tree.map(draw, tree, is_leaf=lambda x: isinstance(x, tuple))


def halves(params, spec, **options):
    """With factors that are not zero, so that both have a gradient."""
    trainable, frozen = unifreeze.partition(params, spec, key=KEY, **options)
    moves = noise(trainable, seed=1)
    return jax.tree.map(lambda x, move: x + move, trainable, moves), frozen


def rounded(weight, axes):
    """`weight` at the nearest of 255 steps, with one size of step along `axes`."""
    weight = np.asarray(weight)
    step = np.abs(weight).max(axes, keepdims=True) / np.float32(127)
    return np.round(weight / step) * step


def assert_close(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        scale = max(1, np.nanmax(np.abs(theirs)))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def assert_like_merging(loss, trainable, frozen, *args, tolerance=2e-5):
    """`on_parts` under `jit` has the value and the gradient of the loss on the merged model."""

    def both(trainable, frozen):
        ours = jax.value_and_grad(unifreeze.on_parts(loss))(trainable, frozen, *args)
        merged = jax.value_and_grad(lambda half: loss(unifreeze.combine(half, frozen), *args))
        return ours, merged(trainable)

    ours, theirs = jax.jit(both)(trainable, frozen)
    assert all(np.any(np.asarray(x)) for x in jax.tree.leaves(theirs))
    assert_close(ours, theirs, tolerance)


def program(fn, *args):
    """Every operation that the results of `fn` need, also inside loops and calls."""
    from jax.interpreters.partial_eval import dce_jaxpr

    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    pending = [dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]]
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            pending += jax.extend.core.jaxprs_in_params(eqn.params)
