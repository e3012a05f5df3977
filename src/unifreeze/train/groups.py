"""What each optimizer instance owns, and the model's own tree with only that in it."""

import functools
import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from unifreeze.backends.flat import FlatModel
from unifreeze.planning.adapters import in_place_of
from unifreeze.planning.pieces import Piece
from unifreeze.planning.plan import Plan
from unifreeze.regions.grid import Grid, union
from unifreeze.regions.region import Region
from unifreeze.spec.syntax import ALWAYS, FROZEN, Stage
from unifreeze.view.leaf import Leaf

_MASKED = optax.MaskedNode()


class GroupStage(NamedTuple):
    """A group at one stage. Each has an optimizer state of its own."""

    group: str
    stage: Stage

    def __str__(self) -> str:
        """Its key in the optimizer's state, which is in users' checkpoints."""
        return self.group if self.stage == ALWAYS else f"{self.group} {self.stage}"


class OwnedRegion(NamedTuple):
    """What one instance owns of one leaf."""

    region: Region
    pieces: tuple[Piece, ...]

    def scaled(self, update: Any) -> Any:
        """`update`, which has the region's joined shape, times each piece's rate."""
        rates = {piece.rate for piece in self.pieces}
        if len(rates) == 1:
            return update if rates == {1.0} else update * rates.pop()
        grid = Grid.of([piece.region for piece in self.pieces])
        cells = sum(piece.rate * grid.covered(piece.region) for piece in self.pieces)
        factors = jnp.asarray(grid.spread(np.asarray(cells)), jnp.result_type(update))
        return update * self.region.take(jnp.broadcast_to(factors, self.region.shape))


@functools.lru_cache(maxsize=16)
def group_stages(plan: Plan) -> dict[GroupStage, dict[int, OwnedRegion]]:
    """The parts of each instance, by the position of their leaf."""
    owned: dict[GroupStage, dict[int, list[Piece]]] = {}
    for i, pieces in enumerate(plan.pieces):
        for piece in pieces:
            if piece.label != FROZEN:
                leaves = owned.setdefault(GroupStage(piece.label, piece.stage), {})
                leaves.setdefault(i, []).append(piece)
    return {
        stage: {
            i: OwnedRegion(union([piece.region for piece in pieces]), tuple(pieces))
            for i, pieces in owned[stage].items()
        }
        for stage in sorted(owned)
    }


def slice_marks(plan: Plan) -> dict[str, optax.MaskedState]:
    """An empty entry for `inner_states`, whose key says where the slices are, if there are any.

    Shapes alone cannot tell a stack's first two layers from its last two. The key is in users'
    checkpoints, so the text that is hashed must never change. It leaves out the axes that are not
    cut, which are shorter in a shard.
    """
    lines = sorted(
        f"{stage} {'.'.join(plan.view.leaves[i].address)} {axis} {n} {start} {stop}"
        for stage, parts in group_stages(plan).items()
        for i, part in parts.items()
        if not part.region.whole
        for axis in part.region.cut_axes
        for n, box in enumerate(part.region.boxes)
        for start, stop in box[axis]
    )
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]
    return {f"slices {digest}": optax.MaskedState(optax.EmptyState())} if lines else {}


def is_slice_mark(key: object) -> bool:
    return re.fullmatch(r"slices [0-9a-f]{12}", str(key)) is not None


class Skeleton:
    """The model's tree as inner optimizers see it.

    What cannot train is `None` in it. That makes parameters, gradients and filtered copies of one
    model agree in structure. Parameters that an optimizer does not own are `optax.MaskedNode`s.
    """

    def __init__(self, flat: FlatModel, plan: Plan) -> None:
        """`flat` is the whole model, or its trainable half. Positions are those of `of_factors`."""
        own = plan.of_factors

        def position(leaf: Leaf) -> Any:
            if adapters := plan.adapters.get(plan.view.index.get(leaf.address, -1)):
                found = {name: own.view.index[*leaf.address, name] for name in adapters.names}
                return in_place_of(leaf, adapters, found)
            i = own.view.index.get(leaf.address)
            return i if i is not None and own.pieces[i] else None

        positions = map(position, flat.view.leaves)
        order, self._treedef = jax.tree.flatten(flat.structure.fill(positions, as_pytree=True))
        self._slots = {i: slot for slot, i in enumerate(order)}

    def tree(self, values: Mapping[int, Any]) -> Any:
        leaves: list[Any] = [_MASKED] * len(self._slots)
        for i, value in values.items():
            leaves[self._slots[i]] = value
        return self._treedef.unflatten(leaves)

    def has_boxes_of(self, half: Any) -> bool:
        """Whether the arrays of a trainable half lie as deep in it as they do in this tree."""
        whole = self._treedef.unflatten(range(len(self._slots)))
        own = {keys for keys, _ in jax.tree.leaves_with_path(whole)}
        return all(keys in own for keys, _ in jax.tree.leaves_with_path(half))

    def values(self, tree: Any, owned: Mapping[int, Any]) -> dict[int, Any]:
        """The inverse of `tree`, for a tree that holds the leaves `owned`."""
        order = sorted(owned, key=self._slots.__getitem__)
        return dict(zip(order, jax.tree.leaves(tree), strict=True))
