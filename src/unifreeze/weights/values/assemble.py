"""One array of the target, put together from the source's pieces whenever a tile is read."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from unifreeze.errors import SpecError
from unifreeze.regions.grid import as_mask
from unifreeze.regions.intervals import Layer, positions
from unifreeze.regions.region import Region
from unifreeze.weights.conversions import Conversion
from unifreeze.weights.model import Arrays, ModelArray
from unifreeze.weights.moves import Move
from unifreeze.weights.pairing.pieces import Piece
from unifreeze.weights.values.tiles import (
    CHUNK_BYTES,
    LazyArray,
    Tile,
    chunks,
    filled_by,
    narrowed,
    shape_of,
    spaced,
    whole,
    within,
)

_Step = tuple[Move, Tile, Tile]
"""A move, and its tiles in the source's piece and in the target's."""


def by_target(conversions: Sequence[Conversion]) -> dict[int, list[Conversion]]:
    """In the source's order, so that a stack that must be loaded whole is loaded once."""
    found: dict[int, list[Conversion]] = defaultdict(list)
    for conversion in sorted(conversions, key=lambda conversion: conversion.source.part):
        found[conversion.target.part].append(conversion)
    return dict(found)


def alternatives(conversions: Sequence[Conversion]) -> list[list[Conversion]]:
    """Ways to fill one array that should all agree. There are several if a piece is tied."""
    by_piece: dict[Piece, list[Conversion]] = defaultdict(list)
    for conversion in conversions:
        by_piece[conversion.target].append(conversion)
    count = max(map(len, by_piece.values()), default=1)
    return [[found[min(k, len(found) - 1)] for found in by_piece.values()] for k in range(count)]


@dataclass(frozen=True)
class Assembly:
    """Fills arrays of the target from those of the source."""

    source: Arrays
    target: Sequence[ModelArray]
    masks: Arrays | None = None
    """Which elements of the source count. The target keeps its own in place of the others."""

    def array(
        self,
        j: int,
        conversions: Sequence[Conversion],
        own: LazyArray | None = None,
        kept: Region | None = None,
        dtype: Any = None,
    ) -> LazyArray:
        """Part `j`. It has its `own` values in the region `kept`, and wherever nothing lands."""
        part = self.target[j]
        dtype = jnp.dtype(dtype or part.dtype)
        first, *others = (
            _Filler(self, part, dtype, found, own, kept) for found in alternatives(conversions)
        )
        free = set(range(len(part.shape)))
        for conversion in conversions:
            free &= _free_axes(conversion, self.target)

        def load_into(tile: Tile, buffer: np.ndarray) -> None:
            first.load_into(tile, buffer)
            for other in others:
                if not _same_bits(buffer, other.load(tile)):
                    raise _untied(self.source.parts, part, first.conversions, other.conversions)

        if others:
            return filled_by(load_into, part.shape, dtype, free)
        return LazyArray(part.shape, dtype, first.load, free, is_fresh=True, load_into=load_into)


@dataclass
class _Filler:
    assembly: Assembly
    part: ModelArray
    dtype: np.dtype
    conversions: list[Conversion]
    own: LazyArray | None
    kept: Region | None
    _by_layer: dict[Layer | None, list[Conversion]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for conversion in self.conversions:
            outermost = next(iter(conversion.target.layers), None)
            self._by_layer.setdefault(outermost, []).append(conversion)

    def load(self, tile: Tile) -> np.ndarray:
        if (values := self._as_it_is(tile)) is None:
            self.load_into(tile, values := np.empty(shape_of(tile), self.dtype))
        return values

    def load_into(self, tile: Tile, buffer: np.ndarray) -> None:
        if self.own is not None:
            self.own.read_into(tile, buffer)
        for conversion in self._touching(tile) if buffer.size else ():
            for inside, values, mask in self._values(conversion, tile):
                outer, layer, outputs = _located(conversion.target, self.assembly.target, inside)
                place = buffer[(*within(outer, tile), ...)][layer]
                values = _cast(values, self.dtype, self.part)
                place[outputs] = values if mask is None else np.where(mask, values, place[outputs])
        if self.kept is not None and self.own is not None:
            np.copyto(buffer, self.own.read(tile), where=as_mask(self.kept)[tile])

    def _as_it_is(self, tile: Tile) -> np.ndarray | None:
        """The source's own memory, if it is new and holds the whole array in the right order."""
        if len(self.conversions) != 1 or self.own is not None or self.assembly.masks:
            return None
        [(sources, target, move, action)] = self.conversions
        if not (isinstance(move, Move) and move.is_in_order) or action != "copied":
            return None
        if sources[0] != Piece(sources[0].part) or target != Piece(target.part):
            return None
        array = self._source(sources[0], move)
        if tile != whole(self.part.shape) or array.dtype != self.dtype:
            return None
        if array.free_axes and not array.is_fresh and array.nbytes > CHUNK_BYTES:
            return None  # From a device, it would be on the host twice.
        return array.take().reshape(self.part.shape)

    def _touching(self, tile: Tile) -> Iterator[Conversion]:
        yield from self._by_layer.get(None, ())
        if outermost := next(filter(None, self._by_layer), None):
            axis = outermost.axis
            for position in range(tile[axis].start, tile[axis].stop):
                for found in self._by_layer.get(Layer(axis, position), ()):
                    if all(tile[a].start <= n < tile[a].stop for a, n in found.target.layers):
                        yield found

    def _source(self, piece: Piece, how: object) -> LazyArray:
        source = self.assembly.source
        is_alike = source.parts[piece.part].statistic == self.part.statistic
        is_raw = is_alike or not (isinstance(how, Move) and self.part.statistic)
        return source.get(piece.part) if is_raw else source.statistic(piece.part)

    def _values(
        self, conversion: Conversion, tile: Tile
    ) -> Iterator[tuple[Tile, np.ndarray, np.ndarray | None]]:
        """Tiles of the conversion's piece, with their values and which of those count."""
        (sources, target, how, _), masks = conversion, self.assembly.masks
        parts = self.assembly.source.parts
        if not isinstance(how, Move):
            arrays = (_read(self._source(x, how), x, parts, whole(x.shape(parts))) for x in sources)
            shape = target.shape(self.assembly.target)
            text = target.text(self.assembly.target)
            yield whole(shape), _computed(conversion, list(arrays), shape, text, self.dtype), None
            return
        array = self._source(sources[0], how)
        axes = target.axes(self.assembly.target)
        cut = target.outputs.axes[0] if target.outputs else None
        wanted = [None if axis == cut else tile[axis] for axis in axes]
        for move, ours, theirs in _steps(how, wanted, array.dtype.itemsize):
            mask = masks and _read(masks.get(sources[0].part), sources[0], parts, ours)
            if mask is None or mask.any():
                mask = None if mask is None or mask.all() else move.forward(mask)
                values = _read(array, sources[0], parts, ours)
                yield theirs, move.forward(values if move.is_in_order else spaced(values)), mask


def _free_axes(conversion: Conversion, parts: Sequence[ModelArray]) -> set[int]:
    """The axes of the target along which a tile takes no more than a tile of the source."""
    piece, move = conversion.target, conversion.how
    free = {layer.axis for layer in piece.layers}
    if isinstance(move, Move):
        led = {theirs for _, _, theirs in move.leading()}
        for k, (axis, factors) in enumerate(zip(piece.axes(parts), move.joined, strict=True)):
            if not factors or (len(factors) == 1 and k in led):
                free.add(axis)
    return free.difference(piece.outputs.axes if piece.outputs else ())


def _steps(move: Move, wanted: Sequence[slice | None], itemsize: int) -> Iterator[_Step]:
    """The part of `move` that fills the `wanted` tile of its result, in chunks."""
    step = move, whole(move.source_shape), whole(move.shape)
    if any(part and part.start >= length for part, length in zip(wanted, move.shape, strict=True)):
        return  # The tile lies where the target has grown.
    leading = move.leading()
    for factor, ours, theirs in leading:
        if (part := wanted[theirs]) and len(move.joined[theirs]) == 1:
            step = _cut(step, factor, ours, theirs, part.start, min(part.stop, move.shape[theirs]))
    lengths = step[0].lengths
    if (longer := next((x for x in leading if lengths[x[0]] > 1), None)) is None:
        yield step
        return
    for chunk in chunks(whole(lengths), longer[0], itemsize):
        yield _cut(step, *longer, chunk[longer[0]].start, chunk[longer[0]].stop)


def _cut(step: _Step, factor: int, ours: int, theirs: int, start: int, stop: int) -> _Step:
    """`step` for these positions of a factor that leads the axes `ours` and `theirs`."""
    move, source, target = step
    if stop - start == (length := move.lengths[factor]):
        return step

    def part(tile: Tile, axis: int) -> Tile:
        first, inner = tile[axis].start, shape_of(tile)[axis] // length
        return narrowed(tile, axis, first + start * inner, first + stop * inner)

    return move.shortened(ours, stop - start), part(source, ours), part(target, theirs)


def _located(
    piece: Piece, parts: Sequence[ModelArray], inside: Tile
) -> tuple[Tile, tuple[Any, ...], tuple[Any, ...]]:
    """For a tile of a piece, one of its array that holds it, and two indexes to take in turn."""
    shape, axes = parts[piece.part].shape, piece.axes(parts)
    tile, layer = list(whole(shape)), list[Any]([slice(None)] * len(shape))
    outputs: tuple[Any, ...] = (...,)
    for axis, position in piece.layers:
        tile[axis], layer[axis] = slice(position, position + 1), 0
    for k, (axis, part) in enumerate(zip(axes, inside, strict=True)):
        if not (piece.outputs and axis == piece.outputs.axes[0]):
            tile[axis] = part
            continue
        picked = positions(piece.outputs.runs)[part]
        first, *inner = np.unravel_index(picked, [shape[a] for a in piece.outputs.axes])
        tile[axis] = slice(int(first[0]), int(first[-1]) + 1)
        if inner or len(first) < first[-1] + 1 - first[0]:
            outputs = (*[slice(None)] * k, first - first[0], *inner)
    return tuple(tile), (*layer, ...), outputs


def _read(array: LazyArray, piece: Piece, parts: Sequence[ModelArray], inside: Tile) -> np.ndarray:
    tile, layer, outputs = _located(piece, parts, inside)
    return array.read(tile)[layer][outputs]


def _computed(
    conversion: Conversion,
    sources: list[np.ndarray],
    shape: tuple[int, ...],
    text: str,
    dtype: np.dtype,
) -> np.ndarray:
    function = conversion.how
    assert not isinstance(function, Move)
    if conversion.action != "converted":
        return function(*sources)
    given = " and ".join(f"{array.dtype}{list(array.shape)}" for array in sources)
    try:
        values = np.asarray(function(*map(np.array, sources)))  # It may change its arguments.
    except Exception as error:
        error.add_note(f"This is convert's function for '{text}', which was given {given}.")
        raise
    is_float = functools.partial(jnp.issubdtype, arg2=jnp.inexact)
    if (
        values.shape != shape
        or values.dtype.kind in "OSU"
        or is_float(values.dtype) > is_float(dtype)
    ):
        raise SpecError(
            f"convert: '{text}' is {dtype}{list(shape)}, but its function made "
            f"{values.dtype}{list(values.shape)} of {given}. It takes the arrays as they are "
            "stored, and gives the result as it is stored, with nothing transposed."
        )
    return values


def _cast(values: np.ndarray, dtype: np.dtype, part: ModelArray) -> np.ndarray:
    """Rounding is what a narrower dtype asks for; overflow is not."""
    if values.dtype == dtype:
        return values
    if np.iscomplexobj(values) and dtype.kind != "c":
        raise SpecError(f"'{part}' is {dtype}, but the source is complex")
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
        if not jnp.issubdtype(dtype, jnp.inexact):
            lost = result != values
        elif (is_finite := np.isfinite(result)).all():
            return result
        else:
            lost = np.isfinite(values) & ~is_finite
    if lost.any():
        raise SpecError(f"'{part}' is {dtype}, which cannot hold the source's {values[lost][0]}")
    return result


def _same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    ours, theirs = (x.reshape(math.prod(x.shape)).view(np.uint8) for x in (first, second))
    return all(np.array_equal(ours[x], theirs[x]) for x in chunks(whole(ours.shape), 0, 1))


def _untied(
    source: Sequence[ModelArray],
    part: ModelArray,
    first: Sequence[Conversion],
    second: Sequence[Conversion],
) -> SpecError:
    a, b = next((a, b) for a, b in zip(first, second, strict=True) if a is not b)
    return SpecError(
        f"'{part}' is tied in the target, but '{source[a.source.part]}' and "
        f"'{source[b.source.part]}' differ in the source. Leave one of them out."
    )
