"""Blocks that `rename` sends to other positions, as for a student made of a teacher's layers."""

from collections import defaultdict
from dataclasses import replace

from unifreeze.porting.arrays import LayerArray, tokens

_Block = tuple[int, int]
_Tokens = tuple[str | int, ...]


def chosen_blocks(
    source: list[LayerArray], target: list[LayerArray]
) -> tuple[list[LayerArray], list[LayerArray]]:
    """The source with each array in the block that its path leads to, and the arrays left out.

    Nothing changes unless an entry names a single block and the two runs differ in length.
    """
    ours, theirs = ({array.block[0] for array in side if array.block} for side in (source, target))
    if ours == theirs or not any(array.renames and array.block for array in source):
        return source, []
    starts = _starts(target)
    leads = {array: _block_of(array, starts) for array in source if array.block}
    moved = {
        array
        for array, block in leads.items()
        if array.renames and array.block and block and block[1] != array.block[1]
    }
    blocks = defaultdict(set)
    for array in target:
        for entry in array.renames:
            blocks[entry].add(array.block)
    single = {entry for entry, found in blocks.items() if len(found) == 1}
    if not any(a.renames & single and block for a, block in leads.items()):
        return source, []
    taken = {entry for array in moved for entry in array.renames & single}
    left_out = {
        array
        for array, block in leads.items()
        if block is None or (array not in moved and array.renames & taken)
    }
    kept = [replace(a, block=leads.get(a)) for a in source if a not in left_out]
    return kept, [array for array in source if array in left_out]


def _starts(target: list[LayerArray]) -> dict[_Tokens, _Block]:
    """The beginnings of paths that lead into one block."""
    found = defaultdict(set)
    for array in target:
        for name in map(tokens, array.spellings):
            for stop, token in enumerate(name, 1):
                if isinstance(token, int):
                    found[name[:stop]].add(array.block)
    return {start: block for start, [block, *more] in found.items() if block and not more}


def _block_of(array: LayerArray, starts: dict[_Tokens, _Block]) -> _Block | None:
    beginnings = (name[:n] for name in map(tokens, array.spellings) for n in range(len(name) + 1))
    return next(filter(None, map(starts.get, beginnings)), None)
