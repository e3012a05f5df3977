"""Which running statistics a traced program moves, and which it only passes on.

A statistic moves if a sum over a batch is mixed into it. `hold_norms` computes that in every layer
of a partly frozen stack, and then picks by constant booleans, so those are followed too.
"""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.marks import Marks, combined, compact, merged
from unifreeze.autodiff.spread import Spread

_MAY_BE_FALSE, _MAY_BE_TRUE, _SUMMED, _MIXED = 1, 2, 4, 8
"""Zero counts as false."""
_UNKNOWN = _MAY_BE_FALSE | _MAY_BE_TRUE
_MOST_FLAGS = 2**20
"""A larger array of booleans is a mask for attention, say, and not worth reading."""


def moving_elements(traced: jaxprs.Closed) -> list[np.ndarray]:
    """For each result, booleans that broadcast to it: true where a batch's sum is mixed in."""
    results = _Averages().run(traced, [_UNKNOWN] * len(traced.jaxpr.invars))
    return [np.asarray(marks & _MIXED, bool) for marks in results]


class _Averages(Spread):
    def constant(self, value: Any) -> Marks:
        if jaxprs.is_zero(value):
            return _MAY_BE_FALSE
        is_flags = getattr(value, "dtype", None) == np.dtype(bool) and value.size <= _MOST_FLAGS
        if not is_flags or isinstance(value, Tracer | jax.Ref):
            return _UNKNOWN
        return compact(np.where(np.asarray(value), _MAY_BE_TRUE, _MAY_BE_FALSE))

    def computed(self, eqn: JaxprEqn, args: list[Marks]) -> Marks:
        name, bits = jaxprs.operation(eqn), combined([0, *map(merged, args)])
        if name == "reduce_and":
            return bits
        if name == "mul" and _MAY_BE_FALSE in map(merged, args):
            return _MAY_BE_FALSE  # A momentum of 1 takes none of the batch.
        if name == "select_n" and len(args) == 3:
            picks = zip(args[1:], (_MAY_BE_FALSE, _MAY_BE_TRUE), strict=True)
            return combined([combined([case, args[0] & bit], _if_any) for case, bit in picks])
        if name in ("reduce_sum", "dot_general"):
            bits |= _SUMMED
        elif name in ("add", "sub") and bits & _SUMMED:
            bits |= _MIXED
        return bits | _UNKNOWN


def _if_any(marks: Any, condition: Any) -> Any:
    return marks * (condition != 0)
