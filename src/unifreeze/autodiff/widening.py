"""Products and lookups with an array in 8 bits, which is widened for each of them alone."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.low_rank import look_up_part
from unifreeze.autodiff.products import Labels, on_automatic_axes
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import Deferred, Scaled, Trained, Value, array_of, trains
from unifreeze.autodiff.widened_product import widened_product
from unifreeze.planning.shards import inside_shard_map

Results = list[Value] | None

_COPY_EARLY = frozenset({"remat", "ragged_dot_general", "conv_general_dilated"})


def product(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> Results:
    """The backward pass widens the matrix again, and so keeps only its 8 bits."""

    def multiply(args: list[Value]) -> list[Value]:
        return replay.apply(eqn, [x.dense() if isinstance(x, Scaled) else x for x in args], wanted)

    return jax.checkpoint(multiply)(args)


def dot_general(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> Results:
    side = 1 if isinstance(args[1], Scaled) else 0
    return _as_one_operation(eqn, args, side) or product(replay, eqn, args, wanted)


class LateReplay(Replay):
    """A pass that copies a frozen layer out of its stack for each product alone, as it widens."""

    def apply(self, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
        if eqn.primitive.name == "dot_general" and any(wanted) and not inside_shard_map():
            for side, (weight, other) in enumerate([args, args[::-1]]):
                is_layer = isinstance(weight, Deferred) and not weight.trains
                if is_layer and trains(other) and (found := _as_one_operation(eqn, args, side)):
                    return found
        return super().apply(eqn, args, wanted)


def copies_late(replay: Replay, scan: JaxprEqn) -> bool:
    """Whether the frozen matrices of this loop are copied one at a time, as they are needed."""
    if inside_shard_map() or jaxprs.is_sharded(*jaxprs.types(scan.invars)):
        return False
    operations = set(map(jaxprs.operation, jaxprs.nested(scan)))
    return isinstance(replay, LateReplay) and not operations & _COPY_EARLY


def _as_one_operation(eqn: JaxprEqn, args: list[Value], side: int) -> Results:
    weight, other = args[side], args[1 - side]
    types = jaxprs.types([*eqn.invars, *eqn.outvars])
    is_plain = isinstance(other, Trained) or not (trains(other) or isinstance(other, Scaled))
    if not is_plain or jaxprs.is_sharded(*types):
        return None
    if len({x.dtype for x in types[:2]}) > 1 or types[2].dtype.kind == "c":
        return None
    result = widened_product(
        array_of(other),
        weight,
        labels=Labels.of(eqn, side),
        result_dtype=types[2].dtype,
        precision=eqn.params["precision"],
    )
    return [Trained(result) if trains(other) else result]


def gather(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> Results:
    table, indices, fill_value = args[0], array_of(args[1]), eqn.params["fill_value"]
    # Where an index is out of range, 1 times the scale gives the value that fills its place.
    one = None if fill_value is None else 1
    [values] = jaxprs.bind(eqn, [array_of(table.base), indices], fill_value=one)

    def looked_up(values: Any, scale: Any, indices: Any) -> Scaled:
        return table.rebuilt(values, [look_up_part(eqn, scale, indices, fill_value)])

    if not jaxprs.is_sharded(values, indices):
        return [looked_up(values, table.scale, indices)]
    found = on_automatic_axes(eqn, lambda *x: looked_up(*x).dense(), values, table.scale, indices)
    return found and [array_of(found[0])]
