"""Marks on the elements of a traced array, and how they move when the array is rearranged.

A mark is a set of bits, whose meaning is the caller's. Where in doubt, an element gets more bits.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs

Marks = Any
"""One integer for all elements, or an array of integers that broadcasts to the array's shape."""

Shape = tuple[int, ...]

_MOST_CELLS = 2**18
_MOST_REGROUPED = 512
_UNCHANGED = frozenset(
    {"convert_element_type", "copy", "device_put", "name", "optimization_barrier", "pvary"}
    | {"reduce_precision", "reshard", "sharding_constraint", "stop_gradient", "frozen_outside"}
)


def merged(marks: Marks) -> int:
    """The bits that any element has."""
    return marks if isinstance(marks, int) else functools.reduce(operator.or_, marks.flat, 0)


def merged_along(marks: Marks, axes: Iterable[int]) -> Marks:
    """For each element, the bits that it or any other has along `axes`."""
    if isinstance(marks, int):
        return marks
    for axis in axes:
        marks = np.bitwise_or.reduce(marks, axis, keepdims=True)
    return compact(marks)


def compact(marks: Marks) -> Marks:
    """The same marks, with a length of one on each axis along which they do not vary."""
    if not isinstance(marks, np.ndarray):
        return int(marks)
    marks = marks.astype(object, copy=False)
    for axis, length in enumerate(marks.shape):
        if length > 1 and (marks == (first := marks.take([0], axis))).all():
            marks = first
    return marks if marks.size > 1 else merged(marks)


def combined(parts: Sequence[Marks], how: Callable[[Any, Any], Any] = operator.or_) -> Marks:
    """The marks of arrays of one shape, joined element by element."""
    if all(isinstance(part, int) for part in parts):
        return functools.reduce(how, parts)
    return compact(functools.reduce(how, _within_limit(parts)))


def _within_limit(parts: Sequence[Marks]) -> list[np.ndarray]:
    """Marks that vary along several long axes would be as large as the array itself."""
    shape = np.broadcast_shapes(*map(np.shape, parts))
    if math.prod(shape) <= max(_MOST_CELLS, *shape, 0):
        return [np.asarray(part, object) for part in parts]
    return _within_limit([merged_along(part, [int(np.argmax(shape))]) for part in parts])


def are_equal(first: Sequence[Marks], second: Sequence[Marks]) -> bool:
    return all(map(np.array_equal, first, second))


def with_rank(marks: Marks, rank: int) -> np.ndarray:
    return np.full((1,) * rank, marks, object) if isinstance(marks, int) else marks


def reshaped(marks: Marks, old: Shape, new: Shape) -> Marks:
    """Marks stay apart along an axis that the new shape has too, and along regrouped layers."""
    if isinstance(marks, int):
        return marks
    for i, j in itertools.product(range(len(old) + 1), range(len(new) + 1)):
        is_alike = math.prod(marks.shape[i:]) == 1
        if is_alike and math.prod(old[:i]) == math.prod(new[:j]) <= _MOST_REGROUPED:
            layers = np.broadcast_to(marks, old[:i] + marks.shape[i:])
            return compact(layers.reshape(new[:j] + (1,) * (len(new) - j)))
    places = {(math.prod(new[:axis]), length): axis for axis, length in enumerate(new)}
    kept = [places.get((math.prod(old[:axis]), length)) for axis, length in enumerate(old)]
    marks = merged_along(marks, [axis for axis, place in enumerate(kept) if place is None])
    lengths = dict(zip(kept, np.shape(marks), strict=False))
    return compact(np.reshape(marks, [lengths.get(axis, 1) for axis in range(len(new))]))


def sliced(marks: Marks, axis: int, part: slice) -> Marks:
    if isinstance(marks, int) or marks.shape[axis] == 1:
        return marks
    return compact(marks[(slice(None),) * axis + (part,)])


def unstacked(marks: Marks, axis: int, position: int) -> Marks:
    marks = sliced(marks, axis, slice(position, position + 1))
    return marks if isinstance(marks, int) else marks.squeeze(axis)


def stacked(parts: Sequence[Marks], axis: int, rank: int) -> Marks:
    """The marks of an array of `rank` that has these parts along `axis`."""
    parts = [x if isinstance(x, int) else np.expand_dims(x, axis) for x in parts]
    return _concatenated(parts, [1] * len(parts), axis, rank)


def _concatenated(parts: Sequence[Marks], lengths: Sequence[int], axis: int, rank: int) -> Marks:
    if all(isinstance(part, int) for part in parts) and len(set(parts)) == 1:
        return parts[0]
    others = [other for other in range(rank) if other != axis]
    shape = [max(with_rank(part, rank).shape[i] for part in parts) for i in range(rank)]
    if sum(lengths) * math.prod(shape[i] for i in others) > _MOST_CELLS:
        parts, shape = [merged_along(part, others) for part in parts], [1] * rank
    filled = [
        np.broadcast_to(with_rank(part, rank), (*shape[:axis], length, *shape[axis + 1 :]))
        for part, length in zip(parts, lengths, strict=True)
    ]
    return compact(np.concatenate(filled, axis))


def _padded(marks: Marks, filling: int, shape: Shape, config: Any) -> Marks:
    for axis, (before, after, between) in enumerate(config):
        length = shape[axis]
        if min(before, after) < 0 or not length:
            return merged(marks) | filling
        if before or after or between:
            joined = _concatenated([marks, filling], [length, 1], axis, len(shape))
            sources = np.full(before + length + (length - 1) * between + after, length)
            sources[before : len(sources) - after : between + 1] = np.arange(length)
            is_uniform = isinstance(joined, int) or joined.shape[axis] == 1
            marks = joined if is_uniform else np.take(joined, sources, axis)
    return marks


def rearranged(eqn: JaxprEqn, args: Sequence[Marks]) -> list[Marks] | None:
    """The marks of `eqn`'s results, or `None` if it does more than move elements about."""
    name, params = jaxprs.operation(eqn), eqn.params
    if name in _UNCHANGED:
        return list(args)
    if name not in _OF_ONE_ARRAY and name not in ("concatenate", "stack", "pad"):
        return None
    shapes = [aval.shape for aval in jaxprs.types(eqn.invars)]
    if name == "concatenate":
        axis = params["dimension"]
        return [_concatenated(args, [shape[axis] for shape in shapes], axis, len(shapes[0]))]
    if name == "stack":
        return [stacked(args, params["axis"], len(shapes[0]) + 1)]
    if name == "pad":
        return [_padded(args[0], args[1], shapes[0], params["padding_config"])]
    if isinstance(args[0], int):
        return [args[0]] * len(eqn.outvars)
    return _OF_ONE_ARRAY[name](args[0], shapes[0], jaxprs.types(eqn.outvars)[0].shape, params)


def _broadcast(marks: np.ndarray, _: Shape, new: Shape, params: Any) -> list[Marks]:
    places = params["broadcast_dimensions"]
    lengths = dict(zip(places, marks.shape, strict=True))
    in_order = marks.transpose(np.argsort(places))
    return [in_order.reshape([lengths.get(axis, 1) for axis in range(len(new))])]


def _reshape(marks: np.ndarray, old: Shape, new: Shape, params: Any) -> list[Marks]:
    return [merged(marks) if params["dimensions"] else reshaped(marks, old, new)]


def _slice(marks: Marks, old: Shape, _: Shape, params: Any) -> list[Marks]:
    steps = params["strides"] or [1] * len(old)
    for axis, part in enumerate(
        map(slice, params["start_indices"], params["limit_indices"], steps)
    ):
        marks = sliced(marks, axis, part)
    return [marks]


def _split(marks: np.ndarray, _: Shape, __: Shape, params: Any) -> list[Marks]:
    stops = np.cumsum(params["sizes"])
    return [sliced(marks, params["axis"], x) for x in map(slice, stops - params["sizes"], stops)]


def _unstack(marks: np.ndarray, old: Shape, _: Shape, params: Any) -> list[Marks]:
    return [unstacked(marks, params["axis"], i) for i in range(old[params["axis"]])]


_OF_ONE_ARRAY: dict[str, Callable[[np.ndarray, Shape, Shape, Any], list[Marks]]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "rev": lambda marks, _, __, params: [np.flip(marks, params["dimensions"])],
    "slice": _slice,
    "split": _split,
    "squeeze": lambda marks, old, new, _: [reshaped(marks, old, new)],
    "transpose": lambda marks, _, __, params: [marks.transpose(params["permutation"])],
    "unstack": _unstack,
}
