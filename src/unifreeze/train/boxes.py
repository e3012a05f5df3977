"""Optimizer state for parameters in boxes that name their axes, such as `nn.Partitioned`."""

from typing import Any

import jax
import optax

from unifreeze.backends.registry import Awake


def tolerating_boxes(
    inner: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """`inner`, storing state of another rank than its parameter without the parameter's box.

    Adafactor's factors would otherwise keep names for axes that they do not have.
    """

    def init(params: Any) -> Any:
        names = Awake().axis_names

        def unbox_misfit(node: Any) -> Any:
            arrays = jax.tree.leaves(node) if names(node) else ()
            misfit = len(arrays) == 1 and (
                arrays[0].ndim != len(names(node)) or arrays[0].size == 1
            )
            return arrays[0] if misfit else node

        return jax.tree.map(unbox_misfit, inner.init(params), is_leaf=lambda n: bool(names(n)))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        stored, structure = jax.tree.flatten(state)
        boxed = jax.tree.structure(jax.eval_shape(inner.init, updates))
        updates, state = inner.update(updates, boxed.unflatten(stored), params, **extra)
        return updates, structure.unflatten(jax.tree.leaves(state))

    return optax.GradientTransformationExtraArgs(init, update)


def has_boxes(tree: Any) -> bool:
    names = Awake().axis_names
    return any(map(names, jax.tree.leaves(tree, is_leaf=lambda node: bool(names(node)))))
