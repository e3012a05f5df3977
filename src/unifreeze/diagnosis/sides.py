"""The two models of a diff, as arrays that are read only when their turn comes."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from unifreeze.backends.flat import FlatModel, flatten
from unifreeze.backends.protocol import ForeignArray
from unifreeze.errors import SpecError
from unifreeze.planning.eight_bits import EightBits
from unifreeze.planning.halves import Pair
from unifreeze.planning.plan import Plan, SpecLike, bind_whole_or_half, is_trainable_half
from unifreeze.regions.region import Region
from unifreeze.view.leaf import Leaf, LeafType, is_key, key_data
from unifreeze.view.node import Node
from unifreeze.view.paths import Path
from unifreeze.weights.halves import merged, unmerged
from unifreeze.weights.values.devices import on_host
from unifreeze.weights.values.tiles import Surplus

KEEP_A_COPY = "Keep before = copy.deepcopy(model) from before training."


class Joined(ForeignArray):
    """An array whose trained part is stored apart from the rest, as in the halves."""

    def __init__(self, region: Region, dtype: Any, trained: Any, rest: Any = None) -> None:
        """`dtype` is the model's. Without a `rest`, what is outside `region` reads as zeros."""
        self.shape, self.dtype = region.shape, dtype
        self.region, self.trained, self.rest = region, trained, rest

    def read(self) -> np.ndarray:
        """A master copy is not rounded, so a step too small for the model's dtype still shows."""
        trained = _read(self.trained)
        if self.region.whole:
            return trained
        rest = np.zeros(self.shape, trained.dtype) if self.rest is None else _read(self.rest)
        return self.region.put_on_host(rest, trained)


class Computed(ForeignArray):
    """An array of the halves that has adapters, or is in 8 bits."""

    def __init__(self, pair: Pair) -> None:
        self.shape, self.dtype, self.pair = pair.shape().shape, pair.dtype, pair

    def read(self) -> np.ndarray:
        """A merge is not rounded to the model's dtype, which would hide small steps."""
        if not self.pair.is_adapted:
            return unmerged(self.pair, None, Surplus()).read()
        return merged(self.pair, jnp.promote_types(self.dtype, jnp.float32), Surplus()).read()


class Side(NamedTuple):
    """A leaf in one of the two models."""

    node: Node
    leaf: Leaf
    value: Any
    free: Region | None
    """What may change."""

    @property
    def path(self) -> str:
        return str(self.node)

    @property
    def is_in_eight_bits(self) -> bool:
        return isinstance(self.value, Computed) and isinstance(self.value.pair.base, EightBits)

    def read(self) -> np.ndarray:
        is_number = not hasattr(self.value, "dtype")
        return np.asarray(self.value, self.leaf.dtype) if is_number else _read(self.value)

    def __str__(self) -> str:
        return f"{self.leaf.dtype}{list(self.leaf.shape)}"


class Sides(NamedTuple):
    """Two models, lined up by their leaves' addresses."""

    pairs: list[tuple[Side | None, Side | None]]
    plan: Plan | None
    """The spec, applied to the second model."""
    are_trainable_halves: bool = False


def line_up(before: Any, after: Any, spec: SpecLike | None, backend: str | None) -> Sides:
    """Without a spec, every element may change."""
    if spec is None:
        old, new = (_sides(flatten(tree, backend), None, True) for tree in (before, after))
        return Sides(_paired(old, new), None)
    flat, plan = bind_whole_or_half(after, spec, backend, shapes_only=True, takes_lora=True)
    earlier = flatten(before, backend)
    is_half = [isinstance(spec, Plan) and is_trainable_half(x.view, spec) for x in (earlier, flat)]
    if all(is_half):
        plan = plan.of_factors
        return Sides(_paired(_of_half(earlier, plan), _of_half(flat, plan)), plan, True)
    if any(is_half):
        raise SpecError(
            f"'{'before' if is_half[0] else 'after'}' is only the trainable half, and the other is "
            "the whole model. Pass (trainable, frozen) in its place."
        )
    try:
        # Only what was removed is judged by the plan of the first, which may have another head.
        with warnings.catch_warnings(action="ignore"):
            old = _sides(
                *bind_whole_or_half(before, spec, backend, shapes_only=True, takes_lora=True)
            )
    except SpecError:
        old = _sides(earlier, None)
    return Sides(_paired(old, _sides(flat, plan)), plan)


def require_values(side: Side, name: str) -> None:
    """Raise unless the values of `side`, which is in the argument `name`, can be read."""
    value, where = side.value, f"'{side.path}' in '{name}'"
    arrays = (value.trained, value.rest) if isinstance(value, Joined) else (value,)
    for array in jax.tree.leaves(value.pair[:2]) if isinstance(value, Computed) else arrays:
        if isinstance(array, Tracer):
            raise SpecError(
                f"{where} is being traced, and diff needs its values. Call diff outside jit; "
                "unifreeze.norms works inside."
            )
        if isinstance(array, jax.ShapeDtypeStruct) or not getattr(array, "has_values", True):
            raise SpecError(f"{where} is a shape without values. Pass the weights themselves.")
        if isinstance(array, jax.Array) and array.is_deleted():
            advice = KEEP_A_COPY if name == "before" else "Pass what the last step returned."
            raise SpecError(f"{where} was donated to a step and is gone. {advice}")


def _sides(flat: FlatModel, plan: Plan | None, all_free: bool = False) -> dict[Path, Side]:
    """Without a `plan`, the parameters are `all_free` to change, or else all frozen."""
    view, sides = flat.view if plan is None else plan.view, {}
    for i in view.ordered:
        leaf, value = view.leaves[i], flat.values[i]
        if leaf.type is LeafType.SETTING or leaf.dtype is None:
            continue
        is_free = all_free or _may_change(leaf)
        if is_key(leaf):
            bits = jax.eval_shape(key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
            leaf = leaf._replace(shape=bits.shape, dtype=bits.dtype)
        free = Region.all(leaf.shape) if is_free else plan and plan.trained[i]
        sides[leaf.address] = Side(view.node(i), leaf, value, free)
    return sides


def _of_half(flat: FlatModel, plan: Plan) -> dict[Path, Side]:
    """What trains, at its place in the whole model."""
    sides = {}
    for i in plan.view.ordered:
        if (region := plan.trained[i]) is not None:
            leaf = plan.view.leaves[i]
            value = Joined(region, leaf.dtype, flat.values[flat.view.index[leaf.address]])
            sides[leaf.address] = Side(plan.view.node(i), leaf, value, region)
    return sides


def _paired(old: dict[Path, Side], new: dict[Path, Side]) -> list[tuple[Side | None, Side | None]]:
    """A tie stands for each of its paths that the other model has, as a copy may have lost it."""
    old = dict(_with_ties(old, new))
    new = dict(_with_ties(new, old))
    return [(old.get(address), new.get(address)) for address in {**new, **old}]


def _with_ties(sides: dict[Path, Side], others: dict[Path, Side]) -> Iterator[tuple[Path, Side]]:
    for address, side in sides.items():
        shared = [found for found in (address, *side.leaf.aliases) if found in others]
        for found in shared or [address]:
            yield found, side if found == address else side._replace(node=_node(side, found))


def _node(side: Side, address: Path) -> Node:
    node = side.node.lineage()[0]
    for segment in address:
        node = node.children[segment]
    return node


def _may_change(leaf: Leaf) -> bool:
    """State, counters and random keys. An integer table or a quantised weight may not."""
    is_key_data = not is_key(leaf) and leaf.dtype == np.uint32 and leaf.shape[-1:] in ((2,), (4,))
    is_bookkeeping = not leaf.shape or is_key(leaf) or is_key_data
    return leaf.type is LeafType.STATE or (leaf.type is LeafType.FIXED and is_bookkeeping)


def _read(value: Any) -> np.ndarray:
    if isinstance(value, ForeignArray):
        return value.read()
    return on_host(key_data(value[...] if isinstance(value, jax.Ref) else value))
