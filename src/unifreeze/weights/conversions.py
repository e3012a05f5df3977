"""Turning the source's array into the target's: its order of axes, its shape and its dtype."""

import contextlib
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from unifreeze.backends.layouts import (
    Arrangement,
    Doubt,
    Shape,
    arrangements,
    is_layer_and_dict,
    with_merged_heads,
)
from unifreeze.weights.align import ArrayOrLayer, Pair
from unifreeze.weights.model import ModelArray


class Conversion(NamedTuple):
    source: ArrayOrLayer
    target: ArrayOrLayer
    arrangements: tuple[Arrangement, Arrangement]
    shapes: tuple[Shape, Shape]
    """The source's shape in the common order, before and after it gets the target's rank."""
    grows: bool = False

    def forward(self, array: np.ndarray) -> np.ndarray:
        ours, theirs = self.arrangements
        return _stored(common(array, ours).reshape(self.shapes[1]), theirs)

    def backward(self, array: np.ndarray) -> np.ndarray:
        ours, theirs = self.arrangements
        return _stored(common(array, theirs).reshape(self.shapes[0]), ours)


def common(array: np.ndarray, arrangement: Arrangement) -> np.ndarray:
    return _flip(np.transpose(array, arrangement.axes), arrangement)


def _stored(array: np.ndarray, arrangement: Arrangement) -> np.ndarray:
    return _flip(array, arrangement).transpose(tuple(np.argsort(arrangement.axes)))


def _flip(array: np.ndarray, arrangement: Arrangement) -> np.ndarray:
    return np.flip(array, arrangement.flipped) if arrangement.flipped else array


def constant(source: ModelArray, target: ModelArray) -> int | None:
    """What fills the bookkeeping of statistics that come from another framework."""
    ours, theirs = source.statistic, target.statistic
    return theirs.constant if theirs and theirs != ours else None


def find_conversions(
    pairs: Sequence[Pair],
    source: Sequence[ModelArray],
    target: Sequence[ModelArray],
    layouts: Mapping[int, str],
    growing: Container[int] | None,
) -> tuple[list[Conversion], dict[str, list[str]]]:
    """The pairs that fit, and the target paths of the others by what is wrong with them.

    `growing` is `None` where the user has no `grow` or `reset` to turn to.
    """
    conversions, problems = [], {}
    are_alike = "transposed" not in layouts.values()
    for pair in pairs:
        j = pair.target.part
        try:
            if not are_alike and j not in layouts:
                _check_square(source[pair.source.part], target[j])
            grow = None if growing is None else j in growing
            conversions.append(_conversion(pair, source, target, layouts.get(j), grow))
        except Doubt as doubt:
            problem = f"it fits either way round, and {doubt} in layouts={{selector: ...}}"
            problems.setdefault(problem, []).append(str(target[j]))
        except _Misfit as misfit:
            problems.setdefault(str(misfit), []).append(str(target[j]))
    return conversions, problems


def _check_square(a: ModelArray, b: ModelArray) -> None:
    """Where other matrices are transposed, a square one that may be like them needs a word too."""
    may_differ = a.layout.order != b.layout.order or any(x.layout.may_be_reversed for x in (a, b))
    if is_layer_and_dict(a.layout, b.layout) and may_differ and a.shape == a.shape[::-1]:
        raise Doubt("other matrices are transposed. Say 'same' or 'transposed'")


class _Misfit(Exception):
    pass


def _conversion(
    pair: Pair,
    source: Sequence[ModelArray],
    target: Sequence[ModelArray],
    declared: str | None,
    grow: bool | None,
) -> Conversion:
    a, b = source[pair.source.part], target[pair.target.part]
    shapes = pair.source.shape(source), pair.target.shape(target)
    try:
        return _fitted(pair, a, b, shapes, declared, grow)
    except _Misfit:
        # A layer's spare axes need not lead: (out, layers, in) fits (in, layers, out).
        if any(0 < len(x.layout.axes) < len(s) for x, s in zip((a, b), shapes, strict=True)):
            a, b = (x._replace(layout=x.layout._replace(axes=())) for x in (a, b))
            with contextlib.suppress(_Misfit, Doubt):
                return _fitted(pair, a, b, shapes, declared, None)
        raise


def _fitted(
    pair: Pair,
    a: ModelArray,
    b: ModelArray,
    shapes: tuple[Shape, Shape],
    declared: str | None,
    grow: bool | None,
) -> Conversion:
    if b.purpose == "transient" or constant(a, b) is not None:
        return Conversion(*pair, (Arrangement(()), Arrangement(())), ((), ()))
    if a.dtype.startswith("key") or _is_float(a) != _is_float(b):
        raise _Misfit(f"the source holds {a.dtype}, and the target {b.dtype}")
    whole = not (pair.source.layer or pair.target.layer)
    stacked = whole and 0 in (a.stack, b.stack) and min(map(len, shapes)) > 2
    stacked = stacked and (shapes[0][0] == shapes[1][0] or (a.stack == b.stack and grow is True))
    arranged = arrangements((a.layout, b.layout), shapes, int(stacked), declared)
    have, want = (
        tuple(shape[i] for i in x.axes) for shape, x in zip(shapes, arranged, strict=True)
    )
    finer = a.layout if len(have) > len(want) else b.layout
    has_heads = finer.layer != "conv" and finer.order != "out_in" and finer.category != "unknown"
    if _squeezed(have) == _squeezed(want) or (
        has_heads and (have in with_merged_heads(want) or want in with_merged_heads(have))
    ):
        return Conversion(*pair, arranged, (have, want))
    padded = _with_ones_of(have, want)
    smaller = padded is not None and all(n <= m for n, m in zip(padded, want, strict=True))
    if smaller and grow and padded is not None:
        return Conversion(*pair, arranged, (have, padded), grows=True)
    problem = f"the source has {shapes[0]}, and the target {shapes[1]}"
    if len(have) == len(want):
        stored = tuple(have[i] for i in np.argsort(arranged[1].axes))
        if stored != shapes[0]:
            problem += f"; in the target's layout the source is {stored}"
    if len(have) > 1 and sorted(have) == sorted(want):
        hint = "'same' or 'transposed' in layouts="
        if len(have) > 2 + stacked and a.layout.category == b.layout.category == "matrix":
            hint += ", or 'conv_transpose' or 'conv_transpose_kernel' for a transposed convolution"
        raise _Misfit(
            f"{problem}. If only the order differs, say {hint}; "
            "for any other order, transpose it in the source"
        )
    advice = "grow= or reset=" if smaller else "reset="
    raise _Misfit(problem if grow is None else f"{problem}. Name it in {advice}")


def _is_float(part: ModelArray) -> bool:
    return bool(jnp.issubdtype(jnp.dtype(part.dtype), jnp.inexact))


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _with_ones_of(shape: Shape, other: Shape) -> Shape | None:
    """`shape` with the rank of `other`, if only axes of length 1 make the difference."""
    if len(shape) == len(other):
        return shape
    if len(_squeezed(shape)) != len(_squeezed(other)):
        return None
    lengths = iter(_squeezed(shape))
    return tuple(1 if length == 1 else next(lengths) for length in other)
