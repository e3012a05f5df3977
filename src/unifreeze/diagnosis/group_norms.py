"""The size of each group's gradients, updates or parameters."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.backends.mutable import refuse_refs
from unifreeze.errors import SpecError
from unifreeze.planning.halves import Halves, are_halves, refuse_frozen_half
from unifreeze.planning.plan import Plan, SpecLike, bind, bind_whole_or_half
from unifreeze.planning.shards import inside_shard_map
from unifreeze.train.groups import Skeleton, group_stages
from unifreeze.train.trained_trees import GivenTree


def norms(tree: Any, spec: SpecLike, *, backend: str | None = None) -> dict[str, jax.Array]:
    """The L2 norm of each group that trains, over exactly its elements.

    Log it from a training step, to see a group whose gradients vanish or explode. It works under
    `jax.jit` and reads nothing frozen. A group counts all of its stages, running or not.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> grads = {"body": jnp.array([9.0, 3.0, 4.0]), "head": jnp.ones(4)}
        >>> found = unifreeze.norms(grads, "train body[1:] as slow; train head")
        >>> print(found["slow"], found["train"])
        5.0 2.0

    Args:
        tree: Gradients, updates or parameters: of the whole model, or as `(trainable, frozen)`.
            The trainable half alone needs a `Plan` of the whole model for a spec.
        spec: What trains. Inside `shard_map` or `pmap` pass a `Plan`, and shards are added up.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A scalar for each of the plan's groups, in float32 or wider. An empty group has 0.
    """
    whole_plan = spec.of_factors if isinstance(spec, Plan) else None
    if are_halves(tree):
        tree, spec = tree[0], bind(Halves(*tree).shapes(), spec, backend, takes_lora=True)[1]
    refuse_frozen_half(tree, "(trainable, frozen)")
    flat, plan = bind_whole_or_half(tree, spec, backend)
    refuse_refs(flat)
    given = GivenTree(tree, plan, Skeleton(flat, plan))
    parts = given.division.parts(given.trained_tree())
    squares = dict.fromkeys(plan.groups, jnp.zeros((), jnp.float32))
    for stage, owned in group_stages(plan).items():
        for i, array in given.division.skeleton.values(parts[str(stage)], owned).items():
            found = _sum_of_squares(array)
            if inside_shard_map():
                share = jnp.size(array) / max(1, owned[i].region.size)
                shards = None if whole_plan is None else _shards(whole_plan, plan, i, share)
                found = _over_shards(found, shards, plan.view.path(i))
            squares[stage.group] = squares[stage.group] + found
    return {group: jnp.sqrt(total) for group, total in squares.items()}


@jax.jit
def _sum_of_squares(array: jax.Array) -> jax.Array:
    wide = array.astype(array.dtype if array.dtype.itemsize >= 4 else jnp.float32)
    return jnp.sum(jnp.real(wide * jnp.conj(wide)))


def _shards(whole_plan: Plan, plan: Plan, i: int, share: float) -> int:
    """Into how many shards leaf `i` is split.

    `plan` is `whole_plan` fitted to the tree, and the tree holds `share` of what trains in it.
    """
    leaf = plan.view.leaves[i]
    whole = whole_plan.view.leaves[whole_plan.view.index[leaf.address]]
    return round(whole.size / (leaf.size * share)) if share else 1


def _over_shards(squares: jax.Array, shards: int | None, path: str) -> jax.Array:
    """Inside `shard_map`, the sum for the whole array from that for this device's shard."""
    mesh = jax.sharding.get_abstract_mesh()
    # Under `pmap` or `check_vma=False`, JAX does not mark what varies between devices.
    is_marked = bool(_varying(jax.lax.axis_index(mesh.manual_axes)))
    axes = tuple(x for x in mesh.manual_axes if x in _varying(squares) or not is_marked)
    devices = math.prod(mesh.shape[name] for name in axes)
    if shards == 1 or (shards is None and devices == 1):
        return squares
    if shards is not None and (shards == devices or not is_marked):
        return jax.lax.psum(squares, axes) * (shards / devices)  # Some devices may hold copies.
    advice = "pass unifreeze.plan(params, spec), made outside, as the spec, or " * (shards is None)
    raise SpecError(
        f"inside shard_map or pmap it is not clear which devices hold the rest of '{path}'. For "
        f"the norm of whole arrays, {advice}call norms outside, within the same jit."
    )


def _varying(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying
