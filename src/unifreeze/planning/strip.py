"""A plan as a picture: a strip of the model's layers, and under it a lane for each group and stage.

It is SVG without scripts or links. Text and greys take the colour of the page's own text.
"""

import html
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unifreeze.planning.plan import Plan
from unifreeze.planning.strip_columns import Column, Training, columns
from unifreeze.spec.syntax import FROZEN
from unifreeze.text import first_few, printable

# Okabe and Ito's colours, which colour-blind readers can tell apart. A lane says the same by place.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442")
_FAINT = 'fill-opacity=".2"'
_MOST_LANES = 14
_STRIP, _RIGHT = 600, 130
"""The widths of the strip at most, and of the rates beside it."""
_COLUMN, _HEIGHT, _LANE = 32, 40, 20
"""A column's largest width, the strip's height, and a lane's."""
_LEAST = 3
"""The height of a share or a rate that would be too small to see."""
_LETTER = 6.2
"""About how wide a letter is."""
_LONGEST_NAME = 24


class Lane(NamedTuple):
    """One line of the legend."""

    label: str
    fill: str
    trainings: frozenset[Training]


def strip(plan: Plan) -> str:
    """An `<svg>` element, or nothing for a model without parameters."""
    found = columns(plan)
    if not found:
        return ""
    lanes = _lanes(plan.groups, {training for column in found for training in column.trained})
    step = min(_COLUMN, _STRIP / len(found))
    names = _spaced_names(found, step)
    # The strip's upper left corner is the origin.
    left = 36 + _LETTER * max(len(label) for label in (FROZEN, *(lane.label for lane in lanes)))
    top = 18 + 0.77 * _LETTER * max(map(len, names.values()))
    shapes = [*_names(names, step), *_sections(found, step)]
    for i, column in enumerate(found):
        shapes += _bar(column, lanes, i * step, step)
    highest = max((training.rate for lane in lanes for training in lane.trainings), default=0)
    y = _HEIGHT + 26 + _LANE
    for lane in lanes:
        shapes += _lane(lane, found, step, y, highest or 1)
        y += _LANE
    shapes += _key(FROZEN, _FAINT, y)
    width, height = left + step * len(found) + _RIGHT, top + y + 8
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" role="img" '
        f'viewBox="{-left:.0f} {-top:.0f} {width:.0f} {height:.0f}" '
        'style="max-width:100%;height:auto;display:block" '
        'aria-label="The layers of the model in order, coloured by the group that trains them" '
        f'fill="currentColor" font-family="sans-serif" font-size="11">{"".join(shapes)}</svg>'
    )


def _lanes(groups: Sequence[str], trainings: set[Training]) -> list[Lane]:
    """One for each group and stage. If those are too many, one for each group, or for the rest."""
    order = {group: i for i, group in enumerate(groups)}
    stages: dict[str, dict[str, set[Training]]] = defaultdict(lambda: defaultdict(set))
    for x in sorted(trainings, key=lambda x: (order[x.group], x.stage)):
        stages[x.group][str(x.stage)].add(x)
    coloured = list(zip(stages.items(), _COLOURS, strict=False))
    is_crowded = sum(len(own) for (_, own), _ in coloured) > _MOST_LANES
    lanes = []
    for (group, own), colour in coloured:
        if is_crowded and len(own) > 1:
            own = {f"in {len(own):,} stages": set().union(*own.values())}
        for stage, held in own.items():
            label = f"{_cut(group, _LONGEST_NAME)} {stage}".strip()
            lanes.append(Lane(label, f'fill="{colour}"', frozenset(held)))
    if rest := set(list(stages)[len(_COLOURS) :]):
        label = f"{len(rest):,} more groups" if len(rest) > 1 else _cut(min(rest), _LONGEST_NAME)
        held = frozenset(training for training in trainings if training.group in rest)
        lanes.append(Lane(label, 'fill="#808080"', held))
    return lanes


def _spaced_names(found: list[Column], step: float) -> dict[int, str]:
    """The names that have room, by their columns. Words come before the numbers of blocks."""
    names: dict[int, str] = {}
    ends = (0, len(found) - 1)
    for i in sorted(range(len(found)), key=lambda i: (i not in ends, _is_number(found[i].name))):
        room = 1.5 * _LETTER * len(found[i].name) if _is_number(found[i].name) else 0
        if all(abs(i - other) * step >= max(15, room) for other in names):
            names[i] = _cut(found[i].name, _LONGEST_NAME)
    return names


def _is_number(name: str) -> bool:
    return name.isdigit() and len(name) <= 6


def _names(names: dict[int, str], step: float) -> Iterator[str]:
    for i, name in names.items():
        x = (i + 0.5) * step
        turned = f'transform="rotate(-50 {x:.1f} -5)"'
        yield _text(name, x, -5, 'text-anchor="middle"' if _is_number(name) else turned)


def _sections(found: list[Column], step: float) -> Iterator[str]:
    """A line under the stem, the blocks and the head, with their names where those have room."""
    start, free = 0, -20.0
    for name, run in itertools.groupby(column.section for column in found):
        count = len(list(run))
        x, width, start = start * step, count * step, start + count
        if not name:
            continue
        yield _rect(x + 1, _HEIGHT + 4, max(1, width - 3), 1, 'fill-opacity=".6"')
        name = _cut(name, max(14, int(width / _LETTER)))
        half = len(name) * _LETTER / 2
        middle = max(x + width / 2, free + half)
        if middle - half <= x + width:
            yield _text(name, middle, _HEIGHT + 18, 'text-anchor="middle"')
            free = middle + half + 4


def _bar(column: Column, lanes: list[Lane], x: float, step: float) -> Iterator[str]:
    """A column, filled from below with each group's share of its elements."""
    counts = Counter[str]()
    for lane in lanes:
        counts[lane.fill] += sum(n for how, n in column.trained.items() if how in lane.trainings)
    counts[_FAINT] = column.size - counts.total()
    heights = {fill: max(_LEAST, _HEIGHT * n / column.size) for fill, n in counts.items() if n}
    yield f"<g><title>{html.escape(_told(column))}</title>"
    y, scale = _HEIGHT, _HEIGHT / sum(heights.values())
    for fill, height in heights.items():
        y -= height * scale
        yield _rect(x, y, _inner(step), height * scale, fill)
    yield "</g>"


def _told(column: Column) -> str:
    """What a reader who points at a column is told."""
    last = f" to {_cut(column.last, 60)}" if column.last else ""
    lines = [f"{_cut(column.name, 60)}{last}: {column.size:,} parameters"]
    if column.tied:
        lines.append(f"tied to {first_few([_cut(path, 60) for path in column.tied], 2)}")
    for (group, stage, rate), count in column.trained.most_common(3):
        lines.append(f"{count:,} in {_cut(group, 20)} \u00d7{rate:.3g} {stage}".strip())
    return "\n".join([*lines, *(["..."] if len(column.trained) > 3 else [])])


def _lane(lane: Lane, found: list[Column], step: float, y: float, highest: float) -> Iterator[str]:
    """Its key, a bar as high as its rate under each layer that it trains, and its rates."""
    fill, end = lane.fill, step * len(found)
    yield from _key(lane.label, fill, y)
    yield _rect(0, y, end - 1, 1, _FAINT)
    for i, column in enumerate(found):
        if rates := [x.rate for x in column.trained if x in lane.trainings]:
            height = max(_LEAST / 2, (_LANE - 5) * max(rates) / highest)
            yield _rect(i * step, y - height, _inner(step), height, fill)
    ends = (pick(x.rate for x in lane.trainings) for pick in (min, max))
    rates = " to ".join(dict.fromkeys(f"\u00d7{rate:.3g}" for rate in ends))
    yield _text(f"lr {rates}", end + 8, y - 2)


def _key(label: str, fill: str, y: float) -> Iterator[str]:
    yield _rect(-22, y - 12, 12, 12, fill)
    yield _text(label, -28, y - 2, 'text-anchor="end"')


def _inner(step: float) -> float:
    return step - min(2, step / 6)


def _cut(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"\u2026{text[1 - most :]}"


def _rect(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {fill}/>'


def _text(text: str, x: float, y: float, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{html.escape(text)}</text>'
