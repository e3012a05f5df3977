"""Which results of a jaxpr are only copies of its arguments.

A framework's own `jit`, `remat` or `scan` hands back every parameter that it was given.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from unifreeze.autodiff import jaxprs

_SAME_VALUE = frozenset({"copy", "name", "sharding_constraint", "reshard"})


class Origin(NamedTuple):
    """The variable of which a value is a copy, and the order in which it has that one's axes."""

    source: Any
    axes: tuple[int, ...]

    def transposed(self, axes: Sequence[int]) -> "Origin":
        return Origin(self.source, tuple(self.axes[axis] for axis in axes))


def origins(jaxpr: Jaxpr) -> list[Origin]:
    """The origin of each result. One that is no copy is its own."""
    known: dict[Any, Origin] = {}

    def origin(atom: Any) -> Origin:
        axes = _own_axes(atom)
        if isinstance(atom, Literal):
            return Origin(id(atom.val), axes)
        return known.get(atom, Origin(atom, axes))

    for eqn in jaxpr.eqns:
        for result, (argument, axes) in copies(eqn).items():
            known[eqn.outvars[result]] = origin(eqn.invars[argument]).transposed(axes)
    return list(map(origin, jaxpr.outvars))


def copies(eqn: JaxprEqn) -> dict[int, tuple[int, Sequence[int]]]:
    """For each result that is a copy of an argument: that argument's position, and its axes."""
    name, params = jaxprs.operation(eqn), jaxprs.parameters(eqn)
    if name == "transpose":
        return {0: (0, params["permutation"])}
    if name in _SAME_VALUE:
        return {0: (0, _own_axes(eqn.outvars[0]))}
    if name == "cond":
        first, *others = map(unchanged_results, params["branches"])
        same = {k: i + 1 for k, i in first.items() if all(x.get(k) == i for x in others)}
        return {k: (i, _own_axes(eqn.outvars[k])) for k, i in same.items()}
    if name == "while":
        of_test, of_body = params["cond_nconsts"], params["body_nconsts"]
        held = (k for k, i in unchanged_results(params["body_jaxpr"]).items() if i == of_body + k)
        return {k: (of_test + of_body + k, _own_axes(eqn.outvars[k])) for k in held}
    if name not in ("jit", "remat", "scan"):
        return {}
    body, _ = jaxprs.opened(params["jaxpr"])
    positions = {var: i for i, var in enumerate(body.invars)}
    found = {
        result: (positions[source], axes)
        for result, (source, axes) in enumerate(origins(body))
        if source in positions
    }
    if name != "scan":
        return dict(found)
    consts, carried = jaxprs.scan_arity(eqn)
    passed: dict[int, tuple[int, Sequence[int]]] = {}
    for result, (argument, axes) in found.items():
        if result >= carried and argument >= consts + carried:
            passed[result] = argument, (0, *(axis + 1 for axis in axes))
        elif result < carried and argument == consts + result and axes == tuple(sorted(axes)):
            passed[result] = argument, axes
    return passed


def _own_axes(atom: Any) -> tuple[int, ...]:
    return tuple(range(getattr(atom.aval, "ndim", 0)))


def unchanged_results(jaxpr: Any) -> dict[int, int]:
    """For each result that is an argument just as it was given, the position of that argument."""
    jaxpr, _ = jaxprs.opened(jaxpr)
    positions = {var: i for i, var in enumerate(jaxpr.invars)}
    return {
        result: positions[source]
        for result, (source, axes) in enumerate(origins(jaxpr))
        if source in positions and list(axes) == sorted(axes)
        if source.aval == jaxpr.outvars[result].aval
    }


def with_held(carry: Sequence[Any], held: Mapping[int, Any]) -> list[Any]:
    """A loop's whole carry, from what it changes and what it holds at these positions."""
    changed = iter(carry)
    return [held[i] if i in held else next(changed) for i in range(len(carry) + len(held))]
