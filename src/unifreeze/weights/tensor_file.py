"""A safetensors writer that holds one part of one array at a time."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.weights.formats.safetensors import LARGEST_HEADER, SAFETENSORS_DTYPES
from unifreeze.weights.values.tiles import Tile

_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
# The library's order. Wide dtypes come first, so that every tensor is aligned.
_ORDER = (
    *("U64", "I64", "F64", "C64", "F32", "U32", "I32"),
    *("BF16", "F16", "U16", "I16"),
    *("F8_E5M2FNUZ", "F8_E4M3FNUZ", "F8_E8M0", "F8_E4M3", "F8_E5M2", "I8", "U8", "BOOL"),
)
_METADATA = "__metadata__"
_LONG_ROW, _BLOCK = 2**16, 2**20


class Tensor(NamedTuple):
    """An array to write, whose values are asked for only when their turn comes."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    parts: Callable[[], Iterable[tuple[Tile, np.ndarray]]]
    """Gives disjoint tiles that cover the array, each with values of its shape and this dtype."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def check_tensors(tensors: Sequence[Tensor]) -> None:
    """Refuse names and dtypes that safetensors cannot hold."""
    counts = Counter(tensor.name for tensor in tensors)
    for name, _, dtype, _ in tensors:
        if counts[name] > 1:
            raise SpecError(f"{counts[name]} arrays are named '{name}', and a file holds only one")
        if name == _METADATA:
            raise SpecError(f"safetensors keeps the name '{name}' for itself; rename that array")
        if dtype not in _CODES:
            raise SpecError(f"'{name}' is {dtype}, which safetensors cannot hold; cast it")


def write_tensors(
    file: Path, tensors: Sequence[Tensor], metadata: Mapping[str, str] | None
) -> None:
    """Write `file` in place. The tensors are asked for their parts once, in the order given."""
    check_tensors(tensors)
    header, starts = _header(tensors, metadata)
    with file.open("w+b") as stream:
        stream.write(header)
        stream.truncate(len(header) + sum(tensor.nbytes for tensor in tensors))
        for tensor in tensors:
            _write_parts(stream, len(header) + starts[tensor.name], tensor)


def _header(
    tensors: Sequence[Tensor], metadata: Mapping[str, str] | None
) -> tuple[bytes, dict[str, int]]:
    """The bytes before the data, and where in the data each tensor starts."""
    entries: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    starts, end = {}, 0
    for tensor in sorted(tensors, key=lambda x: (_ORDER.index(_CODES[x.dtype]), x.name)):
        starts[tensor.name], end = end, end + tensor.nbytes
        entries[tensor.name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (starts[tensor.name], end),
        }
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":"), default=int).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LARGEST_HEADER:
        raise SpecError("the names and the metadata take over 100 MB, which safetensors refuses")
    return len(text).to_bytes(8, "little") + text, starts


def _write_parts(stream: BinaryIO, start: int, tensor: Tensor) -> None:
    name, shape, dtype, parts = tensor
    count = 0
    for tile, values in parts():
        sizes = tuple(len(range(length)[part]) for length, part in zip(shape, tile, strict=True))
        if (values.shape, values.dtype) != (sizes, dtype):
            raise ValueError(
                f"a part of '{name}' is {values.dtype}{list(values.shape)}, "
                f"not {dtype}{list(sizes)}"
            )
        if values.size:
            _put(stream, start, shape or (1,), tile or (slice(0, 1),), np.atleast_1d(values))
        count += values.size
        del values
    if count != math.prod(shape):
        raise ValueError(f"the parts of '{name}' have {count} of its {math.prod(shape)} elements")


def _put(
    stream: BinaryIO, start: int, shape: tuple[int, ...], tile: Tile, values: np.ndarray
) -> None:
    """Write a tile of the array that lies at `start`, a small block of rows at a time.

    Short rows that the tile fills only in part are read back and patched, since a layer on the last
    axis would otherwise take a write for each element.
    """
    row = math.prod(shape[1:]) * values.itemsize
    start += tile[0].indices(shape[0])[0] * row
    if row > _LONG_ROW:
        for i, inner in enumerate(values):
            _put(stream, start + i * row, shape[1:], tile[1:], inner)
        return
    step = _BLOCK // row
    for i in range(0, len(values), step):
        rows = values[i : i + step]
        if rows.shape[1:] == shape[1:]:
            block = np.ascontiguousarray(rows)
        else:
            stream.seek(start + i * row)
            found = bytearray(stream.read(len(rows) * row))
            block = np.frombuffer(found, values.dtype).reshape(len(rows), *shape[1:])
            block[:, *tile[1:]] = rows
        stream.seek(start + i * row)
        stream.write(block.reshape(-1).view(np.uint8).data)
