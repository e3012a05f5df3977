"""What has changed without an adapter, in the forms that PEFT has for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from unifreeze.regions.intervals import positions
from unifreeze.spec.peft_config import ends_with, modules_around
from unifreeze.weights.pairing.pieces import Piece, unpaired
from unifreeze.weights.peft.base import Base, refuse
from unifreeze.weights.peft.layers import TRAINED_ROWS, module_of
from unifreeze.weights.peft.tuned import Tuned, is_data
from unifreeze.weights.values.assemble import Assembly, by_target


class Saved(NamedTuple):
    options: dict[str, Any]
    tensors: dict[str, np.ndarray]
    tied: list[str]
    """The saved modules that share their weight."""


def saved_modules(ours: Tuned, base: Base, adapted: Sequence[str]) -> Saved:
    """Biases beside adapters, some rows of a table, and else whole modules with all they hold."""
    names = base.names
    changed = {x.source.part for x in base.pairs if ours.trains_directly(x.target)}
    changed |= _moved_statistics(ours, base)
    tied = [j for j in sorted(changed) if base.is_tied_table(j)]
    rows = _trained_rows(ours, base, changed)
    changed -= {*rows, *(k for j in rows for k in base.other_uses(j))}
    mode, biases = _biases(names, changed, adapted)
    modules = _whole_modules([names[j] for j in sorted(changed - biases)], names, adapted)
    held = {
        j
        for j, name in enumerate(names)
        if base.parts[j].purpose != "transient" and _is_inside(name, modules)
    }
    tensors = {}
    for j, values in _values(ours, base, held | biases | set(rows)).items():
        module = module_of(names[j])
        if j in rows:
            tensors[f"{module}.{TRAINED_ROWS}"] = values[rows[j]]
        else:
            tensors[f"{module}.base_layer.bias" if module in adapted else names[j]] = values
    options = {"bias": mode, "modules_to_save": modules or None}
    if rows:
        options["trainable_token_indices"] = {module_of(names[j]): x for j, x in rows.items()}
    return Saved(options, tensors, [module_of(names[j]) for j in tied if j in changed])


def _moved_statistics(ours: Tuned, base: Base) -> set[int]:
    paired = {pair.source.part for pair in base.pairs}
    known = {j for j in paired if base.parts[j].statistic and base.model.has_value(base.origins[j])}
    return {
        j
        for j, values in _values(ours, base, known).items()
        if not np.allclose(values.astype("float32"), _own(base, j).astype("float32"), rtol=1e-6)
    }


def _trained_rows(ours: Tuned, base: Base, changed: set[int]) -> dict[int, list[int]]:
    """The tables of tokens of which only some rows train, and those rows."""
    found = {}
    for theirs, own in base.pairs:
        region, j = ours.direct.get(own.part), theirs.part
        if (
            region is not None
            and j in changed
            and base.can_have_trained_rows(j)
            and (theirs, own) == (Piece(j), Piece(own.part))
            and ours.is_table(own)
            and region.cut_axes == (0,)
        ):
            found[j] = sorted(x for box in region.boxes for x in positions(box[0]).tolist())
    return found


def _biases(
    names: Sequence[str], changed: set[int], adapted: Sequence[str]
) -> tuple[str, set[int]]:
    """PEFT's option `bias`, and the parts that it stands for."""
    every = {j for j, name in enumerate(names) if name.endswith(".bias")}
    beside = {j for j in every if module_of(names[j]) in adapted}
    if every != beside and every <= changed:
        return "all", every
    return ("lora_only", beside) if beside & changed else ("none", set())


def _whole_modules(
    changed: Sequence[str], names: Sequence[str], adapted: Sequence[str]
) -> list[str]:
    """The outermost ones that hold what has changed. PEFT also takes any that end like these."""
    holders = {module_of(name): name for name in changed}
    if "" in holders:
        refuse(f"'{holders['']}' trains, and PEFT saves only what is inside some module.")
    found = [module for module in modules_around(names) if ends_with(module, holders)]
    for module in found:
        if inside := [name for name in adapted if _is_inside(f"{name}.", [module])]:
            cause = next(name for holder, name in holders.items() if ends_with(module, [holder]))
            refuse(
                f"'{cause}' trains without an adapter, so PEFT would save all of '{module}', and "
                f"then cannot have the adapter of '{inside[0]}'."
            )
    return [module for module in found if not _is_inside(module, found)]


def _is_inside(name: str, modules: Sequence[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def _values(ours: Tuned, base: Base, wanted: set[int]) -> dict[int, np.ndarray]:
    """These parts of the base, with our values and precision wherever we have them."""
    if not wanted:
        return {}
    conversions = ours.conversions(base.pairs, base.parts, wanted)
    back = by_target([conversion.inverse() for conversion in conversions])
    gaps = {piece.part for piece in unpaired(base.parts, [x.source for x in conversions])}
    assembly, found = Assembly(ours.arrays, base.parts), {}
    for j, filling in back.items():
        own = base.model.arrays.get(base.origins[j]) if j in gaps else None
        dtype = jnp.result_type(*(ours.arrays.get(x.source.part).dtype for x in filling))
        found[j] = assembly.array(j, filling, own, dtype=None if own else dtype).read()
    return found | {j: _own(base, j) for j in wanted - set(back)}


def _own(base: Base, j: int) -> np.ndarray:
    part, origin = base.parts[j], base.origins[j]
    if is_data(part) or base.model.has_value(origin):
        return base.model.arrays.get(origin).read()
    return np.zeros(part.shape, part.dtype)
