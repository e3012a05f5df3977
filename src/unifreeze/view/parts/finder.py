"""The attention and the MLP of each block.

One walk takes the modules that are named or typed as a part, and then the layers that lie bare in a
block. What is left of each block must be plainly neither, or there is a doubt.
"""

from unifreeze.view.excerpt import without
from unifreeze.view.kinds import Kinds
from unifreeze.view.leaf import Part
from unifreeze.view.node import Node, number, stem_of
from unifreeze.view.parts import names
from unifreeze.view.parts.bare_layers import BareLayers
from unifreeze.view.parts.experts import Mixtures
from unifreeze.view.parts.findings import Findings
from unifreeze.view.parts.leftovers import BlockRecord, Leftovers
from unifreeze.view.parts.modules import Modules
from unifreeze.view.parts.shapes import Shapes
from unifreeze.view.stack_names import counted_by_word
from unifreeze.view.stacks import Stacks


class Parts:
    def __init__(self, stacks: Stacks, kinds: Kinds) -> None:
        self._stacks, self._root = stacks, stacks.view.root
        self._shapes = Shapes(stacks.view, kinds)
        self.mixtures = Mixtures(stacks, self._shapes)
        self.findings: dict[Part, Findings] = {"attention": Findings(), "mlp": Findings()}
        self._modules = Modules(stacks.view, self._shapes, self.mixtures)
        self._bare = BareLayers(self._shapes, self._modules, self.findings)
        self._read(self._root, None, lies_aside=False)

    def _read(self, module: Node, around: BlockRecord | None, *, lies_aside: bool) -> None:
        """Read a module that is no part. `around` is the block that it lies in, if there is one."""
        is_aside = self._is_aside(module, lies_aside=lies_aside)
        is_block = not is_aside and self._is_block(module, is_outermost=around is None)
        block = BlockRecord(module) if is_block else None if is_aside else around
        inside = self._modules.contents(module)
        layers = list(filter(self._shapes.is_layer, inside))
        scope = block.node if block else module
        bare: dict[Part, list[Node]] = {"attention": self._bare.attention(module, scope, layers)}
        layers = _less(layers, bare["attention"])
        bare["mlp"] = self._bare.mlp(module, scope, layers) if block else []
        inside = _less(inside, [*bare["attention"], *bare["mlp"], *layers])
        whole = [x for x in inside if self._modules.part(x)]
        others = _less(inside, [*whole, *self._modules.mixture(module)])
        self._add(module, block, [x for x in whole if self._accepts(x, block, is_aside)], bare)
        for child in others:
            self._read(child, block, lies_aside=is_aside)
        if self._modules.projections(module):
            self._note_projections(module, block, others)
        if block is not None:
            block.rest[module] = _less(layers, bare["mlp"])
        if block is not None and is_block:
            self.findings["mlp"].found += Leftovers(block, self._shapes, self._bare).settle()
            if around is not None:
                around.attentions += block.attentions
                around.mlps += block.mlps

    def _is_aside(self, module: Node, *, lies_aside: bool) -> bool:
        """A projector or a head may have blocks of its own, which show by their attention."""
        if self._is_repeated(module) and self._modules.holds(module, "attention"):
            return False
        return lies_aside or (names.is_aside(module.own) and module.arrays < self._root.arrays)

    def _is_block(self, module: Node, *, is_outermost: bool) -> bool:
        """A lone block is known by its name, or as the innermost module around an attention."""
        if self._is_repeated(module) or not is_outermost:
            return self._is_repeated(module)
        inside = self._modules.contents(module)
        others = [x for x in inside if not self._modules.part(x)]
        if any(self._modules.holds(x, "attention") for x in others):
            return False
        is_named = counted_by_word(stem_of(module.name)) == "layers" and "" not in module.families
        return is_named or self._modules.holds(module, "attention")

    def _is_repeated(self, module: Node) -> bool:
        """Whether it is one of several numbered modules, or a stack of them."""
        if module.parent is None:
            return False
        if number(module.name):
            stem = stem_of(module.name)
            is_one_of_many = not stem or len(module.parent.families[stem]) > 1
            if is_one_of_many or counted_by_word(stem) == "layers":
                return True
        own = self._stacks.of(module).stacks[len(self._stacks.of(module.parent).stacks) :]
        return any(x.counts == "layers" or (not x.counts and x.evidence == "shapes") for x in own)

    def _accepts(self, node: Node, block: BlockRecord | None, is_aside: bool) -> bool:
        """Whether a module that looks like a part is one here. Records any doubt."""
        matrices = self._shapes.matrices(node)
        if self._modules.part(node) == "attention":
            if self._modules.holds(node, "attention") or any(map(self._shapes.is_linear, matrices)):
                return True
            cause = "it has only convolutions, as a gate on channels has"
            self._bare.doubt("attention", [node], cause)
            return False
        if is_aside or names.is_aside(self._modules.name(node)):
            return False
        if block is not None:
            return self._modules.holds(block.node, "attention") or self._modules.keeps_width(node)
        if self._modules.mixture(node):
            return True
        holder = node.parent or node
        could_be = any(self._shapes.widens(x, holder) for x in self._shapes.paired(matrices))
        if could_be and not self._modules.holds(holder, "attention"):
            self._bare.doubt("mlp", [node], "it is in nothing that looks like a block")
        return False

    def _add(
        self,
        module: Node,
        block: BlockRecord | None,
        whole: list[Node],
        bare: dict[Part, list[Node]],
    ) -> None:
        """Record the parts that lie directly in `module`, less the block's own norms."""
        norms = list(filter(self._shapes.is_norm, module.children.values()))
        inner = [x for x in norms if names.inputs(x.own)] if bare["attention"] else []
        is_short = len(norms) - len(inner) < len(whole) + sum(map(bool, bare.values()))
        found: list[tuple[Part, Node]] = []
        for node in whole:
            outer = self._modules.outer_norms(node, block.node if block else module, is_short)
            found.append((self._modules.part(node) or "mlp", without(node, outer)))
        for part, layers in bare.items():
            if layers:
                kept = layers + inner if part == "attention" else layers
                found.append((part, self._bare.as_module(module, part, kept)))
        for part, node in found:
            self.findings[part].found.append(node)
            if block is not None:
                block.attentions += part == "attention"
                block.mlps += part == "mlp"

    def _note_projections(
        self, module: Node, block: BlockRecord | None, others: list[Node]
    ) -> None:
        """Where queries, keys and values lie bare, what is beside them may serve them."""
        if block is None:
            return
        block.with_projections.add(module)
        others = [x for x in others if not names.is_aside(x.own)]
        if others and module is not block.node and not self._modules.holds(module, "mlp"):
            self._bare.doubt("attention", others, f"no name says whether all of '{module}' is one")


def _less(nodes: list[Node], gone: list[Node]) -> list[Node]:
    taken = set(gone)
    return [node for node in nodes if node not in taken]
