"""Tracing a loss whose custom derivatives close over its own values.

JAX traces such a derivative only when it is needed, and by then the trace of the loss is over.
So the backward pass of such a loss is traced at once, together with the forward pass.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.errors import SpecError


def trace_for_later(
    fn: Callable[..., list[Any]], types: Sequence[list[Any]], varying: Collection[int]
) -> Any:
    """The jaxpr of `fn`, a function of lists of arrays, such that it can be differentiated later.

    `varying` holds the positions, among all the arrays, of those that may be asked for a gradient.
    """
    traced = jax.make_jaxpr(fn)(*types)
    if not closes_over_tracers(traced):
        return traced
    return jax.make_jaxpr(lambda *args: _with_backward_pass(fn, args, varying))(*types)


def closes_over_tracers(traced: Any, alive: Sequence[Any] = ()) -> bool:
    """Whether a custom derivative in this jaxpr closes over a tracer, other than those `alive`."""
    eqns = (inner for eqn in jaxprs.opened(traced)[0].eqns for inner in jaxprs.nested(eqn))
    known = set(map(id, alive))
    return any(id(tracer) not in known for eqn in eqns for tracer in _closed_over(eqn))


def _closed_over(eqn: JaxprEqn) -> list[Any]:
    """The tracers that the derivative of `eqn` reads, or the error that stands for one."""
    if not jaxprs.operation(eqn).lower().startswith("custom"):
        return []
    # What the function itself closes over comes first, and may not be differentiated.
    first = eqn.params.get("num_consts", 0)

    def backward(args: list[Any]) -> Any:
        outputs, pull, _ = _vjp(lambda args: jaxprs.bind(eqn, args), args, range(first, len(args)))
        return pull(outputs)

    try:
        traced = jax.make_jaxpr(backward)([atom.aval for atom in eqn.invars])
    except Exception as error:  # A frozen layer need not have a derivative at all.
        return [error] if isinstance(error, jax.errors.UnexpectedTracerError) else []
    return [value for value in traced.consts if isinstance(value, Tracer)]


def _inexact(arrays: Sequence[Any], positions: Collection[int]) -> dict[int, Any]:
    return {i: arrays[i] for i in positions if jnp.issubdtype(arrays[i].dtype, jnp.inexact)}


def _vjp(fn: Callable[[list[Any]], list[Any]], args: list[Any], varying: Collection[int]) -> Any:
    """The floating-point results by position, their backward pass, and all the results."""

    def of_varying(given: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
        results = fn([given.get(i, arg) for i, arg in enumerate(args)])
        return _inexact(results, range(len(results))), results

    return jax.vjp(of_varying, _inexact(args, varying), has_aux=True)


def _with_backward_pass(
    fn: Callable[..., list[Any]], args: Sequence[list[Any]], varying: Collection[int]
) -> list[Any]:
    arrays, treedef = jax.tree.flatten(args)
    inputs = _inexact(arrays, varying)
    stopped = [lax.stop_gradient(x) if i in inputs else x for i, x in enumerate(arrays)]
    outputs, pull, results = _vjp(lambda arrays: fn(*treedef.unflatten(arrays)), stopped, varying)
    jaxpr, saved = jaxprs.opened(jax.make_jaxpr(pull)(outputs))
    names, positions = [*saved, *jaxpr.invars], sorted(inputs)

    @jax.custom_vjp
    def attached(inputs: dict[int, Any], outputs: dict[int, Any], saved: list[Any]) -> Any:
        return outputs

    def backward(kept: Any, cotangents: dict[int, Any]) -> tuple[Any, None, None]:
        saved = _only_once(*kept)
        env = dict(zip(names, [*saved, *jax.tree.leaves(cotangents)], strict=True))
        gradients = jaxprs.evaluate(jaxpr.eqns, env, jaxpr.outvars)
        return dict(zip(positions, gradients, strict=True)), None, None

    attached.defvjp(lambda inputs, outputs, saved: (outputs, (inputs, saved)), backward)
    outputs = attached(inputs, outputs, list(saved.values()))
    return [outputs.get(i, result) for i, result in enumerate(results)]


@jax.custom_jvp
def _only_once(inputs: dict[int, Any], saved: list[Any]) -> list[Any]:
    """`saved`, which depends on `inputs` in a way that JAX no longer sees."""
    return saved


@_only_once.defjvp
def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise SpecError(
        "precompute gives no second derivative of a loss in which a custom derivative closes over "
        "an array. Pass that array as an argument of the function with the custom derivative."
    )
