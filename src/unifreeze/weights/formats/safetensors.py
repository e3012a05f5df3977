"""safetensors files, and the indexes of their shards."""

import functools
import json
import math
from pathlib import Path
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np

from unifreeze.errors import CheckpointError
from unifreeze.weights.file_array import FileArray, Listing, reading
from unifreeze.weights.formats.listed_file import ListedFile
from unifreeze.weights.formats.raw_array import RawArray

SAFETENSORS_DTYPES: dict[str, np.dtype] = {
    code: jnp.dtype(name)
    for code, name in {
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "C64": "complex64",
        "BOOL": "bool",
    }.items()
}
READABLE = [dtype for code, dtype in SAFETENSORS_DTYPES.items() if not code.startswith("F8")]
"""What `save` may write: the safetensors library cannot give 8-bit floats back to NumPy."""

_PACKED = {
    "F4": (jnp.dtype("float4_e2m1fn"), 4),
    "F6_E2M3": (jnp.dtype("float6_e2m3fn"), 6),
    "F6_E3M2": (jnp.dtype("float6_e3m2fn"), 6),
}
_DTYPE_AND_BITS = {code: (x, 8 * x.itemsize) for code, x in SAFETENSORS_DTYPES.items()} | _PACKED
LARGEST_HEADER = 100_000_000


def is_safetensors(file: Path) -> bool:
    """Whether this is a file that starts as safetensors do."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(9)[4:] == b"\0\0\0\0{"


def open_safetensors(file: Path) -> tuple[dict[str, FileArray], dict[str, str]]:
    """The arrays by name, and the metadata.

    The safetensors library does not read them, since it maps the file, and every page that is read
    then counts as the process's memory.
    """
    with reading(file, "it as safetensors"):
        listed = ListedFile(file)
        stream = listed.stream()
        length = int.from_bytes(stream.read(8), "little")
        if length > min(LARGEST_HEADER, listed.size - 8):
            raise ValueError("its header is too long")
        header = json.loads(stream.read(length).decode())
        metadata = header.pop("__metadata__", None) or {}
        if not all(isinstance(text, str) for text in metadata.values()):
            raise ValueError("its metadata is not text")
        arrays = {name: _array(listed, name, header[name], 8 + length) for name in sorted(header)}
        spans = sorted(entry["data_offsets"] for entry in header.values())
        starts, stops = [start for start, _ in spans], [stop for _, stop in spans]
        if [*starts, listed.size - 8 - length] != [0, *stops]:
            raise ValueError("its tensors do not fill it exactly")
    return arrays, metadata


def _array(listed: ListedFile, name: str, entry: dict[str, Any], data_start: int) -> FileArray:
    code, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if code not in _DTYPE_AND_BITS:
        raise CheckpointError(f"{listed.path}: '{name}' has the unsupported dtype {code}")
    dtype, bits = _DTYPE_AND_BITS[code]
    for number in (*shape, start, stop):
        if type(number) is not int or number < 0:
            raise ValueError(f"'{name}' has {number!r} for a size")
    if math.prod(shape) * bits != 8 * (stop - start):
        raise ValueError(f"the size of '{name}' does not fit its shape")
    if code in _PACKED:
        refuse = functools.partial(_refuse_packed, listed.path, name, code)
        return FileArray(listed.path, name, shape, dtype, refuse)
    raw = RawArray(listed, shape, dtype, ((data_start + start, stop - start),))
    return FileArray(listed.path, name, shape, dtype, raw.read, raw.read_tile)


def _refuse_packed(file: Path, name: str, code: str) -> NoReturn:
    raise CheckpointError(
        f"{file}: '{name}' is {code}, whose values are packed into less than a byte each and "
        "cannot be loaded. Leave it out, or use a checkpoint that has it in a wider dtype."
    )


def list_safetensors(*files: Path) -> Listing:
    listing: Listing = {}
    for file in files:
        for name, array in open_safetensors(file)[0].items():
            if (other := listing.setdefault((name,), array)) is not array:
                raise CheckpointError(
                    f"{other.file} and {file} both hold '{name}', so they are not shards of one "
                    "checkpoint. Name the file that you mean."
                )
    return listing


def list_index(file: Path) -> Listing:
    """A `model.safetensors.index.json`, which says which file beside it holds each array."""
    with reading(file, "it as JSON"):
        index = json.loads(file.read_bytes())
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise CheckpointError(
            f"{file} is not an index of safetensors shards: it has no 'weight_map'"
        )
    shards = sorted(set(places.values()))
    for shard in shards:
        if Path(shard).name != shard or not (file.parent / shard).is_file():
            raise CheckpointError(
                f"{file} lists the shard {shard!r}, which is not a file beside it"
            )
    listing = list_safetensors(*(file.parent / shard for shard in shards))
    for name, shard in places.items():
        if (name,) not in listing:
            raise CheckpointError(f"{file} says that '{name}' is in {shard}, but it is not")
    return listing
