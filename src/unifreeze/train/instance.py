"""One of the user's optimizers, adapted to run on its own part of the model."""

from typing import Any

import jax
import jax.numpy as jnp
import optax


def on_own_tree(name: str, inner: optax.GradientTransformationExtraArgs, start: int) -> Any:
    """`inner` for `optax.multi_transform` over `{instance name: that instance's tree}`.

    Its `update` takes the user's extra arguments for each instance as `extras`, and the `step`.
    """

    def init(trees: dict[str, Any]) -> Any:
        return inner.init(trees[name])

    def update(
        updates: Any, state: Any, params: Any = None, *, step: Any, extras: Any
    ) -> tuple[Any, Any]:
        def run(state: Any) -> tuple[Any, Any]:
            own = None if params is None else params[name]
            return inner.update(updates[name], state, own, **extras[name])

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
