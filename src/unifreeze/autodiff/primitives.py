"""The table of operations through which a trained slice stays apart from its frozen array."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from unifreeze.autodiff import frozen, gather, jaxprs
from unifreeze.autodiff.replay import PrimitiveRule, Replay
from unifreeze.autodiff.scan import cut_scan
from unifreeze.autodiff.values import Sliced, Value


def _jit(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
    args = list(map(_constrain, args, eqn.params["in_shardings"]))
    results = replay.run(eqn.params["jaxpr"], args, wanted)
    return list(map(_constrain, results, eqn.params["out_shardings"]))


def _constrain(value: Value, sharding: Any) -> Value:
    if not isinstance(sharding, NamedSharding):
        return value
    return _placed(value, sharding, lambda array: lax.with_sharding_constraint(array, sharding))


def _placed(value: Value, sharding: Any, place: Callable[[Any], Any]) -> Value:
    """`place` applied to a value, but not to a slice that the devices could not share evenly."""
    if isinstance(value, Sliced) and not _fits(value, sharding):
        return Sliced(place(value.base), value.live, value.box, value.source)
    return jax.tree.map(place, value)


def _fits(value: Sliced, sharding: Any) -> bool:
    """Whether `sharding` leaves the cut axes alone."""
    cut = value.region.cut_axes
    return isinstance(sharding, NamedSharding) and all(
        names is None for axis, names in enumerate(sharding.spec) if axis in cut
    )


def _reshard(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> list[Value] | None:
    fits = _fits(args[0], eqn.params["dst_sharding"])
    return _elementwise(replay, eqn, args, _) if fits else None


def _sharding_constraint(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    return [_placed(args[0], eqn.params["sharding"], lambda array: jaxprs.bind(eqn, [array])[0])]


def _remat(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
    params, prevent_cse = jaxprs.parameters(eqn), jaxprs.prevents_cse(eqn)
    return jax.checkpoint(
        lambda args: replay.run(params["jaxpr"], args, wanted),
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
        policy=params["policy"],
    )(args)


def _elementwise(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value] | None:
    if len(args) != 1:
        return None
    return [args[0].map(lambda array: jaxprs.bind(eqn, [array])[0])]


def _name(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    return [args[0].map(lambda array: checkpoint_name(array, jaxprs.parameters(eqn)["name"]))]


def _frozen_outside(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    frozen.check(args[0].base.shape, **eqn.params)
    return args


def _transpose(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    moved = args[0].map(lambda array: jaxprs.bind(eqn, [array])[0])
    box = tuple(moved.box[axis] for axis in eqn.params["permutation"])
    return [Sliced(moved.base, moved.live, box, moved.source)]


def _slice(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value] | None:
    if any(stride != 1 for stride in eqn.params["strides"] or ()):
        return None
    return [args[0].window(eqn.params["start_indices"], eqn.params["limit_indices"])]


RULES: dict[str, PrimitiveRule] = {
    "jit": _jit,
    "remat": _remat,
    "scan": cut_scan,
    "gather": lambda _, eqn, args, __: gather.gather(eqn, *args),
    "dynamic_slice": lambda _, eqn, args, __: gather.dynamic_slice(eqn, *args),
    "slice": _slice,
    "transpose": _transpose,
    "sharding_constraint": _sharding_constraint,
    "reshard": _reshard,
    "convert_element_type": _elementwise,
    "copy": _elementwise,
    "name": _name,
    "pvary": _elementwise,
    frozen.FROZEN_OUTSIDE.name: _frozen_outside,
}
