"""An optimizer's state without an empty entry for each frozen parameter.

Those entries hold no array, but a jitted step has to take each apart and build it again.
"""

from typing import Any, NamedTuple

import jax
import optax

from unifreeze.backends.protocol import read_children
from unifreeze.errors import SpecError
from unifreeze.train.by_group import Optimizer


def compacted(inner: Optimizer) -> Optimizer:
    """`inner`, whose state is stored without those entries, and seen by it with them.

    Its `update` also takes a state with them, or without boxes, and gives back one like that.
    """

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        stored, structure = jax.tree.flatten_with_path(state)
        fresh = jax.eval_shape(inner.init, updates if params is None else params)
        expected, full = jax.tree.flatten_with_path(fresh)
        pairs = zip(stored, expected, strict=False)
        if len(stored) != len(expected) or any(b[: len(a)] != a for (a, _), (b, _) in pairs):
            raise SpecError(
                "this state was made for other parameters or another optimizer. After changing a "
                "spec, convert the state with carry_state."
            )
        updates, state = inner.update(
            updates, full.unflatten(x for _, x in stored), params, **extra
        )
        return updates, structure.unflatten(jax.tree.leaves(state))

    return Optimizer(lambda params: _pruned(inner.init(params)).node, update)


class _Pruned(NamedTuple):
    node: Any
    has_arrays: bool
    has_masks: bool

    @property
    def is_dropped(self) -> bool:
        return self.has_masks and not self.has_arrays


def _pruned(node: Any) -> _Pruned:
    """`node`, in which a part that holds only masks is left out of its dict, or else `None`."""
    if isinstance(node, optax.MaskedNode):
        return _Pruned(None, False, True)
    if jax.tree_util.all_leaves([node]):
        return _Pruned(node, True, False)
    contents = read_children(node)
    children = [_pruned(entry.value) for entry in contents.entries]
    found = _Pruned(None, any(x.has_arrays for x in children), any(x.has_masks for x in children))
    if found.is_dropped or not found.has_masks:
        return found._replace(node=None if found.is_dropped else node)
    if type(node) is not dict:
        return found._replace(node=contents.rebuild([child.node for child in children]))
    pairs = zip(contents.entries, children, strict=True)
    return found._replace(
        node={e.keys[0]: child.node for e, child in pairs if not child.is_dropped}
    )
