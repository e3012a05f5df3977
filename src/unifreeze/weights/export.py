"""Writing a model's weights in the form of another checkpoint: a transfer, run backwards."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from unifreeze.backends.protocol import SETTLED
from unifreeze.errors import MismatchError, SpecError, warn
from unifreeze.view.paths import dotted
from unifreeze.weights import folders
from unifreeze.weights.account import account
from unifreeze.weights.conversions import (
    Allowed,
    Conversion,
    by_functions,
    constant,
    find_conversions,
    settled,
)
from unifreeze.weights.file_array import FileArray
from unifreeze.weights.files import read_checkpoint
from unifreeze.weights.halves import whole_model
from unifreeze.weights.model import Model, ModelArray
from unifreeze.weights.options import Declared
from unifreeze.weights.pairing.align import align
from unifreeze.weights.pairing.pieces import Pair, Piece, overlapping, spare, unpaired
from unifreeze.weights.pairing.ties import find_copies, with_copies
from unifreeze.weights.rename import Renames
from unifreeze.weights.report import TransferReport, listed, ordered
from unifreeze.weights.restore import restored_arrays
from unifreeze.weights.select import (
    Selectors,
    choose,
    choose_functions,
    choose_layouts,
    choose_whole,
)
from unifreeze.weights.tensor_file import Tensor
from unifreeze.weights.values.assemble import Assembly, by_target
from unifreeze.weights.values.progress import Advance, progress
from unifreeze.weights.values.tiles import LazyArray, Tile


def export(
    path: str | os.PathLike[str],
    params: Any,
    like: Any,
    *,
    rename: Renames | None = None,
    keep: Selectors | None = None,
    shrink: Selectors | None = None,
    convert: Mapping[str, Callable[..., Any]] | None = None,
    layouts: Mapping[str, Declared] | None = None,
    backend: str | None = None,
    source_backend: str | None = None,
) -> TransferReport:
    """Write `params` as safetensors with the names, layouts, dtypes, ties and shards of `like`.

    Use it to hand a tuned model back to transformers, vLLM or the hub. It undoes
    `transfer(like, params, ...)`, and takes that call's `rename`, `layouts` and backends as they
    are. Every array of `like` must be filled or named in `keep`. If anything fails, what was at
    `path` stays as it was.

    Examples:
        >>> import jax.numpy as jnp, tempfile, unifreeze
        >>> from safetensors.numpy import load_file
        >>> params = {"head": {"kernel": jnp.ones((4, 2))}}
        >>> like = {"fc.weight": jnp.zeros((2, 4))}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = unifreeze.export(folder, params, like, rename={"fc": "head"})
        ...     load_file(f"{folder}/model.safetensors")["fc.weight"].shape
        (2, 4)

    Args:
        path: One file if it ends in `.safetensors`, and else a folder, which also gets the other
            files of a folder `like`, such as its configuration. It is never `like` itself.
        params: The model in any framework, a train state, or the tuple `(trainable, frozen)`.
        like: The path of a checkpoint, or a model. Shapes will do, but for what is in `keep`.
        rename: Paths of `like` to paths of `params`, as in `transfer`.
        keep: Selectors on `like`, for what is written with its own values.
        shrink: Selectors on `params`, for arrays that are cut back to the size they have in `like`.
        convert: Selectors on `like` to functions, which get the arrays of `params` that land there.
        layouts: Selectors on `params` to how their weights are stored, as in `transfer`.
        backend: The framework of the plain dicts of `params`, in place of a guess.
        source_backend: The same for `like`.

    Returns:
        What was done to each array of `like`. Those that keep their values are under `reset`.
        Arrays of `params` that it has no place for are `unused`, and give a warning.
    """
    file = Path(like) if isinstance(like, (str, os.PathLike)) else None
    destination = folders.prepare(path, file)
    ours = Model(whole_model(params), backend, "model")
    theirs = (
        _opened(file, source_backend, ours.names) if file else Model(like, source_backend, "like")
    )
    parts, outline = theirs.parts, theirs.outline
    kept = theirs.by_part(choose(outline, keep, "keep", "like"))
    functions = theirs.by_part(choose_functions(outline, convert, "like"))
    larger = ours.by_part(choose_whole(ours.outline, shrink, "shrink", "params"))
    declared = ours.by_part(choose_layouts(ours.outline, layouts, "params"))

    loaded = align(
        parts, ours.parts, rename, lambda x: declared.get(x.target.part), undone=functions
    )
    pairs = [Pair(x.target, x.source) for x in loaded if _can_go_back(x, parts, ours.parts)]
    left = spare(ours.parts, [pair.source for pair in pairs])
    pairs = with_copies(pairs, copies := find_copies(pairs, ours.parts, theirs))
    kept = {j: kept[k] for j, k in copies.items() if k in kept} | kept
    functions = {j: functions[k] for j, k in copies.items() if k in functions} | functions
    pairs = [pair for pair in pairs if not pair.target.lies_in(kept, parts)]
    bookkeeping, counters = _bookkeeping(pairs, theirs)
    pairs += [pair for pair in bookkeeping if not pair.target.lies_in(kept, parts)]
    computed, moved = by_functions(pairs, parts, functions)
    conversions, sections = _backwards(moved, ours.parts, parts, declared, Allowed(grow=larger))
    conversions += computed
    if twice := overlapping(parts, [pair.target for pair in pairs]):
        raise SpecError(f"rename fills '{twice[0].text(parts)}' of like from several entries")
    unused = ordered(piece.text(ours.parts) for piece in left)
    own = {*kept, *counters, *(j for j, x in enumerate(parts) if file and x.purpose == "transient")}
    unfilled = [
        piece.text(parts)
        for piece in unpaired(parts, [pair.target for pair in pairs])
        if parts[piece.part].purpose != "transient"
        and not (piece.part in counters or piece.lies_in(kept, parts))
    ]
    if unfilled:
        sections.append(_unfilled(unfilled, unused))
    if blank := [str(parts[j]) for j in kept if not theirs.has_value(j)]:
        sections.append(f"These are in keep=, but like has only their shapes:\n{listed(blank)}")
    if sections:
        problem = (
            "like (the source of the transfer that is undone) does not fit params (its target)."
        )
        raise MismatchError("\n\n".join([problem, *sections]))
    if lost := [piece.text(ours.parts) for piece in left if ours.parts[piece.part].can_train]:
        warn(
            "like has no place for these parameters, so the export lacks them. Merge adapters into "
            f"their weights first, and for new layers pass a like that has them:\n{listed(lost)}"
        )

    assembly = Assembly(ours.arrays, parts)
    arrays = {
        j: assembly.array(j, found, theirs.arrays.get(j) if j in kept else None, kept.get(j))
        for j, found in by_target(conversions).items()
    }
    arrays |= {j: theirs.arrays.get(j) for j in sorted(own) if j not in arrays}
    _write(destination, theirs, arrays)
    return account(conversions, ours.parts, parts, {*kept, *counters}, unused)


def export_deltas(
    path: str,
    base: str,
    deltas: Sequence[str],
    rename: Renames | None,
    layouts: Mapping[str, Declared] | None,
    may_differ: Selectors | None,
    backend: str | None,
) -> tuple[tuple[str, ...], int]:
    """Write the checkpoint `base` with files of `save` put in. `rename` is the one that loaded it.

    It gives the paths of the arrays that the files have changed, and how many there are in all.
    """
    destination = folders.prepare(path, Path(base))
    model = _opened(Path(base), backend)
    changed = restored_arrays(deltas, model, rename, layouts, may_differ, is_backwards=True)
    others = {j: model.arrays.get(j) for j in range(len(model.parts)) if j not in changed}
    _write(destination, model, changed | others)
    return ordered(str(model.parts[j]) for j in changed), len(model.parts)


def _write(destination: folders.Destination, like: Model, arrays: Mapping[int, LazyArray]) -> None:
    with progress("writing", sum(array.nbytes for array in arrays.values())) as advance:
        destination.write([_tensor(like, j, array, advance) for j, array in arrays.items()])


def _opened(file: Path, backend: str | None, names: Iterable[tuple[str, ...]] = ()) -> Model:
    tree = read_checkpoint(file, names)
    model = Model(tree, backend, "like")
    weights = set(map(id, model.values))
    if others := [array.name for array in jax.tree.leaves(tree) if id(array) not in weights]:
        raise MismatchError(
            f"{file} is a train state, and export writes weights only. Pass a like without these:\n"
            f"{listed(others)}"
        )
    return model


def _can_go_back(pair: Pair, like: Sequence[ModelArray], params: Sequence[ModelArray]) -> bool:
    """Not if it fills random state, or the bookkeeping of another framework's statistics."""
    a, b = like[pair.source.part], params[pair.target.part]
    is_bookkeeping = b.statistic and not b.statistic.usable and a.statistic != b.statistic
    return not is_bookkeeping and "transient" not in (a.purpose, b.purpose)


def _bookkeeping(pairs: Sequence[Pair], like: Model) -> tuple[list[Pair], set[int]]:
    """What fills the bookkeeping beside the statistics of `like`, and the counters that stay.

    A count of batches stays as it is where nothing is divided by it.
    """
    parts, filled = like.parts, {pair.target.part for pair in pairs}
    statistics: dict[tuple[Any, ...], list[Pair]] = {}
    for pair in pairs:
        if (statistic := (part := parts[pair.target.part]).statistic) and statistic.usable:
            statistics.setdefault((part.layer, statistic.of), []).append(pair)
    counted = {
        part.layer
        for part in parts
        if (x := part.statistic) and (x.debiased or (not x.usable and x.constant != SETTLED))
    }
    found, counters = [], set()
    for j, part in enumerate(parts):
        if j in filled or not part.statistic or part.statistic.usable:
            continue
        beside = statistics.get((part.layer, part.statistic.of), [])
        if beside and part.layer not in counted and like.has_value(j):
            counters.add(j)
        elif part.statistic.constant is not None:
            found += [Pair(pair.source, Piece(j)) for pair in beside[:1]]
        else:
            found += [Pair(pair.source, pair.target._replace(part=j)) for pair in beside]
    return found, counters


def _backwards(
    pairs: Sequence[Pair],
    params: Sequence[ModelArray],
    like: Sequence[ModelArray],
    declared: Mapping[int, Declared],
    allowed: Allowed,
) -> tuple[list[Conversion], list[str]]:
    """The inverse of what `transfer` would do with each pair, and the sections of an error."""
    constants, forwards = [], []
    for pair in pairs:
        if (value := constant(params[pair.source.part], like[pair.target.part])) is not None:
            constants.append(settled(pair, value, like))
        else:
            forwards.append(Pair(pair.target, pair.source))
    found, sections = find_conversions(forwards, like, params, declared, allowed, _advice)
    return [conversion.inverse() for conversion in found] + constants, sections


def _advice(fitting: Sequence[str]) -> str:
    cut = ", or cut it back with shrink=" if "grow" in fitting else ""
    return f". Pass a like of the new shape, make it fit in convert={cut}"


def _unfilled(paths: Sequence[str], unused: Sequence[str]) -> str:
    text = (
        "Nothing in params fills these. Fill them with the rename= that loaded the model, or name "
        f"them in keep= to write the values that like has:\n{listed(paths)}"
    )
    return f"{text}\nparams has these to spare:\n{listed(unused)}" if unused else text


def _tensor(like: Model, j: int, array: LazyArray, advance: Advance) -> Tensor:
    value = like.values[j]

    def parts() -> Iterator[tuple[Tile, np.ndarray]]:
        for tile in array.layers(like.parts[j].layer_axis):
            yield tile, (values := array.read(tile))
            advance(values.nbytes)
            del values

    name = value.name if isinstance(value, FileArray) else _name_of(like, like.leaves[j])
    return Tensor(name, array.shape, array.dtype, parts)


def _name_of(like: Model, i: int) -> str:
    """A table that is tied to a head is written once, and loaders look for the table."""
    view = like.flat.view
    paths = view.paths_of(view.node(i))
    table = next((node for node in paths if like.outline.kinds.of(node) == "embedding"), paths[0])
    own = view.leaves[i].keys if table is paths[0] else tuple(x.own for x in table.lineage()[1:])
    return dotted(own)
