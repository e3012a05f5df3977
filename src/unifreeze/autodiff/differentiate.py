"""Value and gradient of a function of a list of arrays, for the trained regions alone."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.core import jaxpr_as_fun

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.arrays import WithoutArrays as WithoutArrays  # Older pickles name it here.
from unifreeze.autodiff.arrays import split_arrays
from unifreeze.autodiff.primitives import RULES
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import Value, array_of, value_of
from unifreeze.regions.region import Region

Loss = Callable[[list[Any]], tuple[Any, Any]]
Check = Callable[[Any, Sequence[int]], None]
"""Looks at a jaxpr, given the position among the arrays of each of its inputs. It may raise."""


class Differentiated(NamedTuple):
    loss: Any
    aux: Any
    gradients: list[Any]
    """For each array its region's gradient, joined, or `None`."""
    dense: dict[int, str]
    """The sliced arrays whose gradient was computed in full, by position, and why."""


def differentiate(
    fn: Loss, arrays: Sequence[Any], regions: Sequence[Region | None], check: Check | None = None
) -> Differentiated:
    """Differentiates `fn(arrays) -> (loss, aux)` in each array's region; `None` is frozen."""
    trained = {i: region for i, region in enumerate(regions) if region is not None}
    wholes = {i: jnp.asarray(arrays[i]) for i in trained}
    sliced = [i for i, region in trained.items() if not region.whole]
    others: Any = None

    def of_arrays(given: dict[int, Any]) -> tuple[Any, list[Any]]:
        nonlocal others
        loss, aux = fn([given.get(i, array) for i, array in enumerate(arrays)])
        aux_arrays, others = split_arrays(aux)
        return loss, aux_arrays

    def directly(values: dict[int, Value]) -> tuple[Any, list[Any]]:
        return of_arrays({i: array_of(value) for i, value in values.items()})

    def value_and_grad(of_values: Callable[[dict[int, Value]], Any]) -> Any:
        def of_lives(lives: dict[int, Any]) -> Any:
            return of_values({i: value_of(wholes[i], lives[i], trained[i], i) for i in trained})

        lives = {i: region.take(wholes[i]) for i, region in trained.items()}
        return jax.value_and_grad(of_lives, has_aux=True)(lives)

    result, dense = None, {}
    if sliced and not jaxprs.is_staging():
        # Only here can the loss read values, and tracing it to find out would run it twice.
        dense = dict.fromkeys(sliced, "a call outside jit")
        result = _by_linearising(of_arrays, wholes, trained, check) if check else None
    elif sliced:
        try:
            with _on_their_mesh([wholes[i] for i in sliced]):
                result, dense = _rewritten(of_arrays, wholes, value_and_grad, check)
            dense |= {i: EVERYWHERE for i in sliced if trained[i].enclosing_box.whole}
        except (_UntraceableError, *jaxprs.NEEDS_VALUES) as error:
            # `jax.grad` accepts more than a jaxpr can hold. A real mistake is raised again below.
            reason = str(error) if isinstance(error, _UntraceableError) else _NEEDS_VALUES
            dense = dict.fromkeys(sliced, reason)
    (loss, aux_arrays), gradients = result or value_and_grad(directly)
    return Differentiated(
        loss, others.fill(aux_arrays), [gradients.get(i) for i in range(len(arrays))], dense
    )


_NEEDS_VALUES = "Python code that reads an array's value"
EVERYWHERE = "slices that together reach every row and column"
CLOSURE = "a custom derivative that closes over an array"


class _UntraceableError(Exception):
    pass


def _on_their_mesh(arrays: Sequence[Any]) -> AbstractContextManager[Any]:
    """While no mesh is set, JAX's zero tangents lose the explicit shardings of their arrays."""
    meshes = [mesh for x in arrays if (mesh := jax.typeof(x).sharding.mesh).explicit_axes]
    if meshes and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(meshes[0])
    return nullcontext()


def _by_linearising(
    of_arrays: Callable[..., Any], wholes: dict[int, Any], trained: dict[int, Region], check: Check
) -> Any:
    """`jax.value_and_grad` in its two steps, since the derivative has the loops of the loss."""
    loss, derivative, aux = jax.linearize(of_arrays, wholes, has_aux=True)
    jax.grad(lambda _: loss)(0.0)  # JAX's own error, if the loss is no real scalar.
    one = jax.grad(lambda scalar: scalar)(loss)
    check(jax.make_jaxpr(derivative)(wholes), list(wholes))
    [gradients] = jax.linear_transpose(derivative, wholes)(one)
    return (loss, aux), {i: region.take(gradients[i]) for i, region in trained.items()}


def _rewritten(
    of_arrays: Callable[..., Any],
    wholes: dict[int, Any],
    value_and_grad: Callable[..., Any],
    check: Check | None,
) -> tuple[Any, dict[int, str]]:
    forward, shapes = jax.make_jaxpr(of_arrays, return_shape=True)(wholes)
    if check:
        check(forward, list(wholes))
    replay = Replay(RULES)

    def replayed(values: dict[int, Value]) -> Any:
        only_loss = [i == 0 for i in range(len(forward.out_avals))]
        results = replay.run(forward, list(values.values()), only_loss)
        return jax.tree.structure(shapes).unflatten(map(array_of, results))

    # A custom derivative is traced late, and may close over a value of the finished trace above.
    # Tracing the whole gradient finds that out before the value gets into the caller's program.
    both, results = jax.make_jaxpr(lambda: value_and_grad(replayed), return_shape=True)()
    known = {id(value) for value in [*forward.consts, *wholes.values()]}
    if any(isinstance(c, Tracer) and id(c) not in known for c in both.consts):
        raise _UntraceableError(CLOSURE)
    return jax.tree.structure(results).unflatten(jaxpr_as_fun(both)()), replay.dense
