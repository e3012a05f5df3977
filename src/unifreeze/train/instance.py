"""One of the user's optimizers, adapted to run on its own part of the model."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from unifreeze.errors import SpecError


def on_own_tree(name: str, inner: optax.GradientTransformationExtraArgs, start: int) -> Any:
    """`inner` for `optax.multi_transform` over `{instance name: that instance's tree}`.

    Its `update` takes the user's extra arguments for each instance as `extras`, and the `step`.
    """

    def init(trees: dict[str, Any]) -> Any:
        return inner.init(trees[name])

    def check(state: Any, grads: Any) -> None:
        if _shapes(state) != _shapes(jax.eval_shape(inner.init, grads)):
            raise SpecError(
                f"the state for {name!r} was made for other parameters or another optimizer. "
                "After changing a spec, convert the state with carry_state."
            )

    def update(
        updates: Any, state: Any, params: Any = None, *, step: Any, extras: Any
    ) -> tuple[Any, Any]:
        grads, values = updates[name], None if params is None else params[name]

        def run(state: Any) -> tuple[Any, Any]:
            # The state of another spec either fails obscurely or broadcasts in silence.
            try:
                result = inner.update(grads, state, values, **extras[name])
            except (TypeError, ValueError):
                check(state, grads)
                raise
            if _shapes(result) != _shapes((grads, state)):
                check(state, grads)
            return result

        own, state = run(state) if start == 0 else when(step >= start, run, state)
        return {**updates, name: own}, state

    return optax.GradientTransformationExtraArgs(init, update)


def when(started: Any, run: Any, state: Any) -> tuple[Any, Any]:
    """`run(state)` once `started`. Until then the state stays fresh and the updates are zero."""

    def wait(state: Any) -> tuple[Any, Any]:
        updates, after = jax.eval_shape(run, state)
        # An optimizer may promote its state at the first update, and both branches must agree.
        kept = [
            jnp.asarray(old, new.dtype) if jnp.result_type(old) != new.dtype else old
            for old, new in zip(jax.tree.leaves(state), jax.tree.leaves(after), strict=True)
        ]
        return jax.tree.map(jnp.zeros_like, updates), jax.tree.structure(after).unflatten(kept)

    if not isinstance(started, jax.core.Tracer):
        return run(state) if started else wait(state)
    return jax.lax.cond(started, run, wait, state)


def _shapes(tree: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    return [None if isinstance(leaf, optax.MaskedNode) else jnp.shape(leaf) for leaf in leaves]
