"""What tells arrays of one size apart, in a way that holds across frameworks.

A clue gives each array of one model a key, or `None` if it has nothing to say. The order of a
dict is no clue: JAX sorts dicts by their keys.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from unifreeze.porting.arrays import LayerArray, tokens
from unifreeze.view.leaf import output_axis
from unifreeze.view.paths import Path, dotted
from unifreeze.weights.moves import with_merged_heads

Keys = Callable[[Sequence[LayerArray]], list[Hashable]]
"""A clue that looks at one model alone."""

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
# Where in a transformer block a norm with this word in its path is.
_LATENESS = {"input": -1, "pre": -1, "attention": -1, "post": 1, "mlp": 2}
QKV = ("query", "key", "value")


@functools.lru_cache(maxsize=2**16)
def words(path: Path) -> frozenset[str]:
    lowered: list[str] = [word.lower() for word in _WORDS.findall(dotted(path))]
    found = {_SYNONYMS.get(word, word) for word in lowered} - _GENERIC
    if is_fused(path):
        return frozenset({*found, "qkv"} - set(QKV))
    return frozenset(found if found.isdisjoint(QKV) else {*found, "qkv"})


def meanings(array: LayerArray, alike: frozenset[str]) -> frozenset[str]:
    """The words of its path that say what it is, given those that both models use `alike`."""
    said = words(array.path)
    if array.block is None:
        # One model's `encoder` is its blocks, and another's is all but the head.
        said &= alike | words(array.path[-2:])
    if array.kind == "norm" and not said.isdisjoint(("pre", "post")):
        # `post_attention_layernorm` is the MLP's norm, and `attention_norm` is not.
        return said.difference(_LATENESS) | {" ".join(sorted(said.intersection(_LATENESS)))}
    return said


def used_alike(source: Sequence[LayerArray], target: Sequence[LayerArray]) -> frozenset[str]:
    """The words that stand over equally many parameters in both models."""
    ours, theirs = Counter(), Counter()
    for sizes, arrays in ((ours, source), (theirs, target)):
        for array in arrays:
            sizes.update(dict.fromkeys(words(array.path), array.size))
    return frozenset(word for word, size in ours.items() if theirs[word] == size)


def is_fused(path: Path) -> bool:
    """Whether it is named like one layer that makes queries, keys and values."""
    return bool(_FUSED.search(dotted(path[-2:])))


def is_buffer(array: LayerArray) -> bool:
    """Whether it is a constant that one implementation stores and another computes."""
    named = array.is_bias or not words(array.path[-1:]).isdisjoint(_BUFFERS)
    return named and not array.is_in_layer


def by_block(arrays: Sequence[LayerArray]) -> list[Hashable]:
    return [array.block for array in arrays]


def by_name(arrays: Sequence[LayerArray]) -> list[Hashable]:
    """The path without its numbers."""
    return [tuple(t for t in tokens(array.path) if isinstance(t, str)) for array in arrays]


def by_role(arrays: Sequence[LayerArray]) -> list[Hashable]:
    return [array.in_head or None for array in arrays]


def by_kind(arrays: Sequence[LayerArray]) -> list[Hashable]:
    return [array.kind for array in arrays]


def by_lengths(arrays: Sequence[LayerArray]) -> list[Hashable]:
    return [tuple(sorted(n for n in _merged(array) if n > 1)) for array in arrays]


def by_outputs(arrays: Sequence[LayerArray]) -> list[Hashable]:
    """A layer from 8 to 32 is not one from 32 to 8, if the backend says which axis is which."""
    axes = (output_axis(a.layout.order) if a.layout.category == "matrix" else None for a in arrays)
    return [
        None if axis is None or not a.shape else _merged(a)[axis]
        for a, axis in zip(arrays, axes, strict=True)
    ]


def by_order(arrays: Sequence[LayerArray]) -> list[Hashable]:
    """The rank of each, if they differ only in their numbers or are the two norms of a block."""
    if len(set(by_name(arrays))) == 1 and not is_interleaved(arrays):
        keys = [tuple(t for t in tokens(array.path) if isinstance(t, int)) for array in arrays]
    elif [(a.kind, a.block is not None) for a in arrays] == [("norm", True)] * 2:
        keys = [(array.block, _lateness(array)) for array in arrays]
    else:
        return [None] * len(arrays)
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}  # pyright: ignore[reportArgumentType]
    return [ranks[key] for key in keys]


def are_placed(first: LayerArray, second: LayerArray) -> bool:
    """Whether two norms differ only in numbers, or in words that say where in a block each is."""
    if len(set(by_name([first, second]))) == 1:
        return True
    ours, theirs = words(first.path), words(second.path)
    are_known = all(said & _LATENESS.keys() for said in (ours, theirs))
    is_one_early = min(_lateness(first), _lateness(second)) <= 0
    return are_known and is_one_early and ours ^ theirs <= _LATENESS.keys()


def _lateness(array: LayerArray) -> int:
    return sum(_LATENESS.get(word, 0) for word in words(array.path))


def is_interleaved(arrays: Sequence[LayerArray]) -> bool:
    """Two stacks side by side may run one after the other, or take turns layer by layer."""
    stacked = [(a.leaf, a.positions) for a in arrays if a.layers]
    return bool(stacked) and all(len(set(column)) > 1 for column in zip(*stacked, strict=True))


def _merged(array: LayerArray) -> tuple[int, ...]:
    """The shape, with the two axes that Flax gives to attention heads as one."""
    shape = array.shape
    if array.kind != "linear" or len(shape) != 3 or array.is_bias:
        return shape
    return with_merged_heads(shape)[0 if "out" in words(array.path[-2:]) else 1]
