"""Marking a model's norm layers for one call, and clearing the marks from what it returns."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

from unifreeze.backends.norms.marks import MARK, Decide
from unifreeze.backends.protocol import plain_keys
from unifreeze.view.leaf import Path

_PARAMETERS = frozenset({"scale", "bias", "offset", "gamma", "beta", MARK})
_HAIKU_AVERAGE = "/~/mean_ema"


def call_holding(
    fn: Callable[[Any], Any], model: Any, decide: Decide, has_parameters: Callable[[Path], bool]
) -> Any:
    """`fn(model)`, in which each BatchNorm does what `decide` says of its keys."""
    linen, haiku, nnx, equinox = map(_active, ("flax.linen", "haiku", "flax.nnx", "equinox"))
    objects = [framework for framework in (nnx, equinox) if framework]
    names: set[str] = set()

    def owner(node: Any) -> Any:
        return next((framework for framework in objects if framework.claims(node)), None)

    def is_layer(node: Any) -> bool:
        if nnx:
            nnx.refuse_state(node)
        return bool(owner(node) or ((linen or haiku) and _may_be_a_norm(node)))

    def mark(path: Any, node: Any) -> Any:
        keys = tuple(map(str, plain_keys(path)))
        if framework := owner(node):
            if framework is nnx:
                stack.callback(nnx.unmark, node)
            return framework.mark(node, keys, decide)
        if not (isinstance(node, Mapping) and is_layer(node)):
            return node
        if not node.keys() <= _PARAMETERS:
            # A layer without parameters takes its mark among its statistics.
            keys = _layer_of_statistics(keys, node)
            if keys is None or has_parameters(keys):
                return node
        names.update(key.rpartition("/")[2] for key in keys[-1:])
        return _like(node, {**node, MARK: decide(keys)})

    def is_marked(node: Any) -> bool:
        return bool(owner(node)) or (isinstance(node, Mapping) and MARK in node)

    def unmark(node: Any) -> Any:
        if framework := owner(node):
            return framework.unmark(node)
        return _like(node, {k: node[k] for k in node if k != MARK}) if is_marked(node) else node

    with contextlib.ExitStack() as stack:
        marked = jax.tree_util.tree_map_with_path(mark, model, is_leaf=is_layer)
        if linen:
            stack.enter_context(linen.intercepting())
        if haiku:
            stack.enter_context(haiku.intercepting(names))
        return jax.tree.map(unmark, fn(marked), is_leaf=is_marked)


def segments(keys: Path) -> Path:
    """`keys` with Haiku's module names taken apart, so that a parent's are a prefix."""
    return tuple(part for key in keys for part in key.split("/") if part != "~")


def _active(framework: str) -> Any:
    name = framework.rpartition(".")[2]
    return importlib.import_module(f"{__package__}.{name}") if framework in sys.modules else None


def _may_be_a_norm(node: Any) -> bool:
    """Whether `node` is a dict of just the parameters or the statistics that norms have."""
    return (
        isinstance(node, Mapping)
        and (node.keys() <= _PARAMETERS or "mean" in node or "average" in node)
        and len(node) > 0
        and not any(isinstance(child, Mapping) for child in node.values())
    )


def _layer_of_statistics(keys: Path, node: Mapping[str, Any]) -> Path | None:
    """Where the parameters would be, if `node` holds the statistics of a BatchNorm."""
    if "batch_stats" in keys and "mean" in node:
        at = keys.index("batch_stats")
        return (*keys[:at], "params", *keys[at + 1 :])
    if keys and keys[-1].endswith(_HAIKU_AVERAGE):
        return (*keys[:-2], "params", keys[-1].removesuffix(_HAIKU_AVERAGE))
    return None


def _like(node: Any, entries: dict[Any, Any]) -> Any:
    return entries if isinstance(node, dict) else type(node)(entries)
