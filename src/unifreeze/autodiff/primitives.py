"""The table of operations through which a trained slice stays apart from its frozen array."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from unifreeze.autodiff import frozen, gather, jaxprs, products, reshapes
from unifreeze.autodiff.replay import PrimitiveRule, Replay
from unifreeze.autodiff.scan import cut_scan
from unifreeze.autodiff.values import Sliced, Trained, Value, array_of, read, trains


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
    # A slice of an axis that is split is another part of each shard.
    args = [
        Trained(replay.densify(arg, "shard_map")) if _splits_a_cut(spec, arg) else arg
        for arg, spec in zip(args, params["in_specs"], strict=True)
    ]

    def body(*shards: Value) -> tuple[Value, ...]:
        results = replay.run(params["jaxpr"], shards, wanted)
        return tuple(
            Trained(replay.densify(result, "shard_map"))
            if keep and trains(result)
            else array_of(result)
            for result, keep in zip(results, wanted, strict=True)
        )

    settings = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    return list(jax.shard_map(body, axis_names=params["newly_manual_axes"], **settings)(*args))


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
