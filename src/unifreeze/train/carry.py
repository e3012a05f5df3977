"""Carrying an optimizer's state from one spec to another."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer

from unifreeze.backends.flat import flatten
from unifreeze.errors import SpecError, warn
from unifreeze.planning.plan import Plan, SpecLike, bind, fitted, is_trainable_half
from unifreeze.regions.grid import minus, overlap, union
from unifreeze.regions.region import Region
from unifreeze.text import abridged
from unifreeze.train.moments import equal, moved, store
from unifreeze.train.read_state import UNNAMED, Regions, StateReader, StateTuple

State = TypeVar("State")


@dataclass(frozen=True, repr=False)
class CarryReport:
    """What `carry_state` did, as common paths with their slices. Print it for a short form.

    Attributes:
        kept: What has its old state.
        dropped: What had state that was not carried over.
        new: What starts with fresh state.
        notes: Whatever else was restarted or chosen, in words.
    """

    kept: tuple[str, ...]
    dropped: tuple[str, ...]
    new: tuple[str, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        lists = {"kept": self.kept, "dropped": self.dropped, "new": self.new}
        lines = [
            f"{name:<7}  {len(paths):>4}  {abridged(paths, 5)}" for name, paths in lists.items()
        ]
        return "\n".join([*map(str.rstrip, lines), *self.notes])


def carry_state(
    old_state: Any,
    new_state: State,
    params: Any,
    old_spec: SpecLike | None,
    new_spec: SpecLike | None,
    *,
    step: int | None = None,
    count: int | None = None,
    backend: str | None = None,
) -> tuple[State, CarryReport]:
    """`new_state`, in which whatever trained before has its old moments.

    Use it, outside `jit`, when you change the spec in the middle of a run. If you know the changes
    beforehand, `from` and `until` are simpler.

    Examples:
        >>> import jax.numpy as jnp, optax, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> old, new = "train head", "train head, body"
        >>> sgd = optax.sgd(0.1, momentum=0.9)
        >>> states = [unifreeze.optimizer(params, spec, sgd).init(params) for spec in (old, new)]
        >>> state, report = unifreeze.carry_state(*states, params, old, new)
        >>> report.kept, report.new
        (('head.weight',), ('body.weight',))

    Args:
        old_state: The state of the run so far.
        new_state: What the new optimizer's `init` gives.
        params: The model, in any framework. Only its shapes are read. If both specs are `Plan`s,
            the trainable half of either will do.
        old_spec: The spec of the old optimizer, or `None` for a plain optax one.
        new_spec: The same for the new optimizer.
        step: Where the run is, for the stages of `new_spec`. Needed if `old_state` does not
            count steps, as it does with stages or `before`.
        count: The step count, such as Adam's, for an optimizer whose parameters have trained for
            different numbers of steps. No value is right for all of them, so without this that is
            an error. With 0, those that join get a fresh optimizer's updates.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        `(state, report)`. The state has the structure, dtypes and sharding of `new_state`, and
        shares no buffer with either argument.
    """
    for name, value in (("step", step), ("count", count)):
        if value is not None and (int(value) != value or value < 0):
            raise SpecError(f"{name} must be a whole number, 0 or more, not {value!r}")
    for leaf in jax.tree.leaves((old_state, new_state)):
        if isinstance(leaf, (Tracer, jax.ShapeDtypeStruct)):
            raise SpecError("carry_state reads values: call it outside jit, on two real states")
        if callable(leaf) or hasattr(leaf, "update"):
            raise SpecError("carry_state takes states, and not optimizers: pass tx.init(params)")
    old_plan, new_plan = _plans(params, old_spec, new_spec, backend)
    old = StateReader(
        old_state, params, old_plan, ("old_state", "old_spec"), is_plain=old_spec is None
    )
    new = StateReader(
        new_state, params, new_plan, ("new_state", "new_spec"), is_plain=new_spec is None
    )
    carrier = _Carrier(old, new, count)
    carrier.set_step(step)
    for record in new.all:
        carrier.fill(record)
    return new.rebuild(), carrier.report()


def _plans(
    params: Any, old: SpecLike | None, new: SpecLike | None, backend: str | None
) -> list[Plan]:
    """The two plans, with the same leaves."""
    if isinstance(old, Plan) and isinstance(new, Plan):
        view = flatten(params, backend).view
        if is_trainable_half(view, old) or is_trainable_half(view, new):
            return _of_factors(old, fitted(new, old.view))
    specs = ("" if spec is None else spec for spec in (old, new))
    return _of_factors(*(bind(params, spec, backend, takes_lora=True)[1] for spec in specs))


def _of_factors(old: Plan, new: Plan) -> list[Plan]:
    for i in old.adapters.keys() | new.adapters.keys():
        if old.adapters.get(i) != new.adapters.get(i):
            raise SpecError(
                f"the two specs give '{old.view.path(i)}' different adapters, and carry_state "
                "follows only those that stay as they are. Let adapters join with 'from' in one "
                "spec, or merge them with combine and start with a fresh state."
            )
    return [old.of_factors, new.of_factors]


class _Carrier:
    def __init__(self, old: StateReader, new: StateReader, count: int | None) -> None:
        self._old, self._new, self._count = old, new, count
        self._kept: dict[int, list[Region]] = defaultdict(list)
        self._lost: dict[int, list[Region]] = defaultdict(list)
        self._notes: list[str] = []
        taken = 0 if old.step is None else int(old.step.value)
        # A stage that has not run has nothing to pass on, unless something was carried into it.
        ran = (r for r in old.all if r.scope.stage.start < max(taken, 1) or not _is_zero(r))
        self._sources = sorted(ran, key=lambda record: record.scope.stage.start)

    def set_step(self, step: int | None) -> None:
        if self._new.step is None:
            return
        if step is None and self._old.step is not None:
            step = int(self._old.step.value)
        if step is None and self._new.has_stages:
            raise SpecError(
                "new_spec has 'from' or 'until' rules, and old_state does not say how many steps "
                "it has taken. Pass step=, the number of calls to update so far."
            )
        if step is None:
            self._notes.append("The old state counts no steps, so the new one counts from 0.")
        store(self._new.step, step or 0)

    def fill(self, target: StateTuple) -> None:
        if not (target.moments or target.shared):
            return
        sources = [r for r in self._sources if r.kind == target.kind and self._meet(r, target)]
        sources.sort(key=lambda record: record.scope.name != target.scope.name)
        if sources and _couples(sources[0], target) and not self._alike(sources, target):
            self._warn(
                f"{target} holds sums over all of its parameters, which have changed, so it "
                "starts afresh."
            )
            for i in target.moments:
                self._lost[i].append(target.scope.regions[i])
            sources = []
        used, joining = self._fill_moments(target, sources)
        if target.moments and not _accumulates(target):
            sources = used
        for name, cell in target.shared.items():
            found = [source.shared[name].value for source in sources if name in source.shared]
            found = [value for value in found if jnp.shape(value) == jnp.shape(cell.value)]
            if name[:1] == ("hyperparams",):
                if found and not equal(found[0], cell.value):
                    self._notes.append(
                        f"{name[-1]} in {target} is the new optimizer's, and was {found[0]:.6g}."
                    )
                found = []
            elif found and target.moments and _is_integer(cell.value) and not _accumulates(target):
                found = [self._age(target, [*found, cell.value] if joining else found, joining)]
            elif not all(equal(value, found[0]) for value in found[1:]):
                self._notes.append(
                    f"The old optimizers differ in {'.'.join(map(str, name))}; {target} has the "
                    f"value from {sources[0].scope.name!r}."
                )
            store(cell, found[0] if found else cell.value)

    def _fill_moments(
        self, target: StateTuple, sources: list[StateTuple]
    ) -> tuple[list[StateTuple], Regions]:
        """Gives the sources that were used, and the parameters that none of them had."""
        used, joining, uncut = {}, {}, {}
        for i, cells in target.moments.items():
            region = target.scope.regions[i]
            givers = [s for s in sources if i in s.moments and overlap(region, s.scope.regions[i])]
            values = [moved(i, name, givers, target) for name in cells] if givers else []
            if any(value is None for value in values):
                uncut[i], givers = region, []
                self._lost[i].append(region)
            for n, cell in enumerate(cells.values()):
                store(cell, values[n] if givers else cell.value)
            used |= {id(giver): giver for giver in givers}
            had = [giver.scope.regions[i] for giver in givers]
            self._kept[i] += [part for other in had if (part := overlap(region, other))]
            if i in self._new.trained and (rest := minus(region, had)):
                joining[i] = rest
        if uncut:
            self._warn(
                f"{target} does not keep a value for each element, so it cannot follow a change "
                f"of slice or of layout, and starts afresh for {abridged(self._paths(uncut), 5)}."
            )
        return list(used.values()), joining

    def _age(self, target: StateTuple, counts: list[Any], joining: Regions) -> Any:
        """The one step count of `target`, whose parameters bring `counts` with them."""
        if all(equal(count, counts[0]) for count in counts):
            return counts[0]
        ages = " and ".join(map(str, sorted({int(count) for count in counts})))
        problem = f"{target} has one step count, for parameters that have trained {ages} steps"
        if self._count is not None:
            self._notes.append(f"{problem}. It is now {self._count}.")
            return self._count
        if joining:
            problem += (
                f". New to it: {abridged(self._paths(joining), 5)}. With the old count, Adam would "
                "give them steps of 3 to 6 times the learning rate"
            )
        raise SpecError(
            f"{problem}.\nFor an exact result give each age a group of its own in new_spec "
            "('train ... as later'). Or pass count=0: all moments are kept, what joins gets a "
            "fresh optimizer's updates, and the rest goes through the bias correction again, "
            "which at Adam's default betas means smaller steps for about 1,000 steps."
        )

    def _held(self, record: StateTuple) -> Regions:
        """The parameters whose gradients have shaped `record`."""
        leaves = self._new.view.leaves
        held = record.moments or record.scope.regions
        return {i: record.scope.regions[i] for i in held if leaves[i].can_train}

    def _meet(self, source: StateTuple, target: StateTuple) -> bool:
        theirs, ours = (r.moments or r.scope.regions for r in (source, target))
        return any(
            overlap(source.scope.regions[i], target.scope.regions[i]) for i in ours if i in theirs
        )

    def _alike(self, sources: list[StateTuple], target: StateTuple) -> bool:
        return len(sources) == 1 and self._held(sources[0]) == self._held(target)

    def _warn(self, note: str) -> None:
        self._notes.append(note)
        warn(note)

    def _paths(self, regions: Regions) -> tuple[str, ...]:
        view = self._new.view
        return tuple(f"{view.path(i)}{regions[i]}" for i in view.ordered if i in regions)

    def report(self) -> CarryReport:
        before = _with_state(self._sources, self._old.trained)
        after = _with_state(self._new.all, self._new.trained)
        kept = {}
        for i in before.keys() & after.keys():
            carried = minus(union(self._kept[i]), self._lost[i]) if self._kept[i] else None
            both = overlap(before[i], after[i])
            if carried and both and (part := overlap(carried, both)):
                kept[i] = part
        had, has = ({r.kind[0] for r in rs if r.moments} for rs in (self._sources, self._new.all))
        if had == {UNNAMED} and UNNAMED not in has:
            raise SpecError(
                "old_state is plain dicts, which do not say what is Adam's and what is not. "
                "Restore the checkpoint into the structure that the old optimizer's init gives."
            )
        if had != has:
            old, new = (", ".join(sorted(kinds)) or "nothing" for kinds in (had, has))
            note = (
                f"For each parameter the old state has {old} and the new one {new}; only what "
                "both have is carried."
            )
            (self._notes.append if kept or not has else self._warn)(note)

        def rest(regions: Regions) -> tuple[str, ...]:
            left = {i: minus(r, [kept[i]] if i in kept else []) for i, r in regions.items()}
            return self._paths({i: region for i, region in left.items() if region})

        return CarryReport(self._paths(kept), rest(before), rest(after), tuple(self._notes))


def _couples(source: StateTuple, target: StateTuple) -> bool:
    """Whether `source` has learnt real numbers from all of its parameters at once (L-BFGS)."""
    return bool(source.moments) and any(
        len(name) == 1
        and jnp.issubdtype(jnp.result_type(cell.value), jnp.inexact)
        and not (name in target.shared and equal(cell.value, target.shared[name].value))
        for name, cell in source.shared.items()
    )


def _is_zero(record: StateTuple) -> bool:
    cells = [cell for fields in record.moments.values() for cell in fields.values()]
    counts = [cell for cell in record.shared.values() if _is_integer(cell.value)]
    return not any(jnp.any(cell.value) for cell in (*counts, *cells))


def _accumulates(record: StateTuple) -> bool:
    """`MultiSteps` counts calls, and not the age of what it holds."""
    return record.kind[0] == optax.MultiStepsState.__name__


def _with_state(records: Iterable[StateTuple], trained: Regions) -> dict[int, Region]:
    found = defaultdict(set)
    for record in records:
        for i in record.moments.keys() & trained.keys():
            found[i].add(record.scope.regions[i])
    return {i: part for i in found if (part := overlap(union([*found[i]]), trained[i]))}


def _is_integer(value: Any) -> bool:
    return jnp.ndim(value) == 0 and jnp.issubdtype(jnp.result_type(value), jnp.integer)
