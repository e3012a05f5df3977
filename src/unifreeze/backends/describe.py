"""From the leaves that a walk found to the view: addresses, natures and frameworks."""

import functools
import re
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze.backends.protocol import Backend, Keys
from unifreeze.backends.registry import PYTREE, frameworks, traits
from unifreeze.backends.walk import Found, Walk
from unifreeze.errors import SpecError, warn
from unifreeze.view.leaf import Leaf, LeafType, Path, dotted
from unifreeze.view.stacks import NORM_LAYER
from unifreeze.view.view import View

STATE_COLLECTIONS = frozenset(
    {"batch_stats", "state", "cache", "intermediates", "perturbations", "losses", "params_axes"}
    | {"moving_stats", "spectral_stats", "model_state", "opt_state", "step", "rngs", "BatchStat"}
)
_STATE_NAMES = ("running_", "num_batches_tracked", "moving_mean", "moving_var")
_SEPARATORS = re.compile(r"[./]")


def describe(walk: Walk, plain_backend: Backend | None) -> View:
    addresses = _Addresses(walk)
    guessed = _guess_frameworks(walk.found) if plain_backend is None else {}
    leaves = []
    for found in walk.found:
        backend = found.backend or plain_backend or guessed[found.keys[:-2]]
        address, collection = addresses.of(found.keys)
        filtered = traits(backend).filters_leaves
        shape, dtype, leaf_type = _classify(found.value, filtered, address)
        if (
            leaf_type is LeafType.SETTING
            and address
            and not filtered
            and _hides_arrays(found.value)
        ):
            warn(
                f"'{dotted(address)}' holds arrays, but its class {type(found.value).__name__} is "
                "no pytree, so they cannot train. Register it as a pytree, or see register_backend."
            )
        sibling = address[collection - 1] if collection else None
        name = address[-1] if address else ""
        state = found.state or sibling in STATE_COLLECTIONS or name.startswith(_STATE_NAMES)
        home = ()
        if state and leaf_type is not LeafType.SETTING:
            leaf_type, home = LeafType.STATE, addresses.home(found.keys, address, collection)
        elif collection and leaf_type is LeafType.PARAMETER:
            leaf_type = LeafType.EXTRA
        leaves.append(
            Leaf(
                address,
                tuple(map(str, found.keys)),
                shape,
                dtype,
                leaf_type,
                backend.name,
                found.kind,
                collection,
                home,
                addresses.aliases(found.keys),
                backend.bare_is_first,
            )
        )
    return View(_with_bare_statistics(leaves))


class _Addresses:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        # Containers that hold `params` and its siblings. A `params` inside one is just a name.
        holders = {
            found.keys[:depth]
            for found in walk.found
            if "params" in found.keys[: found.plain]
            and (depth := found.keys.index("params")) < len(found.keys) - 1
        }
        self._holders = {h for h in holders if not any(h[:i] in holders for i in range(len(h)))}
        self._depths = sorted({len(holder) for holder in self._holders})
        self._tied: dict[Keys, list[Keys]] = defaultdict(list)
        for alias, holder in walk.ties.items():
            self._tied[holder].append(alias)

    def of(self, keys: Keys) -> tuple[Path, int]:
        """The address, and how much of it leads to a sibling of `params`."""
        for depth in self._depths:
            if depth < len(keys) and keys[:depth] in self._holders:
                if keys[depth] == "params":
                    return _split(keys[:depth] + keys[depth + 1 :]), 0
                return _split(keys), len(_split(keys[:depth])) + 1
        return _split(keys), 0

    def home(self, keys: Keys, address: Path, collection: int) -> Path:
        for depth in range(len(keys) + 1) if self._walk.homes else ():
            anchor = self._walk.anchors.get(self._walk.homes.get(keys[:depth]))
            if anchor is not None:
                return self.of(anchor + keys[depth:])[0]
        return address[: collection - 1] + address[collection:] if collection else address

    def aliases(self, keys: Keys) -> tuple[Path, ...]:
        if not self._tied:
            return ()
        return tuple(
            self.of(alias + keys[depth:])[0]
            for depth in range(len(keys) + 1)
            for alias in self._tied.get(keys[:depth], ())
        )


def _split(keys: Keys) -> Path:
    return sum(map(_segments, keys), ())


@functools.lru_cache(maxsize=2**16, typed=True)
def _segments(key: Any) -> Path:
    if isinstance(key, tuple):
        return _split(key)
    return tuple(part.removeprefix("~") for part in _SEPARATORS.split(str(key)) if part != "~")


def _classify(value: Any, filtered: bool, address: Path) -> tuple[tuple[int, ...], Any, LeafType]:
    dtype = getattr(value, "dtype", None)
    if dtype is not None and isinstance(shape := getattr(value, "shape", None), tuple):
        if not _is_dtype(dtype):
            raise SpecError(
                f"'{dotted(address)}' is no JAX or NumPy array, but of class "
                f"{type(value).__name__}. Pass the array that it holds, or see register_backend."
            )
        return tuple(shape), dtype, _dtype_nature(dtype, filtered)
    if isinstance(value, (bool, int, float, complex)) and not filtered:
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(type(value)))
        return (), dtype, _dtype_nature(dtype, filtered)
    return (), None, LeafType.SETTING


def _is_dtype(dtype: Any) -> bool:
    """Keras names a dtype by a string, and PyTorch by a class that NumPy does not know."""
    return isinstance(dtype, (np.dtype, type)) or hasattr(dtype, "type")


def _hides_arrays(value: Any) -> bool:
    held = [] if isinstance(value, type) else list(getattr(value, "__dict__", {}).values())
    held += [x for part in held if type(part) is dict for x in part.values()]
    held += [x for part in held if type(part) in (list, tuple) for x in part]
    return any(isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact) for x in held)


@functools.cache
def _dtype_nature(dtype: Any, filtered: bool) -> LeafType:
    if jnp.issubdtype(dtype, jnp.inexact):
        return LeafType.PARAMETER
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return LeafType.SETTING if filtered else LeafType.FIXED
    is_text = isinstance(dtype, np.dtype) and dtype.kind in "OSU"
    return LeafType.SETTING if is_text else LeafType.FIXED


def _guess_frameworks(found: list[Found]) -> dict[Keys, Backend]:
    """The framework of each dict of layers, from the names in it."""
    groups: dict[Keys, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    plain = [leaf.keys for leaf in found if leaf.backend is None]
    for model, layer in {(keys[:-2], keys[-2:-1]) for keys in plain}:
        groups[model][0].update(map(str, layer))
    for model, name in {(keys[:-2], keys[-1:]) for keys in plain}:
        groups[model][1].update(_split(name)[-1:])
    known = frameworks()
    return {
        keys: next((backend for backend in known if backend.recognises(*names)), PYTREE)
        for keys, names in groups.items()
    }


def _with_bare_statistics(leaves: list[Leaf]) -> tuple[Leaf, ...]:
    """Mark statistics as state where nothing else does: in a pure NNX state, or in a tuple."""
    marked = {x.address[:-1] for x in leaves if x.address[-1:] in (("var",), ("hidden",))}
    names: dict[Path, set[str]] = defaultdict(set)
    for leaf in leaves if marked else ():
        if leaf.address and leaf.address[:-1] in marked:
            names[leaf.address[:-1]].add(leaf.address[-1])
    state = {(*layer, name) for layer, own in names.items() for name in _statistics(layer, own)}
    return tuple(
        leaf._replace(type=LeafType.STATE, home=leaf.address)
        if state and leaf.can_train and leaf.address in state
        else leaf
        for leaf in leaves
    )


def _statistics(layer: Path, names: set[str]) -> set[str]:
    if names == {"average", "hidden", "counter"}:  # Haiku's moving average
        return names
    is_norm = "scale" in names or any(map(NORM_LAYER.search, layer[-1:]))
    return {"mean", "var"} if is_norm and names >= {"mean", "var"} else set()
