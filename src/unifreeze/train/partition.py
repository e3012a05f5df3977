"""Splitting a model into what trains and what does not."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.backends.flat import Params
from unifreeze.backends.mutable import refuse_refs, sharing_state
from unifreeze.backends.walk import Structure
from unifreeze.errors import SpecError
from unifreeze.planning.plan import SpecLike, bind
from unifreeze.regions.region import Region
from unifreeze.view.leaf import LeafType


@functools.partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["region"])
@dataclass(frozen=True)
class Around:
    """A whole array, of which `region` is replaced from the trainable tree. Nothing is copied."""

    array: Any
    region: Region


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["shell", "holes"]
)
@dataclass(frozen=True)
class Remainder:
    """The frozen half of a model that JAX's tree functions would damage, such as an NNX module."""

    values: list[Any]
    shell: Structure
    holes: tuple[int, ...]
    """Which of the values each leaf of the trainable tree belongs to."""


def partition(params: Any, spec: SpecLike, *, backend: str | None = None) -> tuple[Any, Any]:
    """Split a model into what trains and what does not.

    Use it for a loop of your own, which differentiates and optimizes the trainable half alone and
    calls `combine` inside the loss.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> trainable, frozen = unifreeze.partition(params, "train head.kernel[:, -1]")
        >>> trainable["body"]["kernel"], trainable["head"]["kernel"].shape
        (None, (4, 1))

    Args:
        params: The model, in any framework.
        spec: What trains.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        `(trainable, frozen)`, two pytrees. The arrays in `trainable` are exactly what trains, with
        each array's slices joined into one, and `None` stands for the rest. For an NNX module it is
        an `nnx.State`.
    """
    flat, plan = bind(params, spec, backend)
    pairs = list(zip(plan.trained, flat.values, strict=True))
    trainable = (None if region is None else region.take(value) for region, value in pairs)
    frozen = [
        value if region is None else None if region.whole else Around(value, region)
        for region, value in pairs
    ]
    if flat.structure.is_pytree:
        return flat.rebuild(trainable), flat.rebuild(frozen)
    positions = (None if region is None else i for i, region in enumerate(plan.trained))
    holes = tuple(jax.tree.leaves(flat.structure.fill(positions, as_pytree=True)))
    return flat.structure.fill(trainable, as_pytree=True), Remainder(frozen, flat.structure, holes)


def combine(trainable: Any, frozen: Any) -> Any:
    """The model again, from the two halves of `partition`.

    Use it inside the loss, and once more when training is over.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> trainable, frozen = unifreeze.partition({"w": jnp.ones(3)}, "train w[-1]")
        >>> print(unifreeze.combine({"w": trainable["w"] * 5}, frozen)["w"])
        [1. 1. 5.]

    Args:
        trainable: The first half, or a tree like it with other values.
        frozen: The second half.

    Returns:
        A model of the type that `partition` was given.
    """
    try:
        if not isinstance(frozen, Remainder):
            return jax.tree.map(_join, trainable, frozen, is_leaf=lambda node: node is None)
        parts = dict(zip(frozen.holes, jax.tree.leaves(trainable), strict=True))
        own = frozen.shell.fill(map(parts.get, range(len(frozen.values))), as_pytree=True)
        if _key_paths(own) != _key_paths(trainable):
            raise ValueError("the trainable leaves are not the ones that the frozen half lacks")
        return frozen.shell.fill(_join(parts.get(i), rest) for i, rest in enumerate(frozen.values))
    except ValueError as error:
        raise SpecError(
            f"combine takes the two halves of one partition, trainable first: {error}"
        ) from None


def stop_gradient(params: Params, spec: SpecLike, *, backend: str | None = None) -> Params:
    """The same model, through whose frozen parts no gradient passes.

    Use it inside a loss that other code differentiates. Only `optimizer` stops weight decay. For
    slices `value_and_grad` saves more work: use it in place of this, since an array that is sliced
    here runs dense there.

    Examples:
        >>> import jax, jax.numpy as jnp, unifreeze
        >>> def loss(params):
        ...     return unifreeze.stop_gradient(params, "train w[-1]")["w"].sum()
        >>> print(jax.grad(loss)({"w": jnp.ones(3)})["w"])
        [0. 0. 1.]

    Args:
        params: The model, in any framework.
        spec: What trains.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A model with the same values.
    """
    flat, plan = bind(params, spec, backend)
    refuse_refs(flat)

    def stopped(value: Any, region: Region | None, leaf_type: LeafType) -> Any:
        if region is None:
            is_data = leaf_type not in (LeafType.FIXED, LeafType.SETTING)
            return (
                jax.lax.stop_gradient(value) if is_data and isinstance(value, jax.Array) else value
            )
        return value if region.whole else _only_through(region, value)

    types = (leaf.type for leaf in plan.view.leaves)
    return sharing_state(flat.rebuild(map(stopped, flat.values, plan.trained, types)), params)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _only_through(region: Region, array: Any) -> Any:
    """`array`, passing gradients in `region` alone.

    As one operation on the whole array, `dense_arrays` can tell that it keeps a `scan` from being
    cut. An array put together from its parts would look like any other computed value.
    """
    return array


@_only_through.defjvp
def _only_through_jvp(region: Region, primals: Any, tangents: Any) -> tuple[Any, Any]:
    [array], [tangent] = primals, tangents
    return _only_through(region, array), region.put(jnp.zeros_like(tangent), region.take(tangent))


def _key_paths(tree: Any) -> list[Any]:
    return [path for path, _ in jax.tree.leaves_with_path(tree)]


def _join(part: Any, rest: Any) -> Any:
    if isinstance(rest, Around):
        if getattr(part, "shape", None) != rest.region.joined_shape:
            raise ValueError(f"a slice should have the shape {rest.region.joined_shape}")
        return rest.region.put(rest.array, part)
    if part is not None and rest is not None:
        raise ValueError("both trees hold a leaf at the same place")
    return rest if part is None else part
