"""What the four frameworks share: the marks, and what to say of a layer that ignores its own."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.errors import warn
from unifreeze.view.leaf import Path

MARK = "unifreeze_held"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Always:
    """The mark of a layer, or of a whole stack, that is held or is not. It has no leaves."""

    held: bool


HELD, FREE = Always(True), Always(False)

Mark = Any
"""`HELD`, `FREE`, or booleans shaped like the layer's parameters: true where they are frozen."""

Decide = Callable[[Path], Mark]
"""Gives the mark for the layer at these keys."""

_holds = contextvars.ContextVar("holds", default=0)


def is_free(mark: Mark) -> bool:
    return mark is None or (isinstance(mark, Always) and not mark.held)


def choose(mark: Mark, held: Callable[[], Any], asked: Callable[[Any], Any]) -> Any:
    """The output of a layer that is not free.

    Args:
        mark: The layer's own, which in a scan is that of one step.
        held: Runs the layer on its running statistics.
        asked: Runs it as the model asked, and passes each new statistic through its argument,
            `keep(old, new)`.
    """
    _holds.set(_holds.get() + 1)
    output = held()
    if isinstance(mark, Always):
        return output

    def keep(old: Any, new: Any) -> Any:
        return jnp.where(jnp.all(mark), old, new)

    return keep(output, asked(keep))


@contextlib.contextmanager
def expecting_hold(name: str) -> Iterator[None]:
    """Around a frozen layer's own `__call__`, which should end in the framework's."""
    before = _holds.get()
    yield
    if _holds.get() == before:
        warn_unknown(name)


@functools.cache
def held_class(original: Any, holding: Any) -> type:
    """`original` with `holding` just above the framework's BatchNorm, where `super()` finds it."""
    bases: Any = (holding,) if issubclass(holding, original) else (original, holding)

    class Held(*bases):
        unheld = original

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            with expecting_hold(f"a {original.__name__}"):
                return super().__call__(*args, **kwargs)

    return Held


def warn_unknown(name: str) -> None:
    warn(
        f"hold_norms cannot hold {name}: it is frozen and has statistics, but does not run the "
        "BatchNorm of Haiku, Flax or Equinox. Switch it to its running statistics yourself."
    )


def warn_unmarked(name: str) -> None:
    warn(
        f"hold_norms lets the BatchNorm '{name}' update: it is not in the first argument. Put it "
        "there, with its statistics if it has no parameters, or wrap a function that does not "
        "run it."
    )
