"""Writing a checkpoint so that no failure and no slip of the path loses a file."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from unifreeze.errors import CheckpointError, import_extra
from unifreeze.weights.files import has_shards, saved_spec

_DRAFTS = ".unifreeze-draft-"
# `Path` makes `gs:/bucket` of `gs://bucket`. A single letter is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:[/\\]", re.IGNORECASE)


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that `save` may write for `path`, with symbolic links followed."""
    if _URL.match(os.fspath(path)):
        raise CheckpointError(f"save writes local files only. Save to one, and copy it to {path}.")
    file = Path(os.path.realpath(path))
    if file.exists() and not (file.is_file() and _is_replaceable(file)):
        raise CheckpointError(
            f"{path} exists, and is not a file that save wrote. save keeps only what trains, so it "
            "never replaces anything else, such as the base model. Choose another path."
        )
    if not file.exists() and has_shards(file):
        raise CheckpointError(
            f"{path} would hide the shards of that name beside it from whatever loads their "
            "folder. Choose another path."
        )
    return file


def write(file: Path, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """Write a draft beside `file`, and put it in that file's place once it is complete."""
    safetensors = import_extra("safetensors.numpy", "files", file)
    file.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(file.parent)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=_DRAFTS) as name, _locked(Path(name)):
        draft = Path(name, "draft")
        draft.touch()
        mode = (file if file.exists() else draft).stat().st_mode
        try:
            safetensors.save_file(arrays, draft, metadata)
        except import_extra("safetensors", "files", file).SafetensorError as error:
            raise OSError(f"cannot write {file}: {error}") from error
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)  # safetensors makes its files private, whatever the umask.
        draft.replace(file)


def _is_replaceable(file: Path) -> bool:
    with contextlib.suppress(CheckpointError):
        return file.stat().st_size == 0 or saved_spec(file) is not None
    return False


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove what killed processes left. A running save locks its folder before it writes."""
    for drafts in folder.glob(f"{_DRAFTS}*"):
        with contextlib.suppress(OSError):
            sizes = {file.name: file.stat().st_size for file in drafts.iterdir()}
            if {"lock", "draft"} <= sizes.keys() and any(sizes.values()):
                with _locked(drafts) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(drafts)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Try for a lock that ends with the process, and give whether it was got."""
    with (folder / "lock").open("a") as lock:
        is_held = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_held = True
        yield is_held
