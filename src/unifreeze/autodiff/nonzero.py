"""Which results of a traced program are zero whatever it is given, as a missing gradient is.

A backward pass is linear, so a few rules follow its zeros. What has no rule may be anything.
"""

import operator
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.marks import Marks, combined, compact, merged, merged_along, with_rank
from unifreeze.autodiff.spread import Spread

_ZERO, _ANYTHING = 0, 1

_SUMS = frozenset({"add", "add_any", "sub", "neg", "real", "imag", "conj", "complex"})
_LINEAR_IN = {
    **dict.fromkeys(
        ("gather", "dynamic_slice", "cumsum", "fft", "tile", "reduce_window_sum"), (0,)
    ),
    **dict.fromkeys(("select_and_scatter_add", "all_gather", "reduce_scatter"), (0,)),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub"), (0, 2)),
    "dynamic_update_slice": (0, 1),
}
"""Operations that give zeros if these arguments are zeros."""
_OVER_DEVICES = frozenset({"psum", "psum_invariant", "ppermute", "all_to_all"})


def nonzero_elements(traced: jaxprs.Closed) -> list[np.ndarray]:
    """For each result, booleans that broadcast to it. They are false where it is always zero."""
    results = _Nonzero().run(traced, [_ANYTHING] * len(traced.jaxpr.invars))
    return [np.asarray(marks, bool) for marks in results]


class _Nonzero(Spread):
    def constant(self, value: Any) -> Marks:
        return _ZERO if jaxprs.is_zero(value) else _ANYTHING

    def computed(self, eqn: JaxprEqn, args: list[Marks]) -> Marks:
        name = jaxprs.operation(eqn)
        if name in _SUMS:
            return combined(args)
        if name == "select_n":
            return combined(args[1:])
        if name == "mul":
            return combined(args, operator.and_)
        if name == "div":
            return args[0]
        if name == "reduce_sum":
            summed = merged_along(args[0], eqn.params["axes"])
            return summed if isinstance(summed, int) else summed.squeeze(tuple(eqn.params["axes"]))
        if name == "dot_general":
            return _product(eqn, *args)
        if name in jaxprs.PRODUCTS:
            return merged(args[0]) & merged(args[1])
        if name in _LINEAR_IN or name in _OVER_DEVICES:
            return max(merged(args[i]) for i in _LINEAR_IN.get(name, range(len(args))))
        return _ANYTHING


def _product(eqn: JaxprEqn, left: Marks, right: Marks) -> Marks:
    """The result has the batch axes, then the other axes of `left`, then those of `right`."""
    if isinstance(left, int) and isinstance(right, int):
        return left & right
    summed, batch = eqn.params["dimension_numbers"]
    sides = []
    for marks, aval, gone, shared in zip(
        (left, right), jaxprs.types(eqn.invars), summed, batch, strict=True
    ):
        free = [axis for axis in range(aval.ndim) if axis not in (*gone, *shared)]
        marks = with_rank(merged_along(marks, gone), aval.ndim).transpose([*shared, *free, *gone])
        sides.append(marks.reshape(marks.shape[: aval.ndim - len(gone)]))
    (left, right), first = sides, len(batch[0])
    spread_left = left.reshape(left.shape + (1,) * (right.ndim - first))
    spread_right = np.expand_dims(right, tuple(range(first, left.ndim)))
    return combined([compact(spread_left), compact(spread_right)], operator.and_)
