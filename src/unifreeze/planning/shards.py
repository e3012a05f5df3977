"""Inside `shard_map`, where an array is one device's shard of the parameter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from unifreeze.errors import SpecError, warn
from unifreeze.planning.resolve import Pieces
from unifreeze.planning.rule_matches import RuleMatches
from unifreeze.spec.rules import Rules
from unifreeze.view.view import View


def inside_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def is_shard(local: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(local, whole, strict=False)
    return len(local) == len(whole) and local != whole and all(a and b % a == 0 for a, b in pairs)


def on_shard(pieces: Pieces, shape: tuple[int, ...], path: str) -> Pieces:
    """`pieces` for a shard of their array, which every device must be able to cut alike."""

    def resized(piece: Any) -> Any:
        region = piece.region
        split = [axis for axis, length in enumerate(shape) if length != region.shape[axis]]
        if len(region.boxes) > 1 or set(split) & set(region.cut_axes):
            raise SpecError(
                f"shard_map splits '{path}' from {region.shape} to {shape}, so the slice {region} "
                "is not the same part of every shard. Shard another axis of it, or make this call "
                "outside shard_map and inside the same jit."
            )
        box = [((0, shape[i]),) if i in split else runs for i, runs in enumerate(region.boxes[0])]
        return piece._replace(region=replace(region, shape=shape, boxes=(tuple(box),)))

    return tuple(map(resized, pieces))


def refuse_cuts_of_shards(view: View, values: Sequence[Any], rules: Rules) -> None:
    """Compiled for a shard, `[-2:]` would mean the last two of every device."""
    cut = [
        (node, values[node.leaf])
        for node, matches in RuleMatches(view, rules).on.items()
        if node.leaf is not None and not all(match.is_whole for match in matches)
    ]
    advice = "Make unifreeze.plan(params, spec) outside, and pass that as the spec."
    for node, value in cut:
        if isinstance(value, jax.Array) and _varies(value):
            raise SpecError(
                f"the spec takes a slice of '{node}', and inside shard_map only one shard of it "
                f"is known. {advice}"
            )
    if cut and not _varies(jax.lax.axis_index(jax.sharding.get_abstract_mesh().manual_axes)):
        warn(
            f"the spec takes a slice of '{cut[0][0]}' inside pmap, or shard_map with "
            f"check_vma=False, where a shard cannot be told from the whole array. {advice}"
        )


def _varies(array: jax.Array) -> bool:
    return bool(jax.typeof(array).manual_axis_type.varying)
