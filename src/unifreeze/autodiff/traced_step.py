"""A loss and its gradient as one traced program, and the questions that can be put to it."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from unifreeze.autodiff import frozen, jaxprs
from unifreeze.autodiff.averages import moving_elements
from unifreeze.autodiff.marks import Marks
from unifreeze.autodiff.nonzero import nonzero_elements
from unifreeze.autodiff.penalties import of_themselves
from unifreeze.autodiff.products_order import upstream_of_parts
from unifreeze.autodiff.shaped_call import ShapedCall
from unifreeze.backends.flat import flatten
from unifreeze.errors import SpecWarning
from unifreeze.planning.plan import Plan
from unifreeze.view.paths import Path


class NewStatistic(NamedTuple):
    """A running mean or variance after the call."""

    layer: Path
    """The address of its layer, which in an auxiliary result may begin in any way."""
    of: str
    shape: tuple[int, ...]
    is_in_model: bool
    """Whether the model itself holds it, and not the auxiliary result."""


class TracedStep:
    """The loss is traced once, with the gradient of every array of which any part trains."""

    def __init__(self, call: ShapedCall, plan: Plan) -> None:
        self._leaves = sorted(call.arrays)
        self._trained = [i for i in self._leaves if plan.trained[i] is not None]
        self._statistics: list[NewStatistic] = []

        def loss(trained: dict[int, Any], arrays: dict[int, Any], arguments: list[Any]) -> Any:
            model = call.model.replaced(arrays | trained)
            value, aux = call.run(model, arguments)
            self._statistics, statistics = _statistics_in(model, aux)
            return value, statistics

        def step(arrays: dict[int, Any], arguments: list[Any]) -> Any:
            trained = {i: arrays[i] for i in self._trained}
            return jax.value_and_grad(loss, has_aux=True)(trained, arrays, arguments)

        asked = frozen.Asked(plan.view, plan.trained, repr(str(plan.rules)))
        with frozen.differentiating(lambda: asked):
            self._traced = jax.make_jaxpr(step)(call.arrays, call.arguments)
        self._arguments = len(call.arguments)
        self._forward = jaxprs.needed_for(self._traced, [0])
        is_read = jaxprs.inputs_read(self._forward)
        self.read = {i for i, read in zip(self._leaves, is_read, strict=False) if read}
        """The leaves from which the loss is computed."""
        self._reads_arguments = any(is_read[len(self._leaves) :])
        first = 1 + len(self._statistics)
        self._backward = jaxprs.needed_for(self._traced, range(first, first + len(self._trained)))

    def gradients(self) -> dict[int, np.ndarray]:
        """For each trained leaf, booleans that broadcast to it: false where no gradient comes."""
        return dict(zip(self._trained, nonzero_elements(self._backward), strict=True))

    def only_penalised(self) -> set[int]:
        """The trained leaves whose gradient is computed from themselves alone.

        A loss that reads no argument has none, since it may be a plain function of the parameters.
        """
        if not self._reads_arguments:
            return set()
        positions = {i: position for position, i in enumerate(self._leaves)}
        found = of_themselves(self._backward, [positions[i] for i in self._trained])
        return set(itertools.compress(self._trained, found))

    def statistics(self) -> list[tuple[NewStatistic, np.ndarray]]:
        """Each with booleans that broadcast to it: true where the call has moved it."""
        traced = jaxprs.needed_for(self._traced, range(1, 1 + len(self._statistics)))
        return list(zip(self._statistics, moving_elements(traced), strict=True))

    def upstream(self, weights: Mapping[int, Marks], parts: int) -> list[int]:
        """For each part of the model, the bits of the parts whose output it is applied to.

        Args:
            weights: For leaves, the bit of each part that their elements belong to.
            parts: How many parts, and so bits, there are.
        """
        marks = [weights.get(i, 0) for i in self._leaves]
        return upstream_of_parts(self._forward, marks, self._arguments, parts)


def _statistics_in(model: Any, aux: Any) -> tuple[list[NewStatistic], list[Any]]:
    """They are read together, since a store of state may need the model to name its layers."""
    with warnings.catch_warnings(action="ignore", category=SpecWarning):
        flat = flatten((model, aux))
    found, values = [], []
    for leaf, value in zip(flat.view.leaves, flat.values, strict=True):
        if (statistic := leaf.statistic) and statistic.usable and isinstance(value, jax.Array):
            layer = (leaf.home or leaf.address)[1 : -len(statistic.name)]
            found.append(NewStatistic(layer, statistic.of, leaf.shape, leaf.address[0] == "0"))
            values.append(value)
    return found, values
