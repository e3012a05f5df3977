"""Layers that PEFT has wrapped, and the adapters that it has added, against a model without."""

import re
from collections import defaultdict
from dataclasses import replace

from unifreeze.errors import MismatchError
from unifreeze.porting.arrays import LayerArray
from unifreeze.porting.pools import listed
from unifreeze.view.paths import Path, dotted

_BASE, _ORIGINAL, _SAVED = "base_layer", "original_module", "modules_to_save"
_ADAPTER = re.compile(r"lora(?![a-z])|lora[ab]$", re.IGNORECASE)


def unwrapped(ours: list[LayerArray], theirs: list[LayerArray]) -> list[LayerArray]:
    """`ours` under the paths that they have without the wrappers that `theirs` lack."""
    wrappers = {_BASE, _SAVED}.difference(*(array.leaf_path for array in theirs))

    def bare(array: LayerArray) -> LayerArray:
        spellings = (*(_without(wrappers, name) for name in array.spellings), *array.spellings)
        return replace(array, path=_without(wrappers, array.path), spellings=spellings)

    return [array if wrappers.isdisjoint(array.path) else bare(array) for array in ours]


def without_added(
    ours: list[LayerArray], theirs: list[LayerArray]
) -> tuple[list[LayerArray], list[LayerArray]]:
    """What may have a counterpart among `theirs`, and what cannot.

    Adapters cannot if only this side has some. Nor can a layer that a saved copy runs in place of.
    """
    added = set() if any(map(_is_adapter, theirs)) else set(filter(_is_adapter, ours))
    if not any(_SAVED in array.leaf_path for array in theirs):
        versions = defaultdict(list)
        for array in ours:
            if not {_SAVED, _ORIGINAL}.isdisjoint(array.leaf_path):
                layer = _without({_SAVED, _ORIGINAL}, array.leaf_path)
                versions[layer, array.layers].append(array)
        for found in versions.values():
            added.update(set(found) - set(_in_use(found)))
    return [a for a in ours if a not in added], [a for a in ours if a in added]


def _in_use(versions: list[LayerArray]) -> list[LayerArray]:
    """Of a layer's original and its saved copies, the one that `rename` names, or the one copy."""
    most = max((array.renames for array in versions), key=len)
    named = [array for array in versions if array.renames == most]
    saved = [array for array in named if _SAVED in array.leaf_path] or named
    if len({array.leaf for array in saved}) > 1:
        path = saved[0].leaf_path
        raise MismatchError(
            f"several adapters have a copy of one layer: {listed(saved)}. Say which counts, with "
            f"an entry of rename for its whole path, such as "
            f"{dotted(path[: path.index(_SAVED) + 2])!r}."
        )
    return saved


def _is_adapter(array: LayerArray) -> bool:
    return any(map(_ADAPTER.match, array.leaf_path))


def _without(wrappers: set[str], path: Path) -> Path:
    """The adapter's name, which follows `modules_to_save`, goes with it."""
    return tuple(
        segment
        for before, segment in zip(("", *path), path, strict=False)
        if segment not in wrappers and not (before == _SAVED and _SAVED in wrappers)
    )
