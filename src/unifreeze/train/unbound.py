"""An optimizer that is made before there is a model, and learns of it from its arguments."""

from collections.abc import Callable
from typing import Any

from unifreeze.backends.flat import flatten
from unifreeze.errors import MismatchError, SpecError
from unifreeze.planning.plan import Plan, fitted, is_trainable_half
from unifreeze.train.by_group import Optimizer, is_placeholder
from unifreeze.train.half_signs import refuse_part_of_model
from unifreeze.view.view import View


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
                refuse_part_of_model(tree)
            self._built[view] = self._build(tree)
        return self._built[view][1]


def _is_of(view: View, plan: Plan) -> bool:
    """Whether it is a tree of the model that `plan` was made for."""
    try:
        fitted(plan, view)
    except MismatchError:
        return is_trainable_half(view, plan)
    return True
