"""What a trunk gives, and what it keeps of its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from unifreeze.autodiff.arrays import WithoutArrays, split_arrays

ARRAYS = (jax.Array, np.ndarray, np.generic)


class Signature(NamedTuple):
    """Arguments without their values: enough to trace a function again."""

    others: WithoutArrays
    types: tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrunkOutput:
    """What a trunk gives for one batch. It is a pytree, whose leaves are the arrays to keep."""

    arrays: list[Any]
    batch: Signature = field(metadata={"static": True}, repr=False)
    fingerprint: str = field(metadata={"static": True}, repr=False)
    digests: tuple[str | None, ...] = field(default=(), metadata={"static": True}, repr=False)
    """Of the model's arrays and the constants that the trunk read. Older outputs have none."""


def types_of(arrays: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(jax.typeof, arrays))


def signature_of(tree: Any) -> tuple[list[Any], Signature]:
    arrays, others = split_arrays(tree, ARRAYS)
    return arrays, Signature(others, types_of(arrays))
