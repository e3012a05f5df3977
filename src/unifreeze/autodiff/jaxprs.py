"""Reading and replaying jaxprs. Whatever differs between JAX versions is here."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr

_OLD_NAMES = {"pjit": "jit", "checkpoint": "remat", "remat2": "remat"}


def operation(eqn: JaxprEqn) -> str:
    return _OLD_NAMES.get(eqn.primitive.name, eqn.primitive.name)


def opened(jaxpr: Any) -> tuple[Jaxpr, dict[Var, Any]]:
    """An open or closed jaxpr as an open one, and the values of its constants."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with all its inputs, but nothing that its results do not need, even inside loops."""
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


@contextmanager
def _context(eqn: JaxprEqn) -> Iterator[None]:
    """The settings that `eqn` was traced under, and its place in tracebacks and profiles."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: JaxprEqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """The results of `eqn`'s operation on `args`."""
    found: Any = eqn.primitive.get_bind_params(eqn.params | changes)
    functions, params = found if isinstance(found, tuple) else ((), found)
    results = eqn.primitive.bind(*functions, *args, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def _read(atom: Any, env: dict[Var, Any]) -> Any:
    return atom.val if isinstance(atom, Literal) else env[atom]


def evaluate(
    eqns: Sequence[JaxprEqn],
    env: dict[Var, Any],
    results: Sequence[Any],
    apply: Callable[[JaxprEqn, list[Any]], list[Any]] = bind,
) -> list[Any]:
    """The values of `results` after `eqns`, which add theirs to `env`."""
    for eqn in eqns:
        with _context(eqn):
            values = apply(eqn, [_read(atom, env) for atom in eqn.invars])
        env.update(zip(eqn.outvars, values, strict=True))
    return [_read(atom, env) for atom in results]


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many constants and how many carried values a `scan` has.

    JAX versions name these differently, but in all of them what is scanned over, and what is
    stacked, has one more axis outside the body than inside.
    """
    body, _ = opened(eqn.params["jaxpr"])

    def same_rank(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))

    carried = same_rank(eqn.outvars, body.outvars)
    return same_rank(eqn.invars, body.invars) - carried, carried


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def inside(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    for param in eqn.params.values():
        for value in param if isinstance(param, tuple) else [param]:
            if isinstance(jaxpr := getattr(value, "jaxpr", value), Jaxpr):
                yield jaxpr


def nested(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn` and every equation inside it."""
    yield eqn
    for jaxpr in inside(eqn):
        for inner in jaxpr.eqns:
            yield from nested(inner)


def ancestry(
    eqns: Sequence[JaxprEqn],
    results: Iterable[Any],
    known: Collection[Var] = (),
    *,
    effects: bool,
) -> tuple[list[JaxprEqn], set[Var]]:
    """The equations and variables that compute `results` (and the `effects`) from `known`."""
    needed = set(variables(results))
    kept = []
    for eqn in reversed(eqns):
        if (effects and eqn.effects) or any(v in needed and v not in known for v in eqn.outvars):
            kept.append(eqn)
            needed.update(variables(eqn.invars))
    return kept[::-1], needed
