"""The metadata of a file that `save` wrote. docs/weights.md describes it, and it must stay so."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from unifreeze.backends.layouts import CONVOLUTIONS, Arrangement, WeightLayout, arrangement
from unifreeze.backends.protocol import Backend
from unifreeze.backends.registry import BUILT_IN, backend_of_family, family_of, statistic_finder
from unifreeze.errors import CheckpointError
from unifreeze.regions.grid import as_mask
from unifreeze.regions.region import Region
from unifreeze.view.paths import dotted
from unifreeze.weights.conversions import common
from unifreeze.weights.file_array import reading
from unifreeze.weights.files import FORMAT_KEY, SPEC_KEY
from unifreeze.weights.formats import open_safetensors
from unifreeze.weights.model import ModelArray

VERSION = 1
_MODEL_KEY = "unifreeze.model"
_FINGERPRINT_KEY = "unifreeze.fingerprint"
_CHECKSUM_KEY = "unifreeze.checksum"


class SavedArray(NamedTuple):
    """One array of the model that was saved."""

    part: ModelArray
    saved: Region | None
    digests: tuple[str | None, ...]
    """Of what was not saved: one per layer of a stack, and `None` where nothing is left."""

    @property
    def name(self) -> str:
        return dotted(self.part.names[0])


def digests(part: ModelArray, saved: Region | None, array: np.ndarray) -> tuple[str | None, ...]:
    """Equal for the same frozen values in any layout, and after a cast to bfloat16."""
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        bits = _rounded(np.real(array)).astype("<u4") << 16 | _rounded(np.imag(array))
    else:
        bits = _rounded(array) if jnp.issubdtype(array.dtype, jnp.floating) else array.astype("<i8")
    gone = as_mask(saved) if saved else np.zeros(part.shape, bool)
    bits[gone] = 0

    def layers(whole: np.ndarray) -> Iterable[np.ndarray]:
        return [whole] if part.stack is None else np.moveaxis(whole, part.stack, 0)

    def digest(layer: np.ndarray) -> str:
        if part.layout.category in ("matrix", "table"):
            layer = common(layer, _arrangement(part.layout, layer.ndim))
        return hashlib.sha256(np.ascontiguousarray(layer).data).hexdigest()[:16]

    pairs = zip(layers(bits), layers(gone), strict=True)
    return tuple(None if trained.all() else digest(layer) for layer, trained in pairs)


def recordable(part: ModelArray) -> WeightLayout:
    """The layout of `part` as format 1 can say it, which is without a meaning for each axis.

    A convolution that its own family does not explain is recorded as one of a built-in family
    that stores it alike. Any other such array is recorded as having no known order.
    """
    own, plain = part.layout, part.layout._replace(axes=())
    if own.category != "matrix" or (not own.axes and _built_in(own.family)):
        return plain
    rank = len(own.axes) or len(part.shape) - (part.stack is not None)
    others = (
        WeightLayout(family_of(b), b.weight_name or "", "matrix", b.layout, layer, typed=True)
        for b in BUILT_IN
        for layer in b.transposed_axes
        if rank > 2 and own.layer in CONVOLUTIONS[1:]
    )
    wanted = arrangement(own, rank, 0, own.layer)
    fitting = (layout for layout in (plain, *others) if _arrangement(layout, rank) == wanted)
    return next(fitting, plain._replace(order=None))


def _built_in(family: str) -> Backend | None:
    return next((backend for backend in BUILT_IN if family_of(backend) == family), None)


def _arrangement(layout: WeightLayout, rank: int) -> Arrangement:
    """The order in which format 1 hashes one layer. No registered backend may change it."""
    is_usual = not _built_in(layout.family) or (rank == 2 and layout.order == "out_in")
    return arrangement(layout, rank, 0, None if is_usual else layout.layer)


def _shares_names(family: str) -> bool:
    """Where two families have the same names, `sure` is about the family and not the layer."""
    own = _built_in(family)
    return any(
        own and b.weight_name == own.weight_name and family_of(b) != family for b in BUILT_IN
    )


def _rounded(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        bits = array.astype(np.float32, copy=False).astype(jnp.bfloat16).view("<u2")
    # Adding a zero update, as optax does, may turn -0.0 and denormals into 0.
    bits[bits & 0x7F80 == 0] = 0
    return bits


def metadata(
    spec: str, records: Sequence[SavedArray], arrays: Mapping[str, np.ndarray]
) -> dict[str, str]:
    frozen = sorted(digest for record in records for digest in record.digests if digest)
    found = {
        FORMAT_KEY: str(VERSION),
        SPEC_KEY: spec,
        _MODEL_KEY: json.dumps(list(map(_encode, records)), separators=(",", ":")),
        _FINGERPRINT_KEY: hashlib.sha256("".join(frozen).encode()).hexdigest(),
    }
    return found | {_CHECKSUM_KEY: _checksum(found, arrays)}


def load(file: Path) -> tuple[list[SavedArray], dict[str, np.ndarray]]:
    """The records, and the saved arrays by name."""
    stored, found = open_safetensors(file)
    if FORMAT_KEY not in found:
        raise CheckpointError(
            f"{file} was not written by save. For a whole checkpoint, use transfer."
        )
    if found[FORMAT_KEY] != str(VERSION):
        raise CheckpointError(
            f"{file} has format version {found[FORMAT_KEY]!r:.20}, and this release reads version "
            f"{VERSION}. If a newer release wrote it, upgrade unifreeze."
        )
    arrays = {name: array.read() for name, array in stored.items()}
    if found.get(_CHECKSUM_KEY) != _checksum(found, arrays):
        raise CheckpointError(f"{file} is damaged or was edited: its checksum does not match")
    with reading(file, "its description of the model"):
        return list(map(_decode, json.loads(found[_MODEL_KEY]))), arrays


def _checksum(found: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> str:
    texts = [found.get(key) for key in (FORMAT_KEY, SPEC_KEY, _MODEL_KEY, _FINGERPRINT_KEY)]
    listing = [[name, array.dtype.name, array.shape] for name, array in sorted(arrays.items())]
    checksum = hashlib.sha256(json.dumps([texts, listing]).encode())
    for name in sorted(arrays):
        checksum.update(arrays[name].reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def _encode(record: SavedArray) -> dict[str, Any]:
    """The schema of format 1. Users' files have these keys, whatever the classes call them."""
    part, layout = record.part, record.part.layout
    is_proven = layout.category == "matrix" and not layout.guessed
    return {
        "path": part.path,
        "names": part.names,
        "ties": part.ties,
        "shape": part.shape,
        "dtype": part.dtype,
        "role": part.purpose,
        "form": {
            "family": layout.family,
            "name": layout.name,
            "role": layout.category,
            "order": layout.order,
            "layer": layout.layer,
            "sure": layout.typed or (is_proven and _shares_names(layout.family)),
            "gpt2": layout.may_be_reversed,
        },
        "stack": part.stack,
        "statistic": part.statistic.name if part.statistic else (),
        "momentum": part.momentum,
        "saved": record.saved and record.saved.boxes,
        "digests": record.digests,
    }


def _decode(record: dict[str, Any]) -> SavedArray:
    fields = {key: _with_tuples(value) for key, value in record.items()}
    form, family = fields["form"], fields["form"]["family"]
    layout = WeightLayout(
        family=family,
        name=form["name"],
        category=form["role"],
        order=form["order"],
        layer=form["layer"],
        typed=form["sure"] and not _shares_names(family),
        guessed=not form["sure"],
        may_be_reversed=form["gpt2"],
    )
    statistic = (
        statistic_finder(backend_of_family(family))(fields["path"]) if fields["statistic"] else None
    )
    if fields["statistic"] and statistic is None and not _built_in(family):
        raise CheckpointError(
            f"the file has the statistic '{dotted(fields['path'])}' of the backend {family!r}. "
            "Register that backend first."
        )
    plain = {
        key: fields[key] for key in ("path", "names", "ties", "shape", "dtype", "stack", "momentum")
    }
    part = ModelArray(**plain, purpose=fields["role"], layout=layout, statistic=statistic)
    saved = None if fields["saved"] is None else Region(part.shape, fields["saved"])
    return SavedArray(part, saved, fields["digests"])


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
