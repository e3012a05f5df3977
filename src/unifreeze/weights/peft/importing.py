"""Reading a PEFT folder into the halves of a partition."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unifreeze.errors import MismatchError
from unifreeze.planning.tied_tables import check_one_use
from unifreeze.spec.peft_config import HEAD, ends_with
from unifreeze.weights.options import Declared
from unifreeze.weights.pairing.pieces import Pair, Piece, unpaired
from unifreeze.weights.peft.folder import Folder, without_brackets
from unifreeze.weights.peft.layers import module_of
from unifreeze.weights.peft.read_factors import read_factors
from unifreeze.weights.peft.read_saved import read_saved
from unifreeze.weights.peft.tuned import Tuned, is_data
from unifreeze.weights.rename import Renames, checked, matching
from unifreeze.weights.report import listed


def import_peft(
    path: str | os.PathLike[str],
    halves: tuple[Any, Any],
    *,
    rename: Renames | None = None,
    layouts: Mapping[str, Declared] | None = None,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """`halves` with the factors and the saved modules of a PEFT folder.

    Use it to run an adapter from PEFT, to train it further, or to merge it with `combine`. The
    halves must have the folder's layers, ranks and scales, as `Spec.from_dialect("peft", ...)`
    gives them. Any difference is an error, and so is a tensor that has no place.

    Examples:
        >>> import jax, jax.numpy as jnp, tempfile, unifreeze
        >>> params, like = {"fc": {"kernel": jnp.ones((4, 3))}}, {"fc.weight": jnp.ones((3, 4))}
        >>> tuned = unifreeze.partition(params, "train fc lora 2", key=jax.random.key(0))
        >>> fresh = unifreeze.partition(params, "train fc lora 2", key=jax.random.key(1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     unifreeze.export_peft(folder, tuned, like)
        ...     trainable, frozen = unifreeze.import_peft(folder, fresh)
        >>> print((trainable["fc"]["kernel"]["lora_a"] == tuned[0]["fc"]["kernel"]["lora_a"]).all())
        True

    Args:
        path: A folder with `adapter_config.json` and `adapter_model.safetensors`.
        halves: `(trainable, frozen)` of the base model that the adapter was made for.
        rename: Paths of the base in PyTorch to paths of the model, as in `transfer`. Entries for
            layers that the folder lacks do no harm.
        layouts: Selectors on the model to how their weights are stored, as in `transfer`.
        backend: The framework of the model's plain dicts, in place of a guess.

    Returns:
        New halves, with the same dtypes and shardings.
    """
    folder, ours = Folder(path), Tuned(halves, layouts, backend)
    entries = folder.own_entries(rename)
    pairs = ours.paired(folder.parts, entries)
    _refuse_displaced(ours, pairs, {k: x for k, x in checked(rename).items() if k not in entries})
    heads = _tied_heads(folder, pairs)
    tables = {pair.source.part for pair in pairs if ours.is_table(pair.target)}
    # Where rename fills our own head from the table too, that gets only what PEFT's head has got.
    one_sided = tables - {*heads.values(), *folder.rows}
    pairs = [x for x in pairs if ours.is_table(x.target) or x.source.part not in one_sided]
    left = unpaired(folder.parts, [pair.source for pair in pairs])
    if unused := [x for x in left if is_data(folder.parts[x.part]) and x.part not in heads]:
        raise _no_place(folder, unused)
    changed = read_saved(folder, ours, pairs)
    for i, factors in read_factors(folder, ours, pairs).items():
        pair = changed.get(i, ours.pairs[i])
        changed[i] = pair._replace(trained={**pair.trained, **factors})
    _check_ties(folder, ours, pairs, heads)
    return ours.with_pairs(changed)


def _refuse_displaced(ours: Tuned, pairs: Sequence[Pair], idle: Mapping[str, list[str]]) -> None:
    """An entry that fills a layer from another keeps its namesake out, with or without factors."""
    picked = [(old, x) for old, new in idle.items() for x in new if re.search(r"\.\d+$", x)]
    for old, new in picked:
        for theirs, own in pairs:
            part, numbers = ours.parts[own.part], [str(x.position) for x in own.layers]
            at = part.stacks[0].depth if part.stacks else 0
            name = (*part.path[:at], *numbers[:1], *part.path[at:])
            if matching(without_brackets(new), [[name]], ()) and theirs.outputs is None:
                raise MismatchError(
                    f"rename fills '{new}' from '{old}', for which the adapter has nothing, so "
                    f"what it has for '{own.text(ours.parts)}' belongs to another layer."
                )


def _tied_heads(folder: Folder, pairs: Sequence[Pair]) -> dict[int, int]:
    """Each head that has no counterpart and only repeats a table, with that table."""
    paired = {pair.source.part for pair in pairs}

    def repeats(j: int, k: int) -> bool:
        if (j in folder.updates) != (k in folder.updates) or (
            j in folder.whole and k not in folder.whole
        ):
            return False
        if j in folder.updates and not folder.updates[j][1].turned().equals(folder.updates[k][1]):
            return False
        get = folder.model.arrays.get
        return j not in folder.whole or np.array_equal(get(j).read(), get(k).read())

    tables = [pair.source.part for pair in pairs if not pair.target.layers]
    tables = [k for k in tables if len(folder.parts[k].shape) == 2]
    return {
        j: k
        for j, part in enumerate(folder.parts)
        if j not in paired and j not in folder.rows
        for k in tables
        if sorted(part.shape) == sorted(folder.parts[k].shape) and repeats(j, k)
    }


def _no_place(folder: Folder, unused: Sequence[Piece]) -> MismatchError:
    advice = "Pass the rename= that loaded the model."
    if any(ends_with(module_of(folder.names[x.part]), [HEAD]) for x in unused):
        advice += (
            f" If {HEAD} is tied to a table here, PEFT has changed the two differently: give the "
            f"model a head of its own, and send '{HEAD}' there in rename."
        )
    paths = listed(piece.text(folder.parts) for piece in unused)
    return MismatchError(f"the model has no place for these of the adapter:\n{paths}\n{advice}")


def _check_ties(
    folder: Folder, ours: Tuned, pairs: Sequence[Pair], heads: Mapping[int, int]
) -> None:
    """Trained rows need no check, since PEFT shares them with a tied head by itself."""
    uses: dict[int, set[int]] = defaultdict(set)
    for theirs, own in pairs:
        trains = ours.has_adapter(own) or ours.trains_directly(own)
        if trains and theirs.part not in folder.rows and len(ours.parts[own.part].shape) > 1:
            uses[own.part] |= {theirs.part, *(j for j, k in heads.items() if k == theirs.part)}
    for i, found in uses.items():
        if len(found) <= max(len(ours.parts[i].ties), 1):
            node = ours.model.flat.view.node(ours.model.leaves[i])
            check_one_use(ours.model.outline, node, folder.config.predicts_tokens)
