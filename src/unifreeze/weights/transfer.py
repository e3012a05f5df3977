"""Copying one model's weights into another."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze.backends.flat import Params
from unifreeze.errors import MismatchError, SpecError
from unifreeze.regions.region import Region
from unifreeze.weights.account import account
from unifreeze.weights.adapters import warn_of_adapters
from unifreeze.weights.conversions import (
    Allowed,
    Conversion,
    by_functions,
    find_conversions,
)
from unifreeze.weights.files import read_checkpoint, saved_spec
from unifreeze.weights.halves import ModelOrHalves, whole_model
from unifreeze.weights.model import Model, ModelArray
from unifreeze.weights.moves import Move
from unifreeze.weights.options import Declared
from unifreeze.weights.pairing.align import align
from unifreeze.weights.pairing.pieces import Pair, Piece, spare, unpaired
from unifreeze.weights.rename import Renames
from unifreeze.weights.report import TransferReport, listed, ordered
from unifreeze.weights.select import (
    Selectors,
    choose,
    choose_functions,
    choose_layouts,
    choose_whole,
)
from unifreeze.weights.values.assemble import Assembly, by_target
from unifreeze.weights.values.devices import placed_like
from unifreeze.weights.values.progress import progress
from unifreeze.weights.values.resize import padded_with_means


def transfer(
    source: Any,
    target: Params,
    *,
    reset: Selectors | None = None,
    rename: Renames | None = None,
    grow: Selectors | None = None,
    shrink: Selectors | None = None,
    resize: Selectors | None = None,
    convert: Mapping[str, Callable[..., Any]] | None = None,
    layouts: Mapping[str, Declared] | None = None,
    backend: str | None = None,
    source_backend: str | None = None,
) -> tuple[Params, TransferReport]:
    """`target` with the weights of `source`, and a report of what went where.

    Use it to load pretrained weights, from a file or from another framework. Every array of the
    target must be filled or named in `reset`, or an error lists those that are not.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> pretrained = {"body.weight": jnp.zeros((4, 4)), "head.weight": jnp.zeros((1000, 4))}
        >>> params, report = unifreeze.transfer(pretrained, params, reset="@head")
        >>> report.copied, report.reset
        (('body.weight',), ('head.weight',))

    Args:
        source: A model of any framework, a train state, the path of a checkpoint, or the halves
            `(trainable, frozen)`, whose adapters are merged.
        target: A model, a train state or halves, which keep the factors of their adapters. Shapes
            will do where its own values are not needed.
        reset: Selectors for what keeps the target's own values.
        rename: Source paths to target paths, with `*` and `**` on both sides. Brackets take some
            outputs of a fused layer, and a layer of a stack is a dotted number.
        grow: Selectors for arrays that may be larger than the source's, which fills their start.
            The rest keeps the target's values, or is the source's mean if the target has none.
        shrink: Selectors for arrays that may be smaller than the source's, and take its start.
        resize: Selectors for position tables, whose square grid is interpolated to the new size.
        convert: Selectors to functions. Each gets the NumPy arrays that land on one array of the
            target, or on one of its layers, and gives that as it is stored.
        layouts: Selectors to how their weights are stored, where an error asks for it.
        backend: The framework of the target's plain dicts, in place of a guess.
        source_backend: The same for the source.

    Returns:
        `(model, report)`. The model is new, has the target's type, dtypes and sharding, and shares
        no memory with the source.
    """
    theirs = ModelOrHalves(target, backend, "target", keeps_master=False)
    if isinstance(source, (str, os.PathLike)):
        if saved_spec(source) is not None:
            raise SpecError(f"{source} holds only what was trained: use restore(path, base)")
        source = read_checkpoint(source, theirs.names)
    ours = Model(whole_model(source), source_backend, "source")
    parts, outline = theirs.parts, theirs.outline
    kept = theirs.by_part(choose(outline, reset, "reset"))
    sizes = {"grow": grow, "shrink": shrink, "resize": resize}
    allowed = Allowed(**{x: theirs.by_part(choose_whole(outline, sizes[x], x)) for x in sizes})
    functions = theirs.by_part(choose_functions(outline, convert))
    declared = theirs.by_part(choose_layouts(outline, layouts))

    def is_wanted(piece: Piece) -> bool:
        return parts[piece.part].purpose != "transient" and not piece.lies_in(kept, parts)

    # Random state and caches stay the target's own, and are copied only if it has none.
    empty = {j for j, x in enumerate(parts) if x.purpose == "transient" and not theirs.has_value(j)}

    pairs = align(ours.parts, parts, rename, lambda x: declared.get(x.target.part), functions)
    used = [pair.source for pair in pairs]
    left = spare(ours.parts, used)
    unused = ordered(piece.text(ours.parts) for piece in left)
    borrowed = [p for p in pairs if p.target.part in empty and _is_alike(p, ours.parts, parts)]
    empty -= {pair.target.part for pair in borrowed}
    pairs = [pair for pair in pairs if is_wanted(pair.target)] + borrowed
    computed, moved = by_functions(pairs, parts, functions)
    conversions, sections = find_conversions(moved, ours.parts, parts, declared, allowed, _advice)
    conversions = [_with_means(x, theirs) for x in conversions] + computed
    if unfilled := list(filter(is_wanted, unpaired(parts, [pair.target for pair in pairs]))):
        sections.append(_unfilled(unfilled, theirs, unused))
    own = {*kept, *empty, *(x.target.part for x in conversions if _leaves_a_gap(x))}
    if blank := [str(parts[j]) for j in own if not theirs.has_value(j)]:
        sections.append(
            "These keep values of their own, but the target has only their shapes. Pass an "
            f"initialised target:\n{listed(blank)}"
        )
    if sections:
        raise MismatchError("\n\n".join(["the source does not fit the target.", *sections]))
    warn_of_adapters(ours.parts, left, used)
    report = account(conversions, ours.parts, parts, kept, unused)
    return theirs.rebuild(_filled(ours, theirs, conversions, kept)), report


def _filled(
    source: Model,
    target: ModelOrHalves,
    conversions: Sequence[Conversion],
    kept: Mapping[int, Region],
) -> dict[int, Any]:
    """The new value of each part that a conversion fills."""
    assembly, arrays, filled = Assembly(source.arrays, target.parts), {}, {}
    for j, found in by_target(conversions).items():
        if target.parts[j].dtype.startswith("key"):
            data, old = jnp.array(source.arrays.get(found[0].source.part).take()), target.values[j]
            filled[j] = placed_like(jax.random.wrap_key_data(data, dtype=old.dtype), old)
            continue
        own = target.arrays.get(j) if j in kept or any(map(_leaves_a_gap, found)) else None
        layers = next((x.target.layers for x in found if x.target.layers), None)
        axis = layers[0].axis if layers else target.parts[j].layer_axis
        arrays[j] = assembly.array(j, found, own, kept.get(j)), axis
    # A stack that is no larger than some layer goes whole, which takes no compilation.
    sizes = (x.nbytes // (1 if a is None else x.shape[a] or 1) for x, a in arrays.values())
    largest = max(sizes, default=0)
    with progress("loading", sum(array.nbytes for array, _ in arrays.values())) as advance:
        for j, (array, axis) in arrays.items():
            axis = axis if array.nbytes > largest else None
            filled[j] = target.placed(j, array, axis, advance)
    return filled


def _leaves_a_gap(conversion: Conversion) -> bool:
    return conversion.action == "grown" and isinstance(conversion.how, Move)


def _with_means(conversion: Conversion, target: Model) -> Conversion:
    """An array of floats that grows, and has no values of its own, gets rows at the mean."""
    move, j = conversion.how, conversion.target.part
    if conversion.action != "grown" or not isinstance(move, Move) or target.has_value(j):
        return conversion
    if not jnp.issubdtype(jnp.dtype(target.parts[j].dtype), jnp.inexact):
        return conversion
    shape = conversion.target.shape(target.parts)
    return conversion._replace(how=functools.partial(_padded, move, shape))


def _padded(move: Move, shape: tuple[int, ...], array: np.ndarray) -> np.ndarray:
    return padded_with_means(move.forward(array), shape)


def _is_alike(pair: Pair, source: Sequence[ModelArray], target: Sequence[ModelArray]) -> bool:
    a, b = source[pair.source.part], target[pair.target.part]
    # A file holds a PRNG key as its raw words.
    raw_key = b.dtype.startswith("key") and (a.dtype, a.shape[:-1]) == ("uint32", b.shape)
    whole = all(piece == Piece(piece.part) for piece in pair)
    return whole and (raw_key or (a.dtype, a.shape) == (b.dtype, b.shape))


def _advice(fitting: Sequence[str]) -> str:
    ways = " or ".join(f"{keyword}=" for keyword in (*fitting, "convert"))
    return f". To keep the source's weights, name it in {ways}; to discard them, in reset="


def _unfilled(pieces: Sequence[Piece], target: Model, unused: Sequence[str]) -> str:
    paths = listed(piece.text(target.parts) for piece in pieces)
    if not unused:
        return (
            "Nothing in the source fills these. Fill them with rename=, or name them in reset= to "
            f"keep the target's own values:\n{paths}"
        )
    return (
        "Nothing in the source fills these. Fill them with rename=, which "
        "unifreeze.infer_rename(source, target) can write, and whose brackets split and join fused "
        f"layers. Or name them in reset= to keep the target's own values:\n{paths}\n"
        f"The source has these to spare:\n{listed(unused)}"
    )
