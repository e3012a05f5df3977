"""Refuses a gradient for what `precompute` took to be frozen, which would be zero in silence.

The check is an operation in the traced program, and not Python code in `rest`, because `jax.jit`
does not trace `rest` again when only the spec around it changes.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from unifreeze.errors import SpecError
from unifreeze.planning.plan import Plan
from unifreeze.regions.grid import minus
from unifreeze.regions.region import Region
from unifreeze.view.paths import Path
from unifreeze.view.view import View

FROZEN_OUTSIDE = Primitive("frozen_outside")
"""Gives its argument. When it is differentiated, it runs `check`."""


class Asked(NamedTuple):
    """What a gradient is computed for."""

    view: View
    trained: Sequence[Region | None]
    origin: str
    """What says so, in words."""


_asked: contextvars.ContextVar[Callable[[], Asked] | None] = contextvars.ContextVar(
    "asked", default=None
)


@contextlib.contextmanager
def differentiating(asked: Callable[[], Asked]) -> Iterator[None]:
    """Around the computation of a gradient. `asked` is called only if there is a guard in it."""
    token = _asked.set(functools.cache(asked))
    try:
        yield
    finally:
        _asked.reset(token)


_trained: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("trained", default=())


@contextlib.contextmanager
def training(arrays: Sequence[Any]) -> Iterator[None]:
    """Around a call whose gradient may be taken later, when nothing says any more what for.

    These arrays train, so they are checked as soon as they are guarded.
    """
    token = _trained.set(arrays)
    try:
        yield
    finally:
        _trained.reset(token)


def guarded(array: Any, plan: Plan, i: int) -> Any:
    """`array`, which is leaf `i` of `plan` and has no gradient beyond what trains there."""
    region = plan.trained[i]
    if not (isinstance(array, Tracer) and plan.pieces[i]) or (region is not None and region.whole):
        return array
    address = plan.view.leaves[i].address
    if any(array is other for other in _trained.get()):
        check(jnp.shape(array), address=address, region=region)
    return FROZEN_OUTSIDE.bind(array, address=address, region=region)


def check(shape: tuple[int, ...], *, address: Path, region: Region | None) -> None:
    """Raise if the gradient that is being computed needs more of this array than `region`."""
    if (ask := _asked.get()) is None:
        return
    asked = ask()
    beyond = {
        i: wanted if region is None else minus(wanted, [region])
        for i, wanted in enumerate(asked.trained)
        if wanted is not None
        and wanted.shape == shape
        and _one_ends_the_other(asked.view.leaves[i].address, address)
    }
    if (exact := asked.view.index.get(address)) in beyond:
        beyond = {exact: beyond[exact]}
    if beyond and None not in beyond.values():
        i, part = next(iter(beyond.items()))
        raise SpecError(
            f"'{asked.view.path(i)}{part}' trains under {asked.origin}, but precompute was "
            "given a spec that freezes it, so its gradient would be zero. Call precompute again "
            "with this spec, and run the new trunk. Given a whole spec with stages, it serves "
            "them all."
        )


def _one_ends_the_other(first: Path, second: Path) -> bool:
    """A loss may give `rest` a part of its model, or its model inside a larger one."""
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    check(primals[0].shape, **params)
    return FROZEN_OUTSIDE.bind(*primals, **params), tangents[0]


FROZEN_OUTSIDE.def_impl(lambda array, **_: array)
FROZEN_OUTSIDE.def_abstract_eval(lambda aval, **_: aval)
mlir.register_lowering(FROZEN_OUTSIDE, lambda _, array, **__: [array])
batching.defvectorized(FROZEN_OUTSIDE)
ad.primitive_jvps[FROZEN_OUTSIDE] = _jvp
