"""A function of a model, as a function of the model's two halves."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from unifreeze.autodiff import frozen as guard
from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.arrays import split_arrays
from unifreeze.autodiff.closures import closes_over_tracers
from unifreeze.autodiff.model_state import run_with_state
from unifreeze.autodiff.primitives import RULES
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.scanned_axes import check_layer_axes
from unifreeze.autodiff.values import Trained, array_of, value_of
from unifreeze.backends import mutable
from unifreeze.backends.flat import flatten
from unifreeze.errors import SpecError
from unifreeze.planning.arguments import TAKES_HALVES
from unifreeze.planning.halves import Around, Halves, Pair
from unifreeze.regions.region import Region

OfArrays = Callable[[Mapping[int, Any], Any], Any]
"""The user's function, of the arrays in which anything trains and of its other arguments."""


def on_parts(fn: Callable[..., Any], *, with_state: bool = False) -> Callable[..., Any]:
    """`fn` of a model as a function of the two halves of `partition`, which it never joins.

    Use it under `jax.jit` for the loss, and for any other call of the model in a step. It is an
    ordinary JAX function, so its gradient is a tree like the trainable half. The frozen layers of a
    `scan`, and the frozen rows, columns and experts of a matrix, are neither copied nor
    differentiated.

    Examples:
        >>> import jax, jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> def loss(params, x):
        ...     return (x @ params["body"]["kernel"] @ params["head"]["kernel"]).sum()
        >>> trainable, frozen = unifreeze.partition(params, "train head.kernel[:, -1]")
        >>> grads = jax.jit(jax.grad(unifreeze.on_parts(loss)))(trainable, frozen, jnp.ones(4))
        >>> print(grads["body"]["kernel"], grads["head"]["kernel"].T)
        None [[4. 4. 4. 4.]]

    Args:
        fn: A function whose first argument is the model. It may give anything.
        with_state: For an NNX model whose statistics or random streams `fn` changes, which is an
            error otherwise. The function then takes `nnx.state(model, nnx.Not(nnx.Param))`, or the
            part of it that changes, as its third argument, and gives `(result, new state)`.

    Returns:
        A function of `(trainable, frozen, *args, **kwargs)`, which gives what
        `fn(combine(trainable, frozen), *args, **kwargs)` does.
    """
    if not callable(fn):
        raise SpecError(
            f"on_parts wraps a function of the model, and not a {type(fn).__name__}: write "
            "on_parts(loss)(trainable, frozen, ...)"
        )

    def stateful(trainable: Any, frozen: Any, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(fn, Halves(trainable, frozen), state, (args, kwargs))

    def stateless(trainable: Any, frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stateful(trainable, frozen, None, *args, **kwargs)[0]

    # `functools.wraps` would also show `jax.jit` the signature of `fn`, which has one model.
    wrapped = stateful if with_state else stateless
    wrapped.__name__ = wrapped.__qualname__ = getattr(fn, "__name__", "on_parts")
    setattr(wrapped, TAKES_HALVES, True)
    return wrapped


def _call(fn: Callable[..., Any], halves: Halves, state: Any, arguments: Any) -> tuple[Any, Any]:
    trained = {i: pair for i, pair in enumerate(halves.pairs) if pair.trained is not None}

    def of_arrays(arrays: Mapping[int, Any], arguments: Any) -> Any:
        values = [arrays.get(i, pair.rest) for i, pair in enumerate(halves.pairs)]
        with guard.training(list(arrays.values())):
            return run_with_state(fn, lambda: halves.rebuild(values), state, arguments)

    with guard.differentiating(lambda: _what_trains(halves)):
        # Outside `jit` the function may read values, and tracing it to find out would run it twice.
        rewrites = any(pair.region for pair in trained.values()) and jaxprs.is_staging()
        result = _rewritten(of_arrays, trained, arguments) if rewrites else None
        if result is None:
            result = of_arrays({i: pair.joined() for i, pair in trained.items()}, arguments)
    return result


def _rewritten(of_arrays: OfArrays, trained: Mapping[int, Pair], arguments: Any) -> Any:
    """What `of_arrays` gives for the joined arrays, or `None` if a jaxpr cannot hold it."""
    wholes, values = {}, []
    for i, pair in trained.items():
        if (region := pair.region) is None:
            wholes[i] = live = pair.live()
            values.append(Trained(live))
        else:
            wholes[i], live = _alike(pair.rest.array, pair.live())
            values.append(value_of(wholes[i], live, region, i, stale=True))
    others: Any = None

    def traceable(arrays: dict[int, Any]) -> list[Any]:
        nonlocal others
        own = mutable.detach(arguments)
        watch = mutable.Watch(own)
        results, others = split_arrays((of_arrays(arrays, own), watch.changes()[0]))
        return results

    try:
        traced = jax.make_jaxpr(traceable)(wholes)
    except jaxprs.NEEDS_VALUES:  # A real mistake is raised again by the plain call.
        return None
    guesses = {
        i: x.rest.guess for i, x in trained.items() if isinstance(x.rest, Around) and x.rest.guess
    }
    check_layer_axes(guesses, traced, list(wholes))
    if closes_over_tracers(traced, alive=traced.consts):
        return None
    results = Replay(RULES).run(traced, values, [True] * len(traced.out_avals))
    result, changes = others.fill(list(map(array_of, results)))
    mutable.absorb(arguments, changes)
    return result


def _alike(*arrays: Any) -> list[Any]:
    """The arrays in the type that they would have when joined, inside `shard_map` too."""
    dtype = jnp.result_type(*(array.dtype for array in arrays))
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = (tuple(frozenset().union(*varying) - own) for own in varying)
    cast = (jnp.asarray(array, dtype) for array in arrays)
    return [
        lax.pcast(array, axes, to="varying") if axes else array
        for array, axes in zip(cast, missing, strict=True)
    ]


def _what_trains(halves: Halves) -> guard.Asked:
    regions, shapes = {}, []
    for pair in halves.pairs:
        shapes.append(shape := pair.shape())
        if pair.trained is not None:
            shapes[-1] = own = jax.ShapeDtypeStruct(jnp.shape(shape), pair.dtype)
            regions[id(own)] = pair.region or Region.all(own.shape)
    flat = flatten(halves.rebuild(shapes))
    return guard.Asked(flat.view, [regions.get(id(x)) for x in flat.values], "this partition")
