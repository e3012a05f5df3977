"""The traced and compiled trunks of one loss, for each kind of batch."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from unifreeze.autodiff import unread
from unifreeze.autodiff.arrays import WithoutArrays
from unifreeze.autodiff.stored import Signature, TrunkOutput, types_of
from unifreeze.autodiff.traced_model import TracedModel
from unifreeze.autodiff.trunk import Split
from unifreeze.errors import warn


class _TrunkTrace:
    """The trunk for one kind of batch."""

    def __init__(self, parts: Split, batch: Signature, compiled: Callable[..., Any]) -> None:
        self._parts, self._batch, self._compiled = parts, batch, compiled
        self._fingerprint = parts.fingerprint()
        self._read: list[Any] = []
        self._digests: tuple[str | None, ...] | None = None

    def run(self, model: TracedModel, batch: list[Any]) -> TrunkOutput:
        read = [model.arrays[i] for i in self._parts.read_by_trunk]
        if self._digests is None or list(map(id, read)) != list(map(id, self._read)):
            self._read, self._digests = read, model.digests(self._parts)
        arrays = self._compiled(read, batch)
        return TrunkOutput(arrays, self._batch, self._fingerprint, self._digests)


class TrunkTraces:
    """What `jax.jit` would keep, but two traces that turn out alike are compiled only once."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._traces: dict[Hashable, _TrunkTrace] = {}
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._unread: set[frozenset[int]] = set()

    def forget(self) -> None:
        """The next batch traces the loss again, and so sees what it closes over by then."""
        self._traces.clear()

    def get(
        self, model: TracedModel, structure: Any, batch: Signature, fresh: Signature
    ) -> _TrunkTrace:
        def key(batch: Signature) -> Hashable:
            # 1, 1.0 and True are equal.
            kinds = tuple(map(type, (*batch.others.leaves, *fresh.others.leaves)))
            found = structure, types_of(model.arrays), batch, fresh, kinds
            try:
                hash(found)
            except TypeError:  # What has no hash can change, so it is traced every time.
                return None
            return found

        def without(positions: frozenset[int]) -> Signature:
            return batch._replace(others=unread.without(batch.others, positions))

        for positions in self._unread:
            if (known := self._traces.get(key(without(positions)))) is not None:
                return known
        parts, results = model.split(self._fn, batch, fresh)
        program = parts.program()

        def does_the_same(others: WithoutArrays) -> bool:
            try:
                tried, its_results = model.split(self._fn, batch._replace(others=others), fresh)
                return tried.program() == program and its_results == results
            except Exception:  # The loss has just run with the values, so it needs one of them.
                return False

        positions = unread.unread_positions(batch.others, does_the_same)
        self._unread.add(positions)
        if program not in self._compiled:
            if parts.shortfall:
                warn(f"precompute: {parts.shortfall}")
            self._compiled[program] = jax.jit(lambda *arrays: parts.run_trunk(*arrays))
        trace = _TrunkTrace(parts, without(positions), self._compiled[program])
        if (found := key(without(positions))) is not None:
            self._traces[found] = trace
        return trace
