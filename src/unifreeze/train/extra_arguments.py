"""The keyword arguments of an optimizer's `update` that are about the model."""

import functools
from collections.abc import Callable
from typing import Any

# What optax calls them, in line searches, Sophia and SAM, and whether each gives gradients.
_FUNCTIONS_OF_THE_MODEL = {"value_fn": False, "obj_fn": False, "grad_fn": True}


def restated(
    extra: dict[str, Any],
    to_inner: Callable[[Any], Any],
    to_outer: Callable[[Any], Any] | None,
) -> dict[str, Any]:
    """`extra` for an inner optimizer, which sees the model in another form.

    Args:
        extra: The arguments for the outer form.
        to_inner: Turns gradients into the inner form.
        to_outer: Turns parameters of the inner form into the outer one, if those are known.
    """

    def of_inner(fn: Callable[..., Any], to_outer: Any, gives_gradients: bool) -> Any:
        @functools.wraps(fn)
        def wrapped(params: Any, *args: Any, **kwargs: Any) -> Any:
            result = fn(to_outer(params), *args, **kwargs)
            return to_inner(result) if gives_gradients else result

        return wrapped

    extra = dict(extra)
    if extra.get("grad") is not None:
        extra["grad"] = to_inner(extra["grad"])
    for name, gives_gradients in _FUNCTIONS_OF_THE_MODEL.items():
        if to_outer is not None and extra.get(name) is not None:
            extra[name] = of_inner(extra[name], to_outer, gives_gradients)
    return extra
