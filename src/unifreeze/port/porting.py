"""A spec for one model, said for the same architecture in another framework."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from unifreeze.backends.flat import flatten
from unifreeze.backends.layouts import Form, forms
from unifreeze.errors import SpecError, warn
from unifreeze.plan.claims import Claims
from unifreeze.plan.compiled import Plan, SpecLike, bind
from unifreeze.plan.pieces import Piece, treatment
from unifreeze.plan.region import Box, Region
from unifreeze.port.arrays import Array, arrays
from unifreeze.port.clues import is_buffer
from unifreeze.port.describe import describe, effect, same_effect
from unifreeze.port.pairing import FUSED_ADVICE, Pool, listed, pair
from unifreeze.port.renames import in_common_terms
from unifreeze.port.slices import moved, within
from unifreeze.port.spec import Spec
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import FROZEN, Stacked
from unifreeze.view.outline import Outline
from unifreeze.view.view import View

How = tuple[str, int, float]


class _Treatment(NamedTuple):
    """What trains in one array: all of it alike, some slices, or nothing."""

    whole: How | None = None
    slices: tuple[tuple[How, tuple[Box, ...]], ...] = ()
    stored_as: tuple[tuple[int, ...], Form] | None = None
    """Equal slices are the same elements only in arrays that are stored alike."""


def port(
    spec: SpecLike,
    source: Any,
    target: Any,
    *,
    rename: Mapping[str, str] | None = None,
    backend: str | None = None,
    source_backend: str | None = None,
) -> Spec:
    """A spec that does to `target` what `spec` does to `source`, the same architecture.

    Groups, rates, stages and slices are kept. If `spec` already means the same in the target, it
    comes back as it is. Where the spec tells arrays apart and the models do not show which is
    which, an error lists them. Only shapes are read.

    Args:
        spec: The spec for `source`.
        source: The model that it was written for.
        target: The same architecture in any framework, with its blocks listed or stacked.
        rename: Source paths to target paths, with `*` and `**` on both sides. Brackets take some
            outputs of a fused layer: `{"**.query": "**.qkv[:768]"}`.
        backend: The framework of the target's plain dicts, in place of a guess.
        source_backend: The same for the source.
    """
    ours, plan = bind(source, spec, source_backend)
    theirs = flatten(target, backend)
    view = theirs.view
    offered = arrays(plan.outline, forms(source, ours, plan.outline, guessed=not source_backend))
    wanted = min(
        (
            arrays(outline, forms(target, theirs, outline, guessed=not backend))
            for outline in _outlines(view, plan.rules)
        ),
        key=lambda found: abs(len(found) - len(offered)),
    )
    offered, wanted = in_common_terms(offered, wanted, rename)
    treatments = _treatments(plan, offered)
    pools, spare = pair(offered, wanted, treatments)
    pieces = _pieces(view, pools, treatments)

    # The spec's own words are free to decide about what only the target has.
    own, unmatched = effect(view, plan.rules), {array.leaf for array in spare.target}
    kept = own is not None and same_effect(
        view, own, [own[i] if i in unmatched else found for i, found in enumerate(pieces)]
    )
    trained = {i for i in unmatched if kept and own and any(p.label != FROZEN for p in own[i])}
    _warn_of_spare(
        [a for a in spare.source if treatments[a] != _Treatment()], spare.target, trained
    )
    return Spec.parse(plan.rules if kept else describe(view, pieces, plan.groups))


def _outlines(view: View, rules: Rules) -> list[Outline]:
    """The target as it looks, and with the spec's `stacked` lines if they fit it too."""
    outlines = [Outline(view)]
    if declared := tuple(line for line in rules.statements if isinstance(line, Stacked)):
        with contextlib.suppress(SpecError):
            outlines.append(Claims(view, Rules(declared)).outline)
    return outlines


def _treatments(plan: Plan, offered: list[Array]) -> dict[Array, _Treatment]:
    by_leaf = [treatment(tuple(p for p in found if p.label != FROZEN)) for found in plan.pieces]
    return {array: _treatment(array, by_leaf[array.leaf]) for array in offered}


def _treatment(array: Array, regions: Mapping[How, Region]) -> _Treatment:
    slices = []
    for how, region in sorted(regions.items()):
        if region.whole:
            return _Treatment(how)
        if boxes := within(array, region):
            if Region(array.shape, boxes).size == array.window.size:
                return _Treatment(how)
            slices.append((how, boxes))
    if slices and array.share != 1:
        raise SpecError(f"the spec cuts {array}, which the target does not fuse. {FUSED_ADVICE}")
    return _Treatment(None, tuple(slices), (array.shape, array.form) if slices else None)


def _pieces(
    view: View, pools: list[Pool], treatments: Mapping[Array, _Treatment]
) -> list[list[Piece]]:
    pieces: list[list[Piece]] = [[] for _ in view.leaves]
    fused: dict[tuple[int, Region], dict[_Treatment, Array]] = defaultdict(dict)
    for [source, *_], targets in pools:
        found = treatments[source]
        for target in targets:
            if target.share != 1:
                parts = fused[target.leaf, target.window]
                parts[found] = source
                if len(parts) > 1 or found.slices:
                    raise SpecError(
                        f"the spec cuts {target} of the target, at "
                        f"{listed(list(parts.values()))}. {FUSED_ADVICE}"
                    )
            if found.whole is not None:
                pieces[target.leaf].append(Piece(target.window, *found.whole))
            for how, boxes in found.slices:
                pieces[target.leaf].append(Piece(moved(boxes, source, target), *how))
    return pieces


def _warn_of_spare(lost: list[Array], extra: list[Array], trained: set[int]) -> None:
    if lost:
        warn(f"the spec trains {listed(lost)} of the source, but the target has no counterpart")
    if training := [array for array in extra if array.leaf in trained]:
        warn(f"only the target has {listed(training)}; the spec trains that too")
    if frozen := [a for a in extra if a.leaf not in trained and not is_buffer(a)]:
        warn(f"only the target has {listed(frozen)}; the spec leaves that frozen")
