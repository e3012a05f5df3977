"""From what each array or slice should get to a short spec that gives exactly that."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.planning.resolve import Piece, Pieces, resolve, treatment
from unifreeze.planning.rule_matches import RuleMatches
from unifreeze.regions.grid import Grid
from unifreeze.regions.region import Intervals, Region, positions
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import (
    EVERYTHING,
    FROZEN,
    TRAIN,
    Bound,
    Choice,
    Deep,
    Index,
    Name,
    Rule,
    Selection,
    Slice,
)
from unifreeze.spec_writer.selectors import SelectorFinder, braced, brackets, span, split
from unifreeze.spec_writer.subtrees import BlockRun, Steps, Subtree, Subtrees
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline
from unifreeze.view.view import View

# Each try at `@blocks` or `except` goes over the whole model, so only this many rules get one.
_POLISHED_RULES = 8
_MAX_LAYERS = 1024
_NOTHING = Selection(EVERYTHING.selectors, excepted=EVERYTHING.selectors)


class RuleOptions(NamedTuple):
    label: str
    start: int = 0
    rate: float = 1.0
    decay: float | None = None
    run: int | None = None
    """The run of blocks that `decay` counts along."""

    def rule(self, selectors: Sequence[Steps], excepted: Sequence[Steps] = ()) -> Rule:
        selection = Selection(braced(selectors), braced(excepted))
        return Rule(selection, self.label, self.rate, self.decay, self.start)


_FROZEN = RuleOptions(FROZEN)
Wanted = list[dict[RuleOptions, Region]]


def write_spec(
    view: View,
    pieces: Sequence[Sequence[Piece]],
    groups: Sequence[str] = (),
    tolerance: float = 0.0,
) -> Rules:
    """A spec that gives each leaf of `view` its disjoint `pieces`, and freezes what they leave.

    Pieces of leaves that cannot train are ignored. Each of `groups` exists in the spec, even if
    it holds nothing. The spec is compiled before it is returned, to see that it has this effect.
    Rates may be off by the relative `tolerance`, which lets computed ones be written as a `decay`.
    """
    if not any(leaf.can_train for leaf in view.leaves):
        raise SpecError("the model has no floating-point parameters")
    wanted = _wanted(view, pieces)
    for draft in _drafts(view, wanted, tolerance):
        present = {Rules(tuple(draft)).default, *(rule.label for rule in draft)}
        rules = Rules((*draft, *(Rule(_NOTHING, g) for g in groups if g not in present)))
        if (found := effect(view, rules)) is not None and _agree(
            _wanted(view, found), wanted, tolerance
        ):
            return rules
    raise SpecError(
        "no spec can say this, because one path stands for several of the model's arrays. "
        "Look for a name that is both an array and a layer, or both in 'params' and beside it."
    )


def effect(view: View, rules: Rules) -> tuple[Pieces, ...] | None:
    """The pieces of each leaf under `rules`, or `None` if they do not compile for `view`."""
    try:
        return resolve(RuleMatches(view, rules), rules)
    except SpecError:
        return None


def same_effect(
    view: View, first: Sequence[Sequence[Piece]], second: Sequence[Sequence[Piece]]
) -> bool:
    return _wanted(view, first) == _wanted(view, second)


def _wanted(view: View, pieces: Sequence[Sequence[Piece]]) -> Wanted:
    """What trains in each leaf, in a form that is equal for equal effects."""
    wanted = []
    for leaf, held in zip(view.leaves, pieces, strict=True):
        trained = tuple(p for p in held if p.label != FROZEN and leaf.can_train and leaf.size)
        wanted.append({RuleOptions(*how): _canonical(r) for how, r in treatment(trained).items()})
    return wanted


def _agree(first: Wanted, second: Wanted, tolerance: float) -> bool:
    return all(len(a) == len(b) for a, b in zip(first, second, strict=True)) and all(
        (x[:2], a[x]) == (y[:2], b[y]) and math.isclose(x.rate, y.rate, rel_tol=tolerance)
        for a, b in zip(first, second, strict=True)
        for x, y in zip(sorted(a), sorted(b), strict=True)
    )


def _canonical(region: Region) -> Region:
    if region.whole:
        return Region.all(region.shape)
    grid = Grid.of([region])
    return grid.region(grid.covered(region))


def _drafts(view: View, wanted: Wanted, tolerance: float) -> Iterator[list[Rule]]:
    """Candidates, shortest first. Odd names can give a short one another meaning."""
    outline = Outline(view)
    tops = [view.root, *(n for n in view.root.walk() if n.is_collection and n.arrays)]
    main, *siblings = (_Writer(outline, top, wanted) for top in tops)
    extra = [rule for sibling in siblings for rule in sibling.beside_params()]
    yield from sorted(
        (_with_default(draft + extra, base) for base, draft in main.drafts(tolerance)),
        key=lambda draft: sum(len(str(rule)) for rule in draft),
    )
    yield _spelt_out(view, wanted)


def _with_default(rules: list[Rule], base: RuleOptions) -> list[Rule]:
    """Make `base` what the rules leave over, saying so only if their first does not."""
    implied = Rules(tuple(rules)).default
    if rules and base == RuleOptions(implied):
        return rules
    return [Rule(EVERYTHING, base.label, base.rate, None, base.start), *rules]


class _Writer:
    """The rules for `params`, or for one of its siblings."""

    def __init__(self, outline: Outline, top: Node, wanted: Wanted) -> None:
        layered = {
            node.leaf
            for node in outline.view.parameters(top)
            if node.leaf is not None and _by_layer(outline, node, wanted[node.leaf])
        }
        self._subtrees = subtrees = Subtrees(outline, top, layered)
        self._hows: list[RuleOptions] = []
        self._cut: dict[tuple[RuleOptions, Steps], list[int]] = defaultdict(list)
        for i, (node, layer, _) in enumerate(subtrees.atoms):
            assert node.leaf is not None
            whole = _FROZEN
            for how, region in wanted[node.leaf].items():
                if region.whole:
                    whole = how
                elif layer is not None and node.leaf in layered:
                    whole = how if any(a <= layer < b for a, b in region.boxes[0][0]) else whole
                else:
                    for index in _slices(region, layer):
                        self._cut[how, _after(node, index)].append(i)
            self._hows.append(whole)

    def drafts(self, tolerance: float) -> Iterator[tuple[RuleOptions, list[Rule]]]:
        """Rules, each with what they take for granted about the rest."""
        decaying = self._decaying(tolerance)
        for hows in [decaying, self._hows] if decaying != self._hows else [self._hows]:
            counts = Counter(how for how in hows if how.decay is None)
            usual = [how for how, _ in counts.most_common(2)]
            for base in dict.fromkeys(
                [_FROZEN, *usual, *([RuleOptions(TRAIN)] * (RuleOptions(TRAIN) in counts))]
            ):
                yield base, self._rules(hows, base)

    def beside_params(self) -> list[Rule]:
        return self._rules(self._hows, _FROZEN) or [_FROZEN.rule([self._subtrees.prefix])]

    def _rules(self, hows: list[RuleOptions], base: RuleOptions) -> list[Rule]:
        atoms: dict[RuleOptions, list[int]] = defaultdict(list)
        for i, how in enumerate(hows):
            atoms[how].append(i)
        atoms.pop(base, None)
        order = sorted(atoms, key=lambda how: -len(atoms[how]))
        rank = {how: i for i, how in enumerate([base, *order])}
        ranks = np.array([rank[how] for how in hows])
        finder = SelectorFinder(self._subtrees, ranks)
        rules = [self._rule(finder, ranks, how, atoms[how]) for how in order]
        slices = defaultdict(list)
        for (how, index), cut in self._cut.items():
            slices[how] += [(*steps, *index) for steps in finder.by_arrays(cut)]
        return rules + [how.rule(list(map(_unhidden, found))) for how, found in slices.items()]

    def _rule(
        self, finder: SelectorFinder, ranks: np.ndarray, how: RuleOptions, atoms: list[int]
    ) -> Rule:
        """The shortest of: by paths or by `@blocks`, exactly or widely with an `except`."""
        rank, subtrees = int(ranks[atoms[0]]), self._subtrees
        polish = rank <= _POLISHED_RULES
        runs = [None, *subtrees.runs[: _POLISHED_RULES * polish]]
        options = []
        for run in runs if how.run is None else [subtrees.runs[how.run]]:
            options.append(how.rule(finder.selectors(atoms, rank, run)))
            for share in (0.7, 0.45) if polish and len(str(options[-1].selection)) > 20 else ():
                tops = [subtrees.root] if run is None else [b[0] for b in run.blocks if len(b) == 1]
                wide = (subtree for top in tops for subtree in _mostly(top, atoms, share))
                holes = sorted(i for u in wide for i in range(u.start, u.stop) if ranks[i] < rank)
                if holes:
                    forgiving = ranks.copy()
                    forgiving[holes] = rank
                    selectors = SelectorFinder(subtrees, forgiving).selectors(atoms, rank, run)
                    excepted = SelectorFinder(subtrees, (ranks != rank).astype(int)).selectors(
                        holes, 1
                    )
                    options.append(how.rule(selectors, excepted))
        return min(options, key=lambda rule: len(str(rule)))

    def _decaying(self, tolerance: float) -> list[RuleOptions]:
        """The atoms' treatments, with rates that fall block by block written as a `decay`."""
        hows = list(self._hows)
        if len({how.rate for how in hows}) < 3:
            return hows
        for number, run in enumerate(self._subtrees.runs):
            for (label, start), rates in _rates_by_block(run, self._hows).items():
                *earlier, last = sorted(rates)
                if len(earlier) < 2:
                    continue
                ratio = (rates[earlier[-1]] / rates[last]) ** (1 / (last - earlier[-1]))
                decay = float(f"{ratio:.12g}")
                fits = {
                    i
                    for i in rates
                    if math.isclose(
                        _decayed(rates[last], decay, last - i), rates[i], rel_tol=tolerance
                    )
                }
                if decay == 1 or len(fits) < 3:
                    continue
                for atom, i in run.position.items():
                    if i in fits and hows[atom] == RuleOptions(label, start, rates[i]):
                        hows[atom] = RuleOptions(label, start, rates[last], decay, number)
        return hows


def _decayed(rate: float, decay: float, distance: int) -> float:
    try:
        return rate * decay**distance
    except OverflowError:
        return math.inf


def _rates_by_block(
    run: BlockRun, hows: list[RuleOptions]
) -> dict[tuple[str, int], dict[int, float]]:
    """For each group and stage, the usual rate in each block."""
    counts = Counter((i, hows[atom]) for atom, i in run.position.items())
    rates: dict[tuple[str, int], dict[int, float]] = defaultdict(dict)
    for (i, how), _ in counts.most_common():
        rates[how.label, how.start].setdefault(i, how.rate)
    return rates


def _mostly(subtree: Subtree, atoms: Sequence[int], share: float) -> list[Subtree]:
    """The outermost units of which `atoms` make up more than `share`."""
    atoms = atoms[
        bisect.bisect_left(atoms, subtree.start) : bisect.bisect_left(atoms, subtree.stop)
    ]
    if len(atoms) > share * (subtree.stop - subtree.start):
        return [subtree]
    return [found for child, held in split(subtree, atoms) for found in _mostly(child, held, share)]


def _by_layer(outline: Outline, node: Node, wanted: dict[RuleOptions, Region]) -> bool:
    """Whether the leaf is in a stack, and is cut between its layers and nowhere else."""
    if not wanted or any(region.cut_axes != (0,) for region in wanted.values()):
        return False
    stack = outline.stacks.at(node)
    return stack is not None and stack.length <= _MAX_LAYERS


def _slices(region: Region, layer: int | None = None) -> Iterator[Index]:
    """Brackets that together take `region`, or its part in one layer."""
    for box in region.boxes:
        axes = list(zip(box, region.shape, strict=True))
        if layer is not None and not any(a <= layer < b for a, b in axes.pop(0)[0]):
            continue
        while len(axes) > 1 and axes[-1][0] == ((0, axes[-1][1]),):
            axes.pop()
        yield from map(Index, itertools.product(*itertools.starmap(_items, axes)))


def _items(runs: Intervals, count: int) -> list[Bound | Slice]:
    if all(stop - start == 1 for start, stop in runs):
        return brackets(positions(runs).tolist(), range(count))
    return [span(start, stop, range(count)) for start, stop in runs]


def _after(node: Node, index: Index) -> Steps:
    """The steps that slice `node`. Beside `u1`, `u[0]` would be a member of the family `u`."""
    hidden = node.parent is not None and node.name in node.parent.families
    return (Deep(), index) if hidden else (index,)


def _unhidden(steps: Steps) -> Steps:
    """`u.**[0]` as the parser takes it: `{u.**}[0]`."""
    if steps[-2:-1] != (Deep(),):
        return steps
    return (*steps[:-3], Choice((steps[-3:-1],)), steps[-1])


def _spelt_out(view: View, wanted: Wanted) -> list[Rule]:
    """A rule for every array. An array comes before any whose path goes on from its own."""
    rules = [Rule(EVERYTHING, FROZEN)]
    for node in view.parameters(view.root):
        assert node.leaf is not None
        path = tuple(Name(name, exact=True) for name in node.path)
        rules.append(_FROZEN.rule([path or (Deep(),)]))
        for how, region in wanted[node.leaf].items():
            cuts = [()] if region.whole else [_after(node, index) for index in _slices(region)]
            rules.append(how.rule([_unhidden((*path, *cut)) or (Deep(),) for cut in cuts]))
    return rules
