"""Whether a module is an attention or an MLP, and which of its norms are really its block's."""

import functools

from unifreeze.view.leaf import Part
from unifreeze.view.node import Node
from unifreeze.view.parts import names
from unifreeze.view.parts.experts import Mixtures
from unifreeze.view.parts.shapes import Shapes
from unifreeze.view.view import View, shared_chain


class Modules:
    def __init__(self, view: View, shapes: Shapes, mixtures: Mixtures) -> None:
        self._shapes, self._mixtures = shapes, mixtures
        self._typed: dict[Node | None, Part] = {
            view.find(leaf.address[:depth]): part
            for leaf in view.leaves
            for depth, part in leaf.parts
        }
        self.part = functools.cache(self._decide)
        self._is_list_of_modules = functools.cache(self._check_list)
        self.holds = functools.cache(self._search)

    def contents(self, module: Node) -> list[Node]:
        """Its children that have matrices. A list such as `attentions` gives its members."""
        found = []
        for child in filter(self._shapes.matrices, module.children.values()):
            is_opened = names.named_part(child.own) and self._is_list_of_modules(child)
            found += self.contents(child) if is_opened else [child]
        return found

    def mixture(self, module: Node) -> list[Node]:
        """Its experts, their router and the shared experts, if it holds experts itself."""
        members = self._mixtures.members.get(module, [])
        shared = (x for x in module.children.values() if x.arrays and names.is_shared(x.own))
        return [*members, *shared] if members else []

    def name(self, node: Node) -> str:
        """Its own, or that of the list that it is opened from."""
        holder = node.parent
        if node.own.isdigit() and holder is not None and self._is_list_of_modules(holder):
            return self.name(holder)
        return node.own

    def projections(self, module: Node) -> list[Node]:
        """Its own layers for queries, keys and values, if it has enough of them to attend."""
        found = [x for x in self.contents(module) if names.inputs(x.own)]
        found = [x for x in found if not (self.part(x) or names.mentions(x.own, "mlp"))]
        computed = {letter for x in found for letter in names.inputs(x.own)}
        is_named = names.mentions(self.name(module), "attention")
        return found if len(computed) > 2 or (is_named and "q" in computed) else []

    def keeps_width(self, mlp: Node) -> bool:
        """Whether it gives back the width that it takes, as a head's or a projector's does not."""
        return bool(self.mixture(mlp) or self._shapes.paired(self._shapes.matrices(mlp)))

    def outer_norms(self, module: Node, block: Node, is_short: bool) -> list[Node]:
        """The norms in the module that run before or after it, where other blocks keep their own.

        `is_short` says that fewer norms stand beside the block's parts than there are parts.
        """
        holders = shared_chain(module)
        holders += (x for x in holders[-1].layers() if "output" in names.words(x.own))
        found = []
        for holder in holders:
            for norm in filter(self._shapes.is_norm, holder.children.values()):
                is_outer = not {"pre", "post", "input"}.isdisjoint(names.words(norm.own))
                is_wide = self._shapes.width(block) in (None, *self._shapes.lengths(norm))
                if (is_outer or (is_short and is_wide)) and not names.is_inner_norm(norm.own):
                    found.append(norm)
        return found

    def _decide(self, node: Node) -> Part | None:
        """What a module of several layers is as a whole. A block that holds both parts is none."""
        if len(self._shapes.matrices(node)) < 2:
            return None
        said = self._said(node)
        if said == "attention":
            return None if self._holds_more_than_attention(node) else said
        if said is None and self._is_only_attention(node):
            return "attention"
        if self.holds(node, "attention"):
            return None
        return said or ("mlp" if self._is_only_mixture(node) else None)

    def _said(self, node: Node) -> Part | None:
        """By its name, or by its type unless it only wraps the module that has the name."""
        name, inside = self.name(node), self.contents(node)
        if not self._is_list_of_modules(node) and (named := names.named_part(name)):
            return named
        typed = self._typed.get(node)
        if typed == "mlp" and not self._is_feed_forward(node):
            typed = None
        if typed and not (len(inside) == 1 and self.part(inside[0]) == typed):
            return typed
        if names.mentions(name, "attention") and any(self.part(x) == "attention" for x in inside):
            return "attention"
        is_mlp = names.mentions(name, "mlp") and all(map(self._shapes.is_layer, inside))
        return "mlp" if is_mlp and self._shapes.all_paired(inside) else None

    def _is_feed_forward(self, node: Node) -> bool:
        """A class called `MLP` may be any few layers, such as those that make a scale and a shift.

        It is not its block's if a sibling has the name, or if it ends in another width.
        """
        shapes = self._shapes
        beside = node.parent.layers() if node.parent and not node.own.isdigit() else []
        if any(names.named_part(x.own) == "mlp" for x in beside):
            return names.mentions(node.own, "mlp") or names.is_shared(node.own)
        paired = shapes.paired(shapes.matrices(node))
        only_doubles = shapes.is_gated(paired) and any(map(shapes.is_square, paired))
        return bool(self.mixture(node)) or (bool(paired) and not only_doubles)

    def _search(self, node: Node, part: Part) -> bool:
        """Whether such a part lies under `node`."""
        if part == "attention" and self.projections(node):
            return True
        inside = self.contents(node)
        found = [x for x in inside if self.part(x) == part]
        if any(part == "attention" or self.keeps_width(x) for x in found):
            return True
        return any(self.holds(x, part) for x in inside if not self.part(x))

    def _holds_more_than_attention(self, node: Node) -> bool:
        """An MLP that makes position biases is part of the attention, and is not named just so."""
        inside = self.contents(node)
        plain = (x for x in inside if len(names.words(self.name(x))) == 1)
        if any(self.part(x) == names.named_part(self.name(x)) == "mlp" for x in plain):
            return True
        layers = [x for x in inside if self._shapes.is_linear(x) and not names.inputs(x.own)]
        layers = [x for x in layers if names.is_mlp_layer(x.own) or not names.is_output(x.own)]
        wide = [x for x in self._shapes.paired(layers) if self._shapes.widens(x, node)]
        wraps = not self.projections(node) and self.holds(node, "attention")
        if wraps or names.may_be_block(node.own):
            return len(wide) > 1 or self.holds(node, "mlp")
        return len(wide) > 1 and all(names.is_mlp_layer(x.own) for x in wide)

    def _is_only_attention(self, node: Node) -> bool:
        """Whether it has queries, keys and values, and besides them at most their output layer."""
        own = self.projections(node)
        others = [x for x in self.contents(node) if not names.inputs(x.own)]
        if own and names.mentions(self.name(node), "attention"):
            return not self._holds_more_than_attention(node)
        return bool(own) and len(others) < 2 and all(map(self._shapes.is_layer, others))

    def _is_only_mixture(self, node: Node) -> bool:
        members = set(self.mixture(node))
        others = (x for x in self.contents(node) if members.isdisjoint((x, x.parent)))
        return bool(members) and all(self.part(x) == "mlp" for x in others)

    def _check_list(self, node: Node) -> bool:
        members = [x for nodes in node.families.get("", {}).values() for x in nodes]
        is_list = bool(members) and node not in self._mixtures.members
        return is_list and any(len(self._shapes.matrices(x)) > 1 for x in members)
