"""Recognising a quantised weight: its values, and the scales and zero points that go with them."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.view.leaf import WEIGHT_NAMES, Leaf, LeafType
from unifreeze.view.paths import Path, dotted

_VALUES = WEIGHT_NAMES | {"weights", "qweight", "qkernel", "qvalue", "qdata", "quantized"}
_NARROW_VALUES = frozenset({"q", "value", "values", "data", "codes", "blocks", "quantised"})
_EVERYDAY = frozenset({"value", "values", "data"})
_TABLES = frozenset({"mask", "index", "indices", "idx", "ids", "perm", "count", "counter", "shape"})
_SCALES = frozenset({"scale", "scales", "scaler", "qscale", "absmax", "scb"})
_ZEROS = frozenset({"zero", "zeros", "qzeros", "zp", "biases", "map", "shift"})
# The other words in names such as `weight_scale_inv`, `input_zero_point` and `nested_quant_map`.
_QUALIFIERS = frozenset(
    {"inv", "t", "point", "points", "factor", "global", "nested", "pre", "q", "quant", "quantized"}
    | {"weight", "input", "output", "act", "activation"}
)
# Haiku's bias and an adapter's arrays stand beside a quantised weight as they do beside any other.
_ADDED = re.compile(r"b|(?:lora|adapter)\w*", re.IGNORECASE)
_OF_AN_OPERAND = re.compile(r"_[lr]hs_(?:scale|zero_point)(?:\.array)?$")


def mark_quantised(leaves: Sequence[Leaf]) -> tuple[Leaf, ...]:
    """`leaves`, with the weights counted in each quantised array, and its floats held still."""
    marked = list(leaves)
    candidates = [i for i, leaf in enumerate(leaves) if _may_hold_weights(leaf)]
    if not candidates:
        return tuple(marked)
    nearby: dict[tuple[Path, frozenset[str]], list[int]] = defaultdict(list)
    for i, leaf in enumerate(leaves):
        for depth in (1, 2) if leaf.dtype is not None else ():
            if depth <= len(leaf.address):
                nearby[leaf.address[:-depth], _subject(leaf.address[-depth])].append(i)
    sizes = Counter(
        x.address[:-1]
        for x in leaves
        if x.can_train and not _ADDED.fullmatch(dotted(x.address[-1:]))
    )
    held: set[int] = set()
    for i in candidates:
        layer, subjects = leaves[i].address[:-1], _partial_subjects(leaves[i].address[-1])
        others = {j: leaves[j] for key in subjects for j in nearby[layer, key] if j != i}
        # An everyday name such as `data` is a weight's only where nothing else stands beside it.
        is_alone = sizes[layer] <= len(others) + leaves[i].can_train
        if found := _companions(leaves[i], others, is_alone=is_alone):
            held.update((i, *found))
            packing = _packing([leaves[j] for j in found])
            marked[i] = leaves[i]._replace(quantised_weights=leaves[i].size * packing)
    if held:  # The scales of the layers' inputs are kept apart from those of their weights.
        held.update(i for i, x in enumerate(leaves) if _OF_AN_OPERAND.search(dotted(x.address)))
    for i in held:
        if leaves[i].is_ordinary:
            marked[i] = marked[i]._replace(type=LeafType.QUANTISED, trains_if_named=True)
    return tuple(marked)


def _may_hold_weights(leaf: Leaf) -> bool:
    if not (leaf.shape and leaf.address and _is_storage(leaf.dtype)):
        return False
    words = _words(leaf.address[-1])
    # A quantised cache is no weight, but some libraries keep their weights in buffers.
    if leaf.type is LeafType.STATE and words.isdisjoint({"weight", "qweight"}):
        return False
    if not words.isdisjoint(_TABLES | _SCALES | _ZEROS):
        return False
    return jnp.dtype(leaf.dtype).itemsize <= 1 or not words.isdisjoint(_VALUES)


@functools.cache
def _is_storage(dtype: Any) -> bool:
    """Integers, the dtype of their gradients, and floats of at most 8 bits."""
    if dtype is None:
        return False
    is_narrow_float = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize == 1
    return is_narrow_float or dtype == jax.dtypes.float0 or jnp.issubdtype(dtype, jnp.integer)


def _companions(values: Leaf, others: dict[int, Leaf], *, is_alone: bool) -> list[int]:
    """Those of `others` that say what `values` stand for. There are none without a scale."""
    own = _words(values.address[-1])
    names = dict(_quantiser_names(values, others))
    scales = [i for i, words in names.items() if words & _SCALES]
    if by_name := [i for i in scales if own <= names[i]]:
        # Beside `w` and `w_scale`, a vector that is called just `scale` belongs to something else.
        spare = {i for i in scales if names[i] == {"scale"} and others[i].size > 1}
        return [i for i in names if i in by_name or i not in spare]
    is_named = not own.isdisjoint(
        _VALUES | _NARROW_VALUES - (frozenset() if is_alone else _EVERYDAY)
    )
    if is_named and (len(values.shape) > 1 or "qvalue" in own):
        return list(names) if scales else []
    return list(names) if any(_tiles(others[i], values) for i in scales) else []


def _quantiser_names(values: Leaf, others: dict[int, Leaf]) -> Iterator[tuple[int, frozenset[str]]]:
    """The words of each name that speaks only of `values` and of quantisation."""
    known = _words(values.address[-1]) | _SCALES | _ZEROS | _QUALIFIERS
    for i, leaf in others.items():
        name, *inner = leaf.address[len(values.address) - 1 :]
        is_listed = bool(inner) and inner[0].isdecimal()
        if inner and not is_listed and name != values.address[-1]:
            continue
        words = _words(name).union(*(() if is_listed else map(_words, inner)))
        is_quantiser = words & (_SCALES | _ZEROS) and all(
            word in known or word.isdecimal() for word in words
        )
        # A list of biases beside the values holds their zero points. A layer's bias is one array.
        if is_quantiser or (is_listed and name == "bias"):
            yield i, words


def _tiles(scale: Leaf, values: Leaf) -> bool:
    """Whether `scale` has one number for each row, column or block of the matrix `values`."""
    if not (len(scale.shape) == len(values.shape) > 1 and 1 < scale.size < values.size):
        return False
    return all(whole % part == 0 for part, whole in zip(scale.shape, values.shape, strict=True))


def _packing(companions: list[Leaf]) -> int:
    """How many weights share one integer. Zero points that are packed alike give it away."""
    sizes = {leaf.address[-1]: leaf.size for leaf in companions}
    return max(1, sizes.get("scales", 0) // sizes["qzeros"]) if sizes.get("qzeros") else 1


def _subject(name: str) -> frozenset[str]:
    """The words that say what a name is about: `w1` for both `w1` and `w1_scale_2`."""
    words = _words(re.sub(r"(scales?|zeros?)_[0-9]+$", r"\1", name))
    return words - _SCALES - _ZEROS - _QUALIFIERS - {"bias"}


def _partial_subjects(name: str) -> set[frozenset[str]]:
    """Those that its scales may have: the scale of `gate_up_kernel` can be `gate_up_scale`."""
    words = name.split("_")
    spans = itertools.combinations_with_replacement(range(len(words) + 1), 2)
    return {_subject("_".join(words[start:stop])) for start, stop in spans}


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    return frozenset(filter(None, name.lower().split("_")))
