"""The metadata of a file that `save` wrote. docs/weights.md describes it, and it must stay so."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from unifreeze.backends.layouts import (
    TRANSPOSED,
    LayerType,
    Stored,
    WeightLayout,
    layer_by_name,
    namesakes,
    with_neighbours,
)
from unifreeze.backends.protocol import Backend
from unifreeze.backends.registry import BUILT_IN, backend_of_family, family_of, statistic_finder
from unifreeze.errors import CheckpointError
from unifreeze.planning.adapters import Adapter, Adapters
from unifreeze.planning.eight_bits import Hashing
from unifreeze.planning.matrices import Matrix
from unifreeze.planning.plan import Plan
from unifreeze.regions.grid import as_mask, union
from unifreeze.regions.region import Region
from unifreeze.view.leaf import Axis
from unifreeze.view.paths import dotted
from unifreeze.weights.file_array import reading
from unifreeze.weights.files import FORMAT_KEY, SPEC_KEY
from unifreeze.weights.formats import open_safetensors
from unifreeze.weights.model import ModelArray
from unifreeze.weights.readings import ROLES, USUAL_AXES, with_windows
from unifreeze.weights.values.devices import lazily
from unifreeze.weights.values.tiles import (
    LazyArray,
    Surplus,
    Tile,
    chunks,
    each_layer,
    shape_of,
    whole,
)

_PLAIN, _WITH_ADAPTERS = _VERSIONS = "1", "2"
_MODEL_KEY = "unifreeze.model"
_FINGERPRINT_KEY = "unifreeze.fingerprint"
_CHECKSUM_KEY = "unifreeze.checksum"


class SavedArray(NamedTuple):
    """One array of the model that was saved."""

    part: ModelArray
    form: WeightLayout
    """Its layout in the terms that every reader of format 1 knows. The digests follow this."""
    saved: Region | None
    digests: tuple[str | None, ...]
    """Of what was not saved: one per layer of a stack, and `None` where nothing is left."""
    adapters: Adapters | None = None

    @property
    def name(self) -> str:
        return dotted(self.part.names[0])

    def factor_name(self, name: str) -> str:
        return f"{self.name}.{name}"


def touched(direct: Region | None, adapters: Adapters | None) -> Region | None:
    """The elements of an array that train, whether directly or through an adapter."""
    regions = [x.region for x in adapters.each] if adapters else []
    regions += [direct] if direct else []
    return union(regions) if regions else None


def digests(
    part: ModelArray,
    form: WeightLayout,
    saved: Region | None,
    array: LazyArray,
    known: Mapping[int, str] | None = None,
) -> tuple[str | None, ...]:
    """Equal for the same frozen values in any layout, and after a cast to bfloat16."""
    return hashed(hashing_of(part, form), array, saved and as_mask(saved), known)


def hashing_of(part: ModelArray, form: WeightLayout) -> Hashing:
    rank = max(1, len(part.shape) - (part.stack is not None))
    if form.category in ("matrix", "table") and rank > 1:
        return Hashing(part.stack, *_hashed_order(_recorded_axes(form, rank)))
    return Hashing(part.stack, tuple(range(rank)), ())


def hashed(
    hashing: Hashing,
    array: LazyArray,
    gone: np.ndarray | None,
    known: Mapping[int, str] | None = None,
) -> tuple[str | None, ...]:
    """A digest for each layer, with zeros for what is `gone`. A `known` one is not read."""

    def in_order(layer: np.ndarray) -> np.ndarray:
        layer = layer if hashing.stack is None else layer.squeeze(hashing.stack)
        return np.flip(np.atleast_1d(layer), hashing.flipped).transpose(hashing.order)

    def digest(tile: Tile) -> str | None:
        trained = None if gone is None else in_order(gone[(*tile, ...)])
        if 0 in shape_of(tile) or (trained is not None and trained.all()):
            return None
        layer, found = in_order(array.read(tile)), hashlib.sha256()
        axis = next((axis for axis, length in enumerate(layer.shape) if length > 1), 0)
        for chunk in chunks(whole(layer.shape), axis, layer.itemsize):
            bits = _bits(layer[chunk])
            if trained is not None:
                bits[trained[chunk]] = 0
            found.update(np.ascontiguousarray(bits).data)
        return found.hexdigest()[:16]

    tiles = each_layer(whole(array.shape), hashing.stack)
    return tuple((known or {}).get(k) or digest(tile) for k, tile in enumerate(tiles))


def digested_tiles(part: ModelArray) -> list[Tile]:
    """What each of an array's digests is of: the whole of it, or one layer of a stack."""
    return each_layer(whole(part.shape), part.stack)


def as_declared(part: ModelArray, plan: Plan, leaf: int) -> ModelArray:
    """`part`, which is this leaf of the plan. Its spec may declare a stack that no shape shows."""
    stack = plan.outline.stacks.at(plan.view.node(leaf))
    return part._replace(stack=stack.axis) if stack and part.can_train else part


def _bits(array: np.ndarray) -> np.ndarray:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return _rounded(np.real(array)).astype("<u4") << 16 | _rounded(np.imag(array))
    return _rounded(array) if jnp.issubdtype(array.dtype, jnp.floating) else array.astype("<i8")


def recordable(part: ModelArray) -> WeightLayout:
    """The layout of `part` as a record's `form` can say it: without a meaning for each axis.

    A convolution that its own family does not explain is recorded as one of a built-in family
    that stores it alike. Any other such array is recorded as having no known order.
    """
    own, plain = part.layout, part.layout._replace(types=())
    if own.category != "matrix" or own.order is None or (not own.types and _built_in(own.family)):
        return plain
    rank = len(own.types[0].axes) if own.types else len(part.shape) - (part.stack is not None)
    others = (
        WeightLayout(family_of(b), b.weight_name or "", "matrix", b.layout, layer, typed=True)
        for b in BUILT_IN
        for layer in b.transposed_axes
        if rank > 2 and own.layer in TRANSPOSED
    )
    axes = own.types[0].axes if own.types else _axes(own, rank, backend_of_family(own.family))
    fitting = (
        layout
        for layout in (plain, *others)
        if _hashed_order(_recorded_axes(layout, rank)) == _hashed_order(axes)
    )
    return next(fitting, plain._replace(order=None))


def _built_in(family: str) -> Backend | None:
    return next((backend for backend in BUILT_IN if family_of(backend) == family), None)


def _recorded_axes(form: WeightLayout, rank: int) -> tuple[Axis, ...]:
    """What format 1 takes the axes of one layer to count. No registered backend may change it."""
    is_usual = rank == 2 and form.order == "out_in"
    return _axes(form, rank, None if is_usual else _built_in(form.family))


def _axes(form: WeightLayout, rank: int, backend: Backend | None) -> tuple[Axis, ...]:
    forms = backend.transposed_axes if backend and form.layer in TRANSPOSED else {}
    own = forms.get(form.layer or "") or forms.get(TRANSPOSED[0])
    return with_windows(own or USUAL_AXES[form.order or "in_out"], rank)


def _hashed_order(axes: Sequence[Axis]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The order in which format 1 hashes these axes, and those that it flips first."""
    places = [ROLES.index("window" if axis == "flipped" else axis) for axis in axes]
    order = sorted(range(len(axes)), key=places.__getitem__)
    return tuple(order), tuple(i for i, axis in enumerate(axes) if axis == "flipped")


def _has_namesake(family: str) -> bool:
    """Where two families have the same names, `sure` is about the family and not the layer."""
    own = _built_in(family)
    return bool(own and namesakes(own, BUILT_IN))


def _rounded(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        bits = array.astype(np.float32, copy=False).astype(jnp.bfloat16).view("<u2")
    # Adding a zero update, as optax does, may turn -0.0 and denormals into 0.
    bits[bits & 0x7F80 == 0] = 0
    return bits


def metadata(
    spec: str, records: Sequence[SavedArray], arrays: Mapping[str, LazyArray]
) -> dict[str, str]:
    frozen = sorted(digest for record in records for digest in record.digests if digest)
    found = {
        FORMAT_KEY: _WITH_ADAPTERS if any(x.adapters for x in records) else _PLAIN,
        SPEC_KEY: spec,
        _MODEL_KEY: json.dumps(list(map(_encode, records)), separators=(",", ":")),
        _FINGERPRINT_KEY: hashlib.sha256("".join(frozen).encode()).hexdigest(),
    }
    return found | {_CHECKSUM_KEY: _checksum(found, arrays)}


def load(file: Path) -> tuple[list[SavedArray], dict[str, LazyArray]]:
    """The records, and the saved arrays by name."""
    stored, found = open_safetensors(file)
    if FORMAT_KEY not in found:
        raise CheckpointError(
            f"{file} was not written by save. For a whole checkpoint, use transfer."
        )
    if found[FORMAT_KEY] not in _VERSIONS:
        raise CheckpointError(
            f"{file} has format version {found[FORMAT_KEY]!r:.20}, and this release reads "
            f"{' and '.join(_VERSIONS)}. If a newer release wrote it, upgrade unifreeze."
        )
    arrays = {name: lazily(x, name.__str__, x.dtype, None, Surplus()) for name, x in stored.items()}
    if found.get(_CHECKSUM_KEY) != _checksum(found, arrays):
        raise CheckpointError(f"{file} is damaged or was edited: its checksum does not match")
    with reading(file, "its description of the model"):
        return _with_neighbours(list(map(_decode, json.loads(found[_MODEL_KEY])))), arrays


def _checksum(found: Mapping[str, str], arrays: Mapping[str, LazyArray]) -> str:
    texts = [found.get(key) for key in (FORMAT_KEY, SPEC_KEY, _MODEL_KEY, _FINGERPRINT_KEY)]
    listing = [[name, array.dtype.name, array.shape] for name, array in sorted(arrays.items())]
    checksum = hashlib.sha256(json.dumps([texts, listing]).encode())
    for _, array in sorted(arrays.items()):
        for tile in array.layers(0):
            checksum.update(array.read(tile).ravel().view(np.uint8).data)
    return checksum.hexdigest()


def _encode(record: SavedArray) -> dict[str, Any]:
    """The schema of a record. Users' files have these keys, whatever the classes call them."""
    part, layout = record.part, record.form
    is_proven = layout.category == "matrix" and not layout.guessed
    own = part.layout
    types = [[layer.axes, layer.transposed, layer.groups] for layer in own.types]
    typed = {"typed": {"family": own.family, "types": types}} if types else {}
    adapted = {"adapters": _encode_adapters(record.adapters)} if record.adapters else {}
    return (
        typed
        | adapted
        | {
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
                "sure": layout.typed or (is_proven and _has_namesake(layout.family)),
                "gpt2": layout.may_be_reversed,
            },
            "stack": part.stack,
            "statistic": part.statistic.name if part.statistic else (),
            "momentum": part.momentum,
            "saved": record.saved and record.saved.boxes,
            "digests": record.digests,
        }
    )


def _decode(record: dict[str, Any]) -> SavedArray:
    fields = {key: _with_tuples(value) for key, value in record.items()}
    form, family = fields["form"], fields["form"]["family"]
    is_beyond_names = form["layer"] not in (None, layer_by_name(fields["path"][:-1]))
    layout = recorded = WeightLayout(
        family=family,
        name=form["name"],
        category=form["role"],
        order=form["order"],
        layer=form["layer"],
        typed=form["sure"] and (is_beyond_names or not _has_namesake(family)),
        guessed=not form["sure"],
        may_be_reversed=form["gpt2"],
        stack=fields["stack"],
    )
    if typed := fields.get("typed"):
        types = tuple(LayerType(*layer) for layer in _with_tuples(typed["types"]))
        layout = layout._replace(family=typed["family"], typed=True, guessed=False, types=types)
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
    adapters = _decode_adapters(record["adapters"], part, saved) if "adapters" in record else None
    return SavedArray(part, recorded, saved, fields["digests"], adapters)


def _encode_adapters(adapters: Adapters) -> dict[str, Any]:
    matrix = adapters.matrix
    return {
        "layers": matrix.layers,
        "inputs": matrix.inputs,
        "outputs": matrix.outputs,
        "table": matrix.is_table,
        "each": [
            {"box": x.region.boxes[0], "rank": x.rank, "alpha": x.alpha, "names": x.names}
            for x in adapters.each
        ],
    }


def _decode_adapters(fields: dict[str, Any], part: ModelArray, saved: Region | None) -> Adapters:
    matrix = Matrix(*(_with_tuples(fields[x]) for x in ("layers", "inputs", "outputs", "table")))
    each = (
        Adapter(Region(part.shape, _with_tuples([x["box"]])), x["rank"], x["alpha"], (*x["names"],))
        for x in fields["each"]
    )
    return Adapters(matrix, tuple(each), saved)


def _with_neighbours(records: list[SavedArray]) -> list[SavedArray]:
    """What the arrays around a weight show is not written down, since they all are."""
    parts = {i: record.part for i, record in enumerate(records) if record.part.can_train}
    arrays = [Stored(part.layout, part.shape) for part in parts.values()]
    layouts = with_neighbours([part.path for part in parts.values()], arrays)
    for (i, part), layout in zip(parts.items(), layouts, strict=True):
        records[i] = records[i]._replace(part=part._replace(layout=layout))
    return records


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
