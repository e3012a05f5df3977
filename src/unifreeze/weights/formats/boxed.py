"""Telling the `value` under which a box or a variable writes its array from an array so named.

`{"head": {"value": x}}` and `{"head": Box(x)}` give the same file in every format. Only a model
that the file is meant for can settle that. Without one, the names in the file are the evidence.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable

import jax.numpy as jnp

from unifreeze.view.paths import Path, common_prefix
from unifreeze.weights.file_array import Listing

_FIELD = "value"
_ARRAY_NAME = re.compile(
    r"(.*_)?(kernel|w|weights?|b|bias|scale|offset|gamma|beta|embeddings?|table|tokens?|mean|var)"
    r"|lora_a|value",
    re.IGNORECASE,
)


def unboxed(listing: Listing, like: Iterable[Path]) -> Listing:
    """The arrays without the field of their boxes. `like` has the paths of a model, if any."""
    if not any(keys[-1] == _FIELD for keys in listing):
        return listing
    sizes = Counter(keys[:depth] for keys in listing for depth in range(1, len(keys) + 1))
    lone = {keys for keys in listing if keys[-1] == _FIELD and sizes[keys[:-1]] == 1}
    guessed = _by_names(listing, lone)
    exact = set(like)
    endings = {ending for path in exact for ending in _endings(path)}

    def is_boxed(keys: Path) -> bool:
        # The field alone says nothing, since any layer of the model may have an array so named.
        as_name = keys in exact, len(endings.intersection(_endings(keys)[1:]))
        as_box = keys[:-1] in exact, len(endings.intersection(_endings(keys[:-1])))
        return keys in guessed if as_box == as_name else as_box > as_name

    return {
        keys[:-1] if keys in lone and is_boxed(keys) else keys: x for keys, x in listing.items()
    }


def _by_names(listing: Listing, lone: Collection[Path]) -> Collection[Path]:
    """Those of `lone` that are taken for boxes: all of them, if the file shows any box."""
    bare = [keys for keys in listing if keys not in lone]
    has_bare_weights = any(jnp.issubdtype(listing[keys].dtype, jnp.inexact) for keys in bare)
    if len(lone) > 1 and not has_bare_weights:
        return lone
    # At the top of a model, arrays stand beside layers. Further down, they stand beside arrays.
    top = len(common_prefix(listing))
    layers = {keys[:-1] for keys in bare if len(keys) > top + 1}
    shows_box = any(_ARRAY_NAME.fullmatch(keys[-2]) or keys[:-2] in layers for keys in lone)
    return lone if shows_box else ()


def _endings(path: Path) -> list[Path]:
    """Its last segment, its last two, and so on. Numbers are left out, as a stack has none."""
    words = tuple(filter(None, (re.sub(r"_?[0-9]+", "", segment) for segment in path)))
    return [words[i:] for i in reversed(range(len(words)))]
