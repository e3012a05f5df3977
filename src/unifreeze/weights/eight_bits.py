"""Matrices in 8 bits, with the digests by which a saved file names them as they were before."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from unifreeze.backends.layouts import weight_layouts
from unifreeze.planning.eight_bits import EightBits, in_eight_bits, rounded
from unifreeze.planning.matrices import Axes
from unifreeze.planning.plan import Plan
from unifreeze.regions.grid import as_mask
from unifreeze.regions.region import Region
from unifreeze.view.outline import Outline
from unifreeze.weights import manifest
from unifreeze.weights.model import part_at
from unifreeze.weights.values.devices import (
    has_values,
    lazily,
    placed_by_layer,
    placed_like,
    read_whole,
)
from unifreeze.weights.values.progress import Advance
from unifreeze.weights.values.tiles import (
    LazyArray,
    Surplus,
    Tile,
    chunks,
    each_layer,
    filled_by,
    in_chunks,
    in_memory,
    whole,
    within,
)

NO_DIGESTS = (
    "partition rounded them to 8 bits under jit, or across several processes, where it cannot take "
    "the digests of their values. Call it outside jit, or give it shapes and fill its halves with "
    "transfer."
)


class Rounder:
    """Stores the matrices of one plan in 8 bits."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._outline = plan, Outline(plan.view)
        self._layouts = weight_layouts(self._outline)

    def stored(self, i: int, array: Any, shared: Axes) -> EightBits:
        """Leaf `i`, with one scale along the `shared` axes."""
        plan = self._plan
        part = manifest.as_declared(part_at(self._outline, i, self._layouts[i]), plan, i)
        hashing = manifest.hashing_of(part, manifest.recordable(part))
        bits = in_eight_bits(array, shared, hashing)
        if not has_values(array) or not _is_at_hand(bits.values):
            return bits
        values = lazily(array, part.__str__, part.dtype, part.stack, Surplus())
        trained = plan.direct[i]
        found = manifest.hashed(hashing, values, trained and as_mask(trained))
        return replace(bits, digests=placed_like(_packed(found), bits.digests))


def rounded_like(
    array: LazyArray, like: EightBits, trained: Region | None, advance: Advance
) -> EightBits:
    """What `Rounder` would make of `array`, of which only one layer is read at a time."""
    shared = tuple(axis for axis, length in enumerate(like.scale.shape) if length == 1)
    stack = None if like.hashing.stack in shared else like.hashing.stack
    scale, found = np.empty(like.scale.shape, np.float32), []

    def round_into(layer: Tile, out: np.ndarray) -> None:
        values, scales = array.read(layer), scale[_of_scale(layer, scale)]
        found.extend(
            manifest.hashed(like.hashing, in_memory(values), trained and as_mask(trained)[layer])
        )
        axis = next((axis for axis, length in enumerate(scales.shape) if length > 1), None)
        everything = whole(values.shape)
        for chunk in [everything] if axis is None else chunks(everything, axis, scale.itemsize):
            out[chunk], scales[_of_scale(chunk, scales)] = rounded(values[chunk], shared)
        advance(values.nbytes)

    def load_into(tile: Tile, out: np.ndarray) -> None:
        for layer in each_layer(tile, stack):
            round_into(layer, out[within(layer, tile)])

    steps = filled_by(load_into, array.shape, np.dtype(np.int8), [] if stack is None else [stack])
    values = placed_by_layer(steps, like.values, stack, lambda _: None)
    digests = placed_like(_packed(found), like.digests)
    return replace(like, values=values, scale=placed_like(scale, like.scale), digests=digests)


def widened(bits: EightBits, values: LazyArray, scale: LazyArray) -> LazyArray:
    """The array that `bits` stands for, given its two arrays."""
    read_scale = functools.cache(scale.read)

    def load(tile: Tile) -> np.ndarray:
        scales = read_scale()
        return (values.read(tile) * scales[_of_scale(tile, scales)]).astype(bits.dtype)

    return in_chunks(load, bits.shape, bits.dtype, values.free_axes)


def carried_digests(bits: EightBits) -> dict[int, str]:
    """By layer. There are none if the array could not be read when it was rounded."""
    words = read_whole(bits.digests, lambda: "a matrix in 8 bits").astype(">u4")
    return {k: pair.tobytes().hex() for k, pair in enumerate(words) if pair.any()}


def _is_at_hand(array: jax.Array) -> bool:
    return not isinstance(array, Tracer) and array.is_fully_addressable


def _packed(digests: Iterable[str | None]) -> np.ndarray:
    words = b"".join(bytes.fromhex(digest) if digest else bytes(8) for digest in digests)
    return np.frombuffer(words, ">u4").astype(np.uint32).reshape(-1, 2)


def _of_scale(tile: Tile, scale: np.ndarray) -> Tile:
    pairs = zip(tile, scale.shape, strict=True)
    return tuple(slice(0, 1) if length == 1 else part for part, length in pairs)
