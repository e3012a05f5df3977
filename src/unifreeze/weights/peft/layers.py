"""A layer that PEFT adapts, and the tensors in which it keeps the factors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""Every name in that file starts with it."""

FACTORS = ("lora_A.weight", "lora_B.weight")
TABLE_FACTORS = ("lora_embedding_A", "lora_embedding_B")
TRAINED_ROWS = "token_adapter.trainable_tokens_delta"
"""In spite of its name, it holds the rows themselves."""


class Update(NamedTuple):
    """`scale * a @ b` for one matrix. `a` is (inputs, rank), and `b` is (rank, outputs)."""

    a: np.ndarray
    b: np.ndarray
    scale: float

    @property
    def rank(self) -> int:
        return len(self.b)

    @property
    def alpha(self) -> float:
        """Without the rounding of the division that gave the scale."""
        return float(f"{self.scale * self.rank:.14g}")

    def equals(self, other: "Update") -> bool:
        return all(map(np.array_equal, self, other))

    def turned(self) -> "Update":
        """That of the transposed matrix."""
        return Update(self.b.T, self.a.T, self.scale)


class Layer(NamedTuple):
    """A linear layer, a convolution or a table."""

    name: str
    shape: tuple[int, ...]
    """That of its weight."""
    output_axis: int
    is_table: bool

    @property
    def input_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis != self.output_axis)

    @property
    def inputs(self) -> int:
        return math.prod(self.shape[axis] for axis in self.input_axes)

    @property
    def outputs(self) -> int:
        return self.shape[self.output_axis]

    def tensors(self, update: Update) -> dict[str, np.ndarray]:
        """The factors as PEFT names and stores them. Those of a convolution are convolutions."""
        a = update.a.T.reshape(update.rank, *(self.shape[axis] for axis in self.input_axes))
        b = update.b.T.reshape(self.outputs, update.rank, *[1] * (len(self.shape) - 2))
        first, second = TABLE_FACTORS if self.is_table else FACTORS
        return {f"{self.name}.{first}": a, f"{self.name}.{second}": b}


def added(updates: Sequence[Update]) -> Update:
    """Their sum, which has the sum of their ranks and the scale of the first."""
    scale = updates[0].scale
    a = np.concatenate([update.a for update in updates], 1)
    b = [x.b if x.scale == scale else x.b * np.float32(x.scale / scale) for x in updates]
    return Update(a, np.concatenate(b), scale)


def module_of(name: str) -> str:
    """The module that holds the tensor of this name."""
    return name.rpartition(".")[0]
