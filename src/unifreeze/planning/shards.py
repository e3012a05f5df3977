"""Inside `shard_map`, where an array is one device's shard of the parameter."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from unifreeze.errors import SpecError, warn
from unifreeze.planning.rule_matches import RuleMatches
from unifreeze.regions.region import Region
from unifreeze.spec.rules import Rules
from unifreeze.view.view import View


def inside_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def is_shard(local: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(local, whole, strict=False)
    return len(local) == len(whole) and local != whole and all(a and b % a == 0 for a, b in pairs)


def could_be_whole(shape: tuple[int, ...], region: Region) -> bool:
    """Whether an array of `shape` may be the one that `region` is in, or this device's shard."""
    if shape == region.shape:
        return True
    mesh = jax.sharding.get_abstract_mesh()
    devices = math.prod(mesh.shape[name] for name in mesh.manual_axes)
    return (
        is_shard(shape, region.shape) and devices * math.prod(shape) % math.prod(region.shape) == 0
    )


def could_be_joined(shape: tuple[int, ...], region: Region) -> bool:
    """Whether an array of `shape` may be `region` joined, or a shard with all of its cut axes."""
    joined = region.joined_shape
    if shape == joined:
        return True
    is_local = inside_shard_map() and len(region.boxes) == 1 and is_shard(shape, joined)
    return is_local and all(shape[axis] == joined[axis] for axis in region.cut_axes)


def on_shard(region: Region, shape: tuple[int, ...], path: str) -> Region:
    """`region` for a shard of its array, which every device must be able to cut alike."""
    if shape == region.shape:
        return region
    split = [axis for axis, length in enumerate(shape) if length != region.shape[axis]]
    if len(region.boxes) > 1 or set(split) & set(region.cut_axes):
        raise SpecError(
            f"shard_map splits '{path}' from {region.shape} to {shape}, so the slice {region} "
            "is not the same part of every shard. Shard another axis of it, or make this call "
            "outside shard_map and inside the same jit."
        )
    [whole] = list(region.boxes)
    box = [((0, shape[i]),) if i in split else runs for i, runs in enumerate(whole)]
    return Region(shape, (tuple(box),))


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
