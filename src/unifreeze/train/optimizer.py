"""The optimizer: it takes what trains out of the trees that it is given, and updates that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import optax

from unifreeze.backends.mutable import refuse_refs
from unifreeze.errors import SpecError, warn
from unifreeze.planning.groups import check_groups
from unifreeze.planning.halves import refuse_frozen_half
from unifreeze.planning.plan import Plan, SpecLike, bind_whole_or_half, parsed
from unifreeze.spec.rules import DictLike, Rules
from unifreeze.spec.syntax import TRAIN
from unifreeze.train import own_copies
from unifreeze.train.around import AroundState, hiding_waiting_stages, state_of_groups
from unifreeze.train.boxes import tolerating_boxes
from unifreeze.train.by_group import ByGroup, Optimizer, is_placeholder
from unifreeze.train.by_group import StagedState as StagedState  # Older pickles name it here.
from unifreeze.train.compact import compacted
from unifreeze.train.extra_arguments import restated
from unifreeze.train.groups import Skeleton, group_stages
from unifreeze.train.master import (
    MasterState,
    master_dtype,
    refuse_second_master,
    warn_of_rounding,
    with_master,
)
from unifreeze.train.trained_trees import Division, GivenTree
from unifreeze.train.unbound import Unbound

Transform = optax.GradientTransformation | optax.MultiSteps


def optimizer(
    params: Any,
    spec: SpecLike,
    transforms: Transform | DictLike,
    *,
    before: Transform | None = None,
    backend: str | None = None,
    around: Callable[[optax.GradientTransformation], Transform] | None = None,
    master: Any = None,
    compact: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """An optax optimizer that moves what `spec` trains, and keeps no state for the rest.

    This is what freezes: no weight decay or momentum reaches the rest. It also applies the spec's
    groups, rates, stages and slices. Use it on the trainable half of `partition`, or on whole trees
    with `value_and_grad`, which skips the frozen gradients.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> tx = unifreeze.optimizer(params, "train @head", optax.sgd(0.5))
        >>> grads = jax.tree.map(jnp.ones_like, params)
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(updates["body"]["kernel"][0], updates["head"]["kernel"][0])
        [0. 0. 0. 0.] [-0.5 -0.5]

    Args:
        params: The whole model, in any framework. Only its shapes are read. With `None`, the spec
            is matched against the whole tree that `init` or `update` is given.
        spec: What trains.
        transforms: An optimizer for each group. A bare one means `{"train": it}`.
        before: Runs first, on the trainable gradients of all groups together. The place for
            `optax.clip_by_global_norm`.
        backend: The framework of plain dicts, in place of a guess.
        around: A function that wraps an optimizer. It is put around all groups and `before`, and
            sees only what trains. `lambda tx: optax.MultiSteps(tx, 4)` accumulates, then clips.
        master: A dtype, such as float32, in which the state keeps a copy of what trains. For whole
            trees in 16 bits. On the halves, give it to `partition` instead.
        compact: Whether the state leaves out the empty entries of frozen parameters, which cost
            host time on every step. A checkpoint of such a state has fewer keys.

    Returns:
        An ordinary optax optimizer. It takes whole trees, whose updates are zero where they are
        frozen, or trainable halves.
    """
    given = dict(transforms.items()) if isinstance(transforms, DictLike) else {TRAIN: transforms}
    if around is not None:
        _wrapped(around, optax.identity())  # A mistake in it is raised now, and not in a step.
    recipe = _Recipe(
        parsed(spec),
        {name: checked(tx, f"the optimizer for {name!r}") for name, tx in given.items()},
        None if before is None else checked(before, "before"),
        backend,
        around,
        master,
        compact,
    )
    if params is not None:
        return recipe.build(params)[1]
    check_groups(given, recipe.spec, "optimizer")
    unbound = Unbound(recipe.build, has_plan=isinstance(spec, Plan))
    return Optimizer(unbound.init, unbound.update)


class _Recipe(NamedTuple):
    """The arguments of `optimizer`, all but the model."""

    spec: Rules | Plan
    transforms: Mapping[str, Transform]
    before: Transform | None
    backend: str | None
    around: Any
    master: Any
    compact: bool

    def build(self, params: Any) -> tuple[Plan, Optimizer]:
        wanted = "the model, or jax.eval_shape(unifreeze.combine, trainable, frozen)"
        refuse_frozen_half(params, wanted)
        flat, whole = bind_whole_or_half(params, self.spec, self.backend, takes_lora=True)
        refuse_refs(flat)
        skeleton, plan = Skeleton(flat, whole), whole.of_factors
        boxed = any(leaf.info.axis_names for leaf in flat.view.leaves)

        # Read once, so that the state has one structure wherever `init` is called.
        mesh = jax.sharding.get_abstract_mesh()

        def adapted(transform: Any) -> Optimizer:
            return tolerating_boxes(_plain(transform), mesh.shape) if boxed else _plain(transform)

        check_groups(self.transforms, plan, "optimizer")
        inner = {stage: adapted(self.transforms[stage.group]) for stage in group_stages(plan)}
        if not inner:
            warn(f"nothing trains under the spec {str(plan.rules)!r}")
        own_copies.warn_of_rates(skeleton, plan, self.transforms)
        groups = ByGroup(plan, inner, None if self.before is None else adapted(self.before))
        master = master_dtype(self.master, plan)
        built = _Optimizer(whole, skeleton, groups, adapted, self.around, master, self.compact)
        return whole, Optimizer(built.init, built.update)


def checked(value: Any, what: str) -> Transform:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise SpecError(f"{what} must be an optax optimizer such as adamw(1e-4), not {value!r}")
    return value


def _plain(transform: Any) -> Optimizer:
    if isinstance(transform, optax.MultiSteps):
        transform = Optimizer(transform.init, transform.update)  # pyright: ignore[reportArgumentType]
    return optax.with_extra_args_support(transform)


def _wrapped(around: Any, inner: optax.GradientTransformation) -> Optimizer:
    if not callable(around):
        raise SpecError(
            "around takes a function that wraps an optimizer, such as lambda tx: "
            f"optax.MultiSteps(tx, 4), and not a {type(around).__name__}"
        )
    return _plain(checked(around(inner), "what around gives"))


@dataclass(eq=False)
class _Optimizer:
    """From the outside in: the given trees, a compact state, the master, `around`, the groups."""

    _plan: Plan
    _skeleton: Skeleton
    _groups: ByGroup
    _adapted: Callable[[Any], Optimizer]
    _around: Any
    _master: Any
    _compact: bool
    _has_warned: bool = False

    def init(self, params: Any) -> Any:
        plan = self._plan.of_factors
        if is_placeholder(params):
            division, trained = Division(plan, self._skeleton), params
        else:
            model = self._read(params)
            division, trained = model.division, model.trained_tree()
            if self._master is not None:
                refuse_second_master(model.trained_leaves(), plan, self._master)
            elif not self._has_warned:
                self._has_warned = warn_of_rounding(model.trained_leaves(), plan)
        state = self._on_trained_trees(division, division, self._compact).init(trained)
        own_copies.refuse_lookahead(state)
        return state

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        self._check(state)
        grads, model = self._read(updates), None if params is None else self._read(params)
        holding, trained = (None, None) if model is None else (model.holding, model.trained_tree())
        extra = restated(extra, lambda x: self._read(x).trained_tree(), holding)
        # The state of a half is laid out like the model, whose boxes the caller may have removed.
        by_leaves = self._compact or (grads.is_half and not self._skeleton.has_boxes_of(updates))
        of_params = grads.division if model is None else model.division
        tx = self._on_trained_trees(grads.division, of_params, by_leaves)
        moves, state = tx.update(grads.trained_tree(), state, trained, **extra)
        return grads.as_updates(moves), state

    def _read(self, tree: Any) -> GivenTree:
        return GivenTree(tree, self._plan, self._skeleton)

    def _on_trained_trees(
        self, of_grads: Division, of_params: Division, compact: bool
    ) -> Optimizer:
        tx = self._groups.on(of_grads, of_params)
        if self._around is not None:
            tx = hiding_waiting_stages(_wrapped(self._around, tx), of_grads)
        if self._master is not None:
            tx = with_master(tx, self._master)
        if self._around is not None or self._master is not None:
            tx = self._adapted(tx)
        return compacted(tx) if compact else tx

    def _check(self, state: Any) -> None:
        layers = (MasterState, "master", self._master), (AroundState, "around", self._around)
        for cls, name, given in layers:
            if isinstance(state, cls) != (given is not None):
                raise self._groups.wrong_state(f"which has {'no ' * (given is None)}{name}=")
            state = state.inner_state if isinstance(state, cls) else state
        self._groups.check(state if self._around is None else state_of_groups(state))
