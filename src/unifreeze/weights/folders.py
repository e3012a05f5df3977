"""Writing a whole checkpoint in the form of another: its shards, its index and its other files."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from unifreeze.errors import CheckpointError, MismatchError, warn
from unifreeze.weights import writing
from unifreeze.weights.files import has_shards, read_checkpoint, saved_spec
from unifreeze.weights.formats.safetensors import is_safetensors, open_safetensors
from unifreeze.weights.report import listed
from unifreeze.weights.tensor_file import Tensor, check_tensors, write_tensors

_SUFFIX, _INDEX, _SINGLE = ".safetensors", ".safetensors.index.json", "model.safetensors"
_WEIGHTS = re.compile(
    r"(?!training_args\.).*\.(safetensors|bin|ckpt|ggml|gguf|h5|hdf5|mlmodel|msgpack|nemo|npz|onnx"
    r"|ort|ot|pb|pdparams|pt|pte|pth|tflite)([._](data|index|meta).*)?"
)
_NAMED_AS_WEIGHTS = re.compile(r"model|weight|consolidated|\.(onnx|tflite|gguf)", re.IGNORECASE)
# A further module of sentence-transformers, such as `2_Dense`, has weights of its own.
_MODULE = re.compile(r"[0-9]+_[A-Za-z]+")


class _Form(NamedTuple):
    """How a checkpoint lies on disk. All is empty for a model and for other formats."""

    places: Mapping[str, str] = {}
    """The name of the file that holds each tensor."""
    metadata: Mapping[str, Mapping[str, str]] = {}
    """Each file's metadata, by its name."""
    index_file: Path | None = None
    sources: tuple[Path, ...] = ()

    @property
    def shards(self) -> list[str]:
        return list(self.metadata) or [_SINGLE]

    @property
    def files(self) -> list[str]:
        """The names of the shards, and last that of the index."""
        return [*self.shards, self.index_file.name] if self.index_file else self.shards


class Destination(NamedTuple):
    """A path that is safe to write, and the form that the checkpoint takes there."""

    path: Path
    is_file: bool
    form: _Form
    others: Mapping[Path, Path]
    """The files to copy, by their places in the folder."""
    in_doubt: Sequence[Path] = ()
    """The files that are left out for their format, although their names do not say weights."""

    def write(self, tensors: Sequence[Tensor]) -> None:
        """Write everything or nothing."""
        check_tensors(tensors)
        form = self.form
        if form.places and (odd := form.places.keys() ^ {tensor.name for tensor in tensors}):
            raise MismatchError(f"the arrays and `like` do not both have these:\n{listed(odd)}")
        if self.is_file:
            first, *rest = list(form.metadata.values()) or [{}]
            shared = {key: x for key, x in first.items() if all(m.get(key) == x for m in rest)}
            writing.write(self.path, tensors, shared)
            return
        shards: dict[str, list[Tensor]] = {name: [] for name in form.shards}
        for tensor in tensors:
            shards[form.places.get(tensor.name, _SINGLE)].append(tensor)
        with writing.draft_folder(self.path, form.files) as draft:
            for place, source in self.others.items():
                if _is_free(self.path, place):
                    (draft / place).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, draft / place)
            if form.index_file:
                _write_index(draft / form.index_file.name, form.index_file, tensors)
            for name, held in shards.items():
                write_tensors(draft / name, held, form.metadata.get(name))
        if left := [x.as_posix() for x in self.in_doubt if not (self.path / x).exists()]:
            warn(
                f"these files were not copied to {self.path}, since they may hold the old weights. "
                f"Copy any that the model needs for something else:\n{listed(left)}"
            )
        there = _files(self.path, *(_real(source.parent) for source in form.sources))
        if old := [x.as_posix() for x in there if _is_old(self.path, x, form)]:
            warn(
                f"these files in {self.path} were not replaced, and seem to still hold the old "
                f"weights. A loader of their format would read those:\n{listed(old)}"
            )


def prepare(path: str | os.PathLike[str], like: Path | None) -> Destination:
    """Check that `path` may take a checkpoint in the form of `like`. Nothing is written.

    A path that ends in `.safetensors` is one file, and any other is a folder. A link to a folder is
    followed. A link to a file is replaced, since it may lead into a cache that others read.
    """
    writing.refuse_url(path, "export")
    path = Path(path)
    form = _form(like) if like else _Form()
    if path.name.endswith(_SUFFIX):
        file = _real(path.parent) / path.name
        _check_file(file, like, form)
        return Destination(file, True, form, {})
    folder = _real(path)
    _check_folder(folder, like, form)
    others, in_doubt = {}, []
    if like and like.is_dir() and form.places:
        places = [x for x in _files(like, folder) if str(x) not in form.files]
        others = {x: like / x for x in places if not _is_weights(like, x, form)}
        in_doubt = [x for x in places if x not in others and not _NAMED_AS_WEIGHTS.search(str(x))]
    return Destination(folder, False, form, others, in_doubt)


def _form(like: Path) -> _Form:
    if like.is_file() and like.suffix != ".json" and not is_safetensors(like):
        return _Form(sources=(like,))
    arrays = jax.tree.leaves(read_checkpoint(like))
    files = sorted({array.file for array in arrays})
    if not all(map(is_safetensors, files)):
        return _Form(sources=(like,))
    if saved_spec(like) is not None:
        raise CheckpointError(
            f"{like} was written by save, and has only what trained. For `like`, pass the base."
        )
    index = None
    if like.is_dir():
        indexes = list(like.glob(f"*{_INDEX}"))
        if len(indexes) == 1 and not (like / _unsharded(indexes[0])).exists():
            [index] = indexes
    elif files != [like]:
        index = like
    names = {x: _SINGLE if x == like and x.suffix != _SUFFIX else x.name for x in files}
    return _Form(
        {array.name: names[array.file] for array in arrays},
        {name: open_safetensors(file)[1] for file, name in names.items()},
        index,
        (*files, index or like),
    )


def _check_file(file: Path, like: Path | None, form: _Form) -> None:
    if like and any(_is_same(file, source) for source in form.sources):
        raise _over_the_source(file, like)
    if like and (_is_same(file.parent, like) or _is_same(_real(file).parent, like)):
        raise CheckpointError(
            f"{file} is in {like}, the folder that is read, and would change what loads from it. "
            "Choose a path outside it."
        )
    _check_replaceable(file)
    indexes = (_read_index(index) for index in file.parent.glob(f"*{_INDEX}"))
    if any(file.name in index["weight_map"].values() for index in indexes if index):
        raise CheckpointError(
            f"{file} is one shard of a checkpoint. Export to its folder, or choose another path."
        )
    if not file.exists() and has_shards(file):
        raise CheckpointError(
            f"{file} would hide the shards of that name beside it from whatever loads their "
            "folder. Export to the folder, or choose another path."
        )


def _check_folder(folder: Path, like: Path | None, form: _Form) -> None:
    if not folder.exists():
        return
    if like and _is_same(folder, like):
        raise _over_the_source(folder, like)
    if not folder.is_dir():
        raise CheckpointError(
            f"{folder} is a file, but a path that does not end in {_SUFFIX} names a folder. "
            "Choose another path."
        )
    read = {_identity(step) for source in form.sources for step in _links(source)}
    for file in (folder / name for name in form.files):
        if like and file.exists() and _identity(file) in read:
            raise _over_the_source(file, like)
        _check_replaceable(file)
    # Loaders that find one index ignore the files that it does not list, but for the unsharded one.
    patterns = ["_METADATA", f"*{_INDEX}", f"*{_SUFFIX}"]
    if form.index_file and form.index_file.name.endswith(_INDEX):
        patterns[-1:] = [_SINGLE, _unsharded(form.index_file)]
    if rivals := {x.name for pattern in patterns for x in folder.glob(pattern)} - {*form.files}:
        raise CheckpointError(
            f"{folder} holds weights that a loader would prefer to the new ones, or mix with them. "
            f"Move these away, or choose another folder:\n{listed(rivals)}"
        )


def _check_replaceable(file: Path) -> None:
    if not file.exists() or (file.is_file() and file.stat().st_size == 0):
        return
    is_index = file.suffix == ".json"
    if not (_read_index(file) if is_index else is_safetensors(file)):
        raise CheckpointError(
            f"{file} exists, and is not {'an index of shards' if is_index else 'safetensors'}, so "
            "export does not replace it. Remove it, or choose another path."
        )
    if not is_index and saved_spec(file) is not None:
        raise CheckpointError(
            f"{file} is a fine-tuning that save wrote, which export never replaces. Choose another "
            "path."
        )


def _over_the_source(path: Path, like: Path) -> CheckpointError:
    return CheckpointError(
        f"writing {path} would replace the checkpoint that is read, {like}. export never writes "
        "over its own source. Choose another path, such as a new folder."
    )


def _read_index(file: Path) -> dict[str, Any]:
    """The contents of an index of shards, or nothing if the file is not one."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(index := json.loads(file.read_bytes()), dict) and "weight_map" in index:
            return index
    return {}


def _write_index(file: Path, like: Path, tensors: Sequence[Tensor]) -> None:
    index = json.loads(like.read_bytes())
    size = int(sum(tensor.nbytes for tensor in tensors))
    index["metadata"] = (index.get("metadata") or {}) | {"total_size": size}
    file.write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _unsharded(index: Path) -> str:
    return index.name.removesuffix(".index.json")


def _files(folder: Path, *skipped: Path) -> Iterator[Path]:
    """The places of a folder's files, through links, but not in hidden or skipped folders."""
    skipped = (*skipped, _real(folder))
    for entry in sorted(folder.glob("*")):
        if entry.is_file() and entry.name != ".git":
            yield Path(entry.name)
        elif entry.is_dir() and not entry.name.startswith(".") and _real(entry) not in skipped:
            yield from (entry.name / place for place in _files(entry, *skipped))


def _is_weights(folder: Path, place: Path, form: _Form) -> bool:
    """Whether a file holds the checkpoint's weights in some format, and not another part's."""
    if not _WEIGHTS.fullmatch(place.name) or _MODULE.fullmatch(place.parts[0]):
        return False
    if len(place.parts) == 1 or _SUFFIX not in place.name or place.parts[0] == "original":
        return True
    names = _read_index(folder / place).get("weight_map", ()) if place.suffix == ".json" else ()
    if place.suffix == _SUFFIX:
        with contextlib.suppress(CheckpointError):
            names = open_safetensors(folder / place)[0]
    return bool(names) and all(name in form.places for name in names)


def _is_old(folder: Path, place: Path, form: _Form) -> bool:
    """Whether a file holds weights that were neither written just now nor by `save`."""
    if str(place) in form.files or not _is_weights(folder, place, form):
        return False
    with contextlib.suppress(CheckpointError):
        return saved_spec(folder / place) is None
    return True


def _is_free(folder: Path, place: Path) -> bool:
    """Whether nothing is at this place, and neither a file nor a link leads to it."""
    above = (folder / x for x in place.parents[:-1] if (folder / x).exists())
    return not (folder / place).exists() and all(x.is_dir() and not x.is_symlink() for x in above)


def _links(path: Path) -> Iterator[Path]:
    """The path, and each one that its symbolic links lead through."""
    yield path
    if path.is_symlink():
        yield from _links(path.parent / path.readlink())


def _identity(entry: Path) -> tuple[int, ...]:
    """What tells an entry of a folder from all others, and from links to it in other folders."""
    folder = entry.parent.stat()
    return folder.st_dev, folder.st_ino, entry.lstat().st_ino


def _is_same(one: Path, other: Path) -> bool:
    return one.exists() and one.samefile(other)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
