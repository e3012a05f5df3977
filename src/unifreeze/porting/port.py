"""A spec for one model, said for the same architecture in another framework."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from unifreeze.backends.flat import flatten
from unifreeze.backends.layouts import Stored
from unifreeze.errors import SpecError, warn
from unifreeze.importers.spec import Spec
from unifreeze.planning.declared import declared_outline
from unifreeze.planning.pieces import Piece, Pieces
from unifreeze.planning.plan import SpecLike, bind
from unifreeze.porting.adapters import fitted_adapters
from unifreeze.porting.arrays import LayerArray, arrays_alike
from unifreeze.porting.copies import Copies, with_copies
from unifreeze.porting.heuristics import is_buffer
from unifreeze.porting.match import FUSED_ADVICE, pair
from unifreeze.porting.pools import Pool, listed
from unifreeze.porting.renames import in_common_terms
from unifreeze.porting.slices import moved, within
from unifreeze.regions.grid import union
from unifreeze.regions.intervals import Box
from unifreeze.regions.region import Region
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import (
    EVERYTHING,
    FROZEN,
    TRAIN,
    Change,
    Definition,
    Lora,
    Rule,
    Stacked,
    Stage,
    Statement,
)
from unifreeze.spec_writer.writer import effect, same_effect, write_spec
from unifreeze.view.outline import Outline
from unifreeze.view.view import View
from unifreeze.weights.decide import Decider
from unifreeze.weights.options import Declared
from unifreeze.weights.rename import Renames
from unifreeze.weights.select import choose_layouts

Training = tuple[str, Stage, float, Lora | None]

# Each rule that is ported by itself costs as much as the whole spec.
_MAX_KEPT_RULES = 12


class _Treatment(NamedTuple):
    """What trains in one array: all of it alike, some slices, or nothing."""

    whole: Training | None = None
    slices: tuple[tuple[Training, tuple[Box, ...]], ...] = ()
    stored_as: Stored | None = None
    """Equal slices are the same elements only in arrays that are stored alike."""


def port(
    spec: SpecLike,
    source: Any,
    target: Any,
    *,
    rename: Renames | None = None,
    layouts: Mapping[str, Declared] | None = None,
    backend: str | None = None,
    source_backend: str | None = None,
) -> Spec:
    """A spec that does to `target` what `spec` does to `source`, the same architecture.

    Use it to carry a recipe to a model with other names or layouts. Groups, rates, stages,
    slices and adapters are kept. Where the spec tells arrays apart and the models do not show which
    is which, an error lists them. Only shapes are read.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> twin = {"trunk.weight": jnp.ones((4, 4)), "fc.weight": jnp.ones((2, 4))}
        >>> print(unifreeze.port("train head.kernel[:, -1]", params, twin))
        train fc.weight[-1]

    Args:
        spec: The spec for `source`.
        source: The model that it was written for.
        target: The same architecture in any framework, with its blocks listed or stacked.
        rename: Source paths to target paths, as in `transfer`. Brackets take some outputs of
            a fused layer: `{"**.query": "**.qkv[:768]"}`.
        layouts: As in `transfer`. It matters only for arrays that the spec takes a slice of.
        backend: The framework of the target's plain dicts, in place of a guess.
        source_backend: The same for the source.

    Returns:
        The spec for `target`. If `spec` already means the same there, it comes back as it is.
    """
    plan = bind(source, spec, source_backend, shapes_only=True, takes_lora=True)[1]
    view = flatten(target, backend).view
    outlines = _outlines(view, plan.rules)
    offered, wanted = arrays_alike(plan.outline, outlines)
    both, aside, copies = with_copies(*in_common_terms(offered, wanted, rename))
    bridge = _Bridge(plan.view, view, both, aside, copies, choose_layouts(Outline(view), layouts))
    carried = bridge.carry(plan.pieces)
    if plan.adapters:
        carried = carried._replace(pieces=fitted_adapters(plan, outlines[-1], carried.pieces))
    copies.warn_of_training(carried.pieces)
    if (own := carried.under(plan.rules)) is not None:
        carried.warn_of_spare(own)
        return Spec.parse(plan.rules)
    carried.warn_of_spare(carried.pieces)
    for i, leaf in enumerate(plan.view.leaves):
        if not leaf.can_train and plan.trained[i] is not None:
            warn(
                f"the spec trains '{plan.view.path(i)}', which port takes for state and leaves out"
            )
    drafts = [
        draft
        for draft in bridge.rule_by_rule(plan.rules)
        if set(draft.groups) == set(plan.groups) and carried.is_just(draft)
    ]
    drafts.append(write_spec(view, carried.pieces, plan.groups))
    return Spec.parse(min(drafts, key=lambda draft: len(str(draft))))


class _Carried(NamedTuple):
    """What each leaf of the target should get."""

    view: View
    pieces: list[list[Piece]]
    lost: list[LayerArray]
    """What trains in the source and has no counterpart."""
    extra: list[LayerArray]
    """What only the target has."""

    def is_just(self, rules: Rules) -> bool:
        found = effect(self.view, rules)
        return found is not None and same_effect(self.view, found, self.pieces)

    def under(self, rules: Rules) -> Sequence[Pieces] | None:
        """The effect of `rules`, if it is right for all that has a counterpart."""
        if (found := effect(self.view, rules)) is None:
            return None
        free = {array.leaf for array in self.extra}
        wanted = [found[i] if i in free else pieces for i, pieces in enumerate(self.pieces)]
        return found if same_effect(self.view, found, wanted) else None

    def warn_of_spare(self, result: Sequence[Sequence[Piece]]) -> None:
        if self.lost:
            warn(f"the spec trains {listed(self.lost)}, but the target has no counterpart")
        trained = [a for a in self.extra if any(p.label != FROZEN for p in result[a.leaf])]
        if trained:
            warn(f"only the target has {listed(trained)}; the spec trains that too")
        if frozen := [a for a in self.extra if a not in trained and not is_buffer(a)]:
            warn(f"only the target has {listed(frozen)}; the spec leaves that frozen")


class _Bridge(NamedTuple):
    source: View
    target: View
    both: Pool
    aside: Pool
    """What is known beforehand to lack a counterpart."""
    copies: Copies
    layouts: Mapping[int, Declared]

    def carry(self, pieces: Sequence[Pieces]) -> _Carried:
        by_leaf = list(map(_regions, pieces))
        offered = [*self.both.source, *self.aside.source, *self.copies.source]
        treatments = {array: _treatment(array, by_leaf[array.leaf]) for array in offered}
        pools, spare = pair(*self.both, treatments)
        lost = [a for a in spare.source + self.aside.source if treatments[a] != _Treatment()]
        decider = _decider(pools if any(x.slices for x in treatments.values()) else [])

        def placed(pools: list[Pool]) -> list[list[Piece]]:
            return _pieces(self.target, pools, treatments, decider, self.layouts)

        found = placed(pools + self.copies.pools(placed))
        return _Carried(self.target, found, lost, spare.target + self.aside.target)

    def rule_by_rule(self, rules: Rules) -> Iterator[Rules]:
        """Drafts that keep the order of the rules, and the words of those that still hold."""
        own = [line for line in rules.statements if isinstance(line, Rule | Change)]
        if len(own) > _MAX_KEPT_RULES:
            return
        header = tuple(line for line in rules.statements if isinstance(line, Definition | Stacked))
        # One rule alone may tell apart what the whole spec treats alike, and so be in doubt.
        with contextlib.suppress(SpecError):
            lines = tuple(ported for line in own for ported in self._line(header, line))
            yield from {Rules(lines): None, Rules(header + lines): None}

    def _line(self, header: tuple[Statement, ...], line: Rule | Change) -> list[Rule | Change]:
        if isinstance(line, Rule) and line.layerwise is None:
            return [*self._rule(header, line)]
        # Nothing but its selectors depends on the model's names.
        plain = self._rule(header, Rule(line.selection, TRAIN))
        return [replace(line, selection=rule.selection) for rule in plain]

    def _rule(self, header: tuple[Statement, ...], rule: Rule) -> list[Rule]:
        alone = Rules((*header, replace(rule, label=TRAIN)))
        carried = self.carry(effect(self.source, alone) or [()] * len(self.source.leaves))
        if carried.is_just(alone):
            return [rule]
        found = write_spec(self.target, carried.pieces).rules
        if len(found) == 1 and found[0].label == FROZEN and not found[0].selection.excepted:
            all_but = replace(EVERYTHING, excepted=found[0].selection.selectors)
            return [Rule(all_but, rule.label)]
        return [replace(line, label=rule.label) for line in found if line.label == TRAIN]


def _outlines(view: View, rules: Rules) -> list[Outline]:
    """The target as it looks, and with the spec's `stacked` lines if they fit it too."""
    outlines = [Outline(view)]
    if declared := tuple(line for line in rules.statements if isinstance(line, Stacked)):
        with contextlib.suppress(SpecError):
            outlines.append(declared_outline(view, Rules(declared)))
    return outlines


def _regions(pieces: Pieces) -> dict[Training, Region]:
    found: dict[Training, list[Region]] = defaultdict(list)
    for piece in pieces:
        if piece.label != FROZEN:
            found[piece.label, piece.stage, piece.rate, piece.lora].append(piece.region)
    return {how: union(regions) for how, regions in found.items()}


def _piece(region: Region, how: Training) -> Piece:
    return Piece(region, *how[:3], lora=how[3])


def _treatment(array: LayerArray, regions: Mapping[Training, Region]) -> _Treatment:
    slices = []
    for how, region in sorted(regions.items(), key=lambda item: repr(item[0])):
        if region.whole:
            return _Treatment(how)
        if boxes := within(array, region):
            if Region(array.shape, boxes).size == array.window.size:
                return _Treatment(how)
            slices.append((how, boxes))
    if slices and array.share != 1:
        raise SpecError(f"the spec cuts {array}, which the target does not fuse. {FUSED_ADVICE}")
    return _Treatment(None, tuple(slices), array.stored if slices else None)


def _decider(pools: list[Pool]) -> Decider:
    """A pool is evidence about layouts if it makes no difference which array is which."""
    sides = ([{array.stored for array in side} for side in pool] for pool in pools)
    return Decider((a.pop(), b.pop(), None) for a, b in sides if len(a) == len(b) == 1)


def _pieces(
    view: View,
    pools: list[Pool],
    treatments: Mapping[LayerArray, _Treatment],
    decider: Decider,
    layouts: Mapping[int, Declared],
) -> list[list[Piece]]:
    pieces: list[list[Piece]] = [[] for _ in view.leaves]
    fused: dict[tuple[int, Region], dict[_Treatment, LayerArray]] = defaultdict(dict)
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
                pieces[target.leaf].append(_piece(target.window, found.whole))
            for how, boxes in found.slices:
                region = moved(boxes, source, target, decider, layouts.get(target.leaf))
                pieces[target.leaf].append(_piece(region, how))
    return pieces
