"""What tells arrays of one size apart, in a way that holds across frameworks.

A clue gives each array of one model a key, or `None` if it has nothing to say. The order of a
dict is no clue: JAX sorts dicts by their keys.
"""

import functools
import math
import re
from collections.abc import Callable, Hashable, Sequence

from unifreeze.port.arrays import Array, tokens
from unifreeze.view.leaf import Path, dotted

Clue = Callable[[Sequence[Array]], Sequence[Hashable]]

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_FUSED = re.compile(r"qkv|query_key_value|(?:^|\.)(?:in_proj|c_attn)[._]", re.IGNORECASE)
_SYNONYMS = {
    spelling: word
    for word, spellings in {
        "query": "q wq",
        "key": "k wk",
        "value": "v wv",
        "out": "o output wo",
        "attention": "att attn mha",
        "mlp": "feedforward ff ffn ffw",
        "shortcut": "downsample skip",
        "embedding": "emb embed embeddings wte",
        "position": "pos positional positions wpe",
        "pre": "before prenorm",
        "post": "after postnorm",
    }.items()
    for spelling in spellings.split()
}
# These name a type of layer, so two models may well use them for different layers.
_GENERIC = frozenset(
    {"batch", "batchnorm", "bias", "block", "blocks", "bn", "conv", "d", "dense", "fc", "general"}
    | {"layer", "layernorm", "layers", "linear", "ln", "model", "module", "net", "norm", "proj"}
    | {"projection", "self", "weight"}
)
_BUFFERS = frozenset({"cache", "freq", "freqs", "ids", "index", "indices", "mask"})
QKV = ("query", "key", "value")


@functools.lru_cache(maxsize=2**16)
def words(path: Path) -> frozenset[str]:
    found = {_SYNONYMS.get(w := word.lower(), w) for word in _WORDS.findall(dotted(path))}
    if is_fused(path) or not found.isdisjoint(QKV):
        found = {*found, "qkv"} - set(QKV if is_fused(path) else ())
    return frozenset(found - _GENERIC)


def is_fused(path: Path) -> bool:
    """Whether it is named like one layer that makes queries, keys and values."""
    return bool(_FUSED.search(dotted(path[-2:])))


def is_buffer(array: Array) -> bool:
    """Whether it is a constant that one implementation stores and another computes."""
    named = array.is_bias or not words(array.path[-1:]).isdisjoint(_BUFFERS)
    return named and not array.is_in_layer


def by_block(arrays: Sequence[Array]) -> list[Hashable]:
    return [array.block for array in arrays]


def by_name(arrays: Sequence[Array]) -> list[Hashable]:
    """The path without its numbers."""
    return [tuple(t for t in tokens(array.path) if isinstance(t, str)) for array in arrays]


def by_role(arrays: Sequence[Array]) -> list[Hashable]:
    return [array.in_head or None for array in arrays]


def by_kind(arrays: Sequence[Array]) -> list[Hashable]:
    return [array.kind for array in arrays]


def by_lengths(arrays: Sequence[Array]) -> list[Hashable]:
    return [tuple(sorted(n for n in _merged(array) if n > 1)) for array in arrays]


def by_outputs(arrays: Sequence[Array]) -> list[Hashable]:
    """A layer from 8 to 32 is not one from 32 to 8, if the backend says which axis is which."""
    ends = {"out_in": 0, "in_out": -1}
    return [
        _merged(array)[ends[array.form.order]]
        if array.form.role == "matrix" and array.form.order in ends and array.shape
        else None
        for array in arrays
    ]


def by_order(arrays: Sequence[Array]) -> list[Hashable]:
    """The rank of each, if they differ only in their numbers or are the two norms of a block."""
    if len(set(by_name(arrays))) == 1:
        keys = [tuple(t for t in tokens(array.path) if isinstance(t, int)) for array in arrays]
    elif [(a.kind, a.block is not None) for a in arrays] == [("norm", True)] * 2:
        keys = [(array.block, _lateness(words(array.path))) for array in arrays]
    else:
        return [None] * len(arrays)
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}  # pyright: ignore[reportArgumentType]
    return [ranks[key] for key in keys]


def _lateness(said: frozenset[str]) -> int:
    """Where in a transformer block a norm of this name is. The MLP comes after the attention."""
    weights = {"input": -1, "pre": -1, "attention": -1, "post": 1, "mlp": 2}
    return sum(weights.get(word, 0) for word in said)


def _merged(array: Array) -> tuple[int, ...]:
    """The shape, with the two axes that Flax gives to attention heads as one."""
    shape = array.shape
    if array.kind != "linear" or len(shape) != 3 or array.is_bias:
        return shape
    if "out" in words(array.path[-2:]):
        return math.prod(shape[:2]), shape[2]
    return shape[0], math.prod(shape[1:])
