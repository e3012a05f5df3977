"""Which parts of a model are applied to the output of which others.

A weight is applied where it is multiplied with an activation in a matrix product or a convolution.
So a penalty on the weights, which reads them all at the end of a loss, says nothing about order.
Nor does a backward pass inside the loss, which takes the weights from last to first.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.marks import Marks, combined, merged
from unifreeze.autodiff.spread import Spread

_ELEMENTWISE = frozenset({"add", "sub", "mul", "div", "neg", "select_n"})


def upstream_of_parts(
    traced: Any, weights: Sequence[Marks], arguments: int, parts: int
) -> list[int]:
    """For each part, the bits of the parts whose output it is applied to.

    Args:
        traced: A jaxpr of the model's arrays, and then of `arguments` more.
        weights: For each of the former, the bit of each part that its elements belong to.
        arguments: How many inputs are no part of the model.
        parts: How many parts, and so bits, there are.
    """
    order = _Order(parts)
    order.run(traced, [*weights, *[order.activation] * arguments])
    return [bits % (1 << parts) for bits in order.upstream]


class _Order(Spread):
    """A value has the bits of all the parts that it is computed from, and above those its level.

    Weights are at level 0. A product of two is at 1, since it may be a weight still, as a low-rank
    update is. The batch, and what has been through more products, is at 2. Of the two sides of a
    product, the one at the lower level is applied to the other.
    """

    def __init__(self, parts: int) -> None:
        self.upstream = [0] * parts
        self._parts = parts
        self._product, self.activation = 1 << parts, 2 << parts

    def constant(self, value: Any) -> Marks:
        return 0

    def apply(self, eqn: JaxprEqn, args: list[Marks]) -> list[Marks]:
        if jaxprs.is_backward(eqn):
            return [combined([self.activation, *map(merged, args)])] * len(eqn.outvars)
        return super().apply(eqn, args)

    def computed(self, eqn: JaxprEqn, args: list[Marks]) -> Marks:
        name = jaxprs.operation(eqn)
        if name in _ELEMENTWISE:
            return combined(args)
        whole = list(map(merged, args))
        if name not in jaxprs.PRODUCTS:
            return combined([0, *whole])
        weight, other = sorted(whole[:2], key=self._level)
        if self._level(weight) < self._level(other):
            for part in range(self._parts):
                self.upstream[part] |= other if weight >> part & 1 else 0
        return combined([self.activation if self._level(other) else self._product, *whole])

    def _level(self, bits: int) -> int:
        return (bits >> self._parts).bit_length()
