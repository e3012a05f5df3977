"""`diagnose`: what a spec will do to a run, found by tracing the loss before there is one."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from unifreeze.autodiff.differentiate import CLOSURE, EVERYWHERE
from unifreeze.autodiff.gradients import dense_leaves
from unifreeze.autodiff.jaxprs import NEEDS_VALUES
from unifreeze.autodiff.low_rank import ACROSS_AXES
from unifreeze.autodiff.shaped_call import ShapedCall
from unifreeze.autodiff.traced_step import TracedStep
from unifreeze.backends.mutable import refuse_refs
from unifreeze.diagnosis.memory import Memory, measured_later
from unifreeze.diagnosis.moving_norms import moving_statistics
from unifreeze.diagnosis.no_gradient import without_gradient
from unifreeze.diagnosis.running_order import out_of_order
from unifreeze.diagnosis.short_selectors import cited, selectors_for
from unifreeze.errors import SpecError, SpecWarning
from unifreeze.planning.arguments import TAKES_HALVES
from unifreeze.planning.halves import are_halves
from unifreeze.planning.plan import Plan, SpecLike, bind
from unifreeze.regions.region import Region
from unifreeze.text import in_units, printable, table
from unifreeze.train.groups import group_stages
from unifreeze.train.master import MasterState, master_dtype
from unifreeze.train.optimizer import Transform, optimizer
from unifreeze.train.partition import partition

_DENSE_FIX = "Apply that operation after the lookup or the product, or inside the scan"
_DENSE_FIXES = {
    "dynamic_slice": "Scan over the stack itself, and not over its indices",
    "scan": "Train fewer runs of layers, or a pattern that repeats",
    "dot_general": "Slice only one side of the product",
    CLOSURE: "Pass that array as an argument of the function with the custom derivative",
    EVERYWHERE: "Train only rows or only columns",
}
"""By the causes that `dense_arrays` gives. A loss that reads values is refused before this."""
_MERGED_FIXES = {
    ACROSS_AXES: "If other axes are its inputs, name them, as in 'lora 8 inputs [0, 1]'",
    "conv_general_dilated": "Train one that has groups without 'lora', or else name its 'inputs'",
    "dot_general": "Adapt only one side of the product",
    CLOSURE: _DENSE_FIXES[CLOSURE],
}


class Diagnosis:
    """What `diagnose` returns. Print it, or leave it as the last line of a notebook cell.

    The step is compiled when a number of bytes is first read or printed. They are those of one
    device, and the four parts add up to the peak.

    Attributes:
        problems: A text for each problem, with its paths and the fix. A sound set-up has none.
    """

    def __init__(self, problems: list[str], measure: Callable[[], Memory]) -> None:
        self.problems = problems
        self._memory = measure

    @property
    def peak_bytes(self) -> int:
        """The compiler's figure for a step: arguments, new results and temporary memory."""
        return self._memory().peak

    @property
    def frozen_bytes(self) -> int:
        """The frozen half. It has the model's state, and all of each array that is sliced."""
        return self._memory().frozen

    @property
    def trained_bytes(self) -> int:
        """The trainable half, in the dtype of `master` if there is one."""
        return self._memory().trained

    @property
    def optimizer_bytes(self) -> int:
        """The optimizer's state."""
        return self._memory().optimizer

    @property
    def temporary_bytes(self) -> int:
        """The rest of the peak: activations and gradients, the batch, and auxiliary results."""
        return self.peak_bytes - self.frozen_bytes - self.trained_bytes - self.optimizer_bytes

    def __str__(self) -> str:
        count = len(self.problems)
        heading = f"{count} problem{'s' * (count > 1)}:" if count else "No problems found."
        parts = {
            "frozen": self.frozen_bytes,
            "trained": self.trained_bytes,
            "optimizer": self.optimizer_bytes,
            "temporary": self.temporary_bytes,
        }
        rows = [(f"  {name}", in_units(size)) for name, size in parts.items()]
        memory = table([("Peak of a step", in_units(self.peak_bytes)), *rows], right=1)
        return "\n".join([heading, *(f"- {text}" for text in self.problems), "", *memory])

    __repr__ = __str__


def diagnose(
    fn: Callable[..., Any],
    params: Any,
    spec: SpecLike,
    /,
    *args: Any,
    transforms: Transform | Mapping[str, Transform] | None = None,
    master: Any = None,
    has_aux: bool = False,
    backend: str | None = None,
    **kwargs: Any,
) -> Diagnosis:
    """What will go wrong if `fn` is trained under `spec`, and how much memory a step will take.

    Use it before a run. It finds what trains and can get no gradient, blocks that run in another
    order than the spec counts them, an `@head` that is not at the end, a frozen BatchNorm whose
    statistics move, arrays that run dense, and 16-bit training without a master copy.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> def loss(params, x):
        ...     return (x @ params["body"]["kernel"]).sum()
        >>> [problem] = unifreeze.diagnose(loss, params, "train @head", jnp.ones(4)).problems
        >>> print(problem.partition(":")[0])
        no gradient can reach what trains in 'head'

    Args:
        fn: The loss, whose first argument is the whole model. It is traced and never run, so
            shapes will do in place of arrays, and nothing that it is given changes.
        params: The model, in any JAX framework.
        spec: What trains.
        *args: The other arguments of `fn`. Those that are no arrays are static.
        transforms: An optimizer for each group, as for `optimizer`. Without them the memory is
            that of AdamW in every group.
        master: A dtype for what trains, as for `partition`.
        has_aux: Whether `fn` gives a pair, `(loss, aux)`.
        backend: The framework of plain dicts, in place of a guess.
        **kwargs: The keyword arguments of `fn`.

    Returns:
        A `Diagnosis` to print, with `problems`, `peak_bytes` and the parts of that.
    """
    _check_arguments(fn, params)
    flat, plan = bind(params, spec, backend, takes_lora=True)
    refuse_refs(flat)
    master = master_dtype(master, plan)
    call = ShapedCall(fn, flat, (args, kwargs), has_aux)
    shapes = call.model.replaced({})
    if transforms is None:
        transforms = dict.fromkeys(plan.groups, optax.adamw(1e-3))
    tx = optimizer(shapes, plan, transforms, backend=backend)
    halves = partition(shapes, plan, backend=backend, master=master)

    step = _traced(call, plan)
    problems = [
        *without_gradient(step, plan),
        *out_of_order(step, plan),
        *moving_statistics(step, plan),
        *_running_dense(call, plan),
        *_without_master(plan, master, tx, halves[0]),
    ]
    return Diagnosis(
        list(dict.fromkeys(map(printable, problems))), measured_later(call, halves, tx)
    )


def _check_arguments(fn: Any, params: Any) -> None:
    if not callable(fn):
        raise SpecError(
            f"diagnose takes the loss first, and not a {type(fn).__name__}: write "
            "diagnose(loss, params, spec, ...)"
        )
    if getattr(fn, TAKES_HALVES, False) is True:
        raise SpecError(
            "diagnose takes a function of the whole model, and this one comes from on_parts. Pass "
            "the function that you gave to on_parts."
        )
    if are_halves(params):
        raise SpecError(
            "diagnose takes the whole model, and these are its halves. Pass the model, or "
            "unifreeze.combine(trainable, frozen), and master= if partition had that."
        )


def _traced(call: ShapedCall, plan: Plan) -> TracedStep:
    try:
        return TracedStep(call, plan)
    except NEEDS_VALUES as error:
        raise SpecError(
            "the loss needs the values of an array, and diagnose passes only shapes, as jit does. "
            "If that array is an argument, such as a NumPy mask, close over it: "
            "functools.partial(loss, mask=mask)."
        ) from error


def _running_dense(call: ShapedCall, plan: Plan) -> Iterator[str]:
    """One problem for each cause. To add a whole bias, or to scale by one, costs nothing."""
    if not plan.adapters and all(region is None or region.whole for region in plan.trained):
        return
    causes: dict[str, list[int]] = {}
    for i, cause in dense_leaves(call, plan).items():
        if not (cause in ("add", "mul") and plan.outline.kinds.is_bias_or_scale(plan.view.node(i))):
            causes.setdefault(cause, []).append(i)
    for cause, leaves in causes.items():
        ordered = [i for i in plan.view.ordered if i in leaves]
        if adapted := [plan.view.path(i) for i in ordered if i in plan.adapters]:
            yield (
                f"the adapter of {cited(adapted)} is merged because of {cause}: each step makes "
                f"the whole matrix and its whole gradient, and in 16 bits loses small updates. "
                f"{_MERGED_FIXES.get(cause, _DENSE_FIX)}."
            )
        if not (names := [plan.view.path(i) for i in ordered if i not in plan.adapters]):
            continue
        yield (
            f"a slice of {cited(names)} trains, but runs dense because of {cause}: each step "
            "joins the whole array and computes its whole gradient. "
            f"{_DENSE_FIXES.get(cause, _DENSE_FIX)}, or train or freeze all of it."
        )


def _without_master(plan: Plan, master: Any, tx: Any, trainable: Any) -> Iterator[str]:
    narrow: dict[str, dict[int, Region]] = {}
    for i, (leaf, region) in enumerate(zip(plan.view.leaves, plan.trained, strict=True)):
        dtype = leaf.dtype if master is None else master
        if region is not None and jnp.dtype(dtype).itemsize <= 2:
            narrow.setdefault(str(dtype), {})[i] = region
    uncopied = _not_copied_by(tx, trainable, plan) if narrow else set()
    for dtype, found in narrow.items():
        if not (regions := {i: region for i, region in found.items() if i in uncopied}):
            continue
        yield (
            f"what trains in {cited(selectors_for(plan.outline, regions))} is {dtype} with no "
            "master copy, so rounding loses any update that is small beside its weight. Pass "
            "master=jnp.float32 here and to partition, or for whole trees to optimizer."
        )


def _not_copied_by(tx: Any, trainable: Any, plan: Plan) -> set[int]:
    """The leaves of the groups whose own optimizer keeps no master copy."""
    with warnings.catch_warnings(action="ignore", category=SpecWarning):
        state = jax.eval_shape(tx.init, trainable)
    parts = jax.tree.leaves_with_path(state, lambda x: isinstance(x, MasterState))
    copying = {key for keys, x in parts if isinstance(x, MasterState) for key in keys}
    stages = group_stages(plan).items()
    return {i for x, own in stages if jax.tree_util.DictKey(str(x)) not in copying for i in own}
