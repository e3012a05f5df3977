"""Some of a module's contents, as a module of their own."""

from collections.abc import Iterable

from unifreeze.view.node import Family, Node
from unifreeze.view.paths import Path


class Excerpt(Node):
    """A module with only some of what it holds, such as a block with only `fc1` and `fc2`.

    It has the module's path and shares its nodes, so a selector goes on from it as from the module.
    The outermost hangs nameless below the module, which does not list it, and so shares its stacks.
    """

    def __init__(self, module: Node, kept: Iterable[Node], within: "Excerpt | None" = None) -> None:
        super().__init__(module.own if within else "", within or module)
        self.module, self.name = module, module.name if within else ""
        depth = len(module.lineage())
        by_child: dict[Node, list[Node]] = {}
        for node in kept:
            by_child.setdefault(node.lineage()[depth], []).append(node)
        self.children = {
            own: child if child in by_child[child] else Excerpt(child, by_child[child], self)
            for own, child in module.children.items()
            if child in by_child
        }
        self.arrays = sum(child.arrays for child in self.children.values())
        self.size = sum(child.size for child in self.children.values())

    @property
    def path(self) -> Path:
        return self.module.path


def as_list(module: Node, family: Family) -> Excerpt:
    """The members of one of the module's families, which brackets then count as a list."""
    excerpt = Excerpt(module, (node for nodes in family.values() for node in nodes))
    excerpt.families = {"": family}
    return excerpt


def without(module: Node, gone: Iterable[Node]) -> Node:
    """The module less these nodes inside it."""
    gone = set(gone)
    opened = {above for node in gone for above in node.lineage()[len(module.path) : -1]}
    kept = (n for above in opened for n in above.children.values() if n not in opened | gone)
    return Excerpt(module, kept) if gone else module


def whole_nodes(node: Node) -> list[Node]:
    """The model's own nodes that together hold just what `node` holds."""
    if not isinstance(node, Excerpt):
        return [node]
    return [found for child in node.children.values() for found in whole_nodes(child)]


def module_of(node: Node) -> Node:
    """The model's own node that has the same path."""
    return node.module if isinstance(node, Excerpt) else node
