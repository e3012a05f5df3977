"""A plan as plain data, with one row for each array and piece."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unifreeze.planning.adapters import Adapters
from unifreeze.planning.pieces import Piece, Pieces
from unifreeze.regions.region import Region
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import FROZEN, Stage
from unifreeze.view.leaf import Leaf
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline


def is_counted(leaf: Leaf, trained: Region | None) -> bool:
    """Whether its elements count among the model's parameters, trainable or frozen."""
    return leaf.is_ordinary or leaf.quantised_weights > 0 or trained is not None


def kind_of(outline: Outline, node: Node) -> str | None:
    """The kind that a row shows for the leaf at `node`."""
    if not outline.view.leaf(node).is_ordinary:
        return None
    return outline.kinds.of(node) or ("bias" if outline.kinds.is_bias(node) else None)


def piece_rows(
    outline: Outline,
    rules: Rules,
    pieces: Sequence[Pieces],
    trained: Sequence[Region | None],
    adapters: Mapping[int, Adapters],
) -> Iterator[dict[str, Any]]:
    """What `Plan.rows` gives. A piece that is no single box has a row for each of its boxes."""
    view = outline.view
    texts, changes = [str(rule) for rule in rules.rules], [str(line) for line in rules.changes]
    for i in view.ordered:
        leaf, node = view.leaves[i], view.node(i)
        if not is_counted(leaf, trained[i]):
            continue
        is_packed = leaf.quantised_weights and trained[i] is None
        own = [Piece(Region.all(leaf.shape), FROZEN)] if is_packed else pieces[i]
        for piece, box in ((x, box) for x in own for box in x.region.boxes):
            part, trains = Region(leaf.shape, (box,)), piece.label != FROZEN
            lines = [] if piece.rule is None else [texts[piece.rule]]
            row = {
                "path": str(node),
                "slice": slice_field(part),
                "group": piece.label,
                "rate": float(piece.rate) if trains else None,
                "stage": stage_field(piece.stage) if trains else None,
                "kind": kind_of(outline, node),
                "size": leaf.quantised_weights if is_packed else part.size,
                "dtype": str(leaf.dtype),
                "rule": "; ".join([*lines, *(changes[n] for n in piece.changes)]) or None,
                "tied": [str(view.find(address)) for address in leaf.aliases],
            }
            if lora := piece.lora:
                yield row | {"group": FROZEN, "rate": None, "stage": None}
                row["size"] = adapters[i].factor_size(part, lora.rank)
                row["lora"] = {"rank": lora.rank, "alpha": lora.alpha}
            yield row


def slice_field(box: Region) -> list[list[list[int]]] | None:
    """For each axis the `[start, stop]` ranges of one box, or `None` if it is the whole array."""
    return None if box.whole else [list(map(list, runs)) for runs in box.boxes[0]]


def stage_field(stage: Stage) -> dict[str, int | None]:
    return {"from": stage.start, "until": int(stage.stop) if stage.ends else None}
