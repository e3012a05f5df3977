"""Beside adapters, a frozen layer is copied out of its stack only when a product needs it.

The compiler for CPUs would otherwise copy all the layers that are written out at the start of a
step, and keep them for the backward pass.
"""

from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.replay import Replay
from unifreeze.autodiff.values import Deferred, Value, trains
from unifreeze.autodiff.widening import as_one_operation
from unifreeze.planning.shards import inside_shard_map

_COPY_EARLY = frozenset({"remat", "ragged_dot_general", "conv_general_dilated"})


class LateReplay(Replay):
    """A pass that copies a frozen layer out of its stack for each product alone."""

    def apply(self, eqn: JaxprEqn, args: list[Value], wanted: list[bool]) -> list[Value]:
        if eqn.primitive.name == "dot_general" and any(wanted) and not inside_shard_map():
            for side, (weight, other) in enumerate([args, args[::-1]]):
                is_layer = isinstance(weight, Deferred) and not weight.trains
                if is_layer and trains(other) and (found := as_one_operation(eqn, args, side)):
                    return found
        return super().apply(eqn, args, wanted)


def copies_late(replay: Replay, scan: JaxprEqn) -> bool:
    """Whether the frozen matrices of this loop are copied one at a time, as they are needed."""
    if inside_shard_map() or jaxprs.is_sharded(*jaxprs.types(scan.invars)):
        return False
    operations = set(map(jaxprs.operation, jaxprs.nested(scan)))
    return isinstance(replay, LateReplay) and not operations & _COPY_EARLY
