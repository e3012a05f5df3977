"""The optimizer: `optax.multi_transform` over what trains, and zeros for the rest."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from unifreeze.backends.flat import zero
from unifreeze.backends.mutable import refuse_refs
from unifreeze.errors import SpecError, warn
from unifreeze.planning.groups import check_groups
from unifreeze.planning.plan import Plan, SpecLike, bind
from unifreeze.regions.region import Region
from unifreeze.spec.syntax import TRAIN
from unifreeze.train import own_copies
from unifreeze.train.boxes import tolerating_boxes
from unifreeze.train.groups import GroupStage, group_stages, is_slice_mark, slice_marks
from unifreeze.train.stages import on_own_tree
from unifreeze.train.tree_with_plan import TreeWithPlan
from unifreeze.view.leaf import Leaf

Transform = optax.GradientTransformation | optax.MultiSteps

# What optax calls them, in line searches, Sophia and SAM, and whether each gives gradients.
_FUNCTIONS_OF_THE_MODEL = {"value_fn": False, "obj_fn": False, "grad_fn": True}


class StagedState(NamedTuple):
    """The state of an optimizer with stages or `before`. Others have `multi_transform`'s own."""

    step: jax.Array
    before: optax.OptState
    inner_states: Mapping[str, optax.MaskedState]

    __getattr__ = own_copies.missing_attribute


def optimizer(
    params: Any,
    spec: SpecLike,
    transforms: Transform | Mapping[str, Transform],
    *,
    before: Transform | None = None,
    backend: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """An optax optimizer that moves what `spec` trains, and keeps no state for the rest.

    This is what freezes: no weight decay or momentum reaches the rest. It also applies the spec's
    groups, rates, stages and slices. Use it with `value_and_grad`, which skips the frozen
    gradients.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> tx = unifreeze.optimizer(params, "train @head", optax.sgd(0.5))
        >>> grads = jax.tree.map(jnp.ones_like, params)
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(updates["body"]["kernel"][0], updates["head"]["kernel"][0])
        [0. 0. 0. 0.] [-0.5 -0.5]

    Args:
        params: The model, in any framework. Only its shapes are read.
        spec: What trains.
        transforms: An optimizer for each group. A bare one means `{"train": it}`.
        before: Runs first, on the trainable gradients of all groups together. The place for
            `optax.clip_by_global_norm`.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        An ordinary optax optimizer for the whole model, whose updates are zero where it is frozen.
    """
    flat, plan = bind(params, spec, backend)
    refuse_refs(flat)
    boxed = any(leaf.info.axis_names for leaf in flat.view.leaves)

    def adapted(transform: Any) -> optax.GradientTransformationExtraArgs:
        init, update = transform.init, transform.update
        if isinstance(transform, optax.MultiSteps):
            transform = optax.GradientTransformationExtraArgs(init, update)
        transform = optax.with_extra_args_support(transform)
        return tolerating_boxes(transform) if boxed else transform

    given = transforms if isinstance(transforms, Mapping) else {TRAIN: transforms}
    check_groups(given, plan, "optimizer")
    given = {name: checked(tx, f"the optimizer for {name!r}") for name, tx in given.items()}
    inner = {stage: adapted(given[stage.group]) for stage in group_stages(plan)}
    if not inner:
        warn(f"nothing trains under the spec {str(plan.rules)!r}")
    own_copies.warn_of_rates(flat, plan, given)
    first = None if before is None else adapted(checked(before, "before"))
    built = _Optimizer(plan, inner, first)
    return optax.GradientTransformationExtraArgs(built.init, built.update)


def checked(value: Any, what: str) -> Transform:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise SpecError(f"{what} must be an optax optimizer such as adamw(1e-4), not {value!r}")
    return value


class _Optimizer:
    def __init__(
        self,
        plan: Plan,
        inner: Mapping[GroupStage, optax.GradientTransformationExtraArgs],
        before: optax.GradientTransformationExtraArgs | None,
    ) -> None:
        self._plan, self._inner, self._before = plan, inner, before
        self._staged = before is not None or any(stage.start for stage in inner)
        self._marks = slice_marks(plan)
        # Labelling whole trees, and not leaves, keeps the cost linear in the number of leaves.
        self._multi: Any = optax.multi_transform(
            {str(i): on_own_tree(str(i), transform, i.start) for i, transform in inner.items()},
            {str(stage): str(stage) for stage in inner},
        )

    def init(self, params: Any) -> Any:
        # `optax.tree_map_params` finds the parameters in a state by passing a placeholder.
        model = None if _is_placeholder(params) else TreeWithPlan(params, self._plan)
        states: Any
        if model is None:
            states = {str(i): optax.MaskedState(tx.init(params)) for i, tx in self._inner.items()}
        else:
            states = self._multi.init(model.by_stage()).inner_states
        states |= self._marks
        before = optax.EmptyState()
        if self._before is not None:
            before = self._before.init(params if model is None else model.of(model.trained))
        own_copies.refuse_lookahead((before, states))
        if not self._staged:
            if own_copies.holds(states, optax.contrib.ScheduleFreeState):
                return own_copies.ScheduleFreeGroups(states)
            return optax.MultiTransformState(states)
        return StagedState(jnp.zeros((), jnp.int32), before, states)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        self._check(state)
        grads = TreeWithPlan(updates, self._plan)
        model = None if params is None else TreeWithPlan(params, self._plan)
        step, before = (state.step, state.before) if self._staged else (0, ())
        if self._before is not None:
            changed, before = self._before.update(
                grads.live(step),
                before,
                None if model is None else model.live(step),
                **self._extras(extra, model, lambda tree: tree.trained),
            )
            grads.values = grads.replaced(grads.trained, changed)
        moves, inner = self._multi.update(
            grads.by_stage(),
            optax.MultiTransformState(state.inner_states),
            None if model is None else model.by_stage(),
            step=step,
            extras={
                str(i): self._extras(extra, model, lambda b, i=i: b.regions(i)) for i in self._inner
            },
        )
        updates, states = self._assemble(grads, moves), inner.inner_states | self._marks
        if not self._staged:
            return updates, state._replace(inner_states=states)
        return updates, StagedState(optax.safe_increment(step), before, states)

    def _extras(
        self,
        extra: dict[str, Any],
        model: TreeWithPlan | None,
        regions: Callable[[TreeWithPlan], Mapping[int, Region]],
    ) -> dict[str, Any]:
        """The extra arguments that are about the whole model, restated for a part of it."""

        def part_of(gradients: Any) -> Any:
            grads = TreeWithPlan(gradients, self._plan)
            return grads.of(regions(grads))

        def on_part(fn: Callable[..., Any], model: TreeWithPlan, gives_gradients: bool) -> Any:
            @functools.wraps(fn)
            def restated(part: Any, *args: Any, **kwargs: Any) -> Any:
                whole = model.flat.rebuild(model.replaced(regions(model), part))
                result = fn(whole, *args, **kwargs)
                return part_of(result) if gives_gradients else result

            return restated

        extra = dict(extra)
        if extra.get("grad") is not None:
            extra["grad"] = part_of(extra["grad"])
        for name, gives_gradients in _FUNCTIONS_OF_THE_MODEL.items():
            if model is not None and extra.get(name) is not None:
                extra[name] = on_part(extra[name], model, gives_gradients)
        return extra

    def _assemble(self, grads: TreeWithPlan, moves: Mapping[str, Any]) -> Any:
        flat = grads.flat
        values: dict[int, Any] = {}
        for stage, parts in grads.parts.items():
            for i, move in grads.skeleton.values(moves[str(stage)], parts).items():
                region, update = parts[i].region, parts[i].scaled(move)
                if not region.whole:
                    # In the optimizer's dtype, as for a whole leaf: a cast would round twice.
                    zeros = jnp.zeros_like(flat.values[i], jnp.result_type(update))
                    update = region.add(zeros, update)
                values[i] = values[i] + update if i in values else update
        return flat.rebuild(
            values[i] if i in values else zero(self._original(leaf), value)
            for i, (leaf, value) in enumerate(zip(flat.view.leaves, flat.values, strict=True))
        )

    def _original(self, leaf: Leaf) -> Leaf:
        """`leaf` with its parameter's dtype, where its gradient has `float0`."""
        known = self._plan.view.index.get(leaf.address) if leaf.dtype == jax.dtypes.float0 else None
        return leaf if known is None else self._plan.view.leaves[known]

    def _check(self, state: Any) -> None:
        names, found = sorted(map(str, self._inner)), getattr(state, "inner_states", None)
        parts = None if found is None else sorted(key for key in found if not is_slice_mark(key))
        if parts != names or hasattr(state, "step") != self._staged:
            problem = f"which has the parts {names}"
        elif set(filter(is_slice_mark, state.inner_states)) != set(self._marks):
            problem = "but of one for other slices of the arrays"
        else:
            return
        raise SpecError(
            f"this is not the state of an optimizer for {str(self._plan.rules)!r}, {problem}. "
            "After changing a spec, convert the state with carry_state."
        )


def _is_placeholder(params: Any) -> bool:
    structure = jax.tree.structure(params)
    return (structure.num_nodes, structure.num_leaves) == (1, 0) and bool(params)
