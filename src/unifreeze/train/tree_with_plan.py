"""One tree of the model, parameters or gradients, lined up with a plan."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from unifreeze.planning.plan import Plan, bind
from unifreeze.regions.region import Region
from unifreeze.train.groups import GroupStage, Skeleton, group_stages


class TreeWithPlan:
    def __init__(self, tree: Any, plan: Plan) -> None:
        self.flat, plan = bind(tree, plan)
        self.skeleton = Skeleton(self.flat, plan)
        self.parts = group_stages(plan)
        self.values = list(self.flat.values)
        self.trained = {i: r for i, r in enumerate(plan.trained) if r is not None}

    def of(self, regions: Mapping[int, Region]) -> Any:
        return self.skeleton.tree({i: region.take(self.values[i]) for i, region in regions.items()})

    def regions(self, stage: GroupStage) -> dict[int, Region]:
        return {i: part.region for i, part in self.parts[stage].items()}

    def by_stage(self) -> dict[str, Any]:
        return {str(stage): self.of(self.regions(stage)) for stage in self.parts}

    def live(self, step: Any) -> Any:
        """The tree of all that trains, with zeros for the stages that start after `step`."""
        values = list(self.values)
        for stage in (stage for stage in self.parts if stage.start):
            for i, region in self.regions(stage).items():
                gated = jnp.where(step >= stage.start, region.take(values[i]), 0)
                values[i] = region.put(values[i], gated)
        return self.skeleton.tree({i: region.take(values[i]) for i, region in self.trained.items()})

    def replaced(self, regions: Mapping[int, Region], tree: Any) -> list[Any]:
        """The values, with those of `tree` in `regions`."""
        values = list(self.values)
        for i, joined in self.skeleton.values(tree, regions).items():
            values[i] = regions[i].put(values[i], joined)
        return values
