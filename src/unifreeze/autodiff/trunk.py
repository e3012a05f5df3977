"""Splits a traced function into what is the same for a batch on every step, and the rest."""

import functools
import hashlib
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.digests import digest
from unifreeze.autodiff.mincut import minimum_cut
from unifreeze.autodiff.primitives import RULES
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import array_of, value_of
from unifreeze.errors import SpecError
from unifreeze.regions.region import Region
from unifreeze.view.leaf import is_key

# Never repeated to store less. Without this the smallest cut is nearly always the batch itself.
_COSTLY = re.compile(
    r"dot_|ragged_dot|conv_|scan$|while$|fft|sort$|ffi_call|pallas_call|.*callback"
)
_DRAWS = re.compile(r"random_(bits|gamma|poisson)|raw_bits|rng_|threefry|philox")


class Inputs(NamedTuple):
    model: Sequence[Any]
    lives: dict[int, Any]
    """The trained region of each array of the model that has one, joined."""
    batch: Sequence[Any]
    fresh: Sequence[Any]
    """Arguments that may differ on every step."""


@dataclass(frozen=True)
class Split:
    jaxpr: Jaxpr
    inputs: Inputs
    constants: dict[Var, Any]
    trunk: list[JaxprEqn]
    cut: list[Var]
    rest: list[JaxprEqn]
    results: Sequence[Any]
    shortfall: str | None
    """Why less is saved than the spec suggests, if it is."""

    @functools.cached_property
    def read_by_trunk(self) -> list[int]:
        """The positions of the model's arrays that the trunk reads."""
        read = {var for eqn in self.trunk for var in jaxprs.variables(eqn.invars)}
        return [i for i, var in enumerate(self.inputs.model) if var in read]

    def run_trunk(self, read: Sequence[Any], batch: Sequence[Any]) -> list[Any]:
        model = [self.inputs.model[i] for i in self.read_by_trunk]
        given = zip([*model, *self.inputs.batch], [*read, *batch], strict=True)
        return jaxprs.evaluate(self.trunk, self.constants | dict(given), self.cut)

    def run_rest(
        self,
        model: Sequence[Any],
        lives: dict[int, Any],
        stored: Sequence[Any],
        fresh: Sequence[Any],
    ) -> list[Any]:
        names = [*self.inputs.model, *self.inputs.lives.values(), *self.cut, *self.inputs.fresh]
        given = zip(names, [*model, *lives.values(), *stored, *fresh], strict=True)
        return jaxprs.evaluate(self.rest, self.constants | dict(given), self.results)

    def fingerprint(self) -> str:
        """Equal, in any process, for two splits whose trunks do the same to the same inputs."""
        text = _describe([*self.inputs.model, *self.inputs.batch], self.trunk, self.cut)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def trunk_constants(self) -> list[str | None]:
        """The digests of the constant arrays that the trunk reads, which no fingerprint shows."""
        return list(map(digest, jaxprs.constants_read(self.trunk, self.constants)))

    def program(self) -> Hashable:
        """Equal for two splits that compute the same, in the trunk and in the rest."""
        constants = jaxprs.constants_read(self.jaxpr.eqns, self.constants)
        digests = (digest(value) or id(value) for value in constants)
        return str(self.jaxpr), len(self.inputs.batch), self.fingerprint(), *digests


def split(
    traced: Any,
    types: Sequence[Sequence[Any]],
    regions: Sequence[Region | None],
    state: Collection[int],
    written: Collection[int],
) -> Split:
    """Splits the jaxpr of a function of the model, the batch and the fresh arguments.

    `types` holds the types of those three lists of arrays. Of the model's arrays, `regions` says
    what trains in each, `state` which are not parameters, and `written` which change in place.
    """
    jaxpr, constants, inputs = _flat_jaxpr(traced, regions, *types)
    eqns, results = jaxpr.eqns, jaxpr.outvars

    moving = _moving_state(eqns, [inputs.model[i] for i in state], results)
    renewed = _descendants(eqns, [*inputs.fresh, *moving, *(inputs.model[i] for i in written)])
    _check_draws(eqns, renewed)
    trained = _descendants(eqns, inputs.lives.values())
    effects = _descendants(eqns, (var for eqn in eqns if eqn.effects for var in eqn.outvars))
    of_batch = _descendants(eqns, inputs.batch)
    storable = of_batch - renewed - trained - effects

    cut = _smallest_cut(eqns, inputs.batch, storable, results)
    trunk, _ = jaxprs.ancestry(eqns, cut, effects=False)
    rest, _ = jaxprs.ancestry(eqns, results, set(cut), effects=True)

    held_back = (of_batch & renewed) - trained
    shortfall = None
    if any(_has(eqn, _COSTLY) and not held_back.isdisjoint(eqn.outvars) for eqn in rest):
        shortfall = (
            "some frozen layers run again on every step, because they come after a random draw"
            " (dropout), changing state or a keyword argument. Put them in evaluation mode, and"
            " pass the batch by position, to store their output"
        )
    elif not any(_has(eqn, _COSTLY) for eqn in trunk):
        shortfall = "nothing is saved, because no frozen layer runs before the first trained one"
    return Split(jaxpr, inputs, constants, trunk, cut, rest, results, shortfall)


def _flat_jaxpr(
    traced: Any, regions: Sequence[Region | None], *args: Sequence[Any]
) -> tuple[Any, dict[Var, Any], Inputs]:
    """`traced` with its `jit`s opened, its scans cut, and the trained regions as inputs apart."""
    model, batch, fresh = args

    def replayed(model: list[Any], lives: dict[int, Any], *others: list[Any]) -> list[Any]:
        values = [
            array if region is None else value_of(array, lives[i], region, i)
            for i, (array, region) in enumerate(zip(model, regions, strict=True))
        ]
        everything = [True] * len(traced.out_avals)
        replay = Replay(RULES, flatten=True)
        results = replay.run(traced, values + jax.tree.leaves(others), everything)
        return list(map(array_of, results))

    lives = jax.eval_shape(lambda model: take_lives(model, regions), model)
    inputs = Inputs(model, lives, batch, fresh)
    jaxpr, constants = jaxprs.opened(jax.make_jaxpr(replayed)(*inputs))
    # A loop is given all of a model's keys, even in evaluation mode, where it reads none.
    jaxpr = jaxprs.pruned(jaxpr)
    return jaxpr, constants, jax.tree.structure(inputs).unflatten(jaxpr.invars)


def take_lives(model: Sequence[Any], regions: Sequence[Region | None]) -> dict[int, Any]:
    return {i: region.take(model[i]) for i, region in enumerate(regions) if region is not None}


def _has(eqn: JaxprEqn, pattern: re.Pattern[str]) -> bool:
    return any(pattern.match(inner.primitive.name) for inner in jaxprs.nested(eqn))


def _descendants(eqns: Sequence[JaxprEqn], roots: Iterable[Var]) -> set[Var]:
    found = set(roots)
    for eqn in eqns:
        if not found.isdisjoint(jaxprs.variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def _is_key(var: Any) -> bool:
    raw = var.aval.dtype == jnp.uint32 and var.aval.shape[-1:] in ((2,), (4,))
    return raw or is_key(var.aval)


def _moving_state(eqns: Sequence[JaxprEqn], state: list[Var], results: Sequence[Any]) -> list[Var]:
    """The keys in `state`, and what the function seems to return a new value for."""
    computed = [var for var in jaxprs.variables(results) if var not in state]

    def is_updated(old: Any) -> bool:
        alike = [new for new in computed if _type(new) == _type(old)]
        return bool(alike) and not _descendants(eqns, [old]).isdisjoint(alike)

    return [var for var in state if _is_key(var) or is_updated(var)]


def _check_draws(eqns: Sequence[JaxprEqn], renewed: set[Var]) -> None:
    for eqn in eqns:
        keys = [var for var in jaxprs.variables(eqn.invars) if _is_key(var)]
        if _has(eqn, _DRAWS) and not (keys and renewed.issuperset(keys)):
            raise SpecError(
                "precompute: the loss draws random numbers from a key that"
                " is in the batch or is a constant, so every epoch would repeat the same draw."
                " Switch dropout off, or pass the key by keyword, which is never stored:"
                " trunk(batch, key=key) and rest(params, stored, key=key)"
            )


def _smallest_cut(
    eqns: Sequence[JaxprEqn], batch: Sequence[Var], storable: set[Var], results: Sequence[Any]
) -> list[Var]:
    """The fewest bytes from which cheap operations give all that the rest needs of the batch."""

    def storable_in(atoms: Iterable[Any]) -> list[Var]:
        return [var for var in jaxprs.variables(atoms) if var in storable]

    frozen = [eqn for eqn in eqns if storable_in(eqn.outvars)]
    costly = {var for eqn in frozen if _has(eqn, _COSTLY) for var in eqn.outvars}
    _, inevitable = jaxprs.ancestry(frozen, costly, effects=False)
    # A mean over the batch is left to the rest, so that stored examples can be shuffled.
    reduced = (var for eqn in frozen if 0 in eqn.params.get("axes", ()) for var in eqn.outvars)
    mixed = _descendants(frozen, (var for var in reduced if var not in inevitable))
    storable = storable - mixed

    needed = storable_in(results)
    edges = []
    for eqn in eqns:
        if not storable_in(eqn.outvars):
            needed += storable_in(eqn.invars)
        elif eqn.outvars[0] not in costly:
            edges += [(out, var) for out in eqn.outvars for var in storable_in(eqn.invars)]
    ordered = storable_in([*batch, *(var for eqn in frozen for var in eqn.outvars)])
    return minimum_cut({var: _bytes(var) for var in ordered}, edges, needed, [*batch, *costly])


def _bytes(var: Any) -> int:
    return var.aval.size * var.aval.dtype.itemsize


def _type(var: Any) -> str:
    return f"{var.aval.dtype}{var.aval.shape}"


def _describe(inputs: Sequence[Var], eqns: Sequence[JaxprEqn], results: Sequence[Any]) -> str:
    numbers = {var: i for i, var in enumerate(inputs)}

    def name(atom: Any) -> str:
        if isinstance(atom, Literal):
            return str(atom.val)
        return f"{numbers.setdefault(atom, len(numbers))}:{_type(atom)}"

    def line(eqn: JaxprEqn) -> str:
        plain = [(k, v) for k, v in sorted(eqn.params.items()) if _is_plain(v)]
        inner = [_describe(j.invars, j.eqns, j.outvars) for j in jaxprs.inside(eqn)]
        return f"{eqn.primitive} {plain} {inner} {list(map(name, [*eqn.invars, *eqn.outvars]))}"

    return "\n".join([*map(line, eqns), *map(name, results)])


def _is_plain(value: Any) -> bool:
    """Whether its text is the same in every process."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float)
