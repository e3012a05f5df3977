"""Cuts a `scan` over partly trained stacks into one `scan` for each run of like layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import Sliced, Trained, Value, array_of, trains
from unifreeze.regions.intervals import clip

# Each segment compiles the body again. Five allow two separate runs of trained layers.
_MAX_SEGMENTS = 5

# A loop has to stack what its backward pass needs. Up to here, writing the layers out is faster
# and smaller, and compiles in about the same time.
_SHORT = 2


def cut_scan(
    replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]
) -> list[Value] | None:
    n_consts, n_carry = jaxprs.scan_arity(eqn)
    consts, stacks = args[:n_consts], args[n_consts + n_carry :]
    if not all(isinstance(v.aval, ShapedArray) for v in eqn.invars[n_consts:]):
        return None
    carry = [
        Trained(replay.densify(value, "scan")) if trains(value) else value
        for value in args[n_consts : n_consts + n_carry]
    ]
    wanted = [True] * n_carry + wanted[n_carry:]
    order = -1 if eqn.params["reverse"] else 1

    pieces = []
    for start, stop in _segments(stacks, eqn.params["length"])[::order]:
        carry, outputs = _run_segment(replay, eqn, consts, carry, stacks, start, stop, wanted)
        pieces.append(outputs)
    return [*carry, *map(_concatenate, zip(*pieces[::order], strict=True))]


def _segments(stacks: Sequence[Value], length: int) -> list[tuple[int, int]]:
    runs = {run for stack in stacks if isinstance(stack, Sliced) for run in stack.box[0]}
    edges = sorted({0, length}.union(*runs))
    if len(edges) > _MAX_SEGMENTS + 1:
        # The frozen ends are where most is saved.
        edges = [*edges[:2], *edges[-2:]]
    return list(pairwise(edges)) or [(0, 0)]


def _run_segment(
    replay: Replay,
    eqn: JaxprEqn,
    consts: list[Value],
    carry: list[Value],
    stacks: list[Value],
    start: int,
    stop: int,
    wanted: list[bool],
) -> tuple[list[Value], list[Value]]:
    """The carry after layers `start` to `stop`, and their stacked outputs."""
    live = [_live_layers(replay, stack, start, stop) for stack in stacks]
    differentiated = any(map(trains, [*consts, *carry, *live]))

    def mark(arrays: Sequence[Any]) -> list[Value]:
        return [Trained(array) if differentiated else array for array in arrays]

    def step(carry: list[Any], layer: tuple[Any, list[Value]]) -> tuple[list[Any], list[Any]]:
        index, values = layer
        # Slicing a frozen stack before the loop would copy it, so the loop reads it in place.
        values = [
            _layer(stack, index) if value is None else value
            for stack, value in zip(stacks, values, strict=True)
        ]
        results = replay.run(eqn.params["jaxpr"], [*consts, *mark(carry), *values], wanted)
        arrays = [
            replay.densify(result, "scan") if keep else array_of(result)
            for result, keep in zip(results, wanted, strict=True)
        ]
        return arrays[: len(carry)], arrays[len(carry) :]

    run = _written_out if differentiated and _is_short(eqn, stop - start) else lax.scan
    last, outputs = run(
        step,
        [array_of(value) for value in carry],
        (np.arange(start, stop, dtype=np.int32), live),
        reverse=eqn.params["reverse"],
        unroll=eqn.params["unroll"],
    )
    return mark(last), mark(outputs)


def _live_layers(replay: Replay, stack: Value, start: int, stop: int) -> Trained | None:
    """Layers `start` to `stop` of a stack, or `None` if they are frozen."""
    if isinstance(stack, Trained):
        return Trained(lax.slice_in_dim(stack.array, start, stop))
    if not isinstance(stack, Sliced) or not clip(stack.box[0], start, stop):
        return None
    rest = stack.base.shape[1:]
    return Trained(replay.densify(stack.window((start, *(0 for _ in rest)), (stop, *rest)), "scan"))


def _layer(stack: Value, index: Any) -> Any:
    array = stack.base if isinstance(stack, Sliced) else stack
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _is_short(eqn: JaxprEqn, layers: int) -> bool:
    # Outside a loop the compiler may undo a `remat` that relies on being in one.
    return 0 < layers <= _SHORT and not any(
        jaxprs.operation(inner) == "remat" and jaxprs.prevents_cse(inner) is not True
        for inner in jaxprs.nested(eqn)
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
