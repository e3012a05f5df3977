"""The arguments of a wrapper around a user's function of a model."""

from typing import Any


def model_and_others(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The model and the other arguments. `params=` is the model only if nothing is positional."""
    if args:
        return args[0], args[1:], kwargs
    if "params" not in kwargs:
        raise TypeError("the model is missing: pass it as the first argument")
    return kwargs["params"], (), {name: x for name, x in kwargs.items() if name != "params"}
