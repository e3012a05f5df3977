"""The tables of operations through which slices, adapters and 8 bits stay apart from the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from unifreeze.autodiff import (
    control_flow,
    frozen,
    gather,
    jaxprs,
    low_rank,
    products,
    reshapes,
    widening,
)
from unifreeze.autodiff.composite_moves import MOVES
from unifreeze.autodiff.replay import PrimitiveRule, Replay
from unifreeze.autodiff.scan import cut_scan
from unifreeze.autodiff.values import (
    Composite,
    LowRank,
    Scaled,
    Sliced,
    Trained,
    Value,
    array_of,
    read,
    trains,
)


def _jit(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
    args = list(map(_constrain, args, eqn.params["in_shardings"]))
    results = replay.run(eqn.params["jaxpr"], args, wanted)
    return list(map(_constrain, results, eqn.params["out_shardings"]))


def _constrain(value: Value, sharding: Any) -> Value:
    if not isinstance(sharding, NamedSharding):
        return value
    return _placed(read(value), sharding, lambda x: lax.with_sharding_constraint(x, sharding))


def _placed(value: Value, sharding: Any, place: Callable[[Any], Any]) -> Value:
    """`place` applied to a value, but not to a slice that the devices could not share evenly."""
    if isinstance(value, Composite):
        return replace(value, base=_placed(read(value.base), sharding, place))
    if isinstance(value, Sliced) and not _fits(value, sharding):
        return replace(value, base=place(value.base))
    return jax.tree.map(place, value)


def _fits(value: Sliced, sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and not _splits_a_cut(sharding.spec, value)


def _splits_a_cut(spec: PartitionSpec, value: Value) -> bool:
    cut = value.cut_axes if isinstance(value, Sliced) else ()
    return any(names is not None for axis, names in enumerate(spec) if axis in cut)


def _reshard(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> list[Value] | None:
    fits = _fits(args[0], eqn.params["dst_sharding"])
    return _elementwise(replay, eqn, args, _) if fits else None


def _sharding_constraint(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    return [_placed(args[0], eqn.params["sharding"], lambda array: jaxprs.bind(eqn, [array])[0])]


def _remat(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
    params, prevent_cse = jaxprs.parameters(eqn), jaxprs.prevents_cse(eqn)
    # A layer that is read in here is read again by the backward pass, so it need wait no longer.
    return jax.checkpoint(
        lambda args: replay.run(params["jaxpr"], list(map(read, args)), wanted),
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
        policy=params["policy"],
    )(args)


def _elementwise(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value] | None:
    if len(args) != 1:
        return None
    return [args[0].map(lambda array: jaxprs.bind(eqn, [array])[0])]


def _name(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    return [args[0].map(lambda array: checkpoint_name(array, jaxprs.parameters(eqn)["name"]))]


def _frozen_outside(_: Replay, eqn: JaxprEqn, args: list[Value], __: Any) -> list[Value]:
    frozen.check(args[0].base.shape, **eqn.params)
    return args


def _shard_map(replay: Replay, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
    params = eqn.params
    given = zip(args, params["in_specs"], jaxprs.types(eqn.invars), strict=True)
    found = [_for_shard_map(replay, arg, spec, aval.shape) for arg, spec, aval in given]
    args, specs = [arg for arg, _ in found], tuple(spec for _, spec in found)

    def body(*shards: Value) -> tuple[Value, ...]:
        results = replay.run(params["jaxpr"], shards, wanted)
        return tuple(
            Trained(replay.densify(result, "shard_map"))
            if keep and trains(result)
            else array_of(result)
            for result, keep in zip(results, wanted, strict=True)
        )

    settings = {name: params[name] for name in ("mesh", "out_specs", "check_vma")}
    manual = params["newly_manual_axes"]
    return list(jax.shard_map(body, in_specs=specs, axis_names=manual, **settings)(*args))


def _for_shard_map(
    replay: Replay, value: Value, spec: PartitionSpec, shape: tuple[int, ...]
) -> tuple[Value, Any]:
    """`value` as it can be split between the devices, and the specs that do it."""
    value = read(value)
    if not isinstance(value, Composite):
        # A slice of an axis that is split is another part of each shard.
        return replay.whole(value, "shard_map") if _splits_a_cut(spec, value) else value, spec
    base, of_base = _for_shard_map(replay, value.base, spec, shape)
    cuts = tuple(cut for cut in value.cuts if not any(spec[cut[0] :][:1]))
    specs = [
        PartitionSpec(
            *(x if n == m else None for x, n, m in zip(spec, part.shape, shape, strict=False))
        )
        for part in value.parts
    ]
    parts = list(map(_resharded, value.parts, specs))
    return value.rebuilt(base, parts, cuts), value.rebuilt(of_base, specs, cuts)


def _resharded(part: Any, spec: PartitionSpec) -> Any:
    """On the explicit axes of a mesh, `shard_map` wants its arguments split beforehand."""
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(part).sharding.mesh if mesh.empty else mesh
    if not (mesh.explicit_axes and any(spec)):
        return part
    names = ((x if isinstance(x, tuple) else (x,)) for x in spec)
    kept = (tuple(x for x in own if x in mesh.explicit_axes) or None for own in names)
    return jax.sharding.reshard(part, NamedSharding(mesh, PartitionSpec(*kept)))


def _all_gather(replay: Replay, eqn: JaxprEqn, args: list[Value], _: Any) -> list[Value] | None:
    keeps_cuts = eqn.params["tiled"] and eqn.params["all_gather_dimension"] not in args[0].cut_axes
    return _elementwise(replay, eqn, args, _) if keeps_cuts else None


RULES: dict[str, PrimitiveRule] = {
    "jit": _jit,
    "remat": _remat,
    "scan": cut_scan,
    "shard_map": _shard_map,
    "dot_general": products.dot_general,
    "ragged_dot_general": products.ragged_dot,
    "gather": gather.gather,
    "dynamic_slice": gather.dynamic_slice,
    "slice": reshapes.static_slice,
    "split": reshapes.split,
    "unstack": reshapes.unstack,
    "transpose": reshapes.transpose,
    "reshape": reshapes.reshape,
    "squeeze": reshapes.reshape,
    "broadcast_in_dim": reshapes.reshape,
    "sharding_constraint": _sharding_constraint,
    "reshard": _reshard,
    "all_gather": _all_gather,
    "convert_element_type": _elementwise,
    "copy": _elementwise,
    "name": _name,
    "pvary": _elementwise,
    frozen.FROZEN_OUTSIDE.name: _frozen_outside,
}

_FOR_BOTH = MOVES | {
    "cond": control_flow.cond,
    "while": control_flow.while_loop,
    "shard_map": _shard_map,
}
# An adapter comes off first, since its base may be in 8 bits.
COMPOSITE_RULES: dict[type, dict[str, PrimitiveRule]] = {
    LowRank: {
        **_FOR_BOTH,
        "dot_general": low_rank.dot_general,
        "ragged_dot_general": low_rank.ragged_dot,
        "conv_general_dilated": low_rank.convolution,
        "gather": low_rank.gather,
    },
    Scaled: {
        **_FOR_BOTH,
        "dot_general": widening.dot_general,
        "ragged_dot_general": widening.product,
        "conv_general_dilated": widening.product,
        "gather": widening.gather,
    },
}
