"""Another tool's freeze setting as a spec with the same effect."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from unifreeze.errors import SpecError, warn
from unifreeze.importers.jax_tools import TrainedSlice, apax, big_vision, maxtext, octo
from unifreeze.importers.peft import peft
from unifreeze.importers.torch_tools import axolotl, llama_factory
from unifreeze.planning.pieces import Piece
from unifreeze.regions.grid import Pick, region_of
from unifreeze.spec.rules import Rules
from unifreeze.spec_writer.writer import write_spec
from unifreeze.view.outline import Outline
from unifreeze.view.view import View

_FREEZING: dict[str, Callable[[Any, Outline], list[TrainedSlice]]] = {
    read.__name__: read for read in (big_vision, octo, maxtext, apax, axolotl, llama_factory)
}
DIALECTS = (*_FREEZING, "peft")


def translate(name: str, setting: Any, view: View) -> Rules:
    if not isinstance(name, str) or name not in DIALECTS:
        raise SpecError(f"there is no dialect {repr(name)[:80]}. There are: {', '.join(DIALECTS)}.")
    if not any(leaf.can_train for leaf in view.leaves):
        raise SpecError(
            "the model has no floating-point parameters. The order is name, setting, params."
        )
    if name == "peft":
        return write_spec(view, peft(setting, Outline(view)))
    by_leaf: dict[int, list[TrainedSlice]] = defaultdict(list)
    for trained in _FREEZING[name](setting, Outline(view)):
        by_leaf[trained.leaf].append(trained)
    if not by_leaf:
        warn(f"this {name} setting trains nothing.")
    pieces: list[list[Piece]] = [[] for _ in view.leaves]
    for i, parts in by_leaf.items():
        # No tool puts one array in two groups, so the parts make one piece.
        if region := region_of(view.leaves[i].shape, [Pick(part.cuts) for part in parts]):
            pieces[i].append(Piece(region, parts[0].group))
    return write_spec(view, pieces)
