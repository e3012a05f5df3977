"""Telling a model's weights from what a training run keeps beside them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.backends.protocol import read_children
from unifreeze.view.leaf import Leaf, LeafType, is_key
from unifreeze.view.view import View

_OF_THE_RUN = frozenset(
    {"step", "opt_state", "dynamic_scale", "rngs"}
    | {"cache", "intermediates", "perturbations", "losses", "params_axes"}
)
_KEY_NAME = re.compile(r"key|rng", re.IGNORECASE)


def open_train_state(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The model in a `TrainState` or its dict, and the way to put another in its place.

    Anything else is the model itself.
    """
    names = tree if isinstance(tree, Mapping) else getattr(tree, "__dict__", None)
    names = names or getattr(tree, "_fields", ())
    if not ("params" in names and "opt_state" in names) or jax.tree_util.all_leaves([tree]):
        return tree, lambda model: model
    contents = read_children(tree)
    fields = {entry.keys[0]: entry.value for entry in contents.entries}
    model = {name: value for name, value in fields.items() if name not in _OF_THE_RUN}
    # `params` may be all of linen's variables, which have a `params` of their own.
    variables = fields["params"]
    nested = isinstance(variables, Mapping) and "params" in variables
    inner = read_children(variables) if nested else None
    if inner is not None:
        model |= {entry.keys[0]: entry.value for entry in inner.entries}

    def put_back(model: Any) -> Any:
        if inner is not None:
            own = {entry.keys[0]: model[entry.keys[0]] for entry in inner.entries}
            others = {name: value for name, value in model.items() if name not in own}
            model = others | {"params": inner.rebuild(list(own.values()))}
        return contents.rebuild([model.get(name, value) for name, value in fields.items()])

    return model, put_back


def is_transient(leaf: Leaf, view: View) -> bool:
    """Whether it belongs to a run and not to the model: random state, a cache, a step count."""
    collection = leaf.address[leaf.collection - 1] if leaf.collection else None
    if leaf.info.transient or collection in _OF_THE_RUN or is_key(leaf):
        return True
    if leaf.type is LeafType.PARAMETER or leaf.dtype is None or not leaf.address:
        return False
    *layer, name = leaf.address
    if name == "count" and (key := view.index.get((*layer, "key"))) is not None:
        return is_key(view.leaves[key]) or view.leaves[key].dtype == jnp.uint32  # An NNX stream.
    return leaf.dtype == jnp.uint32 and leaf.shape[-1:] == (2,) and bool(_KEY_NAME.search(name))
