"""Which array of the source belongs to which of the target, by their names."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.regions.intervals import Layer
from unifreeze.view.node import number
from unifreeze.view.paths import Path, common_prefix, dotted
from unifreeze.weights.model import ModelArray
from unifreeze.weights.rename import Renames, of_brackets, renamed

Key = tuple[str | int, ...]
"""A path with its numbers set apart: `layer1.0` and `layer_1_0` are both `("layer", 1, 0)`."""


class ArrayOrLayer(NamedTuple):
    """A whole array, or one layer of a stack."""

    part: int
    layer: Layer | None = None

    @property
    def where(self) -> tuple[Any, ...]:
        """A NumPy index that gives a view of it."""
        return (
            (*[slice(None)] * self.layer.axis, self.layer.position, ...) if self.layer else (...,)
        )

    def shape(self, parts: Sequence[ModelArray]) -> tuple[int, ...]:
        return np.broadcast_to(0, parts[self.part].shape)[self.where].shape

    def text(self, parts: Sequence[ModelArray]) -> str:
        layer = f"[{':, ' * self.layer.axis}{self.layer.position}]" if self.layer else ""
        return f"{parts[self.part]}{layer}"


class Pair(NamedTuple):
    source: ArrayOrLayer
    target: ArrayOrLayer


def align(
    source: Sequence[ModelArray], target: Sequence[ModelArray], rename: Renames | None
) -> list[Pair]:
    """A tied target can have several sources, and a source several targets."""
    wanted = [(*part.names, *part.ties) for part in target]
    offered, entries = _in_target_terms(source, target, rename)
    clashing = _clashing(offered.values()) | _clashing(wanted)

    def key(name: Path) -> Key:
        return name if _key(name) in clashing else _key(name)

    # What was renamed comes first; then every leaf's best name, before any leaf's second best.
    index: dict[Key, int] = {}
    claims = [
        (i not in entries, rank, i, n) for i, ns in offered.items() for rank, n in enumerate(ns)
    ]
    for _, rank, i, name in sorted(claims):
        other = index.setdefault(key(name), i)
        if other != i and i in entries and rank == 0 and offered[other][0] == name:
            raise SpecError(
                f"rename sends both '{source[other]}' and '{source[i]}' to '{dotted(name)}'"
            )
    pairs = []
    for j, part in enumerate(target):
        found = [i for name in part.names if (i := index.get(key(name))) is not None]
        tied = [i for name in part.ties if (i := index.get(key(name))) is not None]
        best = sorted(found, key=lambda i: i not in entries)[:1]
        pairs += [Pair(ArrayOrLayer(i), ArrayOrLayer(j)) for i in dict.fromkeys(best + tied)]

    used, filled = {pair.source.part for pair in pairs}, {pair.target.part for pair in pairs}
    spare = {i: [_key(n) for n in names] for i, names in offered.items() if i not in used}
    empty = {j: [_key(n) for n in names] for j, names in enumerate(wanted) if j not in filled}
    pairs += [Pair(ArrayOrLayer(i), end) for end, i in _unstack(empty, target, spare, source)]
    filled |= {pair.target.part for pair in pairs}
    for end, j in _unstack(spare, source, empty, target, many=True):
        if j not in filled:
            pairs.append(Pair(end, ArrayOrLayer(j)))
            filled.add(j)

    landed = {entries.get(pair.source.part) for pair in pairs}
    for i, entry in entries.items():
        if entry not in landed:
            raise SpecError(
                f"rename: {entry!r} leads to nothing in the target. It turns '{source[i]}' into "
                f"'{dotted(offered[i][0])}'; unifreeze.paths(target) lists what is there."
                + of_brackets(dotted(offered[i][0]))
            )
    return pairs


def _in_target_terms(
    source: Sequence[ModelArray], target: Sequence[ModelArray], rename: Renames | None
) -> tuple[dict[int, list[Path]], dict[int, str]]:
    """Each source leaf's names as the target would have them, and the entry that renamed it."""
    spellings = [
        [
            name
            for name in (*part.names, *part.ties)
            # Bookkeeping is filled under its statistic's name, but cannot stand in for it.
            if not part.statistic or part.statistic.usable or name[-1] != part.statistic.common_name
        ]
        for part in source
    ]
    ours, theirs = _shared(source), _shared(target)
    new = renamed(rename, spellings, ours)
    exact = {_key(name) for part in target for name in (*part.names, *part.ties)}
    loose = set(map(_unnumbered, exact))

    def moved(names: dict[int, list[Path]]) -> dict[int, list[Path]]:
        """With the leading segments taken off and put on under which the most names line up."""

        def shifted(old: Path, added: Path) -> dict[int, list[Path]]:
            return {
                i: [added + n[len(old) :] if n[: len(old)] == old else n for n in found]
                for i, found in names.items()
            }

        def score(option: dict[int, list[Path]]) -> tuple[int, int]:
            keys = [list(map(_key, found)) for found in option.values()]
            return (
                sum(any(_unnumbered(key) in loose for key in found) for found in keys),
                sum(any(key in exact for key in found) for found in keys),
            )

        depths = [(a, b) for a in range(len(ours) + 1) for b in range(len(theirs) + 1)]
        options = (shifted(ours[:a], theirs[:b]) for a, b in sorted(depths, key=sum))
        return max(options, key=score)

    offered = moved({i: names for i, names in enumerate(spellings) if i not in new})
    for entry in dict.fromkeys(found.entry for found in new.values()):
        offered |= moved({i: list(x.names) for i, x in new.items() if x.entry == entry})
    return offered, {i: found.entry for i, found in new.items()}


def _shared(parts: Sequence[ModelArray]) -> Path:
    """The leading segments of all parameters."""
    return common_prefix(part.path[:-1] for part in parts if part.purpose == "parameter")


def _clashing(spellings: Iterable[Iterable[Path]]) -> set[Key]:
    """Keys that stand for two paths of one model, such as `conv1` and `conv_1`."""
    first: dict[Key, Path] = {}
    names = (name for names in spellings for name in names)
    return {_key(name) for name in names if first.setdefault(_key(name), name) != name}


def _unstack(
    stacks: dict[int, list[Key]],
    parts: Sequence[ModelArray],
    listed: dict[int, list[Key]],
    listed_parts: Sequence[ModelArray],
    *,
    many: bool = False,
) -> list[tuple[ArrayOrLayer, int]]:
    """Pair layers of `stacks` with the leaves of `listed` that have one more number in their key.

    With `many`, several listed leaves may take one layer.
    """
    members: dict[Key, dict[int, dict[int, list[int]]]] = defaultdict(dict)
    for i, keys in listed.items():
        for key in keys:
            for at, token in enumerate(key):
                if isinstance(token, int):
                    family = members[key[:at] + key[at + 1 :]].setdefault(at, {})
                    family.setdefault(token, []).append(i)
    options = [
        (i, key[:at], family)
        for i, keys in stacks.items()
        for key in keys
        for at, family in members.get(key, {}).items()
    ]
    # The axis of a stack is one on which all of its arrays have the same length.
    common: dict[tuple[Key, str], set[tuple[int, int]]] = {}
    for i, root, _ in options:
        axes = set(enumerate(parts[i].shape))
        common[root, parts[i].purpose] = common.get((root, parts[i].purpose), axes) & axes
    found: dict[int, dict[Key, tuple[bool, int, dict[int, list[int]]]]] = defaultdict(dict)
    for i, root, family in options:
        numbers, part = sorted(family), parts[i]
        fits = sorted(axis for axis, length in common[root, part.purpose] if length == len(numbers))
        # Any lone 3-D kernel looks like a stack on axis 0, so the sizes overrule the looks.
        size = sum(math.prod(listed_parts[family[n][0]].shape) for n in numbers)
        adds_up = bool(fits) and size == math.prod(part.shape)
        if part.stack is not None and part.stack not in fits and not adds_up:
            inside = {n: family[n] for n in numbers if n < part.shape[part.stack]}
            found[i].setdefault(root, (False, part.stack, inside))
        elif fits and numbers[-1] - numbers[0] < len(numbers):
            in_order = {position: family[n] for position, n in enumerate(numbers)}
            found[i].setdefault(root, (True, _stack_axis(part, fits), in_order))
    pairs = []
    for i, roots in found.items():
        choices = sorted(roots.values(), key=lambda choice: not choice[0])
        complete, axis, layers = choices[0]
        if any(other[0] == complete and other[2] != layers for other in choices):
            raise SpecError(
                f"'{parts[i]}' is a stack, but the other model has several runs of numbered "
                "layers that could be its layers. Use rename to give them different names."
            )
        for position, leaves in layers.items():
            taken = dict.fromkeys(leaves) if many else leaves[:1]
            pairs += [(ArrayOrLayer(i, Layer(axis, position)), leaf) for leaf in taken]
    return pairs


def _stack_axis(part: ModelArray, fits: list[int]) -> int:
    """Of the axes that are as long as the list, the one that counts layers."""
    if part.stack is not None and part.stack in fits:
        return part.stack
    if len(fits) > 1 and part.shape[fits[0]] > 1:
        raise SpecError(
            f"'{part}' {part.shape} is a stack of {part.shape[fits[0]]} layers, but each of the "
            f"axes {fits} could count them. Stack or unstack it in the source yourself."
        )
    return fits[0]


def _key(path: Path) -> Key:
    return tuple(token for segment in path for token in _tokens(segment))


@functools.lru_cache(maxsize=2**16)
def _tokens(segment: str) -> Key:
    counts: list[int] = []
    while found := number(segment):
        segment = found[0]
        counts.insert(0, found[1])
    return (segment, *counts) if segment else tuple(counts)


def _unnumbered(key: Key) -> Key:
    return tuple(token for token in key if isinstance(token, str))
