"""Splitting a model into what trains and what does not."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.backends.flat import FlatModel, Params
from unifreeze.backends.mutable import refuse_refs, sharing_state
from unifreeze.errors import SpecError
from unifreeze.planning.adapters import SLICE, in_place_of
from unifreeze.planning.eight_bits import shared_axes
from unifreeze.planning.guessed_layers import guessed_layers
from unifreeze.planning.halves import (  # Pickles look here too.
    Adapted,
    Around,
    Halves,
    Remainder,
    Rounded,
    holes_at,
)
from unifreeze.planning.plan import Plan, SpecLike, bind
from unifreeze.regions.region import Region
from unifreeze.train.first_factors import FirstFactors
from unifreeze.train.half_signs import mark_as_half
from unifreeze.train.master import master_dtype, needs_copy
from unifreeze.view.leaf import LeafType
from unifreeze.weights.eight_bits import Rounder


def partition(
    params: Any,
    spec: SpecLike,
    *,
    backend: str | None = None,
    master: Any = None,
    key: Any = None,
    bits: int | None = None,
) -> tuple[Any, Any]:
    """Split a model into what trains and what does not.

    Use it with `on_parts` for the cheapest training loop, in which gradients, updates and results
    hold only what trains.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> trainable, frozen = unifreeze.partition(params, "train head.kernel[:, -1]")
        >>> trainable["body"]["kernel"], trainable["head"]["kernel"].shape
        (None, (4, 1))

    Args:
        params: The model, in any framework. Shapes will do for arrays.
        spec: What trains.
        backend: The framework of plain dicts, in place of a guess.
        master: A dtype for the trainable half, such as float32 for a bfloat16 model. `on_parts` and
            `combine` round it to the model's own dtypes.
        key: The PRNG key that the factors of `lora` rules start from. They get values even where
            the model has only shapes.
        bits: With 8, frozen matrices and tables are stored as int8, with a scale for each output.

    Returns:
        `(trainable, frozen)`, two pytrees that share arrays with `params`. The arrays in
        `trainable` are exactly what trains, with each array's slices joined into one, and `None`
        stands for the rest. An adapted matrix is a dict of `lora_a` and `lora_b`. For an NNX
        module `trainable` is an `nnx.State`.
    """
    flat, plan = bind(params, spec, backend, takes_lora=True)
    master, guesses = master_dtype(master, plan), guessed_layers(plan)
    trainable: list[Any] = [None] * len(flat.values)
    frozen, first_factors = _stored(flat, plan, bits), FirstFactors(plan, key)
    for i, (leaf, region) in enumerate(zip(flat.view.leaves, plan.direct, strict=True)):
        if plan.trained[i] is None:
            continue
        value, dtype = flat.values[i], leaf.dtype if needs_copy(leaf.dtype, master) else None
        if region is not None:
            trainable[i] = (
                region.take(value) if dtype is None else _cast(region.take(value), master)
            )
        if i in plan.adapters:
            own = jax.dtypes.canonicalize_dtype(leaf.dtype if dtype is None else master)
            beside = {} if region is None else {SLICE: trainable[i]}
            trainable[i] = in_place_of(
                leaf, plan.adapters[i], first_factors.of(i, value, own) | beside
            )
            frozen[i] = Adapted(frozen[i], plan.adapters[i], dtype, guesses.get(i))
        elif region is not None and not region.whole:
            frozen[i] = Around(frozen[i], region, dtype, guesses.get(i))
        else:
            frozen[i] = None if dtype is None else Rounded(dtype)
            continue
        for array in trainable[i].values.values() if i in plan.adapters else [trainable[i]]:
            mark_as_half(array)
    # Each factor has a box of its own, so the frozen half cannot then mirror the trainable one.
    if flat.structure.is_pytree and not (plan.adapters and flat.structure.has_boxes):
        return flat.rebuild(trainable), flat.rebuild(frozen)
    positions = (region and holes_at(i, frozen[i]) for i, region in enumerate(plan.trained))
    holes = tuple(jax.tree.leaves(flat.structure.fill(positions, as_pytree=True)))
    own = flat.structure.fill(iter(trainable), as_pytree=True)
    if any(x.is_ordinary and not plan.trained[i] for i, x in enumerate(flat.view.leaves)):
        mark_as_half(own)
    return own, Remainder(frozen, flat.structure, holes)


def _stored(flat: FlatModel, plan: Plan, bits: int | None) -> list[Any]:
    """The model's leaves, with each matrix that has frozen elements in 8 bits if that is asked."""
    if bits is None:
        return list(flat.values)
    if bits != 8:
        raise SpecError(f"frozen matrices can be stored with bits=8, and not with bits={bits!r}")
    rounder = Rounder(plan)

    def stored(i: int, value: Any) -> Any:
        leaf, region = flat.view.leaves[i], plan.direct[i]
        if not leaf.is_ordinary or leaf.dtype.itemsize == 1 or (region and region.whole):
            return value
        if i in plan.adapters:
            return rounder.stored(i, value, shared_axes(plan.adapters[i].matrix))
        if not plan.matrices.is_one(node := plan.view.node(i)):
            return value
        return rounder.stored(i, value, shared_axes(plan.matrices.likeliest(node)))

    return list(itertools.starmap(stored, enumerate(flat.values)))


def _cast(array: Any, dtype: Any) -> Any:
    is_shape = isinstance(array, jax.ShapeDtypeStruct)
    return array.update(dtype=dtype, weak_type=False) if is_shape else jnp.asarray(array, dtype)


def combine(trainable: Any, frozen: Any) -> Any:
    """The model again, from the two halves of `partition`.

    Use it when training is over. It merges adapters into their matrices, and widens what is in 8
    bits. In a step use `on_parts`, which does neither and does not copy a sliced array.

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
    halves = Halves(trainable, frozen)
    return halves.rebuild(pair.joined() for pair in halves.pairs)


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
