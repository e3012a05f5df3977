"""The ways in which one stored weight can be read, and the move between two such readings.

A linear layer is a convolution with no window. An embedding table counts as (out, in) everywhere,
which is how it serves as a tied output layer.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from unifreeze.backends.layouts import TRANSPOSED, Shape, Stored, WeightLayout, namesakes
from unifreeze.backends.registry import all_backends, backend_of_family, family_of
from unifreeze.view.leaf import Axis, Order
from unifreeze.weights.moves import Factor, Move, Resizing, matched

ROLES = ("layers", "window", "in", "out")
"""What an axis can count, in the order in which two readings are compared."""

USUAL_AXES: dict[Order | None, tuple[Axis, ...]] = {
    "in_out": ("window", "in", "out"),
    "out_in": ("out", "in", "window"),
}


class Reading(NamedTuple):
    """One account of what each axis of an array counts."""

    axes: tuple[str, ...]
    """An `Axis`, or `layers`, for each."""
    family: str
    form: str | None = None
    """For a transposed convolution, which of `TRANSPOSED` it is."""
    groups: int = 1
    """Of a transposed convolution. An ordinary one crosses alike whatever its groups."""
    is_reversed: bool = False
    """Whether it has inputs and outputs the other way round from its family."""
    is_typed: bool = False
    """Whether its layer has said so."""

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(i for i, axis in enumerate(self.axes) if axis == "layers")

    @property
    def has_window(self) -> bool:
        return "window" in self.axes or "flipped" in self.axes

    @property
    def has_heads(self) -> bool:
        return self.axes.count("in") + self.axes.count("out") > 2

    def factors(self, shape: Shape) -> list[list[Factor]]:
        """The axes of an array of this shape, for each of `ROLES`."""
        found: dict[str, list[Factor]] = {role: [] for role in ROLES}
        for i, axis in enumerate(self.axes):
            is_flipped = axis == "flipped"
            found["window" if is_flipped else axis].append(Factor(i, shape[i], is_flipped))
        if self.groups > 1:
            role = self.whole_channels
            axis, size = found[role][0].axis, found[role][0].length // self.groups
            found[role][0] = Factor(axis, size)
            found["out"].insert(0, Factor(axis, self.groups, step=size))
        return list(found.values())

    @property
    def whole_channels(self) -> str:
        """The axis that counts the channels of all groups, while the other counts those of one."""
        return "in" if "flipped" in self.axes else "out"

    def fits_bias(self, shape: Shape, bias: Shape) -> bool:
        """Whether the bias has an element for each output of each layer."""
        layers, _, _, outputs = self.factors(shape)
        places = (bias[-1:] if x.axis == len(shape) - 1 else bias[x.axis :][:1] for x in layers)
        if list(places) != [(x.length,) for x in layers]:
            return False
        if len(bias) < len(layers) + self.axes.count("out"):
            return False
        return math.prod(bias) == math.prod(x.length for x in (*layers, *outputs))


def readings(array: Stored) -> list[Reading]:
    """All that its layer's type leaves open, plausible or not. The ordinary one comes first."""
    layout, shape = array
    found = []
    for spare in range(len(shape) - 1):
        # A dict has so many readings that several axes of layers are looked for only in front.
        places = itertools.combinations(range(len(shape)), spare)
        for layers in places if spare < 2 or layout.is_described else [range(spare)]:
            for reading in _of_one_layer(layout, len(shape) - spare):
                rest = iter(reading.axes)
                axes = tuple("layers" if i in layers else next(rest) for i in range(len(shape)))
                found += _with_groups(reading._replace(axes=axes), shape)
    return found


def move_between(
    readings: tuple[Reading, Reading],
    shapes: tuple[Shape, Shape],
    resizing: Resizing,
    loosely: bool = False,
) -> Move | None:
    """What takes the first array to the second, or `None` if their shapes do not fit that way.

    `loosely` lets an axis of length 1 count one thing on one side and another on the other.
    """
    sides = [x.factors(shape) for x, shape in zip(readings, shapes, strict=True)]
    if loosely:
        sides = [[[factor for role in side for factor in role]] for side in sides]
    is_linear = not (loosely or all(x.has_window for x in readings))
    matches = []
    for role, ours, theirs in zip(ROLES, *sides, strict=False):
        found = matched(ours, theirs, heads=is_linear and role in ("in", "out"), resizing=resizing)
        if found is None:
            return None
        matches += found
    return Move.of(matches, (len(shapes[0]), len(shapes[1])))


def with_windows(axes: tuple[Axis, ...], rank: int) -> tuple[Axis, ...]:
    """The axes of a 1-D convolution, for a layer whose weight has this rank."""
    return tuple(axis for axis in axes for _ in range(1 if axis in ("in", "out") else rank - 2))


def has_foreign_name(layout: WeightLayout) -> bool:
    """Whether it is not called what its framework calls a weight, so is of someone's own layer."""
    usual = backend_of_family(layout.family).weight_name
    return layout.category != "table" and not layout.types and usual not in (None, layout.name)


def _of_one_layer(layout: WeightLayout, rank: int) -> Iterator[Reading]:
    """With `groups` 0 where it can have any number."""
    family = layout.family
    for axes, transposed, groups in layout.types:
        if len(axes) == rank:
            form = TRANSPOSED[0] if transposed else None
            yield Reading(axes, family, form, (groups or 0) if form else 1, is_typed=True)
    if layout.is_described:
        return
    if layout.category == "table":
        yield from [Reading(("out", "in"), family, is_typed=True)] * (rank == 2)
        return
    # A layer may have told its kind without its axes, as in the files of earlier releases.
    kind = layout.layer if layout.typed and not layout.types else None
    if kind not in TRANSPOSED:
        is_conv = kind == "conv" or bool(layout.types)
        for reading in _untransposed(layout, rank):
            if reading.has_window if is_conv else not (kind == "linear" and reading.has_window):
                yield reading._replace(is_typed=kind == "conv")
    if rank > 2 and kind not in ("linear", "conv"):
        for reading in _transposed(layout, rank):
            if kind not in TRANSPOSED or reading.form == kind:
                yield reading._replace(is_typed=kind in TRANSPOSED)


def _untransposed(layout: WeightLayout, rank: int) -> Iterator[Reading]:
    for order in sorted(USUAL_AXES, key=lambda order: order != layout.order):
        is_reversed = layout.order not in (None, order)
        if is_reversed and not has_foreign_name(layout) and (rank > 2 or layout.typed):
            continue
        axes = with_windows(USUAL_AXES[order], rank)
        yield (usual := Reading(axes, layout.family, is_reversed=is_reversed))
        if order == "in_out" and rank > 2:  # A linear layer with axes for attention heads.
            for inputs in range(1, rank):
                yield usual._replace(axes=("in",) * inputs + ("out",) * (rank - inputs))


def _transposed(layout: WeightLayout, rank: int) -> Iterator[Reading]:
    own = backend_of_family(layout.family)
    for backend in (own, *(namesakes(own, all_backends()) if layout.guessed else ())):
        family = layout.family if backend is own else family_of(backend)
        forms = backend.transposed_axes
        if not forms and layout.order:  # It stores one as it does any other convolution.
            forms = {TRANSPOSED[0]: USUAL_AXES[layout.order]}
        for form, axes in forms.items():
            groups = 0 if backend.transposed_groups else 1
            yield Reading(with_windows(axes, rank), family, form, groups)


def _with_groups(reading: Reading, shape: Shape) -> list[Reading]:
    if reading.groups == 1:
        return [reading]
    channels = shape[reading.axes.index(reading.whole_channels)]
    counts = [reading.groups] if reading.groups else range(1, channels + 1)
    return [reading._replace(groups=count) for count in counts if channels % count == 0]
