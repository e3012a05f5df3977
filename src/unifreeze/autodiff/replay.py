"""Replays a jaxpr, keeping trained slices apart from their frozen arrays for as long as it can."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.frozen import FROZEN_OUTSIDE
from unifreeze.autodiff.prepared import Preparations, deferred
from unifreeze.autodiff.values import (
    Composite,
    Deferred,
    LowRank,
    Sliced,
    Trained,
    Value,
    array_of,
    read,
    trains,
)

# A deferred layer stays so through the first, and is passed on into the second. The third need it
# for their backward pass, but not their own result, so it costs nothing to have them read it again.
_CHEAP = frozenset(
    {"convert_element_type", "copy", "name", "pvary", "stop_gradient", "sharding_constraint"}
    | {"transpose", "reshape", "squeeze", "broadcast_in_dim", "slice"}
)
_CALLS = frozenset({"jit", "remat", "scan"})
_PRODUCTS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated"})


@dataclass
class Replay:
    """One pass over a loss."""

    rules: Mapping[str, "PrimitiveRule"]
    flatten: bool = False
    """Whether every `jit` is opened, and not only those that are given a slice."""
    dense: dict[int, str] = field(default_factory=dict)
    """By parameter position, the first operation that needed a sliced array whole."""
    loop_constants: frozenset[int] = frozenset()
    """The sliced parameters that every turn of a loop around this place is given whole."""
    composite_rules: Mapping[type, Mapping[str, "PrimitiveRule"]] = field(default_factory=dict)
    """For each kind of `Composite`, the operations that it goes through in its parts."""
    doubts: set[tuple[int, str]] = field(default_factory=set)
    """Adapted parameters that were used as if their `heads`, or their `layers`, were none."""

    def run(self, jaxpr: Any, args: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
        """The results of `jaxpr`. Only those that are `wanted` need pass gradients."""
        jaxpr, env = jaxprs.opened(jaxpr)
        env.update(zip(jaxpr.invars, args, strict=True))
        targets = [var for var, keep in zip(jaxpr.outvars, wanted, strict=True) if keep]
        # Nothing may read such a check's result, and it has to see the gradient all the same.
        targets += [e.outvars[0] for e in jaxpr.eqns if e.primitive is FROZEN_OUTSIDE]
        _, needed = jaxprs.ancestry(jaxpr.eqns, targets, effects=True)

        preparations = Preparations(jaxpr, env, lambda eqn, x: self.apply(eqn, [x], [True])[0])

        def apply(eqn: JaxprEqn, args: list[Value]) -> list[Value]:
            # What `precompute` has stored is valid only for the very same trunk.
            if eqn.primitive.name == "scan" and not self.flatten:
                args = preparations.deferred(eqn, args)
            return self.apply(eqn, args, [var in needed for var in eqn.outvars])

        return jaxprs.evaluate(jaxpr.eqns, env, jaxpr.outvars, apply)

    def in_loop(self, constants: Sequence[Value]) -> "Replay":
        """This pass, for the body of a loop that has these constants."""
        sources = {value.source for value in constants if isinstance(value, Sliced)}
        return replace(self, loop_constants=self.loop_constants | sources)

    def densify(self, value: Value, reason: str) -> Any:
        """`value` as one array. `reason` is noted, unless this is only a few rows of a table."""
        value = read(value)
        array = array_of(value)
        if isinstance(value, Sliced):
            self.dense.setdefault(value.source, reason)
        if isinstance(value, LowRank) and 8 * array.size > value.matrix_size:
            self.dense.setdefault(value.source, reason)
        return array

    def whole(self, value: Value, reason: str) -> Value:
        """Like `densify`, but the result still says whether it trains."""
        return Trained(self.densify(value, reason)) if trains(value) else array_of(value)

    def arrays(self, results: Sequence[Value], wanted: Sequence[bool], reason: str) -> list[Any]:
        """The results of a body as arrays. Those that are not `wanted` cost nothing."""
        pairs = zip(results, wanted, strict=True)
        return [self.densify(x, reason) if keep else array_of(x) for x, keep in pairs]

    def lazily(self, eqn: JaxprEqn, base: Value) -> Value:
        """The one result of `eqn` for the base of a composite, put off where that is cheap."""
        if isinstance(base, Composite | Trained) or jaxprs.operation(eqn) not in _CHEAP:
            return self.apply(eqn, [base], [True])[0]
        return deferred(eqn, base, lambda eqn, x: self.apply(eqn, [x], [True])[0])

    def apply(self, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
        """The results of one operation."""
        name = jaxprs.operation(eqn)
        if not any(wanted) and not eqn.effects:
            return jaxprs.bind(eqn, [_without_gradient(arg) for arg in args])
        if name not in _CALLS and any(isinstance(arg, Composite) for arg in args):
            return self._apply_to_composite(eqn, args, wanted)
        if name not in _CALLS and any(isinstance(arg, Deferred) for arg in args):
            return self._apply_to_deferred(eqn, args, wanted)
        if name == "stop_gradient" and not self.flatten:
            return [_stopped(eqn, args[0])]
        apart = any(isinstance(arg, Sliced | Deferred | Composite) for arg in args)
        if name in self.rules and (apart or (self.flatten and name == "jit")):
            results = self.rules[name](self, eqn, args, wanted)
            if results is not None:
                return results
        results = jaxprs.bind(eqn, [self.densify(arg, name) for arg in args])
        return [Trained(result) for result in results] if any(map(trains, args)) else results

    def _apply_to_composite(
        self, eqn: JaxprEqn, args: list[Value], wanted: list[bool]
    ) -> list[Value]:
        name = jaxprs.operation(eqn)
        kind = next(x for x in self.composite_rules if any(isinstance(arg, x) for arg in args))
        rule = self.composite_rules[kind].get(name)
        if rule and (results := rule(self, eqn, args, wanted)) is not None:
            return results
        joined = [self.whole(arg, name) if isinstance(arg, Composite) else arg for arg in args]
        return self.apply(eqn, joined, wanted)

    def _apply_to_deferred(
        self, eqn: JaxprEqn, args: list[Value], wanted: list[bool]
    ) -> list[Value]:
        def apply(args: list[Value]) -> list[Value]:
            return self.apply(eqn, list(map(read, args)), wanted)

        name = jaxprs.operation(eqn)
        if name in _CHEAP and len(args) == 1:
            return [args[0].then(lambda value: apply([value])[0])]
        if name in _PRODUCTS and any(map(trains, args)):
            return jax.checkpoint(apply, prevent_cse=False)(args)
        return apply(args)


def _without_gradient(value: Value) -> Any:
    value = read(value)
    return value.base if isinstance(value, Sliced) and not value.stale else array_of(value)


def _stopped(stop_gradient: JaxprEqn, value: Value) -> Value:
    if isinstance(value, Sliced) and value.stale:
        return value.map(lambda array: jaxprs.bind(stop_gradient, [array])[0])
    return jaxprs.bind(stop_gradient, [_without_gradient(value)])[0]


PrimitiveRule = Callable[[Replay, JaxprEqn, list[Value], list[bool]], list[Value] | None]
"""Gives an equation's results from arguments of which one is sliced, or `None` if it cannot."""
