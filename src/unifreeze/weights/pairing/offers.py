"""The source's arrays under the names that the target would have for them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from unifreeze.errors import SpecError
from unifreeze.regions.intervals import Layer
from unifreeze.view.paths import Path, common_prefix, dotted
from unifreeze.weights.model import ModelArray
from unifreeze.weights.pairing.keys import Key, key_of, numbers_in, unnumbered
from unifreeze.weights.pairing.pieces import Piece
from unifreeze.weights.rename import Renames, applied, checked, matching, segments

_BRACKETS = re.compile(r"(.*)(\[[-+0-9:|,\s]*\])\s*", re.DOTALL)

_Places = tuple[tuple[int, int], ...]
"""For each stack, the outermost first: after how many segments its number goes, and its axis."""


class Entry(NamedTuple):
    """An entry of `rename`, with one of its target paths."""

    text: str
    """The source side as the user wrote it."""
    source: str
    target: str
    brackets: tuple[str | None, str | None]
    """Those that were taken off each side."""
    number: int
    """Its place in the dict."""

    @property
    def source_key(self) -> Key:
        return key_of(segments(self.source))

    @property
    def target_key(self) -> Key:
        return key_of(segments(self.target))

    @property
    def layer_numbers(self) -> int:
        """How many numbers of layers its target path writes out. That of a lone `fc1` is none."""
        if numbers_in(self.source_key):
            return len(numbers_in(self.target_key))
        return sum(map(str.isdecimal, segments(self.target)))

    def undoes(self, other: "Entry", names: Sequence[Path], shared: Path) -> bool:
        """Whether its wildcards carry over a number in `names` that `other` changes.

        So they do if it would still match with another number there, and `other` would not.
        """
        old, new = numbers_in(other.source_key), numbers_in(other.target_key)
        if not new or old == new:
            return False
        renumbered = (
            [[(*name[:at], f"{segment}7", *name[at + 1 :])]]
            for name in names
            if matching(other.source, [[name]], shared)
            for at, segment in enumerate(name)
            if segment[-1:].isdecimal()
        )
        return any(
            matching(self.source, x, shared) and not matching(other.source, x, shared)
            for x in renumbered
        )


class Offer(NamedTuple):
    piece: Piece
    names: tuple[Path, ...]
    """The most exact first."""
    entry: Entry | None = None
    overruled: Entry | None = None
    """An entry that renumbers its layer, but lost to one that reaches further."""


def offers(
    source: Sequence[ModelArray], target: Sequence[ModelArray], rename: Renames | None
) -> list[Offer]:
    entries = _entries(rename, source, target)
    ours, theirs = _shared(source), _shared(target)
    found = [Offer(Piece(i), _spellings(part)) for i, part in enumerate(source)]
    if entries:
        found = _renamed(_as_listed(found, source, entries, ours), source, entries, ours)
    exact = {key_of(name) for part in target for name in (*part.names, *part.ties)}
    loose = set(map(unnumbered, exact))

    def moved(group: list[Offer]) -> list[Offer]:
        """With the leading segments taken off and put on under which the most names line up."""

        def shifted(offer: Offer, old: Path, new: Path) -> tuple[Path, ...]:
            return tuple(new + n[len(old) :] if n[: len(old)] == old else n for n in offer.names)

        def score(shift: tuple[Path, Path]) -> tuple[int, int]:
            keys = [list(map(key_of, shifted(offer, *shift))) for offer in group]
            return (
                sum(any(unnumbered(key) in loose for key in found) for found in keys),
                sum(any(key in exact for key in found) for found in keys),
            )

        depths = [(a, b) for a in range(len(ours) + 1) for b in range(len(theirs) + 1)]
        shifts = [(ours[:a], theirs[:b]) for a, b in sorted(depths, key=sum)]
        best = max(shifts, key=score) if shifts[1:] else shifts[0]
        return [offer._replace(names=shifted(offer, *best)) for offer in group]

    groups: dict[str | None, list[Offer]] = defaultdict(list)
    for offer in found:
        groups[offer.entry and offer.entry.text].append(offer)
    return [offer for group in groups.values() for offer in moved(group)]


def _entries(
    rename: Renames | None, source: Sequence[ModelArray], target: Sequence[ModelArray]
) -> dict[str, list[Entry]]:
    def split(text: str, parts: Sequence[ModelArray]) -> tuple[str, str | None]:
        if not (match := _BRACKETS.fullmatch(text)):
            return text, None
        last = segments(text)[-1]
        is_a_name = any(last in part.names[0] for part in parts)
        return (text, None) if is_a_name else (match[1], match[2])

    entries: dict[str, list[Entry]] = {}
    for number, (text, templates) in enumerate(checked(rename).items()):
        old, taken = split(text, source)
        sides = (split(template, target) for template in templates)
        entries[text] = [Entry(text, old, new, (taken, filled), number) for new, filled in sides]
    return entries


def _spellings(part: ModelArray) -> tuple[Path, ...]:
    names = (*part.names, *part.ties)
    if not part.statistic or part.statistic.usable:
        return names
    # Bookkeeping is filled under its statistic's name, but cannot stand in for it.
    return tuple(name for name in names if name[-1] != part.statistic.common_name)


def _shared(parts: Sequence[ModelArray]) -> Path:
    """The leading segments of all parameters."""
    return common_prefix(part.path[:-1] for part in parts if part.purpose == "parameter")


def _as_listed(
    found: list[Offer],
    parts: Sequence[ModelArray],
    entries: Mapping[str, list[Entry]],
    shared: Path,
) -> list[Offer]:
    """With a stack's layers in its place, if an entry matches only once they have numbers."""
    places: dict[int, dict[int, int]] = defaultdict(dict)
    as_stored: dict[str, list[int]] = {}
    spellings = [offer.names for offer in found]
    for path in dict.fromkeys(entry.source for entry, *_ in entries.values()):
        if matched := matching(path, spellings, shared):
            as_stored[path] = matched
            continue
        for i, option in _with_numbers(path, spellings, parts, shared).items():
            places[i] |= {axis: depth for depth, axis in option}
    listed = {i: list(_layers(found[i], parts[i], places[i])) for i in places}
    for path, matched in as_stored.items():
        for i in listed.keys() & matched:
            if not matching(path, [offer.names for offer in listed[i]], shared):
                raise SpecError(
                    f"rename: another entry names the layers of '{parts[i]}' by their numbers, so "
                    f"{path!r} needs a '*' for the number too."
                )
    return [layer for i, offer in enumerate(found) for layer in listed.get(i, [offer])]


def _with_numbers(
    path: str, spellings: Sequence[Sequence[Path]], parts: Sequence[ModelArray], shared: Path
) -> dict[int, _Places]:
    """The arrays that `path` matches once they have numbers, and where those go."""
    numbers = {int(x) for x in segments(path) if x.isascii() and x.isdecimal() and len(x) < 19}
    found = {}
    for places_in in (_in_stacks, _along_another_axis) if numbers else (_in_stacks,):
        for i, part in enumerate(parts):
            for option in places_in(part):
                trials = itertools.product(numbers or [0], repeat=len(option))
                if matching(
                    path, [_numbered(spellings[i], part, option, x) for x in trials], shared
                ):
                    found[i] = option
                    break
        if found:
            break
    return found


def _in_stacks(part: ModelArray) -> Iterator[_Places]:
    """Where the numbers of its stacks' layers can go in its path, the fewest first."""
    known = [(stack.depth, stack.axis) for stack in part.stacks]
    for count in range(len(known)):
        yield from itertools.combinations(known, count + 1)
    if len(part.stacks) == 1:
        yield from (((depth, known[0][1]),) for depth in part.stacks[0].other_depths)


def _along_another_axis(part: ModelArray) -> Iterator[_Places]:
    """The same with one more number, which counts along the first axis that no stack has."""
    taken = {stack.axis for stack in part.stacks}
    first = max((stack.depth for stack in part.stacks), default=0) + 1
    for axis in [axis for axis in range(len(part.shape)) if axis not in taken][:1]:
        for depth in range(first, len(part.path) + 1):
            for option in [(), *_in_stacks(part)]:
                yield (*option, (depth, axis))


def _numbered(
    names: Sequence[Path], part: ModelArray, places: _Places, numbers: Sequence[int]
) -> tuple[Path, ...]:
    found = []
    for name in names:
        # One spelling of state starts with its collection.
        extra = max(0, len(name) - len(part.path)) if name[0] != part.path[0] else 0
        for (depth, _), number in reversed(list(zip(places, numbers, strict=True))):
            name = (*name[: depth + extra], str(number), *name[depth + extra :])
        found.append(name)
    return tuple(found)


def _layers(offer: Offer, part: ModelArray, depths: Mapping[int, int]) -> Iterator[Offer]:
    places = tuple(sorted((depth, axis) for axis, depth in depths.items()))
    axes = [axis for _, axis in places]
    for numbers in itertools.product(*(range(part.shape[axis]) for axis in axes)):
        piece = offer.piece._replace(layers=tuple(map(Layer, axes, numbers)))
        yield Offer(piece, _numbered(offer.names, part, places, numbers))


def _renamed(
    found: list[Offer],
    parts: Sequence[ModelArray],
    entries: Mapping[str, list[Entry]],
    shared: Path,
) -> list[Offer]:
    rules = {text: (x[0].source, [entry.target for entry in x]) for text, x in entries.items()}
    chosen = applied(rules, [offer.names for offer in found], shared)
    renamed = []
    for i, offer in enumerate(found):
        if i not in chosen:
            renamed.append(offer)
            continue
        winners, losers = chosen[i]
        for winner in winners:
            targets = entries[winner.entry]
            for k, entry in enumerate(targets):
                if any(entry.brackets) and winner.rest > 1 and parts[offer.piece.part].can_train:
                    raise SpecError(
                        f"rename: brackets count the outputs of one layer, but {entry.text!r} "
                        f"reaches down to '{dotted(offer.names[0])}'. A layer of a list or a "
                        "stack is a dotted number, as in 'layers.5'."
                    )
                others = (entries[loser][0] for loser in losers)
                overruled = next((x for x in others if entry.undoes(x, offer.names, shared)), None)
                renamed.append(
                    Offer(offer.piece, winner.names[k :: len(targets)], entry, overruled)
                )
    return renamed
