"""Tells the parameters that a loss wrote to from those that it only passed along.

A framework's own `jit`, `remat` or `scan` gives every parameter a new array with the old values.
To write those back would copy the model on every step.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from unifreeze.autodiff import jaxprs
from unifreeze.backends.mutable import Place, Replaced
from unifreeze.view.leaf import key_data

_SAME_VALUE = frozenset({"copy", "name", "sharding_constraint", "reshard"})


def only_passed_along(replaced: Replaced, run_again: Callable[[], Replaced]) -> set[Place]:
    """Which of the `replaced` parameters are sure to have the values that they had.

    If those values are not known yet, the loss is traced once more, with `run_again`.
    """
    same: Callable[[Any, Any], bool] = _equal_values
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(replaced)):
        try:
            traced, shapes = jax.make_jaxpr(run_again, return_shape=True)()
        except jaxprs.NEEDS_VALUES:
            return set()
        origins = _origins(jaxprs.opened(traced)[0])
        replaced, same = jax.tree.structure(shapes).unflatten(origins), _Origin.__eq__
    return {
        place
        for place, (old, new) in replaced.items()
        if len(old) == len(new) and all(map(same, old, new))
    }


def _equal_values(old: Any, new: Any) -> bool:
    return np.array_equal(key_data(old), key_data(new))


class _Origin(NamedTuple):
    """The variable of which a value is a copy, and the order in which it has that one's axes."""

    source: Any
    axes: tuple[int, ...]

    def transposed(self, axes: Sequence[int]) -> "_Origin":
        return _Origin(self.source, tuple(self.axes[axis] for axis in axes))


def _origins(jaxpr: Jaxpr) -> list[_Origin]:
    """The origin of each result. One that is no copy is its own."""
    known: dict[Any, _Origin] = {}

    def origin(atom: Any) -> _Origin:
        axes = tuple(range(getattr(atom.aval, "ndim", 0)))
        if isinstance(atom, Literal):
            return _Origin(id(atom.val), axes)
        return known.get(atom, _Origin(atom, axes))

    for eqn in jaxpr.eqns:
        for result, (argument, axes) in _copies(eqn).items():
            known[eqn.outvars[result]] = origin(eqn.invars[argument]).transposed(axes)
    return list(map(origin, jaxpr.outvars))


def _copies(eqn: JaxprEqn) -> dict[int, tuple[int, Sequence[int]]]:
    """For each result that is a copy of an argument: that argument's position, and its axes."""
    name, params = jaxprs.operation(eqn), jaxprs.parameters(eqn)
    if name == "transpose":
        return {0: (0, params["permutation"])}
    if name in _SAME_VALUE:
        return {0: (0, range(getattr(eqn.outvars[0].aval, "ndim", 0)))}
    if name not in ("jit", "remat", "scan"):
        return {}
    body, _ = jaxprs.opened(params["jaxpr"])
    positions = {var: i for i, var in enumerate(body.invars)}
    found = {
        result: (positions[source], axes)
        for result, (source, axes) in enumerate(_origins(body))
        if source in positions
    }
    if name != "scan":
        return dict(found)
    consts, carried = jaxprs.scan_arity(eqn)
    copies: dict[int, tuple[int, Sequence[int]]] = {}
    for result, (argument, axes) in found.items():
        if result >= carried and argument >= consts + carried:
            copies[result] = argument, (0, *(axis + 1 for axis in axes))
        elif result < carried and argument == consts + result and axes == tuple(sorted(axes)):
            copies[result] = argument, axes
    return copies
