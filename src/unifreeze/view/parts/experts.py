"""Mixtures of experts: the routed experts, in whatever form, and the router that picks them."""

from collections.abc import Sequence
from typing import NamedTuple

from unifreeze.view.excerpt import Excerpt, as_list, whole_nodes
from unifreeze.view.node import Family, Node, holding_parameters
from unifreeze.view.parts import names
from unifreeze.view.parts.findings import Doubt, Findings
from unifreeze.view.parts.shapes import Shapes
from unifreeze.view.stack_shapes import Array
from unifreeze.view.stacks import Stack, Stacks

_MOST_GATES = 4


class _Experts(NamedTuple):
    node: Node
    length: int | None


class Mixtures:
    """Shared experts run on every token, so they and their gates are in neither role."""

    def __init__(self, stacks: Stacks, shapes: Shapes) -> None:
        self._stacks, self._shapes = stacks, shapes
        self.experts, self.routers = Findings(), Findings()
        self.members: dict[Node, list[Node]] = {}
        """For each module that holds experts itself, its children that are experts or routers."""
        self.bare_stacks: dict[Node, Stack] = {}
        """The axis of experts whose arrays lie beside their router, in no module of their own."""
        self._claimed: set[Node] = set()
        self._search(stacks.view.root)

    def _search(self, module: Node) -> bool:
        """Read what is at and under `module`, and say whether there are experts."""
        inside = [x for x in module.children.values() if self._shapes.matrices(x)]
        groups = self._named(module, inside) or self._unnamed(module, inside)
        taken = {node for group in groups for node in group.node.walk()}
        if groups:
            self.experts.found += (group.node for group in groups)
            held = [x for x in module.children.values() if not taken.isdisjoint(x.walk())]
            routers = self._add_routers(module, held, groups)
            if len(routers) > 1 and len(groups) == 1 and not self._fits(routers, groups[0].length):
                self.experts.doubts.append(Doubt(held, "they may be those of several routers"))
            self.members[module] = held + [x for x in routers if x.parent is module]
            taken.update(held, routers)
        others = [x for x in inside if x not in taken]
        others = [x for x in others if not (names.is_shared(x.own) and "expert" in x.own.lower())]
        found = [self._search(x) for x in others if x.children and not self._shapes.is_layer(x)]
        if not groups and not any(found):
            self._doubt_signs(module, others)
        return bool(groups) or any(found)

    def _named(self, module: Node, inside: list[Node]) -> list[_Experts]:
        named = [x for x in inside if names.is_experts(x.own) and not self._holds_router(x)]
        if not named:
            return []
        named = [x for x in named if not (names.is_router(x.own) and self._rank(x, module) < 3)]
        groups = []
        for stem, family in module.families.items():
            members = [node for nodes in family.values() for node in nodes]
            # Numbered modules that are stacks themselves hold the experts of several layers.
            is_list = self._are_modules(family) and not all(map(self._own_stack, members))
            if names.is_experts(stem) and len(family) > 1 and is_list:
                groups.append(self._listed(module, family))
        listed = {node for group in groups for node in group.node.children.values()}
        named = [x for x in named if x not in listed]
        layers = [x for x in named if self._shapes.is_layer(x) and self._rank(x, module) > 2]
        if len(layers) > 1 or any(x.leaf is not None for x in layers):
            groups += self._bare(module, layers)
            named = [x for x in named if not self._shapes.is_layer(x)]
        return groups + [found for x in named if x.children and (found := self._module(x))]

    def _module(self, node: Node) -> _Experts | None:
        """What a module that is named for experts holds. An `action_expert` is one network."""
        for family in map(holding_parameters, node.families.values()):
            members = [member for nodes in family.values() for member in nodes]
            is_all = sum(member.arrays for member in members) == node.arrays
            if is_all and self._are_modules(family) and not self._own_stack(node):
                return self._listed(node, family)
        stack = self._own_stack(node)
        if stack or "experts" in names.words(node.own):
            return _Experts(node, stack and stack.length)
        return None

    def _unnamed(self, module: Node, inside: list[Node]) -> list[_Experts]:
        """Experts that are known by the router beside them, which has an output for each."""
        is_mixture = names.is_mixture(module.own) or names.is_experts(module.own)
        gates = [x for x in inside if is_mixture or names.is_router(x.own)]
        gates = [x for x in gates if self._shapes.is_layer(x) and self._rank(x, module) == 2]
        for gate in sorted(gates, key=lambda x: not names.is_router(x.own))[:_MOST_GATES]:
            is_sure = is_mixture or names.is_surely_router(gate.own)
            widths = self._shapes.widths(gate)
            others = [x for x in inside if x is not gate and not names.is_shared(x.own)]
            stacked = [x for x in others if self._has_axis_for(widths, x, module)]
            if sum(len(self._shapes.matrices(x)) for x in stacked) > (not is_sure):
                if len(stacked) == 1 and self._own_stack(stacked[0]):
                    return [_Experts(stacked[0], self._arrays(stacked[0], module)[0].shape[0])]
                return self._bare(module, stacked)
            if found := self._family_for(widths, module, others, is_sure=is_sure):
                return [found]
        return []

    def _family_for(
        self, widths: Sequence[int], module: Node, others: list[Node], *, is_sure: bool
    ) -> _Experts | None:
        """The list or family of equal modules that has as many members as a router has outputs."""
        for holder in (module, *(x for x in others if "" in x.families)):
            for stem, family in holder.families.items():
                members = [node for nodes in family.values() for node in nodes]
                is_named = is_sure or names.named_part(stem or holder.own) == "mlp"
                is_even = len({node.size for node in members}) == 1 and self._are_modules(family)
                if is_named and is_even and len(members) > 1 and len(members) in widths:
                    return self._listed(holder, family)
        return None

    def _has_axis_for(self, widths: tuple[int, int], node: Node, module: Node) -> bool:
        """Whether each of its matrices has first the router's outputs, and then its inputs."""
        shapes = [array.shape for array in self._arrays(node, module)]
        fits = (
            len(shape) > 2
            and any(shape[0] == n and d in shape[1:] for n, d in (widths, widths[::-1]))
            for shape in shapes
        )
        return all(fits) and not self._shapes.is_conv(node) and not names.inputs(node.own)

    def _listed(self, module: Node, family: Family) -> _Experts:
        return _Experts(as_list(module, family), len(family))

    def _bare(self, module: Node, layers: list[Node]) -> list[_Experts]:
        excerpt = Excerpt(module, self._shapes.with_biases(layers))
        arrays = self._stacks.arrays(excerpt, self._stacks.of(module).stacks)
        firsts = {(array.axes[:1], array.shape[:1]) for array in arrays}
        if len(firsts) > 1 or self._stacks.of(module).in_doubt:
            cause = "it is unclear which axis counts them"
            self.experts.doubts.append(Doubt(whole_nodes(excerpt), cause))
            return [_Experts(excerpt, None)]
        (axis,), (length,) = firsts.pop()
        self.bare_stacks[excerpt] = Stack(axis, length, excerpt, "experts", "declared")
        return [_Experts(excerpt, length)]

    def _add_routers(self, module: Node, experts: list[Node], groups: list[_Experts]) -> list[Node]:
        """The router is beside the experts, or else beside the module that holds them."""
        held, count = set(experts), groups[0].length
        beside = [x for x in module.children.values() if x not in held]
        found = self._routers(beside, count, by_name=True)
        if not found and module.parent is not None:
            above = [x for x in module.parent.children.values() if x is not module]
            found = self._routers(above, count, by_name=True)
        found = found or self._routers(beside, count, by_name=False)
        if len(found) not in (1, len(groups)):
            others = [x for x in beside if self._shapes.matrices(x) and not names.is_shared(x.own)]
            if found or others:
                cause = "neither names nor shapes tell what picks the experts"
                self.routers.doubts.append(Doubt(found or others, cause))
            return found
        extras = (x for x in beside if self._serves_router(x, count))
        found = self._shapes.with_biases([*found, *extras])
        self.routers.found += (x for x in found if x not in self._claimed)
        self._claimed.update(found)
        return found

    def _routers(self, nodes: list[Node], count: int | None, *, by_name: bool) -> list[Node]:
        nodes = [x for x in nodes if self._shapes.matrices(x) and not names.is_shared(x.own)]
        nodes = [
            x for x in nodes if (names.is_router(x.own) if by_name else self._shapes.is_layer(x))
        ]
        fitting = [x for x in nodes if self._fits([x], count)]
        sure = [x for x in nodes if by_name and (x.own == "gate" or names.is_surely_router(x.own))]
        return [x for x in sure if self._fits([x], count)] or fitting or sure

    def _fits(self, routers: list[Node], count: int | None) -> bool:
        """Whether any of them has an output for each expert."""
        matrices = (matrix for router in routers for matrix in self._shapes.matrices(router))
        return any(count in self._shapes.widths(matrix) for matrix in matrices)

    def _serves_router(self, node: Node, count: int | None) -> bool:
        """Whether it is the noise on the router's choice, or a bias that balances it."""
        is_bias = node.leaf is not None and "bias" in names.words(node.own)
        return "noise" in names.words(node.own) or (
            is_bias and self._shapes.lengths(node) == {count}
        )

    def _doubt_signs(self, module: Node, inside: list[Node]) -> None:
        """A router, or a module named as a mixture, in which no experts were found."""
        routers = [x for x in inside if names.is_surely_router(x.own) and x not in self._claimed]
        is_mixture = names.words(module.own)[-1:] == ("moe",) and module.arrays < self._all_arrays
        if (routers or is_mixture) and inside:
            cause = "this looks like a mixture, but neither names nor shapes tell its experts"
            self.experts.doubts.append(
                Doubt([x for x in inside if x not in routers] or inside, cause)
            )
            gates = routers or [x for x in inside if names.is_router(x.own)]
            self.routers.doubts.append(Doubt(gates or inside[:1], cause))

    @property
    def _all_arrays(self) -> int:
        return self._stacks.view.root.arrays

    def _holds_router(self, node: Node) -> bool:
        """Whether it is a whole mixture, such as a `MixtureOfExperts`."""
        inside = [x for x in node.children.values() if self._shapes.matrices(x)]
        ranks = {x: self._rank(x, node.parent or node) for x in inside}
        has_experts = any(names.is_experts(x.own) or rank > 2 for x, rank in ranks.items())
        has_gate = any(names.is_router(x.own) and rank == 2 for x, rank in ranks.items())
        return (has_experts and has_gate) or "mixture" in names.words(node.own)

    def _are_modules(self, family: Family) -> bool:
        return all(node.children for nodes in family.values() for node in nodes)

    def _own_stack(self, node: Node) -> Stack | None:
        around = self._stacks.of(node.parent).stacks if node.parent else ()
        own = self._stacks.of(node).stacks[len(around) :] if node.children else ()
        return next((x for x in own if x.counts in ("experts", None)), None)

    def _arrays(self, node: Node, module: Node) -> list[Array]:
        """The matrices of `node`, without the axes of the stacks that hold all of `module`."""
        view, arrays = self._stacks.view, []
        for matrix in self._shapes.matrices(node):
            array = Array(matrix, view.leaf(matrix), tuple(range(len(view.leaf(matrix).shape))))
            stacks, in_doubt = self._stacks.of(module)
            for stack in (*stacks, *in_doubt[:1]):
                array = array.without(stack.axis) if stack.counts != "experts" else array
            arrays.append(array)
        return arrays

    def _rank(self, node: Node, module: Node) -> int:
        return min(len(array.axes) for array in self._arrays(node, module))
