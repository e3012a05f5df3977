"""The values that a loss is replayed with: a plain array is frozen, the others say what trains."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
from jax import lax

from unifreeze.planning.eight_bits import widen
from unifreeze.planning.factors import with_update
from unifreeze.regions.intervals import Box, Cuts, clip, count_before
from unifreeze.regions.region import Region

Value = Any
"""A frozen array, a `Trained`, a `Sliced`, a `Deferred` or a `Composite`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Trained:
    """An array that trains as a whole, or was computed from something that trains."""

    array: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sliced:
    """An array of which only a box trains. `live` is that box, joined; `base` has the rest."""

    base: Any
    live: Any
    cuts: Cuts = field(metadata={"static": True})
    """The box, without the axes that it takes whole. So those are free to change their lengths."""
    source: int = field(metadata={"static": True})
    """The position of the parameter that this came from."""
    stale: bool = field(metadata={"static": True})
    """Whether `base` holds old values in the box. If it does not, it repeats `live` there."""

    @property
    def box(self) -> Box:
        cuts = dict(self.cuts)
        return tuple(cuts.get(axis, ((0, n),)) for axis, n in enumerate(self.base.shape))

    @property
    def region(self) -> Region:
        return Region(self.base.shape, (self.box,))

    @property
    def cut_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, _ in self.cuts)

    def map(self, fn: Callable[[Any], Any]) -> "Sliced":
        return replace(self, base=fn(self.base), live=fn(self.live))

    def with_box(self, base: Any, live: Any, box: Box) -> Value:
        """Another value that comes from the same parameter."""
        return _boxed(base, live, box, self.source, self.stale)

    def dense(self) -> Any:
        """An ordinary array, whose gradient is computed in full and then cut."""
        if self.stale:
            return self.region.put(self.base, self.live)
        return _overlay(self.region, self.base, self.live)

    def window(self, starts: Sequence[int], stops: Sequence[int]) -> Value:
        """`lax.slice` of this value."""
        if not any(starts) and tuple(stops) == self.base.shape:
            return self
        base = lax.slice(self.base, starts, stops)
        box = tuple(map(clip, self.box, starts, stops))
        if not all(box):
            return base
        first, last = (list(map(count_before, self.box, ends)) for ends in (starts, stops))
        return self.with_box(base, lax.slice(self.live, first, last), box)

    def slab(self, axis: int) -> Value:
        """The slices along a cut `axis` that hold something live, joined."""
        if len(self.cuts) == 1:
            return Trained(self.live)
        rows = Region.along(self.base.shape, axis, self.box[axis])
        return self.with_box(rows.take(self.base), self.live, self.region.within(rows).boxes[0])

    def live_in(self, box: Region) -> Any:
        """The values in a box that holds this one's, joined."""
        return _enlarge(self.region, box, self.base, self.live)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Deferred:
    """Layers of a stack, which are read only where they are used.

    The backward pass can then read them again. Otherwise a loop would keep a copy of each layer.
    """

    inputs: Any
    make: Callable[[Any], Value] = field(metadata={"static": True})
    trains: bool = field(metadata={"static": True})
    slicer: Callable[..., Any] | None = field(default=None, metadata={"static": True})
    """`frozen_slice` from the inputs, if that can be had without making the whole value."""
    mesh: Any = field(default_factory=jax.sharding.get_abstract_mesh, metadata={"static": True})
    """The mesh under which it is made. Where it is used, another may be in force."""

    def then(self, change: Callable[[Value], Value]) -> "Deferred":
        return Deferred(self, lambda earlier: change(read(earlier)), self.trains)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """`base + (a * b).sum(-1)`: an array with an adapter."""

    base: Value
    a: Any
    b: Any
    cuts: Cuts = field(metadata={"static": True})
    """Outside these layers the factors are zero. To forget that costs only time."""
    source: int = field(metadata={"static": True})
    """The position of the parameter that this came from."""
    matrix_size: int = field(metadata={"static": True})
    """How many elements each matrix of that parameter has."""

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.a, self.b

    def rebuilt(self, base: Value, parts: Sequence[Any], cuts: Cuts = ()) -> "LowRank":
        return replace(self, base=base, a=parts[0], b=parts[1], cuts=cuts)

    def dense(self) -> Any:
        return with_update(array_of(self.base), self.a, self.b)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scaled:
    """`base * scale[..., 0]`, cast to each of `dtypes` in turn: an array in 8 bits."""

    base: Value
    scale: Any
    dtypes: tuple[Any, ...] = field(metadata={"static": True})

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.scale,)

    @property
    def cuts(self) -> Cuts:
        return ()

    def rebuilt(self, base: Value, parts: Sequence[Any], cuts: Cuts = ()) -> "Scaled":
        return Scaled(base, parts[0], self.dtypes)

    def dense(self) -> Any:
        return widen(array_of(self.base), self.scale[..., 0], *self.dtypes)


Composite = LowRank | Scaled
"""A base and small `parts`. Each part has the base's axes, or 1 in their place, and one more."""


def value_of(array: Any, live: Any, region: Region, source: int, *, stale: bool = False) -> Value:
    """The value for `array`, whose `region` trains and is given, joined, as `live`."""
    if region.whole:
        return Trained(live)
    # An L shape, say, is widened to the box around it.
    box = region.enclosing_box
    return _boxed(array, _enlarge(region, box, array, live), box.boxes[0], source, stale)


def read(value: Value) -> Value:
    """`value`, which is no longer deferred."""
    if not isinstance(value, Deferred):
        return value
    with jax.sharding.use_abstract_mesh(value.mesh):
        return value.make(value.inputs)


def base_of(value: Value) -> Any:
    """An array that has the frozen part of `value`."""
    value = read(value)
    return value.base if isinstance(value, Sliced) else array_of(value)


def frozen_slice(value: Value, axis: int, index: Any, count: int) -> Any:
    """`count` slices of `base_of(value)` along `axis`, from a traced `index`."""
    if isinstance(value, Deferred) and value.slicer is not None:
        return value.slicer(value.inputs, axis, index, count)
    base = base_of(value)
    return lax.dynamic_slice_in_dim(base, index, count, axis, allow_negative_indices=False)


def trains(value: Value) -> bool:
    if isinstance(value, Deferred):
        return value.trains
    return isinstance(value, Trained | Sliced | LowRank)


def array_of(value: Value) -> Any:
    value = read(value)
    if isinstance(value, Sliced | Composite):
        return value.dense()
    return value.array if isinstance(value, Trained) else value


def _boxed(base: Any, live: Any, box: Box, source: int, stale: bool) -> Value:
    cuts = tuple((axis, box[axis]) for axis in Region(base.shape, (box,)).cut_axes)
    return Sliced(base, live, cuts, source, stale) if cuts else Trained(live)


def _enlarge(region: Region, box: Region, array: Any, live: Any) -> Any:
    """`box` of `array`, joined, with `live` in the place of `region`."""
    return live if region == box else region.within(box).put(box.take(array), live)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _overlay(region: Region, base: Any, live: Any) -> Any:
    """`region.put(base, live)` without the copy, since `base` holds those values already."""
    return base


@_overlay.defjvp
def _overlay_jvp(region: Region, primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _overlay(region, *primals), region.put(*tangents)
