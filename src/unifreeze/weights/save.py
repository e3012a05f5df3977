"""Writing a checkpoint of only what trains."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from unifreeze.errors import MismatchError, SpecError, warn
from unifreeze.planning.plan import Plan, SpecLike, bind
from unifreeze.regions.grid import minus
from unifreeze.regions.region import Region
from unifreeze.weights import manifest, writing
from unifreeze.weights.deltas import Pairing
from unifreeze.weights.eight_bits import NO_DIGESTS, carried_digests
from unifreeze.weights.files import read_checkpoint
from unifreeze.weights.formats import READABLE
from unifreeze.weights.halves import ModelOrHalves, factors_of
from unifreeze.weights.manifest import SavedArray
from unifreeze.weights.pairing.pieces import unpaired
from unifreeze.weights.report import listed
from unifreeze.weights.tensor_file import Tensor
from unifreeze.weights.values.progress import progress
from unifreeze.weights.values.sliced import mask_of, taken
from unifreeze.weights.values.tiles import LazyArray, Tile, chunks, whole


def save(
    path: str | os.PathLike[str],
    params: Any,
    spec: SpecLike,
    *,
    backend: str | None = None,
    base: Any = None,
) -> None:
    """Write what `spec` trains, and the model's state, as safetensors.

    Use it to keep many fine-tunings of one base in little space. The file also has the spec and a
    fingerprint of everything else, which `restore` checks. If the write fails, a file that was at
    `path` stays as it was.

    Examples:
        >>> import jax.numpy as jnp, tempfile, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> from safetensors.numpy import load_file
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     unifreeze.save(f"{folder}/tuned.safetensors", params, "train @head")
        ...     list(load_file(f"{folder}/tuned.safetensors"))
        ['head.kernel']

    Args:
        path: A local file. If it exists, it must be empty or one that `save` wrote.
        params: The model in any framework, a train state, or the tuple `(trainable, frozen)`.
            A spec with `lora` needs that tuple, whose factors are kept as they are.
        spec: What was trained.
        backend: The framework of plain dicts, in place of a guess.
        base: The model that the fine-tuning started from, its halves, or the path of a checkpoint
            with the same names. If a frozen weight has moved from it, nothing is written.
    """
    file = writing.destination(path)
    model = ModelOrHalves(params, backend, "model")
    plan = bind(model.tree, spec, backend, shapes_only=True, takes_lora=True)[1]
    _require_own_spec(model, plan)
    records, values, arrays, carried = [], [], {}, {}
    for j, (leaf, part) in enumerate(zip(model.leaves, model.parts, strict=True)):
        if part.purpose == "transient":
            continue
        saved = Region.all(part.shape) if part.purpose == "state" else plan.direct[leaf]
        part = manifest.as_declared(part, plan, leaf)
        if j in model.rounded:
            carried[len(records)] = carried_digests(model.rounded[j])
        record = SavedArray(part, manifest.recordable(part), saved, (), plan.adapters.get(leaf))
        records.append(record)
        values.append(array := model.arrays.get(j))
        own = {record.name: taken(saved, array)} if saved else {}
        for adapter, *factors in factors_of(model.pairs[j]) if record.adapters else ():
            own |= zip(map(record.factor_name, adapter.names), factors, strict=True)
        if odd := [x.dtype for x in own.values() if x.dtype not in READABLE]:
            raise SpecError(f"'{part}' is {odd[0]}, which the file cannot hold; cast it")
        arrays |= own
    records = _with_digests(records, values, carried)
    if base is not None:
        _require_unmoved(records, values, set(carried), base, backend)
    metadata = manifest.metadata(str(plan.rules), records, arrays)
    writing.write(file, [_tensor(name, array) for name, array in arrays.items()], metadata)
    if unknown := [str(records[i].part) for i, digests in carried.items() if not digests]:
        warn(
            "the file was written, but restore will accept any base's values for these. "
            f"{NO_DIGESTS}\n{listed(unknown)}"
        )


def _require_own_spec(model: ModelOrHalves, plan: Plan) -> None:
    """Raise if the file would lack what has trained, or would pass 8 bits off for more."""
    if plan.adapters and not model.halves:
        raise SpecError(
            f"'{plan.view.path(next(iter(plan.adapters)))}' has 'lora', and a whole model does not "
            "hold the factors of its adapter. Pass the tuple (trainable, frozen). To save merged "
            "matrices whole, take 'lora' out of the spec."
        )

    def fits(j: int, leaf: int) -> bool:
        pair, part, saved = model.pairs.get(j), model.parts[j], plan.direct[leaf]
        if (pair.rest.adapters if pair and pair.is_adapted else None) != plan.adapters.get(leaf):
            return False
        if pair is None or part.purpose == "state":
            return True
        plain = pair.without_adapters()
        if j in model.rounded:
            part = manifest.as_declared(part, plan, leaf)
            hashing = manifest.hashing_of(part, manifest.recordable(part))
            return (plain.region, model.rounded[j].hashing) == (saved, hashing)
        trained = plain.region or Region.all(part.shape)
        return plain.trained is None or (saved is not None and not minus(trained, [saved]))

    if odd := [str(model.parts[j]) for j, leaf in enumerate(model.leaves) if not fits(j, leaf)]:
        raise MismatchError(
            "these halves were not made with this spec, so nothing was saved. Pass the spec and "
            f"the backend= that partition was given. They differ in:\n{listed(odd)}"
        )


def _with_digests(
    records: Sequence[SavedArray],
    values: Sequence[LazyArray],
    carried: Mapping[int, dict[int, str]],
) -> list[SavedArray]:
    """An array in 8 bits has those that it `carried` from before it was rounded."""
    found = []
    with progress("saving", sum(array.nbytes for array in values)) as advance:
        for i, (record, array) in enumerate(zip(records, values, strict=True)):
            part, form, saved, digests, _ = record
            if i in carried:
                digests = tuple(map(carried[i].get, range(len(manifest.digested_tiles(part)))))
            elif not (saved and saved.whole):
                digests = manifest.digests(part, form, saved, array)
            found.append(record._replace(digests=digests))
            advance(array.nbytes)
    return found


def _tensor(name: str, array: LazyArray) -> Tensor:
    def parts() -> Iterator[tuple[Tile, np.ndarray]]:
        return ((tile, array.read(tile)) for tile in array.layers(0))

    return Tensor(name, array.shape, array.dtype, parts)


def _require_unmoved(
    records: Sequence[SavedArray],
    values: Sequence[LazyArray],
    rounded: set[int],
    base: Any,
    backend: str | None,
) -> None:
    """Where the records are `rounded` to 8 bits, or the base is, only digests can be compared."""
    parts = [record.part for record in records]
    if isinstance(base, (str, os.PathLike)):
        base, backend = read_checkpoint(base, [x for part in parts for x in part.names]), None
    saved = {i for i, record in enumerate(records) if record.saved and record.saved.whole}
    pairing = Pairing("", records, ModelOrHalves(base, backend, "base"), None, None, ignored=saved)
    missing = unpaired(parts, [pair.source for pair in pairing.pairs])
    paths = [x.text(parts) for x in missing if x.part not in saved and parts[x.part].can_train]
    if sections := pairing.misfits + [f"The base lacks these:\n{listed(paths)}"] * bool(paths):
        problem = (
            "the model (the source) does not fit its base (the target), so nothing was saved. If "
            "it takes rename=, layouts= or more to load that base, pass what transfer gave instead."
        )
        raise MismatchError("\n\n".join([problem, *sections]))
    rounded = rounded | {x.source.part for x in pairing.pairs if x.target.part in pairing.rounded}
    exact = [i for i in range(len(records)) if i not in rounded]
    moved = pairing.differing({}, lambda _: None, ignored=set(exact)) + [
        str(parts[i])
        for i in exact
        if any(_has_moved(records[i], values[i], before) for before in pairing.in_base(i))
    ]
    if moved:
        raise MismatchError(
            "these frozen weights are not the base's, so nothing was saved: the file would lose "
            "how they changed. Check the spec and the optimizer; weight decay or an average of the "
            f"whole tree moves them. unifreeze.diff shows by how much.\n{listed(moved)}"
        )


def _has_moved(record: SavedArray, array: LazyArray, before: LazyArray) -> bool:
    trained = mask_of(record.saved, array.shape)

    def differs(tile: Tile) -> bool:
        then = before.read(tile)
        axis = next((axis for axis, length in enumerate(then.shape) if length > 1), 0)
        cuts = (chunks(x, axis, then.itemsize) for x in (tile, whole(then.shape)))
        for chunk, inside in zip(*cuts, strict=True):
            a, b = array.read(chunk), then[(*inside, ...)]
            changed = (a != b) & ((a == a) | (b == b)) & ~trained.read(chunk)
            if changed.any() and not _is_a_cast(a[changed], b[changed]):
                return True
        return False

    return any(map(differs, before.layers(record.part.layer_axis)))


def _is_a_cast(now: np.ndarray, then: np.ndarray) -> bool:
    """Whether the model has the base's values rounded to bfloat16 or float32.

    A model that only rounds to its base has moved, as weight decay moves it, by less than a step.
    """
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (now, then)):
        return False
    with np.errstate(over="ignore"):
        casts = (then.astype(np.float32).astype(dtype) for dtype in (jnp.bfloat16, np.float32))
        return any(np.array_equal(x.astype(np.float64), now.astype(np.float64)) for x in casts)
