"""Models that change in place: an earlier one that shares its parameters changes along."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from unifreeze.backends.mutable import can_change
from unifreeze.backends.protocol import ForeignArray
from unifreeze.backends.registry import ActiveBackends
from unifreeze.diagnosis.changes import Comparison
from unifreeze.diagnosis.sides import KEEP_A_COPY, Computed, Joined
from unifreeze.errors import SpecError, warn


def check_apart(before: Any, after: Any, found: Comparison) -> None:
    """Raise if the two share all of their parameters, and warn if they share some, or may."""
    arrays = [
        (old.value, new.value)
        for old, new in found.sides.pairs
        if old and new and new.leaf.can_train and new.leaf.size
        if _can_change(old.value) and _can_change(new.value)
    ]
    is_off_host = bool(arrays) and all(map(_is_off_host, arrays[0]))
    shared = [_share_memory(*pair, is_off_host) for pair in arrays]
    if can_change(before) and can_change(after):
        active = ActiveBackends()
        ours, theirs = ({id(box): box for box in _boxes(tree, active)} for tree in (before, after))
        shared += [box in theirs for box in ours]
    if any(shared):
        which = "their" if all(shared) else f"{sum(shared):,} of their"
        problem = (
            f"'before' and 'after' share {which} parameters, which change in place, so no change "
            f"in them could be seen. {KEEP_A_COPY}"
        )
        if all(shared):
            raise SpecError(problem)
        warn(problem)
    elif before is after:
        warn(f"'before' and 'after' are one object, so nothing can differ. {KEEP_A_COPY}")
    elif is_off_host and not found.changes:
        warn(f"nothing differs, so 'before' may share its memory with 'after'. {KEEP_A_COPY}")


def _can_change(value: Any) -> bool:
    """NumPy arrays can too, but JAX code shares them between trees on purpose."""
    return isinstance(value, ForeignArray | jax.Ref) and not isinstance(value, Joined | Computed)


def _share_memory(old: Any, new: Any, is_off_host: bool) -> bool:
    if not (isinstance(old, ForeignArray) and isinstance(new, ForeignArray)):
        return old is new
    if old.identity is not None and old.identity == new.identity:
        return True
    return not is_off_host and np.may_share_memory(old.read(), new.read())


def _is_off_host(value: Any) -> bool:
    """Whether each reading of it is a copy, which cannot show whose memory it is."""
    return isinstance(value, ForeignArray) and not np.may_share_memory(value.read(), value.read())


def _boxes(tree: Any, active: ActiveBackends) -> Iterator[Any]:
    """The objects in `tree` that hold one parameter each, and that an update writes into."""
    for node in jax.tree.leaves(tree, is_leaf=active.claims):
        if owner := active.owner(node):
            contents = owner.read(node)
            if contents.is_parameter and owner.changes_in_place(node):
                yield node
            else:
                yield from _boxes([entry.value for entry in contents.entries], active)
