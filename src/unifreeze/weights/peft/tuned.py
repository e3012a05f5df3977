"""The halves of a partition, opened as a model whose arrays can be paired with another's."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from unifreeze.errors import MismatchError, SpecError
from unifreeze.planning.adapters import Adapter, Adapters
from unifreeze.planning.eight_bits import EightBits
from unifreeze.planning.halves import Halves, Pair, are_halves
from unifreeze.regions.grid import overlap
from unifreeze.regions.intervals import positions
from unifreeze.regions.region import Region
from unifreeze.weights.conversions import Allowed, Conversion, find_conversions
from unifreeze.weights.model import Arrays, Model, ModelArray
from unifreeze.weights.options import Declared
from unifreeze.weights.pairing import pieces
from unifreeze.weights.pairing.align import align
from unifreeze.weights.rename import Renames
from unifreeze.weights.select import choose_layouts
from unifreeze.weights.values.devices import read_whole
from unifreeze.weights.values.tiles import in_memory

Position = tuple[int, ...]
"""Where one matrix is on the axes of its array that count layers and experts."""


class Tuned:
    """`pairs[i]` is what the halves hold of `parts[i]`."""

    def __init__(
        self, halves: Any, layouts: Mapping[str, Declared] | None, backend: str | None
    ) -> None:
        if not are_halves(halves):
            raise SpecError(
                "pass the tuple (trainable, frozen) that partition gives for a spec with 'lora'. "
                "In a combined model the adapters are merged already: for that, use export."
            )
        self._halves = Halves(*halves)
        shapes = [_new_shape(pair.shape()) for pair in self._halves.pairs]
        self.model = Model(self._halves.rebuild(shapes), backend, "model")
        places = {id(shape): k for k, shape in enumerate(shapes)}
        self._places = [places[id(value)] for value in self.model.values]
        self.parts, self.pairs = self.model.parts, [self._halves.pairs[k] for k in self._places]
        self.adapters: dict[int, Adapters] = {
            i: pair.rest.adapters for i, pair in enumerate(self.pairs) if pair.is_adapted
        }
        if not self.adapters:
            raise SpecError(
                "these halves have no adapters, and a PEFT folder needs one. Make them with a "
                "spec that has 'lora', or use export and transfer for whole weights."
            )
        self.direct = {i: x for i in range(len(self.parts)) if (x := self._direct_region(i))}
        """The elements that train without an adapter."""
        self.arrays = Arrays(self.parts, functools.lru_cache(1)(lambda i: in_memory(self._read(i))))
        """Without their adapters, and with no master copy rounded."""
        self.factor = functools.cache(lambda i, name: self.read(i, self.pairs[i].trained[name]))
        self._declared = self.model.by_part(choose_layouts(self.model.outline, layouts, "halves"))

    def paired(self, theirs: Sequence[ModelArray], rename: Renames | None) -> list[pieces.Pair]:
        """As `transfer` would pair them, less random state and the counters of statistics."""
        found = align(theirs, self.parts, rename, lambda x: self._declared.get(x.target.part))
        return [
            pair
            for pair in found
            if is_data(theirs[pair.source.part]) and is_data(self.parts[pair.target.part])
        ]

    def conversions(
        self, pairs: Sequence[pieces.Pair], theirs: Sequence[ModelArray], needed: set[int]
    ) -> list[Conversion]:
        """How the `needed` ones of `theirs` become ours. The other pairs serve as evidence."""

        def of(pairs: Sequence[pieces.Pair]) -> tuple[list[Conversion], list[str]]:
            return find_conversions(
                pairs, theirs, self.parts, self._declared, Allowed(), lambda _: ""
            )

        wanted = [pair for pair in pairs if pair.source.part in needed]
        found, problems = of(pairs)
        found = [x for x in found if x.source.part in needed]
        if len(found) < len(wanted):
            start = "PEFT's model (the source) does not fit the halves (the target)."
            raise MismatchError("\n\n".join([start, *(of(wanted)[1] or problems)]))
        return found

    def is_table(self, piece: pieces.Piece) -> bool:
        return self.parts[piece.part].layout.category == "table"

    def trains_directly(self, piece: pieces.Piece) -> bool:
        region = self.direct.get(piece.part)
        return region is not None and bool(overlap(region, piece.region(self.parts)))

    def has_adapter(self, piece: pieces.Piece) -> bool:
        each = self.adapters[piece.part].each if piece.part in self.adapters else ()
        return any(overlap(adapter.region, piece.region(self.parts)) for adapter in each)

    def adapted(self, i: int) -> dict[Position, tuple[Adapter, Position]]:
        """Each matrix of part `i` that has an adapter, and where it is in that one's factors."""
        found, axes = {}, self.adapters[i].matrix.layers
        for adapter in self.adapters[i].each:
            layers = [positions(adapter.region.boxes[0][axis]).tolist() for axis in axes]
            for inside in np.ndindex(*map(len, layers)):
                found[tuple(x[k] for x, k in zip(layers, inside, strict=True))] = adapter, inside
        return found

    def text(self, i: int, position: Position) -> str:
        return f"{self.parts[i]}{list(position) or ''}"

    def read(self, i: int, value: Any) -> np.ndarray:
        return np.asarray(read_whole(value, lambda: f"'{self.parts[i]}' in the halves"))

    def with_pairs(self, changed: Mapping[int, Pair]) -> tuple[Any, Any]:
        by_place = {self._places[i]: pair for i, pair in changed.items()}
        pairs = [by_place.get(k, pair) for k, pair in enumerate(self._halves.pairs)]
        return self._halves.with_pairs(pairs)

    def _direct_region(self, i: int) -> Region | None:
        pair = self.pairs[i].without_adapters()
        return None if pair.trained is None else pair.region or Region.all(self.parts[i].shape)

    def _read(self, i: int) -> np.ndarray:
        pair = self.pairs[i].without_adapters()
        if pair.base is None:
            return self.read(i, pair.trained)
        base = self.read(i, pair.base.widened() if isinstance(pair.base, EightBits) else pair.base)
        return pair.region.put_on_host(base, self.read(i, pair.trained)) if pair.region else base


def is_data(part: ModelArray) -> bool:
    """Whether it is neither random state nor the bookkeeping beside a running statistic."""
    return part.purpose != "transient" and (part.statistic is None or part.statistic.usable)


def _new_shape(value: Any) -> Any:
    """Each array gets an object of its own, by which it is known again in the opened model."""
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if is_array else value
