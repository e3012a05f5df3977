"""Frozen BatchNorm layers that keep their running statistics."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from unifreeze.backends.norms import warn_unknown
from unifreeze.backends.protocol import Backend, Keys, read_children
from unifreeze.backends.registry import ActiveBackends
from unifreeze.errors import SpecError, warn
from unifreeze.planning.arguments import model_and_others, refuse_function_of_halves
from unifreeze.planning.plan import Plan, SpecLike, bind, parsed
from unifreeze.regions.grid import as_mask
from unifreeze.spec.syntax import ALWAYS
from unifreeze.view.leaf import LeafType
from unifreeze.view.paths import Path, dotted, split_keys

Result = TypeVar("Result")


def hold_norms(
    fn: Callable[..., Result], spec: SpecLike, *, backend: str | None = None
) -> Callable[..., Result]:
    """`fn`, in which frozen BatchNorm layers use their running statistics and leave them alone.

    Use it whenever you freeze part of a model with BatchNorm, whose statistics would otherwise go
    on drifting. A layer is frozen if none of its parameters trains. One without parameters goes
    with the nearest module around it that has some. The other layers do what the model asks of
    them.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> from flax import nnx
        >>> model = nnx.Dict(norm=nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
        >>> run = unifreeze.hold_norms(lambda model, x: model.norm(x), "freeze norm")
        >>> output = run(model, jnp.ones((3, 2)))
        >>> print(model.norm.mean[...])
        [0. 0.]

    Args:
        fn: A loss or an `apply` whose first argument is the parameters, or for NNX and Equinox the
            module. The statistics may be in any argument.
        spec: What trains. With `from` rules, pass `spec.at(step)`.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A function with the arguments and the result of `fn`.
    """
    if not callable(fn):
        raise SpecError(
            "hold_norms wraps a function of the model, such as a loss or an apply, and not a "
            f"{type(fn).__name__}: write hold_norms(fn, spec)(params, ...)"
        )
    refuse_function_of_halves(fn, "hold_norms")
    compiled = parsed(spec)

    # Copying the `__dict__` of a jitted function would make the wrapper pass for it.
    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Result:
        params, args, kwargs = model_and_others(args, kwargs)
        layers = _Layers(bind(params, compiled, backend, takes_lora=True)[1])
        backends = ActiveBackends().all

        def marking(backend: Backend, node: Any, keys: Keys) -> Any:
            return backend.mark_norms(node, keys, layers)

        def unmarked(tree: Any) -> Any:
            return _offer(tree, (), backends, lambda backend, node, _: backend.unmark_norms(node))

        with contextlib.ExitStack() as stack:
            stack.callback(unmarked, params)  # Some frameworks' models are marked in place.
            marked = _offer(params, (), backends, marking)
            layers.warn_of_the_rest()
            for active in backends:
                stack.enter_context(active.intercept_norms(marked))
            return unmarked(fn(marked, *args, **kwargs))

    return wrapped


def _offer(node: Any, keys: Keys, backends: list[Backend], change: Callable[..., Any]) -> Any:
    """`node` as the first backend that takes it changes it. Failing that, its children."""
    for backend in backends:
        if (changed := change(backend, node, keys)) is not None:
            return changed
    if jax.tree_util.all_leaves([node]):
        return node
    contents = read_children(node)
    children = [_offer(e.value, keys + e.keys, backends, change) for e in contents.entries]
    is_same = all(new is old.value for new, old in zip(children, contents.entries, strict=True))
    return node if is_same else contents.rebuild(children)


def _path(keys: Keys) -> Path:
    """A leaf keeps its keys as text, so a backend's are made text too before they are split."""
    return split_keys(map(str, keys))


class _Layers:
    """The `NormLayers` of a plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._decided: set[int] = set()
        self._under: dict[Path, list[int]] = defaultdict(list)
        for i, leaf in enumerate(plan.view.leaves):
            path = _path(leaf.keys)
            for depth in range(len(path) if leaf.can_train else 0):
                self._under[path[:depth]].append(i)

    def has_parameters(self, keys: Keys) -> bool:
        return _path(keys) in self._under

    def held(self, keys: Keys) -> bool | np.ndarray:
        path = _path(keys)
        around = next(path[:n] for n in range(len(path), -1, -1) if path[:n] in self._under)
        leaves = self._under[around]
        if around == path:
            self._decided.update(leaves)
        for i in leaves:
            if stages := [piece.stage for piece in self._plan.pieces[i] if piece.stage != ALWAYS]:
                raise SpecError(
                    f"'{self._plan.view.path(i)}' trains {stages[0].in_words}, and hold_norms "
                    "does not know the step. Pass it spec.at(step), as a static argument under jit."
                )
        regions = [region for i in leaves if (region := self._plan.trained[i]) is not None]
        if not regions or any(region.whole for region in regions):
            return not regions
        if around != path or len({region.shape for region in regions}) > 1:
            warn(
                f"hold_norms lets '{dotted(path)}' update in every layer of its stack: only some "
                "of them train, and it has no parameters of its own to tell which."
            )
            return False
        return ~as_mask(*regions)

    def warn_of_the_rest(self) -> None:
        """Statistics beside frozen parameters, in a layer that no framework has asked about."""
        view = self._plan.view
        for leaf in view.leaves:
            if leaf.type is not LeafType.STATE or not dotted(leaf.home).endswith("mean"):
                continue
            layer = view.find(leaf.home[:-1])
            own = [n.leaf for n in (layer.children.values() if layer else ()) if n.leaf is not None]
            own = [i for i in own if view.leaves[i].can_train]
            if own and not any(i in self._decided or self._plan.trained[i] for i in own):
                return warn_unknown(f"'{layer}'")
