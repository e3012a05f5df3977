"""Training loops and comparisons for the optimizer's tests."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

# These programs run once on a few numbers, so optimising their machine code is most of the cost.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def noise(shapes, seed=0, steps=(), dtype=jnp.float32):
    """Random arrays for a tree of shapes or arrays. `steps=(n,)` adds a leading axis."""
    rng = np.random.default_rng(seed)

    def draw(like):
        shape = getattr(like, "shape", like)
        return jnp.asarray(rng.normal(size=(*steps, *shape)).astype(dtype))

    return jax.tree.map(draw, shapes, is_leaf=lambda node: type(node) is tuple)


def at(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def train(tx, params, grads, state=None, apply=optax.apply_updates, **extra):
    """`(params, state)` after one step for each entry of `grads`' leading axis.

    The steps are a `scan`, which fails unless the state keeps its structure and dtypes.
    """

    def step(carry, inputs):
        params, state = carry
        updates, state = tx.update(inputs[0], state, params, **inputs[1])
        return (apply(params, updates), state), None

    @jit
    def run(params, state, inputs):
        return jax.lax.scan(step, (params, tx.init(params) if state is None else state), inputs)[0]

    return run(params, state, (grads, extra))


def assert_close(ours, theirs, tolerance=1e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for (path, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False, err_msg=str(path))


def bits(array):
    array = np.asarray(array)
    return array.view(f"uint{8 * array.itemsize}")


def assert_same_bits(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for (path, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        if isinstance(a, jax.Array | np.ndarray):
            assert a.dtype == b.dtype, path
            np.testing.assert_array_equal(bits(a), bits(b), str(path), strict=True)
        else:
            assert a == b, path
