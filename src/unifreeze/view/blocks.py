"""Runs of repeated blocks, and which of them is the main one."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from unifreeze.regions.intervals import Layer
from unifreeze.view.kinds import Kinds
from unifreeze.view.node import Node, stage_of
from unifreeze.view.paths import spelt
from unifreeze.view.stack_doubts import Inside, may_count_otherwise, scope_of
from unifreeze.view.stack_names import counted_by_word, holds_whole_networks
from unifreeze.view.stack_shapes import is_open_ended
from unifreeze.view.stacks import Stack, Stacks
from unifreeze.view.stages import BLOCK_NAME, Stages, names_blocks
from unifreeze.view.view import shared_chain

_STACK_NAME = re.compile(r"scan|stack|vmap", re.IGNORECASE)
_SIDE_NAME = re.compile(r"patch_emb\w*|stem|aux(?:iliary)?(?:_\w+)?", re.IGNORECASE)
_HEAD_NAME = re.compile(r"(?:\w+_)?(?:head|classifier|logits)", re.IGNORECASE)


class Block(NamedTuple):
    nodes: tuple[Node, ...]
    layer: Layer | None = None


class StackDoubt(NamedTuple):
    """Why the layers of a stack need not be the blocks."""

    readings: tuple[Stack, ...]
    is_about_axis: bool
    """If not, there is one reading, and the question is what its axis counts."""
    inside: "Run | None" = None
    """The blocks, should the axis count an ensemble."""


class Run(NamedTuple):
    parent: Node
    stem: str
    """The name that the members share under `parent`; empty if `parent` is the list or stack."""
    blocks: tuple[Block, ...]
    size: int
    composite: bool
    """Whether its blocks are made of layers, and are not single layers themselves."""
    singles: bool = False
    """Whether each block is only one layer with its norm, as in a stem."""
    reading: str = ""
    """If the run can be counted in several ways, what this one assumes. Each way is a `Run`."""
    stacks: tuple[Stack, ...] = ()
    """Those whose layers it counts."""
    doubt: StackDoubt | None = None

    @property
    def name(self) -> str:
        return self.stem or self.parent.own

    def leaves(self) -> Iterator[tuple[Node, Layer | None, int]]:
        """Each leaf, or layer of a stacked leaf, with the position of its block."""
        for position, (nodes, layer) in enumerate(self.blocks):
            for leaf in dict.fromkeys(leaf for node in nodes for leaf in node.leaves()):
                yield leaf, layer, position

    def __str__(self) -> str:
        return spelt((*self.parent.path, self.stem) if self.stem else self.parent.path)


def stack_blocks(node: Node, stack: Stack) -> tuple[Block, ...]:
    # A selector may go on from any of the wrappers that hold the whole stack.
    nodes = tuple(shared_chain(node))
    return tuple(Block(nodes, layer) for layer in stack.layers)


def competing(runs: list[Run]) -> list[Run]:
    """The runs that could be the main one, largest first."""
    if not runs:
        return []
    runs = [run for run in runs if not (_is_head(run) or _is_aside(run))] or runs
    best = max(runs, key=lambda run: (run.composite, len(run.blocks) > 1, run.size))

    def is_rival(run: Run) -> bool:
        if run is best or (run.reading and (run.parent, run.stem) == (best.parent, best.stem)):
            return True
        if len(run.blocks) == 1 < len(best.blocks):
            return False
        is_lesser = run.composite != best.composite or _is_of_layers(run) > _is_of_layers(best)
        return run.size * (2 if is_lesser else 20) >= best.size

    return sorted(filter(is_rival, runs), key=lambda run: -run.size)


def _is_of_layers(run: Run) -> bool:
    """Whether its members are single layers, or are named as such."""
    return run.singles or run.stem.lower() == "conv"


def _is_head(run: Run) -> bool:
    """The layers of a classifier can outweigh all the convolutions before them."""
    is_named = any(_HEAD_NAME.fullmatch(node.own) for node in run.parent.lineage())
    return is_named and (run.singles or not run.composite)


def _is_aside(run: Run) -> bool:
    """Whether it is named as a stem or an auxiliary branch, or lies in one."""
    return any(map(_SIDE_NAME.fullmatch, (*run.parent.path, run.stem)))


def _may_hold_blocks(node: Node, stack: Stack) -> bool:
    """Bare 3-D weights may as well be attention heads, experts or 1-D convolutions."""
    return stack.evidence != "weak shapes" or any(
        BLOCK_NAME.search(n.own) or _STACK_NAME.search(n.own)
        for n in (*node.lineage(), *node.walk())
    )


class RunFinder:
    def __init__(self, stacks: Stacks, kinds: Kinds, ignored: frozenset[int] = frozenset()) -> None:
        """Stacks on the `ignored` axes are no runs, so the search goes on inside them."""
        self._stacks = stacks
        self._kinds = kinds
        self._view = stacks.view
        self._stack = functools.cache(lambda node: stacks.of_layers(node, ignored))
        self._stages = Stages(stacks.view, kinds, self._stack)
        self.under = functools.cache(self._search)
        self.without = functools.cache(
            lambda *axes: RunFinder(stacks, kinds, ignored.union(axes)) if axes else self
        )

    def main(self, node: Node) -> list[Run]:
        """The runs under `node` that could be what `@blocks` means. Several mean doubt."""
        return competing(self.under(node))

    def _search(self, node: Node) -> list[Run]:
        """The outermost runs at or under `node`."""
        if stack := self._stack(node):
            return [self._stacked(node, stack)] if _may_hold_blocks(node, stack) else []
        runs: list[Run] = []
        for stem in (stem for stem in node.families if not stage_of(stem)):
            run = self._family(node, stem)
            if run is not None and (len(run.blocks) > 1 or self._is_run_of_one(run)):
                runs.append(run)
        taken = {member for run in runs for block in run.blocks for member in block.nodes}
        runs = [found for run in self._with_norms(runs) for found in self._readings(run)]
        for child in node.layers():
            if child not in taken:
                runs += self.under(child)
        return runs

    def _stacked(self, node: Node, stack: Stack) -> Run:
        if len(self._stacks.of(node).stacks) > 1 and stack.node in shared_chain(node):
            node = stack.node  # Brackets after a wrapper would count its other stack.
        composite = bool(node.layers()) or stack.evidence == "declared"
        blocks, doubt = stack_blocks(node, stack), self._doubt(node, stack)
        return Run(node, "", blocks, node.size, composite, stacks=(stack,), doubt=doubt)

    def _doubt(self, node: Node, stack: Stack) -> StackDoubt | None:
        if stack in (in_doubt := self._stacks.of(node).in_doubt):
            return StackDoubt(in_doubt, is_about_axis=True)
        if stack.evidence == "declared":
            return None
        scope, within = scope_of(node, stack), self.without(stack.axis)
        run = next((run for run in within.main(scope) if len(run.blocks) > 1), None)
        inside = run and Inside(
            is_named=names_blocks(run.name),
            is_at_top=run.parent in shared_chain(scope),
            has_whole_blocks=within._has_whole_blocks(run, scope),
        )
        if may_count_otherwise(self._stacks, scope, stack, inside):
            return StackDoubt((stack,), is_about_axis=False, inside=run)
        return None

    def _has_whole_blocks(self, run: Run, around: Node) -> bool:
        if run.blocks[0].layer is not None:
            return names_blocks(run.name) or any(stack.counts for stack in run.stacks)
        members = [block.nodes[0] for block in run.blocks]
        return 2 * run.size > around.size and self._stages.could_be_blocks(run.name, members)

    def _family(self, parent: Node, stem: str) -> Run | None:
        if counted_by_word(stem or parent.own) in ("experts", "members"):
            return None
        members = [
            node
            for nodes in parent.families[stem].values()
            for node in nodes
            if node.children and node.arrays and not node.is_collection
        ]
        bare = parent.bare_member(stem)
        if bare is not None and members and bare.children.keys() & members[0].children.keys():
            members.insert(0, bare)
        composite = [node for node in members if node.layers()]
        if "block" not in (stem or parent.own).lower():
            # A convolution with its norm is a stem or a downsampling where larger members abound.
            larger = [node for node in composite if not self._stages.is_single(node)]
            composite = larger if len(larger) >= max(2, len(composite) / 2) else composite
        if len(composite) > 1 or len(members) == 1:
            # In a sequence of stem, blocks and head, the single layers are no blocks.
            members = composite
        if not members or (
            members is composite and self._are_networks(stem or parent.own, members)
        ):
            return None
        groups = [[n] for n in members] if members is composite else self._beside_norms(members)
        blocks = tuple(Block(tuple(group)) for group in groups)
        return Run(parent, stem, blocks, sum(n.size for n in members), members is composite)

    def _are_networks(self, name: str, members: list[Node]) -> bool:
        """Whether they are copies of one whole network, which run side by side as an ensemble."""
        if len(members) < 2 or BLOCK_NAME.search(name) or len({x.size for x in members}) > 1:
            return False
        first = members[0]
        arrays = self._stacks.arrays(first, self._stacks.of(first).stacks)
        return holds_whole_networks(first) or (is_open_ended(arrays) and bool(self.under(first)))

    def _beside_norms(self, layers: list[Node]) -> list[list[Node]]:
        """In a sequence of single layers, a norm goes with the layer that it is next to."""
        norms = [self._is_norm(layer) for layer in layers]
        if all(norms):
            return [[layer] for layer in layers]
        # Norms follow their layers unless the sequence starts with one.
        ahead = -1 if norms[0] else 1
        groups: list[list[Node]] = []
        loose: list[Node] = []
        for layer, is_norm in list(zip(layers, norms, strict=True))[::ahead]:
            if not is_norm:
                groups.append([layer, *loose])
                loose = []
            else:
                (groups[-1] if groups else loose).append(layer)
        return groups[::ahead]

    def _is_run_of_one(self, run: Run) -> bool:
        """Whether the only member is a block, and not a wrapper around the real run."""
        inside = self.under(run.blocks[0].nodes[0])
        wraps = any(inner.composite and 2 * inner.size > run.size for inner in inside)
        return bool(BLOCK_NAME.search(run.name)) and not wraps

    def _with_norms(self, runs: list[Run]) -> list[Run]:
        """`BatchNorm_i` goes with `Conv_i`, and is never a run of its own."""
        norms = [run for run in runs if not run.composite and self._only_norms(run)]
        others = [run for run in runs if not any(run is norm for norm in norms)]
        if not others:
            return []
        main = max(others, key=lambda run: run.size)
        for norm in norms:
            # The last layer of a network often has no norm.
            if not main.composite and len(main.blocks) - len(norm.blocks) in (0, 1):
                pairs = itertools.zip_longest(main.blocks, norm.blocks, fillvalue=Block(()))
                joined = main._replace(blocks=tuple(Block(a.nodes + b.nodes) for a, b in pairs))
                others = [joined if run is main else run for run in others]
                main = joined
        return others

    def _only_norms(self, run: Run) -> bool:
        return all(self._is_norm(block.nodes[0]) for block in run.blocks)

    def _is_norm(self, layer: Node) -> bool:
        return all(self._kinds.of(leaf) == "norm" for leaf in self._view.parameters(layer))

    def _readings(self, run: Run) -> list[Run]:
        """The run once for each plausible way to count its blocks."""
        if not run.composite:
            return [run]
        readings = self._stages.readings(run.name, [block.nodes[0] for block in run.blocks])
        runs = []
        for nodes, meaning, opens_stacks in readings:
            stacks = {x: stack for x in nodes if opens_stacks and (stack := self._stack(x))}
            blocks: list[Block] = []
            for node in nodes:
                blocks += stack_blocks(node, stacks[node]) if node in stacks else [Block((node,))]
            runs.append(
                run._replace(
                    blocks=tuple(blocks),
                    size=sum(node.size for node in nodes) if len(readings) == 1 else run.size,
                    singles=all(map(self._stages.is_single, nodes)),
                    reading=meaning if len(readings) > 1 else "",
                    stacks=tuple(stacks.values()),
                    doubt=next(filter(None, map(self._doubt, stacks, stacks.values())), None),
                )
            )
        return runs
