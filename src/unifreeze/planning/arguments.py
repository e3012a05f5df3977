"""The arguments of a wrapper around a user's function of a model."""

from typing import Any

from unifreeze.errors import SpecError

TAKES_HALVES = "unifreeze_takes_halves"
"""The attribute that marks what `on_parts` gives. `jax.jit` and its like copy it."""


def refuse_function_of_halves(fn: Any, wrapper: str) -> None:
    """Raise if `fn` takes the halves, since `wrapper` would match its spec against one of them."""
    if getattr(fn, TAKES_HALVES, False) is True:
        raise SpecError(
            f"{wrapper} takes a function of the whole model, and this one comes from on_parts. "
            "Put on_parts outside, as in on_parts(hold_norms(loss, spec)) or on_parts(rest), and "
            "differentiate that with jax.grad."
        )


def model_and_others(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The model and the other arguments. `params=` is the model only if nothing is positional."""
    if args:
        return args[0], args[1:], kwargs
    if "params" not in kwargs:
        raise TypeError("the model is missing: pass it as the first argument")
    return kwargs["params"], (), {name: x for name, x in kwargs.items() if name != "params"}
