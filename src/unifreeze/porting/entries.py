"""Pairs of paths, written as a short `rename` dict with subtrees and wildcards."""

import bisect
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from unifreeze.view.node import natural_order, number
from unifreeze.view.paths import Path, common_prefix, dotted
from unifreeze.weights.pairing.keys import Key, key_of

_WILDCARD = re.compile(r"\*\*\.?|\*")
_MOST_NUMBERS = 4

Entries = dict[str, str | list[str]]


class Route(NamedTuple):
    """Where one array of the source goes. Without a `target`, it must not land on another's."""

    source: Path
    target: Path | None
    brackets: tuple[str, str] = ("", "")
    stored: Path | None = None
    """If `source` numbers a layer of a stack, the path of that stack."""


class _Entry(NamedTuple):
    pattern: str
    template: str
    brackets: tuple[str, str]

    @property
    def key(self) -> str:
        return self.pattern + self.brackets[0]

    @property
    def cost(self) -> tuple[int, ...]:
        """Among entries that do as much, the one that is easiest to read has the least."""
        text = self.pattern
        return not text, text.count("*"), text.count("."), len(text + self.template)


class _Effect(NamedTuple):
    rank: tuple[int, int]
    """The entry with the highest applies."""
    is_right: bool


def short_entries(routes: Sequence[Route], *, any_depth: bool) -> Entries:
    """Entries that take each array along its route. With `any_depth`, they may start with `**`."""
    fixed = {
        key: value for key, value in plain_entries(routes).items() if not isinstance(value, str)
    }
    taken = {key_of(route.target) for route in routes if route.target is not None}
    routes = [route for route in routes if not {_layers(route)[0], dotted(route.source)} & {*fixed}]
    search = _Search(routes, taken)
    chosen: dict[str, _Entry] = {}
    # Each entry leaves fewer arrays out of place, but may displace some that were not.
    while wrong := [i for i in range(len(routes)) if not search.is_right(i)]:
        for i in itertools.filterfalse(search.is_right, wrong):
            options = [entry for entry in _options(routes[i], any_depth) if entry.key not in chosen]
            best = min(options, key=lambda entry: (-search.gain(entry), entry.cost), default=None)
            if best is None or search.gain(best) <= 0:
                return plain_entries(routes) | fixed
            chosen[best.key] = best
            search.add(best)
    needed = [entry for entry in reversed(chosen.values()) if not search.drop_if_needless(entry)]
    needed.sort(key=lambda entry: natural_order(entry.pattern))
    return {entry.key: entry.template + entry.brackets[1] for entry in needed} | fixed


def plain_entries(routes: Iterable[Route]) -> Entries:
    """An entry for each layer, and for each array that is not a weight or a bias on both sides."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for route in routes:
        if route.target is not None:
            source, target = _layers(route)
            found[source][target] = None
    return {key: [*paths] if len(paths) > 1 else next(iter(paths)) for key, paths in found.items()}


def _is_in_a_layer(route: Route) -> bool:
    """Whether an entry for its layer will do, which also takes the running statistics along."""
    ends = {path[1:][-1:] for path in (route.source, route.target or ())}
    return ends in ({("weight",)}, {("bias",)})


def _layers(route: Route) -> tuple[str, str]:
    source, target = route.source, route.target or ()
    if _is_in_a_layer(route):
        source, target = source[:-1], target[:-1]
    return dotted(source) + route.brackets[0], dotted(target) + route.brackets[1]


class _Search:
    """What entries would do, by the rules of `transfer`."""

    def __init__(self, routes: Sequence[Route], taken: set[Key]) -> None:
        self._routes, self._taken = routes, taken
        self._texts = [_closed(dotted(route.source)) for route in routes]
        self._matches = functools.cache(self._find_matches)
        self._effects = functools.cache(self._find_effects)
        self._order = sorted(range(len(routes)), key=self._texts.__getitem__)
        self._applied = [[_without_an_entry(route)] for route in routes]

    def is_right(self, i: int, *more: _Effect) -> bool:
        return functools.reduce(_stronger, (*self._applied[i], *more)).is_right

    def gain(self, entry: _Entry) -> int:
        """How many more arrays are in place once `entry` is added."""
        effects = self._effects(entry) or {}
        return sum(self.is_right(i, effect) - self.is_right(i) for i, effect in effects.items())

    def add(self, entry: _Entry) -> None:
        for i, effect in (self._effects(entry) or {}).items():
            self._applied[i].append(effect)

    def drop_if_needless(self, entry: _Entry) -> bool:
        """Whether all arrays stay in place without it."""
        effects = self._effects(entry) or {}
        for i, effect in effects.items():
            self._applied[i].remove(effect)
        if not (is_needless := all(map(self.is_right, effects))):
            self.add(entry)
        return is_needless

    def _starting_with(self, start: str) -> list[int]:
        def key(i: int) -> str:
            return self._texts[i][: len(start)]

        first = bisect.bisect_left(self._order, start, key=key)
        return self._order[first : bisect.bisect_right(self._order, start, key=key)]

    def _find_matches(self, pattern: str) -> dict[int, re.Match[str]] | None:
        """`None` if a `*` would read a stack as it is stored, and so take no layer's number."""
        regex, near = _regex(pattern), self._starting_with(_closed(pattern).partition("*")[0])
        found = {i: match for i in near if (match := regex.match(self._texts[i]))}
        for i, route in enumerate(self._routes if "*" in pattern.removeprefix("**") else ()):
            stored = regex.match(_closed(dotted(route.stored))) if route.stored else None
            if stored and (i not in found or stored.groups() != found[i].groups()):
                return None
        return found

    def _find_effects(self, entry: _Entry) -> dict[int, _Effect] | None:
        """`None` if it does harm that no further entry could mend."""
        matches, found = self._matches(entry.pattern) or {}, {}
        cut = {self._routes[i].source for i in matches if self._is_cut_by(entry, i)}
        for i, match in matches.items():
            route, rest = self._routes[i], match.string[match.end() :]
            if any(entry.brackets) and route.source not in cut:
                return None
            if entry.brackets[0] and route.brackets[0] != entry.brackets[0]:
                continue
            new = key_of(tuple(f"{_filled(entry.template, match.groups())}.{rest}".split(".")))
            if route.target is None and new in self._taken:
                return None
            is_right = route.target is None or (
                new == key_of(route.target) and entry.brackets == route.brackets
            )
            exactness = len(entry.key.replace("*", ""))
            found[i] = _Effect((-rest.count("."), exactness), is_right)
        return found

    def _is_cut_by(self, entry: _Entry, i: int) -> bool:
        return self._routes[i].brackets == entry.brackets


def _without_an_entry(route: Route) -> _Effect:
    is_named = key_of(route.source) == key_of(route.target or ()) and not any(route.brackets)
    return _Effect((-len(route.source) - 1, 0), route.target is None or is_named)


def _stronger(first: _Effect, second: _Effect) -> _Effect:
    if first.rank == second.rank:
        return _Effect(first.rank, first.is_right and second.is_right)
    return max(first, second)


def _options(route: Route, any_depth: bool) -> Iterator[_Entry]:
    """The entries that take one array to its place, from the widest to the most exact."""
    source, target = route.source, route.target or ()
    stops = range(len(source) + (not _is_in_a_layer(route)))
    for stop in stops[-1:] if any(route.brackets) else stops:
        if (theirs := _without_end(target, key_of(source[stop:]))) is None:
            continue
        ours = source[:stop]
        yield from (_Entry(*texts, route.brackets) for texts in _with_wildcards(ours, theirs))
        same = len(common_prefix([key_of((x,)) for x in path] for path in (ours[:-1], theirs)))
        for start in range(1, same + 1) if any_depth else ():
            if not ours[start].isdigit():
                for texts in _with_wildcards(ours[start:], theirs[start:]):
                    pattern, template = (f"**.{text}".rstrip(".") for text in texts)
                    yield _Entry(pattern, template, route.brackets)


def _without_end(path: Path, end: Key) -> Path | None:
    """What is left of `path` before the stems and numbers of `end`, if it ends in them."""
    for stop in range(len(path) + 1):
        if key_of(path[stop:]) == end:
            return path[:stop]
        if stop and (found := number(path[stop - 1])) and (found[1], *key_of(path[stop:])) == end:
            return (*path[: stop - 1], found[0])
    return None


def _with_wildcards(ours: Path, theirs: Path) -> Iterator[tuple[str, str]]:
    """The two paths, with `*` for each choice of the numbers that both have in the same order."""
    places = [
        [i for i, segment in enumerate(path) if number(segment)][:_MOST_NUMBERS]
        for path in (ours, theirs)
    ]
    for count in range(min(map(len, places)) + 1):
        for a, b in itertools.product(*(itertools.combinations(found, count) for found in places)):
            if [key_of((ours[i],))[-1] for i in a] == [key_of((theirs[i],))[-1] for i in b]:
                yield _starred(ours, a), _starred(theirs, b)


def _starred(path: Path, places: Sequence[int]) -> str:
    return ".".join(x.rstrip("0123456789") + "*" if i in places else x for i, x in enumerate(path))


def _closed(text: str) -> str:
    return text and f"{text}."


def _regex(pattern: str) -> re.Pattern[str]:
    literals = map(re.escape, _WILDCARD.split(_closed(pattern)))
    groups = [r"([^.]*?)" if x == "*" else r"((?:[^.]*\.)*?)" for x in _WILDCARD.findall(pattern)]
    return re.compile("".join(itertools.chain(*zip(literals, [*groups, ""], strict=True))))


def _filled(template: str, captured: Sequence[str]) -> str:
    literals = _WILDCARD.split(template)
    return "".join(itertools.chain(*zip(literals, [*captured, ""], strict=True)))
