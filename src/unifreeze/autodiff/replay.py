"""Replays a jaxpr, keeping trained slices apart from their frozen arrays for as long as it can."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from unifreeze.autodiff import gather, jaxprs
from unifreeze.autodiff.scan import cut_scan
from unifreeze.autodiff.values import Sliced, Trained, Value, array_of, trains


@dataclass
class Replay:
    """One pass over a loss.

    `dense` collects, by parameter position, the first operation that needed a sliced array
    whole. With `flatten`, every `jit` is opened, and not only those that are given a slice.
    """

    flatten: bool = False
    dense: dict[int, str] = field(default_factory=dict)

    def run(self, jaxpr: Any, args: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
        """The results of `jaxpr`. Only those that are `wanted` need pass gradients."""
        jaxpr, env = jaxprs.opened(jaxpr)
        env.update(zip(jaxpr.invars, args, strict=True))
        targets = [var for var, keep in zip(jaxpr.outvars, wanted, strict=True) if keep]
        _, needed = jaxprs.ancestry(jaxpr.eqns, targets, effects=True)

        def apply(eqn: JaxprEqn, args: list[Value]) -> list[Value]:
            return self._apply(eqn, args, [var in needed for var in eqn.outvars])

        return jaxprs.evaluate(jaxpr.eqns, env, jaxpr.outvars, apply)

    def densify(self, value: Value, reason: str) -> Any:
        if isinstance(value, Sliced):
            self.dense.setdefault(value.source, reason)
        return array_of(value)

    def _apply(self, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
        name = jaxprs.operation(eqn)
        if name == "stop_gradient" and not self.flatten:
            return jaxprs.bind(eqn, [_without_gradient(args[0])])
        if not any(wanted) and not eqn.effects:
            return jaxprs.bind(eqn, [_without_gradient(arg) for arg in args])
        sliced = any(isinstance(arg, Sliced) for arg in args)
        if name in _RULES and (sliced or (self.flatten and name == "jit")):
            results = _RULES[name](self, eqn, args, wanted)
            if results is not None:
                return results
        results = jaxprs.bind(eqn, [self.densify(arg, name) for arg in args])
        return [Trained(result) for result in results] if any(map(trains, args)) else results


def _without_gradient(value: Value) -> Any:
    return value.base if isinstance(value, Sliced) else array_of(value)


PrimitiveRule = Callable[[Replay, JaxprEqn, list[Value], list[bool]], list[Value] | None]
"""Gives an equation's results from arguments of which one is sliced, or `None` if it cannot."""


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
    return (
        _elementwise(replay, eqn, args, _) if _fits(args[0], eqn.params["dst_sharding"]) else None
    )


def _sharding_constraint(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    return [_placed(args[0], eqn.params["sharding"], lambda array: jaxprs.bind(eqn, [array])[0])]


def _remat(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
    prevent_cse = eqn.params["prevent_cse"]
    return jax.checkpoint(
        lambda args: replay.run(eqn.params["jaxpr"], args, wanted),
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
        policy=eqn.params["policy"],
    )(args)


def _elementwise(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value] | None:
    if len(args) != 1:
        return None
    return [args[0].map(lambda array: jaxprs.bind(eqn, [array])[0])]


def _transpose(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    moved = args[0].map(lambda array: jaxprs.bind(eqn, [array])[0])
    box = tuple(moved.box[axis] for axis in eqn.params["permutation"])
    return [Sliced(moved.base, moved.live, box, moved.source)]


def _slice(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value] | None:
    if any(stride != 1 for stride in eqn.params["strides"] or ()):
        return None
    return [args[0].window(eqn.params["start_indices"], eqn.params["limit_indices"])]


_RULES: dict[str, PrimitiveRule] = {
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
    "name": _elementwise,
    "pvary": _elementwise,
}
