"""Replays a traced function of a model on what the two halves hold, without joining them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.late_copies import LateReplay
from unifreeze.autodiff.primitives import COMPOSITE_RULES, RULES
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import LowRank, Scaled, Trained, Value, array_of, value_of
from unifreeze.planning.eight_bits import EightBits
from unifreeze.planning.factors import lined_up
from unifreeze.planning.halves import Pair
from unifreeze.regions.region import Region


def is_in_parts(pair: Pair) -> bool:
    """Whether the model's array would have to be made from several."""
    return pair.is_adapted or pair.region is not None or isinstance(pair.base, EightBits)


def type_of(pair: Pair) -> Any:
    """The type of the array that the model sees."""
    if not is_in_parts(pair):
        return jax.typeof(pair.live())
    stored = pair.base.values if isinstance(pair.base, EightBits) else pair.base
    return jax.typeof(_varying_like(stored, pair)).update(dtype=pair.dtype, weak_type=False)


def replayed(
    traced: Any, pairs: Mapping[int, Pair], wanted: Sequence[bool]
) -> tuple[list[Any], Replay]:
    """The results of a jaxpr of the `pairs`' arrays, and the pass, with what it has noted."""
    # The rules for slices need a plain base. Where it is in 8 bits, they work on a stand-in, and a
    # second pass takes the 8 bits to the places where they have used that.
    late = {
        i: pair
        for i, pair in pairs.items()
        if isinstance(pair.base, EightBits) and pair.without_adapters().region
    }
    # That second pass could not look into the products of a `LateReplay`.
    kind = LateReplay if not late and any(x.is_adapted for x in pairs.values()) else Replay
    replay = kind(RULES, composite_rules=COMPOSITE_RULES)

    def run(widened: Mapping[int, Any]) -> list[Any]:
        values = [_value(pair, i, widened.get(i)) for i, pair in pairs.items()]
        return replay.arrays(replay.run(traced, values, wanted), [False] * len(wanted), "")

    if not late:
        return run({}), replay
    sliced = jax.make_jaxpr(run)({i: type_of(late[i]) for i in sorted(late)})
    results = replay.run(sliced, [_base(late[i]) for i in sorted(late)], wanted)
    return list(map(array_of, results)), replay


def _value(pair: Pair, i: int, widened: Any) -> Value:
    if not is_in_parts(pair):
        return Trained(pair.live())
    value, plain = _base(pair) if widened is None else widened, pair.without_adapters()
    if (region := plain.region) is not None:
        live = _varying_like(jnp.asarray(plain.live(), pair.dtype), pair)
        value = value_of(value, live, region, i, stale=True)
    for factors in pair.factors():
        region, matrix = factors.adapter.region, pair.rest.adapters.matrix
        factors = factors._replace(a=_on_each_device(factors.a), b=_on_each_device(factors.b))
        a, b = (_for_all_layers(x.astype(pair.dtype), region) for x in lined_up(factors, matrix))
        cuts = tuple((axis, region.boxes[0][axis]) for axis in region.cut_axes)
        value = LowRank(value, a, b, cuts, i, math.prod(matrix.sizes(region.shape)))
    return value


def _base(pair: Pair) -> Value:
    if not isinstance(base := pair.base, EightBits):
        return _varying_like(jnp.asarray(base, pair.dtype), pair)
    values, scale = _varying_like(jnp.asarray(base.values), pair), _on_each_device(base.scale)
    return Scaled(values, scale[..., None], (base.dtype, pair.dtype))


def _for_all_layers(factor: Any, region: Region) -> Any:
    """`factor`, with zeros for the layers outside `region`."""
    for axis in region.cut_axes:
        shape = (*factor.shape[:axis], region.shape[axis], *factor.shape[axis + 1 :])
        own = Region.along(shape, axis, region.boxes[0][axis])
        factor = own.put(jnp.zeros_like(factor, shape=shape), factor)
    return factor


def _on_each_device(small: Any) -> Any:
    """Shardings in types could not follow a factor or a scale through what its array undergoes."""
    sharding = jax.typeof(small := jnp.asarray(small)).sharding
    return (
        jax.sharding.reshard(small, sharding.update(spec=jax.P())) if any(sharding.spec) else small
    )


def _varying_like(array: Any, pair: Pair) -> Any:
    """Inside `shard_map`, `array` as it would vary between devices if the pair were joined."""
    varying = map(jaxprs.varying_axes, jax.tree.leaves((pair.trained, pair.base)))
    missing = tuple(frozenset().union(*varying) - jaxprs.varying_axes(array))
    return lax.pcast(array, missing, to="varying") if missing else array
