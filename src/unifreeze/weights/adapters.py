"""The warning for adapters that a transfer or an export would leave behind."""

import re
from collections import Counter
from collections.abc import Sequence

from unifreeze.errors import warn
from unifreeze.view.paths import dotted
from unifreeze.weights.model import ModelArray
from unifreeze.weights.pairing.pieces import Piece
from unifreeze.weights.report import listed

_ADAPTER = re.compile(r"(?<![a-z])(?:[dq]?lora|adapters?|ia3|modules_to_save)(?![a-z])", re.I)
_FACTORS = frozenset({"a", "b", "w_a", "w_b"})


def warn_of_adapters(
    parts: Sequence[ModelArray], unused: Sequence[Piece], used: Sequence[Piece]
) -> None:
    """They are known by their names, or as a pair `a` and `b` inside a layer that was used."""
    left = [
        parts[i] for i in {x.part for x in unused} - {x.part for x in used} if parts[i].can_train
    ]
    if not left:
        return
    layers = {parts[piece.part].path[:-1] for piece in used}
    pairs = Counter(part.path[:-1] for part in left if part.path[-1].lower() in _FACTORS)
    found = [
        str(part)
        for part in left
        if _ADAPTER.search(dotted(part.path))
        or (pairs[part.path[:-1]] == 2 and not layers.isdisjoint((part.path[:-1], part.path[:-2])))
    ]
    if found:
        warn(
            "the source has adapters that the target has no place for, so what they learnt is left "
            "behind. To keep it, merge them into their weights first, or in convert=:\n"
            f"{listed(found)}"
        )
