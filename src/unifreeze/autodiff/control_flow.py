"""Branches and `while` loops, into which adapted and 8-bit arrays go in their parts."""

from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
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
    first, count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    constants = _handed_in(replay, args[: first + count], "while")

    def run(name: str, own: list[Value], carry: list[Any]) -> list[Any]:
        wanted = [True] * len(jaxprs.opened(eqn.params[name])[0].outvars)
        results = replay.run(eqn.params[name], [*own, *_marked(carry, args)], wanted)
        return replay.arrays(results, wanted, "while")

    # Under `vmap` a loop can have one condition for each example, which only JAX's own can run.
    if jaxprs.types(jaxprs.opened(eqn.params["cond_jaxpr"])[0].outvars)[0].shape:
        return _marked(jaxprs.bind(eqn, [replay.densify(arg, "while") for arg in args]), args)
    results = lax.while_loop(
        lambda carry: run("cond_jaxpr", constants[:first], carry)[0],
        lambda carry: run("body_jaxpr", constants[first:], carry),
        [replay.densify(arg, "while") for arg in args[first + count :]],
    )
    return _marked(results, args)


def _handed_in(replay: Replay, args: list[Value], reason: str) -> list[Value]:
    return [x if isinstance(x, Composite) else replay.whole(x, reason) for x in args]


def _marked(arrays: list[Any], args: list[Value]) -> list[Value]:
    return list(map(Trained, arrays)) if any(map(trains, args)) else arrays
