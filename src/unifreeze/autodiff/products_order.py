"""Which parts of a model are applied to the output of which others.

A weight is applied where it is multiplied with an activation in a matrix product or a convolution.
So a penalty on the weights, which reads them all at the end of a loss, says nothing about order.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.marks import Marks, combined, merged
from unifreeze.autodiff.spread import Spread

_PRODUCTS = frozenset({"dot_general", "ragged_dot_general", "conv_general_dilated"})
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
    return [bits & ~order.activation for bits in order.upstream]


class _Order(Spread):
    """A value has the bits of all the parts that it is computed from."""

    def __init__(self, parts: int) -> None:
        self.upstream = [0] * parts
        self.activation = 1 << parts
        """The bit of what comes from the batch, or from a product."""

    def constant(self, value: Any) -> Marks:
        return 0

    def computed(self, eqn: JaxprEqn, args: list[Marks]) -> Marks:
        name = jaxprs.operation(eqn)
        if name in _ELEMENTWISE:
            return combined(args)
        whole = list(map(merged, args))
        if name not in _PRODUCTS:
            return combined([0, *whole])
        for weight, other in (whole[:2], whole[1::-1]):
            if other & self.activation and not weight & self.activation:
                for part in range(weight.bit_length()):
                    self.upstream[part] |= other if weight >> part & 1 else 0
        return combined([self.activation, *whole])
