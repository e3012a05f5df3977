"""A few selectors that match some of a model's arrays and stay clear of others."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unifreeze.spec.syntax import Bound, Choice, Deep, Index, Name, Role, Selector, Slice
from unifreeze.spec_writer.subtrees import (
    BlockRun,
    NumberedMembers,
    Steps,
    Subtree,
    Subtrees,
    pattern,
)

_MAX_OPTIONS = 8


class _Found(NamedTuple):
    steps: Steps
    tags: frozenset[str]
    """What all the atoms that it is there for have in common."""


class SelectorFinder:
    """Finds the selectors for one rule, given the order of all the rules.

    An atom's rank is the position of the rule that is to decide it. The last rule wins, so a
    selector may also match atoms of a higher rank, but none of a lower one. If a later rule freezes
    the head, `**` will do for everything else.
    """

    def __init__(self, subtrees: Subtrees, ranks: np.ndarray) -> None:
        self._subtrees = subtrees
        self._ranks = ranks
        self._lowest = functools.cache(self._find_lowest)

    def selectors(
        self, atoms: Sequence[int], rank: int, run: BlockRun | None = None
    ) -> list[Steps]:
        """For the ascending `atoms`, going through `@blocks` for those that are in `run`."""
        return self._by_paths(atoms, rank) if run is None else self._by_blocks(run, atoms, rank)

    def _by_paths(self, atoms: Sequence[int], rank: int) -> list[Steps]:
        found = self._within(self._subtrees.root, atoms, rank) if atoms else []
        return [(*self._subtrees.prefix, *steps) or (Deep(),) for steps, _ in found]

    def _by_blocks(self, run: BlockRun, atoms: Sequence[int], rank: int) -> list[Steps]:
        inside, outside = defaultdict(list), []
        for atom in atoms:
            inside[run.position.get(atom)].append(atom)
        by_position = []
        for i, held in inside.items():
            block = [] if i is None else run.blocks[i]
            if len(block) == 1:
                by_position += [(i, found) for found in self._within(block[0], held, rank)]
            elif block and all(self._lowest(subtree, None) >= rank for subtree in block):
                by_position.append((i, _Found((), frozenset())))
            else:
                outside += held
        ranges = [steps for steps, _ in _ranges(run.siblings, by_position, {})]
        return ranges + self._by_paths(sorted(outside), rank)

    def by_arrays(self, atoms: Sequence[int]) -> list[Steps]:
        """Selectors that end on these arrays, so that brackets after them take a slice."""
        found = self._within(self._subtrees.root, atoms, None)
        return [(*self._subtrees.prefix, *steps) for steps, _ in found]

    def _within(self, subtree: Subtree, atoms: Sequence[int], rank: int | None) -> list[_Found]:
        if not subtree.children or (rank is not None and self._lowest(subtree, None) >= rank):
            tags = frozenset.intersection(*(self._subtrees.atoms[i].tags for i in atoms))
            return [_Found((), tags)]
        found: list[_Found] = []
        by_position: dict[NumberedMembers, list[tuple[int, _Found]]] = defaultdict(list)
        names: dict[NumberedMembers, dict[int, Name]] = defaultdict(dict)
        for child, held in split(subtree, atoms):
            inner = self._within(child, held, rank)
            if child.membership is None:
                assert child.name is not None
                found += [_Found((child.name, *steps), tags) for steps, tags in inner]
                continue
            siblings, position = child.membership
            by_position[siblings] += [(position, each) for each in inner]
            if siblings.steps and child.name is not None:
                names[siblings][position] = child.name
        for siblings, members in by_position.items():
            found += _ranges(siblings, members, names[siblings])
        return found if rank is None else self._with_patterns(subtree, found, rank)

    def _with_patterns(self, subtree: Subtree, found: list[_Found], rank: int) -> list[_Found]:
        """Put a kind or a `**.name` in place of the selectors that it makes needless."""
        holders = defaultdict(list)
        for i, (_, tags) in enumerate(found):
            for tag in tags - subtree.names:
                holders[tag].append(i)
        kept = dict(enumerate(found))
        for tag in sorted(holders, key=lambda tag: (-len(holders[tag]), tag)):
            replaced = [i for i in holders[tag] if i in kept]
            is_path = all(isinstance(s, Name) for i in replaced[:1] for s in kept[i].steps)
            if (is_path and len(replaced) < 2) or self._lowest(subtree, tag) < rank:
                continue
            # A kind is worth a few letters more: it says what the arrays have in common.
            allowance = 6 if tag.startswith("@") and len(replaced) > 1 else 0
            if _length([pattern(tag)]) < _length(kept[i].steps for i in replaced[:8]) + allowance:
                tags = frozenset.intersection(*(kept.pop(i).tags for i in replaced))
                kept[replaced[0]] = _Found(pattern(tag), tags)
        return [kept[i] for i in sorted(kept)]

    def _find_lowest(self, subtree: Subtree, tag: str | None) -> int:
        if tag is None:
            return int(self._ranks[subtree.start : subtree.stop].min())
        atoms = self._subtrees.tagged[tag]
        start, stop = np.searchsorted(atoms, (subtree.start, subtree.stop))
        return int(self._ranks[atoms[start:stop]].min())


def split(subtree: Subtree, atoms: Sequence[int]) -> Iterator[tuple[Subtree, list[int]]]:
    """The children of `subtree` that hold some of the ascending `atoms`, each with its share."""

    def holder(atom: int) -> int:
        return bisect.bisect_right(subtree.children, atom, key=lambda child: child.start) - 1

    shares = itertools.groupby(atoms, holder)
    return ((subtree.children[i], list(held)) for i, held in shares if i >= 0)


def _length(selectors: Iterable[Steps]) -> int:
    return sum(len(str(Selector(steps))) + 2 for steps in selectors)


def brackets(positions: Sequence[int], numbers: Sequence[int]) -> list[Bound | Slice]:
    """What to write in brackets for these ascending positions among `numbers`."""
    gaps = {b - a for a, b in itertools.pairwise(positions)}
    if len(gaps) == 1 and len(positions) > 2 and numbers[-1] == len(numbers) - 1:
        [step] = gaps
        if step > 1:
            stop = Bound(positions[-1] + 1) if positions[-1] + step < len(numbers) else None
            return [Slice(Bound(positions[0]) if positions[0] else None, stop, step)]
    runs = itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
    spans = ([position for _, position in run] for _, run in runs)
    return [span(run[0], run[-1] + 1, numbers) for run in spans]


def span(start: int, stop: int, numbers: Sequence[int]) -> Bound | Slice:
    count = len(numbers)
    if stop - start == 1:
        return Bound(1, True) if 0 < start == count - 1 else Bound(numbers[start])
    first = Bound(numbers[start]) if start else None
    if stop < count:
        return Slice(first, Bound(numbers[stop]))
    return Slice(Bound(count - start, True) if 2 * start >= count else first)


def braced(selectors: Sequence[Steps]) -> tuple[Selector, ...]:
    """The selectors, with those that differ in one name written as one."""
    for back in range(1, max(map(len, selectors), default=0) + 1):
        alike: dict[object, list[Steps]] = defaultdict(list)
        for steps in selectors:
            at = len(steps) - back
            joins = at >= 0 and len(steps) > 1 and isinstance(steps[at], Name)
            alike[(steps[:at], steps[at + 1 :]) if joins else steps].append(steps)
        selectors = [
            _joined(group[i : i + _MAX_OPTIONS], back)
            for group in alike.values()
            for i in range(0, len(group), _MAX_OPTIONS)
        ]
    return tuple(map(Selector, selectors))


def _joined(group: list[Steps], back: int) -> Steps:
    if len(set(group)) == 1:
        return group[0]
    at = len(group[0]) - back
    return (*group[0][:at], Choice(tuple((steps[at],) for steps in group)), *group[0][at + 1 :])


def _ranges(
    siblings: NumberedMembers, members: list[tuple[int, _Found]], names: dict[int, Name]
) -> list[_Found]:
    """One selector for each range of members that go on alike. A lone one goes by its name."""
    alike: dict[Steps, dict[int, frozenset[str]]] = defaultdict(dict)
    for position, (steps, tags) in sorted(members, key=lambda member: member[0]):
        alike[steps][position] = tags
    ranges = []
    for steps, held in alike.items():
        tags = frozenset.intersection(*held.values())
        # Brackets further on could be out of range in a member that was not asked.
        bridges = {} if any(isinstance(step, Index) for step in steps) else alike.get((), {})
        for item in brackets(_bridged(list(held), bridges), siblings.numbers):
            head: Steps = (*siblings.steps, Index((item,)))
            if isinstance(item, Bound) and names:
                at = bisect.bisect_left(siblings.numbers, item.count)
                head = (names[len(siblings.numbers) - 1 if item.from_end else at],)
            elif item == Slice() and not steps and siblings.steps[-1:] == (Role("blocks"),):
                head = siblings.steps
            ranges.append(_Found((*head, *steps), tags))
    return ranges


def _bridged(positions: list[int], whole: Container[int]) -> list[int]:
    """`positions`, with the gaps filled that hold only members that are taken whole anyway."""
    found = positions[:1]
    for before, position in itertools.pairwise(positions):
        gap = range(before + 1, position)
        found += [*gap, position] if all(i in whole for i in gap) else [position]
    return found
