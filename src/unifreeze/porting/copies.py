"""A table of tokens that one model holds once, and the other as several copies."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from unifreeze.errors import MismatchError, warn
from unifreeze.planning.pieces import Piece
from unifreeze.porting.arrays import LayerArray
from unifreeze.porting.heuristics import words
from unifreeze.porting.match import pair
from unifreeze.porting.pools import Pool, listed
from unifreeze.view.paths import dotted

_TABLE_WORDS = frozenset({"embedding", "embedder", "shared", "tok", "token", "tokens"})
_OTHER_TABLES = frozenset({"patch", "position", "relative", "segment", "type"})
_HEAD_WORDS = frozenset({"head", "lm", "logits", "unembed"})


class Copies(NamedTuple):
    groups: list[Pool]
    """Each has one array on one side, and its copies on the other."""

    @property
    def source(self) -> list[LayerArray]:
        return [array for group in self.groups for array in group.source]

    def pools(self, placed: Callable[[list[Pool]], list[list[Piece]]]) -> list[Pool]:
        """The groups with one source each. All of them must give the target the same pieces."""
        for source, target in self.groups:
            first, *others = (placed([Pool([array], target)]) for array in source)
            if any(other != first for other in others):
                entry = {dotted(source[-1].path[:-1]): dotted(target[0].path[:-1])}
                raise MismatchError(
                    f"the target has only {target[0]} for {listed(source)}, and the spec does not "
                    "treat those alike. Give them one rule, or say which of them counts, as in "
                    f"rename={entry}."
                )
        return [Pool(source[:1], target) for source, target in self.groups]

    def warn_of_training(self, pieces: Sequence[Sequence[Piece]]) -> None:
        for source, target in self.groups:
            if not pieces[target[0].leaf]:
                continue
            if target[1:]:
                warn(
                    f"{listed(target)} of the target are taken for copies of {source[0]}, so the "
                    "spec trains them all. They drift apart unless the model ties them."
                )
            elif source[1:]:
                warn(
                    f"{listed(source)} are taken for copies of one array, so the spec trains "
                    f"{target[0]} in the target."
                )


def with_copies(both: Pool, aside: Pool) -> tuple[Pool, Pool, Copies]:
    """The two pools and the copies, which are looked for only if the models differ otherwise."""
    with contextlib.suppress(MismatchError):
        pair(*both, dict.fromkeys(both.source))
        return both, aside, Copies([])
    by_shape: dict[tuple[int, ...], Pool] = defaultdict(lambda: Pool([], []))
    for side in (0, 1):
        for array in both[side]:
            if _is_table(array) or _is_head(array):
                by_shape[tuple(sorted(array.shape))][side].append(array)
    groups, spare = [], set()
    for found in (found for found in by_shape.values() if not found.is_even):
        if all(any(map(_is_head, side)) for side in found):
            found = Pool(*(list(filter(_is_table, side)) for side in found))
        if min(map(len, found)) != 1 or not all(any(map(_is_table, side)) for side in found):
            continue
        [single], several = sorted(found, key=len)
        if named := [array for array in several if array.renames == single.renames]:
            spare.update(set(several) - set(named))
            groups.append(Pool(*([a for a in side if a not in spare] for side in found)))
    taken = spare.union(*(side for group in groups for side in group))
    rest = Pool(*([array for array in side if array not in taken] for side in both))
    aside = Pool(*(aside[side] + [a for a in both[side] if a in spare] for side in (0, 1)))
    return rest, aside, Copies(groups)


def _said(array: LayerArray) -> frozenset[str]:
    """The words of its layer, if it is a matrix outside the blocks."""
    is_matrix = len(array.shape) == 2 and not array.is_bias and array.block is None
    return words(array.leaf_path[-2:]) | words(array.path[-2:]) if is_matrix else frozenset()


def _is_table(array: LayerArray) -> bool:
    said = _said(array)
    return bool(said & _TABLE_WORDS) and said.isdisjoint(_OTHER_TABLES | _HEAD_WORDS)


def _is_head(array: LayerArray) -> bool:
    said = _said(array)
    return bool(said & _HEAD_WORDS) or (bool(said) and array.in_head and not _is_table(array))
