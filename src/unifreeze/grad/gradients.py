"""`value_and_grad` and `grad` for a model under a spec."""

import functools
from collections.abc import Callable
from typing import Any

from unifreeze.backends import mutable
from unifreeze.backends.flat import flatten, zero
from unifreeze.grad.flat import differentiate
from unifreeze.plan.compiled import Plan, SpecLike, bind
from unifreeze.spec.rules import Rules
from unifreeze.view.view import View


def value_and_grad(
    fn: Callable[..., Any], spec: SpecLike, *, has_aux: bool = False, backend: str | None = None
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad` on the first argument, without the work for what is frozen.

    The gradients have the model's structure and full shapes, and are zero where it is frozen.
    NNX objects among the arguments see the changes that `fn` makes to their state.
    """
    compiled = spec if isinstance(spec, Plan) else Rules.parse(spec)
    plans: dict[View, Plan] = {}

    @functools.wraps(fn)
    def wrapped(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        flat = flatten(params, backend)
        if flat.view not in plans:
            plans[flat.view] = bind(params, compiled, backend)[1]
        plan = plans[flat.view]

        def of_leaves(values: list[Any]) -> tuple[Any, Any]:
            model, (own_args, own_kwargs) = flat.rebuild(values), mutable.detach((args, kwargs))
            changes = mutable.watch((model, own_args, own_kwargs))
            out = fn(model, *own_args, **own_kwargs)
            loss, aux = out if has_aux else (out, None)
            return loss, (aux, changes())

        result = differentiate(of_leaves, flat.values, plan.trained)
        aux, changes = result.aux
        mutable.absorb((params, args, kwargs), changes)
        grads = [
            zero(leaf, value) if region is None else region.put(zero(leaf, value), gradient)
            for leaf, value, region, gradient in zip(
                flat.view.leaves, flat.values, plan.trained, result.gradients, strict=True
            )
        ]
        return ((result.loss, aux) if has_aux else result.loss), flat.rebuild(grads)

    return wrapped


def grad(
    fn: Callable[..., Any], spec: SpecLike, *, has_aux: bool = False, backend: str | None = None
) -> Callable[..., Any]:
    """Like `jax.grad`; see `value_and_grad`."""
    both = value_and_grad(fn, spec, has_aux=has_aux, backend=backend)

    @functools.wraps(fn)
    def wrapped(params: Any, *args: Any, **kwargs: Any) -> Any:
        value, grads = both(params, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped
