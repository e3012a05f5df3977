"""What a model does to a stack just before it scans it: a transpose, a cast or a slice.

Done to the whole stack, each would copy it. So they are done to each layer, as it is read.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.values import (
    Composite,
    Deferred,
    Sliced,
    Trained,
    Value,
    frozen_slice,
    read,
    trains,
)


class Preparations:
    """Those of one jaxpr. `env` has its values so far, and `apply` replays an operation on one."""

    def __init__(
        self, jaxpr: Jaxpr, env: Mapping[Var, Value], apply: Callable[[JaxprEqn, Value], Value]
    ) -> None:
        self._env, self._apply = env, apply
        self._makers = {eqn.outvars[0]: eqn for eqn in jaxpr.eqns if _acts_on_each_layer(eqn)}

    def deferred(self, scan: JaxprEqn, args: list[Value]) -> list[Value]:
        """The arguments of `scan`. If a stack comes from a sliced one, none is prepared whole."""
        first = sum(jaxprs.scan_arity(scan))
        if not any(map(self._comes_from_sliced, jaxprs.variables(scan.invars[first:]))):
            return args
        return [
            self._deferred(var) if i >= first and isinstance(var, Var) else arg
            for i, (var, arg) in enumerate(zip(scan.invars, args, strict=True))
        ]

    def _comes_from_sliced(self, var: Any) -> bool:
        if isinstance(self._env[var], Sliced):
            return True
        return var in self._makers and self._comes_from_sliced(self._makers[var].invars[0])

    def _deferred(self, var: Any) -> Value:
        value, eqn = self._env[var], self._makers.get(var)
        if eqn is None or isinstance(value, Trained | Composite):
            return value
        source = self._deferred(eqn.invars[0])
        if isinstance(source, Composite):
            return value
        return replace(deferred(eqn, source, self._apply), trains=trains(value))


def deferred(eqn: JaxprEqn, source: Value, apply: Callable[[JaxprEqn, Value], Value]) -> Deferred:
    """What `apply` gives for `eqn` and `source`, but only when it is read, or a layer of it is."""

    def slicer(source: Value, axis: int, index: Any, count: int) -> Any:
        if eqn.primitive.name == "transpose":
            axis = eqn.params["permutation"][axis]
        if eqn.primitive.name != "slice":
            return jaxprs.bind(eqn, [frozen_slice(source, axis, index, count)])[0]
        starts, stops = list(eqn.params["start_indices"]), list(eqn.params["limit_indices"])
        layers = frozen_slice(source, axis, index + starts[axis], count)
        starts[axis], stops[axis] = 0, count
        return lax.slice(layers, starts, stops)

    by_layer = slicer if _acts_on_each_layer(eqn) else None
    return Deferred(source, lambda source: apply(eqn, read(source)), trains(source), by_layer)


def _acts_on_each_layer(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in ("transpose", "convert_element_type", "slice"):
        return False
    has_strides = any(stride != 1 for stride in eqn.params.get("strides") or ())
    return isinstance(eqn.invars[0], Var) and not has_strides
