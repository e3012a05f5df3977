"""Running the frozen trunk of a loss once, and training on what it gives."""

from collections.abc import Callable, Sequence
from typing import Any

from unifreeze.autodiff.stored import Signature as Signature  # Older pickles name it here.
from unifreeze.autodiff.stored import TrunkOutput, signature_of, types_of
from unifreeze.autodiff.traced_model import LatestModel, TracedModel
from unifreeze.autodiff.trunk import Split, take_lives
from unifreeze.autodiff.trunk_traces import TrunkTraces
from unifreeze.backends import mutable
from unifreeze.errors import SpecError
from unifreeze.planning.arguments import refuse_function_of_halves
from unifreeze.planning.plan import SpecLike, bind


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
        frozen parts of `params` are those given here. Outside `jax.jit`, `rest` checks that.
        `trunk` is already under `jax.jit`.
    """
    refuse_function_of_halves(fn, "precompute")
    flat, plan = bind(params, spec, backend, takes_lora=True)
    mutable.refuse_refs(flat)
    traces, latest = TrunkTraces(fn), LatestModel(params, plan, backend)

    def trunk(*batch: Any, **kwargs: Any) -> Any:
        model, structure = latest.read()
        arrays, given = signature_of(batch)
        _, fresh = signature_of(kwargs)
        return traces.get(model, structure, given, fresh).run(model, arrays)

    def rest(params: Any, stored: Any, /, **kwargs: Any) -> Any:
        if not isinstance(stored, TrunkOutput):
            raise SpecError(f"rest takes what trunk(batch) gave, not a {type(stored).__name__}")
        traces.forget()
        now = TracedModel(*bind(params, plan, backend, takes_lora=True))
        fresh, signature = signature_of(kwargs)
        parts, others = now.split(fn, stored.batch, signature)
        _check(stored, parts)
        _check_values(stored, parts, now)
        results = parts.run_rest(
            now.without_gradient(), take_lives(now.arrays, now.regions), stored.arrays, fresh
        )
        result, changes = others.fill(results)
        mutable.absorb((params, kwargs), changes)
        return result

    return trunk, rest


def _check(stored: TrunkOutput, parts: Split) -> None:
    if stored.fingerprint != parts.fingerprint():
        raise SpecError(
            "these values were stored by a trunk that computes something else. The loss, the spec,"
            " the model's mode or a keyword argument differs between trunk and rest: run the trunk"
            " again."
        )

    def described(arrays: Sequence[Any]) -> list[str]:
        return [f"{x.dtype}{list(x.shape)}" for x in arrays]

    found, expected = described(types_of(stored.arrays)), described([v.aval for v in parts.cut])
    if found != expected:
        raise SpecError(
            f"the stored values are {', '.join(found)}, but the trunk gave {', '.join(expected)},"
            " and the loss was traced for those. Run the trunk on batches of the size that you"
            " train with."
        )


def _check_values(stored: TrunkOutput, parts: Split, model: TracedModel) -> None:
    """Raise if an array that the trunk read is seen to have other values now."""
    for i, (then, now) in enumerate(zip(stored.digests, model.digests(parts), strict=False)):
        if None in (then, now) or then == now:
            continue
        if i < len(parts.read_by_trunk):
            raise SpecError(
                f"'{model.path(parts.read_by_trunk[i])}' has changed since the trunk read it, so "
                "the stored values are out of date. Call precompute with the model as it is now, "
                "and run the new trunk."
            )
        raise SpecError(
            "the trunk read a constant array that has other values now: one that the loss closes "
            "over, or that a keyword argument picks. Run the trunk again, with the keyword "
            "arguments that you give rest."
        )
