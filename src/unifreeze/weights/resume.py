"""The factors that files hold, as halves of any framework, stacked or listed, hold them.

Each element of a saved matrix is labelled with its row of `a` and its column of `b`. The labels
cross to the halves as weights would, and there they show which rows and columns belong where.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unifreeze.errors import MismatchError, warn
from unifreeze.planning.adapters import Adapter
from unifreeze.planning.factors import Factors
from unifreeze.planning.matrices import Axes, Matrix
from unifreeze.regions.intervals import Layer, positions
from unifreeze.weights.deltas import Delta
from unifreeze.weights.halves import ModelOrHalves
from unifreeze.weights.pairing.pieces import Piece
from unifreeze.weights.report import listed
from unifreeze.weights.values.devices import placed_like
from unifreeze.weights.values.tiles import LazyArray, in_memory

_ROOM = 2**40
"""A label is the number of its adapter times this, plus the number of the row or the column."""

_NO_LABEL = -1
_ONLY_SAVED = "These have adapters in the file, and none in the halves"


class _MisfitError(Exception):
    """Says how the adapter of one matrix differs between a file and the halves."""


def restored_factors(deltas: Sequence[Delta], base: ModelOrHalves) -> dict[int, dict[str, Any]]:
    """For each adapted part, its factors by name. The files must hold just these adapters."""
    files = list(map(_SavedFactors, deltas))
    pairs = {j: pair for j, pair in base.pairs.items() if pair.is_adapted}
    problems, found, rounded = defaultdict(list), {}, []
    for j in {j for delta in deltas for j in delta.adapts} - set(pairs):
        problems[_ONLY_SAVED].append(str(base.parts[j]))
    for j, pair in pairs.items():
        adapters, own = pair.rest.adapters, [file for file in files if j in file.delta.adapts]
        wanted = {layer: x for x in adapters.each for layer in _layers(x, adapters.matrix)}
        matrices = defaultdict(list)
        for layer in np.ndindex(*(adapters.shape[axis] for axis in adapters.matrix.layers)):
            try:
                saved = next(filter(None, (x.at(j, adapters.matrix, layer) for x in own)), None)
                _compare(saved and saved.adapter, wanted.get(layer))
            except _MisfitError as problem:
                piece = Piece(j, tuple(map(Layer, adapters.matrix.layers, layer)))
                problems[str(problem)].append(piece.text(base.parts))
                continue
            if saved:
                for name, values in zip(wanted[layer].names, (saved.a, saved.b), strict=True):
                    matrices[name].append(values)
        found[j] = {}
        for name, each in () if problems else matrices.items():
            like = pair.trained[name]
            exact = np.stack(each).reshape(like.shape)
            values = exact.astype(like.dtype)
            if values.dtype != exact.dtype and (values.astype(exact.dtype) != exact).any():
                rounded.append(str(base.parts[j]))
            found[j][name] = placed_like(values, like)
    if problems:
        raise MismatchError("\n\n".join([_advice(deltas), *_sections(problems)]))
    if rounded:
        warn(
            "the factors of these were saved more precisely than the halves hold them, and are "
            f"rounded. To keep them exact, give partition a master= dtype:\n{listed(rounded)}"
        )
    return found


class _SavedFactors:
    """The adapters of one file, found by the place of their matrix in the base."""

    def __init__(self, delta: Delta) -> None:
        self.delta = delta
        self._by_number: list[Factors] = []
        """With all layers' rows of `a`, and columns of `b`, in one table each."""
        self._numbers: dict[int, list[int]] = defaultdict(list)
        for i in range(len(delta.pairing.records)):
            for adapter, a, b in delta.factors(i):
                tables = (
                    x.reshape(-1, adapter.rank) for x in (a.read(), b.read().swapaxes(-1, -2))
                )
                self._numbers[i].append(len(self._by_number))
                self._by_number.append(Factors(adapter, *tables))
        self._saved_labels = functools.cache(self._labelled)
        self._labels = functools.lru_cache(maxsize=2)(self._crossed)

    def at(self, j: int, matrix: Matrix, layer: tuple[int, ...]) -> Factors | None:
        """The factors of one matrix in part `j` of the base, if it has any."""
        (rows, rows_across), (columns_down, columns) = (
            [
                _line(self._labels(j, side), matrix, layer, x)
                for x in (matrix.inputs, matrix.outputs)
            ]
            for side in ("inputs", "outputs")
        )
        labels = np.concatenate([rows, columns])
        if (labels == _NO_LABEL).all():
            return None
        if np.ptp(rows_across) or np.ptp(columns_down) or np.ptp(labels // _ROOM):
            raise _MisfitError(
                "These are one matrix in the halves, and in the file are several or have other "
                "axes for their inputs"
            )
        adapter, a, b = self._by_number[rows[0] // _ROOM]
        return Factors(adapter, a[rows % _ROOM], b[columns % _ROOM].T)

    def _crossed(self, j: int, side: str) -> LazyArray:
        labels = functools.partial(self._saved_labels, side=side)
        return self.delta.crossed(j, labels, np.int64(_NO_LABEL))

    def _labelled(self, i: int, side: str) -> LazyArray | None:
        """The labels of record `i`, which follow its `"inputs"` or its `"outputs"`."""
        if (adapters := self.delta.pairing.records[i].adapters) is None:
            return None
        axes, shape = (*adapters.matrix.layers, *getattr(adapters.matrix, side)), adapters.shape
        labels = np.full([shape[axis] for axis in axes], _NO_LABEL, np.int64)
        for number in self._numbers[i]:
            [box] = self._by_number[number].adapter.region.boxes
            index = np.ix_(*(positions(box[axis]) for axis in axes))
            lengths = [x.size for x in index]
            labels[index] = number * _ROOM + np.arange(math.prod(lengths)).reshape(lengths)
        others = tuple(axis for axis in range(len(shape)) if axis not in axes)
        labels = np.expand_dims(labels.transpose(np.argsort(axes)), others)
        return in_memory(np.broadcast_to(labels, shape))


def _line(labels: LazyArray, matrix: Matrix, layer: tuple[int, ...], axes: Axes) -> np.ndarray:
    """The first line of one matrix that runs along `axes`."""
    starts = dict(zip(matrix.layers, layer, strict=True))
    tile = tuple(
        slice(0, length) if axis in axes else slice(start := starts.get(axis, 0), start + 1)
        for axis, length in enumerate(labels.shape)
    )
    return np.moveaxis(labels.read(tile), axes, range(len(axes))).ravel()


def _layers(adapter: Adapter, matrix: Matrix) -> Iterator[tuple[int, ...]]:
    [box] = adapter.region.boxes
    return itertools.product(*(positions(box[axis]).tolist() for axis in matrix.layers))


def _compare(saved: Adapter | None, wanted: Adapter | None) -> None:
    if saved and not wanted:
        raise _MisfitError(_ONLY_SAVED)
    if wanted and not saved:
        raise _MisfitError("These have adapters in the halves, and none in the file")
    if saved and wanted and (saved.rank, saved.alpha) != (wanted.rank, wanted.alpha):
        ours, theirs = (f"'lora {x.rank} alpha {x.alpha:.12g}'" for x in (saved, wanted))
        raise _MisfitError(f"These have {ours} in the file, and {theirs} in the halves")


def _advice(deltas: Sequence[Delta]) -> str:
    files = " and ".join(str(delta.file) for delta in deltas)
    return (
        f"the adapters of the halves are not those in {files}. To resume, give partition the spec "
        "that was saved, which 'unifreeze show FILE' prints. To go on with other adapters or none, "
        "restore onto the model, and partition the result."
    )


def _sections(problems: dict[str, list[str]]) -> Iterator[str]:
    return (f"{problem}:\n{listed(paths)}" for problem, paths in problems.items())
