"""Holds the axis on which layers were inferred to lie against the loops of a traced loss."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from unifreeze.autodiff import jaxprs
from unifreeze.errors import SelectorError
from unifreeze.planning.halves import GuessedLayers

Origin = tuple[int, tuple[int, ...]]
"""Which leaf a value is, and which of that leaf's axes it has, in its own order."""

_SAME_AXES = frozenset(
    {"convert_element_type", "copy", "copy_p", "stop_gradient", "sharding_constraint"}
    | {"device_put", "reshard", "name", "slice", "rev", "pvary"}
)


def check_layer_axes(
    guesses: Mapping[int, GuessedLayers], traced: Any, leaves: Sequence[int]
) -> None:
    """Raise if an array is cut into layers on one axis, and loops scan only others.

    Args:
        guesses: What is to be checked, by the position of the leaf.
        traced: The jaxpr of the loss, or of its derivative.
        leaves: The leaf that each of its first inputs is.
    """
    jaxpr, _ = jaxprs.opened(traced)
    inputs: dict[int, Any] = {
        i: var for var, i in zip(jaxpr.invars, leaves, strict=False) if i in guesses
    }
    known = {var: (i, tuple(range(var.aval.ndim))) for i, var in inputs.items()}
    scanned: dict[int, set[int]] = defaultdict(set)
    if known:
        _follow(jaxpr, known, scanned)
    for i, axes in scanned.items():
        guess = guesses[i]
        if not axes.isdisjoint(guess.layer_axes):
            continue
        # The last axis has another number in each array.
        found = {j: min(scanned[j]) for j in scanned if guesses[j].stack == guess.stack}
        is_last = all(axis == inputs[j].aval.ndim - 1 for j, axis in found.items())
        real = -1 if is_last and len(set(found.values())) > 1 else found[i]
        raise SelectorError(
            f"the layers of '{guess.path}' {inputs[i].aval.shape} were taken to lie on axis "
            f"{guess.axis}, but the loss scans its axis {found[i]}. Add the line "
            f"'stacked {guess.stack} axis {real}' if that loop runs the layers, or "
            f"'stacked {guess.stack} axis {guess.axis}' if it does not."
        )


def _follow(
    jaxpr: Jaxpr, known: dict[Var, Origin], scanned: dict[int, set[int]]
) -> list[Origin | None]:
    """Notes in `scanned` the axes that loops go over, and gives the origin of each result."""
    for eqn in jaxpr.eqns:
        origins = [_origin(atom, known) for atom in eqn.invars]
        if any(origins):
            results = zip(eqn.outvars, _through(eqn, origins, scanned), strict=False)
            known |= {var: origin for var, origin in results if origin}
    return [_origin(atom, known) for atom in jaxpr.outvars]


def _through(
    eqn: JaxprEqn, origins: list[Origin | None], scanned: dict[int, set[int]]
) -> list[Origin | None]:
    """The origins of the results of one operation, as far as they are its arguments still."""
    operation = jaxprs.operation(eqn)
    if operation == "transpose" and (origin := origins[0]):
        return [(origin[0], tuple(origin[1][axis] for axis in eqn.params["permutation"]))]
    if operation in _SAME_AXES:
        return origins
    if operation == "scan":
        fixed = sum(jaxprs.scan_arity(eqn))
        for leaf, axes in filter(None, origins[fixed:]):
            scanned[leaf].add(axes[0])
        origins = [*origins[:fixed], *(x and (x[0], x[1][1:]) for x in origins[fixed:])]
    results: list[Origin | None] = []
    for inner in jaxprs.inside(eqn):
        # The arguments of a body are the last ones of its operation, as after a `cond`'s index.
        pairs = zip(inner.invars[::-1], origins[::-1], strict=False)
        known = {var: x for var, x in pairs if x and getattr(var.aval, "ndim", 0) == len(x[1])}
        results = _follow(inner, known, scanned) if operation != "while" else []
    return [] if operation in ("scan", "cond") else results


def _origin(atom: Any, known: dict[Var, Origin]) -> Origin | None:
    return known.get(atom) if isinstance(atom, Var) else None
