"""Carrying state across a JAX transformation, for models that change in place."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax

from unifreeze.backends.protocol import Keys
from unifreeze.backends.registry import ActiveBackends, backend_named

Changes = dict[str, dict[Keys, Any]]
"""Pieces of state, by the name of their backend and then by their keys. It is a pytree."""


def detach(tree: Any) -> Any:
    """`tree` with copies of its mutable objects, which the current trace may change."""
    copies = {
        id(node): copy
        for name, nodes in _objects(tree).items()
        for node, copy in zip(nodes, backend_named(name).copy_objects(nodes), strict=True)
    }
    if not copies:
        return tree
    return jax.tree.map(lambda x: copies.get(id(x), x), tree, is_leaf=lambda x: id(x) in copies)


def watch(tree: Any) -> Callable[[], Changes]:
    """A function that gives the state in `tree` that has changed since this call."""
    objects = _objects(tree)

    def pieces() -> list[tuple[str, Keys, Any]]:
        states = {name: backend_named(name).read_state(nodes) for name, nodes in objects.items()}
        return [(name, keys, piece) for name in states for keys, piece in states[name].items()]

    before = {(name, keys): jax.tree.leaves(piece) for name, keys, piece in pieces()}

    def changes() -> Changes:
        found: Changes = {}
        for name, keys, piece in pieces():
            if list(map(id, jax.tree.leaves(piece))) != list(map(id, before.get((name, keys), ()))):
                found.setdefault(name, {})[keys] = piece
        return found

    return changes


def absorb(tree: Any, changes: Changes) -> None:
    """Write what `watch` saw in a copy of `tree` into `tree` itself."""
    for name, changed in changes.items():
        backend_named(name).write_state(_objects(tree)[name], changed)


def sharing_state(copy: Any, original: Any) -> Any:
    """`copy`, holding the very state variables of `original`, so that calls advance both."""
    owners = {id(node): name for name, nodes in _objects(copy).items() for node in nodes}

    def share(new: Any, old: Any) -> Any:
        if id(new) not in owners:
            return new
        ours, theirs = map(backend_named(owners[id(new)]).read, (new, old))
        pairs = zip(ours.entries, theirs.entries, strict=True)
        return ours.rebuild([(other if own.state else own).value for own, other in pairs])

    return (
        jax.tree.map(share, copy, original, is_leaf=lambda x: id(x) in owners) if owners else copy
    )


def _objects(tree: Any) -> dict[str, list[Any]]:
    """The outermost containers in `tree` that change in place, by the name of their backend."""
    active, found = ActiveBackends(), defaultdict(list)

    def collect(node: Any) -> bool:
        owner = active.owner(node)
        if owner is None or not owner.changes_in_place(node):
            return False
        found[owner.name].append(node)
        return True

    jax.tree.leaves(tree, is_leaf=collect)
    return found
