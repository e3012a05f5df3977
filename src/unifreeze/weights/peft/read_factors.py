"""Our factors from those of a PEFT folder. Either side may have fused several layers."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unifreeze.errors import MismatchError
from unifreeze.planning.adapters import Adapter
from unifreeze.spec.syntax import Lora
from unifreeze.weights.pairing.pieces import Pair
from unifreeze.weights.peft.folder import Folder
from unifreeze.weights.peft.layers import Layer, Update, added
from unifreeze.weights.peft.links import Link, link
from unifreeze.weights.peft.tuned import Position, Tuned
from unifreeze.weights.report import listed
from unifreeze.weights.values.devices import placed_like

_ADVICE = "Spec.from_dialect('peft', path, ...) gives the spec that an adapter was made with."

_Shares = dict[tuple[int, Position], dict[int, Update]]
"""For each of our matrices, what PEFT has for it, by the first of the outputs that it changes."""


def read_factors(folder: Folder, ours: Tuned, pairs: Sequence[Pair]) -> dict[int, dict[str, Any]]:
    """For each adapted part, the new factors by their names."""
    shares = _shares(folder, ours, pairs)
    found, problems = {}, defaultdict(list)
    for i, adapters in ours.adapters.items():
        old = ours.pairs[i].trained
        new = {x: np.zeros(old[x].shape, old[x].dtype) for y in adapters.each for x in y.names}
        for position, (adapter, inside) in ours.adapted(i).items():
            theirs = [update for _, update in sorted(shares[i, position].items())]
            if isinstance(update := _joined(theirs, adapter), str):
                problems[update].append(ours.text(i, position))
                continue
            for name, values in zip(adapter.names, update[:2], strict=True):
                new[name][inside] = values
        found[i] = {name: placed_like(values, old[name]) for name, values in new.items()}
    if problems:
        sections = [f"{problem}:\n{listed(paths)}" for problem, paths in problems.items()]
        raise MismatchError("\n".join(["the adapter does not fit the halves.", *sections, _ADVICE]))
    return found


def _shares(folder: Folder, ours: Tuned, pairs: Sequence[Pair]) -> _Shares:
    links: dict[int, list[Link]] = {
        x.source.part: [] for x in pairs if x.source.part in folder.updates
    }
    for conversion in ours.conversions(pairs, folder.parts, set(links)):
        if ours.has_adapter(conversion.target):
            j = conversion.source.part
            links[j].append(link(folder.updates[j][0], conversion, folder.parts, ours))
    if extra := [folder.updates[j][0].name for j, found in links.items() if not found]:
        raise MismatchError(
            f"PEFT adapts these, and the halves have no adapter there:\n{listed(extra)}\n{_ADVICE}"
        )
    shares: _Shares = defaultdict(dict)
    adapted = functools.cache(ours.adapted)
    for j, found in links.items():
        found.sort(key=lambda x: x.their_outputs[0])
        ranks = [adapted(x.part)[x.position][0].rank for x in found]
        for own, update in zip(found, _split(*folder.updates[j], found, ranks), strict=True):
            sizes = ours.adapters[own.part].matrix.sizes(ours.parts[own.part].shape)
            share, first = own.to_ours(update, sizes), int(own.our_outputs.min())
            if not shares[own.part, own.position].setdefault(first, share).equals(share):
                raise MismatchError(
                    f"'{ours.parts[own.part]}' is tied, and PEFT has a different adapter for each "
                    "of its uses. Untie it in the model."
                )
    return shares


def _split(
    layer: Layer, update: Update, links: Sequence[Link], ranks: Sequence[int]
) -> Iterator[Update]:
    """The update for each part of a layer. They share `a`, unless each has ranks of its own."""
    if np.delete(update.b, np.concatenate([x.their_outputs for x in links]), 1).any():
        raise MismatchError(
            f"PEFT adapts all of '{layer.name}', and the halves only some of the layers that "
            "rename cuts it into. Give them all an adapter of its rank and alpha."
        )
    stops = np.cumsum(ranks)
    blocks = [slice(stop - rank, stop) for rank, stop in zip(ranks, stops, strict=True)]
    is_in_blocks = stops[-1] == update.rank and not any(
        np.delete(update.b[:, x.their_outputs], block, 0).any()
        for x, block in zip(links, blocks, strict=True)
    )
    for block in blocks:
        yield update._replace(a=update.a[:, block], b=update.b[block]) if is_in_blocks else update


def _joined(theirs: Sequence[Update], adapter: Adapter) -> Update | str:
    """The values of `adapter` that give the sum of these updates, or else what is wrong."""
    if not theirs:
        return "These have an adapter, and PEFT has none for them"
    first, found = theirs[0], added(theirs)
    if all(x.scale == first.scale and np.array_equal(x.a, first.a) for x in theirs):
        shared = first._replace(b=functools.reduce(np.add, (x.b for x in theirs)))
        found = found if found.rank == adapter.rank else shared
    if found.rank == adapter.rank and math.isclose(found.scale, adapter.scale, rel_tol=1e-6):
        return found
    ours, fitting = Lora(adapter.rank, adapter.alpha), Lora(found.rank, found.alpha)
    return f"These have '{ours}', and PEFT's factors need '{fitting}'"
