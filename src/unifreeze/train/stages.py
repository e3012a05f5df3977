"""One of the user's optimizers, adapted to run on its own part of the model."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer

from unifreeze.errors import SpecError
from unifreeze.spec.syntax import ALWAYS, Stage


def on_own_tree(name: str, inner: optax.GradientTransformationExtraArgs, stage: Stage) -> Any:
    """`inner` for `optax.multi_transform` over `{instance name: that instance's tree}`.

    Its `update` takes the user's extra arguments for each instance as `extras`, and the `step`.
    """

    def init(params: Any) -> Any:
        return inner.init(params[name])

    def check(state: Any, grads: Any) -> None:
        if _shapes(state) != _shapes(jax.eval_shape(inner.init, grads)):
            raise SpecError(
                f"the state for {name!r} was made for other parameters or another optimizer. "
                "After changing a spec, convert the state with carry_state."
            )

    def update(
        updates: Any, state: Any, params: Any = None, *, step: Any = None, extras: Any = None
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

        own, state = (
            run(state) if stage == ALWAYS else _when(stage.runs_at(step), run, state, grads)
        )
        return {**updates, name: own}, state

    return optax.GradientTransformationExtraArgs(init, update)


def _when(running: Any, run: Any, state: Any, grads: Any) -> tuple[Any, Any]:
    """`run(state)` while `running`. Otherwise the state stays as it is and the updates are zero."""
    if not isinstance(running, Tracer):
        return run(state) if running else (jax.tree.map(jnp.zeros_like, grads), state)

    def wait(state: Any) -> tuple[Any, Any]:
        # Both branches must give the same types, shardings included, and a first update may
        # change those of the state. Only types are read from this run, so the compiler drops it.
        updates, after = run(state)
        kept = map(_typed_like, jax.tree.leaves(state), jax.tree.leaves(after))
        return jax.tree.map(jnp.zeros_like, updates), jax.tree.structure(after).unflatten(kept)

    return jax.lax.cond(running, run, wait, state)


def _typed_like(old: Any, new: Any) -> Any:
    if jax.typeof(old) == jax.typeof(new):
        return old
    return (old + jnp.zeros_like(new)).astype(jnp.result_type(new))


def _shapes(tree: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    return [None if isinstance(leaf, optax.MaskedNode) else jnp.shape(leaf) for leaf in leaves]
