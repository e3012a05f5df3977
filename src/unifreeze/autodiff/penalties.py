"""Which gradients are computed from their own arrays alone, as that of a weight penalty is."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from unifreeze.autodiff import jaxprs
from unifreeze.autodiff.marks import Marks, combined, merged
from unifreeze.autodiff.spread import Spread

_OTHER = 1
"""The bit of all that is neither a differentiated array nor a number in the program."""


def of_themselves(traced: jaxprs.Closed, inputs: Sequence[int]) -> list[bool]:
    """For each result, whether it is computed from just that input whose position `inputs` has."""
    bits = {position: 2 << i for i, position in enumerate(inputs)}
    given = [bits.get(position, _OTHER) for position in range(len(traced.jaxpr.invars))]
    results = _Sources().run(traced, given)
    return [merged(marks) == bit for marks, bit in zip(results, bits.values(), strict=True)]


class _Sources(Spread):
    def constant(self, value: Any) -> Marks:
        return _OTHER if getattr(value, "shape", ()) else 0

    def computed(self, eqn: JaxprEqn, args: list[Marks]) -> Marks:
        whole = list(map(merged, args))
        # The loss may make its own data, such as a grid of points, and apply a weight to that.
        is_on_data = jaxprs.operation(eqn) in jaxprs.PRODUCTS and any(
            aval.shape and not bits
            for aval, bits in zip(jaxprs.types(eqn.invars), whole, strict=True)
        )
        return combined([_OTHER * is_on_data, *whole])
