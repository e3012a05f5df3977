"""A model's leaves, arranged by their common paths."""

import functools
from dataclasses import dataclass

from unifreeze.errors import SpecError
from unifreeze.view.leaf import BIAS_NAMES, WEIGHT_NAMES, Leaf, LeafType
from unifreeze.view.node import Node, natural_order, number
from unifreeze.view.paths import Path, dotted

_MAX_DEPTH = 128


@dataclass(frozen=True)
class View:
    """The leaves in the order of flattening. Everything else is worked out when first asked for."""

    leaves: tuple[Leaf, ...]

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[tuple[Leaf, ...]]]:
        return View, (self.leaves,)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple((leaf.address, leaf.shape) for leaf in self.leaves))

    @functools.cached_property
    def root(self) -> Node:
        return _build(self.leaves)

    @functools.cached_property
    def index(self) -> dict[Path, int]:
        """Each leaf's position, by address."""
        index: dict[Path, int] = {}
        for i, leaf in enumerate(self.leaves):
            if index.setdefault(leaf.address, i) != i:
                raise _same_path(self.leaves[index[leaf.address]], leaf)
        return index

    @functools.cached_property
    def roots(self) -> tuple[Node, ...]:
        """The root, then each leading segment that all parameters share."""
        return tuple(shared_chain(self.root))

    @functools.cached_property
    def ordered(self) -> tuple[int, ...]:
        """The leaves' positions in reading order: by path, with numbers in numeric order."""
        order = {i: None for node in self.root.leaves() if (i := node.leaf) is not None}
        return tuple(order)

    def find(self, address: Path) -> Node | None:
        node = self.root
        for segment in address:
            if (node := node.children.get(segment)) is None:
                return None
        return node

    def node(self, i: int) -> Node:
        node = self.find(self.leaves[i].address)
        assert node is not None
        return node

    def path(self, i: int) -> str:
        """The common path of leaf `i`."""
        return str(self.node(i))

    def leaf(self, node: Node) -> Leaf:
        assert node.leaf is not None
        return self.leaves[node.leaf]

    def paths_of(self, node: Node) -> list[Node]:
        """The nodes of the leaf at `node`. A tied parameter has several."""
        leaf = self.leaf(node)
        return list(filter(None, map(self.find, (leaf.address, *leaf.aliases))))

    def parameters(self, node: Node) -> list[Node]:
        """The leaves at or under `node` that can train."""
        return [found for found in node.leaves() if self.leaf(found).can_train]


def shared_chain(node: Node) -> list[Node]:
    """`node`, then each descendant that holds all of its parameters."""
    chain = [node]
    while True:
        holders = [n for n in chain[-1].children.values() if n.arrays and not n.is_collection]
        if len(holders) != 1 or not holders[0].children:
            return chain
        chain.append(holders[0])


def _build(leaves: tuple[Leaf, ...]) -> Node:
    root = Node("", None)
    settings = []
    for i, leaf in enumerate(leaves):
        if leaf.type is LeafType.SETTING:
            settings.append(i)
            continue
        for address in (leaf.address, *leaf.aliases):
            node = _reach(root, address, leaf)
            if node.leaf is not None:
                raise _same_path(leaves[node.leaf], leaf)
            node.leaf = i
    # The placeholder that a tie leaves behind gives way to the tied parameter.
    for i in settings:
        node = _reach(root, leaves[i].address, leaves[i])
        if node.leaf is None and not node.children:
            node.leaf = i
    order = functools.cache(natural_order)
    has_bare_members = any(leaf.bare_is_first for leaf in leaves)
    for node in list(root.walk()):
        if node.children:
            _name_leaves(node, leaves)
            if has_bare_members:
                _name_bare_members(node, leaves)
            children = sorted(node.children.values(), key=lambda child: order(child.name))
            node.children = {child.own: child for child in children}
    return root


def _reach(root: Node, address: Path, leaf: Leaf) -> Node:
    """The node at `address`, made if need be, with `leaf` counted all the way down."""
    if len(address) > _MAX_DEPTH:
        raise SpecError(f"'{dotted(address[:8])}...' nests more than {_MAX_DEPTH} deep")
    arrays, size = (1, leaf.size) if leaf.can_train else (0, 0)
    node = root
    node.arrays += arrays
    node.size += size
    for depth, segment in enumerate(address, 1):
        child = node.children.get(segment)
        if child is None:
            child = node.children[segment] = Node(segment, node)
            child.is_collection = depth == leaf.collection
        elif child.is_collection and depth != leaf.collection:
            child.is_collection = False
        node = child
        node.arrays += arrays
        node.size += size
    return node


def _name_leaves(layer: Node, leaves: tuple[Leaf, ...]) -> None:
    for common, names in (("weight", WEIGHT_NAMES), ("bias", BIAS_NAMES)):
        found = [
            node
            for own, node in layer.children.items()
            if own in names
            and node.leaf is not None
            and leaves[node.leaf].type not in (LeafType.STATE, LeafType.SETTING)
            and not (own == "scale" and leaves[node.leaf].type is LeafType.QUANTISED)
        ]
        if len(found) != 1 or common in layer.children:
            continue
        # Beside `a`, as in a LoRA pair, `b` is the second matrix.
        if not (found[0].own == "b" and "a" in layer.children):
            found[0].name = common


def _name_bare_members(parent: Node, leaves: tuple[Leaf, ...]) -> None:
    for own in parent.children:
        stem, count = number(own) or ("", 0)
        bare = parent.children.get(stem)
        if bare is None or not bare.children or own != f"{stem}_{count}" or bare.name != stem:
            continue
        first = next(node.leaf for node in bare.walk() if node.leaf is not None)
        if leaves[first].bare_is_first and f"{stem}_0" not in parent.children:
            bare.name = f"{stem}_0"


def _same_path(first: Leaf, second: Leaf) -> SpecError:
    return SpecError(
        f"two leaves have the path '{dotted(second.address)}': one at the keys {list(first.keys)} "
        f"and one at {list(second.keys)}. Rename one of them."
    )
