"""Flax's msgpack files. They are parsed here, since the libraries cannot step over an array."""

import functools
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from unifreeze.weights.file_array import FileArray, Listing, reading
from unifreeze.weights.formats.listed_file import ListedFile
from unifreeze.weights.formats.raw_array import RawArray

_CHUNKED = "__msgpack_chunked_array__"
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
"""The types of Flax's extensions."""


def _first_bytes() -> dict[int, tuple[str, Any, struct.Struct | None]]:
    """For a value's first byte: its kind, and its value or length, or else how that follows."""
    table: dict[int, tuple[str, Any, struct.Struct | None]] = {}
    for first, kind, values in (
        (0x00, "plain", range(128)),
        (0x80, "map", range(16)),
        (0x90, "list", range(16)),
        (0xA0, "text", range(32)),
        (0xC0, "plain", [None]),
        (0xC2, "plain", [False, True]),
        (0xD4, "extension", [1, 2, 4, 8, 16]),
        (0xE0, "plain", range(-32, 0)),
    ):
        table |= {first + i: (kind, value, None) for i, value in enumerate(values)}
    for first, kind, codes in (
        (0xC4, "bytes", "BHI"),
        (0xC7, "extension", "BHI"),
        (0xCA, "plain", "fdBHIQbhiq"),
        (0xD9, "text", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    ):
        table |= {first + i: (kind, None, struct.Struct(f">{x}")) for i, x in enumerate(codes)}
    return table


_FIRST_BYTES = _first_bytes()


def is_msgpack_map(byte: int) -> bool:
    """Whether a dict starts with this byte."""
    return byte in _FIRST_BYTES and _FIRST_BYTES[byte][0] == "map"


def list_msgpack(file: Path) -> Listing:
    """The arrays and numbers in its nested dicts, and in those of its lists that hold arrays."""
    listing: Listing = {}
    with reading(file, "it as Flax msgpack"):
        parser = _Parser(ListedFile(file))
        if not isinstance(tree := parser.value(), dict) or not parser.is_at_end():
            raise ValueError("it is not one dict of arrays")
        for keys, leaf in _leaves(tree, ()):
            name = ".".join(keys)
            if isinstance(leaf, RawArray):
                array = FileArray(file, name, leaf.shape, leaf.dtype, leaf.read, leaf.read_tile)
                listing[keys] = array
            elif isinstance(leaf, (int, float, complex)):
                load = functools.partial(np.array, leaf)
                listing[keys] = FileArray(file, name, (), load().dtype, load)
    return listing


class _Parser:
    """It reads values in turn, and gives a `RawArray` for each array."""

    def __init__(self, file: ListedFile) -> None:
        self._file, self._stream = file, file.stream()

    def is_at_end(self) -> bool:
        return self._stream.tell() == self._file.size

    def value(self) -> Any:
        kind, number = self._head()
        if kind == "plain":
            return number
        if kind == "text":
            return self._bytes(number).decode()
        if kind == "list":
            return [self.value() for _ in range(number)]
        if kind == "map":
            return self._map(number)
        if kind == "extension":
            return self._extension(number)
        self._stream.seek(number, os.SEEK_CUR)
        return None

    def _head(self) -> tuple[str, Any]:
        if not (first := self._stream.read(1)) or first[0] not in _FIRST_BYTES:
            raise ValueError("a value is missing")
        kind, number, follows = _FIRST_BYTES[first[0]]
        return kind, follows.unpack(self._bytes(follows.size))[0] if follows else number

    def _bytes(self, count: int) -> bytes:
        if count > self._file.size or len(found := self._stream.read(count)) < count:
            raise EOFError("it ends too soon")
        return found

    def _map(self, count: int) -> dict[str, Any] | RawArray:
        found = {self._key(): self.value() for _ in range(count)}
        return _joined(found) if _CHUNKED in found else found

    def _key(self) -> str:
        kind, number = self._head()
        if kind == "text":
            return self._bytes(number).decode()
        if kind not in ("plain", "bytes"):
            raise ValueError("a key is neither text nor a number")
        return str(self._bytes(number) if kind == "bytes" else number)

    def _extension(self, length: int) -> RawArray | complex | None:
        code = self._bytes(1)[0]
        end = self._stream.tell() + length
        found = None
        if code in (_ARRAY, _SCALAR):
            found = self._array(end)
        elif code == _COMPLEX:
            found = complex(*self.value())
        self._stream.seek(end)
        return found

    def _array(self, end: int) -> RawArray:
        """An array is a list of its shape, its dtype's name and its bytes."""
        start, shape, dtype = self._head(), _shape(self.value()), jnp.dtype(self.value())
        (kind, size), place = self._head(), self._stream.tell()
        if (start, kind, place + size) != (("list", 3), "bytes", end) or dtype.hasobject:
            raise ValueError("an array is malformed")
        if size != math.prod(shape) * dtype.itemsize:
            raise ValueError("the size of an array does not fit its shape")
        return RawArray(self._file, shape, dtype, ((place, size),))


def _joined(chunked: dict[str, Any]) -> RawArray:
    """The array that Flax cut into vectors, as it does above 1 GiB."""
    lengths, chunks = (
        [chunked[key][str(i)] for i in range(len(chunked[key]))] for key in ("shape", "chunks")
    )
    shape, first = _shape(lengths), chunks[0]
    count = sum(math.prod(chunk.shape) for chunk in chunks)
    if count != math.prod(shape) or any(chunk.dtype != first.dtype for chunk in chunks):
        raise ValueError("the chunks of an array do not fit it")
    return RawArray(first.file, shape, first.dtype, [x for chunk in chunks for x in chunk.extents])


def _shape(lengths: list[Any]) -> tuple[int, ...]:
    for length in lengths:
        if type(length) is not int or length < 0:
            raise ValueError(f"an array has {length!r} for a size")
    return tuple(lengths)


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """`to_bytes` makes dicts of lists, but `msgpack_serialize` keeps them."""
    if not isinstance(value, (dict, list)):
        yield keys, value
        return
    items = value.items() if isinstance(value, dict) else enumerate(value)
    found = [leaf for key, item in items for leaf in _leaves(item, (*keys, str(key)))]
    # A list of plain numbers is a setting, such as a shape.
    if isinstance(value, dict) or any(isinstance(leaf, RawArray) for _, leaf in found):
        yield from found
