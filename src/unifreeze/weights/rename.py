"""The `rename` argument: source paths, with wildcards, to target paths."""

import difflib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from unifreeze.errors import SpecError
from unifreeze.view.paths import Path, dotted, split_keys

Renames = Mapping[str, str | Sequence[str]]

_WILDCARD = re.compile(r"(\*\*|\*)")
_MOST_WILDCARDS = 16


class Renamed(NamedTuple):
    entry: str
    names: tuple[Path, ...]
    """For each spelling that matched, one name for each of the entry's target paths."""
    rest: int
    """How many segments of the path come after what the entry matched."""


def renamed(
    rename: Renames | None, spellings: Sequence[Sequence[Path]], shared: Path
) -> dict[int, Renamed]:
    """The new names of each leaf that an entry matches. `shared` may be left out of an entry."""
    rules = {entry: (entry, templates) for entry, templates in checked(rename).items()}
    return {i: winners[0] for i, (winners, _) in applied(rules, spellings, shared).items()}


def applied(
    rules: Mapping[str, tuple[str, list[str]]], spellings: Sequence[Sequence[Path]], shared: Path
) -> dict[int, tuple[list[Renamed], list[str]]]:
    """For each leaf that an entry matches, the entries that apply to it, and the overruled ones.

    `rules` has each entry's source path, without its brackets, and its target paths. Several
    entries apply to one leaf only if each takes some of its outputs.
    """
    candidates: dict[int, list[tuple[tuple[int, int], Renamed]]] = {}
    for entry, (path, templates) in rules.items():
        if not (found := _at_any_depth(path, templates, spellings, shared)):
            raise _no_match(entry, spellings)
        for i, (rest, names) in found.items():
            rank = -rest, len(_WILDCARD.sub("", path))
            candidates.setdefault(i, []).append((rank, Renamed(entry, names, rest)))

    def takes_outputs(found: Renamed) -> bool:
        return rules[found.entry][0] != found.entry

    chosen = {}
    for i, options in candidates.items():
        (rank, best), *others = sorted(options, reverse=True)
        winners, losers = [best], []
        for other_rank, other in others:
            is_shared = takes_outputs(best) and takes_outputs(other)
            has_one_path = rules[other.entry][0] == rules[best.entry][0]
            if (is_shared and other.rest == best.rest) or has_one_path:
                winners.append(other)
            elif other_rank == rank and other.names != best.names:
                raise SpecError(
                    f"rename: {best.entry!r} and {other.entry!r} both match "
                    f"'{dotted(spellings[i][0])}', and neither is the more exact. Add an entry for "
                    "it."
                )
            else:
                losers.append(other.entry)
        chosen[i] = winners, losers
    if idle := rules.keys() - {x.entry for winners, _ in chosen.values() for x in winners}:
        raise SpecError(
            f"rename: {min(idle)!r} does nothing, since more exact entries take all that it "
            "matches. Only one entry applies to a leaf, so give each its whole new path."
        )
    return chosen


def matching(path: str, spellings: Sequence[Sequence[Path]], shared: Path) -> list[int]:
    """The leaves that the source path of an entry matches."""
    return list(_at_any_depth(path, [], spellings, shared))


def checked(rename: Renames | None) -> dict[str, list[str]]:
    """Each entry with its target paths as a list."""
    if rename is not None and not isinstance(rename, Mapping):
        raise SpecError(f"rename is a dict of {{source path: target path}}, not {rename!r:.80}")
    entries = {}
    for entry, value in (rename or {}).items():
        templates: list[Any] = list(value) if isinstance(value, (list, tuple)) else [value]
        if not templates or not all(isinstance(text, str) for text in (entry, *templates)):
            raise SpecError(f"rename maps a path to a path, but it has {entry!r}: {value!r:.80}")
        wildcards = len(_WILDCARD.findall(entry))
        if wildcards > _MOST_WILDCARDS:
            raise SpecError(f"rename: {entry!r:.80} has more than {_MOST_WILDCARDS} wildcards")
        for template in templates:
            if len(_WILDCARD.findall(template)) != wildcards:
                raise SpecError(
                    f"rename: {entry!r} and {template!r} must have as many wildcards as each "
                    "other, since each takes what its counterpart matched"
                )
        entries[entry] = templates
    return entries


def _at_any_depth(
    path: str, templates: list[str], spellings: Sequence[Sequence[Path]], shared: Path
) -> dict[int, tuple[int, tuple[Path, ...]]]:
    found = (_apply(path, templates, spellings, shared[:n]) for n in range(len(shared) + 1))
    return next(filter(None, found), {})


def _apply(
    entry: str, templates: list[str], spellings: Sequence[Sequence[Path]], left_out: Path
) -> dict[int, tuple[int, tuple[Path, ...]]]:
    """For each leaf that matches, how many segments the entry leaves over, and its new names."""
    # Each segment ends in a dot here, so that `**.` can stand for no segment at all.
    pattern = "".join(f"{segment}." for segment in segments(entry)).replace("**.", "**")
    pieces, found = _WILDCARD.split(pattern), {}
    first = tuple(pieces[0].split(".")[:-1])
    for i, names in enumerate(spellings):
        for name in names:
            if name[len(left_out) : len(left_out) + len(first)] != first:
                continue
            text = "".join(f"{segment}." for segment in name[len(left_out) :])
            match = _match(pieces, text) if name[: len(left_out)] == left_out else None
            if match is not None:
                *captured, rest = match
                new = tuple(segments(f"{_fill(t, captured)}.{rest}") for t in templates)
                left, earlier = found.get(i, (rest.count("."), ()))
                found[i] = left, earlier + new
    return found


def _match(pieces: list[str], text: str) -> tuple[str, ...] | None:
    """What each wildcard takes, as little as it can, and then the rest of `text`."""
    if not all(literal in text for literal in pieces[::2]):
        return None

    @functools.cache
    def follow(piece: int, at: int) -> tuple[str, ...] | None:
        if not text.startswith(pieces[piece], at):
            return None
        at += len(pieces[piece])
        if piece + 1 == len(pieces):
            return (text[at:],)
        if pieces[piece + 1] == "**":
            stops = [at, *(i + 1 for i in range(at, len(text)) if text[i] == ".")]
        else:
            stops = range(at, text.find(".", at) + 1)
        for stop in stops:
            if (rest := follow(piece + 2, stop)) is not None:
                return (text[at:stop].rstrip("."), *rest)
        return None

    return follow(0, 0)


def _fill(template: str, captured: list[str]) -> str:
    pieces = _WILDCARD.split(template)
    pieces[1::2] = captured
    return "".join(pieces)


def segments(text: str) -> Path:
    return tuple(filter(None, split_keys([text.strip()])))


def _no_match(entry: str, spellings: Sequence[Sequence[Path]]) -> SpecError:
    paths = {dotted(names[0][:n]): None for names in spellings for n in range(1, len(names[0]) + 1)}
    close = difflib.get_close_matches(entry[:200], list(paths)[:5000], 3, 0.4) or list(paths)[:3]
    return SpecError(
        f"rename: nothing in the source matches {entry!r}. Entries go from a source path to a "
        f"target path. The source has, for example: {', '.join(close)}." + of_brackets(entry)
    )


def of_brackets(path: str) -> str:
    advice = " Write a layer's number without brackets: they come last, and count outputs."
    return advice if "[" in path else ""
