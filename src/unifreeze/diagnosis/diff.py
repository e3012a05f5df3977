"""`diff`: whether a run moved what it should, and nothing else."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from unifreeze.backends.train_state import open_train_state
from unifreeze.diagnosis.changes import Comparison, compared
from unifreeze.diagnosis.diff_text import change_table, verdict
from unifreeze.diagnosis.sharing import check_apart
from unifreeze.diagnosis.sides import Computed, Joined, line_up
from unifreeze.errors import SpecError, warn
from unifreeze.planning.eight_bits import EightBits
from unifreeze.planning.halves import Halves, Pair, are_halves, refuse_frozen_half
from unifreeze.planning.plan import SpecLike, parsed
from unifreeze.regions.region import Region
from unifreeze.weights.report import listed

_MOST_ROWS = 20


@dataclass(frozen=True, repr=False)
class DiffReport:
    """What `diff` returns: common paths, by what happened to them. Print it for a log."""

    moved: tuple[str, ...]
    """Arrays in which any element changed, whether it may or not."""
    frozen_moved: tuple[str, ...]
    """Arrays in which a frozen element changed."""
    unmoved: tuple[str, ...]
    """What trains and did not change. Part of an array, such as a stack's layer, has its slice."""
    unmatched: tuple[str, ...]
    """Arrays with frozen elements that only one of the two models has, and so were not compared."""
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text


def diff(before: Any, after: Any, spec: SpecLike, *, backend: str | None = None) -> DiffReport:
    """What moved that is frozen, and what trains and did not move.

    Call it after the first few steps of a run. Arrays are compared bit for bit, one pair at a time
    on the host, and a stack layer by layer. A model that changes in place, or that a step donates,
    needs a copy: `before = copy.deepcopy(model)`.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> before = {"body": jnp.ones(4), "head": jnp.ones(2)}
        >>> after = {"body": before["body"] * 0.99, "head": before["head"]}
        >>> report = unifreeze.diff(before, after, "train head")
        >>> report.frozen_moved, report.unmoved
        (('body',), ('head',))

    Args:
        before: The model as it was, in any framework, or as `(trainable, frozen)`, whose
            adapters are merged. Two trainable halves alone need a `Plan` of the whole model.
        after: The model as it is now, in any of these forms.
        spec: What trains. It is applied to `after`, with all of its stages.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A `DiffReport`. The freeze has held if its `frozen_moved` and `unmatched` are empty.
    """
    models = _model(before, "before"), _model(after, "after")
    found = compared(line_up(*models, parsed(spec), backend))
    if not any(old and new for old, new in found.sides.pairs):
        raise SpecError(
            "'before' and 'after' have no array's path in common. Pass one model at two times; "
            "unifreeze.paths lists the paths of each."
        )
    check_apart(before, after, found)
    notes = _eight_bits_on_one_side(found)
    for note in notes:
        warn(note)
    return DiffReport(
        moved=tuple(change.side.path for change in found.changes if change.difference.changed),
        frozen_moved=tuple(change.side.path for change in found.frozen_moved),
        unmoved=tuple(map(str, found.unmoved)),
        unmatched=tuple(change.side.path for change in found.unmatched),
        _text="\n".join([*_table(found), *verdict(found), *notes]),
    )


def _model(tree: Any, name: str) -> Any:
    """The model in a train state or in halves. No array is put together yet."""
    if are_halves(tree):
        halves = Halves(*tree)
        return halves.rebuild(map(_joined, halves.pairs))
    refuse_frozen_half(tree, f"(trainable, frozen) as '{name}'")
    return open_train_state(tree)[0]


def _joined(pair: Pair) -> Any:
    if pair.is_adapted or isinstance(pair.base, EightBits):
        return Computed(pair)
    if pair.trained is None:
        return pair.rest
    if (region := pair.region) is not None:
        return Joined(region, pair.dtype, pair.trained, pair.rest.array)
    if pair.has_master:
        return Joined(Region.all(jnp.shape(pair.trained)), pair.dtype, pair.trained)
    return pair.trained


def _eight_bits_on_one_side(found: Comparison) -> list[str]:
    paths = [
        x.side.path
        for x in found.changes
        if x.before and x.after and x.before.is_in_eight_bits != x.after.is_in_eight_bits
    ]
    note = (
        f"Only one of the two models holds {len(paths):,} of the arrays that differ in 8 bits, so "
        "their rounding shows as movement. Compare the halves that partition(..., bits=8) gave "
        f"with those that training made of them:\n{listed(paths)}"
    )
    return [note] if paths else []


def _table(found: Comparison) -> list[str]:
    """The changes that ask for a look, the worst first. Plain moves of what trains do not."""
    odd = [
        change
        for change in found.changes
        if change.status != "changed"
        or change.difference.frozen_changed
        or change.difference.not_finite
    ]
    odd.sort(key=lambda x: (not x.difference.frozen_changed, not x.difference.not_finite))
    lines = change_table(odd[:_MOST_ROWS])
    if odd[_MOST_ROWS:]:
        lines.insert(-1, f"... and {len(odd) - _MOST_ROWS:,} more")
    return lines
