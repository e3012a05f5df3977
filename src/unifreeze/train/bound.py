"""One tree of the model, parameters or gradients, lined up with a plan."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.plan.bulk import in_bulk
from unifreeze.plan.compiled import Plan, bind
from unifreeze.plan.region import Region
from unifreeze.train.parts import Instance, Skeleton, instances


class Bound:
    def __init__(self, tree: Any, plan: Plan) -> None:
        self.flat, plan = bind(tree, plan)
        self.skeleton = Skeleton(self.flat, plan)
        self.parts = instances(plan)
        self.values = list(self.flat.values)
        self.trained = {i: r for i, r in enumerate(plan.trained) if r is not None}

    def of(self, regions: Mapping[int, Region]) -> Any:
        return self.skeleton.tree({i: region.take(self.values[i]) for i, region in regions.items()})

    def regions(self, instance: Instance) -> dict[int, Region]:
        return {i: part.region for i, part in self.parts[instance].items()}

    @in_bulk()
    def by_instance(self) -> dict[str, Any]:
        return {str(instance): self.of(self.regions(instance)) for instance in self.parts}

    def live(self, step: Any) -> Any:
        """The tree of all that trains, with zeros for the stages that start after `step`."""
        values = list(self.values)
        for instance in (instance for instance in self.parts if instance.start):
            for i, region in self.regions(instance).items():
                gated = jnp.where(step >= instance.start, region.take(values[i]), 0)
                values[i] = put(region, values[i], gated)
        return self.skeleton.tree({i: region.take(values[i]) for i, region in self.trained.items()})

    def replaced(self, regions: Mapping[int, Region], tree: Any) -> list[Any]:
        """The values, with those of `tree` in `regions`."""
        values = list(self.values)
        for i, joined in self.skeleton.values(tree, regions).items():
            values[i] = put(regions[i], values[i], joined)
        return values


def put(region: Region, array: Any, joined: Any) -> Any:
    """Like `region.put`, in the wider of the two dtypes."""
    if region.whole:
        return joined
    dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(array.dtype, joined.dtype))
    return region.put(array.astype(dtype), joined.astype(dtype))
