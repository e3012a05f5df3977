"""Bringing two models' arrays to the same terms: `rename`, and fused layers taken apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.planning.indexing import OutOfRange, axis_runs
from unifreeze.porting.arrays import LayerArray, tokens
from unifreeze.porting.heuristics import QKV, is_fused, words
from unifreeze.porting.pools import Pool
from unifreeze.porting.students import chosen_blocks
from unifreeze.porting.wrapped import unwrapped, without_added
from unifreeze.regions.intervals import Intervals, positions, where_true
from unifreeze.regions.region import Region
from unifreeze.spec.parser import parse_selection
from unifreeze.spec.syntax import Index
from unifreeze.view.leaf import output_axis
from unifreeze.view.paths import Path
from unifreeze.weights.pairing.keys import Key, without_numbers
from unifreeze.weights.rename import Renames, checked, matching, renamed

Place = tuple[int, Region]
"""A leaf, and a window in it."""

_OUTPUTS = re.compile(r"(.*?)(\[[^\[\],]*\])?\s*", re.DOTALL)


def in_common_terms(
    source: list[LayerArray], target: list[LayerArray], rename: Renames | None
) -> tuple[Pool, Pool]:
    """Both sides, with equal `renames` on what an entry joins, and equally many arrays a layer.

    The second pool has what is known to lack a counterpart, and is left out of the first.
    """
    entries = checked(rename)
    plain = {old: new for old, new in entries.items() if "[" not in old + "".join(new)}
    cutting = {old: new[0] for old, new in entries.items() if old not in plain}
    if several := [old for old in cutting if len(entries[old]) > 1]:
        raise SpecError(f"rename: {several[0]!r} has brackets, so it takes one path and no list")
    source, target = unwrapped(source, target), unwrapped(target, source)
    source = _cut(source, {old: old for old in cutting}, "source")
    target = _cut(target, cutting, "target")
    landings = _landings(source, target, cutting)
    source, target = _renamed(source, target, plain)
    for path in dict.fromkeys(path for paths in plain.values() for path in paths):
        source, target = _marked(source, path, "source"), _marked(target, path, "target")
    source = _joined(source, target, landings)
    source, unchosen = chosen_blocks(source, target) if entries else (source, [])
    (source, ours), (target, theirs) = without_added(source, target), without_added(target, source)
    both = Pool(_unfused(source, target), _unfused(target, source))
    return both, Pool(unchosen + ours, theirs)


def _place(array: LayerArray) -> Place:
    return array.leaf, array.window


def _landings(
    source: list[LayerArray], target: list[LayerArray], entries: Mapping[str, str]
) -> dict[Place, Place]:
    """Where the entries with brackets send arrays, as far as they spell out the whole new path."""
    found = {}
    for entry, text in entries.items():
        ours, theirs = ([a for a in side if entry in a.renames] for side in (source, target))
        places = {tokens(name): _place(array) for array in theirs for name in array.spellings}
        new = renamed({_split(entry)[0]: _split(text)[0]}, [a.spellings for a in ours], ())
        for i, moved in new.items():
            reached = {places[key] for key in map(tokens, moved.names) if key in places}
            if len(reached) == 1:
                found[_place(ours[i])] = reached.pop()
    return found


def _joined(
    source: list[LayerArray], target: list[LayerArray], landings: Mapping[Place, Place]
) -> list[LayerArray]:
    """Each array that has a landing under the path of its counterpart, whatever else renames it."""
    by_place = {_place(array): array for array in target}

    def landed(array: LayerArray) -> LayerArray:
        other = by_place[landings[_place(array)]]
        return replace(array, path=other.path, spellings=other.spellings, renames=other.renames)

    return [landed(array) if _place(array) in landings else array for array in source]


def _split(text: str) -> tuple[str, str | None]:
    """A path, and the brackets after it."""
    match = _OUTPUTS.fullmatch(text)
    assert match is not None
    return match[1], match[2]


def _renamed(
    source: list[LayerArray], target: list[LayerArray], entries: Mapping[str, list[str]]
) -> tuple[list[LayerArray], list[LayerArray]]:
    """The source with an array for each new path, and the target answering to those paths."""
    new = renamed(entries, [array.spellings for array in source], ())
    found = []
    for i, array in enumerate(source):
        names, count = (new[i].names, len(entries[new[i].entry])) if i in new else ((), 0)
        copies = [replace(array, path=names[k], spellings=names[k::count]) for k in range(count)]
        found += copies or [array]
    # `layers_0` stands for `layers.0` in a target that has only the latter.
    exact = {name for array in target for name in array.spellings}
    loose = {tokens(name): name for x in new.values() for name in x.names if name not in exact}
    target = [_answering(array, map(tokens, array.spellings), loose) for array in target]
    # Where the target has no such path, the new name of a stack stands for each listed layer.
    spellings = [array.spellings for array in target]
    stacked = [x for i, x in new.items() if source[i].layers]
    lost = {
        entry
        for entry in {x.entry for x in stacked}
        if not all(matching(path, spellings, ()) for path in entries[entry])
    }
    if stacks := {tokens(name): name for x in stacked if x.entry in lost for name in x.names}:
        target = [_answering(array, _with_a_number_less(array), stacks) for array in target]
    return found, target


def _answering(array: LayerArray, keys: Iterable[Key], names: Mapping[Key, Path]) -> LayerArray:
    """The array with those of `names` that are under `keys` among its spellings."""
    more = tuple(filter(None, map(names.get, keys))) if names else ()
    return replace(array, spellings=array.spellings + more) if more else array


def _with_a_number_less(array: LayerArray) -> Iterator[Key]:
    for key in map(tokens, array.spellings):
        yield from (rest for rest, _ in without_numbers(key, 1))


def _matching(arrays: Sequence[LayerArray], path: str, side: str) -> set[int]:
    try:
        return set(renamed({path: path}, [array.spellings for array in arrays], ()))
    except SpecError:
        raise SpecError(
            f"rename: nothing in the {side} matches {path!r}. Entries go from a source path to a "
            f"target path, and unifreeze.paths({side}) lists what is there."
        ) from None


def _marked(arrays: list[LayerArray], path: str, side: str) -> list[LayerArray]:
    found = _matching(arrays, path, side)
    return [
        replace(array, renames=array.renames | {path}) if i in found else array
        for i, array in enumerate(arrays)
    ]


def _cut(arrays: list[LayerArray], entries: Mapping[str, str], side: str) -> list[LayerArray]:
    """Give each entry what it names: `qkv[:64]` is the first 64 outputs of that layer."""
    claims: dict[int, dict[str, str | None]] = defaultdict(dict)
    for entry, text in entries.items():
        path, brackets = _split(text)
        for i in _matching(arrays, path, side):
            claims[i][entry] = brackets
    return [
        part
        for i, array in enumerate(arrays)
        for part in (_claimed(array, claims[i]) if i in claims else [array])
    ]


def _claimed(array: LayerArray, claims: Mapping[str, str | None]) -> Iterator[LayerArray]:
    if not any(claims.values()):
        yield replace(array, renames=frozenset(claims))
        return
    axis = axis_of_outputs(array)
    free = np.ones(array.window.shape[axis], bool)
    for entry, brackets in claims.items():
        runs = _outputs(brackets or "[:]", len(free), array)
        if not free[positions(runs)].all():
            raise SpecError(f"rename gives some outputs of {array} to {entry!r} and to another")
        free[positions(runs)] = False
        yield replace(
            _narrowed(array, axis, runs), renames=frozenset({entry}), outputs=brackets or ""
        )
    if free.any():
        yield _narrowed(array, axis, where_true(free))


def _outputs(brackets: str, length: int, array: LayerArray) -> Intervals:
    [index] = parse_selection(brackets).selectors[0].steps
    assert isinstance(index, Index)
    try:
        runs = axis_runs(index.items[0], length)
    except OutOfRange:
        runs = ()
    if not runs:
        raise SpecError(f"rename: {brackets} is not among the {length} outputs of {array}")
    return runs


def axis_of_outputs(array: LayerArray) -> int:
    """By the layer's type, else the axis as long as its bias, else by its framework."""
    axes = array.layout.types[0].axes if len(array.layout.types) == 1 else ()
    if len(axes) == len(array.axes) and axes.count("out") == 1:
        return array.axes[axes.index("out")]
    fitting = [a for a in array.axes if array.window.shape[a] == array.layer_sizes[1]]
    if len(fitting) == 1:
        return fitting[0]
    if (axis := output_axis(array.layout.order)) is None or not array.axes:
        raise SpecError(f"rename: nothing says which axis of {array} counts its outputs")
    return array.axes[axis]


def _narrowed(array: LayerArray, axis: int, runs: Intervals) -> LayerArray:
    window = Region(array.window.shape, ((*array.box[:axis], runs, *array.box[axis + 1 :]),))
    weight, bias = (size * window.size // array.window.size for size in array.layer_sizes)
    layout = array.layout._replace(bias=None)
    usual = output_axis(layout.order)
    if (
        array.path[-1].endswith("_weight")
        and bias
        and usual is not None
        and array.axes[usual] == axis
    ):
        # The bias beside `in_proj_weight` shows that it is stored like any layer's weight.
        layout = layout._replace(name="weight", category="matrix")
    outputs = f"[{', '.join(f'{start}:{stop}' for start, stop in runs)}]"
    return replace(array, window=window, layer_sizes=(weight, bias), layout=layout, outputs=outputs)


def _unfused(ours: list[LayerArray], theirs: list[LayerArray]) -> list[LayerArray]:
    """Take apart the fused layers that the other model does not have.

    Some store queries, keys and values one after another and some head by head, so the parts get
    sizes but no place.
    """
    surplus = Counter(a.layer_sizes for a in ours) - Counter(a.layer_sizes for a in theirs)
    splits = _attention_sizes(theirs)
    found = []
    for array in ours:
        weight, bias = array.layer_sizes
        if not (is_fused(array.path) and array.layer_sizes in surplus) or array.renames:
            found.append(array)
            continue
        count = 3 if set(array.window.cut_axes).isdisjoint(array.axes) else 2
        shares = [Fraction(1, count)] * count
        if count == 3 and weight in splits:
            shares = [Fraction(size, weight) for size in splits[weight]]
        found += [
            replace(array, share=share, layer_sizes=(int(weight * share), int(bias * share)))
            for share in shares
        ]
    return found


def _attention_sizes(arrays: list[LayerArray]) -> dict[int, list[int]]:
    """The sizes of separate query, key and value weights, by their sum. They need not be equal."""
    layers = defaultdict(list)
    for array in arrays:
        if array.layout.category == "matrix" and not words(array.path[-2:]).isdisjoint(QKV):
            layers[array.path[:-2]].append(array.size)
    return {sum(sizes): sizes for sizes in layers.values() if len(sizes) == 3}
