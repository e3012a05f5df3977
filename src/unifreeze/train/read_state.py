"""Any optax state, read as records whose arrays are known by the parameter they belong to."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import optax

from unifreeze.backends.flat import FlatModel, flatten
from unifreeze.backends.protocol import Keys, read_children
from unifreeze.backends.registry import ActiveBackends
from unifreeze.errors import SpecError
from unifreeze.planning.plan import Plan
from unifreeze.regions.region import Region
from unifreeze.spec.syntax import ALWAYS, Stage
from unifreeze.train.around import AroundState
from unifreeze.train.by_group import StagedState
from unifreeze.train.groups import group_stages, is_slice_mark, slice_marks
from unifreeze.train.master import MasterState
from unifreeze.view.paths import Path, dotted

UNNAMED = "state"
"""The kind of the record for what is in no named tuple."""

Regions = Mapping[int, Region]
"""By the position of a leaf in the model."""


@dataclass
class Cell:
    """One array of a state. Rebuilding the state reads it again."""

    value: Any


class Scope(NamedTuple):
    """The optimizer instance that a record is in."""

    name: str
    regions: Regions
    stage: Stage = ALWAYS
    group: str | None = None
    """The spec's group, unless the record serves all of them."""


@dataclass
class StateTuple:
    """One named tuple of a state, such as Adam's, without the named tuples inside it."""

    kind: tuple[str, int]
    """Its type's name, and how many of that type a gradient passes before it."""
    scope: Scope
    moments: dict[int, dict[Keys, Cell]] = field(default_factory=dict)
    """What it keeps for each leaf of the model, by field."""
    shared: dict[Keys, Cell] = field(default_factory=dict)
    """What it keeps once for all of them, by field."""

    def __str__(self) -> str:
        return f"{self.kind[0]} of {self.scope.name!r}" if self.scope.name else self.kind[0]


class StateReader:
    """`state`, of unifreeze's optimizer for `plan` or of a plain one.

    `names` are what messages call the state and the spec.
    """

    def __init__(
        self, state: Any, params: Any, plan: Plan, names: tuple[str, str], *, is_plain: bool = False
    ) -> None:
        self.view, self._names, self._active = plan.view, names, ActiveBackends()
        self._model_types: set[type] = {optax.MaskedNode}
        jax.tree.leaves(params, is_leaf=lambda node: bool(self._model_types.add(type(node))))
        whole = {i: Region.all(leaf.shape) for i, leaf in enumerate(plan.view.leaves)}
        self.trained: Regions = {i: whole[i] for i in whole if plan.view.leaves[i].can_train}
        self._unseen: dict[str, Scope] | None = None
        self._marks = slice_marks(plan)
        if not is_plain:
            self.trained = {i: r for i, r in enumerate(plan.trained) if r is not None}
            self._unseen = {
                str(key): Scope(
                    str(key), {i: p.region for i, p in parts.items()}, key.stage, key.group
                )
                for key, parts in group_stages(plan).items()
            }
        self.step: Cell | None = None
        self.has_stages = any(scope.stage != ALWAYS for scope in (self._unseen or {}).values())
        self.all = [StateTuple((UNNAMED, 0), Scope("", whole))]
        self.rebuild = self._read(state, self.all[0], (), Counter())
        if self._unseen is not None:
            raise self._wrong(f"the spec has the parts {sorted(self._unseen)}, and it does not")

    def _read(
        self, node: Any, record: StateTuple, at: Keys, seen: Counter[str]
    ) -> Callable[[], Any]:
        """Note the arrays in `node`, and give the function that makes it again from their cells."""
        if self._is_record(node):
            if hasattr(node, "inner_states"):
                return self._read_parts(node, record, seen)
            name, scope = type(node).__name__, record.scope
            if isinstance(node, MasterState | AroundState):
                scope = scope._replace(regions=self.trained)
            record, at = StateTuple((name, seen[name]), scope), ()
            self.all.append(record)
            seen[name] += 1
        elif not self._is_chain(node):
            flat = flatten(node)
            cells = [Cell(value) for value in flat.values]
            if self._note(flat, cells, record, at):
                return lambda: flat.rebuild(cell.value for cell in cells)
        contents = read_children(node)
        children = [self._read(e.value, record, at + e.keys, seen) for e in contents.entries]
        return lambda: contents.rebuild([child() for child in children])

    def _read_parts(self, node: Any, record: StateTuple, seen: Counter[str]) -> Callable[[], Any]:
        """The state of several optimizers side by side: ours, or any `optax.multi_transform`."""
        outer, fields = record.scope, {}
        marks = {key: state for key, state in node.inner_states.items() if is_slice_mark(key)}
        states = {key: state for key, state in node.inner_states.items() if key not in marks}
        scopes = {key: outer._replace(name=f"{outer.name} {key}".strip()) for key in states}
        expected = set()
        if self._unseen is not None and set(self._unseen) == set(scopes):
            scopes, self._unseen, expected = self._unseen, None, set(self._marks)
        elif isinstance(node, StagedState):
            raise self._wrong(f"it has the parts {sorted(scopes)}, and the spec does not")

        def read(child: Any, scope: Scope, seen: Counter[str]) -> Callable[[], Any]:
            self.all.append(StateTuple((UNNAMED, 0), scope))
            return self._read(child, self.all[-1], (), seen)

        if isinstance(node, StagedState):
            counter = flatten(node.step)
            step = self.step = Cell(counter.values[0])
            fields["step"] = lambda: counter.rebuild([step.value])
            fields["before"] = read(node.before, Scope("before", self.trained), seen)
        branches = {key: seen.copy() for key in scopes}
        parts = {key: read(s, scopes[key], branches[key]) for key, s in states.items()}
        if set(marks) != expected:
            raise self._wrong("it was made for other slices of the arrays")
        for branch in branches.values():
            seen |= branch
        fields["inner_states"] = lambda: {key: part() for key, part in parts.items()} | marks
        return lambda: node._replace(**{name: make() for name, make in fields.items()})

    def _note(self, flat: FlatModel, cells: list[Cell], record: StateTuple, at: Keys) -> bool:
        """Add `flat` to `record`, if it is one array or is shaped like the model."""
        leaves = flat.view.leaves
        owners = [self._owner(leaf.address) for leaf in leaves]
        if len(leaves) == 1 and not leaves[0].address and not (owners[0] and leaves[0].shape):
            record.shared[at] = cells[0]
            return True
        # A model may well have a `b1` and a `b2`, as Adam's hyperparameters do.
        if at == ("hyperparams",) or (leaves and not any(owners)):
            return False
        for leaf, owner, cell in zip(leaves, owners, cells, strict=True):
            if owner is None:
                raise self._wrong(f"it has '{dotted(leaf.address)}', and the parameters do not")
            i, inside = owner
            region = record.scope.regions.get(i)
            if region is None:
                raise self._wrong(
                    f"its part {record.scope.name!r} has '{self.view.path(i)}', which the spec "
                    "does not put there"
                )
            if not inside and _contradicts(leaf.shape, region.joined_shape):
                raise self._wrong(
                    f"it has the shape {leaf.shape} for '{self.view.path(i)}{region}', not "
                    f"{region.joined_shape}"
                )
            record.moments.setdefault(i, {})[at + inside] = cell
        return True

    def _owner(self, address: Path) -> tuple[int, Path] | None:
        """The leaf at or above `address`: an optimizer may keep several arrays in one's place."""
        for depth in range(len(address), -1, -1):
            if (i := self.view.index.get(address[:depth])) is not None:
                return i, address[depth:]
        return None

    def _is_record(self, node: Any) -> bool:
        named = hasattr(type(node), "_fields") or dataclasses.is_dataclass(node)
        return named and type(node) not in self._model_types and not self._active.claims(node)

    def _is_chain(self, node: Any) -> bool:
        return type(node) in (tuple, list) and any(
            self._is_record(child) or self._is_chain(child) for child in node
        )

    def _wrong(self, how: str) -> SpecError:
        state, spec = self._names
        return SpecError(
            f"{state} does not fit these parameters and {spec}: {how}. Pass the spec "
            "that its optimizer was built with (to carry_state, None for a plain optax optimizer), "
            "and restore a checkpoint into the structure that this optimizer's init gives."
        )


def _contradicts(shape: tuple[int, ...], trained: tuple[int, ...]) -> bool:
    """Whether state of `shape` is neither elementwise nor a reduction, though of the same rank."""
    return len(shape) == len(trained) and any(
        length not in (1, other) for length, other in zip(shape, trained, strict=True)
    )
