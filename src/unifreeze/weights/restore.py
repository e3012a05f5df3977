"""Putting what `save` wrote back onto its base."""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from unifreeze.backends.flat import Params
from unifreeze.backends.protocol import ForeignArray
from unifreeze.errors import MismatchError, SpecError, warn
from unifreeze.weights.deltas import Delta
from unifreeze.weights.eight_bits import NO_DIGESTS, carried_digests
from unifreeze.weights.halves import ModelOrHalves, with_slice_of
from unifreeze.weights.manifest import touched
from unifreeze.weights.model import Model
from unifreeze.weights.options import Declared
from unifreeze.weights.rename import Renames
from unifreeze.weights.report import listed
from unifreeze.weights.resume import restored_factors
from unifreeze.weights.select import Selectors, choose
from unifreeze.weights.values.progress import progress
from unifreeze.weights.values.sliced import mask_of
from unifreeze.weights.values.tiles import LazyArray

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_ONLY_DIGESTS = (
    "Matrices in 8 bits are known only by the digests that they had before. Those also differ if "
    "the file's model fuses, transposes or stacks them otherwise, or trained other rows of them. "
)


def restore(
    path: Paths,
    base: Params,
    *,
    rename: Renames | None = None,
    layouts: Mapping[str, Declared] | None = None,
    backend: str | None = None,
    may_differ: Selectors | None = None,
) -> Params:
    """`base` with what `save` wrote put in.

    Use it to get a fine-tuned model back, in the same framework or in another. The frozen weights
    of `base` must be those that the file was saved with.

    Examples:
        >>> import jax.numpy as jnp, tempfile, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> tuned = params | {"head": {"kernel": jnp.full((4, 2), 7.0)}}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     unifreeze.save(f"{folder}/tuned.safetensors", tuned, "train @head")
        ...     restored = unifreeze.restore(f"{folder}/tuned.safetensors", params)
        >>> print(restored["head"]["kernel"][0])
        [7. 7.]

    Args:
        path: A file that `save` wrote, or a list of such files that train different parts.
        base: The model that the fine-tuning started from, or its halves as `(trainable, frozen)`.
            Adapters are merged into a model. Halves get their factors, and must have the same ones.
        rename: As in `transfer`, with the file as the source.
        layouts: As in `transfer`.
        backend: The framework of plain dicts, in place of a guess.
        may_differ: Selectors on the base, for frozen weights that need not be those that the file
            was saved with. `"**"` accepts any base. The result has the base's.

    Returns:
        A new model of the base's type, or new halves. It has copies of the frozen weights, so a
        step may donate it.
    """
    model = ModelOrHalves(base, backend, "base")
    deltas = _opened(path, model, rename, layouts)
    factors = restored_factors(deltas, model) if model.halves else {}
    _refuse_changes_in_eight_bits(deltas, model)
    _require_same_base(deltas, model, may_differ)
    changed = _applied(deltas, model, merges=not model.halves)
    _warn_of_rounding(deltas)
    values = {
        j: _copied(model.pairs.get(j, value))
        for j, value in enumerate(model.values)
        if (j not in changed or j in model.rounded)
        and (j in model.pairs or isinstance(value, jax.Array))
    }
    with progress("restoring", sum(array.nbytes for array in changed.values())) as advance:
        for j, array in changed.items():
            if j in model.rounded:
                values[j] = with_slice_of(array, values[j])
                advance(array.nbytes)
            else:
                values[j] = model.placed(j, array, model.parts[j].layer_axis, advance)
    for j, own in factors.items():
        values[j] = values[j]._replace(trained={**values[j].trained, **own})
    return model.rebuild(values)


def _copied(tree: Any) -> Any:
    def copy(x: Any) -> Any:
        return jax.device_put(x, may_alias=False) if isinstance(x, jax.Array) else x

    return jax.tree.map(copy, tree)


def restored_arrays(
    paths: Paths,
    base: Model,
    rename: Renames | None,
    layouts: Mapping[str, Declared] | None,
    may_differ: Selectors | None,
    is_backwards: bool = False,
) -> dict[int, LazyArray]:
    """The new values of each part of `base` that the files change, once all checks have passed.

    If it `is_backwards`, the base is a checkpoint that `rename` loaded into the saved model.
    """
    deltas = _opened(paths, base, rename, layouts, is_backwards)
    _require_same_base(deltas, base, may_differ)
    changed = _applied(deltas, base, merges=True)
    if not is_backwards:  # An export has the dtypes of its base on purpose.
        _warn_of_rounding(deltas)
    return changed


def _opened(
    paths: Paths,
    base: Model,
    rename: Renames | None,
    layouts: Mapping[str, Declared] | None,
    is_backwards: bool = False,
) -> list[Delta]:
    files = [Path(paths)] if isinstance(paths, (str, os.PathLike)) else list(map(Path, paths))
    if not files:
        raise SpecError("restore needs a file that save wrote, and got an empty list")
    deltas = [Delta(file, base, rename, layouts, is_backwards) for file in files]
    _refuse_overlaps(_changers(deltas, base), base)
    return deltas


def _changers(deltas: Sequence[Delta], base: Model) -> dict[int, list[Delta]]:
    """For each part of the base, the files that set or adapt some of it."""
    found = defaultdict(list)
    for delta in deltas:
        for j in delta.changes | delta.adapts:
            found[j].append(delta)
    return {j: _compatible(j, own, base) for j, own in found.items()}


def _require_same_base(deltas: Sequence[Delta], base: Model, may_differ: Selectors | None) -> None:
    excused = base.by_part(choose(base.outline, may_differ, "may_differ", "the base"))
    for delta in deltas:
        records = delta.pairing.records
        total = sum(x.part.nbytes for x in records if any(x.digests))
        with progress("checking the base", total) as advance:
            differing = delta.pairing.differing(excused, advance)
        if not differing:
            continue
        rounded = delta.pairing.rounded.values()
        advice = (
            "To take this base's values instead, name them in may_differ=, or say "
            f"may_differ='**'.\n{listed(differing)}"
        )
        if not all(map(carried_digests, rounded)):
            raise MismatchError(
                f"these frozen weights cannot be checked against {delta.file}. "
                f"{NO_DIGESTS} {advice}"
            )
        verb, doubt = ("seems to have been", _ONLY_DIGESTS) if rounded else ("was", "")
        raise MismatchError(
            f"{delta.file} {verb} saved on another base: these frozen weights differ. Pass the "
            f"model that the fine-tuning started from. {doubt}{advice}"
        )


def _refuse_changes_in_eight_bits(deltas: Sequence[Delta], base: ModelOrHalves) -> None:
    def is_beyond_what_trains(delta: Delta, j: int) -> bool:
        pair, part, mask = base.pairs[j], base.parts[j], delta.mask(j)
        adapters = pair.rest.adapters if pair.is_adapted else None
        trained = mask_of(touched(pair.without_adapters().region, adapters), part.shape)
        return any(np.any(mask.read(x) & ~trained.read(x)) for x in mask.layers(part.layer_axis))

    for delta in deltas:
        own = [j for j in delta.changes if j in base.rounded and is_beyond_what_trains(delta, j)]
        if own:
            raise MismatchError(
                f"{delta.file} has tuned values for these, which the halves hold frozen in 8 bits. "
                "Give partition a spec that trains them too, or restore onto the model and "
                f"partition the result:\n{listed(str(base.parts[j]) for j in own)}"
            )


def _applied(deltas: Sequence[Delta], base: Model, merges: bool) -> dict[int, LazyArray]:
    """The new values of each part that changes. Adapters count only if it `merges` them."""
    changed = {}
    for j, found in _changers(deltas, base).items():
        for delta in found:
            if j in delta.changes:
                changed[j] = delta.applied(j, changed.get(j) or base.arrays.get(j))
            if merges and j in delta.adapts:
                changed[j] = delta.merged(j, changed.get(j) or base.arrays.get(j))
    foreign = (j for j, value in enumerate(base.values) if isinstance(value, ForeignArray))
    if blank := [str(base.parts[j]) for j in foreign if not (j in changed or base.has_value(j))]:
        raise MismatchError(
            f"{deltas[0].file} does not hold these, and the base has only their shapes. Pass an "
            f"initialised base:\n{listed(blank)}"
        )
    return changed


def _warn_of_rounding(deltas: Sequence[Delta]) -> None:
    if rounded := [path for delta in deltas for path in delta.rounded()]:
        warn(
            "these were saved more precisely than the base holds them, and are rounded to its "
            f"dtype. To keep them exact, cast only what is frozen:\n{listed(rounded)}"
        )


def _compatible(j: int, deltas: list[Delta], base: Model) -> list[Delta]:
    """Every file holds all state. Of that, only what differs from the base's is a change."""
    if len(deltas) == 1 or base.parts[j].purpose != "state":
        return deltas
    own = base.arrays.get(j)
    by_value = {delta.applied(j, own).read().tobytes(): delta for delta in deltas}
    if len(by_value) > 1 and base.has_value(j):
        by_value.pop(own.read().tobytes(), None)
    return list(by_value.values())


def _refuse_overlaps(changers: Mapping[int, list[Delta]], base: Model) -> None:
    overlaps: dict[tuple[Path, Path], list[str]] = {}
    for j, deltas in changers.items():
        part = base.parts[j]
        for first, second in itertools.combinations(deltas, 2):
            if part.purpose == "state" or _meet(first.mask(j), second.mask(j), part.layer_axis):
                overlaps.setdefault((first.file, second.file), []).append(str(part))
    if overlaps:
        raise MismatchError(
            "\n\n".join(
                f"{first} and {second} both change these, so they cannot both be applied:\n"
                f"{listed(paths)}"
                for (first, second), paths in overlaps.items()
            )
        )


def _meet(first: LazyArray, second: LazyArray, axis: int | None) -> bool:
    return any(np.any(first.read(x) & second.read(x)) for x in first.layers(axis))
