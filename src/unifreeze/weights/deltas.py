"""A file that `save` wrote, lined up with a base: what it changes, and what it expects there."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze.errors import MismatchError, warn
from unifreeze.planning.factors import Factors
from unifreeze.regions.grid import overlap
from unifreeze.regions.intervals import Layer
from unifreeze.regions.region import Region
from unifreeze.view.paths import dotted
from unifreeze.weights import manifest
from unifreeze.weights.conversions import Allowed, Conversion, find_conversions
from unifreeze.weights.eight_bits import carried_digests
from unifreeze.weights.factors import update_of, with_update
from unifreeze.weights.halves import ModelOrHalves
from unifreeze.weights.manifest import SavedArray
from unifreeze.weights.model import Arrays, Model, ModelArray, stacks_of
from unifreeze.weights.moves import Move
from unifreeze.weights.options import Declared
from unifreeze.weights.pairing.align import align
from unifreeze.weights.pairing.pieces import Pair, Piece, spare, unpaired
from unifreeze.weights.pairing.ties import find_copies, with_copies
from unifreeze.weights.rename import Renames
from unifreeze.weights.report import listed
from unifreeze.weights.select import choose_layouts
from unifreeze.weights.values.assemble import Assembly, alternatives, by_target
from unifreeze.weights.values.progress import Advance
from unifreeze.weights.values.sliced import mask_of, put
from unifreeze.weights.values.tiles import LazyArray, in_memory


class Pairing:
    """The arrays of a saved model and of a base, with the conversions from the one to the other."""

    def __init__(
        self,
        name: str,
        records: Sequence[SavedArray],
        base: Model,
        rename: Renames | None,
        layouts: Mapping[str, Declared] | None,
        is_backwards: bool = False,
        ignored: Container[int] = (),
    ) -> None:
        """If it `is_backwards`, `rename` and `layouts` are those that loaded the base into it."""
        self.records, self.base = records, base
        self.rounded = base.rounded if isinstance(base, ModelOrHalves) else {}
        self.parts = [record.part for record in records]
        if rename:
            self.parts = _with_stacks(self.parts)
        if is_backwards:
            said = _declared(self.parts, layouts)
            found = align(base.parts, self.parts, rename, lambda x: said.get(x.target.part), (), ())
            pairs = [Pair(pair.target, pair.source) for pair in found]
            pairs = with_copies(pairs, find_copies(pairs, self.parts, base))
            declared = {
                pair.target.part: word if isinstance(word, str) else (word[1], word[0])
                for pair in pairs
                if (word := said.get(pair.source.part))
            }
        else:
            declared = base.by_part(choose_layouts(base.outline, layouts, "the base"))
            pairs = align(self.parts, base.parts, rename, lambda x: declared.get(x.target.part))
        pairs = [pair for pair in pairs if pair.source.part not in ignored]
        self.pairs = [x for x in pairs if base.parts[x.target.part].purpose != "transient"]
        self.conversions, self.misfits = find_conversions(
            self.pairs, self.parts, base.parts, declared, Allowed(), lambda fitting: ""
        )
        self.name = name
        moves = (x.inverse() for x in self.conversions if isinstance(x.how, Move))
        self._from_base = by_target(list(moves))

    def require_fit(self, problem: str, may_have_more: bool = False) -> None:
        """Raise unless the two have the same layers and statistics, or the base `may_have_more`."""
        parts, base, sections = self.parts, self.base.parts, list(self.misfits)
        unknown = unpaired(base, [pair.target for pair in self.pairs])
        more = [piece.text(base) for piece in unknown if base[piece.part].can_train]
        if more and not may_have_more:
            sections.append(f"Only the base has these:\n{listed(more)}")
        needed, state = [], []
        for piece in spare(parts, [pair.source for pair in self.pairs]):
            part = parts[piece.part]
            # Frameworks differ in the tables and buffers that they keep among their weights.
            if part.can_train or part.statistic or piece != Piece(piece.part):
                needed.append(piece.text(parts))
            elif part.purpose == "state":
                state.append(piece.text(parts))
        if needed:
            sections.append(f"Only the saved model has these:\n{listed(needed)}")
        if sections:
            raise MismatchError("\n\n".join([problem, *sections]))
        if more:
            warn(
                f"the model in {self.name} lacked these, so they stay as they are:\n{listed(more)}"
            )
        if state:
            warn(f"the base has no place for this state in {self.name}:\n{listed(state)}")

    def in_base(self, i: int) -> list[LazyArray]:
        """The base's values as record `i` stores them: several, if only the record has a tie."""
        if not (conversions := self._from_base.get(i)):
            return []
        assembly, found = Assembly(self.base.arrays, self.parts), []
        for ways in alternatives(conversions):
            dtype, *others = {self.base.parts[x.source.part].dtype for x in ways}
            found.append(assembly.array(i, ways, dtype="float64" if others else dtype))
        return found

    def differing(
        self, may_differ: Mapping[int, Region], advance: Advance, ignored: Container[int] = ()
    ) -> list[str]:
        """The arrays and layers whose frozen values are not the base's, outside `may_differ`."""
        base = self.base.parts
        excuses = Assembly(
            Arrays(base, lambda j: mask_of(may_differ.get(j), base[j].shape)), self.parts
        )
        found = []
        for i, record in enumerate(self.records):
            if not any(record.digests) or i not in self._from_base or i in ignored:
                continue
            if all(x.source.lies_in(may_differ, base) for x in self._from_base[i]):
                continue
            ways = alternatives(self._from_base[i])
            for array, conversions in zip(self.in_base(i), ways, strict=True):
                known = self._before_rounding(conversions)
                digests = manifest.digests(record.part, record.form, record.saved, array, known)
                axis, tiles = record.part.stack, manifest.digested_tiles(record.part)
                for tile, ours, theirs in zip(tiles, digests, record.digests, strict=True):
                    if ours == theirs:
                        continue
                    excused = excuses.array(i, conversions, dtype=bool).read(tile)
                    if not (excused | mask_of(record.saved, array.shape).read(tile)).all():
                        layers = () if axis is None else (Layer(axis, tile[axis].start),)
                        found.append(Piece(i, layers).text(self.parts))
                advance(array.nbytes)
        return found

    def _before_rounding(self, conversions: Sequence[Conversion]) -> dict[int, str]:
        """The digests that the base's 8-bit matrices carry, by the layer of the record they fill.

        Where the two are cut up differently, they are of other elements, and so cannot match.
        """
        found = {}
        for part in {x.source.part for x in conversions} & set(self.rounded):
            carried = carried_digests(self.rounded[part])
            for pieces in ((x.target, x.source) for x in conversions if x.source.part == part):
                ours, theirs = (x.layers[0].position if x.layers else 0 for x in pieces)
                if not any(x.layers for x in pieces):
                    found |= carried
                elif theirs in carried:
                    found[ours] = carried[theirs]
        return found


class Delta:
    """What one file changes in a base."""

    def __init__(
        self,
        file: Path,
        base: Model,
        rename: Renames | None,
        layouts: Mapping[str, Declared] | None,
        is_backwards: bool,
    ) -> None:
        self.file = file
        records, self._saved = manifest.load(file)
        self.pairing = pairing = Pairing(str(file), records, base, rename, layouts, is_backwards)
        pairing.require_fit(
            f"{file} (the source) was saved from a model that does not fit this base (the target). "
            "The base needs the same layers and statistics; rename= lines up other names.",
            may_have_more=is_backwards,
        )
        self.changes = self._reaching([record.saved for record in records])
        self.adapts = self._reaching([manifest.touched(None, x.adapters) for x in records])
        self._values: dict[int, LazyArray] = {}
        self._masks = Arrays(
            pairing.parts, lambda i: mask_of(records[i].saved, records[i].part.shape)
        )

    def applied(self, j: int, before: LazyArray) -> LazyArray:
        """Part `j` of the base, which has the values `before`, with what was saved of it."""
        conversions, base = self.changes[j], self.pairing.base.parts
        source = Arrays(self.pairing.parts, self._value)
        is_whole = all((region := self._region(x)) and region.whole for x in conversions)
        if is_whole and not self._gaps(j):
            return Assembly(source, base).array(j, conversions)
        return Assembly(source, base, self._masks).array(j, conversions, before)

    def merged(self, j: int, before: LazyArray) -> LazyArray:
        """Part `j` of the base, which has the values `before`, with the adapters added."""

        def update(i: int) -> LazyArray | None:
            adapters = self.pairing.records[i].adapters
            return adapters and update_of(self.factors(i), adapters.matrix)

        zero = np.zeros((), jnp.promote_types(before.dtype, jnp.float32))
        return with_update(before, self.crossed(j, update, zero), before.dtype)

    def factors(self, i: int) -> list[Factors]:
        """Those of record `i`, as `LazyArray`s."""
        record = self.pairing.records[i]
        return [
            Factors(x, *(self._saved[record.factor_name(name)] for name in x.names))
            for x in (record.adapters.each if record.adapters else ())
        ]

    def crossed(self, j: int, get: Callable[[int], LazyArray | None], blank: Any) -> LazyArray:
        """What adapted part `j` would be if the records had these values, and else `blank`."""
        parts, base = self.pairing.parts, self.pairing.base.parts

        def filled(part: ModelArray) -> LazyArray:
            return in_memory(np.broadcast_to(blank, part.shape))

        source = Arrays(parts, lambda i: get(i) or filled(parts[i]))
        return Assembly(source, base).array(j, self.adapts[j], filled(base[j]), dtype=blank.dtype)

    def mask(self, j: int) -> LazyArray:
        """Which elements of the base's part `j` it sets or adapts."""
        records, base = self.pairing.records, self.pairing.base.parts
        conversions = self.changes.get(j) or self.adapts[j]
        regions = {
            i: manifest.touched(records[i].saved, records[i].adapters)
            for i in {x.source.part for x in conversions}
        }
        masks = Arrays(self.pairing.parts, lambda i: mask_of(regions[i], records[i].part.shape))
        own = alternatives([x for x in conversions if regions[x.source.part]])[0]
        return Assembly(masks, base).array(j, own, mask_of(None, base[j].shape), dtype=bool)

    def rounded(self) -> Iterator[str]:
        """The arrays that the base holds less precisely than the file."""
        for j, conversions in self.changes.items():
            ours = self.pairing.base.parts[j]
            dtypes = {
                self.pairing.parts[x.source.part].dtype for x in conversions if self._region(x)
            }
            if jnp.issubdtype(ours.dtype, jnp.floating) and any(
                jnp.finfo(ours.dtype).nmant < min(jnp.finfo(dtype).nmant, 23) for dtype in dtypes
            ):
                yield str(ours)

    def _gaps(self, j: int) -> list[Piece]:
        pieces = [x.target._replace(part=0) for x in self.changes[j]]
        return unpaired([self.pairing.base.parts[j]], pieces)

    def _reaching(self, regions: Sequence[Region | None]) -> dict[int, list[Conversion]]:
        """All the conversions of each part of the base that gets some of the records' `regions`."""

        def reaches(piece: Piece) -> bool:
            if (region := regions[piece.part]) is None or region.whole:
                return region is not None
            return overlap(piece.region(self.pairing.parts), region) is not None

        conversions = self.pairing.conversions
        reached = {x.target.part for x in conversions if reaches(x.source)}
        return by_target([x for x in conversions if x.target.part in reached])

    def _region(self, conversion: Conversion) -> Region | None:
        return self.pairing.records[conversion.source.part].saved

    def _value(self, i: int) -> LazyArray:
        """Record `i`, with zeros where it was not saved."""
        if i not in self._values:
            record = self.pairing.records[i]
            if record.saved is None:
                return mask_of(None, record.part.shape)
            self._values[i] = put(record.saved, self._saved[record.name], None, record.part.stack)
        return self._values[i]


def _shapes(parts: Sequence[ModelArray]) -> Model:
    """The parameters of the saved model, each under the name that its tensor would have."""
    trainable = (part for part in parts if part.can_train)
    shapes = {dotted(x.names[0]): jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in trainable}
    return Model(shapes, None, "file")


def _declared(
    parts: Sequence[ModelArray], layouts: Mapping[str, Declared] | None
) -> dict[int, Declared]:
    if not layouts:
        return {}
    outline = _shapes(parts).outline
    chosen = choose_layouts(outline, layouts, "the saved model")
    by_name = {outline.view.leaves[leaf].address: word for leaf, word in chosen.items()}
    return {i: by_name[part.names[0]] for i, part in enumerate(parts) if part.names[0] in by_name}


def _with_stacks(parts: Sequence[ModelArray]) -> list[ModelArray]:
    """A file has the axis of each array's layers. Where their numbers go follows from its paths."""
    if all(part.stack is None for part in parts):
        return list(parts)
    outline = _shapes(parts).outline
    found = []
    for part in parts:
        stacks = stacks_of(outline, part.path, part.shape)
        is_recorded = bool(stacks) and stacks[0].axis == part.stack
        found.append(part._replace(stacks=stacks if is_recorded else ()))
    return found
