"""The errors of `infer_rename`, each with the entries of `rename` that settle it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from unifreeze.errors import MismatchError
from unifreeze.porting.arrays import LayerArray
from unifreeze.porting.certain import Pairing, guesses
from unifreeze.porting.entries import Entries, Route, plain_entries, short_entries
from unifreeze.porting.heuristics import QKV, is_fused, words
from unifreeze.porting.pools import Match, Pool, listed
from unifreeze.porting.renames import axis_of_outputs
from unifreeze.view.node import number
from unifreeze.view.paths import Path, dotted
from unifreeze.weights.rename import Renames

_MOST_SHOWN = 3
# Finding out whether an entry is needed costs as much as pairing the two models.
_MOST_TRIED = 8
_MOST_ROUNDS = 3

Trial = Callable[[Renames], Pairing | None]
"""The pairing under other hints, or `None` if they are an error."""


def in_doubt(pairing: Pairing, given: Entries, trial: Trial) -> MismatchError:
    """It shows a hint only if that leaves no doubt."""
    pools = _without_biases(pairing.doubtful)
    lines = ["nothing says for sure which of these arrays is which:"]
    kinds = {
        frozenset(dotted(_end(_layer(a), 1)) for a in pool.source): pool for pool in pools[::-1]
    }
    shown = [pool for pool in pools if pool in kinds.values()][:_MOST_SHOWN]
    for source, target in shown:
        lines += [f"  in the source: {listed(source)}", f"  in the target: {listed(target)}"]
    if others := [pool.source[0] for pool in pools if pool not in shown]:
        lines.append(f"  also in doubt: {listed(others)}")
    if any(is_fused(array.path) for pool in pools for array in pool.source):
        lines.append("Two fused layers are one only if they have their outputs in the same order.")
    advice = "The order of these lists is no evidence, so look in the two models' code."
    if hint := _settling(pairing, given, trial):
        lines += [f"{advice} If they do correspond in that order, pass", f"  rename={hint}"]
    else:
        lines.append(f"{advice} Say which is which in rename, from source paths to target paths.")
    return MismatchError("\n".join(lines))


def _without_biases(pools: list[Pool]) -> list[Pool]:
    return [pool for pool in pools if not pool.source[0].is_bias] or pools


def _settling(pairing: Pairing, given: Entries, trial: Trial) -> Entries | None:
    """Hints that pair what is in doubt in its order, and then whatever that brings into doubt."""
    hint, wanted, count = given, set(), len(pairing.matches)

    def under(entries: Entries) -> Pairing | None:
        found = trial(entries)
        if found is None or len(found.matches) < count:
            return None
        unsure = {_layer(array) for pool in found.doubtful for array in pool.source}
        sure = {pair for pair in map(_layers, found.matches) if pair[0] not in unsure}
        return found if wanted <= sure else None

    for _ in range(_MOST_ROUNDS):
        pairs = guesses(_without_biases(pairing.doubtful))
        wanted.update(map(_layers, pairs))
        for entries in _wordings(pairs, pairing):
            if found := under(hint | entries):
                hint, pairing = hint | entries, found
                break
        else:
            return None
        if not pairing.doubtful:
            break
    else:
        return None
    added = [key for key in hint if key not in given]
    for key in added if len(added) <= _MOST_TRIED else ():
        fewer = {old: new for old, new in hint.items() if old != key}
        if (found := under(fewer)) and not found.doubtful:
            hint = fewer
    return hint


def _wordings(pairs: list[Match], pairing: Pairing) -> Iterator[Entries]:
    """From the shortest to the most exact."""
    routes = [Route(a.first_path, b.first_path) for a, b in pairs]
    outer = {_outer_module(route.source): _outer_module(route.target or ()) for route in routes}
    short = [_by_ends(pairs, pairing), short_entries(routes, any_depth=True), {**outer}]
    yield from sorted(short, key=len)
    yield plain_entries(routes)


def fused(both: Pool, given: Entries, helps: Callable[[Renames], bool]) -> MismatchError:
    """It shows the brackets only if `helps` accepts them."""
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
    advice = "Say which outputs are which in rename, with brackets on the fused side."
    if helps(kept | entries):
        advice = f"If they come one after another in that order, pass\n  rename={kept | entries}"
    return MismatchError(
        f"{array} in the {('source', 'target')[side]} is fused, and does not show which of its "
        "outputs are queries, keys and values: some models store the three one after another, and "
        f"some head by head. Look in its code. {advice}"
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


def _by_ends(pairs: list[Match], pairing: Pairing) -> Entries:
    """For each guess, the shortest ends of its paths that name just what corresponds."""
    guessed = {source for source, _ in pairs}
    kept = [match for match in pairing.matches if match[0] not in guessed]
    layers = set(map(_layers, kept + pairs))
    others = [pairing.spare, *pairing.doubtful]
    known = [
        {pair[side] for pair in layers} | {_layer(a) for pool in others for a in pool[side]}
        for side in (0, 1)
    ]
    entries, done = {}, set()
    for source, target in map(_layers, pairs):
        if (source, target) in done:
            continue
        for counts in sorted(
            itertools.product(range(1, len(source)), range(1, len(target))), key=sum
        ):
            ends = _end(source, counts[0]), _end(target, counts[1])
            if ends[0] == ends[1]:
                continue
            ours, theirs = (_having(end, paths) for end, paths in zip(ends, known, strict=True))
            named = {(a, b) for a, b in layers if a in ours and b in theirs}
            if len(named) == len(ours) == len(theirs) > 1:
                entries[f"**.{dotted(ends[0])}"] = f"**.{dotted(ends[1])}"
                done |= named
                break
        else:
            entries[dotted(source)] = dotted(target)
    return entries


def _outer_module(path: Path) -> str:
    """The path as far as its first number."""
    return dotted(next((path[:i] for i, x in enumerate(path, 1) if number(x)), path))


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
