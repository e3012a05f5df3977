"""The state of a model that changes in place, on its way through a function of the halves."""

from collections.abc import Callable
from typing import Any

from unifreeze.autodiff.writes import only_passed_along
from unifreeze.backends import mutable
from unifreeze.backends.flat import FlatModel, flatten
from unifreeze.errors import SpecError
from unifreeze.text import abridged
from unifreeze.view.paths import spelt

_SECOND_FORM = """Take the state in and give it back:
    state = nnx.state(model, nnx.Not(nnx.Param))
    result, state = unifreeze.on_parts(fn, with_state=True)(trainable, frozen, state, ...)
Under jax.grad, pass has_aux=True. After training, nnx.update(model, state) puts it in the model."""


def run_with_state(
    fn: Callable[..., Any], make_model: Callable[[], Any], state: Any, arguments: Any
) -> tuple[Any, Any]:
    """`fn` of a model that holds `state` and of `(args, kwargs)`, and that state afterwards.

    It is an error if anything else in the model changes, since that would be lost.
    """
    model = make_model()
    if state is None and not mutable.can_change(model):
        return fn(model, *arguments[0], **arguments[1]), None
    given = flatten(state)

    def attempt(model: Any, args: Any, kwargs: Any) -> tuple[Any, FlatModel, mutable.Replaced]:
        before = flatten(model)
        values = dict(zip(_places(given, before), given.values, strict=True))
        model = before.replaced(values) if values else model
        result = fn(model, *args, **kwargs)
        after = flatten(model)
        # Variables that the call adds, as `sow` does, were no state of the model.
        replaced: mutable.Replaced = {
            ("model", leaf.address): ([old], [after.values[j]])
            for i, (leaf, old) in enumerate(zip(before.view.leaves, before.values, strict=True))
            if i not in values and (j := after.view.index.get(leaf.address)) is not None
            if after.values[j] is not old
        }
        return result, after, replaced

    def again() -> mutable.Replaced:
        return attempt(make_model(), *mutable.detach(arguments))[-1]

    result, after, replaced = attempt(model, *arguments)
    unchanged = only_passed_along(replaced, again)
    if lost := [after.view.index[place[1]] for place in replaced if place not in unchanged]:
        raise _lost(after, lost)
    return result, given.rebuild(after.values[i] for i in _places(given, after))


def _places(state: FlatModel, model: FlatModel) -> list[int]:
    """The position in the model of each leaf of the state."""
    places = []
    for leaf in state.view.leaves:
        i = model.view.index.get(leaf.address)
        if i is None or model.view.leaves[i].can_train:
            problem = "is not in the model" if i is None else "is a parameter"
            what = f"its '{spelt(leaf.address)}' {problem}" if leaf.address else "this is one array"
            raise SpecError(f"the third argument is the model's state, but {what}. {_SECOND_FORM}")
        places.append(i)
    return places


def _lost(model: FlatModel, changed: list[int]) -> SpecError:
    if written := [i for i in changed if model.view.leaves[i].can_train]:
        return SpecError(
            f"the function writes to the parameter '{model.view.path(written[0])}', and on_parts "
            "gives no parameters back. Hold it in a variable that is no parameter, or train the "
            "whole model with unifreeze.value_and_grad."
        )
    paths = abridged([f"'{model.view.path(i)}'" for i in changed], 3)
    return SpecError(f"the function changes {paths}, which on_parts would lose. {_SECOND_FORM}")
