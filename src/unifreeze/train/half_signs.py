"""Signs that a tree is only a part of a model, in which a spec would count wrongly."""

import contextlib
import re
import weakref
from typing import Any

import jax
import optax

from unifreeze.errors import SpecError
from unifreeze.view.leaf import BIAS_NAMES
from unifreeze.view.stack_names import NORM_LAYER

_ALWAYS_THERE = frozenset({"kernel", "w", "weight"})
_MAY_BE_NONE = BIAS_NAMES | {"scale", "gamma"}

_of_halves: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def mark_as_half(made: Any) -> None:
    """Remember what `partition` has made, where nothing in the tree shows that it is a half."""
    with contextlib.suppress(TypeError):  # Dicts and the like take no weak reference.
        _of_halves[id(made)] = made


def refuse_part_of_model(tree: Any) -> None:
    if sign := _sign(tree):
        raise SpecError(
            f"{sign}, so this tree shows only a part of the model, and a spec is matched against "
            "all of it. Give unifreeze.optimizer the model or its shapes in place of None, or a "
            "plan of it in place of the spec."
        )


def _sign(tree: Any) -> str | None:
    def is_leaf(node: Any) -> bool:
        is_gap = node is None or isinstance(node, optax.MaskedNode)
        return is_gap or bool(NORM_LAYER.search(type(node).__name__))

    leaves = {
        jax.tree_util.keystr(keys, simple=True, separator="."): leaf
        for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    }
    arrays = [path for path, leaf in leaves.items() if hasattr(leaf, "shape")]
    patterns, filled = set(map(_without_numbers, arrays)), {x.rpartition(".")[0] for x in arrays}
    for path, leaf in leaves.items():
        if isinstance(leaf, optax.MaskedNode):
            return f"'{path}' is masked"
        layer, _, name = path.rpartition(".")
        # A layer may lack a bias or a shortcut that its siblings have, but then it has the rest.
        is_emptied = layer not in filled and _without_numbers(path) in patterns
        if leaf is None and (name in _ALWAYS_THERE or (is_emptied and name not in _MAY_BE_NONE)):
            return f"'{path}' is None"
    if any(id(made) in _of_halves for made in (tree, *jax.tree.leaves(tree))):
        return "partition has made this tree"
    return None


def _without_numbers(path: str) -> str:
    return re.sub("[0-9]+", "", path)
