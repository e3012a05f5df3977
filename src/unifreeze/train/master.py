"""Master copies: what trains, kept in a wider dtype than the model's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from unifreeze.errors import SpecError, warn
from unifreeze.planning.plan import Plan
from unifreeze.train.extra_arguments import restated
from unifreeze.train.precision import floating_dtype
from unifreeze.view.leaf import Leaf


class MasterState(NamedTuple):
    """The state of an optimizer with `master`."""

    copies: Any
    """What trains, in the master's dtype. An array that has that dtype already is masked."""
    inner_state: optax.OptState


def master_dtype(master: Any, plan: Plan) -> np.dtype | None:
    """`master` as a dtype. It must hold every real parameter that trains exactly."""
    if master is None:
        return None
    dtype = floating_dtype(master, "master", "float32")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise SpecError(f"a master copy in {dtype} needs jax_enable_x64")
    for i, leaf in enumerate(plan.view.leaves):
        if plan.trained[i] and needs_copy(leaf.dtype, dtype):
            own, wide = jnp.finfo(leaf.dtype), jnp.finfo(dtype)
            if own.nmant > wide.nmant or own.maxexp > wide.maxexp:
                raise SpecError(
                    f"'{plan.view.path(i)}' is {leaf.dtype}, so a master copy in {dtype} would "
                    "lose some of it. The master is the wider dtype, such as float32."
                )
    return dtype


def needs_copy(dtype: Any, master: np.dtype | None) -> bool:
    is_real = jnp.issubdtype(dtype, jnp.floating)
    return master is not None and is_real and jax.dtypes.canonicalize_dtype(dtype) != master


def with_master(
    inner: optax.GradientTransformationExtraArgs, master: np.dtype
) -> optax.GradientTransformationExtraArgs:
    """`inner`, which trains copies in `master`. Each update brings a parameter to its copy."""

    def copy(param: Any) -> Any:
        is_narrow = needs_copy(jnp.result_type(param), master)
        return jnp.asarray(param, master) if is_narrow else optax.MaskedNode()

    def init(params: Any) -> MasterState:
        copies = jax.tree.map(copy, params)
        return MasterState(copies, inner.init(_where_copied(_second, params, copies)))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise SpecError(
                "with master=, update needs the parameters: update(grads, state, params)"
            )

        def widened(grads: Any) -> Any:
            return _where_copied(lambda grad, _: grad.astype(master), grads, state.copies)

        def rounded(wide: Any) -> Any:
            return jax.tree.map(lambda x, param: x.astype(jnp.result_type(param)), wide, params)

        wide = _where_copied(_second, params, state.copies)
        extra = restated(extra, widened, rounded)
        moves, inner_state = inner.update(widened(updates), state.inner_state, wide, **extra)
        moved = optax.apply_updates(wide, moves)
        updates = jax.tree.map(_update, moves, state.copies, moved, params)
        copies = jax.tree.map(lambda x, old: old if _is_masked(old) else x, moved, state.copies)
        return updates, MasterState(copies, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def refuse_second_master(trained: Sequence[Leaf], plan: Plan, master: np.dtype) -> None:
    """Raise if the parameters that train are wider than those of the model in `plan`."""
    for leaf in trained:
        own = plan.view.leaves[i := plan.view.index[leaf.address]].dtype
        if needs_copy(own, master) and jnp.dtype(leaf.dtype).itemsize > jnp.dtype(own).itemsize:
            raise SpecError(
                f"'{plan.view.path(i)}' is {own} in the model and {leaf.dtype} here, so it has a "
                "master copy already. Give master= to partition or to optimizer, and not to both."
            )


def warn_of_rounding(trained: Sequence[Leaf], plan: Plan) -> bool:
    """Warn if any of the parameters that train has 16 bits or fewer, and say whether one has."""
    narrow = [leaf for leaf in trained if jnp.dtype(leaf.dtype).itemsize <= 2]
    if narrow:
        others = f" and {len(narrow) - 1} more train" if narrow[1:] else " trains"
        warn(
            f"'{plan.view.path(plan.view.index[narrow[0].address])}'{others} in {narrow[0].dtype} "
            "with no master copy. Rounding loses any update that is small beside its weight, and "
            "with a small learning rate that is most of them. Pass master=jnp.float32 to "
            "partition, or for whole trees to optimizer."
        )
    return bool(narrow)


def _where_copied(change: Callable[[Any, Any], Any], tree: Any, copies: Any) -> Any:
    """`tree`, with `change(leaf, copy)` at each leaf that has a copy."""
    return jax.tree.map(lambda x, copy: x if _is_masked(copy) else change(x, copy), tree, copies)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _second(_: Any, copy: Any) -> Any:
    return copy


def _update(move: Any, copy: Any, moved: Any, param: Any) -> Any:
    """What brings `param` to its copy, which has `moved`. Without a copy it is `move` itself."""
    if _is_masked(copy):
        return move
    target = moved.astype(param.dtype)
    return jnp.where(target == param, 0, target - param)  # An infinite weight stays as it is.
