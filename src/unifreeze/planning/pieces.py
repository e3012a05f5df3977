"""The pieces of one leaf: the last rule wins, element by element, and then `set` lines apply."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unifreeze.regions.grid import Grid, Pick, minus, overlap, region_of, union
from unifreeze.regions.region import Region
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import ALWAYS, FROZEN, Lora, Stage
from unifreeze.view.leaf import Leaf, LeafType

_whole = functools.lru_cache(maxsize=1024)(Region.all)


class Piece(NamedTuple):
    """Elements of one leaf that the spec treats alike."""

    region: Region
    label: str
    stage: Stage = ALWAYS
    rate: float = 1.0
    rule: int | None = None
    """The position of the deciding rule among the spec's rules; `None` for the default."""
    changes: tuple[int, ...] = ()
    """The positions, among the spec's `set` lines, of those that have changed it."""
    depth_factor: float = 1.0
    """The factor in `rate` that comes from `decay` or `layerwise`."""
    lora: Lora | None = None
    """If it is set, the elements change only through an adapter, and that is what trains."""


Pieces = tuple[Piece, ...]


class RuleMatch(NamedTuple):
    rule: int
    depth_factor: float
    pick: Pick

    @property
    def is_whole(self) -> bool:
        return not any(self.pick)


class ChangeMatch(NamedTuple):
    """What one `set` line takes of one leaf, and what it changes there."""

    change: int
    rules_before: int
    label: str | None
    lr: float | None
    picks: tuple[Pick, ...]


def treatment(pieces: Pieces) -> dict[tuple[str, Stage, float], Region]:
    """What happens to a leaf, leaving aside its adapters and which rules say so."""
    regions: dict[tuple[str, Stage, float], list[Region]] = {}
    for piece in pieces:
        regions.setdefault((piece.label, piece.stage, piece.rate), []).append(piece.region)
    return {how: union(found) for how, found in regions.items()}


def adaptation(pieces: Pieces) -> dict[Lora, Region]:
    """Which elements of a leaf have which adapter."""
    kinds = dict.fromkeys(piece.lora for piece in pieces if piece.lora)
    return {lora: union([piece.region for piece in pieces if piece.lora == lora]) for lora in kinds}


def are_treated_alike(first: Pieces, second: Pieces) -> bool:
    return treatment(first) == treatment(second) and adaptation(first) == adaptation(second)


def default_label(rules: Rules, leaf: Leaf) -> str:
    return rules.default if leaf.type is LeafType.PARAMETER else FROZEN


def pieces_of(
    rules: Rules,
    shape: tuple[int, ...],
    default: str,
    matches: tuple[RuleMatch, ...],
    changes: tuple[ChangeMatch, ...],
) -> Pieces:
    pieces = _last_rule_wins(rules, shape, default, matches)
    for change in changes:
        if taken := region_of(shape, change.picks):
            pieces = tuple(part for piece in pieces for part in _changed(piece, change, taken))
    return pieces


def _last_rule_wins(
    rules: Rules, shape: tuple[int, ...], default: str, matches: tuple[RuleMatch, ...]
) -> Pieces:
    def piece(region: Region, match: RuleMatch | None) -> Piece:
        if match is None:
            return Piece(region, default)
        rule, factor = rules.rules[match.rule], match.depth_factor
        lora = None if rule.label == FROZEN else rule.lora
        return Piece(region, rule.label, rule.stage, rule.lr * factor, match.rule, (), factor, lora)

    if not matches or 0 in shape or matches[-1].is_whole:
        return (piece(_whole(shape), matches[-1] if matches else None),)
    grid = Grid(shape, (match.pick for match in matches))
    verdicts: dict[tuple[int, float], int] = {}
    owners = np.full(grid.cells, -1)
    for i, match in enumerate(matches):
        owners[grid.picked(match.pick)] = verdicts.setdefault((match.rule, match.depth_factor), i)
    return tuple(
        piece(grid.region(owners == owner), matches[owner] if owner >= 0 else None)
        for owner in dict.fromkeys(owners.ravel().tolist())
    )


def _changed(piece: Piece, change: ChangeMatch, taken: Region) -> Iterator[Piece]:
    """The part of `piece` that the change leaves alone, and the part that it changes."""
    is_overridden = piece.rule is not None and piece.rule >= change.rules_before
    if piece.label == FROZEN or is_overridden:
        yield piece
        return
    if not taken.whole and (outside := minus(piece.region, [taken])):
        yield piece._replace(region=outside)
    if inside := piece.region if taken.whole else overlap(piece.region, taken):
        yield piece._replace(
            region=inside,
            label=change.label or piece.label,
            rate=piece.rate if change.lr is None else change.lr * piece.depth_factor,
            changes=(*piece.changes, change.change),
        )
