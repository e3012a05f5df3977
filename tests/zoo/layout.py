"""Copies arrays between a framework's tree and the reference's flat dict."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from zoo.reference import DEPTH

# Haiku and Equinox correct their averages for a start at zero. After this many steps the
# correction is exactly 1, and they agree with Flax.
WARM_COUNTER = 10_000

FLAX_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def keys(path):
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def dotted(*segments):
    return re.sub(r"^blocks_(\d)", r"blocks.\1", ".".join(segments))


def _members(name):
    """The reference's names for a stacked array, or None if it is not one."""
    if re.match(r"blocks\.\D", name):
        return [name.replace("blocks", f"blocks.{i}", 1) for i in range(DEPTH)]


def _unchanged(name, array):
    return array


def load(shapes, flat, name_of, store=_unchanged):
    """Fills `shapes`. `name_of(keys)` names a leaf; `store` puts an array in its layout."""

    def fill(path, leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        name = name_of(keys(path))
        if name.endswith("counter"):
            return jnp.asarray(np.full(leaf.shape, WARM_COUNTER, leaf.dtype))
        name = name.removesuffix(".copy")
        arrays = [store(name, np.asarray(flat[member])) for member in _members(name) or [name]]
        return jnp.asarray(np.stack(arrays).reshape(leaf.shape))

    return jax.tree_util.tree_map_with_path(fill, shapes)


def dump(tree, name_of, restore=_unchanged):
    """The inverse of `load`. Leaves that the reference lacks, and `None`, are left out."""
    flat = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        if not isinstance(leaf, jax.Array | np.ndarray):
            continue
        name = name_of(keys(path))
        if name.endswith(("counter", ".copy")):
            continue
        members = _members(name)
        arrays = zip(members, np.array(leaf), strict=True) if members else [(name, np.array(leaf))]
        flat.update({member: restore(member, array) for member, array in arrays})
    return flat
