"""From what a walk found to the view: each leaf's address, type and framework."""

import functools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze.backends.protocol import Backend, Keys
from unifreeze.backends.quantised import mark_quantised
from unifreeze.backends.registry import PYTREE, all_backends, backend_named, statistic_finder
from unifreeze.backends.state_names import guess_state
from unifreeze.backends.walk import Visit, Walk
from unifreeze.errors import SpecError, warn
from unifreeze.view.leaf import EntryInfo, Leaf, LeafType, Order, Part, Use
from unifreeze.view.paths import Path, spelt, split_keys
from unifreeze.view.view import View

_STATE_COLLECTIONS = frozenset(
    {"batch_stats", "state", "cache", "intermediates", "perturbations", "losses", "params_axes"}
    | {"moving_stats", "spectral_stats", "model_state", "opt_state", "step", "rngs", "BatchStat"}
)
_NO_INFO = EntryInfo()


def describe(walk: Walk, plain_backend: Backend | None) -> View:
    """`plain_backend` is the framework of plain dicts, or `None` to guess it."""
    addresses = _Addresses(walk)
    places = [addresses.of(visit.keys) for visit in walk.leaves]
    state_by_name = guess_state(
        (address, shape if isinstance(shape := getattr(visit.value, "shape", ()), tuple) else ())
        for visit, (address, _) in zip(walk.leaves, places, strict=True)
    )
    guesses = _guess_backends(walk.leaves) if plain_backend is None else {}
    finder_of = functools.cache(lambda name: statistic_finder(backend_named(name)))
    leaves = []
    for visit, (address, collection) in zip(walk.leaves, places, strict=True):
        backend = visit.backend or plain_backend or guesses[visit.keys[:-2]]
        info = walk.info.get(visit.keys, _NO_INFO)
        shape, dtype, leaf_type = _classify(visit.value, backend.numbers_are_settings, address)
        in_state = collection and address[collection - 1] in _STATE_COLLECTIONS
        is_state = visit.state or in_state
        named_state = not is_state and info.trains is None and address in state_by_name
        trains_if_named = named_state and leaf_type is LeafType.PARAMETER and not visit.fixed
        home = ()
        if (is_state or named_state) and leaf_type is not LeafType.SETTING:
            leaf_type = LeafType.STATE
            home, momentum = addresses.home(visit.keys)
            info = info._replace(momentum=momentum)
        elif leaf_type is LeafType.PARAMETER and info.trains is False:
            leaf_type = LeafType.FIXED
        elif leaf_type is LeafType.PARAMETER and visit.fixed:
            leaf_type = LeafType.WRAPPED
        elif leaf_type is LeafType.PARAMETER and collection:
            leaf_type = LeafType.EXTRA
        if len(info.axes) > len(shape):  # A mask, or a weight that was replaced by a smaller one.
            info = info._replace(axes=())
        leaf = Leaf(
            address=address,
            keys=tuple(map(str, visit.keys)),
            shape=shape,
            dtype=dtype,
            type=leaf_type,
            backend=backend.name,
            guessed=not (visit.backend or plain_backend),
            order=_order(info, backend),
            kind=visit.kind,
            info=info,
            statistic=finder_of(backend.name)(home or address),
            collection=collection,
            home=home,
            aliases=addresses.aliases(visit.keys),
            other_uses=tuple(
                Use(addresses.of(x.keys)[0], x.kind, walk.info.get(x.keys, _NO_INFO).axes)
                for x in walk.tied_entries.get(visit.keys, ())
            ),
            bare_is_first=backend.bare_is_first,
            trains_if_named=trains_if_named,
            parts=addresses.parts(visit.keys[:-1]),
        )
        leaves.append(leaf)
    return View(mark_quantised(leaves))


def _order(info: EntryInfo, backend: Backend) -> Order | None:
    if not info.axes or (info.transposed and backend.layout):
        return backend.layout
    return "out_in" if info.axes[0] == "out" else "in_out"


class _Addresses:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        # Containers that hold `params` and its siblings. A `params` inside one is just a name.
        holders = {
            leaf.keys[:depth]
            for leaf in walk.leaves
            if "params" in leaf.keys[: leaf.plain]
            and (depth := leaf.keys.index("params")) < len(leaf.keys) - 1
        }
        self._holders = {h for h in holders if not any(h[:i] in holders for i in range(len(h)))}
        self._depths = sorted({len(holder) for holder in self._holders})
        self._tied: dict[Keys, list[Keys]] = defaultdict(list)
        for alias, holder in walk.ties.items():
            self._tied[holder].append(alias)
        self._parts: dict[Keys, Part] = {
            keys: info.part for keys, info in walk.info.items() if info.part
        }

    def of(self, keys: Keys) -> tuple[Path, int]:
        """The address, and how much of it leads to a sibling of `params`."""
        for depth in self._depths:
            if depth < len(keys) and keys[:depth] in self._holders:
                if keys[depth] == "params":
                    return split_keys(keys[:depth] + keys[depth + 1 :]), 0
                return split_keys(keys), len(split_keys(keys[:depth])) + 1
        return split_keys(keys), 0

    def home(self, keys: Keys) -> tuple[Path, float | None]:
        """For state: the address that it would have in its layer, and that layer's momentum."""
        walk = self._walk
        for depth in range(len(keys) + 1) if walk.homes else ():
            if (anchor := walk.anchors.get(walk.homes.get(keys[:depth]))) is not None:
                keys = anchor + keys[depth:]
                home = self.of(keys)[0]
                break
        else:
            address, collection = self.of(keys)
            home = address[: collection - 1] + address[collection:] if collection else address
        above = (walk.info.get(keys[:n], _NO_INFO).momentum for n in range(len(keys), -1, -1))
        return home, next((momentum for momentum in above if momentum is not None), None)

    def parts(self, keys: Keys) -> tuple[tuple[int, Part], ...]:
        """The modules at and above `keys` that are typed as parts, by their addresses' lengths."""
        if not self._parts:
            return ()
        above = (keys[:depth] for depth in range(len(keys) + 1))
        return tuple((len(self.of(x)[0]), self._parts[x]) for x in above if x in self._parts)

    def aliases(self, keys: Keys) -> tuple[Path, ...]:
        if not self._tied:
            return ()
        return tuple(
            self.of(alias + keys[depth:])[0]
            for depth in range(len(keys) + 1)
            for alias in self._tied.get(keys[:depth], ())
        )


def _classify(
    value: Any, numbers_are_settings: bool, address: Path
) -> tuple[tuple[int, ...], Any, LeafType]:
    dtype = getattr(value, "dtype", None)
    if dtype is not None and isinstance(shape := getattr(value, "shape", None), tuple):
        if not _is_dtype(dtype):
            raise SpecError(
                f"'{spelt(address)}' is no JAX or NumPy array, but of class "
                f"{type(value).__name__}. Pass the array that it holds, or see register_backend."
            )
        return tuple(shape), dtype, _type_of_dtype(dtype, numbers_are_settings)
    if isinstance(value, (bool, int, float, complex)) and not numbers_are_settings:
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(type(value)))
        return (), dtype, _type_of_dtype(dtype, numbers_are_settings)
    if address and not numbers_are_settings and _hides_arrays(value):
        warn(
            f"'{spelt(address)}' holds arrays, but its class {type(value).__name__} is "
            "no pytree, so they cannot train. Register it as a pytree, or see register_backend."
        )
    return (), None, LeafType.SETTING


def _is_dtype(dtype: Any) -> bool:
    """Some libraries name a dtype by a string, or by a class that NumPy does not know."""
    return isinstance(dtype, (np.dtype, type)) or hasattr(dtype, "type")


def _hides_arrays(value: Any) -> bool:
    held = [] if isinstance(value, type) else list(getattr(value, "__dict__", {}).values())
    held += [x for part in held if type(part) is dict for x in part.values()]
    held += [x for part in held if type(part) in (list, tuple) for x in part]
    return any(isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact) for x in held)


@functools.cache
def _type_of_dtype(dtype: Any, numbers_are_settings: bool) -> LeafType:
    if jnp.issubdtype(dtype, jnp.inexact):
        return LeafType.PARAMETER
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return LeafType.SETTING if numbers_are_settings else LeafType.FIXED
    is_text = isinstance(dtype, np.dtype) and dtype.kind in "OSU"
    return LeafType.SETTING if is_text else LeafType.FIXED


def _guess_backends(leaves: list[Visit]) -> dict[Keys, Backend]:
    """The framework of each dict of layers, from the names in it."""
    groups: dict[Keys, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    plain = [leaf.keys for leaf in leaves if leaf.backend is None]
    for model, layer in {(keys[:-2], keys[-2:-1]) for keys in plain}:
        groups[model][0].update(map(str, layer))
    for model, name in {(keys[:-2], keys[-1:]) for keys in plain}:
        groups[model][1].update(split_keys(name)[-1:])
    known = all_backends()
    return {
        keys: next((backend for backend in known if backend.recognises_dict(*names)), PYTREE)
        for keys, names in groups.items()
    }
