"""What is known about one leaf of a model, without its value."""

import enum
import math
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from unifreeze.view.paths import Path

Kind = Literal["linear", "conv", "norm", "embedding"]
Axis = Literal["in", "out", "window", "flipped"]
Order = Literal["in_out", "out_in"]
Part = Literal["attention", "mlp"]

WEIGHT_NAMES = frozenset({"weight", "w", "kernel", "scale", "gamma", "embedding", "embeddings"})
BIAS_NAMES = frozenset({"bias", "b", "offset", "beta"})


class LeafType(enum.Enum):
    PARAMETER = "parameter"
    EXTRA = "extra"
    """In an unknown sibling of `params`: a parameter only to a selector that names the sibling."""
    QUANTISED = "quantised"
    """A quantised weight's floats, such as its scale: a parameter only to an exact name."""
    WRAPPED = "wrapped"
    """A parameter in a wrapper that marks it as fixed. It never trains."""
    STATE = "state"
    FIXED = "fixed"
    """Integers, booleans, PRNG keys, and what the model itself marks as constant."""
    SETTING = "setting"
    """Not data at all (a function, a string). A tree of gradients has `None` in its place."""


_ORDINARY = (LeafType.PARAMETER, LeafType.EXTRA)
_PARAMETERS = (*_ORDINARY, LeafType.QUANTISED, LeafType.WRAPPED)


class EntryInfo(NamedTuple):
    """What a container knows about one of its entries, beyond its kind. All of it is optional.

    Attributes:
        axes: What each axis of one layer's weight counts: `"in"` for inputs, `"out"` for outputs,
            `"window"` for a convolution's window, and `"flipped"` for a window that is stored back
            to front. An embedding table is `("out", "in")`. If the array has more axes than this,
            the leading ones count layers.
        transposed: Whether the layer is a transposed convolution.
        axis_names: The name that a box gives each axis of its array, for sharding.
        trains: `True` for what is a parameter whatever its name suggests, and `False` for a
            constant, which never trains.
        transient: Whether it is state that belongs to a run and not to the model, such as a
            cache. `transfer` and `save` leave it out.
        momentum: For the running statistics at or under this entry, if they are `debiased`.
        groups: For a convolution, into how many groups it splits its channels. With a `"flipped"`
            window, `"in"` counts all channels and `"out"` those of one group.
        part: For an entry that is a module, `"attention"` or `"mlp"` if its type says so.
    """

    axes: tuple[Axis, ...] = ()
    transposed: bool = False
    axis_names: tuple[Hashable, ...] = ()
    trains: bool | None = None
    transient: bool = False
    momentum: float | None = None
    groups: int = 1
    part: Part | None = None


class Statistic(NamedTuple):
    """What a framework calls a norm layer's running mean or variance, or something beside them.

    Attributes:
        name: The end of its path, from the layer, such as `("moving_mean",)`.
        of: `"mean"` or `"var"`: which statistic of another framework fills it.
        usable: Whether it can fill that statistic in another framework. A counter cannot.
        constant: For a counter or a flag, the value which says that the statistics are settled.
            It gets that value when they come from another framework.
        debiased: Whether inference divides it by `1 - momentum**count`, with the layer's counter.
    """

    name: Path
    of: Literal["mean", "var"]
    usable: bool = True
    constant: int | None = None
    debiased: bool = False

    @property
    def common_name(self) -> str:
        """The name under which frameworks' statistics are lined up."""
        return f"running_{self.of}"


class Use(NamedTuple):
    """How the layer at another address of a tied parameter reads it."""

    address: Path
    kind: Kind | None
    axes: tuple[Axis, ...]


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
    guessed: bool
    """Whether `backend` is only a guess from the names in a plain dict."""
    order: Order | None
    """Whether its inputs or its outputs come first, should it be a layer's weight."""
    kind: Kind | None
    """The kind of its layer, where the framework keeps the layer's type."""
    info: EntryInfo
    statistic: Statistic | None
    collection: int
    """How many segments of `address` lead to its collection, if that is a sibling of `params`."""
    home: Path
    """For state, the address that it would have if it were stored in its layer."""
    aliases: tuple[Path, ...]
    """The other addresses of a tied parameter."""
    other_uses: tuple[Use, ...]
    """For those of them that the backend has described."""
    bare_is_first: bool
    """Whether its framework names repeats `x`, `x_1`, `x_2`."""
    trains_if_named: bool = False
    """Whether only a guess keeps it from training, which a selector that names it overrules."""
    quantised_weights: int = 0
    """How many weights it stores, if it holds the values of a quantised array."""
    parts: tuple[tuple[int, Part], ...] = ()
    """The modules above it whose types name a part, by how many segments of `address` they have."""

    @property
    def can_train(self) -> bool:
        """Whether it is a parameter by nature, even one that is held still.

        These give a model its layers and blocks, so quantising or wrapping one renumbers nothing.
        """
        return self.type in _PARAMETERS

    @property
    def is_ordinary(self) -> bool:
        """Whether it is a parameter that only the spec can hold still."""
        return self.type in _ORDINARY

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def output_axis(order: Order | None) -> int | None:
    """Which axis of one layer's weight counts its outputs: the first, or the last."""
    return None if order is None else 0 if order == "out_in" else -1


def is_key(value: Any) -> bool:
    """Whether an array or a `Leaf` holds typed PRNG keys."""
    dtype = getattr(value, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def key_data(value: Any) -> Any:
    """`value`, or for PRNG keys their bits."""
    return jax.random.key_data(value) if is_key(value) else value
