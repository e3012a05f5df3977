"""What a PEFT folder holds besides factors: whole modules, biases and rows of tables."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from unifreeze.errors import MismatchError
from unifreeze.planning import halves
from unifreeze.planning.adapters import SLICE
from unifreeze.planning.eight_bits import EightBits
from unifreeze.regions.grid import as_mask
from unifreeze.regions.intervals import positions
from unifreeze.regions.region import Region
from unifreeze.weights.model import Arrays
from unifreeze.weights.pairing.pieces import Pair, Piece, unpaired
from unifreeze.weights.peft.folder import Folder
from unifreeze.weights.peft.tuned import Tuned
from unifreeze.weights.report import listed
from unifreeze.weights.values.assemble import Assembly, by_target
from unifreeze.weights.values.devices import placed_like


def read_saved(folder: Folder, ours: Tuned, pairs: Sequence[Pair]) -> dict[int, halves.Pair]:
    """The new pair of each part that changes. What is frozen must be as the folder has it."""
    conversions = ours.conversions(pairs, folder.parts, folder.whole)
    rows = {pair.target.part: pair.source.part for pair in pairs if pair.source.part in folder.rows}
    gaps = unpaired(ours.parts, [*(x.target for x in conversions), *map(Piece, rows)])
    if missing := [piece.text(ours.parts) for piece in gaps if ours.trains_directly(piece)]:
        raise MismatchError(
            f"these train without an adapter, and the folder lacks them:\n{listed(missing)}\n"
            "Import with a spec that freezes them."
        )
    assembly = Assembly(Arrays(folder.parts, folder.model.arrays.get), ours.parts)
    filling, changed, differing = by_target(conversions), {}, []
    for i in sorted({*filling, *rows}):
        is_whole = i in ours.direct and ours.direct[i].whole and i not in rows
        own = None if is_whole else ours.arrays.get(i)
        dtype = own.dtype if own else ours.pairs[i].trained.dtype
        values = np.array(assembly.array(i, filling.get(i, []), own, dtype=dtype).read())
        if i in rows:
            _put_rows(values, *folder.rows[rows[i]], ours, i)
        if ours.parts[i].statistic and i not in ours.direct:
            changed[i] = ours.pairs[i]._replace(rest=placed_like(values, ours.pairs[i].rest))
            continue
        dtypes = [folder.parts[x.source.part].dtype for x in filling.get(i, [])]
        if not _keeps_the_frozen(values, ours, i, [ours.parts[i].dtype, *dtypes]):
            differing.append(str(ours.parts[i]))
        elif i in ours.direct:
            changed[i] = _trained(ours.pairs[i], _taken(ours.direct[i], values))
    if differing:
        raise MismatchError(
            f"the folder has other values for what is frozen in these:\n{listed(differing)}\n"
            "Import with a spec that trains them, or check that this is the adapter's base."
        )
    return changed


def _put_rows(table: np.ndarray, rows: list[int], values: np.ndarray, ours: Tuned, i: int) -> None:
    region = ours.direct.get(i)
    trained = {x for box in region.boxes for x in positions(box[0]).tolist()} if region else None
    if table.shape[1:] != values.shape[1:] or trained != set(rows):
        raise MismatchError(
            f"PEFT has trained the rows {rows!s:.80} of a table that is {values.shape[1]} wide, "
            f"and the halves do not train just those of '{ours.parts[i]}' {table.shape}"
        )
    table[rows] = values


def _keeps_the_frozen(values: np.ndarray, ours: Tuned, i: int, dtypes: Sequence[str]) -> bool:
    """Whether frozen elements differ only by the rounding to one of `dtypes`, or to 8 bits."""
    if i in ours.direct and ours.direct[i].whole:
        return True
    old, base = ours.arrays.get(i).read(), ours.pairs[i].base
    is_same = values == old
    if jnp.issubdtype(old.dtype, jnp.floating):
        new, old = values.astype(np.float32), old.astype(np.float32)
        limits = [jnp.finfo(dtype) for dtype in dtypes]
        margin = np.abs(old) * max(float(x.eps) for x in limits)
        margin += max(float(x.tiny) * float(x.eps) for x in limits)
        margin += ours.read(i, base.scale) if isinstance(base, EightBits) else 0
        is_same |= np.abs(new - old) <= margin
    return bool((is_same | as_mask(ours.direct[i]) if i in ours.direct else is_same).all())


def _taken(region: Region, values: np.ndarray) -> np.ndarray:
    parts = [values[np.ix_(*map(positions, box))].ravel() for box in region.boxes]
    return np.concatenate(parts).reshape(region.joined_shape)


def _trained(pair: halves.Pair, values: np.ndarray) -> halves.Pair:
    old = pair.without_adapters().trained
    new = placed_like(values.astype(old.dtype), old)
    return pair._replace(trained={**pair.trained, SLICE: new} if pair.is_adapted else new)
