"""Branches and `while` loops, into which adapted and 8-bit arrays go in their parts."""

from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.copies import unchanged_results, with_held
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import Composite, Trained, Value, array_of, trains


def cond(
    replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]
) -> list[Value] | None:
    if eqn.params.get("branches_platforms"):
        return None
    operands = _handed_in(replay, args[1:], "cond")

    def branch(jaxpr: Any) -> Any:
        return lambda: replay.arrays(replay.run(jaxpr, operands, wanted), wanted, "cond")

    return _marked(lax.switch(array_of(args[0]), list(map(branch, eqn.params["branches"]))), args)


def while_loop(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> list[Value]:
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    # Under `vmap` a loop can have one condition for each example, which only JAX's own can run.
    if jaxprs.types(jaxprs.opened(test)[0].outvars)[0].shape:
        return _marked(jaxprs.bind(eqn, [replay.densify(arg, "while") for arg in args]), args)
    first, count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    given = _handed_in(replay, args, "while")
    of_test, of_body, carried = given[:first], given[first : first + count], given[first + count :]
    held = {i: carried[i] for i, j in unchanged_results(body).items() if j == count + i}

    def run(jaxpr: Any, constants: list[Value], carry: list[Any], wanted: list[bool]) -> list[Any]:
        results = replay.run(jaxpr, [*constants, *with_held(_marked(carry, args), held)], wanted)
        return [replay.densify(x, "while") for x, keep in zip(results, wanted, strict=True) if keep]

    results = lax.while_loop(
        lambda carry: run(test, of_test, carry, [True])[0],
        lambda carry: run(body, of_body, carry, [i not in held for i in range(len(carried))]),
        [replay.densify(value, "while") for i, value in enumerate(carried) if i not in held],
    )
    return with_held(_marked(results, args), held)


def _handed_in(replay: Replay, args: list[Value], reason: str) -> list[Value]:
    return [x if isinstance(x, Composite) else replay.whole(x, reason) for x in args]


def _marked(arrays: list[Any], args: list[Value]) -> list[Value]:
    return list(map(Trained, arrays)) if any(map(trains, args)) else arrays
