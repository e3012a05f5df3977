"""Frozen BatchNorm layers whose statistics move."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unifreeze.autodiff.traced_step import NewStatistic, TracedStep
from unifreeze.diagnosis.short_selectors import cited, selectors_for
from unifreeze.planning.plan import Plan
from unifreeze.regions.grid import as_mask
from unifreeze.regions.intervals import where_true
from unifreeze.regions.region import Region
from unifreeze.view.node import Node
from unifreeze.view.paths import Path, common_prefix, spelt
from unifreeze.view.stack_names import NORM_LAYER
from unifreeze.view.view import View


class _Layer(NamedTuple):
    """A norm layer of the model. One without parameters lies at `below` in a module with some."""

    module: Node
    below: Path = ()


class _Fit(NamedTuple):
    """How well a layer's address fits the path of a statistic. The greatest is the best."""

    shared_names: int
    """How many names the two have in common at their ends."""
    names_down_to_module: int
    """How much of the path leads to the layer's module: all, if it has parameters itself."""
    is_whole_address: bool


def moving_statistics(step: TracedStep, plan: Plan) -> Iterator[str]:
    """One problem for all such layers. Those that train at any stage are not frozen."""
    regions: dict[int, Region] = {}
    bare: list[str] = []
    for layer, (shape, moved) in _moved_layers(step, plan.view).items():
        leaves = _parameters(plan.view, layer)
        if not layer.below:
            regions |= _frozen_and_moved(plan, leaves, shape, moved)
        elif not any(plan.trained[i] for i in leaves):
            bare.append(spelt((*layer.module.path, *layer.below)))
    if names := [*selectors_for(plan.outline, regions), *bare]:
        yield (
            f"BatchNorm is frozen in {cited(names)}, but its running statistics move. Wrap the "
            "loss in unifreeze.hold_norms(loss, spec), or if the loss merges a state into a "
            "module, wrap a function of that module. Or run those layers in evaluation mode."
        )


def _moved_layers(step: TracedStep, view: View) -> dict[_Layer, tuple[tuple[int, ...], np.ndarray]]:
    """For each, the shape of its statistics, and booleans that are true where they move."""
    places: dict[tuple[bool, Path], list[tuple[NewStatistic, np.ndarray]]] = defaultdict(list)
    for statistic, moved in step.statistics():
        places[statistic.is_in_model, statistic.layer].append((statistic, moved))
    modules = {
        tuple(x.own for x in node.lineage()[1:]): node
        for node in (view.root.walk() if places else ())
        if node.children and node.arrays
    }
    found: dict[tuple[bool, _Layer], list[tuple[tuple[int, ...], np.ndarray]]] = defaultdict(list)
    for (is_in_model, _), statistics in places.items():
        first = statistics[0][0]
        has_both = {x.of for x, _ in statistics} == {"mean", "var"}
        if has_both and (layer := _layer_of(view, modules, first)):
            own = (
                np.broadcast_to(moved, x.shape) for x, moved in statistics if x.shape == first.shape
            )
            found[is_in_model, layer].append((first.shape, np.any(list(own), axis=0)))
    # Another network's layer may have the same name. If that is so, it is sure only if both move.
    return {layer: each[0] for (_, layer), each in found.items() if all(x.any() for _, x in each)}


def _layer_of(view: View, modules: dict[Path, Node], statistic: NewStatistic) -> _Layer | None:
    """The layer that a statistic belongs to, if that is sure.

    An auxiliary result may hold the statistics of part of the model, under keys of its own. So
    paths are compared by their ends.
    """
    fits = [*_with_parameters(view, modules, statistic), *_without_parameters(modules, statistic)]
    best = max((fit for fit, _ in fits), default=None)
    layers = [layer for fit, layer in fits if fit == best]
    return layers[0] if len(layers) == 1 and statistic.shape else None


def _with_parameters(
    view: View, modules: dict[Path, Node], statistic: NewStatistic
) -> Iterator[tuple[_Fit, _Layer]]:
    path = statistic.layer
    for address, module in modules.items():
        is_near = address[-1:] == path[-1:] and not statistic.is_in_model
        if (is_near or address == path) and _could_have(view, module, statistic.shape):
            shared = len(common_prefix([address[::-1], path[::-1]]))
            yield _Fit(shared, len(path), shared == len(address)), _Layer(module)


def _without_parameters(
    modules: dict[Path, Node], statistic: NewStatistic
) -> Iterator[tuple[_Fit, _Layer]]:
    """In an auxiliary result, only its name tells such a layer from the moments of a metric."""
    path = statistic.layer
    is_named = bool(path and NORM_LAYER.search(path[-1]))
    for start in [0] if statistic.is_in_model else range(len(path) * is_named):
        for stop in range(start + 1, len(path)):
            if module := modules.get(path[start:stop]):
                yield _Fit(len(path) - start, stop, True), _Layer(module, path[stop:])


def _could_have(view: View, layer: Node, shape: tuple[int, ...]) -> bool:
    """A norm's parameters are as many as its statistics, or as those of one device."""
    sizes = {view.leaves[i].size for i in _parameters(view, _Layer(layer))}
    return len(sizes) == 1 and 0 not in sizes and math.prod(shape) % sizes.pop() == 0


def _parameters(view: View, layer: _Layer) -> list[int]:
    return [node.leaf for node in view.parameters(layer.module) if node.leaf is not None]


def _frozen_and_moved(
    plan: Plan, leaves: list[int], shape: tuple[int, ...], moved: np.ndarray
) -> dict[int, Region]:
    """The parameters of one norm, or of those of its stacked layers, that are both."""
    own = plan.view.leaves[leaves[0]].shape
    trained = [region for i in leaves if (region := plan.trained[i]) is not None]
    stacks = plan.outline.stacks.of(plan.view.node(leaves[0])).stacks
    axes = [stack.axis % len(own) for stack in stacks]
    trains = np.zeros(own, bool)
    for region in trained:
        trains |= as_mask(region).reshape(own)
    trains = trains.any(tuple(i for i in range(len(own)) if i not in axes), keepdims=True)
    lines_up = [n for n in shape if n != 1] == [n for n in own if n != 1]
    both = ~trains & (moved.reshape(own) if lines_up else np.full(own, moved.all() or not trained))
    if not both.any():
        return {}
    box = tuple(
        where_true(both.any(tuple(i for i in range(len(own)) if i != axis)))
        for axis in range(len(own))
    )
    shapes = {i: plan.view.leaves[i].shape for i in leaves}
    return {i: Region(own, (box,)) if x == own else Region.all(x) for i, x in shapes.items()}
