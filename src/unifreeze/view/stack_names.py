"""What the names of modules, and those that boxes give to axes, say about a stack."""

import functools
import re
from typing import Literal

from unifreeze.view.node import Node, number, stem_of
from unifreeze.view.view import shared_chain

Counted = Literal["layers", "members", "experts"]
"""What a stack's axis counts: layers that run in turn, the members of an ensemble, or experts."""

NORM_LAYER = re.compile(r"norm|(?:^|_)(?:ln|bn|gn)(?:$|_|[0-9])", re.IGNORECASE)
CONV_LAYER = re.compile(r"conv|(?:depth|point)wise", re.IGNORECASE)

_MODULES: dict[Counted, re.Pattern[str]] = {
    "experts": re.compile(r"(?<!shared_)experts|^expert$|^vmap\w*expert", re.IGNORECASE),
    "members": re.compile(
        r"ensemble|^member$|(?:member|critic|replica|particle)s$|^vmap\w*critic", re.IGNORECASE
    ),
    "layers": re.compile(
        r"scan|stack|stages$|^(?!vmap)\w*(?:block|layer|unit)s?$|^h$", re.IGNORECASE
    ),
}
_AXES: dict[Counted, re.Pattern[str]] = {
    "experts": re.compile(r"(?:\w+_)?(?:exp|experts?)", re.IGNORECASE),
    "members": re.compile(r"(?:\w+_)?(?:ensemble|members?)", re.IGNORECASE),
    "layers": re.compile(r"(?:\w+_)?(?:layers?|blocks?|stack|scan)|depth", re.IGNORECASE),
}
_SEVERAL_LAYERS = re.compile(r"scan|(?:block|layer)s$|^h$", re.IGNORECASE)
_MODEL_END = re.compile(r"emb|^wte$|(?:^|_)(?:head|classifier|logits)$", re.IGNORECASE)


def is_norm_name(layer: Node | None) -> bool:
    return layer is not None and bool(NORM_LAYER.search(layer.own))


def counted_by_name(node: Node) -> Counted | None:
    """What the name of a module says that it holds, unless a list or a family accounts for that."""
    stem, numbered = stem_of(node.name), number(node.name) is not None
    in_family = numbered and node.parent is not None and len(node.parent.families[stem]) > 1
    if not node.children or "" in node.families:
        return None
    if in_family and not re.match("scan|vmap", stem, re.IGNORECASE):
        return None
    return counted_by_word(stem)


def has_router(node: Node) -> bool:
    return "gate" in node.children or "router" in node.children


def counted_by_box(axis_name: object) -> Counted | None:
    return next(
        (counted for counted, name in _AXES.items() if name.fullmatch(str(axis_name))), None
    )


def names_several_layers(node: Node) -> bool:
    """Whether it is called `layers` or the like, and not `output_layer`, and is no list."""
    return counted_by_name(node) == "layers" and bool(_SEVERAL_LAYERS.search(stem_of(node.name)))


def holds_whole_networks(node: Node) -> bool:
    """Whether `node` has blocks with an embedding or a head beside them, as no single layer has."""
    return _contents(node) == {"blocks", "end"}


def holds_model_end(node: Node) -> bool:
    """Whether `node` has an embedding or a head outside any blocks."""
    return "end" in _contents(node)


def _contents(node: Node) -> set[str]:
    found = set()
    pending = [shared_chain(node)[-1]]
    while pending:
        for child in (child for child in pending.pop().children.values() if child.arrays):
            is_one_of_many = number(child.name) is not None or _SEVERAL_LAYERS.search(child.own)
            if _MODEL_END.search(stem_of(child.name)):
                found.add("end")
            elif (
                child.layers()
                and is_one_of_many
                and counted_by_word(stem_of(child.name)) == "layers"
            ):
                found.add("blocks")
            else:
                pending.append(child)
    return found


@functools.lru_cache(maxsize=2**12)
def counted_by_word(stem: str) -> Counted | None:
    """What a module, a list or a family with this name holds."""
    return next((counted for counted, name in _MODULES.items() if name.search(stem)), None)
