"""The `rename` argument of `transfer`, worked out from two models' names and shapes."""

import os
from collections.abc import Container, Iterable, Iterator
from typing import Any

from unifreeze.errors import MismatchError, SpecError
from unifreeze.porting import hints
from unifreeze.porting.arrays import LayerArray, arrays_alike
from unifreeze.porting.certain import Pairing, is_incidental, pair_each
from unifreeze.porting.entries import Entries, Route, plain_entries, short_entries
from unifreeze.porting.match import another_architecture
from unifreeze.porting.numbering import runs_are_blocks
from unifreeze.porting.pools import Match, Pool
from unifreeze.porting.renames import in_common_terms
from unifreeze.porting.verify import Outcome, Side
from unifreeze.view.paths import Path, dotted
from unifreeze.weights.files import read_checkpoint
from unifreeze.weights.model import Model
from unifreeze.weights.rename import Renames, checked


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
    the arrays and shows a hint that settles it. Only shapes are read.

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


def _sure_pairing(source: Side, target: Side, given: Entries, ignored: Container[str]) -> Pairing:
    """With all that lacks a counterpart as spare. Raises if anything is in doubt."""
    are_blocks = all(runs_are_blocks(side.model.outline) for side in (source, target))

    def terms(rename: Renames) -> tuple[Pool, Pool]:
        used = {old: new for old, new in rename.items() if old not in ignored}
        return in_common_terms(source.arrays, target.arrays, used)

    def paired(both: Pool) -> Pairing:
        found = pair_each(both, runs_are_blocks=are_blocks)
        spare = Pool(*([a for a in side if not is_incidental(a)] for side in found.spare))
        is_most = min(map(len, spare)) > len(found.matches) or not found.matches
        if not found.doubtful and (is_most or all(any(a.block for a in side) for side in spare)):
            raise another_architecture(spare if any(spare) else found.spare, both)
        return found

    def trial(rename: Renames) -> Pairing | None:
        try:
            return paired(terms(rename)[0])
        except SpecError:
            return None

    def unfuses(rename: Renames) -> bool:
        try:
            return _count_fused(terms(rename)[0]) < _count_fused(both)
        except SpecError:
            return False

    both, aside = terms(given)
    if _count_fused(both):
        raise hints.fused(both, given, unfuses)
    pairing = paired(both)
    if pairing.doubtful:
        raise hints.in_doubt(pairing, given, trial)
    return pairing._replace(spare=Pool(*(pairing.spare[i] + aside[i] for i in (0, 1))))


def _count_fused(both: Pool) -> int:
    return sum(array.share != 1 for side in both for array in side)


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
    yield {}
    yield short_entries(routes, any_depth=True)
    yield short_entries(routes, any_depth=False)
    exact = plain_entries(routes)
    yield {old: new for old, new in exact.items() if old != new}
    yield exact
