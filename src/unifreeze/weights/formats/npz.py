"""NumPy's .npz: a zip archive with one .npy file for each array."""

import functools
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from unifreeze.errors import CheckpointError
from unifreeze.weights.file_array import FileArray, Listing, reading
from unifreeze.weights.formats.listed_file import ListedFile
from unifreeze.weights.formats.raw_array import RawArray, bytes_of
from unifreeze.weights.values.tiles import Tile

_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a member of a zip archive. It ends with the lengths of two more fields."""
_STEP = 2**18


class _Header(NamedTuple):
    """The start of a .npy file."""

    text: bytes
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype


def list_npz(file: Path) -> Listing:
    """Arrays come in this machine's byte order, since JAX takes no other."""
    listing: Listing = {}
    with reading(file, "it as .npz"):
        listed = ListedFile(file)
        archive = zipfile.ZipFile(stream := listed.stream())
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                problem = f"is a zip archive that holds {member.filename!r}, not an .npz"
                raise refuse_pickle(file, problem)
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as content:
                header = _read_header(content)
            if header.dtype.hasobject:
                raise refuse_pickle(file, f"holds '{name}' as a pickled object")
            if header.dtype.kind == "V" and header.dtype != jnp.bfloat16:
                raise CheckpointError(
                    f"{file}: '{name}' is {header.dtype}, bytes whose dtype was not saved"
                )
            if header.dtype.kind in "SUMm":
                continue
            size = math.prod(header.shape) * header.dtype.itemsize
            if len(header.text) + size != member.file_size or min(header.shape, default=0) < 0:
                raise ValueError(f"the size of '{name}' does not fit its shape")
            if member.compress_type == zipfile.ZIP_STORED:
                extent = (_content_start(stream, member) + len(header.text), size)
                raw = RawArray(listed, header.shape, header.dtype, (extent,), header.fortran)
                load = functools.partial(_read_stored, raw, member, header)
                check_once = functools.cache(functools.partial(_check_crc, archive, member))
                load_tile = functools.partial(_read_tile, raw, check_once)
            else:
                load, load_tile = functools.partial(_read_compressed, archive, member, header), None
            dtype = header.dtype if header.dtype.isnative else header.dtype.newbyteorder("=")
            listing[(name,)] = FileArray(file, name, header.shape, dtype, load, load_tile)
    return listing


def refuse_pickle(file: Path, problem: str) -> CheckpointError:
    """The error for a file that is a pickle or may hold one."""
    return CheckpointError(
        f"{file} {problem}. Pickles can run code and are never opened: if you trust this one, "
        "load it yourself and pass the arrays, or convert it to safetensors."
    )


def _read_header(content: IO[bytes]) -> _Header:
    start = content.read(12)
    width = 2 if start[npy.MAGIC_LEN - 2 : npy.MAGIC_LEN] == b"\1\0" else 4
    length = int.from_bytes(start[npy.MAGIC_LEN :][:width], "little")
    return _parse_header(start + content.read(min(length + width, 2**16) - 4))


@functools.lru_cache(maxsize=2**8)
def _parse_header(text: bytes) -> _Header:
    stream = io.BytesIO(text)
    is_short = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    # NumPy writes bfloat16 as two anonymous bytes.
    return _Header(text, shape, fortran, jnp.dtype(jnp.bfloat16) if dtype == "V2" else dtype)


def _content_start(stream: IO[bytes], member: zipfile.ZipInfo) -> int:
    stream.seek(member.header_offset)
    lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    return member.header_offset + _LOCAL_HEADER.size + sum(lengths)


def _read_stored(raw: RawArray, member: zipfile.ZipInfo, header: _Header) -> np.ndarray:
    array = raw.read()
    content = bytes_of(array.T if raw.fortran else array)
    if zlib.crc32(content, zlib.crc32(header.text)) != member.CRC:
        raise ValueError("its CRC does not match")
    return _native(array)


def _check_crc(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """The archive does so when the last byte is read."""
    with archive.open(member) as content:
        while content.read(_STEP):
            pass


def _read_tile(raw: RawArray, check_once: Callable[[], None], tile: Tile) -> np.ndarray:
    check_once()
    return _native(raw.read_tile(tile))


def _read_compressed(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, header: _Header
) -> np.ndarray:
    """The archive checks the CRC when the last byte is read."""
    array = np.empty(header.shape[::-1] if header.fortran else header.shape, header.dtype)
    memory = bytes_of(array)
    with archive.open(member) as content:
        content.read(len(header.text))
        for start in range(0, len(memory), _STEP):
            memory[start : start + _STEP] = content.read(_STEP)
    return _native(array.T if header.fortran else array)


def _native(array: np.ndarray) -> np.ndarray:
    if array.dtype.isnative:
        return array
    return array.byteswap(inplace=True).view(array.dtype.newbyteorder("="))
