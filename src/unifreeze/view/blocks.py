"""Runs of repeated blocks, and which of them is the main one."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from unifreeze.regions.intervals import Layer
from unifreeze.view import stack_doubts
from unifreeze.view.kinds import Kinds
from unifreeze.view.node import Node, stage_of
from unifreeze.view.stack_names import counted_by_name, holds_model_end, names_experts
from unifreeze.view.stack_shapes import is_open_ended
from unifreeze.view.stacks import Stack, Stacks, nearest
from unifreeze.view.view import shared_chain

_BLOCK_NAME = re.compile(r"block|layer|unit|resnet|^h$", re.IGNORECASE)
_PART_NAME = re.compile(r"mlp|ff|att|expert|norm", re.IGNORECASE)
_STACK_NAME = re.compile(r"scan|stack|vmap", re.IGNORECASE)
_HEAD_NAME = re.compile(r"(?:\w+_)?(?:head|classifier)", re.IGNORECASE)
_STAGE_NAME = re.compile(r"group|stage", re.IGNORECASE)


class Block(NamedTuple):
    nodes: tuple[Node, ...]
    layer: Layer | None = None


class Run(NamedTuple):
    parent: Node
    stem: str
    """The name that the members share under `parent`; empty if `parent` is the list or stack."""
    blocks: tuple[Block, ...]
    size: int
    composite: bool
    """Whether its blocks are made of layers, and are not single layers themselves."""
    doubt: str = ""
    """If these need not be its blocks, what else may be, and how a spec says which."""

    @property
    def name(self) -> str:
        return self.stem or self.parent.own

    def leaves(self) -> Iterator[tuple[Node, Layer | None, int]]:
        """Each leaf, or layer of a stacked leaf, with the position of its block."""
        for position, (nodes, layer) in enumerate(self.blocks):
            for leaf in dict.fromkeys(leaf for node in nodes for leaf in node.leaves()):
                yield leaf, layer, position

    def __str__(self) -> str:
        return ".".join(filter(None, (*self.parent.path, self.stem)))


def stack_blocks(node: Node, stack: Stack) -> tuple[Block, ...]:
    # A selector may go on from any of the wrappers that hold the whole stack.
    nodes = tuple(shared_chain(node))
    return tuple(Block(nodes, layer) for layer in stack.layers)


def competing(runs: list[Run]) -> list[Run]:
    """The runs that could be the main one, largest first."""
    if not runs:
        return []
    runs = [run for run in runs if not _is_head(run)] or runs
    best = max(runs, key=lambda run: (run.composite, len(run.blocks) > 1, run.size))

    def is_rival(run: Run) -> bool:
        if run is best:
            return True
        if len(run.blocks) == 1 < len(best.blocks):
            return False
        return run.size * (20 if run.composite == best.composite else 2) >= best.size

    return sorted(filter(is_rival, runs), key=lambda run: -run.size)


def _is_block_name(run: Run) -> bool:
    return bool(_BLOCK_NAME.search(run.name)) and not _PART_NAME.search(run.name)


def _is_head(run: Run) -> bool:
    """The layers of a classifier can outweigh all the convolutions before them."""
    return not run.composite and any(_HEAD_NAME.fullmatch(n.own) for n in run.parent.lineage())


class RunFinder:
    def __init__(self, stacks: Stacks, kinds: Kinds, ignored: frozenset[int] = frozenset()) -> None:
        """The stacks on the `ignored` axes are not runs, so the search goes on inside them."""
        self._ignored = ignored
        self.without = functools.cache(
            lambda *axes: RunFinder(stacks, kinds, ignored.union(axes)) if axes else self
        )
        self._stacks = stacks
        self._kinds = kinds
        self._view = stacks.view
        self.under = functools.cache(self._search)

    def main(self, node: Node) -> list[Run]:
        """The runs under `node` that could be what `@blocks` means. Several mean doubt."""
        return competing(self.under(node))

    def _search(self, node: Node) -> list[Run]:
        """The outermost runs at or under `node`."""
        if stack := self._stack(node):
            return [self._stacked(node, stack)] if self._stacks_layers(node, stack) else []
        runs: list[Run] = []
        for stem in (stem for stem in node.families if not stage_of(stem)):
            run = self._family(node, stem)
            if run is not None and (len(run.blocks) > 1 or self._is_run_of_one(run)):
                runs.append(run)
        taken = {member for run in runs for block in run.blocks for member in block.nodes}
        runs = [self._across_stages(run) for run in self._with_norms(runs)]
        for child in node.layers():
            if child not in taken:
                runs += self.under(child)
        return runs

    def _stack(self, node: Node) -> Stack | None:
        """The stack that may count the blocks of `node`. Of readings in doubt it is the first."""
        stacks, in_doubt = self._stacks.of(node)
        if self._ignored.isdisjoint(reading.axis for reading in in_doubt):
            stacks += in_doubt[:1]
        return nearest(
            node, [x for x in stacks if x.may_count_layers and x.axis not in self._ignored]
        )

    def _stacks_layers(self, node: Node, stack: Stack) -> bool:
        """Bare 3-D weights may as well be attention heads, experts or 1-D convolutions."""
        return stack.evidence != "weak shapes" or any(
            _BLOCK_NAME.search(n.own) or _STACK_NAME.search(n.own)
            for n in (*node.lineage(), *node.walk())
        )

    def _stacked(self, node: Node, stack: Stack) -> Run:
        composite = bool(node.layers()) or stack.evidence == "declared"
        blocks = stack_blocks(node, stack)
        return Run(node, "", blocks, node.size, composite, self._doubt_about(node, stack))

    def _doubt_about(self, node: Node, stack: Stack) -> str:
        """Whether the axis may count something else: an ensemble's members, or a cycle's turns."""
        stacks, in_doubt = self._stacks.of(node)
        if stack in in_doubt:
            return stack_doubts.about_axis(in_doubt)
        if stack.evidence == "declared":
            return ""
        is_named = stack.counts or counted_by_name(node) == "layers"
        top = node if is_named else stack.node
        runs = [run for run in self.without(stack.axis).main(top) if len(run.blocks) > 1]
        inside = runs[0] if runs else None
        is_everything = top.arrays == self._view.root.arrays and stack.evidence != "boxes"
        is_network = is_open_ended(self._stacks.arrays(top, stacks))
        if inside is None:
            doubtful = not is_named and is_everything and (is_network or holds_model_end(top))
        elif is_named:
            doubtful = self._could_be_all_blocks(inside, top) or (is_everything and is_network)
        else:
            is_mapped = any(n.own.lower().startswith("vmap") for n in shared_chain(top))
            doubtful = is_everything or is_mapped or is_network or holds_model_end(top)
            doubtful = doubtful or _is_block_name(inside) or self._could_be_all_blocks(inside, top)
        if not doubtful or inside is None:
            return stack_doubts.about_meaning(stack, None, ()) if doubtful else ""
        members = [block.nodes[0] for block in inside.blocks if block.layer is None]
        return stack_doubts.about_meaning(stack, f"{inside}[:]", members)

    def _could_be_all_blocks(self, run: Run, around: Node) -> bool:
        """Whether a run inside a stack is made of whole blocks, and not of the parts of one."""
        if run.blocks[0].layer is not None:
            return _is_block_name(run)
        if not run.composite or 2 * run.size <= around.size or _PART_NAME.search(run.name):
            return False
        is_large = not any(self._is_single(block.nodes[0]) for block in run.blocks)
        return is_large and (_is_block_name(run) or self._are_blocks(run))

    def _family(self, parent: Node, stem: str) -> Run | None:
        if names_experts(stem or parent.own):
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
            larger = [node for node in composite if not self._is_single(node)]
            composite = larger if len(larger) >= max(2, len(composite) / 2) else composite
        if len(composite) > 1 or len(members) == 1:
            # In a sequence of stem, blocks and head, the single layers are no blocks.
            members = composite
        if not members:
            return None
        groups = [[n] for n in members] if members is composite else self._beside_norms(members)
        blocks = tuple(Block(tuple(group)) for group in groups)
        return Run(parent, stem, blocks, sum(n.size for n in members), members is composite)

    def _is_single(self, node: Node) -> bool:
        return self._kinds.matrices(node) < 2 and self._stack(node) is None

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
        return bool(_BLOCK_NAME.search(run.name)) and not wraps

    def _with_norms(self, runs: list[Run]) -> list[Run]:
        """`BatchNorm_i` goes with `Conv_i`, and is never a run of its own."""
        norms = [run for run in runs if not run.composite and self._only_norms(run)]
        others = [run for run in runs if not any(run is norm for norm in norms)]
        if not others:
            return []
        main = max(others, key=lambda run: run.size)
        for norm in norms:
            if not main.composite and len(norm.blocks) == len(main.blocks):
                pairs = zip(main.blocks, norm.blocks, strict=True)
                joined = main._replace(blocks=tuple(Block(a.nodes + b.nodes) for a, b in pairs))
                others = [joined if run is main else run for run in others]
                main = joined
        return others

    def _only_norms(self, run: Run) -> bool:
        return all(self._is_norm(block.nodes[0]) for block in run.blocks)

    def _is_norm(self, layer: Node) -> bool:
        return all(self._kinds.of(leaf) == "norm" for leaf in self._view.parameters(layer))

    def _across_stages(self, run: Run) -> Run:
        """The blocks inside the members, if the members are stages."""
        if not run.composite:
            return run
        stages = [block.nodes[0] for block in run.blocks]
        inner = [found for stage in stages if (found := self._stage_contents(stage))]
        lengths = {len(found.blocks) for found in inner}
        if len(inner) < len(stages) or lengths == {1}:
            return run
        named_blocks = "block" in run.name.lower() and not _STAGE_NAME.search(run.name)
        listed = all(found.parent in stages and not found.stem for found in inner[:1])
        if named_blocks and len(stages) > 1 and len(lengths) == 1 and not listed:
            return run
        size = sum(found.size for found in inner)
        if 2 * size <= run.size:
            return run
        doubt = next((found.doubt for found in inner if found.doubt), "")
        return run._replace(
            blocks=tuple(b for found in inner for b in found.blocks),
            size=size,
            doubt=self._doubt_about_stages(run) or doubt,
        )

    def _doubt_about_stages(self, run: Run) -> str:
        """Members that are stacks of one length may be an ensemble's blocks, or a cycle."""
        members = [block.nodes[0] for block in run.blocks]
        stacks = [stack for node in members if (stack := self._stack(node)) and not stack.counts]
        if len(stacks) < len(members) or len({(x.axis, x.length) for x in stacks}) > 1:
            return ""
        if _STAGE_NAME.search(run.name) or len(members) < 2:
            return ""
        return stack_doubts.about_members(stacks[0], f"{run}[:]", members)

    def _stage_contents(self, stage: Node) -> Run | None:
        """The run of like blocks directly in `stage`, if there is one."""
        found = []
        for node in (stage, *stage.layers()):
            if stack := self._stack(node):
                found.append(self._stacked(node, stack))
            else:
                stems = node.families if node is stage else [s for s in node.families if not s]
                found += filter(None, (self._family(node, stem) for stem in stems))
        for run in sorted(found, key=lambda run: -run.size):
            named = _is_block_name(run)
            if (named or (run.parent is stage and not run.stem)) and self._are_blocks(run):
                return run
        return None

    def _are_blocks(self, run: Run) -> bool:
        """Whether the members have several layers each, and mostly the same ones."""
        if not run.composite:
            return False
        if run.blocks[0].layer is not None:
            return True
        members = [block.nodes[0] for block in run.blocks]
        if any(len(shared_chain(m)[-1].layers()) < 2 and self._is_single(m) for m in members):
            return False
        # A mere list of convolutions with their norms is the inside of one block.
        called_blocks = run.stem or run.name.lower().endswith("blocks")
        if not called_blocks and 2 * sum(map(self._is_single, members)) >= len(members):
            return False
        contents = [
            frozenset(leaf.path[len(member.path) :] for leaf in self._view.parameters(member))
            for member in members
        ]
        usual = Counter(contents).most_common(1)[0][0]
        alike = sum(2 * len(usual & other) > min(len(usual), len(other)) for other in contents)
        return 2 * alike > len(members)
