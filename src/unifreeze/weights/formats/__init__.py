"""One reader per file format. Each lists the arrays by their keys, and loads none of them."""

from unifreeze.weights.formats.msgpack import is_msgpack_map, list_msgpack
from unifreeze.weights.formats.npz import list_npz, refuse_pickle
from unifreeze.weights.formats.orbax import list_orbax
from unifreeze.weights.formats.safetensors import (
    READABLE,
    SAFETENSORS_DTYPES,
    list_index,
    list_safetensors,
    open_safetensors,
)

__all__ = [
    "READABLE",
    "SAFETENSORS_DTYPES",
    "is_msgpack_map",
    "list_index",
    "list_msgpack",
    "list_npz",
    "list_orbax",
    "list_safetensors",
    "open_safetensors",
    "refuse_pickle",
]
