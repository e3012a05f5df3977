"""Cuts a `scan` over partly trained stacks into one loop for each segment of its layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.copies import unchanged_results, with_held
from unifreeze.autodiff.feeds import feed_of, trained_layers
from unifreeze.autodiff.late_copies import copies_late
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.segments import Segment, segments
from unifreeze.autodiff.values import Trained, Value, array_of, read, trains

# A loop has to stack what its backward pass needs. Up to here, writing the layers out is faster
# and smaller, and compiles in about the same time.
_SHORT = 2
# The same beside adapters, where the step holds no more than one copied matrix at a time.
_SHORT_IF_LATE = 4

CarryAndOutputs = tuple[list[Value], list[Value]]


def cut_scan(
    replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]
) -> list[Value] | None:
    n_consts, n_carry = jaxprs.scan_arity(eqn)
    consts, stacks = args[:n_consts], args[n_consts + n_carry :]
    if not all(isinstance(v.aval, ShapedArray) for v in eqn.invars[n_consts:]):
        return None
    # What the loop only hands back stays as it is. `precompute` needs the trunk unchanged.
    found = {} if replay.flatten else unchanged_results(eqn.params["jaxpr"])
    kept = {
        result: args[i]
        for result, i in found.items()
        if (i == n_consts + result if result < n_carry else i >= n_consts + n_carry)
    }
    held = {i: value for i, value in kept.items() if i < n_carry}
    carry = [replay.whole(args[n_consts + i], "scan") for i in range(n_carry) if i not in held]
    wanted = [(i < n_carry or keep) and i not in kept for i, keep in enumerate(wanted)]
    scan = _Scan(replay.in_loop([*consts, *held.values()]), eqn, consts, held, wanted)
    carry, outputs = scan.run(carry, stacks, eqn.params["length"])
    return [kept.get(i, x) for i, x in enumerate([*with_held(carry, held), *outputs])]


@dataclass(frozen=True)
class _Scan:
    replay: Replay
    eqn: JaxprEqn
    consts: list[Value]
    held: dict[int, Value]
    """By their positions in the carry, the values that no layer changes. They are not carried."""
    wanted: list[bool]

    def run(self, carry: list[Value], stacks: list[Value], length: int) -> CarryAndOutputs:
        """The carry after all the layers of `stacks`, and their stacked outputs."""
        trained = [runs for stack in stacks for runs in trained_layers(stack)]
        order = -1 if self.eqn.params["reverse"] else 1
        pieces = []
        for segment in segments(trained, length)[::order]:
            carry, outputs = self._run_segment(carry, stacks, segment)
            pieces.append(outputs)
        return carry, list(map(_concatenate, zip(*pieces[::order], strict=True)))

    def _run_segment(
        self, carry: list[Value], stacks: list[Value], segment: Segment
    ) -> CarryAndOutputs:
        feeds = [feed_of(self.replay, stack, segment) for stack in stacks]
        differentiated = any(map(trains, [*self.consts, *self.held.values(), *carry])) or any(
            x.trains for x in feeds
        )
        is_short = differentiated and self._is_short(segment)
        # `precompute` stores part of a layer that is written out, and has to see its products.
        defers = differentiated and not (is_short and self.replay.flatten)

        def mark(arrays: Sequence[Any]) -> list[Value]:
            return [Trained(array) if differentiated else array for array in arrays]

        def turn(carry: list[Any], given: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
            index, shares = given
            layers = [feed.layers(index, share) for feed, share in zip(feeds, shares, strict=True)]
            layers = layers if defers else list(map(read, layers))
            if segment.period == 1:
                return self._run_layer(mark(carry), layers)
            last, outputs = self.run(mark(carry), layers, segment.period)
            return list(map(array_of, last)), list(map(array_of, outputs))

        last, outputs = (_written_out if is_short else lax.scan)(
            turn,
            list(map(array_of, carry)),
            (np.arange(*segment, dtype=np.int32), [feed.scanned for feed in feeds]),
            reverse=self.eqn.params["reverse"],
            unroll=self.eqn.params["unroll"] if segment.period == 1 else 1,
        )
        if segment.period > 1:
            outputs = [lax.collapse(output, 0, 2) for output in outputs]
        return mark(last), mark(outputs)

    def _run_layer(self, carry: list[Value], layer: list[Value]) -> tuple[list[Any], list[Any]]:
        args = [*self.consts, *with_held(carry, self.held), *layer]
        results = self.replay.run(self.eqn.params["jaxpr"], args, self.wanted)
        arrays = self.replay.arrays(results, self.wanted, "scan")
        arrays = [array for i, array in enumerate(arrays) if i not in self.held]
        return arrays[: len(carry)], arrays[len(carry) :]

    def _is_short(self, segment: Segment) -> bool:
        count = segment.stop - segment.start
        if _SHORT < count <= _SHORT_IF_LATE:
            return count < self.eqn.params["length"] and copies_late(self.replay, self.eqn)
        # Outside a loop the compiler may undo a `remat` that relies on being in one.
        return 0 < count <= _SHORT and not any(
            jaxprs.operation(inner) == "remat" and jaxprs.prevents_cse(inner) is not True
            for inner in jaxprs.nested(self.eqn)
        )


def _written_out(step: Any, carry: Any, layers: Any, *, reverse: bool, unroll: int) -> Any:
    """`lax.scan` as a Python loop."""
    order = -1 if reverse else 1
    stacks, treedef = jax.tree.flatten(layers)
    outputs = []
    # The gradient of `unstack` is one concatenation; indexing would pad each layer and add them.
    for layer in list(zip(*map(jnp.unstack, stacks), strict=True))[::order]:
        carry, output = step(carry, treedef.unflatten(layer))
        outputs.append(output)
    return carry, [jnp.stack(output) for output in zip(*outputs[::order], strict=True)]


def _concatenate(pieces: Sequence[Value]) -> Value:
    joined = lax.concatenate([array_of(piece) for piece in pieces], 0)
    return Trained(joined) if any(map(trains, pieces)) else joined
