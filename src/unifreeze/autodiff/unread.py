"""Leaves out of a batch the Python values that the loss never reads, such as an example's id.

Stored with the trunk's output, each new value would have the training step compiled again.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

import jax

from unifreeze.autodiff.arrays import WithoutArrays
from unifreeze.errors import SpecError

# Not booleans or enums, which `is` reads without a trace.
_KINDS = (int, float, str, bytes)
_MOST_TRIALS = 16


class Unread(NamedTuple):
    """What is stored in the place of such a value."""

    kind: type


def without(batch: WithoutArrays, positions: Collection[int]) -> WithoutArrays:
    """`batch` with `Unread` for its numbers and strings at these positions."""
    leaves = (
        Unread(type(leaf)) if i in positions and type(leaf) in _KINDS else leaf
        for i, leaf in enumerate(batch.leaves)
    )
    return batch._replace(leaves=tuple(leaves))


def unread_positions(
    batch: WithoutArrays, does_the_same: Callable[[WithoutArrays], bool]
) -> frozenset[int]:
    """The positions of the values without which the loss `does_the_same`."""
    found: frozenset[int] = frozenset()
    trials = [[i for i, leaf in enumerate(batch.leaves) if type(leaf) in _KINDS]]
    for _ in range(_MOST_TRIALS):
        if not any(trials):
            break
        trial = trials.pop(0)
        if does_the_same(without(batch, found.union(trial))):
            found = found.union(trial)
        elif half := len(trial) // 2:
            trials += [trial[:half], trial[half:]]
    return found


def with_stand_ins(batch: WithoutArrays) -> WithoutArrays:
    """`batch` as the loss gets it: what was left out raises an error if it is read."""
    leaves = (_StandIn(x.kind) if isinstance(x, Unread) else x for x in batch.leaves)
    return batch._replace(leaves=tuple(leaves))


class _StandIn:
    def __init__(self, kind: type) -> None:
        self._kind = kind

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """`isinstance` answers as it does for the value."""
        return self._kind

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise SpecError(
            f"the loss reads a Python {self._kind.__name__} of the batch, which was not stored "
            "because it was not read when the trunk ran. Give trunk the keyword arguments that "
            "you give rest, and run it again."
        )

    def __getattr__(self, name: str) -> Any:
        return self.refuse() if hasattr(self._kind, name) else object.__getattribute__(self, name)


# Python looks for operators on the class, without `__getattr__`.
_NO_READING = {*vars(_StandIn), "__new__", "__getattribute__", "__setattr__", "__delattr__"}
for _kind in _KINDS:
    for _name in vars(_kind).keys() - _NO_READING:
        if _name.startswith("__"):
            setattr(_StandIn, _name, _StandIn.refuse)

# As a pytree without leaves it can pass through a `jit` inside the loss.
jax.tree_util.register_pytree_node(
    _StandIn, lambda x: ((), x._kind), lambda kind, _: _StandIn(kind)
)
