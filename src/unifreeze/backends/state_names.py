"""Guessing which leaves are state, where only their names and shapes can tell."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable

from unifreeze.backends.registry import all_backends
from unifreeze.view.paths import Path, dotted
from unifreeze.view.stack_names import NORM_LAYER

Shape = tuple[int, ...]

_EVERYDAY_NAMES = ("mean", "var")


def guess_state(leaves: Iterable[tuple[Path, Shape]]) -> set[Path]:
    """The addresses that some backend knows as state by their names, if their shapes agree."""
    layers: dict[Path, dict[str, Shape]] = defaultdict(dict)
    for address, shape in leaves:
        if address:
            layers[address[:-1]][address[-1]] = shape
    known = all_backends()

    @functools.cache
    def guess(layer: str, *names: str) -> list[str]:
        return [name for backend in known for name in backend.guess_state(layer, names)]

    return {
        (*layer, name)
        for layer, shapes in layers.items()
        for name in guess(dotted(layer[-1:]), *shapes)
        if name not in _EVERYDAY_NAMES or _may_be_norm(dotted(layer[-1:]), shapes)
    }


def _may_be_norm(layer: str, shapes: dict[str, Shape]) -> bool:
    """A distribution has a mean and a variance too. A norm has one of each for every channel."""
    own = [shapes[name] for name in (*_EVERYDAY_NAMES, "scale") if name in shapes]
    return bool(NORM_LAYER.search(layer)) or (all(own) and len(set(map(math.prod, own))) == 1)
