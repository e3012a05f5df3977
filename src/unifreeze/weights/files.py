"""Any checkpoint on disk as a nested dict, whose arrays are loaded only when asked for."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from unifreeze.errors import CheckpointError
from unifreeze.view.paths import split_keys
from unifreeze.weights import formats
from unifreeze.weights.file_array import Listing, reading
from unifreeze.weights.formats.boxed import unboxed
from unifreeze.weights.formats.safetensors import is_safetensors

FORMAT_KEY = "unifreeze.format"
SPEC_KEY = "unifreeze.spec"

_FORMATS = "safetensors (a file, an index of shards or their folder), Orbax, Flax msgpack and .npz"
_SHARD = re.compile(r"(.*)[-_]([0-9]{1,6})[-_]of[-_]([0-9]{1,6})(\..+)")
_BY_SUFFIX = {
    ".safetensors": formats.list_safetensors,
    ".json": formats.list_index,
    ".npz": formats.list_npz,
    ".msgpack": formats.list_msgpack,
}


def read_checkpoint(
    path: str | os.PathLike[str], like: Iterable[tuple[str, ...]] = ()
) -> dict[str, Any]:
    """The arrays of a checkpoint as `FileArray` leaves. Anything else in it is left out.

    `like` has the paths of the model that it is read for. They tell whether a last `value` is an
    array's name or the field of a box, where the file cannot.
    """
    path = Path(path)
    with reading(path, "it"):
        listing = _list_folder(path) if path.is_dir() else _reader(path)(path)
    if not listing:
        raise CheckpointError(f"{path} holds no arrays")
    return _nest(unboxed(_split(listing), like))


def saved_spec(path: str | os.PathLike[str]) -> str | None:
    """The spec of a file that `save` wrote, or `None` for any other checkpoint."""
    path = Path(path)
    with reading(path, "it"):
        if path.is_dir() and len(files := list(path.glob("*.safetensors"))) == 1:
            [path] = files
        if path.is_dir() or _reader(path) is not formats.list_safetensors:
            return None
    metadata = formats.open_safetensors(path)[1]
    return metadata.get(SPEC_KEY, "") if FORMAT_KEY in metadata else None


def has_shards(file: Path) -> bool:
    """Whether its folder holds a checkpoint of this name in shards."""
    names = (other.name for other in file.parent.glob("*"))
    return any(
        name == f"{file.name}.index.json" or _whole_name(name) == file.name for name in names
    )


def _whole_name(name: str) -> str | None:
    """`model.safetensors` for `model-00001-of-00002.safetensors`."""
    return shard[1] + shard[4] if (shard := _SHARD.fullmatch(name)) else None


def _reader(file: Path) -> Callable[[Path], Listing]:
    """By the first bytes, since Flax's own files have no suffix; by the suffix if they are odd."""
    with file.open("rb") as stream:
        start = stream.read(64)
    if not start:
        raise CheckpointError(f"{file} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file} is a Git LFS pointer, not the weights. Run: git lfs pull")
    if is_safetensors(file):
        return formats.list_safetensors
    if start.startswith(b"PK"):
        return formats.list_npz
    if start[0] == 0x80 and len(start) > 1:
        raise formats.refuse_pickle(file, "is a pickle")
    if formats.is_msgpack_map(start[0]) and file.suffix not in _BY_SUFFIX:
        return formats.list_msgpack
    if start.startswith(b"\x93NUMPY"):
        raise CheckpointError(
            f"{file} holds arrays without names (.npy, or Equinox's tree_serialise_leaves). Load "
            "it into its own model and pass that."
        )
    if file.suffix not in _BY_SUFFIX:
        raise CheckpointError(
            f"{file} is not a checkpoint in a known format. They are: {_FORMATS}."
        )
    return _BY_SUFFIX[file.suffix]


def _list_folder(folder: Path) -> Listing:
    if (folder / "_METADATA").exists():
        return formats.list_orbax(folder)
    # As in transformers, `model.safetensors` beats the shards and the index of that name.
    if len(indexes := list(folder.glob("*.safetensors.index.json"))) == 1:
        single = folder / indexes[0].name.removesuffix(".index.json")
        if single.exists():
            return formats.list_safetensors(single)
        return formats.list_index(indexes[0])
    if files := sorted(folder.glob("*.safetensors")):
        return formats.list_safetensors(*_without_an_index(_without_fine_tunings(files)))
    # Orbax's manager makes a folder for each step, and in it one for each item.
    items = sorted(found.parent for found in folder.glob("*/_METADATA"))
    if len(items) == 1:
        return formats.list_orbax(items[0])
    items = items or sorted({found.parents[1] for found in folder.glob("*/*/_METADATA")})
    items = items or sorted(
        found for end in ("npz", "msgpack") for found in folder.glob(f"*.{end}")
    )
    if items:
        raise _name_one(items)
    raise CheckpointError(f"{folder} holds no checkpoint in a known format. They are: {_FORMATS}.")


def _name_one(items: list[Path]) -> CheckpointError:
    names = ", ".join(item.name for item in items)
    return CheckpointError(f"{items[0].parent}: name one checkpoint in it: {names}")


def _without_fine_tunings(files: list[Path]) -> list[Path]:
    """What `save` wrote is never a shard, of the base beside it or of anything else."""
    if len(files) == 1:
        return files
    if others := [file for file in files if saved_spec(file) is None]:
        return others
    raise _name_one(files)


def _without_an_index(files: list[Path]) -> list[Path]:
    """The files that make up the checkpoint. Numbered shards must all be there."""
    names = {file.name for file in files}
    kept = [file for file in files if _whole_name(file.name) not in names]
    numbers: dict[tuple[str, int], set[int]] = defaultdict(set)
    for shard in filter(None, (_SHARD.fullmatch(file.name) for file in kept)):
        numbers[shard[1], int(shard[3])].add(int(shard[2]))
    for (name, total), found in numbers.items():
        if missing := set(range(total) if 0 in found else range(1, total + 1)) - found:
            raise CheckpointError(
                f"{files[0].parent} holds only part of a checkpoint: it lacks shard {min(missing)} "
                f"of {total} of {name!r}. Download the others, or name one file to read it alone."
            )
    return kept


def _split(listing: Listing) -> Listing:
    """Split flat names into their segments."""
    split: Listing = {}
    for keys, array in listing.items():
        parts = split_keys(keys) if len(keys) == 1 else keys
        if (other := split.setdefault(parts, array)) is not array:
            raise CheckpointError(
                f"{array.file}: '{other.name}' and '{array.name}' have the same path"
            )
    return split


def _nest(listing: Listing) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for keys, array in listing.items():
        # An array can have more under its name: a quantised `weight` beside `weight.absmax`.
        depth = next(i for i in range(len(keys)) if keys[: i + 1] in listing)
        node = tree
        for key in keys[:depth]:
            node = node.setdefault(key, {})
        node[".".join(keys[depth:])] = array
    return tree
