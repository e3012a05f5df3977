"""Writing a checkpoint so that no failure and no slip of the path loses a file."""

import contextlib
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from unifreeze.errors import CheckpointError
from unifreeze.weights.files import has_shards, saved_spec
from unifreeze.weights.tensor_file import Tensor, write_tensors

_DRAFTS, _OLD = ".unifreeze-draft-", ".unifreeze-old-"
# `Path` makes `gs:/bucket` of `gs://bucket`. A single letter is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:[/\\]", re.IGNORECASE)


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that `save` may write for `path`, with symbolic links followed."""
    refuse_url(path, "save")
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


def refuse_url(path: str | os.PathLike[str], writer: str) -> None:
    """Refuse a path such as `gs://bucket`, in the name of the function that was given it."""
    if _URL.match(os.fspath(path)):
        raise CheckpointError(
            f"{writer} writes local files only. Write it here, and copy it to {path}."
        )


def write(file: Path, tensors: Sequence[Tensor], metadata: Mapping[str, str] | None) -> None:
    """Write a draft beside `file`, and put it in that file's place once it is complete."""
    with _draft(file.parent, file) as draft:
        write_tensors(draft, tensors, metadata)
        _finish(draft, file)
        draft.replace(file)


@contextlib.contextmanager
def draft_folder(folder: Path, together: Sequence[str]) -> Iterator[Path]:
    """Give an empty folder, whose files become those of `folder` if the block ends well.

    A new `folder` appears in one rename. In one that exists, old and new files with the names in
    `together` are never there at once, and the last name is the first to go and the last to come.
    """
    exists = folder.exists()
    with _draft(folder if exists else folder.parent, folder) as draft:
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _finish(file, folder / file.relative_to(draft))
        if exists:
            others = [x for x in _entries(draft, folder) if x not in map(Path, together)]
            _move_in(draft, folder, others, list(map(Path, together)))
        else:
            draft.rename(folder)


@contextlib.contextmanager
def _draft(folder: Path, target: Path) -> Iterator[Path]:
    """Give a free path in a hidden part of `folder`. A failure leaves nothing, not even folders."""
    missing = [x for x in (folder, *folder.parents) if not x.exists()]
    drafts = folder / f"{_DRAFTS}{secrets.token_hex(8)}"
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_abandoned_drafts(folder)
            drafts.mkdir(mode=0o700)
            with _locked(drafts):
                yield drafts / "draft"
        finally:
            _remove(drafts)
    except BaseException as error:
        for made in missing:
            with contextlib.suppress(OSError):
                made.rmdir()
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(target)
        raise


def _finish(draft: Path, file: Path) -> None:
    """Put a draft on the disk, with the mode of the file that it is to replace."""
    with draft.open("r+b") as written:
        os.fsync(written.fileno())
    if file.exists() and not file.is_symlink():
        shutil.copymode(file, draft)


def _entries(draft: Path, folder: Path) -> Iterator[Path]:
    """What must move from `draft` to `folder`. Subfolders that both have are merged."""
    for entry in sorted(draft.iterdir()):
        if entry.is_dir() and (folder / entry.name).is_dir():
            yield from (entry.name / x for x in _entries(entry, folder / entry.name))
        else:
            yield Path(entry.name)


def _move_in(draft: Path, folder: Path, others: list[Path], together: list[Path]) -> None:
    """Move the old entries out and the new ones in. Until the last move, a failure undoes all."""
    # The old files wait outside the drafts, so that they outlive a kill or a failure to undo.
    old = folder / f"{_OLD}{secrets.token_hex(8)}"
    # A lone file replaces the old one in a single step.
    leaving = [*(together[::-1] if len(together) > 1 else ()), *others]
    moves = [(folder / x, old / x) for x in leaving if os.path.lexists(folder / x)]
    moves += [(draft / x, folder / x) for x in (*others, *together)]
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
    finally:
        if (draft / together[-1]).exists():
            for source, target in reversed(moves):
                if not os.path.lexists(source):
                    target.replace(source)
        _remove(old)


def _remove(folder: Path) -> None:
    """Remove a folder if it is there. Large files take a while, so Ctrl-C does not cut it short."""
    try:
        shutil.rmtree(folder, ignore_errors=True)
    except KeyboardInterrupt:
        shutil.rmtree(folder, ignore_errors=True)
        raise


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
