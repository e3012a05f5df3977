"""The report of a transfer or an export, made from its conversions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from unifreeze.weights.conversions import Conversion
from unifreeze.weights.model import ModelArray
from unifreeze.weights.moves import Move
from unifreeze.weights.report import TransferReport, ordered

_BY_WEIGHT = ("converted", "resized", "grown", "shrunk", "copied")
"""An array whose pieces fared differently is listed under the first of these that any did."""


def account(
    conversions: Iterable[Conversion],
    source: Sequence[ModelArray],
    target: Sequence[ModelArray],
    kept: Iterable[int],
    unused: tuple[str, ...],
) -> TransferReport:
    words: dict[int, dict[str, None]] = defaultdict(dict)
    sources: dict[int, list[str]] = defaultdict(list)
    for conversion in sorted(conversions, key=lambda x: (x.target.layers, x.target.outputs or ())):
        words[conversion.target.part] |= dict.fromkeys(_words(conversion, source, target))
        sources[conversion.target.part] += [piece.text(source) for piece in conversion.sources]
    paths = {j: str(target[j]) for j in words}
    actions, listed = {}, defaultdict(list)
    for j, found in words.items():
        first = next(action for action in _BY_WEIGHT if action in found)
        actions[paths[j]] = (first, *(word for word in found if word not in (first, "copied")))
        listed[first].append(paths[j])
    reset = ordered(str(target[j]) for j in kept)
    for path in reset:
        actions[path] = (*actions[path], "partly reset") if path in actions else ("reset",)
    return TransferReport(
        **{action: ordered(listed[action]) for action in _BY_WEIGHT},
        reset=reset,
        unused=unused,
        actions=actions,
        sources={paths[j]: tuple(dict.fromkeys(found)) for j, found in sources.items()},
    )


def _words(
    conversion: Conversion, source: Sequence[ModelArray], target: Sequence[ModelArray]
) -> Iterator[str]:
    ours, theirs, move = conversion.source, conversion.target, conversion.how
    yield conversion.action
    if conversion.action == "grown" and not isinstance(move, Move):
        yield "new rows at the mean"
    if ours.outputs:
        yield "split"
    if theirs.outputs:
        yield "joined"
    if len(ours.layers) != len(theirs.layers):
        yield "stacked" if len(ours.layers) < len(theirs.layers) else "unstacked"
    if not isinstance(move, Move):
        return
    if not move.is_in_order:
        yield "transposed"
    lengths = tuple if move.is_in_order else sorted
    if lengths(move.shape) != lengths(move.source_shape):
        yield "reshaped"
    if move.flipped:
        yield "flipped"
    if source[ours.part].dtype != (dtype := target[theirs.part].dtype):
        yield f"cast to {dtype}"
