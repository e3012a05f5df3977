"""Orbax's checkpoints: a JSON file that names the leaves, and a Zarr array for each of them.

TensorStore reads the arrays, since each call of Orbax's `restore` walks the whole tree.
"""

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unifreeze.errors import import_extra
from unifreeze.weights.file_array import FileArray, Listing, reading
from unifreeze.weights.formats.listed_file import ListedFile

_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_MANIFEST = "manifest.ocdbt"
_INDEX_CACHE = {"cache_pool#index": {"total_bytes_limit": 2**30}}
"""OCDBT's index is decoded again for each array unless it is kept. Arrays are not kept in it."""


def list_orbax(folder: Path) -> Listing:
    """Its arrays give no tiles, since a compressed chunk is usually a whole array or shard."""
    tensorstore = import_extra("tensorstore", "files", folder)
    listing: Listing = {}
    with reading(folder, "it as an Orbax checkpoint"):
        described = ListedFile(folder / "_METADATA")
        metadata = json.load(described.stream())
        if (is_ocdbt := metadata.get("use_ocdbt")) is None:
            is_ocdbt = (folder / _MANIFEST).exists()
        # OCDBT never rewrites a file of data, so the manifest stands for them all.
        shared = [described, ListedFile(folder / _MANIFEST)] if is_ocdbt else [described]
        place: dict[str, Any] = {"driver": "file", "path": f"{folder.resolve()}/"}
        if is_ocdbt:
            place = {"driver": "ocdbt", "base": place, "cache_pool": "cache_pool#index"}
        context = tensorstore.Context(_INDEX_CACHE)
        root = tensorstore.KvStore.open(place, context=context).result()
        spec = tensorstore.Spec(_zarr_spec(metadata))
        opening = {}
        for keys in _array_keys(metadata):
            name = ".".join(keys)
            files = shared if is_ocdbt else [*shared, *_files_under(folder / name)]
            store = tensorstore.open(
                spec, kvstore=root / f"{name}/", open=True, read=True, context=context
            )
            opening[keys] = name, files, store
        for keys, (name, files, future) in opening.items():
            store = future.result()
            load = functools.partial(_read, tensorstore, store, files)
            dtype = np.dtype(store.dtype.name)
            listing[keys] = FileArray(folder, name, tuple(store.shape), dtype, load)
    return listing


def _zarr_spec(metadata: dict[str, Any]) -> dict[str, Any]:
    return {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "recheck_cached_data": False,
        "recheck_cached_metadata": False,
        # Older releases left out chunks of zeros. In newer ones, a missing chunk is damage.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
    }


def _array_keys(metadata: dict[str, Any]) -> list[tuple[str, ...]]:
    return [
        tuple(str(step["key"]) for step in leaf["key_metadata"])
        for leaf in metadata["tree_metadata"].values()
        if leaf["value_metadata"]["value_type"] in _ARRAY_TYPES
        and not leaf["value_metadata"].get("skip_deserialize")
    ]


def _files_under(folder: Path) -> list[ListedFile]:
    return [ListedFile(Path(place, name)) for place, _, names in os.walk(folder) for name in names]


def _read(tensorstore: Any, store: Any, files: Sequence[ListedFile]) -> np.ndarray:
    try:
        array = np.empty(store.shape, np.dtype(store.dtype.name))
        tensorstore.array(array, copy=False, write=True).write(store).result()
        return array
    finally:
        for file in files:
            file.check()
