"""The checks that every backend should pass, for the authors of backends."""

import math
from collections.abc import Callable, Collection
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax

from unifreeze.autodiff.gradients import grad
from unifreeze.backends.flat import FlatModel, flatten
from unifreeze.backends.mutable import detach
from unifreeze.backends.protocol import ForeignArray
from unifreeze.backends.registry import ActiveBackends
from unifreeze.backends.walk import Visit, Walk
from unifreeze.planning.masks import mask, paths
from unifreeze.spec.syntax import Name
from unifreeze.train.norms import hold_norms
from unifreeze.train.optimizer import optimizer
from unifreeze.train.partition import combine, partition
from unifreeze.train.updates import apply_updates
from unifreeze.view.leaf import Axis, LeafType, key_data
from unifreeze.weights.transfer import transfer

__all__ = ["check_backend"]

Forward = Callable[[Any], tuple[Any, Any]]


def check_backend(
    model: Any,
    *,
    parameters: Collection[str],
    backend: str | None = None,
    forward: Forward | None = None,
) -> None:
    """Check that unifreeze handles `model` rightly, and raise `AssertionError` if not.

    Put it in the tests of your backend. It reads, rebuilds, masks and transfers the model, and
    holds what the backend says of axes, ties and axis names against the arrays. Unless those are
    `ForeignArray`s, it also partitions the model and takes an optimizer step. Each result is
    compared with one worked out by hand.

    Examples:
        >>> import jax.numpy as jnp
        >>> from unifreeze.testing import check_backend
        >>> model = {"head": {"kernel": jnp.ones((4, 2)), "bias": jnp.ones(2)}}
        >>> check_backend(model, parameters=["head.weight", "head.bias"], backend="linen")

    Args:
        model: A small model with at least two parameters. Include state and shared parameters if
            the container can hold them, and weights that are not square. It is not changed.
        parameters: The common paths that its trainable parameters should have, all of them.
            A shared one is listed once, under its entry's path.
        backend: The name of the backend that should read them.
        forward: For a model with a BatchNorm: `forward(model)` runs it in training mode, and
            gives an output array and the model with its statistics advanced. With this, the
            hooks for `hold_norms` and for state that changes in place are checked too.
    """
    flat = flatten(model)
    view = flat.view
    found = {view.path(i): i for i, x in enumerate(view.leaves) if x.type is LeafType.PARAMETER}
    _require(
        set(found) == set(parameters),
        f"the parameters are not those given. Missing: {sorted(set(parameters) - set(found))}; "
        f"unexpected: {sorted(set(found) - set(parameters))}; all paths: {paths(model)}",
    )
    _require(len(found) > 1, "the checks need a model with at least two parameters")
    readers = {view.leaves[i].backend for i in found.values()}
    _require(backend is None or backend in readers, f"it was read by {sorted(readers)}")
    before = _bits(flat.values)

    _same(flat, model, before, "reading the model twice")
    rebuilt = flat.rebuild(flat.values)
    _require(type(rebuilt) is type(model), f"rebuild gives a {type(rebuilt).__name__}")
    is_new = rebuilt is not model or not ActiveBackends().claims(model)
    _require(is_new, "rebuild gives no new container")
    _same(flat, rebuilt, before, "rebuilding the model")
    _check_info(model, flat)
    blank = flat.replaced({i: _zeros_like(flat.values[i]) for i in found.values()})
    _same(flat, transfer(model, blank)[0], before, "transfer")
    for i in (found[min(found)], found[max(found)]):
        spec = "train " + ".".join(str(Name.literal(s)) for s in view.node(i).path)
        flags = flatten(mask(model, spec))
        true = {x.address for x, flag in zip(flags.view.leaves, flags.values, strict=True) if flag}
        _require(
            true - set(view.leaves[i].aliases) == {view.leaves[i].address},
            f"the mask for {spec!r} is wrong: does rebuild take its values in the entries' order?",
        )
        if not isinstance(flat.values[i], ForeignArray):
            _check_step(model, flat, spec, i, found.values())
    if forward is not None:
        _check_state(model, flat, forward)
    _same(flat, model, before, "the original, after everything else")


def _check_info(model: Any, flat: FlatModel) -> None:
    walk = Walk()
    walk.open(Visit((), model))
    places = {leaf.keys[:n] for leaf in walk.leaves for n in range(len(leaf.keys) + 1)}
    places.update(walk.ties, walk.anchors.values())
    for keys in (*walk.info, *walk.ties.values()):
        _require(keys in places, f"info or a tie names {keys}: no such entry")
    for i, visit in enumerate(walk.leaves):
        if visit.keys not in walk.info or not (info := walk.info[visit.keys]).axes:
            continue
        node, shape = flat.view.node(i), flat.view.leaves[i].shape
        problem = f"'{node}' has the shape {shape}, which does not fit the axes {info.axes}"
        is_valid = {"in", "out"} <= set(info.axes) <= set(get_args(Axis))
        _require(is_valid and len(info.axes) <= len(shape), problem)
        axes = ("out",) * (len(shape) - len(info.axes)) + info.axes
        outputs = math.prod(n for n, axis in zip(shape, axes, strict=True) if axis == "out")
        if bias := node.parent and node.parent.child("bias"):
            # A grouped transposed convolution may count the outputs of one group only.
            fits = bias.size % outputs == 0 if info.transposed else bias.size in (0, outputs)
            _require(fits, f"{problem} and a bias of {bias.size}")
    for box in jax.tree.leaves(model, is_leaf=lambda node: bool(walk.active.axis_names(node))):
        if (owner := walk.active.owner(box)) and (names := walk.active.axis_names(box)):
            other = ("other", *names[1:])
            read = map(walk.active.axis_names, (owner.with_axis_names(box, other), box))
            _require(list(read) == [other, names], "with_axis_names gives no copy with those names")


def _check_step(
    model: Any, flat: FlatModel, spec: str, trained: int, parameters: Collection[int]
) -> None:
    def loss(model: Any) -> Any:
        values = flatten(model).values
        return sum(jnp.sum(values[i]) for i in parameters)

    expected = _bits(flat.values)
    trainable, frozen = partition(model, spec)
    _require(len(jax.tree.leaves(trainable)) == 1, f"partition by {spec!r} is not one array")
    _same(flat, combine(trainable, frozen), expected, "partition and combine")
    tx = optimizer(model, spec, optax.sgd(1.0, momentum=0.5))
    state = tx.init(model)
    _require(len(jax.tree.leaves(state)) == 1, f"the state for {spec!r} is not one array")
    updates, _ = tx.update(grad(loss, spec)(model), state, model)
    [expected[trained]] = _bits([jnp.asarray(flat.values[trained]) - 1])
    _same(flat, apply_updates(model, updates), expected, f"a step under {spec!r}")


def _check_state(model: Any, flat: FlatModel, forward: Forward) -> None:
    def moved(after: Any) -> set[str]:
        triples = zip(flat.view.leaves, before, _bits(flatten(after).values), strict=True)
        return {flat.view.path(i) for i, (x, a, b) in enumerate(triples) if x.statistic and a != b}

    before, called, differentiated = _bits(flat.values), detach(model), detach(model)
    output, advanced = forward(called)
    _require(not moved(model), "forward changes the model: see changes_in_place and copy_objects")
    _require(bool(moved(advanced)), "forward moves nothing that is among the running_statistics")
    grad(lambda model: jnp.sum(forward(model)[0]), "")(differentiated)
    _require(
        moved(differentiated) == moved(called), "grad loses changes: see read_ and write_state"
    )
    for spec, moving in (("train **", moved(advanced)), ("freeze **", set())):
        held_output, held = hold_norms(forward, spec)(detach(model))
        is_unmarked = jax.tree.structure(held) == jax.tree.structure(advanced)
        _require(is_unmarked, "unmark_norms leaves a mark")
        _require(moved(held) == moving, f"hold_norms under {spec!r} moves {sorted(moved(held))}")
        is_right = np.allclose(held_output, output) == bool(moving)
        _require(is_right, f"hold_norms under {spec!r} normalises by the wrong statistics")


def _same(flat: FlatModel, model: Any, expected: list[Any], action: str) -> None:
    other = flatten(model)
    shapes = [[(x.address, x.shape, x.type) for x in f.view.leaves] for f in (flat, other)]
    _require(shapes[0] == shapes[1], f"{action} changes the leaves: {shapes[0]} to {shapes[1]}")
    for i, bits in enumerate(_bits(other.values)):
        _require(bits == expected[i], f"{action} gives a wrong '{flat.view.path(i)}'")


def _zeros_like(value: Any) -> Any:
    is_foreign = isinstance(value, ForeignArray)
    return value.like(np.zeros(value.shape, value.dtype)) if is_foreign else value * 0


def _bits(values: list[Any]) -> list[Any]:
    return [jnp.asarray(key_data(x)).tobytes() if hasattr(x, "dtype") else x for x in values]


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)
