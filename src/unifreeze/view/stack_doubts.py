"""Whether the axis of a stack counts its blocks, or an ensemble's members, or a cycle's turns."""

import itertools
from typing import NamedTuple

from unifreeze.view.node import Node
from unifreeze.view.stack_names import counted_by_name, holds_model_end
from unifreeze.view.stack_shapes import is_open_ended
from unifreeze.view.stacks import Stack, Stacks
from unifreeze.view.view import shared_chain


class Inside(NamedTuple):
    """The main run that a stack holds."""

    is_named: bool
    """Whether its members are called blocks or layers."""
    is_at_top: bool
    """Whether it lies directly in the stack, and not in one part of it such as an MLP."""
    has_whole_blocks: bool
    """Whether they could be whole blocks, and not only the parts of one."""


def scope_of(node: Node, stack: Stack) -> Node:
    """The module whose contents show what the stack that holds `node` counts."""
    return node if stack.counts or counted_by_name(node) == "layers" else stack.node


def may_count_otherwise(stacks: Stacks, scope: Node, stack: Stack, inside: Inside | None) -> bool:
    """Whether there is a sign that the axis does not count the blocks of `scope`."""
    is_named = bool(stack.counts) or counted_by_name(scope) == "layers"
    is_everything = scope.arrays == stacks.view.root.arrays and stack.evidence != "boxes"
    arrays = stacks.arrays(scope, stacks.of(scope).stacks)
    is_network = is_open_ended(arrays)
    if is_named:
        return inside is not None and (inside.has_whole_blocks or (is_everything and is_network))
    parts = shared_chain(scope)[-1].layers() if is_everything else ()
    further = (
        x for part in parts for x in itertools.chain(*stacks.of(part)) if x.axis != stack.axis
    )
    is_network = is_network or holds_model_end(scope) or any(x.may_count_layers for x in further)
    if inside is None:
        return is_network and (is_everything or sum(x.part == "weight" for x in arrays) > 1)
    is_mapped = any(node.own.lower().startswith("vmap") for node in shared_chain(scope))
    may_be_members = is_network or is_mapped or (is_everything and inside.is_at_top)
    return may_be_members or inside.is_named or inside.has_whole_blocks
