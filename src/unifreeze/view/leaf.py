"""What is known about one leaf of a model, without its value."""

import enum
import math
from typing import Any, Literal, NamedTuple

Path = tuple[str, ...]
Kind = Literal["linear", "conv", "norm", "embedding"]

WEIGHT_NAMES = frozenset({"weight", "w", "kernel", "scale", "gamma", "embedding", "embeddings"})
BIAS_NAMES = frozenset({"bias", "b", "offset", "beta"})


class LeafType(enum.Enum):
    PARAMETER = "parameter"
    EXTRA = "extra"
    """In an unknown sibling of `params`: a parameter only to a selector that names the sibling."""
    STATE = "state"
    FIXED = "fixed"
    """Integers, booleans and PRNG keys."""
    SETTING = "setting"
    """Not data at all (a function, a string). A tree of gradients has `None` in its place."""


class Leaf(NamedTuple):
    address: Path
    """The path in the model's own names. It identifies the leaf across trees of one model."""
    keys: Path
    """The keys as the containers spell them: unsplit, with `params` and `~`."""
    shape: tuple[int, ...]
    dtype: Any
    """`None` for what is not an array."""
    type: LeafType
    backend: str
    kind: Kind | None = None
    """The kind of its layer, where the framework keeps the layer's type."""
    collection: int = 0
    """How many segments of `address` lead to its collection, if that is a sibling of `params`."""
    home: Path = ()
    """For state, the address that it would have if it were stored in its layer."""
    aliases: tuple[Path, ...] = ()
    """The other addresses of a tied parameter."""
    bare_is_first: bool = False
    """Whether its framework names repeats `x`, `x_1`, `x_2`."""

    @property
    def can_train(self) -> bool:
        return self.type is LeafType.PARAMETER or self.type is LeafType.EXTRA

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def dotted(path: Path) -> str:
    return ".".join(path)
