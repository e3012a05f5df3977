"""From what each array or slice should get to a short spec that gives exactly that."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unifreeze.errors import SpecError
from unifreeze.planning.pieces import Piece, Pieces
from unifreeze.planning.resolve import resolve
from unifreeze.planning.rule_matches import RuleMatches
from unifreeze.regions.grid import union
from unifreeze.regions.intervals import Intervals, contains, positions
from unifreeze.regions.region import Region
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import (
    ALWAYS,
    EVERYTHING,
    FROZEN,
    TRAIN,
    Bound,
    Choice,
    Deep,
    Index,
    Item,
    Lora,
    Name,
    Positions,
    Rule,
    Selection,
    Stage,
)
from unifreeze.spec_writer.selectors import SelectorFinder, braced, brackets, span, split
from unifreeze.spec_writer.subtrees import BlockRun, Steps, Subtree, Subtrees
from unifreeze.view.node import Node
from unifreeze.view.outline import Outline
from unifreeze.view.view import View

# Each try at `@blocks` or `except` goes over the whole model, so only this many rules get one.
_POLISHED_RULES = 8
_MAX_LAYERS = 1024
# A run of more positions than this is written as a slice, and not into a list.
_LONGEST_LISTED = 4
_NOTHING = Selection(EVERYTHING.selectors, excepted=EVERYTHING.selectors)


class RuleOptions(NamedTuple):
    """What a rule says after its selectors."""

    label: str
    stage: Stage = ALWAYS
    rate: float = 1.0
    decay: float | None = None
    run: int | None = None
    """The run of blocks that `decay` counts along."""
    lora: Lora | None = None

    def rule(self, selectors: Sequence[Steps], excepted: Sequence[Steps] = ()) -> Rule:
        selection = Selection(braced(selectors), braced(excepted))
        return Rule(selection, self.label, self.rate, self.decay, *self.stage, lora=self.lora)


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
        present = Rules(tuple(draft)).groups
        rules = Rules((*draft, *(Rule(_NOTHING, g) for g in groups if g not in present)))
        found = effect(view, rules)
        if found is not None and _agree(_wanted(view, found), wanted, tolerance):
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
        regions: dict[RuleOptions, list[Region]] = defaultdict(list)
        for p in held if leaf.can_train and leaf.size else ():
            if p.label != FROZEN:
                regions[RuleOptions(p.label, p.stage, p.rate, lora=p.lora)].append(p.region)
        wanted.append({options: union(found) for options, found in regions.items()})
    return wanted


def _agree(first: Wanted, second: Wanted, tolerance: float) -> bool:
    def order(options: RuleOptions) -> tuple[str, str, Stage, float]:
        return str(options.lora), options.label, options.stage, options.rate

    return all(len(a) == len(b) for a, b in zip(first, second, strict=True)) and all(
        (x[:2], x.lora, a[x]) == (y[:2], y.lora, b[y])
        and math.isclose(x.rate, y.rate, rel_tol=tolerance)
        for a, b in zip(first, second, strict=True)
        for x, y in zip(sorted(a, key=order), sorted(b, key=order), strict=True)
    )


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
    return [Rule(EVERYTHING, base.label, base.rate, None, *base.stage), *rules]


class _Writer:
    """The rules for `params`, or for one of its siblings."""

    def __init__(self, outline: Outline, top: Node, wanted: Wanted) -> None:
        layered = {
            node.leaf
            for node in outline.view.parameters(top)
            if node.leaf is not None and _by_layer(outline, node, wanted[node.leaf])
        }
        self._subtrees = subtrees = Subtrees(outline, top, layered)
        self._treatments: list[RuleOptions] = []
        self._cut: dict[tuple[RuleOptions, Steps], list[int]] = defaultdict(list)
        for i, (node, layer, _) in enumerate(subtrees.atoms):
            assert node.leaf is not None
            whole = _FROZEN
            for options, region in wanted[node.leaf].items():
                if region.whole:
                    whole = options
                elif layer is not None and node.leaf in layered:
                    whole = options if contains(region.boxes[0][0], layer) else whole
                else:
                    for index in _slices(region, layer):
                        self._cut[options, _after(node, index)].append(i)
            self._treatments.append(whole)

    def drafts(self, tolerance: float) -> Iterator[tuple[RuleOptions, list[Rule]]]:
        """Rules, each with what they take for granted about the rest."""
        decaying = self._decaying(tolerance)
        for treatments in (
            [decaying, self._treatments] if decaying != self._treatments else [self._treatments]
        ):
            counts = Counter(x for x in treatments if x.decay is None and x.lora is None)
            usual = [options for options, _ in counts.most_common(2)]
            for base in dict.fromkeys([_FROZEN, *usual, *(counts.keys() & {RuleOptions(TRAIN)})]):
                yield base, self._rules(treatments, base)

    def beside_params(self) -> list[Rule]:
        return self._rules(self._treatments, _FROZEN) or [_FROZEN.rule([self._subtrees.prefix])]

    def _rules(self, treatments: list[RuleOptions], base: RuleOptions) -> list[Rule]:
        atoms: dict[RuleOptions, list[int]] = defaultdict(list)
        for i, options in enumerate(treatments):
            atoms[options].append(i)
        atoms.pop(base, None)
        order = sorted(atoms, key=lambda options: -len(atoms[options]))
        rank = {options: i for i, options in enumerate([base, *order])}
        ranks = np.array([rank[options] for options in treatments])
        finder = SelectorFinder(self._subtrees, ranks)
        rules = [self._rule(finder, ranks, options, atoms[options]) for options in order]
        slices = defaultdict(list)
        for (options, index), cut in self._cut.items():
            slices[options] += [(*steps, *index) for steps in finder.by_arrays(cut)]
        return rules + [
            options.rule(list(map(_unhidden, found))) for options, found in slices.items()
        ]

    def _rule(
        self, finder: SelectorFinder, ranks: np.ndarray, options: RuleOptions, atoms: list[int]
    ) -> Rule:
        """The shortest of: by paths or by `@blocks`, exactly or widely with an `except`."""
        rank, subtrees = int(ranks[atoms[0]]), self._subtrees
        polish = rank <= _POLISHED_RULES
        runs = [None, *subtrees.runs[:_POLISHED_RULES]] if polish else [None]
        candidates = []
        for run in runs if options.run is None else [subtrees.runs[options.run]]:
            candidates.append(options.rule(finder.selectors(atoms, rank, run)))
            for share in (0.7, 0.45) if polish and len(str(candidates[-1].selection)) > 20 else ():
                tops = [subtrees.root] if run is None else [b[0] for b in run.blocks if len(b) == 1]
                wide = (subtree for top in tops for subtree in _mostly(top, atoms, share))
                holes = sorted(i for u in wide for i in range(u.start, u.stop) if ranks[i] < rank)
                if holes:
                    forgiving = ranks.copy()
                    forgiving[holes] = rank
                    selectors = SelectorFinder(subtrees, forgiving).selectors(atoms, rank, run)
                    others = SelectorFinder(subtrees, (ranks != rank).astype(int))
                    candidates.append(options.rule(selectors, others.selectors(holes, 1)))
        return min(candidates, key=lambda rule: len(str(rule)))

    def _decaying(self, tolerance: float) -> list[RuleOptions]:
        """The atoms' treatments, with rates that fall block by block written as a `decay`."""
        treatments = list(self._treatments)
        if len({options.rate for options in treatments}) < 3:
            return treatments
        for number, run in enumerate(self._subtrees.runs):
            for kind, rates in _rates_by_block(run, self._treatments).items():
                *earlier, last = sorted(rates)
                if len(earlier) < 2:
                    continue
                ratio = (rates[earlier[-1]] / rates[last]) ** (1 / (last - earlier[-1]))
                decay = float(f"{ratio:.12g}")
                implied = {i: _decayed(rates[last], decay, last - i) for i in rates}
                fits = {i for i in rates if math.isclose(implied[i], rates[i], rel_tol=tolerance)}
                if decay == 1 or len(fits) < 3:
                    continue
                for atom, i in run.position.items():
                    if i in fits and treatments[atom] == kind._replace(rate=rates[i]):
                        treatments[atom] = kind._replace(rate=rates[last], decay=decay, run=number)
        return treatments


def _decayed(rate: float, decay: float, distance: int) -> float:
    try:
        return rate * decay**distance
    except OverflowError:
        return math.inf


def _rates_by_block(
    run: BlockRun, treatments: list[RuleOptions]
) -> dict[RuleOptions, dict[int, float]]:
    """For each group, stage and adapter, the usual rate in each block."""
    counts = Counter((i, treatments[atom]) for atom, i in run.position.items())
    rates: dict[RuleOptions, dict[int, float]] = defaultdict(dict)
    for (i, options), _ in counts.most_common():
        rates[options._replace(rate=1.0)].setdefault(i, options.rate)
    return rates


def _mostly(subtree: Subtree, atoms: Sequence[int], share: float) -> list[Subtree]:
    """The outermost subtrees of which `atoms` make up more than `share`."""
    start, stop = (bisect.bisect_left(atoms, end) for end in (subtree.start, subtree.stop))
    atoms = atoms[start:stop]
    if len(atoms) > share * (subtree.stop - subtree.start):
        return [subtree]
    return [found for child, held in split(subtree, atoms) for found in _mostly(child, held, share)]


def _by_layer(outline: Outline, node: Node, wanted: dict[RuleOptions, Region]) -> bool:
    """Whether the leaf is in a stack, and is cut between its layers and nowhere else."""
    if not wanted or any(region.cut_axes != (0,) for region in wanted.values()):
        return False
    stack = outline.stacks.at(node)
    return stack is not None and stack.axis == 0 and stack.length <= _MAX_LAYERS


def _slices(region: Region, layer: int | None = None) -> Iterator[Index]:
    """Brackets that together take `region`, or its part in one layer."""
    for box in region.boxes:
        axes = list(zip(box, region.shape, strict=True))
        if layer is not None and not contains(axes.pop(0)[0], layer):
            continue
        while len(axes) > 1 and axes[-1][0] == ((0, axes[-1][1]),):
            axes.pop()
        yield from map(Index, itertools.product(*itertools.starmap(_items, axes)))


def _items(runs: Intervals, count: int) -> Sequence[Item]:
    """Slices and at most one list, which together take `runs`."""
    if all(stop - start == 1 for start, stop in runs):
        items = brackets(positions(runs).tolist(), range(count))
        if len(items) == 1:
            return items
    short = tuple((start, stop) for start, stop in runs if stop - start <= _LONGEST_LISTED)
    if len(short) < 2:
        return [span(start, stop, range(count)) for start, stop in runs]
    slices = [span(a, b, range(count)) for a, b in runs if b - a > _LONGEST_LISTED]
    return [Positions(tuple(map(Bound, positions(short).tolist()))), *slices]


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
        if sum(region.size for region in wanted[node.leaf].values()) < view.leaf(node).size:
            rules.append(_FROZEN.rule([path or (Deep(),)]))
        for options, region in wanted[node.leaf].items():
            cuts = [()] if region.whole else [_after(node, index) for index in _slices(region)]
            rules.append(options.rule([_unhidden((*path, *cut)) or (Deep(),) for cut in cuts]))
    return rules
