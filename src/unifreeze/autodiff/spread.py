"""Follows marks from the inputs of a jaxpr to its results, through calls, branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.marks import (
    Marks,
    are_equal,
    combined,
    merged,
    merged_along,
    rearranged,
    stacked,
    unstacked,
)

_CALLS = frozenset(
    {"jit", "remat", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "shard_map"}
)
_MOST_TURNS = 512
"""A longer loop goes over time or tokens, not layers, so its turns are not told apart."""


class Spread:
    """A subclass says what its bits mean, in `constant` and `computed`."""

    def constant(self, value: Any) -> Marks:
        """The marks of a number or an array that the program holds."""
        raise NotImplementedError

    def computed(self, eqn: JaxprEqn, args: list[Marks]) -> Marks:
        """The marks of each result of an operation that does more than move elements about."""
        raise NotImplementedError

    def run(self, traced: Any, args: Sequence[Marks]) -> list[Marks]:
        """The marks of the results of a jaxpr, from those of its arguments."""
        jaxpr, constants = jaxprs.opened(traced)
        known = {var: self.constant(value) for var, value in constants.items()}
        known.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> Marks:
            return self.constant(atom.val) if isinstance(atom, Literal) else known[atom]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self.apply(eqn, [*map(read, eqn.invars)]), strict=True))
        return list(map(read, jaxpr.outvars))

    def apply(self, eqn: JaxprEqn, args: list[Marks]) -> list[Marks]:
        """The marks of the results of any one operation."""
        name = jaxprs.operation(eqn)
        if name == "scan":
            return self._scan(eqn, args)
        if name == "while":
            first, count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
            body, constants = eqn.params["body_jaxpr"], args[first : first + count]
            return _settled(lambda x: self.run(body, [*constants, *x]), args[first + count :])
        if name == "cond":
            branches = (self.run(branch, args[1:]) for branch in eqn.params["branches"])
            return list(map(combined, zip(*branches, strict=True)))
        if name in _CALLS and (results := self._call(eqn, args)) is not None:
            return results
        results = rearranged(eqn, args)
        return [self.computed(eqn, args)] * len(eqn.outvars) if results is None else results

    def _call(self, eqn: JaxprEqn, args: list[Marks]) -> list[Marks] | None:
        for body in jaxprs.held(eqn):
            inner, _ = jaxprs.opened(body)
            if (len(inner.invars), len(inner.outvars)) == (len(args), len(eqn.outvars)):
                results = self.run(body, _handed_over(args, eqn.invars, inner.invars))
                return _handed_over(results, inner.outvars, eqn.outvars)
        return None

    def _scan(self, eqn: JaxprEqn, args: list[Marks]) -> list[Marks]:
        first, carried = jaxprs.scan_arity(eqn)
        constants, carry, xs = args[:first], args[first : first + carried], args[first + carried :]
        length, direction = eqn.params["length"], -1 if eqn.params["reverse"] else 1

        def turn(carry_and_x: list[Marks]) -> list[Marks]:
            return self.run(eqn.params["jaxpr"], [*constants, *carry_and_x])

        if not 0 < length <= _MOST_TURNS:
            any_x = [unstacked(merged_along(x, [0]), 0, 0) for x in xs]
            carry = _settled(lambda carry: turn([*carry, *any_x])[:carried], carry)
            return [*carry, *map(merged, turn([*carry, *any_x])[carried:])]
        last, results, ys = None, [], []
        for i in range(length)[::direction]:
            given = [*carry, *(unstacked(x, 0, i) for x in xs)]
            if last is None or not are_equal(given, last):
                last, results = given, turn(given)
            carry = results[:carried]
            ys.append(results[carried:])
        columns = zip(zip(*ys[::direction], strict=True), eqn.outvars[carried:], strict=True)
        return [*carry, *(stacked(y, 0, jaxprs.types([var])[0].ndim) for y, var in columns)]


def _settled(turn: Callable[[list[Marks]], list[Marks]], carry: list[Marks]) -> list[Marks]:
    """The marks that a loop's carried values can have after any number of turns."""

    def grown(old: Marks, new: Marks) -> Marks:
        # Marks might go on spreading along an axis, one element a turn. So they are merged.
        both = combined([old, new])
        return old if are_equal([old], [both]) else merged(both)

    while not are_equal(after := list(map(grown, carry, turn(carry))), carry):
        carry = after
    return carry


def _handed_over(marks: Sequence[Marks], givers: Any, takers: Any) -> list[Marks]:
    """Across a `shard_map`, the positions on an axis that is split are not told apart."""

    def fitted(marks: Marks, old: Any, new: Any) -> Marks:
        if isinstance(marks, int) or old.ndim != new.ndim:
            return merged(marks)
        return merged_along(marks, [i for i, n in enumerate(old.shape) if n != new.shape[i]])

    return list(map(fitted, marks, jaxprs.types(givers), jaxprs.types(takers)))
