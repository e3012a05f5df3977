"""Helpers for the tests of files."""

import chex
import jax


def shapes_of(tree, dtype=None):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype or x.dtype), tree)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    chex.assert_trees_all_equal(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
