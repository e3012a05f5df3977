"""Carrying state across a JAX transformation, for models that change in place (NNX)."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from unifreeze.errors import SpecError


def detach(tree: Any) -> Any:
    """`tree` with copies of its mutable objects, which the current trace may change."""
    if not _objects(tree):
        return tree
    from flax import nnx

    copies = iter(nnx.clone(_objects(tree)))
    return jax.tree.map(lambda x: next(copies) if _is_mutable(x) else x, tree, is_leaf=_is_mutable)


def watch(tree: Any) -> Callable[[], Any]:
    """A function that gives, as a pytree, the state in `tree` that has changed since this call."""
    objects = _objects(tree)
    if not objects:
        return lambda: None
    from flax import nnx

    def state() -> Any:
        return nnx.to_flat_state(nnx.state(objects, nnx.Not(nnx.Param)))

    before = {path: jax.tree.leaves(variable) for path, variable in state()}

    def changes() -> Any:
        return nnx.from_flat_state(
            [
                (path, variable)
                for path, variable in state()
                if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, ())))
            ]
        )

    return changes


def absorb(tree: Any, changes: Any) -> None:
    """Write what `watch` saw in a copy of `tree` into `tree` itself."""
    if changes:
        from flax import nnx

        objects = _objects(tree)
        _refuse_rival_changes(objects, changes)
        for i, state in changes.items():
            nnx.update(objects[i], state)


def _refuse_rival_changes(objects: list[Any], changes: Any) -> None:
    """Objects are copied one by one, so two that share an `Rngs` would draw the same numbers."""
    from flax import nnx

    changed: dict[int, str] = {}
    for i, state in changes.items():
        variables = dict(nnx.to_flat_state(nnx.state(objects[i])))
        for path, _ in nnx.to_flat_state(state):
            if not isinstance(variable := variables.get(path), nnx.Variable):
                continue
            name = ".".join(map(str, (type(objects[i]).__name__, *path)))
            if id(variable) in changed:
                raise SpecError(
                    f"'{changed[id(variable)]}' and '{name}' are one variable, which the function "
                    "changes through two NNX objects. Give each its own (for an Rngs, pass "
                    "rngs.fork()), or hold both in one module."
                )
            changed[id(variable)] = name


def sharing_state(copy: Any, original: Any) -> Any:
    """`copy`, holding the very state variables of `original`, so that calls advance both."""
    if not _objects(copy):
        return copy
    from flax import nnx

    def share(new: Any, old: Any) -> Any:
        if not _is_mutable(new):
            return new
        graphdef, params, _ = nnx.split(new, nnx.Param, ...)
        return nnx.merge(graphdef, params, nnx.state(old, nnx.Not(nnx.Param)))

    return jax.tree.map(share, copy, original, is_leaf=_is_mutable)


def _objects(tree: Any) -> list[Any]:
    if "flax.nnx" not in sys.modules:
        return []
    return [node for node in jax.tree.leaves(tree, is_leaf=_is_mutable) if _is_mutable(node)]


def _is_mutable(node: Any) -> bool:
    from flax import nnx

    return isinstance(node, nnx.Pytree)
