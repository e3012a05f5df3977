"""Carrying state across a JAX transformation, for models that change in place."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import jax

from unifreeze.backends.flat import FlatModel
from unifreeze.backends.protocol import Keys
from unifreeze.backends.registry import ActiveBackends, backend_named
from unifreeze.errors import SpecError

Changes = dict[str, dict[Keys, Any]]
"""Pieces of state, by the name of their backend and then by their keys. It is a pytree."""

Place = tuple[str, Keys]
"""The name of a piece's backend, and its keys."""

Replaced = dict[Place, tuple[list[Any], list[Any]]]
"""Parameters that hold other arrays than they did: the old arrays and the new."""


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


class Watch:
    """Sees what changes in the mutable objects of a tree from now on."""

    def __init__(self, tree: Any) -> None:
        self._objects = _objects(tree)
        self._before = {place: jax.tree.leaves(piece) for place, piece in self._pieces().items()}

    def _pieces(self) -> dict[Place, Any]:
        return {
            (name, keys): piece
            for name, nodes in self._objects.items()
            for keys, piece in backend_named(name).read_state(nodes).items()
        }

    def changes(self) -> tuple[Changes, Replaced]:
        """The pieces that hold other arrays now, and which of those are parameters."""
        found: Changes = {}
        replaced: Replaced = {}
        active = ActiveBackends()
        for (name, keys), piece in self._pieces().items():
            old, new = self._before.get((name, keys), []), jax.tree.leaves(piece)
            if list(map(id, old)) != list(map(id, new)):
                found.setdefault(name, {})[keys] = piece
                if (owner := active.owner(piece)) and owner.read(piece).is_parameter:
                    replaced[name, keys] = old, new
        return found, replaced


def without(changes: Changes, places: Collection[Place]) -> Changes:
    return {
        name: kept
        for name, pieces in changes.items()
        if (kept := {keys: x for keys, x in pieces.items() if (name, keys) not in places})
    }


def absorb(tree: Any, changes: Changes) -> None:
    """Write what a `Watch` saw in a copy of `tree` into `tree` itself."""
    for name, changed in changes.items():
        backend_named(name).write_state(_objects(tree)[name], changed)


def can_change(tree: Any) -> bool:
    """Whether `tree` holds an object that changes in place."""
    return bool(_objects(tree))


def refuse_refs(flat: FlatModel) -> None:
    """Raise if a parameter is a `jax.Ref`, which `jax.grad` and optax do not take either."""
    for i, value in enumerate(flat.values):
        if flat.view.leaves[i].can_train and isinstance(value, jax.Ref):
            raise SpecError(
                f"'{flat.view.path(i)}' is a jax.Ref, and only arrays can be trained. Pass its "
                "value, ref[...], or for an NNX model nnx.with_vars(model, ref=False)."
            )


def sharing_state(copy: Any, original: Any) -> Any:
    """`copy`, holding the very state variables of `original`, so that calls advance both."""
    owners = {id(node): name for name, nodes in _objects(copy).items() for node in nodes}

    def share(new: Any, old: Any) -> Any:
        if id(new) not in owners:
            return new
        ours, theirs = map(backend_named(owners[id(new)]).read, (new, old))
        if not all(entry.keys for entry in ours.entries):
            return new  # A lone variable has no others in it to share.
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
