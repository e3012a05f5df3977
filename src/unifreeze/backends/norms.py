"""What the backends share for making BatchNorm layers use their running statistics.

Each layer gets a mark that travels with its parameters. So it is found again in any scan, and a
function that was traced with other marks, or with none, is traced anew.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from unifreeze.backends.protocol import Keys, NormLayers
from unifreeze.errors import warn

MARK = "unifreeze_held"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Always:
    """The mark of a layer, or of a whole stack, that is held or is not. It has no leaves."""

    held: bool


Mark = Any
"""An `Always`, or booleans shaped like the layer's parameters: true where they are frozen."""

_PARAMETERS = frozenset({"scale", "bias", "offset", "gamma", "beta", MARK})

_holds = contextvars.ContextVar("holds", default=0)


def mark_for(keys: Keys, layers: NormLayers) -> Mark:
    held = layers.held(keys)
    return Always(held) if isinstance(held, bool) else held


def mark_dict(node: Any, keys: Keys, layers: NormLayers, owner: Keys | None) -> Any:
    """`node` with a mark, if it is a dict of a norm's parameters, and otherwise `None`.

    A layer without parameters takes its mark among its statistics. If `node` may be those,
    `owner` is where its parameters would be.
    """
    if not (isinstance(node, Mapping) and node) or any(
        isinstance(x, Mapping) for x in node.values()
    ):
        return None
    if not node.keys() <= _PARAMETERS:
        if owner is None or layers.has_parameters(owner):
            return None
        keys = owner
    return _like(node, {**node, MARK: mark_for(keys, layers)})


def is_marked_dict(node: Any) -> bool:
    return isinstance(node, Mapping) and MARK in node


def unmark_dict(node: Any) -> Any:
    return _like(node, {k: node[k] for k in node if k != MARK}) if is_marked_dict(node) else None


def _like(node: Any, entries: dict[Any, Any]) -> Any:
    return entries if isinstance(node, dict) else type(node)(entries)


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
        f"hold_norms cannot hold {name}: it is frozen and has statistics, but does not run its "
        "framework's BatchNorm. Switch it to its running statistics yourself."
    )


def warn_unmarked(name: str) -> None:
    warn(
        f"hold_norms lets the BatchNorm '{name}' update: it is not in the first argument. Put it "
        "there, with its statistics if it has no parameters, or wrap a function that does not "
        "run it."
    )
