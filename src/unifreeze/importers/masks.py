"""Masks, label trees and filter trees, read as what each array should get."""

import math
from typing import Any

import jax
import numpy as np

from unifreeze.backends.flat import flatten
from unifreeze.backends.protocol import ForeignArray
from unifreeze.backends.registry import backend_named
from unifreeze.errors import SpecError, warn
from unifreeze.planning.naming import naming_steps
from unifreeze.planning.pieces import Piece, Pieces
from unifreeze.regions.grid import Grid, Pick
from unifreeze.regions.region import Region
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import FROZEN, TRAIN, Selector
from unifreeze.spec_writer.writer import write_spec
from unifreeze.text import quoted
from unifreeze.view.leaf import Leaf, LeafType
from unifreeze.view.paths import Path, spelt
from unifreeze.view.view import View

_MAX_SLICES = 4096
_MAX_RATES = 256


def rules_from_mask(params: Any, tree: Any, backend: str | None) -> Rules:
    model = flatten(params, backend)
    view = model.view
    mask = flatten(_called(tree, params))
    pieces: list[Pieces] = []
    held_state = []
    for i, (leaf, entries) in enumerate(zip(view.leaves, _entries(view, mask.view), strict=True)):
        values = [mask.values[entry] for entry in entries]
        is_held = leaf.type is LeafType.STATE or leaf.type is LeafType.QUANTISED
        if (
            is_held
            and any(_asks_to_train(value, leaf) for value in values)
            and len(mask.view.leaves[entries[0]].keys) >= len(leaf.keys)
        ):
            held_state.append(i)
        if not leaf.is_ordinary:
            values = []
        array = model.values[i]
        array = array.original if isinstance(array, ForeignArray) else array
        read = {_read(v(array) if callable(v) else v, view, i) for v in values}
        if len(read) > 1:
            raise SpecError(
                f"'{view.path(i)}' and '{view.find(leaf.aliases[0])}' are tied, so they are one "
                "parameter, but the mask treats them differently"
            )
        pieces.append(read.pop() if read else ())
    if held_state:
        warn(_left_out(view, held_state))
    return write_spec(view, pieces)


def _asks_to_train(value: Any, leaf: Leaf) -> bool:
    is_group = isinstance(value, str) and value.lower() not in (FROZEN, "freeze")
    return value is True or (is_group and leaf.trains_if_named)


def _left_out(view: View, held: list[int]) -> str:
    i = next((i for i in held if view.leaves[i].trains_if_named), held[0])
    if not view.leaves[i].trains_if_named:
        return (
            f"the mask is True for state, such as '{view.path(i)}'. State never trains, so the "
            "spec leaves it out."
        )
    name = Selector(naming_steps(view.node(i)))
    what = "state" if view.leaves[i].type is LeafType.STATE else "parts of quantised weights"
    return (
        f"the mask is True for {what}, such as '{name}', which the spec leaves out. To train that "
        f"all the same, add 'train {name}'."
    )


def _called(tree: Any, params: Any) -> Any:
    """What a function of the whole model gives. A module is a tree, even if it can be called."""
    is_function = isinstance(tree, jax.tree_util.Partial) or jax.tree_util.all_leaves([tree])
    if not (callable(tree) and is_function):
        return tree
    result = tree(params)
    # One answer for a whole model comes from a test for single leaves, like `eqx.is_array`.
    return tree if isinstance(result, (bool, np.bool_)) else result


def _entries(view: View, mask: View) -> list[list[int]]:
    """For each leaf, the mask's entries at or above it: one, or several if it is tied."""
    by_keys = {leaf.keys: i for i, leaf in enumerate(mask.leaves)}
    found = []
    for leaf in view.leaves:
        own = _nearest(by_keys, leaf.keys)
        own = _nearest(mask.index, leaf.address) if own is None else own
        entries = (own, *(_nearest(mask.index, alias) for alias in leaf.aliases))
        found.append([entry for entry in entries if entry is not None])
    used = {entry for entries in found for entry in entries}
    unused = [
        spelt(leaf.address)
        for i, leaf in enumerate(mask.leaves)
        if i not in used and view.find(leaf.address) is None and _says_something(leaf)
    ]
    missing = [
        view.path(i)
        for i in view.ordered
        if not found[i] and view.leaves[i].type is LeafType.PARAMETER
    ]
    problems = [
        f"{problem} {quoted(paths, 5)}"
        for problem, paths in (("it has nothing for", missing), ("the model has no", unused))
        if paths
    ]
    if problems:
        raise SpecError(
            f"the mask does not fit the model: {'; '.join(problems)}. A mask has the model's "
            "structure, or stops early at a whole subtree. Write False, not None, to freeze."
        )
    return found


def _says_something(entry: Leaf) -> bool:
    """A mask for a whole model may come with its parameters alone, or with a filtered module."""
    return not (entry.type is LeafType.STATE or backend_named(entry.backend).numbers_are_settings)


def _nearest(entries: dict[Path, int], path: Path) -> int | None:
    prefixes = (path[:depth] for depth in range(len(path), -1, -1))
    return next((entries[prefix] for prefix in prefixes if prefix in entries), None)


def _read(value: Any, view: View, i: int) -> Pieces:
    shape = view.leaves[i].shape
    if isinstance(value, str) and value:
        return (Piece(Region.all(shape), FROZEN if _means_frozen(value) else str(value)),)
    if isinstance(value, bool):
        return (Piece(Region.all(shape), TRAIN if value else FROZEN),)
    try:
        return _multiplied(_factors(value, shape), shape)
    except SpecError as error:
        raise SpecError(f"the mask for '{view.path(i)}' {error}") from None


def _means_frozen(label: str) -> bool:
    return label.lower() in (FROZEN, "freeze")


def _factors(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`value` as the numbers that updates are multiplied by, with the rank of `shape`."""
    array = np.asarray(value)
    floating = array.dtype.kind not in "OSU" and jax.numpy.issubdtype(array.dtype, np.floating)
    if not (floating or array.dtype.kind in "biu"):
        raise SpecError(
            f"is {repr(value)[:80]}. It must be True or False, a label, or an array of factors."
        )
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    if len(padded) > len(shape) or any(n not in (1, m) for n, m in zip(padded, shape, strict=True)):
        raise SpecError(f"has shape {array.shape}, which does not broadcast to {shape}")
    if not floating and not np.isin(array, (0, 1)).all():
        raise SpecError(
            "holds integers other than 0 and 1. Write labels as strings, and rates as floats."
        )
    if not (np.isfinite(array) & (array >= 0)).all():
        raise SpecError("holds negative or non-finite numbers. Is it a tree of parameters?")
    return array.reshape(padded)


def _multiplied(factors: np.ndarray, shape: tuple[int, ...]) -> Pieces:
    if 0 in shape:
        return ()
    starts = [_changes(factors, axis) for axis in range(len(shape))]
    if math.prod(map(len, starts)) > _MAX_SLICES**2 // 16:
        raise _scattered()
    cells = factors[np.ix_(*starts)]
    edges = [(axis, tuple((0, int(at)) for at in found)) for axis, found in enumerate(starts)]
    grid = Grid(shape, [Pick(tuple(edges))])
    levels = np.unique(cells[cells != 0])
    if len(levels) > _MAX_RATES:
        raise _scattered()
    pieces = tuple(
        Piece(grid.region(np.asarray(cells == level)), TRAIN, rate=_rate(level)) for level in levels
    )
    boxes = (box for piece in pieces for box in piece.region.boxes)
    if sum(math.prod(map(len, box)) for box in boxes) > _MAX_SLICES:
        raise _scattered()
    return pieces


def _changes(array: np.ndarray, axis: int) -> np.ndarray:
    """The positions on `axis` that differ from the one before, and the first."""
    rows = np.moveaxis(array, axis, 0)
    differs = (rows[1:] != rows[:-1]).any(axis=tuple(range(1, array.ndim)))
    return np.flatnonzero(np.concatenate([[True], differs]))


def _rate(level: np.generic) -> float:
    """The shortest decimal that is this number in its own dtype: 0.1, for float32's 0.1."""
    return float(str(level)) if isinstance(level, np.floating) else float(level.item())


def _scattered() -> SpecError:
    return SpecError(
        f"is too scattered for a spec, which takes up to {_MAX_SLICES} slices and {_MAX_RATES} "
        "rates of one array. For a pruning mask, go on multiplying the updates by it."
    )
