"""A function of a model, as a function of the model's two halves."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.autodiff import frozen as guard
from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.arrays import split_arrays
from unifreeze.autodiff.closures import closes_over_tracers
from unifreeze.autodiff.low_rank import ACROSS_AXES
from unifreeze.autodiff.model_state import run_with_state
from unifreeze.autodiff.pairs import is_in_parts, replayed, type_of
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.scanned_axes import check_layer_axes
from unifreeze.backends import mutable
from unifreeze.backends.flat import flatten
from unifreeze.errors import SpecError, warn
from unifreeze.planning.arguments import TAKES_HALVES
from unifreeze.planning.halves import Adapted, Around, Halves, Pair
from unifreeze.regions.grid import union
from unifreeze.regions.region import Region

OfArrays = Callable[[Mapping[int, Any], Any], Any]
"""The user's function, of the arrays that the halves have to make and of its other arguments."""


def on_parts(fn: Callable[..., Any], *, with_state: bool = False) -> Callable[..., Any]:
    """`fn` of a model as a function of the two halves of `partition`, which it never joins.

    Use it under `jax.jit` for the loss, and for any other call of the model in a step. It is an
    ordinary JAX function, so its gradient is a tree like the trainable half. The frozen layers of a
    `scan`, and the frozen rows, columns and experts of a matrix, are neither copied nor
    differentiated. Adapters are multiplied by their factors, and a matrix in 8 bits is widened
    only where it is used.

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
    made = {i: x for i, x in enumerate(halves.pairs) if x.trained is not None or is_in_parts(x)}

    def of_arrays(arrays: Mapping[int, Any], arguments: Any) -> Any:
        values = [arrays.get(i, pair.rest) for i, pair in enumerate(halves.pairs)]
        with guard.training([x for i, x in arrays.items() if made[i].trained is not None]):
            return run_with_state(fn, lambda: halves.rebuild(values), state, arguments)

    with guard.differentiating(lambda: _what_trains(halves)):
        # Outside `jit` the function may read values, and tracing it to find out would run it twice.
        rewrites = any(map(is_in_parts, made.values())) and jaxprs.is_staging()
        result = _rewritten(of_arrays, made, arguments) if rewrites else None
        if result is None:
            result = of_arrays({i: pair.joined() for i, pair in made.items()}, arguments)
    return result


def _rewritten(of_arrays: OfArrays, pairs: Mapping[int, Pair], arguments: Any) -> Any:
    """What `of_arrays` gives for the joined arrays, or `None` if a jaxpr cannot hold it."""
    others: Any = None

    def traceable(arrays: dict[int, Any]) -> list[Any]:
        nonlocal others
        own = mutable.detach(arguments)
        watch = mutable.Watch(own)
        results, others = split_arrays((of_arrays(arrays, own), watch.changes()[0]))
        return results

    try:
        traced = jax.make_jaxpr(traceable)({i: type_of(pair) for i, pair in pairs.items()})
    except jaxprs.NEEDS_VALUES:  # A real mistake is raised again by the plain call.
        return None
    cut = {i: x.rest for i, x in pairs.items() if isinstance(x.rest, Around | Adapted)}
    check_layer_axes({i: x.guess for i, x in cut.items() if x.guess}, traced, list(pairs))
    if closes_over_tracers(traced, alive=traced.consts):
        return None
    results, replay = replayed(traced, pairs, [True] * len(traced.out_avals))
    _warn_of_misread(pairs, replay)
    result, changes = others.fill(results)
    mutable.absorb(arguments, changes)
    return result


def _warn_of_misread(pairs: Mapping[int, Pair], replay: Replay) -> None:
    for i, pair in ((i, pair) for i, pair in pairs.items() if pair.is_adapted):
        matrix = pair.rest.adapters.matrix
        if replay.dense.get(i) == ACROSS_AXES or (i, matrix.guessed) in replay.doubts:
            warn(
                f"the adapter of '{pair.path}' {pair.rest.adapters.shape} takes the axes "
                f"{list(matrix.inputs)} for inputs, {list(matrix.outputs)} for outputs and "
                f"{list(matrix.layers)} for layers or experts, but the model multiplies by it in "
                "another way. Name its inputs in its rule, counted within one layer, as in "
                "'lora 8 inputs [0, 1]', or declare an axis of experts with a 'stacked' line."
            )


def _what_trains(halves: Halves) -> guard.Asked:
    regions, shapes = {}, []
    for pair in halves.pairs:
        shapes.append(shape := pair.shape())
        if pair.trained is not None:
            shapes[-1] = own = jax.ShapeDtypeStruct(jnp.shape(shape), pair.dtype)
            found = [pair.without_adapters().region, *(x.adapter.region for x in pair.factors())]
            regions[id(own)] = union(list(filter(None, found)) or [Region.all(own.shape)])
    flat = flatten(halves.rebuild(shapes))
    return guard.Asked(flat.view, [regions.get(id(x)) for x in flat.values], "this partition")
