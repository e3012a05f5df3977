"""The arguments that pick parts of a model by selectors, such as `reset` and `layouts`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unifreeze.errors import SpecError
from unifreeze.planning.match_errors import MatchErrors
from unifreeze.planning.select import Matcher
from unifreeze.regions.grid import Pick, region_of
from unifreeze.regions.intervals import Cuts
from unifreeze.regions.region import Region
from unifreeze.spec.parser import parse_selection
from unifreeze.spec.syntax import Selector
from unifreeze.view.outline import Outline
from unifreeze.view.view import View
from unifreeze.weights.options import CONVOLUTIONS, LAYOUTS, Declared

Selectors = str | Sequence[str]


def choose(
    outline: Outline, selectors: Selectors | None, what: str, model: str = "the target"
) -> dict[int, Region]:
    """What the selectors take of each leaf. State follows its layer."""
    texts = [selectors] if isinstance(selectors, str) else () if selectors is None else selectors
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise SpecError(f"{what} takes a selector or a list of them, not {selectors!r:.80}")
    if not texts:
        return {}
    errors = MatchErrors(Matcher(outline, {}))
    chosen: dict[int, set[Pick]] = defaultdict(set)
    try:
        for selection in map(parse_selection, texts):
            spared = _hits(errors, selection.excepted)
            for leaf, cuts in _hits(errors, selection.selectors).items():
                chosen[leaf] |= {Pick(each, tuple(sorted(spared[leaf]))) for each in cuts}
        errors.raise_any()
    except SpecError as error:
        raise type(error)(f"{what}, in {model}: {error}") from None
    return {
        i: region
        for i, leaf in enumerate(outline.view.leaves if chosen else ())
        if (picks := chosen.get(i) or _of_its_layer(outline.view, i, chosen))
        and (region := region_of(leaf.shape, picks))
    }


def choose_whole(
    outline: Outline, selectors: Selectors | None, what: str, model: str = "the target"
) -> dict[int, Region]:
    """The same for an argument that takes no slices."""
    regions = choose(outline, selectors, what, model)
    if cut := [i for i, region in regions.items() if not region.whole]:
        raise SpecError(f"{what} takes whole arrays, not a slice of '{outline.view.path(cut[0])}'")
    return regions


def choose_functions(
    outline: Outline, convert: Mapping[str, Callable[..., Any]] | None, model: str = "the target"
) -> dict[int, list[tuple[Region, Callable[..., Any]]]]:
    """The entries of `convert` that select some of each leaf, in their order."""
    if convert is not None and not (
        isinstance(convert, Mapping) and all(map(callable, convert.values()))
    ):
        raise SpecError(f"convert is a dict of {{selector: function}}, not {convert!r:.80}")
    found = defaultdict(list)
    for selector, function in (convert or {}).items():
        for i, region in choose(outline, selector, "convert", model).items():
            found[i].append((region, function))
    return dict(found)


def choose_layouts(
    outline: Outline, layouts: Mapping[str, Declared] | None, model: str = "the target"
) -> dict[int, Declared]:
    """What the user says of each leaf. A later entry overrules an earlier one."""
    if layouts is not None and not isinstance(layouts, Mapping):
        raise SpecError(f"layouts is a dict of {{selector: layout}}, not {layouts!r:.80}")
    found = {}
    for selector, layout in (layouts or {}).items():
        is_pair = isinstance(layout, tuple) and len(layout) == 2
        if not (all(x in CONVOLUTIONS for x in layout) if is_pair else layout in LAYOUTS):
            raise SpecError(
                f"there is no layout {layout!r}. There are: {', '.join(LAYOUTS)}, and a tuple of "
                "the source's and the target's kind of convolution."
            )
        regions = choose(outline, selector, "layouts", model)
        if not all(region.whole for region in regions.values()):
            raise SpecError(f"layouts: {selector!r} is a slice, but an array has one layout")
        found |= dict.fromkeys(regions, layout)
    return found


def _hits(errors: MatchErrors, selectors: Sequence[Selector]) -> dict[int, set[Cuts]]:
    hits: dict[int, set[Cuts]] = defaultdict(set)
    for cursor in (cursor for selector in selectors for cursor in errors.leaves(selector)):
        if not cursor.void and cursor.node.leaf is not None:
            hits[cursor.node.leaf].add(cursor.cuts)
    return hits


def _of_its_layer(view: View, i: int, chosen: Mapping[int, set[Pick]]) -> set[Pick]:
    """For state, what was chosen of all the parameters around it."""
    leaf = view.leaves[i]
    for depth in reversed(range(len(leaf.home))):
        if (layer := view.find(leaf.home[:depth])) is None or not layer.arrays:
            continue
        nodes = view.parameters(layer)
        shared = set.intersection(*(set(chosen.get(node.leaf or 0, ())) for node in nodes))
        cut = {a for pick in shared for cuts in (pick.cuts, *pick.excepted) for a, _ in cuts}
        # A slice carries over if it picks layers of a stack that the state is part of.
        like = view.leaf(nodes[0]).shape
        return shared if all(leaf.shape[a : a + 1] == like[a : a + 1] for a in cut) else set()
    return set()
