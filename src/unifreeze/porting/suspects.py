"""Pairs that the clues have made one by one, but that the two models as a whole speak against."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from unifreeze.porting.arrays import LayerArray, tokens
from unifreeze.porting.heuristics import QKV, by_name, is_buffer, is_fused, words
from unifreeze.porting.pools import Match, Pool
from unifreeze.view.node import natural_order
from unifreeze.view.paths import Path
from unifreeze.weights.pairing.keys import Key, key_of


def is_spelt_out(source: LayerArray, target: LayerArray) -> bool:
    """Whether an entry of `rename` gives the source the target's whole path."""
    ours, theirs = (map(tokens, array.spellings) for array in (source, target))
    return bool(source.renames) and not set(ours).isdisjoint(theirs)


def out_of_order(matches: Sequence[Match]) -> list[Pool]:
    """Arrays that only their numbers tell apart, in a list that the target numbers otherwise.

    Each pool has its source from the last number to the first, which is the usual cause.
    """
    lists: dict[tuple[Key, Key], dict[Match, tuple[int, int]]] = defaultdict(dict)
    for match in matches:
        for ours, theirs in itertools.product(*(_numbered_modules(a.first_path) for a in match)):
            lists[ours[:-1], theirs[:-1]][match] = int(ours[-1]), int(theirs[-1])
    found, seen = [], set()
    for numbers in sorted(lists.values(), key=len, reverse=True):
        if all(a[1] <= b[1] for a, b in itertools.pairwise(sorted(numbers.values()))):
            continue
        alike: dict[Hashable, list[Match]] = defaultdict(list)
        for a, b in numbers:
            alike[a.renames, a.shape, a.layer_sizes, *by_name([a])].append((a, b))
        for twins in alike.values():
            ours, theirs = ({numbers[match][side] for match in twins} for side in (0, 1))
            if len(ours) > 1 and len(theirs) > 1 and seen.isdisjoint(twins):
                seen.update(twins)
                source = sorted(twins, key=lambda x: (-numbers[x][0], natural_order(x[0].text)))
                target = sorted(twins, key=lambda x: natural_order(x[1].text))
                found.append(Pool([a for a, _ in source], [b for _, b in target]))
    return found


def torn(matches: Sequence[Match]) -> list[Match]:
    """Those in two numbered modules that overlap, of which neither holds all of the other."""
    matches = [match for match in matches if not is_spelt_out(*match)]
    modules = [[_numbered_modules(array.first_path) for array in match] for match in matches]
    sizes = [Counter(module for both in modules for module in both[side]) for side in (0, 1)]
    shared = Counter(pair for both in modules for pair in itertools.product(*both))
    return [
        match
        for match, both in zip(matches, modules, strict=True)
        if any(shared[a, b] < min(sizes[0][a], sizes[1][b]) for a, b in itertools.product(*both))
    ]


def misnamed(matches: Sequence[Match]) -> Iterator[Match]:
    """Those with opposed names, and fused layers that need not order their outputs alike."""
    for source, target in matches:
        if source.outputs or target.outputs or _have_one_name(source, target):
            continue
        choices = [{*QKV}] if source.block else [{*QKV}, {"pre", "post"}]
        ours, theirs = words(source.path[-2:]), words(target.path[-2:])
        are_opposed = any(ours & x and theirs & x and not ours & theirs & x for x in choices)
        if are_opposed or (is_fused(source.path) and is_fused(target.path)):
            yield source, target


def by_chance(
    matches: Sequence[Match], everything: Pool, spare: Pool
) -> tuple[list[Match], list[Match]]:
    """Of those with unrelated names, the ones in doubt and the ones that are taken for no pair.

    A size says little where most names line up, or where the models differ in other layers too.
    Outside the blocks, both together show two models with different parts around one body.
    """
    left = [array for side in spare for array in side if not is_buffer(array)]
    lines_up = 2 * sum(_have_one_path(*match) for match in matches) > len(matches)
    heads = [{a.path[:-1] for a in side if a.in_head} for side in everything]
    has_plain_heads = max(map(len, heads)) < 2
    differing = {bool(a.block) for a in left if not (a.in_head and has_plain_heads)}
    around = [frozenset().union(*(words(a.path) for a in side if a.block)) for side in everything]
    has_blocks = any(array.block for array in everything.source)
    doubtful, unpaired = [], []
    for match in matches:
        is_in_block = any(array.block for array in match)
        is_weak = lines_up or is_in_block in differing or (has_blocks and _is_lone_square(match[0]))
        if is_weak and not _are_related(match, around):
            (unpaired if lines_up and left and not is_in_block else doubtful).append(match)
    return doubtful, unpaired


def _is_lone_square(array: LayerArray) -> bool:
    """Whether it is a square matrix outside the blocks, as many unrelated layers are."""
    return array.block is None and len(array.shape) == 2 and len(set(array.shape)) == 1


def _are_related(match: Match, around: Sequence[frozenset[str]]) -> bool:
    """Whether one has all the words of the other, beside those that are `around` the blocks."""
    source, target = match
    if source.outputs or target.outputs or is_spelt_out(*match):
        return True
    if source.block and target.block:
        if _have_one_name(*match):
            return True
        ours, theirs = (words(array.path[-2:]) for array in match)
    else:
        ours, theirs = (words(a.path) - known for a, known in zip(match, around, strict=True))
    if not (ours and theirs):
        return ours == theirs and _have_one_name(*match)
    return ours <= theirs or theirs <= ours


def _have_one_name(source: LayerArray, target: LayerArray) -> bool:
    return tokens(source.path[-2:]) == tokens(target.path[-2:])


def _have_one_path(source: LayerArray, target: LayerArray) -> bool:
    """One of the two may have a prefix."""
    ours, theirs = (key_of(array.first_path)[::-1] for array in (source, target))
    return all(a == b for a, b in zip(ours, theirs, strict=False))


def _numbered_modules(path: Path) -> list[Key]:
    key = key_of(path)
    return [key[:stop] for stop, token in enumerate(key, 1) if isinstance(token, int)]
