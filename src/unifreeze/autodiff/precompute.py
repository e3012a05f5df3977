"""Running the frozen trunk of a loss once, and training on what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from unifreeze.autodiff.differentiate import WithoutArrays, split_arrays
from unifreeze.autodiff.trunk import Split, split, take_lives
from unifreeze.backends.flat import FlatModel
from unifreeze.backends.mutable import absorb, watch
from unifreeze.errors import SpecError, warn
from unifreeze.planning.plan import Plan, SpecLike, bind

_ARRAYS = (jax.Array, np.ndarray, np.generic)


class Signature(NamedTuple):
    """Arguments without their values: enough to trace a function again."""

    others: WithoutArrays
    types: tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrunkOutput:
    """What a trunk gives for one batch. It is a pytree, whose leaves are the arrays to keep."""

    arrays: list[Any]
    batch: Signature = field(metadata={"static": True}, repr=False)
    fingerprint: str = field(metadata={"static": True}, repr=False)


def precompute(
    fn: Callable[..., Any], params: Any, spec: SpecLike, *, backend: str | None = None
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Split `fn` into the frozen work on a batch, to be done once, and the rest.

    Use it to train the top of a model for many epochs on the same batches.

    Keyword arguments are never stored. Give them to both functions, and use them for whatever
    changes from step to step, such as a PRNG key. A random draw from a key in the batch, or from a
    constant key, is an error.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> def loss(params, x):
        ...     return (x @ params["body"]["kernel"] @ params["head"]["kernel"]).sum()
        >>> trunk, rest = unifreeze.precompute(loss, params, "train @head")
        >>> stored = trunk(jnp.ones(4))
        >>> print(rest(params, stored), loss(params, jnp.ones(4)))
        32.0 32.0

    Args:
        fn: A function of the model and a batch.
        params: The model, in any framework.
        spec: What trains.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        `(trunk, rest)`, with `rest(params, trunk(*batch)) == fn(params, *batch)` for as long as the
        frozen parts of `params` are those given here. `trunk` is already under `jax.jit`.
    """
    flat, plan = bind(params, spec, backend)
    model = _Model(flat, plan)

    @partial(jax.jit, static_argnums=(2, 3))
    def run_trunk(arrays: list[Any], batch: list[Any], given: Signature, fresh: Signature) -> Any:
        parts, _ = model.split(fn, given, fresh)
        if parts.shortfall:
            warn(f"precompute: {parts.shortfall}")
        return TrunkOutput(parts.run_trunk(arrays, batch), given, parts.fingerprint())

    def trunk(*batch: Any, **kwargs: Any) -> Any:
        arrays, given = _signature(batch)
        return run_trunk(model.arrays, arrays, given, _signature(kwargs)[1])

    def rest(params: Any, stored: Any, /, **kwargs: Any) -> Any:
        if not isinstance(stored, TrunkOutput):
            raise SpecError(f"rest takes what trunk(batch) gave, not a {type(stored).__name__}")
        now = _Model(*bind(params, plan, backend))
        fresh, signature = _signature(kwargs)
        parts, others = now.split(fn, stored.batch, signature)
        _check(stored, parts)
        results = parts.run_rest(
            lax.stop_gradient(now.arrays), take_lives(now.arrays, now.regions), stored.arrays, fresh
        )
        result, changes = others.fill(results)
        absorb((params, kwargs), changes)
        return result

    return trunk, rest


class _Model:
    """A model as the arrays that are traced, and the way back."""

    def __init__(self, flat: FlatModel, plan: Plan) -> None:
        self._flat = flat
        self._positions = [
            i for i, value in enumerate(flat.values) if plan.pieces[i] or isinstance(value, _ARRAYS)
        ]
        self.arrays = [flat.values[i] for i in self._positions]
        self.regions = [plan.trained[i] for i in self._positions]
        self._state = [k for k, i in enumerate(self._positions) if not plan.pieces[i]]

    def split(
        self, fn: Callable[..., Any], batch: Signature, fresh: Signature
    ) -> tuple[Split, WithoutArrays]:
        """`fn` split, and the shape of its result and of the state that it changes in place."""
        result_trees = []

        def on_arrays(arrays: list[Any], batch_arrays: list[Any], fresh_arrays: list[Any]) -> Any:
            params = self._flat.replaced(dict(zip(self._positions, arrays, strict=True)))
            kwargs = fresh.others.fill(fresh_arrays)
            changes = watch((params, kwargs))
            result = fn(params, *batch.others.fill(batch_arrays), **kwargs)
            results, others = split_arrays((result, changes()))
            result_trees.append(others)
            return results

        types = (_types(self.arrays), batch.types, fresh.types)
        parts = split(on_arrays, self.regions, self._state, *map(list, types))
        return parts, result_trees[0]


def _types(arrays: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(jax.typeof, arrays))


def _signature(tree: Any) -> tuple[list[Any], Signature]:
    arrays, others = split_arrays(tree, _ARRAYS)
    return arrays, Signature(others, _types(arrays))


def _check(stored: TrunkOutput, parts: Split) -> None:
    if stored.fingerprint != parts.fingerprint():
        raise SpecError(
            "these values were stored by a trunk that computes something else. The loss, the spec,"
            " the model's mode or a keyword argument differs between trunk and rest: run the trunk"
            " again."
        )

    def described(arrays: Sequence[Any]) -> list[str]:
        return [f"{x.dtype}{list(x.shape)}" for x in arrays]

    found, expected = described(_types(stored.arrays)), described([v.aval for v in parts.cut])
    if found != expected:
        raise SpecError(
            f"the stored values are {', '.join(found)}, but the trunk gave {', '.join(expected)},"
            " and the loss was traced for those. Run the trunk on batches of the size that you"
            " train with."
        )
