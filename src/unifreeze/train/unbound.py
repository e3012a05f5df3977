"""An optimizer that is made before there is a model, and learns of it from its arguments."""

from collections.abc import Callable
from typing import Any

import jax

from unifreeze.backends.flat import flatten
from unifreeze.errors import MismatchError, SpecError
from unifreeze.planning.plan import Plan, fitted, is_trainable_half
from unifreeze.train.by_group import Optimizer, is_placeholder
from unifreeze.view.stack_names import NORM_LAYER
from unifreeze.view.view import View

# Layers may have `None` for a bias or a norm's scale, but not for these.
_ALWAYS_THERE = ("kernel", "w", "weight")


class Unbound:
    """It keeps the optimizer that `build` gives for each model that it has been shown."""

    def __init__(self, build: Callable[[Any], tuple[Plan, Optimizer]], has_plan: bool) -> None:
        """With a plan in place of a spec, `build` takes the trainable half too."""
        self._build, self._has_plan = build, has_plan
        self._built: dict[View, tuple[Plan, Optimizer]] = {}

    def init(self, params: Any) -> Any:
        if not is_placeholder(params):
            return self._bound_to(params, flatten(params).view).init(params)
        if len({plan.pieces for plan, _ in self._built.values()}) != 1:
            raise SpecError(
                "optax.tree_map_params needs an optimizer that knows its one model. Call init "
                "first, or give the model to unifreeze.optimizer in place of None."
            )
        return next(iter(self._built.values()))[1].init(params)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        tree = updates if params is None else params
        view = flatten(tree).view
        # Gradients and shards tell less about a model than the tree that `init` had.
        known = (tx for plan, tx in reversed(self._built.values()) if _is_of(view, plan))
        tx = None if view in self._built else next(known, None)
        return (tx or self._bound_to(tree, view)).update(updates, state, params, **extra)

    def _bound_to(self, tree: Any, view: View) -> Optimizer:
        if view not in self._built:
            if not self._has_plan:
                _refuse_gaps(tree)
            self._built[view] = self._build(tree)
        return self._built[view][1]


def _is_of(view: View, plan: Plan) -> bool:
    """Whether it is a tree of the model that `plan` was made for."""
    try:
        fitted(plan, view)
    except MismatchError:
        return is_trainable_half(view, plan)
    return True


def _refuse_gaps(tree: Any) -> None:
    """A missing matrix is the one sign of a trainable half, in which a spec would miscount."""

    def is_leaf(node: Any) -> bool:
        return node is None or bool(NORM_LAYER.search(type(node).__name__))

    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        if leaf is None and path.rpartition(".")[2] in _ALWAYS_THERE:
            raise SpecError(
                f"'{path}' is None, so this looks like a trainable half, and a spec is matched "
                "against the whole model. Give unifreeze.optimizer the model or its shapes in "
                "place of None, or a plan of it in place of the spec."
            )
