"""The plan: a spec compiled for one model."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from unifreeze.backends.flat import FlatModel, flatten
from unifreeze.errors import MismatchError, SpecError, warn
from unifreeze.planning.adapters import HALVES_FORM, Adapters, adapters_of, trained_leaves
from unifreeze.planning.declared import declared_outline
from unifreeze.planning.matrices import Matrices
from unifreeze.planning.overruled import idle_lines, refuse_hidden_until
from unifreeze.planning.piece_rows import piece_rows
from unifreeze.planning.pieces import Piece, Pieces, are_treated_alike
from unifreeze.planning.resolve import resolve
from unifreeze.planning.rule_matches import RuleMatches
from unifreeze.planning.shards import (
    could_be_joined,
    could_be_whole,
    inside_shard_map,
    is_shard,
    on_shard,
    refuse_cuts_of_shards,
)
from unifreeze.regions.grid import union
from unifreeze.regions.region import Region
from unifreeze.spec.rules import DictLike, Rules, parse
from unifreeze.spec.syntax import ALWAYS, FROZEN, brief
from unifreeze.view.leaf import Leaf, LeafType
from unifreeze.view.outline import Outline
from unifreeze.view.paths import spelt
from unifreeze.view.view import View

_MOST_NOTES = 20


@dataclass(frozen=True, repr=False)
class Plan:
    """A spec compiled for one model. Pass it wherever a spec goes.

    It holds no arrays and is hashable, so it can be a static argument of `jax.jit`. Only `groups`,
    `at` and `rows` are public. It is derived from a model, and its pickle does not outlast a
    release: store `Spec(plan)` instead.
    """

    view: View
    rules: Rules
    pieces: tuple[Pieces, ...]
    """For each leaf of the view. Fixed leaves have none, and nor has state unless it trains."""

    @functools.cached_property
    def groups(self) -> tuple[str, ...]:
        """The names of the groups that train, including any that an empty slice left empty."""
        return self.rules.groups

    def at(self, step: int) -> "Plan":
        """The plan of `spec.at(step)`.

        Use it as you would that spec, where the model's whole shapes are not at hand.

        Examples:
            >>> import unifreeze
            >>> staged = unifreeze.plan({"a": 1.0, "b": 2.0}, "train a; train b as late from 10")
            >>> staged.at(0).groups, staged.at(10).groups
            (('train',), ('train', 'late'))

        Args:
            step: How many updates have been made, as a Python number.

        Returns:
            A plan without stages.
        """
        rules = self.rules.at(step)
        shift, reached = len(rules.rules) - len(self.rules.rules), int(step)

        def in_force(piece: Piece) -> Piece:
            rule = None if piece.rule is None else piece.rule + shift
            if piece.stage.runs_at(reached):
                return piece._replace(stage=ALWAYS, rule=rule)
            return Piece(piece.region, FROZEN, rule=rule)

        return Plan(self.view, rules, tuple(tuple(map(in_force, own)) for own in self.pieces))

    def rows(self) -> list[dict[str, Any]]:
        """What the plan does to each parameter, as dicts that are ready for JSON.

        Use it to log a plan, or to act on one in a library of your own. Nothing is folded or cut
        short: each element of each parameter is in just one row. State and fixed leaves have no
        row, unless the spec trains them.

        Examples:
            >>> import jax.numpy as jnp, unifreeze
            >>> plan = unifreeze.plan({"table": jnp.ones((4, 2))}, "train table[-1] lr 0.5")
            >>> for row in plan.rows():
            ...     print(row["path"], row["slice"], row["group"], row["rate"], row["size"])
            table [[[0, 3]], [[0, 2]]] frozen None 6
            table [[[3, 4]], [[0, 2]]] train 0.5 2

        Returns:
            Dicts with `path`, `slice`, `group`, `rate`, `stage`, `kind`, `size`, `dtype`, `rule`
            and `tied`, in the order of `paths`. A `slice` is `None` for a whole array, and else
            has a list of `[start, stop]` ranges for each axis. The factors of an adapter have a
            row beside that of their frozen matrix, with `lora` for their rank and alpha.
        """
        return list(piece_rows(self.outline, self.rules, self.pieces, self.trained, self.adapters))

    @functools.cached_property
    def trained(self) -> tuple[Region | None, ...]:
        """For each leaf, the elements that train at some stage, if only through an adapter."""
        found = ([p.region for p in pieces if p.label != FROZEN] for pieces in self.pieces)
        return tuple(union(regions) if regions else None for regions in found)

    @functools.cached_property
    def outline(self) -> Outline:
        return declared_outline(self.view, self.rules)

    @functools.cached_property
    def matrices(self) -> Matrices:
        return Matrices(self.outline)

    @functools.cached_property
    def adapters(self) -> dict[int, Adapters]:
        """For each leaf that has any, by its position."""
        if not any(rule.lora for rule in self.rules.rules):
            return {}
        return {
            i: adapters_of(self.matrices, self.view.node(i), pieces)
            for i, pieces in enumerate(self.pieces)
            if any(piece.lora for piece in pieces)
        }

    @functools.cached_property
    def direct(self) -> tuple[Region | None, ...]:
        """Like `trained`, but without the elements that only an adapter changes."""
        adapters = self.adapters
        return tuple(adapters[i].direct if i in adapters else x for i, x in enumerate(self.trained))

    @functools.cached_property
    def of_factors(self) -> "Plan":
        """The plan as an optimizer needs it: an adapted leaf gives way to one for each factor."""
        if not self.adapters:
            return self
        found = [
            pair
            for i, own in enumerate(zip(self.view.leaves, self.pieces, strict=True))
            for pair in (trained_leaves(*own, self.adapters[i]) if i in self.adapters else [own])
        ]
        leaves, pieces = zip(*found, strict=True)
        return Plan(View(leaves), self.rules, pieces)

    def __hash__(self) -> int:
        return hash(self.view)

    def __getstate__(self) -> dict[str, Any]:
        return {"view": self.view, "rules": self.rules, "pieces": self.pieces}

    def __repr__(self) -> str:
        return f"<Plan {str(self.rules)!r} for {len(self.view.leaves)} leaves>"


SpecLike = str | Sequence[str | Rules] | DictLike | Rules | Plan


def parsed(spec: SpecLike) -> Rules | Plan:
    """`spec`, checked as far as it can be without a model."""
    return spec if isinstance(spec, Plan) else parse(spec)


def plan(params: Any, spec: SpecLike, *, backend: str | None = None) -> Plan:
    """Compile `spec` for a model.

    Use it to check a spec before any weights are loaded, and inside `shard_map`, where only shards
    of the arrays are seen. Other functions compile a spec by themselves.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> unifreeze.plan(params, "train head; train body as slow").groups
        ('train', 'slow')

    Args:
        params: The model, in any framework. Only its shapes are read. The output of
            `jax.eval_shape` will do.
        spec: What trains.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A `Plan`, which goes wherever a spec does.
    """
    return bind_whole_or_half(params, spec, backend, shapes_only=True, takes_lora=True)[1]


def bind(
    params: Any,
    spec: SpecLike,
    backend: str | None = None,
    *,
    shapes_only: bool = False,
    takes_lora: bool = False,
) -> tuple[FlatModel, Plan]:
    """The model flattened, and the plan whose leaves are exactly those, in that order.

    Unless the caller needs `shapes_only`, the model must be one that JAX can compute with. Unless
    it `takes_lora`, adapters are an error, lest it train their matrices whole.
    """
    flat = flatten(params, backend)
    if not shapes_only:
        flat.require_jax()
    if isinstance(spec, Plan):
        compiled = fitted(spec, flat.view)
    else:
        rules = parse(spec)
        compiled, notes = _compile(flat.view, rules, rules.idle_groups)
        if inside_shard_map():
            refuse_cuts_of_shards(flat.view, flat.values, rules)
        for note in (*notes, *_shared_arrays(flat, compiled)):
            warn(note)
    if compiled.adapters and not takes_lora:
        raise needs_halves(compiled)
    return flat, compiled


def needs_halves(compiled: Plan) -> SpecError:
    """The error for a whole tree that is to be trained under a plan with adapters."""
    return SpecError(
        f"'{compiled.view.path(next(iter(compiled.adapters)))}' has 'lora', and a whole tree has "
        f"no place for the factors of its adapter. {HALVES_FORM}"
    )


def bind_whole_or_half(
    params: Any,
    spec: SpecLike,
    backend: str | None = None,
    *,
    shapes_only: bool = False,
    takes_lora: bool = False,
) -> tuple[FlatModel, Plan]:
    """Like `bind`, but with a `Plan` it takes the trainable half too, and gives that plan back.

    A caller that does not take adapters gets the plan of their factors for a half.
    """
    if isinstance(spec, Plan) and is_trainable_half((flat := flatten(params, backend)).view, spec):
        return flat, spec if takes_lora else spec.of_factors
    return bind(params, spec, backend, shapes_only=shapes_only, takes_lora=takes_lora)


@functools.lru_cache(maxsize=16)
def _compile(view: View, rules: Rules, _idle_groups: object) -> tuple[Plan, tuple[str, ...]]:
    """The plan and its warnings. Equal rules may differ in their idle groups, hence that key."""
    if not any(leaf.can_train or leaf.trains_if_named for leaf in view.leaves):
        kinds = sorted({str(leaf.dtype or "not an array") for leaf in view.leaves})
        raise SpecError(
            f"the model has no floating-point parameters ({len(view.leaves)} leaves: "
            f"{', '.join(kinds) or 'none'}). Pass the parameters first and the spec second. In "
            "place of a checkpoint's path, pass its arrays or their shapes. For a container that "
            "is no pytree, see register_backend."
        )
    matches = RuleMatches(view, rules)
    pieces = resolve(matches, rules)
    refuse_hidden_until(matches, rules, pieces)
    named = {view.leaf(node).address[: view.leaf(node).collection] for node in matches.named}
    extras = (x.address[: x.collection] for x in view.leaves if x.type is LeafType.EXTRA)
    notes = [*matches.notes, *idle_lines(matches, rules, pieces)][:_MOST_NOTES] + [
        f"'{name}' is beside 'params' and no rule names it, so it stays fixed. "
        f"Write 'train {name}' to train it, or 'freeze {name}' to say that this is meant."
        for extra in dict.fromkeys(extras)
        if extra not in named and (name := spelt(extra))
    ]
    compiled = Plan(view, rules, pieces)
    return compiled, (*map(brief, notes), *_frozen_by_waiting(compiled))


def _frozen_by_waiting(compiled: Plan) -> list[str]:
    """`Rules.at` turns a waiting rule into `freeze`, which also reaches what must be named."""
    view, rules = compiled.view, compiled.rules
    named = [
        i
        for i, leaf in enumerate(view.leaves)
        if leaf.type is not LeafType.PARAMETER and compiled.trained[i] is not None
    ]
    steps = {rule.start - 1 for rule in rules.rules if rule.start}
    steps |= {int(rule.stop) for rule in rules.rules if rule.stage.ends}
    for step in sorted(steps) if named else ():
        now = rules.at(step)
        meant = compiled.at(step).trained
        found = Plan(view, now, resolve(RuleMatches(view, now), now)).trained
        if lost := [i for i in named if meant[i] != found[i]]:
            return [
                f"'{view.path(lost[0])}' trains at step {step}, but spec.at({step}) freezes it, "
                "because a later rule, which does not run then, matches it too. Put the rule that "
                "names it last."
            ]
    return []


def _shared_arrays(flat: FlatModel, compiled: Plan) -> list[str]:
    first: dict[Hashable, int] = {}
    notes = []
    for i, (value, pieces) in enumerate(zip(flat.values, compiled.pieces, strict=True)):
        # Numbers and bare shapes may be one object by chance.
        if not (pieces and hasattr(value, "ravel")):
            continue
        if (other := first.setdefault(_identity(value), i)) != i:
            if compiled.pieces[other] == pieces or len(notes) >= 5:
                continue
            if not are_treated_alike(compiled.pieces[other], pieces):
                notes.append(
                    f"'{compiled.view.path(other)}' and '{compiled.view.path(i)}' are one array "
                    "in memory, but JAX sees two parameters and the spec treats them differently, "
                    "so they will drift apart. If they are meant to be tied, store the array once."
                )
    return notes


def _identity(array: Any) -> Hashable:
    """NumPy arrays are one if they are the same view of memory, and others if they are one object.

    Empty and broadcast arrays may share an address by chance.
    """
    if not (isinstance(array, np.ndarray) and array.size and all(array.strides)):
        return id(array)
    return array.ctypes.data, array.shape, array.strides, array.dtype


def fitted(made: Plan, view: View) -> Plan:
    """`made` for another tree of the same model: its gradients, say, or a filtered copy.

    Such trees differ in their boxes, their dtypes and the leaves that cannot train.
    """
    return _fit(made, view, inside_shard_map(), made.rules.idle_groups)


@functools.lru_cache(maxsize=16)
def _fit(made: Plan, view: View, shards: bool, _idle_groups: object) -> Plan:
    if view == made.view:
        return made
    if is_trainable_half(view, made):
        raise MismatchError(
            "this is the trainable half, and the whole model is needed here. Pass "
            "unifreeze.combine(trainable, frozen), or call this inside on_parts."
        )
    leaves, pieces = [], []
    for leaf in view.leaves:
        i = made.view.index.get(leaf.address)
        known = leaf if i is None else made.view.leaves[i]
        if i is None and leaf.can_train:
            raise _differs(spelt(leaf.address), "it is in this tree, and not in the plan")
        own = () if i is None else made.pieces[i]
        trains = i is not None and made.trained[i] is not None
        if shards and is_shard(leaf.shape, known.shape):
            path = made.view.path(made.view.index[leaf.address])
            own = tuple(x._replace(region=on_shard(x.region, leaf.shape, path)) for x in own)
            known = known._replace(shape=leaf.shape)
        if (known.can_train or trains) and not _interchangeable(known, leaf):
            difference = f"the plan has {_describe(known)}, and this tree {_describe(leaf)}"
            raise _differs(made.view.path(made.view.index[leaf.address]), difference)
        leaves.append(known._replace(dtype=leaf.dtype, shape=leaf.shape))
        pieces.append(own)
    for i, leaf in enumerate(made.view.leaves):
        needed = leaf.type is LeafType.PARAMETER or made.trained[i] is not None
        if needed and leaf.address not in view.index:
            raise _differs(made.view.path(i), "it is in the plan, and not in this tree")
    return replace(made, view=View(tuple(leaves)), pieces=tuple(pieces))


def is_trainable_half(view: View, made: Plan) -> bool:
    """Whether `view` has just what trains in `made`, with slices joined, and is no whole model."""
    if view is made.view:
        return False
    is_part, made = bool(made.adapters), made.of_factors
    for leaf, region in zip(made.view.leaves, made.trained, strict=True):
        i = view.index.get(leaf.address)
        if region is not None:
            if i is None or not could_be_joined(view.leaves[i].shape, region):
                return False
            is_part |= not could_be_whole(view.leaves[i].shape, region)
        elif leaf.type is LeafType.PARAMETER:
            if i is not None:
                return False
            is_part = True
    return is_part and all(x.address in made.view.index for x in view.leaves if x.can_train)


def _interchangeable(known: Leaf, leaf: Leaf) -> bool:
    floating = leaf.dtype is not None and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return floating and known.shape == leaf.shape


def _describe(leaf: Leaf) -> str:
    return "no array" if leaf.dtype is None else f"{leaf.dtype}{list(leaf.shape)}"


def _differs(path: str, how: str) -> MismatchError:
    return MismatchError(
        f"the tree differs from the one the plan was made for, first at '{path}': {how}. "
        "Build the plan or optimizer from the same tree that you pass to it."
    )
