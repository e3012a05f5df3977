"""One segment of the common paths, with its numbered families."""

import functools
import re
from collections.abc import Iterator

from unifreeze.view.paths import Path, spelt

Family = dict[int, list["Node"]]
"""Siblings by their numbers, ascending. `conv1` and `conv_1` would share a number."""

_DIGITS = re.compile(r"([0-9]+)")


class Node:
    """One segment of a model's paths: a layer, a module around layers, or a leaf."""

    def __init__(self, own: str, parent: "Node | None") -> None:
        self.own = own
        self.name = own
        """The common name, which differs from `own` for `kernel` or a bare first member."""
        self.parent = parent
        self.children: dict[str, Node] = {}
        self.leaf: int | None = None
        """The index of the leaf that ends here."""
        self.is_collection = False
        self.arrays = 0
        """How many arrays that can train are at or under this node."""
        self.size = 0
        """How many elements those have."""

    @property
    def path(self) -> Path:
        return tuple(node.name for node in self.lineage()[1:])

    def lineage(self) -> "list[Node]":
        """From the root down to this node."""
        nodes: list[Node] = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes[::-1]

    def child(self, name: str) -> "Node | None":
        """The child with this own or common name."""
        return self._by_name.get(name)

    @functools.cached_property
    def _by_name(self) -> "dict[str, Node]":
        return {node.name: node for node in self.children.values()} | self.children

    def walk(self) -> "Iterator[Node]":
        pending: list[Node] = [self]
        while pending:
            node = pending.pop()
            yield node
            if node.children:
                pending.extend(reversed(node.children.values()))

    def leaves(self) -> "list[Node]":
        return [node for node in self.walk() if node.leaf is not None]

    def layers(self) -> "list[Node]":
        """The children that are not leaves and hold parameters of the model itself."""
        return [
            node
            for node in self.children.values()
            if node.children and node.arrays and not node.is_collection
        ]

    @functools.cached_property
    def families(self) -> dict[str, Family]:
        """Numbered children by stem: `blocks` for `blocks_3`, and the empty one for a list.

        `layer4_1` is member 1 of `layer4`, and with `layer4_0` it makes up member 4 of `layer`.
        """
        families: dict[str, Family] = {}
        numbered = [(found, n) for n in self.children.values() if (found := number(n.name))]
        numbered += [(outer, n) for (stem, _), n in numbered if (outer := stage_of(stem))]
        for (stem, count), node in sorted(numbered, key=lambda pair: pair[0][1]):
            families.setdefault(stem, {}).setdefault(count, []).append(node)
        return families

    def bare_member(self, stem: str) -> "Node | None":
        """The layer `x` beside `x_1`, where no framework has said that it is member 0."""
        bare = self.children.get(stem)
        beside = f"{stem}_1" in self.children and 0 not in self.families.get(stem, (0,))
        return bare if beside and bare is not None and bare.children and bare.arrays else None

    def __str__(self) -> str:
        """The selector for it. A model that is one bare array has no name but `**`."""
        return "**" if self.parent is None and self.leaf is not None else spelt(self.path)


def number(name: str) -> tuple[str, int] | None:
    """`("blocks", 3)` for `blocks3`, `blocks_3` or `blocks-3`."""
    stem = name.rstrip("0123456789")
    if not 0 < len(name) - len(stem) <= 18:
        return None
    return (stem[:-1] if len(stem) > 1 and stem[-1] in "_-" else stem), int(name[len(stem) :])


def stem_of(name: str) -> str:
    """`blocks` for `blocks_3`, and for `blocks`."""
    return (number(name) or (name,))[0]


def stage_of(stem: str) -> tuple[str, int] | None:
    """`("layer", 4)` for the family `layer4`, whose own name is numbered."""
    found = number(stem)
    return found if found and found[0] else None


def natural_order(name: str) -> tuple[str | tuple[int, str], ...]:
    """A sort key under which `block_2` comes before `block_10`."""
    return tuple((len(part), part) if i % 2 else part for i, part in enumerate(_DIGITS.split(name)))


def holding_parameters(family: Family) -> Family:
    """The members that hold parameters; all of them in a family that has none."""
    kept = {count: nodes for count, nodes in family.items() if any(n.arrays for n in nodes)}
    return kept or family
