"""Reading and replaying jaxprs. Whatever differs between JAX versions is here."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr

NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
"""What tracing raises for Python code that reads an array's value."""

PRODUCTS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated"})

_OTHER_NAMES = {
    "pjit": "jit",
    "checkpoint": "remat",
    "remat2": "remat",
    "RematTraced": "remat",
    "CheckpointName": "name",
}


def _wrapped(eqn: JaxprEqn) -> Any:
    """Under `jax_remat3` and its like, one primitive calls an object that is the operation."""
    return eqn.params.get("_prim") if eqn.primitive.name == "call_hi_primitive" else None


def operation(eqn: JaxprEqn) -> str:
    name = eqn.primitive.name if _wrapped(eqn) is None else type(_wrapped(eqn)).__name__
    return _OTHER_NAMES.get(name, name)


def parameters(eqn: JaxprEqn) -> dict[str, Any]:
    """The settings of `eqn`'s operation."""
    return getattr(_wrapped(eqn), "params", eqn.params)


def prevents_cse(remat: JaxprEqn) -> Any:
    """A `remat`'s `prevent_cse`: one boolean, or one for each argument."""
    return parameters(remat).get("prevent_cse", True)


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether a backward pass has made it. Its name in a profile says so."""
    return "transpose(" in str(eqn.source_info.name_stack)


def is_zero(constant: Any) -> bool:
    """Whether it is the number 0. An array of zeros may be no more than a blank batch."""
    is_number = isinstance(constant, int | float | complex | np.generic | np.ndarray)
    return bool(is_number and np.ndim(constant) == 0 and constant == 0)


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jax.jit`, and not run."""
    return isinstance(jax.device_put(0), Tracer)


def opened(jaxpr: Any) -> tuple[Jaxpr, dict[Var, Any]]:
    """An open or closed jaxpr as an open one, and the values of its constants."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return inner, dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with all its inputs, but nothing that its results do not need, even inside loops."""
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


class Closed(NamedTuple):
    """A jaxpr with the values of its constants, which `opened` reads as it does JAX's own."""

    jaxpr: Jaxpr
    consts: list[Any]


def needed_for(traced: Any, results: Collection[int]) -> Closed:
    """`traced` with all its inputs, but only these results and what they need."""
    jaxpr, constants = opened(traced)
    wanted = [i in results for i in range(len(jaxpr.outvars))]
    return Closed(dce_jaxpr(jaxpr, wanted, instantiate=True)[0], list(constants.values()))


def inputs_read(traced: Any) -> list[bool]:
    """For each input, whether any result is computed from it."""
    jaxpr, _ = opened(traced)
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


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


def types(atoms: Iterable[Any]) -> list[Any]:
    """The types of an equation's arguments or results, which are those of arrays."""
    return [atom.aval for atom in atoms]


def is_sharded(*arrays: Any) -> bool:
    """Whether any of these arrays or types is split over an explicit axis of a mesh."""
    types = (x if isinstance(x, ShapedArray) else jax.typeof(x) for x in arrays)
    return any(any(x.sharding.spec) for x in types)


def varying_axes(array: Any) -> frozenset[Any]:
    """Inside `shard_map`, the axes of the mesh along which the devices hold different values."""
    return jax.typeof(array).manual_axis_type.varying


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def held(eqn: JaxprEqn) -> Iterator[Any]:
    """The jaxprs among `eqn`'s settings, open or closed."""
    for param in parameters(eqn).values():
        for value in param if isinstance(param, tuple) else [param]:
            # A traced function holds a closed jaxpr, and that an open one.
            for found in (value, getattr(value, "jaxpr", None)):
                if isinstance(getattr(found, "jaxpr", found), Jaxpr):
                    yield found
                    break


def inside(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    return (getattr(found, "jaxpr", found) for found in held(eqn))


def constants_read(eqns: Sequence[JaxprEqn], constants: dict[Var, Any]) -> Iterator[Any]:
    """The constant arrays that `eqns` read, at any depth, in the order in which they do."""
    for eqn in eqns:
        for atom in eqn.invars:
            if isinstance(atom, Literal):
                yield from [atom.val] if getattr(atom.aval, "shape", ()) else []
            elif atom in constants:
                yield constants[atom]
        for found in held(eqn):
            inner = getattr(found, "jaxpr", found)
            known = zip(inner.constvars, getattr(found, "consts", ()), strict=False)
            yield from constants_read(inner.eqns, dict(known))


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
