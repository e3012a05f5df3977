"""One reader per file format. Each lists the arrays by their keys, and loads none that it keeps."""

import functools
import mmap
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from unifreeze.backends.protocol import plain_keys
from unifreeze.errors import CheckpointError, import_extra
from unifreeze.weights.file_array import FileArray, Listing, reading
from unifreeze.weights.formats.safetensors import (
    READABLE,
    SAFETENSORS_DTYPES,
    list_index,
    list_safetensors,
    open_safetensors,
)

__all__ = ["READABLE", "SAFETENSORS_DTYPES", "list_index", "list_safetensors", "open_safetensors"]


def list_npz(file: Path) -> Listing:
    def load(member: str, dtype: np.dtype) -> np.ndarray:
        with zipfile.ZipFile(file) as archive, archive.open(member) as stream:
            return npy.read_array(stream, allow_pickle=False).view(dtype)

    listing: Listing = {}
    with reading(file, "it as .npz"), zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            if not member.endswith(".npy"):
                raise refuse_pickle(file, f"is a zip archive that holds {member!r}, not an .npz")
            with archive.open(member) as stream:
                short = npy.read_magic(stream) == (1, 0)
                read_header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
                shape, _, dtype = read_header(stream)
            name = member.removesuffix(".npy")
            if dtype.hasobject:
                raise refuse_pickle(file, f"holds '{name}' as a pickled object")
            if dtype == "V2":  # NumPy writes bfloat16 as two anonymous bytes.
                dtype = jnp.dtype(jnp.bfloat16)
            elif dtype.kind == "V":
                raise CheckpointError(
                    f"{file}: '{name}' is {dtype}, bytes whose dtype was not saved"
                )
            if dtype.kind not in "SUMm":
                loader = functools.partial(load, member, dtype)
                listing[(name,)] = FileArray(file, name, shape, dtype, loader)
    return listing


def refuse_pickle(file: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{file} {problem}. Pickles can run code and are never opened: if you trust this one, "
        "load it yourself and pass the arrays, or convert it to safetensors."
    )


def is_msgpack_map(byte: int) -> bool:
    return 0x80 <= byte <= 0x8F or byte in (0xDE, 0xDF)


def list_msgpack(file: Path) -> Listing:
    """Flax decodes one array at a time, since all at once would hold the file in memory twice."""
    flax = import_extra("flax.serialization", "flax", file)
    msgpack = import_extra("msgpack", "flax", file)

    def load(start: int, stop: int) -> Any:
        with file.open("rb") as stream:
            stream.seek(start)
            return flax.msgpack_restore(stream.read(stop - start))

    def spans(keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], int, int]]:
        start = unpacker.tell()
        if is_msgpack_map(data[start]):
            count = unpacker.read_map_header()
            inside = [x for _ in range(count) for x in spans((*keys, str(unpacker.unpack())))]
            if not inside or inside[0][0][len(keys)] != "__msgpack_chunked_array__":
                yield from inside
                return
        else:
            unpacker.skip()
        yield keys, start, unpacker.tell()

    listing: Listing = {}
    with (
        reading(file, "it as Flax msgpack"),
        file.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        limit = min(len(data), 2**31 - 1)
        unpacker = msgpack.Unpacker(stream, max_buffer_size=limit, strict_map_key=False)
        found = list(spans(()))
        if unpacker.tell() != len(data) or not is_msgpack_map(data[0]):
            raise ValueError("it is not one dict of arrays")
        for keys, start, stop in found:
            value = load(start, stop)
            if isinstance(value, (np.ndarray, np.generic, int, float, complex)):
                array, loader = np.asarray(value), functools.partial(load, start, stop)
                listing[keys] = FileArray(file, ".".join(keys), array.shape, array.dtype, loader)
    return listing


def list_orbax(folder: Path) -> Listing:
    orbax = import_extra("orbax.checkpoint", "files", folder)
    checkpointer, where = orbax.PyTreeCheckpointer(), folder.resolve()

    def load(i: int) -> Any:
        wanted = [0 if j == i else orbax.PLACEHOLDER for j in range(len(pairs))]
        as_numpy = [orbax.RestoreArgs(restore_type=np.ndarray)] * len(pairs)
        args = orbax.args.PyTreeRestore(treedef.unflatten(wanted), treedef.unflatten(as_numpy))
        return jax.tree.leaves(checkpointer.restore(where, args=args))[i]

    listing: Listing = {}
    with reading(folder, "it as an Orbax checkpoint"):
        tree = checkpointer.metadata(where).item_metadata.tree
        pairs, treedef = jax.tree_util.tree_flatten_with_path(tree)
        for i, (path, leaf) in enumerate(pairs):
            if isinstance(leaf, orbax.metadata.ArrayMetadata):
                keys, loader = tuple(map(str, plain_keys(path))), functools.partial(load, i)
                shape, dtype = tuple(leaf.shape), np.dtype(leaf.dtype)
                listing[keys] = FileArray(folder, ".".join(keys), shape, dtype, loader)
    return listing
