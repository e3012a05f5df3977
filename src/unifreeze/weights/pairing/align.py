"""Which piece of the source belongs to which of the target, by their names."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from unifreeze.errors import SpecError, warn
from unifreeze.regions.intervals import Layer
from unifreeze.view.paths import Path, dotted
from unifreeze.weights.model import ModelArray
from unifreeze.weights.options import Declared
from unifreeze.weights.pairing.keys import Key, key_of, without_numbers
from unifreeze.weights.pairing.offers import Offer, offers
from unifreeze.weights.pairing.outputs import with_outputs
from unifreeze.weights.pairing.pieces import Pair, Piece, overlapping
from unifreeze.weights.pairing.unstack import Named, unstack
from unifreeze.weights.rename import Renames, of_brackets

_TO_COMBINE = (
    "To join them, give each its outputs in brackets; to compute it from both, name it in convert=."
)
_TO_TAKE_APART = (
    "Say in export's convert= how to get each of them back. If the two were added up, "
    "np.zeros_like for one of them leaves the sum to the other."
)


class _Claim(NamedTuple):
    """An offer that answers to a name of the target. The least of several is the best."""

    is_by_name: bool
    target_name: int
    source_name: int
    offer: int
    piece: Piece


def align(
    source: Sequence[ModelArray],
    target: Sequence[ModelArray],
    rename: Renames | None,
    layout_of: Callable[[Pair], Declared | None] = lambda pair: None,
    converted: Container[int] = (),
    undone: Container[int] | None = None,
) -> list[Pair]:
    """A source can have several targets, and a target that is tied or `converted` several sources.

    Those of a `converted` one are in the order of the entries of `rename`. Sources that are
    `undone` may share a target too, since an export is told how to get each of them back.
    """
    offered = list(_around_renamed_layers(offers(source, target, rename), source))
    advice = _TO_COMBINE if undone is None else _TO_TAKE_APART
    landed, seen, pairs = set(), set(), []
    for piece, claims in _claims(offered, source, target):
        if piece.part in converted and piece in seen:
            continue  # A function gets a tied array once.
        seen.add(piece)
        is_undone = any(x.piece.part in (undone or ()) for x in claims)
        refusal = None if piece.part in converted or is_undone else advice
        for claim in _best(claims, offered, source, target[piece.part], refusal):
            landed.add(claim.offer)
            pair, entry = Pair(claim.piece, piece), offered[claim.offer].entry
            if entry and any(entry.brackets):
                pair = with_outputs(pair, entry.brackets, source, target, layout_of(pair))
            pairs.append(pair)
    if rename:
        _check_entries(offered, landed)
        if twice := overlapping(target, [pair.target for pair in pairs]):
            raise SpecError(f"rename fills '{twice[0].text(target)}' from several entries")
    return list(dict.fromkeys(pairs))


def _claims(
    offered: Sequence[Offer], source: Sequence[ModelArray], target: Sequence[ModelArray]
) -> list[tuple[Piece, list[_Claim]]]:
    """Pieces of the target with what competes for each. A tied one comes once for each name."""
    wanted = [(*part.names, *part.ties) for part in target]
    key = _unambiguous(
        wanted, [x.names for x in offered if x.entry], [x.names for x in offered if not x.entry]
    )
    index: dict[Key, list[tuple[int, int]]] = defaultdict(list)
    for i, offer in enumerate(offered):
        for rank, name in enumerate(offer.names):
            index[key(name)].append((i, rank))

    def claim(i: int, piece: Piece, target_name: int, source_name: int) -> _Claim:
        return _Claim(offered[i].entry is None, target_name, source_name, i, piece)

    def under(names: Sequence[Path]) -> list[_Claim]:
        return [
            claim(i, offered[i].piece, target_name, source_name)
            for target_name, name in enumerate(names)
            for i, source_name in index.get(key(name), ())
        ]

    found = [
        (Piece(j), claims)
        for j, part in enumerate(target)
        for names in (part.names, *([tie] for tie in part.ties))
        if (claims := under(names))
    ]
    used = {claim.offer for _, claims in found for claim in claims if _is_first(claim, claims)}
    filled = {piece.part for piece, claims in found if not _brackets(offered[min(claims).offer])}
    if len(filled) == len(target):
        return found
    spare = {
        i: Named(x.piece, list(map(key_of, x.names)), x.entry and x.entry.target_key)
        for i, x in enumerate(offered)
        if i not in used
    }
    empty = {
        j: Named(Piece(j), list(map(key_of, x))) for j, x in enumerate(wanted) if j not in filled
    }
    for j, layer, members in list(unstack(empty, target, spare, source)):
        claims = [claim(i, offered[i].piece, ours, theirs) for i, ours, theirs in members]
        found.append((layer, claims))
        empty.pop(j, None)
    from_stacks: dict[Piece, list[_Claim]] = defaultdict(list)
    for i, layer, members in unstack(spare, source, empty, target):
        for j, theirs, ours in members:
            from_stacks[Piece(j)].append(claim(i, layer, ours, theirs))
    return found + list(from_stacks.items())


def _is_first(claim: _Claim, claims: Sequence[_Claim]) -> bool:
    return not claim.is_by_name or claim == min(claims)


def _brackets(offer: Offer) -> str | None:
    """Those that say which outputs of the target it fills."""
    return offer.entry.brackets[1] if offer.entry else None


def _numbers_written(offer: Offer) -> int:
    return offer.entry.layer_numbers if offer.entry else 0


def _best(
    claims: Sequence[_Claim],
    offered: Sequence[Offer],
    source: Sequence[ModelArray],
    part: ModelArray,
    refusal: str | None,
) -> list[_Claim]:
    """An entry displaces a match by name, and one that writes out a layer's number displaces one
    that carries it over. Entries for other outputs do not compete. Other rivals are an error
    that ends in `refusal`, or if that is `None` they all count.
    """
    if (best := min(claims)).is_by_name:
        return [best]
    by_outputs: dict[str | None, dict[int, _Claim]] = defaultdict(dict)
    for claim in sorted(claims):
        if not claim.is_by_name:
            by_outputs[_brackets(offered[claim.offer])].setdefault(claim.offer, claim)
    chosen = []
    for found in by_outputs.values():
        most = max(_numbers_written(offered[i]) for i in found)
        first, *others = (x for i, x in found.items() if _numbers_written(offered[i]) == most)
        # A statistic's counter also answers to the name of the statistic.
        rivals = [
            other
            for other in others
            if other.source_name in (0, 0 if refusal else first.source_name)
            and (other.target_name == first.target_name or not part.statistic)
        ]
        if rivals and refusal:
            raise SpecError(
                f"rename sends both '{first.piece.text(source)}' and "
                f"'{rivals[0].piece.text(source)}' to '{part}'. {refusal}"
            )
        chosen += [first, *rivals]
    return sorted(chosen, key=lambda x: entry.number if (entry := offered[x.offer].entry) else 0)


def _unambiguous(*sides: Iterable[Iterable[Path]]) -> Callable[[Path], Key]:
    """A path's key, unless that stands for two paths of one side, such as `conv1` and `conv_1`."""
    clashing = set()
    for side in sides:
        first: dict[Key, Path] = {}
        names = (name for names in side for name in names)
        clashing |= {key_of(x) for x in names if first.setdefault(key_of(x), x) != x}
    return lambda name: name if key_of(name) in clashing else key_of(name)


def _around_renamed_layers(offered: list[Offer], parts: Sequence[ModelArray]) -> Iterator[Offer]:
    """With a stack's layers in its place, if an entry gives one of them another source."""
    places = {
        rest: at
        for offer in offered
        if offer.entry
        for name in offer.names
        for rest, [at] in without_numbers(key_of(name), 1)
    }
    for offer in offered:
        part = parts[offer.piece.part]
        keys = [key for key in map(key_of, offer.names) if key in places] if places else []
        if not keys or offer.piece.layers or part.stack is None:
            yield offer
            continue
        for k in range(part.shape[part.stack]):
            names = ((*key[: places[key]], k, *key[places[key] :]) for key in keys)
            layer = offer.piece.inside(Layer(part.stack, k))
            yield offer._replace(piece=layer, names=tuple(tuple(map(str, x)) for x in names))


def _check_entries(offered: Sequence[Offer], landed: set[int]) -> None:
    busy = {entry.text for i in landed if (entry := offered[i].entry)}
    mixed: dict[tuple[str, str], str] = {}
    for i, (_, names, entry, overruled) in enumerate(offered):
        if entry and entry.text not in busy:
            raise SpecError(
                f"rename: {entry.text!r} leads to nothing in the target. It gives "
                f"'{dotted(names[0])}'; unifreeze.paths(target) lists what is there."
                + of_brackets(dotted(names[0]))
            )
        if entry and overruled:
            problem = (
                f"rename: {entry.text!r} reaches further than {overruled.text!r}, and so leaves "
                f"'{dotted(names[0])}' in its old layer. Only one entry applies to an array: give "
                "this one an entry that has both its layer's number and its new name."
            )
            if i not in landed:
                raise SpecError(problem)
            mixed.setdefault((entry.text, overruled.text), problem)
    for problem in mixed.values():
        warn(problem)
