"""Copying one model's weights into another."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from unifreeze.backends.flat import Params
from unifreeze.errors import MismatchError, SpecError
from unifreeze.regions.grid import minus
from unifreeze.regions.intervals import Layer
from unifreeze.regions.region import Region
from unifreeze.weights.align import ArrayOrLayer, Pair, align
from unifreeze.weights.conversions import find_conversions
from unifreeze.weights.copy import fill
from unifreeze.weights.files import read_checkpoint, saved_spec
from unifreeze.weights.model import Model, ModelArray
from unifreeze.weights.options import Declared
from unifreeze.weights.rename import Renames
from unifreeze.weights.report import TransferReport, listed, ordered
from unifreeze.weights.select import Selectors, choose, choose_layouts


def transfer(
    source: Any,
    target: Params,
    *,
    reset: Selectors | None = None,
    rename: Renames | None = None,
    grow: Selectors | None = None,
    layouts: Mapping[str, Declared] | None = None,
    backend: str | None = None,
    source_backend: str | None = None,
) -> tuple[Params, TransferReport]:
    """`target` with the weights of `source`, and a report of what went where.

    Use it to load pretrained weights, from a file or from another framework. Every array of the
    target must be filled or named in `reset`, or an error lists those that are not.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> pretrained = {"body.weight": jnp.zeros((4, 4)), "head.weight": jnp.zeros((1000, 4))}
        >>> params, report = unifreeze.transfer(pretrained, params, reset="@head")
        >>> report.copied, report.reset
        (('body.weight',), ('head.weight',))

    Args:
        source: A model of any framework, a train state, or the path of a checkpoint.
        target: A model or a train state. Shapes will do where its own values are not needed.
        reset: Selectors for what keeps the target's own values.
        rename: Source paths to target paths, with `*` and `**` on both sides.
        grow: Selectors for arrays that may be larger than the source's, which fills their start.
        layouts: Selectors to how their weights are stored, where an error asks for it.
        backend: The framework of the target's plain dicts, in place of a guess.
        source_backend: The same for the source.

    Returns:
        `(model, report)`. The model is new, has the target's type, dtypes and sharding, and shares
        no memory with the source.
    """
    if isinstance(source, (str, os.PathLike)):
        if saved_spec(source) is not None:
            raise SpecError(f"{source} holds only what was trained: use restore(path, base)")
        source = read_checkpoint(source)
    ours, theirs = Model(source, source_backend, "source"), Model(target, backend, "target")
    parts = theirs.parts
    kept = theirs.by_part(choose(theirs.outline, reset, "reset"))
    growing = theirs.by_part(choose(theirs.outline, grow, "grow"))
    declared = theirs.by_part(choose_layouts(theirs.outline, layouts))
    if cut := [str(parts[j]) for j, region in growing.items() if not region.whole]:
        raise SpecError(f"grow takes whole arrays, not a slice of '{cut[0]}'")

    def is_wanted(end: ArrayOrLayer) -> bool:
        part, own = parts[end.part], kept.get(end.part)
        is_reset = own and not minus(Region.of_layer(part.shape, end.layer), [own])
        return part.purpose != "transient" and not is_reset

    # Random state and caches stay the target's own, and are copied only if it has none.
    empty = {j for j, x in enumerate(parts) if x.purpose == "transient" and not theirs.has_value(j)}

    pairs = align(ours.parts, parts, rename)
    unused = ordered(end.text(ours.parts) for end in spare(ours.parts, [p.source for p in pairs]))
    borrowed = [p for p in pairs if p.target.part in empty and _is_alike(p, ours.parts, parts)]
    empty -= {pair.target.part for pair in borrowed}
    pairs = [pair for pair in pairs if is_wanted(pair.target)] + borrowed
    conversions, problems = find_conversions(pairs, ours.parts, parts, declared, growing)
    grown = {x.target.part for x in conversions if x.grows}
    sections = misfits(problems)
    if unfilled := list(filter(is_wanted, unpaired(parts, [pair.target for pair in pairs]))):
        sections.append(_unfilled(unfilled, theirs, unused))
    if blank := [str(parts[j]) for j in {*kept, *grown, *empty} if not theirs.has_value(j)]:
        sections.append(
            "These keep values of their own, but the target has only their shapes. Pass an "
            f"initialised target:\n{listed(blank)}"
        )
    if sections:
        raise MismatchError("\n\n".join(["the source does not fit the target.", *sections]))
    report = TransferReport(
        ordered(str(parts[x.target.part]) for x in conversions if x.target.part not in grown),
        ordered(str(parts[j]) for j in grown),
        ordered(str(parts[j]) for j in kept),
        unused,
    )
    return theirs.rebuild(fill(ours.arrays, theirs, conversions, kept)), report


def misfits(problems: Mapping[str, list[str]]) -> list[str]:
    return [
        f"{problem[0].upper()}{problem[1:]}:\n{listed(paths)}"
        for problem, paths in problems.items()
    ]


def unpaired(parts: Sequence[ModelArray], ends: Iterable[ArrayOrLayer]) -> list[ArrayOrLayer]:
    """The arrays, and the layers of stacks, that are not among `ends`."""
    taken: dict[int, set[ArrayOrLayer]] = defaultdict(set)
    for end in ends:
        taken[end.part].add(end)
    missing = []
    for i, part in enumerate(parts):
        if i not in taken:
            missing.append(ArrayOrLayer(i))
        elif one := next(iter(taken[i])).layer:
            layers = (ArrayOrLayer(i, Layer(one.axis, k)) for k in range(part.shape[one.axis]))
            missing += [end for end in layers if end not in taken[i]]
    return missing


def spare(parts: Sequence[ModelArray], used: Sequence[ArrayOrLayer]) -> list[ArrayOrLayer]:
    """What is not `used`, apart from the bookkeeping of statistics that are."""
    crossed = {parts[end.part].layer for end in used if parts[end.part].statistic}
    return [
        end
        for end in unpaired(parts, used)
        if (part := parts[end.part]).purpose != "transient"
        and not (part.statistic and not part.statistic.usable and part.layer in crossed)
    ]


def _is_alike(pair: Pair, source: Sequence[ModelArray], target: Sequence[ModelArray]) -> bool:
    a, b = source[pair.source.part], target[pair.target.part]
    # A file holds a PRNG key as its raw words.
    raw_key = b.dtype.startswith("key") and (a.dtype, a.shape[:-1]) == ("uint32", b.shape)
    whole = not (pair.source.layer or pair.target.layer)
    return whole and (raw_key or (a.dtype, a.shape) == (b.dtype, b.shape))


def _unfilled(ends: Sequence[ArrayOrLayer], target: Model, unused: Sequence[str]) -> str:
    text = (
        "Nothing in the source fills these. Name them in reset= to keep the target's own values, "
        f"or fill them with rename=:\n{listed(end.text(target.parts) for end in ends)}"
    )
    return f"{text}\nThe source has these to spare:\n{listed(unused)}" if unused else text
