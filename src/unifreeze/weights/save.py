"""Writing a checkpoint of only what trains."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from unifreeze.errors import MismatchError, SpecError
from unifreeze.planning.plan import SpecLike, bind
from unifreeze.regions.region import Region
from unifreeze.weights import manifest, writing
from unifreeze.weights.deltas import Pairing
from unifreeze.weights.files import read_checkpoint
from unifreeze.weights.formats import READABLE
from unifreeze.weights.halves import whole_model
from unifreeze.weights.manifest import SavedArray
from unifreeze.weights.model import Model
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
        spec: What was trained.
        backend: The framework of plain dicts, in place of a guess.
        base: The model that the fine-tuning started from, its halves, or the path of a checkpoint
            with the same names. If a frozen weight has moved from it, nothing is written.
    """
    file = writing.destination(path)
    model = Model(whole_model(params), backend, "model")
    plan = bind(model.tree, spec, backend, shapes_only=True)[1]
    records, values, arrays = [], [], {}
    for i, (leaf, part) in enumerate(zip(model.leaves, model.parts, strict=True)):
        if part.purpose == "transient":
            continue
        saved = Region.all(part.shape) if part.purpose == "state" else plan.trained[leaf]
        part = manifest.as_declared(part, plan, leaf)
        records.append(record := SavedArray(part, manifest.recordable(part), saved, ()))
        values.append(array := model.arrays.get(i))
        if saved is not None:
            if array.dtype not in READABLE:
                raise SpecError(f"'{part}' is {array.dtype}, which the file cannot hold; cast it")
            arrays[record.name] = taken(saved, array)
    if base is not None:
        _require_unmoved(records, values, base, backend)
    with progress("saving", sum(array.nbytes for array in values)) as advance:
        for i, (record, array) in enumerate(zip(records, values, strict=True)):
            if not (record.saved and record.saved.whole):
                digests = manifest.digests(record.part, record.form, record.saved, array)
                records[i] = record._replace(digests=digests)
            advance(array.nbytes)
        metadata = manifest.metadata(str(plan.rules), records, arrays)
        writing.write(file, [_tensor(name, array) for name, array in arrays.items()], metadata)


def _tensor(name: str, array: LazyArray) -> Tensor:
    def parts() -> Iterator[tuple[Tile, np.ndarray]]:
        return ((tile, array.read(tile)) for tile in array.layers(0))

    return Tensor(name, array.shape, array.dtype, parts)


def _require_unmoved(
    records: Sequence[SavedArray], values: Sequence[LazyArray], base: Any, backend: str | None
) -> None:
    parts = [record.part for record in records]
    if isinstance(base, (str, os.PathLike)):
        base, backend = read_checkpoint(base, [x for part in parts for x in part.names]), None
    saved = {i for i, record in enumerate(records) if record.saved and record.saved.whole}
    pairing = Pairing(
        "", records, Model(whole_model(base), backend, "base"), None, None, ignored=saved
    )
    missing = unpaired(parts, [pair.source for pair in pairing.pairs])
    paths = [x.text(parts) for x in missing if x.part not in saved and parts[x.part].can_train]
    if sections := pairing.misfits + [f"The base lacks these:\n{listed(paths)}"] * bool(paths):
        problem = (
            "the model (the source) does not fit its base (the target), so nothing was saved. If "
            "it takes rename=, layouts= or more to load that base, pass what transfer gave instead."
        )
        raise MismatchError("\n\n".join([problem, *sections]))
    moved = [
        str(record.part)
        for i, (record, array) in enumerate(zip(records, values, strict=True))
        if any(_has_moved(record, array, before) for before in pairing.in_base(i))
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
