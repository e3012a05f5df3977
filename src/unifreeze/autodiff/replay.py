"""Replays a jaxpr, keeping trained slices apart from their frozen arrays for as long as it can."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.frozen import FROZEN_OUTSIDE
from unifreeze.autodiff.values import Sliced, Trained, Value, array_of, trains


@dataclass
class Replay:
    """One pass over a loss.

    `dense` collects, by parameter position, the first operation that needed a sliced array
    whole. With `flatten`, every `jit` is opened, and not only those that are given a slice.
    """

    rules: Mapping[str, "PrimitiveRule"]
    flatten: bool = False
    dense: dict[int, str] = field(default_factory=dict)

    def run(self, jaxpr: Any, args: Sequence[Value], wanted: Sequence[bool]) -> list[Value]:
        """The results of `jaxpr`. Only those that are `wanted` need pass gradients."""
        jaxpr, env = jaxprs.opened(jaxpr)
        env.update(zip(jaxpr.invars, args, strict=True))
        targets = [var for var, keep in zip(jaxpr.outvars, wanted, strict=True) if keep]
        # Nothing may read such a check's result, and it has to see the gradient all the same.
        targets += [e.outvars[0] for e in jaxpr.eqns if e.primitive is FROZEN_OUTSIDE]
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
        if name in self.rules and (sliced or (self.flatten and name == "jit")):
            results = self.rules[name](self, eqn, args, wanted)
            if results is not None:
                return results
        results = jaxprs.bind(eqn, [self.densify(arg, name) for arg in args])
        return [Trained(result) for result in results] if any(map(trains, args)) else results


def _without_gradient(value: Value) -> Any:
    return value.base if isinstance(value, Sliced) else array_of(value)


PrimitiveRule = Callable[[Replay, JaxprEqn, list[Value], list[bool]], list[Value] | None]
"""Gives an equation's results from arguments of which one is sliced, or `None` if it cannot."""
