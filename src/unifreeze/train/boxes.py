"""Optimizer state for parameters in boxes that name their axes, such as `nn.Partitioned`."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from unifreeze.backends.registry import ActiveBackends
from unifreeze.regions.region import dividing


def tolerating_boxes(
    inner: optax.GradientTransformationExtraArgs, sizes: Mapping[str, int]
) -> optax.GradientTransformationExtraArgs:
    """`inner`, with a state whose boxes make no claim that its arrays cannot meet.

    Adafactor's factors would otherwise keep names for axes that they do not have, and three rows
    of a table the name of a mesh axis of four devices. `sizes` are those of the mesh's axes.
    """

    def init(params: Any) -> Any:
        active = ActiveBackends()

        def fitted(node: Any) -> Any:
            owner = active.owner(node)
            if owner is None or not (names := active.axis_names(node)):
                return node
            [array] = jax.tree.leaves(node)
            if array.ndim != len(names) or array.size == 1:
                return array
            kept = tuple(dividing(x, n, sizes) for x, n in zip(names, array.shape, strict=True))
            return node if kept == names else owner.with_axis_names(node, kept)

        state = inner.init(params)
        return jax.tree.map(fitted, state, is_leaf=lambda node: bool(active.axis_names(node)))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        stored, structure = jax.tree.flatten(state)
        like = updates if params is None else params
        boxed = jax.tree.structure(jax.eval_shape(inner.init, like))
        updates, state = inner.update(updates, boxed.unflatten(stored), params, **extra)
        return updates, structure.unflatten(jax.tree.leaves(state))

    return optax.GradientTransformationExtraArgs(init, update)
