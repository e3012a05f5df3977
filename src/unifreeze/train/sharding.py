"""The shardings of an optimizer's state, from those of the parameters."""

from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding

from unifreeze.backends.flat import flatten
from unifreeze.errors import SpecError
from unifreeze.train.optimizer import Transform, checked


def state_shardings(tx: Transform, params: Any, shardings: Any = None) -> Any:
    """The shardings for an optimizer's state, worked out from those of the parameters.

    Use it for the `out_shardings` of `init` and of a step, or to restore a checkpoint. It follows
    slices and factored moments, and allocates nothing.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> mesh = jax.make_mesh((1,), ("model",))
        >>> by_rows = jax.NamedSharding(mesh, jax.P("model", None))
        >>> tx = unifreeze.optimizer(params, "train @head", optax.sgd(0.1, momentum=0.9))
        >>> [x.spec[0] for x in jax.tree.leaves(unifreeze.state_shardings(tx, params, by_rows))]
        ['model']

    Args:
        tx: Any optax optimizer.
        params: The model, or its shapes.
        shardings: A `NamedSharding` for each array of `params`, or for whole subtrees as in
            `jax.jit`. Where it is `None`, an array's own sharding is used.

    Returns:
        A tree like `tx.init(params)`, with a `NamedSharding` for each array.
    """
    init = checked(tx, "the first argument of state_shardings").init
    flatten(params).require_jax()
    try:
        flat = flatten(jax.tree.map(_placed, shardings, params, is_leaf=lambda node: node is None))
    except ValueError as error:
        raise SpecError(
            f"the shardings must be a tree of NamedShardings that fits the parameters: {error}"
        ) from None
    arrays = {i: x for i, x in enumerate(flat.values) if isinstance(x, jax.ShapeDtypeStruct)}
    for i, array in arrays.items():
        if flat.view.leaves[i].can_train and not isinstance(array.sharding, NamedSharding):
            raise SpecError(
                f"'{flat.view.path(i)}' has no NamedSharding. Pass one for each array as the third "
                "argument; NamedSharding(mesh, PartitionSpec()) is a copy on every device."
            )
    named = {i: x.sharding for i, x in arrays.items() if isinstance(x.sharding, NamedSharding)}
    meshes = {sharding.mesh for sharding in named.values()}
    if len(meshes) != 1:
        raise SpecError(f"the parameters must be on one mesh, and they are on {len(meshes)}")
    [mesh] = meshes

    # On explicit axes a sharding is part of an array's type, so tracing `init` follows it through
    # slices, through Adafactor's factors and through optimizers that we have never seen.
    typed = mesh.abstract_mesh.update(axis_types=(AxisType.Explicit,) * len(mesh.axis_names))
    arrays |= {i: arrays[i].update(sharding=NamedSharding(typed, s.spec)) for i, s in named.items()}

    def placement(array: Any) -> NamedSharding:
        return NamedSharding(mesh, jax.typeof(array).sharding.spec)

    found = []

    def trace(arrays: dict[int, Any]) -> None:
        found.append(jax.tree.map(placement, init(flat.replaced(arrays))))

    with jax.sharding.use_abstract_mesh(typed):
        jax.eval_shape(trace, arrays)
    return found[0]


def _placed(sharding: Any, subtree: Any) -> Any:
    if not isinstance(sharding, NamedSharding | None):
        raise ValueError(f"it holds {sharding!r}")

    def shape_of(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):
            return leaf
        chosen = getattr(leaf, "sharding", None) if sharding is None else sharding
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=chosen)

    return jax.tree.map(shape_of, subtree)
