"""Checkpoints of only what trains."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from unifreeze.backends.flat import Params
from unifreeze.backends.protocol import ForeignArray
from unifreeze.errors import MismatchError, SpecError, warn
from unifreeze.planning.halves import Halves, are_halves, refuse_frozen_half
from unifreeze.planning.plan import SpecLike, bind
from unifreeze.regions.intervals import Layer
from unifreeze.regions.region import Region
from unifreeze.weights import manifest, writing
from unifreeze.weights.align import ArrayOrLayer, align
from unifreeze.weights.conversions import Conversion, find_conversions
from unifreeze.weights.copy import fill
from unifreeze.weights.formats import READABLE
from unifreeze.weights.halves import joined_on_host, split_like
from unifreeze.weights.manifest import SavedArray
from unifreeze.weights.model import Arrays, Model
from unifreeze.weights.options import Declared
from unifreeze.weights.rename import Renames
from unifreeze.weights.report import listed
from unifreeze.weights.select import choose_layouts
from unifreeze.weights.tensor_file import Tensor
from unifreeze.weights.transfer import misfits, spare, unpaired


def save(
    path: str | os.PathLike[str], params: Any, spec: SpecLike, *, backend: str | None = None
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
    """
    file = writing.destination(path)
    if are_halves(params):
        params = joined_on_host(Halves(*params))
    refuse_frozen_half(params, "the model, or the tuple (trainable, frozen)")
    model = Model(params, backend, "model")
    plan = bind(model.tree, spec, backend, shapes_only=True)[1]
    records, arrays = [], {}
    for i, (leaf, part) in enumerate(zip(model.leaves, model.parts, strict=True)):
        if part.purpose == "transient":
            continue
        saved = Region.all(part.shape) if part.purpose == "state" else plan.trained[leaf]
        # The spec may declare a stack that the shapes do not show.
        stack = plan.outline.stacks.at(plan.view.node(leaf))
        if stack and part.can_train:
            part = part._replace(stack=stack.axis)
        form = manifest.recordable(part)
        array = model.arrays.read(i)
        left = () if saved and saved.whole else manifest.digests(part, form, saved, array)
        records.append(record := SavedArray(part, form, saved, left))
        if saved is not None:
            if array.dtype not in READABLE:
                raise SpecError(f"'{part}' is {array.dtype}, which the file cannot hold; cast it")
            arrays[record.name] = np.asarray(saved.take_on_host(array), order="C")
    tensors = [Tensor.whole(name, array) for name, array in arrays.items()]
    writing.write(file, tensors, manifest.metadata(str(plan.rules), records, arrays))


def restore(
    path: str | os.PathLike[str],
    base: Params,
    *,
    rename: Renames | None = None,
    layouts: Mapping[str, Declared] | None = None,
    backend: str | None = None,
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
        path: A file that `save` wrote.
        base: The model that the fine-tuning started from, or its halves as `(trainable, frozen)`.
        rename: As in `transfer`, with the file as the source.
        layouts: As in `transfer`.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A new model of the base's type, or new halves. It has copies of the frozen weights, so a
        step may donate it.
    """
    if not are_halves(base):
        return _restored(Path(path), base, rename, layouts, backend)
    halves = Halves(*cast(tuple[Any, Any], base))
    model = _restored(Path(path), joined_on_host(halves), rename, layouts, backend)
    return cast(Params, split_like(halves, model))


def _restored(
    file: Path,
    base: Any,
    rename: Renames | None,
    layouts: Mapping[str, Declared] | None,
    backend: str | None,
) -> Any:
    records, arrays = manifest.load(file)
    model = Model(base, backend, "base")
    declared = model.by_part(choose_layouts(model.outline, layouts))
    conversions = _conversions(file, records, model, rename, declared)
    of_record: dict[int, list[Conversion]] = defaultdict(list)
    for found in conversions:
        of_record[found.source.part].append(found)
    read_base = functools.lru_cache(maxsize=2)(model.arrays.read)

    def in_base(i: int) -> Iterator[np.ndarray]:
        """The base's values as record `i` stores them: several, if only the file has a tie."""
        found = of_record[i]
        pieces = [x.move.backward(read_base(x.target.part)[x.target.where]) for x in found]
        if not (found and (first := found[0].source.layer)):
            return iter(pieces)
        layers = {x.source.layer or first: piece for x, piece in zip(found, pieces, strict=True)}
        return iter([np.stack([layers[layer] for layer in sorted(layers)], first.axis)])

    parts = [record.part for record in records]
    differing = [
        ArrayOrLayer(i, None if (axis := parts[i].stack) is None else Layer(axis, position))
        for i, record in enumerate(records)
        for array in (in_base(i) if any(record.digests) else ())
        for position, digest in enumerate(
            manifest.digests(record.part, record.form, record.saved, array)
        )
        if digest != record.digests[position]
    ]
    if differing:
        raise MismatchError(
            f"{file} was saved on another base: these frozen weights differ. Pass the model that "
            f"the fine-tuning started from.\n{listed(end.text(parts) for end in differing)}"
        )

    def read(i: int) -> np.ndarray:
        saved, name = records[i].saved, records[i].name
        if saved is not None and saved.whole:
            return arrays[name]
        array = next(in_base(i))
        return array if saved is None else saved.put_on_host(array, arrays[name])

    changed = {x.target.part for x in conversions if records[x.source.part].saved is not None}
    conversions = [x for x in conversions if x.target.part in changed]
    foreign = (j for j, value in enumerate(model.values) if isinstance(value, ForeignArray))
    if blank := [str(model.parts[j]) for j in foreign if not (j in changed or model.has_value(j))]:
        raise MismatchError(
            f"{file} does not hold these, and the base has only their shapes. Pass an initialised "
            f"base:\n{listed(blank)}"
        )
    _warn_of_rounding(records, model, conversions)
    copies = {
        j: jax.device_put(value, may_alias=False)
        for j, value in enumerate(model.values)
        if j not in changed and isinstance(value, jax.Array)
    }
    return model.rebuild(copies | fill(Arrays(parts, read), model, conversions, {}))


def _conversions(
    file: Path,
    records: Sequence[SavedArray],
    base: Model,
    rename: Renames | None,
    layouts: Mapping[int, Declared],
) -> list[Conversion]:
    parts = [record.part for record in records]
    pairs = align(parts, base.parts, rename)
    pairs = [pair for pair in pairs if base.parts[pair.target.part].purpose != "transient"]
    conversions, problems = find_conversions(pairs, parts, base.parts, layouts, None)
    sections = misfits(problems)
    unknown = unpaired(base.parts, [pair.target for pair in pairs])
    if paths := [end.text(base.parts) for end in unknown if base.parts[end.part].can_train]:
        sections.append(f"Only the base has these:\n{listed(paths)}")
    lost = spare(parts, [pair.source for pair in pairs])
    # Frameworks differ in the tables and buffers that they keep among their weights.
    optional = [e for e in lost if parts[e.part].purpose in ("fixed", "state")]
    optional = [e for e in optional if not parts[e.part].statistic and not e.layer]
    if needed := [end.text(parts) for end in lost if end not in optional]:
        sections.append(f"Only the saved model has these:\n{listed(needed)}")
    if sections:
        problem = (
            f"{file} (the source) was saved from a model that does not fit this base (the target). "
            "The base needs the same layers and statistics; rename= lines up other names."
        )
        raise MismatchError("\n\n".join([problem, *sections]))
    if state := [end.text(parts) for end in optional if parts[end.part].purpose == "state"]:
        warn(f"the base has no place for this state in {file}:\n{listed(state)}")
    return conversions


def _warn_of_rounding(
    records: Sequence[SavedArray], base: Model, conversions: Sequence[Conversion]
) -> None:
    rounded = [
        str(ours)
        for x in conversions
        if (record := records[x.source.part]).saved is not None
        and jnp.issubdtype(dtype := (ours := base.parts[x.target.part]).dtype, jnp.floating)
        and jnp.finfo(dtype).nmant < min(jnp.finfo(record.part.dtype).nmant, 23)
    ]
    if rounded:
        warn(
            "these were saved more precisely than the base holds them, and are rounded to its "
            f"dtype. To keep them exact, cast only what is frozen:\n{listed(rounded)}"
        )
