"""`value_and_grad` and `grad` for a model under a spec."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.autodiff import frozen
from unifreeze.autodiff.closures import closes_over_tracers
from unifreeze.autodiff.differentiate import CLOSURE, Differentiated, differentiate
from unifreeze.autodiff.pairs import is_in_parts, replayed
from unifreeze.autodiff.scanned_axes import check_layer_axes
from unifreeze.autodiff.shaped_call import ShapedCall, loss_and_aux
from unifreeze.autodiff.writes import only_passed_along
from unifreeze.backends import mutable
from unifreeze.backends.flat import FlatModel, flatten, zero
from unifreeze.planning.adapters import SLICE
from unifreeze.planning.arguments import model_and_others, refuse_function_of_halves
from unifreeze.planning.guessed_layers import guessed_layers
from unifreeze.planning.halves import Adapted, Around, Pair
from unifreeze.planning.plan import Plan, SpecLike, bind, parsed
from unifreeze.view.view import View


def value_and_grad(
    fn: Callable[..., Any], spec: SpecLike, *, has_aux: bool = False, backend: str | None = None
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad` on the first argument, without the work for what is frozen.

    Use it under `jax.jit` in every training step. It also skips the frozen layers of a `scan` and
    the frozen rows of an embedding. NNX objects and variables among the arguments see the changes
    that `fn` makes to them.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> def loss(params, x):
        ...     return (x @ params["body"]["kernel"] @ params["head"]["kernel"]).sum()
        >>> value, grads = unifreeze.value_and_grad(loss, "train @head")(params, jnp.ones(4))
        >>> print(value, grads["body"]["kernel"][0], grads["head"]["kernel"][0])
        32.0 [0. 0. 0. 0.] [4. 4.]

    Args:
        fn: A function whose first argument is the model, and which gives a scalar.
        spec: What trains.
        has_aux: Whether `fn` gives a pair, `(loss, aux)`.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A function with the arguments of `fn`, which gives `(value, gradients)`. The gradients have
        the model's structure and full shapes, and are zero where it is frozen.
    """
    refuse_function_of_halves(fn, "value_and_grad")
    compiled = parsed(spec)
    plans: dict[View, Plan] = {}

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        params, args, kwargs = model_and_others(args, kwargs)
        flat = flatten(params, backend)
        if flat.view not in plans:
            plans[flat.view] = bind(params, compiled, backend)[1]
        plan = plans[flat.view]

        result = _differentiate(fn, flat, plan, args, kwargs, has_aux)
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
    """Like `jax.grad` on the first argument, without the work for what is frozen.

    Use it in place of `value_and_grad` where you do not need the value.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> def loss(params, x):
        ...     return (x @ params["body"]["kernel"] @ params["head"]["kernel"]).sum()
        >>> grads = unifreeze.grad(loss, "train head.kernel[:, -1]")(params, jnp.ones(4))
        >>> print(grads["head"]["kernel"][0])
        [0. 4.]

    Args:
        fn: A function whose first argument is the model, and which gives a scalar.
        spec: What trains.
        has_aux: Whether `fn` gives a pair, `(loss, aux)`.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A function with the arguments of `fn`, which gives the gradients, or with `has_aux`
        `(gradients, aux)`.
    """
    both = value_and_grad(fn, spec, has_aux=has_aux, backend=backend)

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return wrapped


def dense_arrays(
    fn: Callable[..., Any],
    params: Any,
    spec: SpecLike,
    /,
    *args: Any,
    has_aux: bool = False,
    backend: str | None = None,
    **kwargs: Any,
) -> dict[str, str]:
    """The sliced or adapted arrays that `value_and_grad` and `on_parts` treat as a whole.

    Use it when a slice or `lora` saves less than you expected. Time and memory are lost, and in 16
    bits so is what a merge rounds away. Unlike `grad`, this answers at once and makes no function.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> def loss(params, x):
        ...     return (x @ params["body"]["kernel"] @ jnp.tanh(params["head"]["kernel"])).sum()
        >>> unifreeze.dense_arrays(loss, params, "train *.kernel[:, -1]", jnp.ones(4))
        {'head.weight': 'tanh'}

    Args:
        fn: The loss. It is traced and never run, so shapes will do in place of arrays.
        params: The model, in any framework.
        spec: What trains.
        *args: The other arguments of `fn`.
        has_aux: Whether `fn` gives a pair, `(loss, aux)`.
        backend: The framework of plain dicts, in place of a guess.
        **kwargs: The keyword arguments of `fn`.

    Returns:
        Each such array's path, with the operation that needs it whole.
    """
    refuse_function_of_halves(fn, "dense_arrays")
    flat, plan = bind(params, spec, backend, takes_lora=True)
    dense = dense_leaves(ShapedCall(fn, flat, (args, kwargs), has_aux), plan)
    return {plan.view.path(i): dense[i] for i in plan.view.ordered if i in dense}


def dense_leaves(call: ShapedCall, plan: Plan) -> dict[int, str]:
    """What `dense_arrays` gives, by the position of each leaf."""
    dense: dict[int, str] = {}

    def trace(arrays: dict[int, Any], arguments: list[Any]) -> None:
        args, kwargs = call.others.fill(arguments)
        model = call.holding(arrays)
        dense.update(_differentiate(call.fn, model, plan, args, kwargs, call.has_aux).dense)

    def trace_with_adapters(arrays: dict[int, Any], arguments: list[Any]) -> None:
        def loss(trained: dict[int, Any]) -> Any:
            return call.run(call.holding(arrays).replaced(trained), arguments)[0]

        pairs = {i: _pair(plan, i, arrays[i]) for i, region in enumerate(plan.trained) if region}
        traced = jax.make_jaxpr(loss)({i: arrays[i] for i in pairs})
        check_layer_axes(guessed_layers(plan), traced, list(pairs))
        if closes_over_tracers(traced, alive=traced.consts):
            dense.update((i, CLOSURE) for i, pair in pairs.items() if is_in_parts(pair))
        else:
            dense.update(replayed(traced, pairs, [True])[1].dense)

    jax.eval_shape(trace_with_adapters if plan.adapters else trace, call.arrays, call.arguments)
    return dense


def _pair(plan: Plan, i: int, array: Any) -> Pair:
    """What the halves would hold for a leaf in which something trains, with factors of zeros."""
    region, adapters = plan.direct[i], plan.adapters.get(i)
    if adapters is None:
        assert region is not None
        return Pair(region.take(array), None if region.whole else Around(array, region), ())
    trained = {SLICE: region.take(array)} if region else {}
    for adapter in adapters.each:
        shapes = zip(adapter.names, adapters.factor_shapes(adapter), strict=True)
        trained |= {name: jnp.zeros(shape, array.dtype) for name, shape in shapes}
    return Pair(trained, Adapted(array, adapters), ())


def _differentiate(
    fn: Callable[..., Any], flat: FlatModel, plan: Plan, args: Any, kwargs: Any, has_aux: bool
) -> Differentiated:
    """Its `aux` is `fn`'s own, and the changes that `fn` made to NNX objects."""
    mutable.refuse_refs(flat)

    def of_leaves(values: list[Any]) -> tuple[Any, Any]:
        model, (own_args, own_kwargs) = flat.rebuild(values), mutable.detach((args, kwargs))
        watch = mutable.Watch((model, own_args, own_kwargs))
        loss, aux = loss_and_aux(fn(model, *own_args, **own_kwargs), has_aux)
        return loss, (aux, *watch.changes())

    # As under `jax.grad`, a NumPy parameter becomes one that a tracer can index, frozen or not.
    values = [
        jnp.asarray(value) if pieces else value
        for value, pieces in zip(flat.values, plan.pieces, strict=True)
    ]
    guesses = guessed_layers(plan)
    check = functools.partial(check_layer_axes, guesses) if guesses else None
    with frozen.differentiating(
        lambda: frozen.Asked(plan.view, plan.trained, repr(str(plan.rules)))
    ):
        result = differentiate(of_leaves, values, plan.trained, check)
    aux, changes, replaced = result.aux
    unchanged = only_passed_along(replaced, lambda: of_leaves(values)[1][-1])
    return result._replace(aux=(aux, mutable.without(changes, unchanged)))
