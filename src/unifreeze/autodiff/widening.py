"""Products and lookups with an array in 8 bits, which is widened for each of them alone."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.low_rank import look_up_part
from unifreeze.autodiff.products import Labels, on_automatic_axes
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import Scaled, Trained, Value, array_of, trains
from unifreeze.autodiff.widened_product import widened_product

Results = list[Value] | None


def product(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> Results:
    """The backward pass widens the matrix again, and so keeps only its 8 bits."""

    def multiply(args: list[Value]) -> list[Value]:
        return replay.apply(eqn, [x.dense() if isinstance(x, Scaled) else x for x in args], wanted)

    return jax.checkpoint(multiply)(args)


def dot_general(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> Results:
    side = 1 if isinstance(args[1], Scaled) else 0
    return as_one_operation(eqn, args, side) or product(replay, eqn, args, wanted)


def as_one_operation(eqn: JaxprEqn, args: list[Value], side: int) -> Results:
    """The product through `widened_product`, if that can do it. The weight is on `side`."""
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
