"""The errors of `infer_rename`, each with the entries of `rename` that settle it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from unifreeze.errors import MismatchError
from unifreeze.porting.arrays import LayerArray
from unifreeze.porting.certain import Match, Pairing
from unifreeze.porting.heuristics import QKV, is_fused, words
from unifreeze.porting.pools import Pool, listed
from unifreeze.porting.renames import axis_of_outputs
from unifreeze.view.paths import Path, dotted
from unifreeze.weights.rename import Renames

_MOST_SHOWN = 3
# Finding out whether an entry is needed costs as much as pairing the two models.
_MOST_TRIED = 8


def in_doubt(
    pairing: Pairing, given: Renames, matches_under: Callable[[Renames], list[Match]]
) -> MismatchError:
    """`matches_under` tries other hints, and gives no matches if they leave a doubt."""
    pools = [pool for pool in pairing.doubtful if not pool.source[0].is_bias] or pairing.doubtful
    guesses = [guess for pool in pools for guess in zip(*pool, strict=False)]
    entries = _entries(guesses, pairing)
    for key in list(entries) if len(entries) <= _MOST_TRIED else ():
        fewer = {old: new for old, new in entries.items() if old != key}
        if set(map(_layers, guesses)) <= set(map(_layers, matches_under({**given, **fewer}))):
            entries = fewer
    lines = ["nothing says for sure which of these arrays is which:"]
    kinds = {
        frozenset(dotted(_end(_layer(a), 1)) for a in pool.source): pool for pool in pools[::-1]
    }
    shown = [pool for pool in pools if pool in kinds.values()][:_MOST_SHOWN]
    for source, target in shown:
        lines += [f"  in the source: {listed(source)}", f"  in the target: {listed(target)}"]
    if others := [pool.source[0] for pool in pools if pool not in shown]:
        lines.append(f"  also in doubt: {listed(others)}")
    if any(is_fused(source.path) for source, _ in guesses):
        lines.append("Two fused layers are one only if they have their outputs in the same order.")
    lines += [
        "The order of these lists is no evidence, so look in the two models' code. If they do "
        "correspond in that order, pass",
        f"  rename={dict(given) | entries}",
    ]
    return MismatchError("\n".join(lines))


def fused(both: Pool, given: Renames) -> MismatchError:
    side = 0 if any(array.share != 1 for array in both.source) else 1
    array = next(a for a in both[side] if a.share != 1 and not a.is_bias)
    layers = _separate(both[1 - side], array)
    names = [layer.leaf_path[-2] for layer in layers] or QKV
    sizes = [layer.size for layer in layers] or [1, 1, 1]
    weight, bias = (int(size / array.share) for size in array.layer_sizes)
    length = array.window.shape[axis_of_outputs(replace(array, layer_sizes=(weight, bias)))]
    stops = [length * sum(sizes[:count]) // sum(sizes) for count in range(4)]
    own, end = array.leaf_path[-2:][0], ""
    if array.leaf_path[-1] != "weight":
        own, end = array.leaf_path[-1].removesuffix("weight") + "*", ".*"
    entries = {}
    for name, start, stop in zip(names, stops, stops[1:], strict=False):
        brackets = f"[{start or ''}:{stop if stop < length else ''}]"
        ends = [f"**.{own}{brackets}", f"**.{name}{end}"]
        entries[ends[side]] = ends[1 - side]
    kept = {key: value for key, value in given.items() if f"{own}[" not in f"{key}{value}"}
    return MismatchError(
        f"{array} in the {('source', 'target')[side]} is fused, and does not show which of its "
        "outputs are queries, keys and values: some models store the three one after another, and "
        "some head by head. Look in its code. If they come one after another in that order, pass\n"
        f"  rename={kept | entries}"
    )


def _separate(arrays: Sequence[LayerArray], whole: LayerArray) -> list[LayerArray]:
    """The weights of a query, a key and a value that are together as large as `whole`, if any."""
    modules: dict[Path, dict[str, LayerArray]] = defaultdict(dict)
    for array in arrays:
        if array.leaf_path[1:] and array.leaf_path[-1] == "weight" and array.kind != "norm":
            for word in words(array.leaf_path[-2:]).intersection(QKV):
                modules[array.leaf_path[:-2]][word] = array
    size = whole.window.size if not whole.outputs else None
    for found in modules.values():
        if len(found) == 3 and size in (None, sum(array.size for array in found.values())):
            return [found[word] for word in QKV]
    return []


def _entries(guesses: list[Match], pairing: Pairing) -> dict[str, str]:
    """For each guess, the shortest ends of its paths that name just what corresponds."""
    layers = {_layers(match) for match in (*pairing.matches, *guesses)}
    others = [pairing.spare, *pairing.doubtful]
    known = [
        {pair[side] for pair in layers} | {_layer(a) for pool in others for a in pool[side]}
        for side in (0, 1)
    ]
    entries, done = {}, set()
    for source, target in map(_layers, guesses):
        if (source, target) in done:
            continue
        for counts in sorted(
            itertools.product(range(1, len(source)), range(1, len(target))), key=sum
        ):
            ends = _end(source, counts[0]), _end(target, counts[1])
            ours, theirs = (_having(end, paths) for end, paths in zip(ends, known, strict=True))
            named = {(a, b) for a, b in layers if a in ours and b in theirs}
            if len(named) == len(ours) == len(theirs) > 1:
                entries[f"**.{dotted(ends[0])}"] = f"**.{dotted(ends[1])}"
                done |= named
                break
        else:
            entries[dotted(source)] = dotted(target)
    return entries


def _layers(match: Match) -> tuple[Path, Path]:
    source, target = match
    if source.first_path[-1:] == target.first_path[-1:]:
        return _layer(source), _layer(target)
    return source.first_path, target.first_path


def _layer(array: LayerArray) -> Path:
    path = array.first_path
    return path[:-1] if path[1:] and path[-1] in ("weight", "bias") else path


def _end(path: Path, count: int) -> Path:
    """The last `count` segments, and more until they start with a name."""
    start = len(path) - count
    while start and path[start].isdigit():
        start -= 1
    return path[start:]


def _having(part: Path, paths: Iterable[Path]) -> set[Path]:
    return {path for path in paths if f".{dotted(part)}." in f".{dotted(path)}."}
