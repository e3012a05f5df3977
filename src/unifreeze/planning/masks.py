"""A plan as trees of labels and masks, and a model's paths."""

from typing import Any

from unifreeze.backends.flat import FlatModel, flatten
from unifreeze.errors import SpecError, warn
from unifreeze.planning.plan import Plan, SpecLike, bind_whole_or_half, is_trainable_half
from unifreeze.spec.syntax import ALWAYS, FROZEN


def paths(params: Any, *, backend: str | None = None) -> list[str]:
    """The common path of every array, which is what selectors match.

    Use it to see how to name the parts of a model that is new to you.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> unifreeze.paths({"net/~/linear": {"w": jnp.ones((4, 2)), "b": jnp.ones(2)}})
        ['net.linear.bias', 'net.linear.weight']

    Args:
        params: The model, in any framework. Only its shapes are read.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        The paths, with numbered members in numeric order. A tied parameter comes once.
    """
    view = flatten(params, backend).view
    return [view.path(i) for i in view.ordered if view.leaves[i].dtype is not None]


def labels(params: Any, spec: SpecLike, *, backend: str | None = None) -> Any:
    """The group of each array, as a tree.

    Use it for an `optax.multi_transform` of your own. A spec that cuts an array is an error here,
    and one with rates or stages gets a warning: `optimizer` handles those.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> unifreeze.labels(params, "train @head as fast")
        {'body': {'kernel': 'frozen'}, 'head': {'kernel': 'fast'}}

    Args:
        params: The model, in any framework. Only its shapes are read.
        spec: What trains.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A tree shaped like `params`, of `"frozen"`, `"train"` or a group's name. For a PyTorch
        module it is a dict by name.
    """
    flat, found = _labels(params, spec, backend, exact=True)
    return flat.rebuild(found)


def mask(params: Any, spec: SpecLike, *, backend: str | None = None) -> Any:
    """Whether each array trains at some stage, as a tree.

    Use it where another library asks for a mask or a filter, as `eqx.partition` does. A spec that
    freezes part of an array is an error here.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> unifreeze.mask(params, "train @head")
        {'body': {'kernel': False}, 'head': {'kernel': True}}

    Args:
        params: The model, in any framework. Only its shapes are read.
        spec: What trains.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A tree of booleans shaped like `params`. For a PyTorch module it is a dict by name.
    """
    flat, found = _labels(params, spec, backend, exact=False)
    return flat.rebuild(label != FROZEN for label in found)


def _labels(
    params: Any, spec: SpecLike, backend: str | None, exact: bool
) -> tuple[FlatModel, list[str]]:
    flat, plan = bind_whole_or_half(params, spec, backend, shapes_only=True)
    is_half = isinstance(spec, Plan) and is_trainable_half(flat.view, spec)
    found = []
    for i in (plan.view.index[leaf.address] for leaf in flat.view.leaves):
        names = {piece.label for piece in plan.pieces[i]} - {FROZEN if is_half else None}
        names = names or {FROZEN}
        if len(names) > 1 and (exact or FROZEN in names):
            raise SpecError(
                f"the spec cuts the array '{plan.view.path(i)}', but a label is for a whole "
                "array. Use unifreeze.optimizer, which handles slices."
            )
        found.append(min(names))
    if exact and any(p.stage != ALWAYS or p.rate != 1 for pieces in plan.pieces for p in pieces):
        warn(
            "labels cannot hold the spec's rates and stages ('lr', 'from' and the like), so an "
            "optimizer built from them ignores these. unifreeze.optimizer applies them."
        )
    return flat, found
