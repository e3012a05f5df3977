"""Trees that hold only what trains, and the way to them from what an optimizer is given.

A *trained tree* is the model's `Skeleton` with the trained part of each array, joined. It is the
same whether it comes from the whole model or from its trainable half.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.backends.flat import flatten, zero
from unifreeze.errors import SpecError
from unifreeze.planning.plan import Plan, fitted, is_trainable_half, needs_halves
from unifreeze.planning.shards import inside_shard_map
from unifreeze.regions.region import Region
from unifreeze.spec.syntax import ALWAYS
from unifreeze.train.groups import GroupStage, Skeleton, group_stages
from unifreeze.train.updates import update_in
from unifreeze.view.leaf import Leaf
from unifreeze.view.view import View


class Division:
    """How a trained tree divides into the trees of the groups and stages."""

    def __init__(self, plan: Plan, skeleton: Skeleton) -> None:
        self.skeleton, self._parts = skeleton, group_stages(plan)
        self.trained = {i: region for i, region in enumerate(plan.trained) if region is not None}

    def values(self, tree: Any) -> dict[int, Any]:
        if len(jax.tree.leaves(tree)) != len(self.trained):
            raise SpecError(
                "before and around must keep the tree of what trains as it is. Put a wrapper that "
                "changes it, such as optax.flatten, around the optimizer of a group."
            )
        return self.skeleton.values(tree, self.trained)

    def part(self, stage: GroupStage, tree: Any) -> Any:
        return self.parts(tree, [stage])[str(stage)]

    def parts(self, tree: Any, stages: Any = None) -> dict[str, Any]:
        """The tree of each group and stage, by its name."""
        values = self.values(tree)
        return {
            str(stage): self.skeleton.tree(
                {i: take_part(x.region, self.trained[i], values[i]) for i, x in owned.items()}
            )
            for stage, owned in self._parts.items()
            if stages is None or stage in stages
        }

    def with_part(self, stage: GroupStage, tree: Any, part: Any) -> Any:
        values, owned = self.values(tree), self._parts[stage]
        for i, joined in self.skeleton.values(part, owned).items():
            values[i] = put_part(owned[i].region, self.trained[i], values[i], joined)
        return self.skeleton.tree(values)

    def running(self, tree: Any, step: Any) -> Any:
        """`tree` with zeros for the stages that do not run at `step`."""
        for owner in (owner for owner in self._parts if owner.stage != ALWAYS):
            gate = functools.partial(jnp.where, owner.stage.runs_at(step))
            gated = jax.tree.map(lambda x, gate=gate: gate(x, 0), self.part(owner, tree))
            tree = self.with_part(owner, tree, gated)
        return tree

    def updates(self, moves: Mapping[str, Any], like: Any) -> Any:
        """The trained tree of updates, from those of each group and stage, times their rates."""
        values = self.values(like)
        begun = set()
        for stage, owned in self._parts.items():
            for i, move in self.skeleton.values(moves[str(stage)], owned).items():
                update = owned[i].scaled(move)
                if i not in begun:
                    # In the optimizer's dtype, as for a whole leaf: a cast would round twice.
                    values[i] = jnp.zeros_like(values[i], jnp.result_type(update))
                    begun.add(i)
                values[i] = put_part(owned[i].region, self.trained[i], values[i], update)
        return self.skeleton.tree(values)


class GivenTree:
    """Parameters or gradients, of the whole model or of its trainable half."""

    def __init__(self, tree: Any, plan: Plan, of_whole: Skeleton) -> None:
        self._flat = flat = flatten(tree)
        flat.require_jax()
        if any(plan.view.leaves[i].address in flat.view.index for i in plan.adapters):
            raise needs_halves(plan)
        self.is_half = is_trainable_half(flat.view, plan)
        self._made = plan = plan.of_factors
        if self.is_half:
            plan = fitted(plan, _of_shards(plan, flat.view)) if inside_shard_map() else plan
            self.division = Division(plan, of_whole)
        else:
            plan = fitted(plan, flat.view)
            self.division = Division(plan, Skeleton(flat, plan))
        self._places: dict[int, tuple[int, Region]] = {}
        for i, region in self.division.trained.items():
            j = flat.view.index[plan.view.leaves[i].address]
            self._places[i] = j, Region.all(flat.view.leaves[j].shape) if self.is_half else region

    def trained_leaves(self) -> list[Leaf]:
        return [self._flat.view.leaves[j] for j, _ in self._places.values()]

    def trained_tree(self) -> Any:
        values = self._flat.values
        return self.division.skeleton.tree(
            {i: region.take(values[j]) for i, (j, region) in self._places.items()}
        )

    def holding(self, trained: Any) -> Any:
        """This tree, with the values of a trained tree."""
        values = list(self._flat.values)
        for i, joined in self.division.values(trained).items():
            j, region = self._places[i]
            values[j] = region.put(values[j], joined)
        return self._flat.rebuild(values)

    def as_updates(self, trained: Any) -> Any:
        """A tree like this one, with the values of a trained tree and zeros for the rest."""
        flat, updates = self._flat, {}
        for i, joined in self.division.values(trained).items():
            j, region = self._places[i]
            updates[j] = update_in(region, joined, flat.values[j])
        return flat.rebuild(
            updates[j] if j in updates else zero(self._original(leaf), value)
            for j, (leaf, value) in enumerate(zip(flat.view.leaves, flat.values, strict=True))
        )

    def _original(self, leaf: Leaf) -> Leaf:
        """`leaf` with its parameter's dtype, where its gradient has `float0`."""
        view = self._made.view
        known = view.index.get(leaf.address) if leaf.dtype == jax.dtypes.float0 else None
        return leaf if known is None else view.leaves[known]


def _of_shards(plan: Plan, half: View) -> View:
    """The whole model, in the shards that go with those of its trainable half."""
    leaves = list(plan.view.leaves)
    for i, region in enumerate(plan.trained):
        if region is not None and len(region.boxes) == 1:
            local = enumerate(half.leaves[half.index[leaves[i].address]].shape)
            shape = tuple(region.shape[k] if k in region.cut_axes else n for k, n in local)
            leaves[i] = leaves[i]._replace(shape=shape)
    return View(tuple(leaves))


def take_part(region: Region, outer: Region, joined: Any) -> Any:
    """`region`, joined, from `joined`, which is the larger region `outer`."""
    if region == outer:
        return joined
    return region.within(outer.enclosing_box).take(_as_box(outer, joined))


def put_part(region: Region, outer: Region, joined: Any, part: Any) -> Any:
    """The inverse of `take_part`."""
    if region == outer:
        return part
    box = outer.enclosing_box
    return outer.within(box).take(region.within(box).put(_as_box(outer, joined), part))


def _as_box(region: Region, joined: Any) -> Any:
    """The box around `region`, with zeros for what `joined` lacks."""
    if len(region.boxes) == 1:
        return joined
    box = region.enclosing_box
    return region.within(box).put(jnp.zeros(box.joined_shape, joined.dtype), joined)
