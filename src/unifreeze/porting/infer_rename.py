"""The `rename` argument of `transfer`, worked out from two models' names and shapes."""

import os
from collections.abc import Container, Iterable, Iterator
from typing import Any

from unifreeze.errors import MismatchError, SpecError
from unifreeze.porting import hints
from unifreeze.porting.arrays import LayerArray, arrays_alike
from unifreeze.porting.certain import Match, Pairing, is_incidental, pair_each
from unifreeze.porting.entries import Route, plain_entries, short_entries
from unifreeze.porting.match import another_architecture
from unifreeze.porting.numbering import runs_are_blocks
from unifreeze.porting.pools import Pool
from unifreeze.porting.renames import in_common_terms
from unifreeze.porting.verify import Outcome, Side
from unifreeze.view.paths import Path, dotted
from unifreeze.weights.files import read_checkpoint
from unifreeze.weights.model import Model
from unifreeze.weights.rename import Renames, checked

Entries = dict[str, str | list[str]]


def infer_rename(
    source: Any,
    target: Any,
    *,
    rename: Renames | None = None,
    backend: str | None = None,
    source_backend: str | None = None,
) -> dict[str, str | list[str]]:
    """A short `rename` dict that takes each array of `source` to its place in `target`.

    Use it when two implementations of one architecture name their layers differently. Read the
    dict, keep it, and pass it to `transfer` or `port`. Any doubt is a `MismatchError` that lists
    the arrays and shows the hint that settles it. Only shapes are read.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> pretrained = {"trunk.weight": jnp.ones((4, 4)), "fc.weight": jnp.ones((2, 4))}
        >>> unifreeze.infer_rename(pretrained, params)
        {'fc': 'head', 'trunk': 'body'}

    Args:
        source: A model of any framework, its shapes, a train state, or the path of a checkpoint.
        target: The same architecture, in any of those forms. Its head may differ, and either side
            may have layers that the other lacks.
        rename: Hints from source paths to target paths, for what is in doubt.
        backend: The framework of the target's plain dicts, in place of a guess.
        source_backend: The same for the source.

    Returns:
        Source paths to target paths, which include what the hints say. It is empty if the names
        line up already.
    """
    given: Entries = {old: new if new[1:] else new[0] for old, new in checked(rename).items()}
    wanted = Model(_read(target), backend, "target")
    models = Model(_read(source, wanted.names), source_backend, "source"), wanted
    ours, theirs = map(Side, models, arrays_alike(models[0].outline, [models[1].outline]))
    if _lines_up(ours, theirs, given):
        return given
    state = {dotted(ours.model.parts[i].layer) for i in ours.bare_statistics()}
    for_state = {old: new for old, new in given.items() if old in state}
    pairing = _sure_pairing(ours, theirs, given, for_state)
    fault = None
    for entries in _drafts(_routes(pairing, ours, theirs)):
        try:
            fault = Outcome.of(ours, theirs, entries | for_state).fault(pairing.matches)
        except SpecError as error:
            fault = str(error).rstrip(".")
        if fault is None:
            return entries | for_state
    raise MismatchError(f"the arrays correspond, but no rename was found that says so: {fault}.")


def _read(model: Any, like: Iterable[Path] = ()) -> Any:
    return read_checkpoint(model, like) if isinstance(model, (str, os.PathLike)) else model


def _lines_up(source: Side, target: Side, rename: Renames) -> bool:
    try:
        return Outcome.of(source, target, rename).lines_up()
    except SpecError:
        return False  # A hint need not be a whole entry for `transfer`.


def _sure_pairing(source: Side, target: Side, given: Renames, ignored: Container[str]) -> Pairing:
    """With all that lacks a counterpart as spare. Raises if anything is in doubt."""
    are_blocks = all(runs_are_blocks(side.model.outline) for side in (source, target))

    def attempt(rename: Renames) -> tuple[Pool, Pool, Pairing]:
        used = {old: new for old, new in rename.items() if old not in ignored}
        both, aside = in_common_terms(source.arrays, target.arrays, used)
        if any(array.share != 1 for side in both for array in side):
            raise hints.fused(both, given)
        return both, aside, pair_each(both, runs_are_blocks=are_blocks)

    def matches_under(rename: Renames) -> list[Match]:
        try:
            found = attempt(rename)[2]
        except SpecError:
            return []
        return [] if found.doubtful else found.matches

    both, aside, pairing = attempt(given)
    if pairing.doubtful:
        raise hints.in_doubt(pairing, given, matches_under)
    spare = Pool(*([a for a in side if not is_incidental(a)] for side in pairing.spare))
    is_most = min(map(len, spare)) > len(pairing.matches) or not pairing.matches
    if is_most or all(any(array.block for array in side) for side in spare):
        raise another_architecture(spare if any(spare) else pairing.spare, both)
    return pairing._replace(spare=Pool(*(pairing.spare[i] + aside[i] for i in (0, 1))))


def _routes(pairing: Pairing, source: Side, target: Side) -> list[Route]:
    """In the source's reading order. A stack that moves as a whole has one route."""

    def keeps_its_place(match: Match) -> bool:
        a, b = match
        is_as_long = len(source.by_leaf[a.leaf]) == len(target.by_leaf[b.leaf])
        return bool(a.layers) and is_as_long and a.positions == b.positions

    split = {a.leaf for a, b in pairing.matches if not keeps_its_place((a, b))}
    found: list[tuple[LayerArray, Route]] = []
    for a, b in pairing.matches:
        if a.leaf in split:
            stored = a.leaf_path if a.layers else None
            found.append((a, Route(a.first_path, b.first_path, (a.outputs, b.outputs), stored)))
        else:
            found.append((a, Route(a.leaf_path, b.leaf_path, (a.outputs, b.outputs))))
    found += [(a, Route(a.first_path, None, (a.outputs, ""))) for a in pairing.spare.source]
    order = {array.first_path: k for k, array in enumerate(source.arrays)}
    found.sort(key=lambda pair: order[pair[0].first_path])
    return list(dict.fromkeys(route for _, route in found))


def _drafts(routes: list[Route]) -> Iterator[Entries]:
    """From the shortest to the most exact."""
    yield short_entries(routes, any_depth=True)
    yield short_entries(routes, any_depth=False)
    yield plain_entries(routes)
