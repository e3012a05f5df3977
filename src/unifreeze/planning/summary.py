"""The summary: what trains, as text for a log, and as a picture and a table for a notebook."""

import html
from collections.abc import Mapping
from typing import Any

from unifreeze.backends.flat import flatten
from unifreeze.planning.eight_bits import EightBits
from unifreeze.planning.halves import Halves, are_halves
from unifreeze.planning.piece_rows import is_counted
from unifreeze.planning.pins import pins
from unifreeze.planning.plan import Plan, SpecLike, bind_whole_or_half
from unifreeze.planning.rows import Row, other_rows, parameter_rows
from unifreeze.planning.strip import strip
from unifreeze.text import in_units, printable, table
from unifreeze.view.leaf import Leaf
from unifreeze.view.paths import Path

_HEADER = ("path", "group", "kind", "size", "rule")
_SIZE = _HEADER.index("size")
_MOST_HTML_ROWS = 500


class Summary:
    """What `summary` returns. Print it, or leave it as the last line of a notebook cell.

    Attributes:
        trainable: How many floating-point parameter elements train, at any stage. An adapter
            counts with its factors, and its matrix is frozen.
        frozen: How many never do, with the weights of quantised arrays. Their scales, state and
            fixed leaves count as neither, unless the spec trains them.
        trainable_bytes: The storage of the former.
        frozen_bytes: The storage of the latter.
    """

    def __init__(self, plan: Plan, in_eight_bits: Mapping[Path, int] | None = None) -> None:
        """`in_eight_bits` has the bytes of each array that is stored so, by its address."""
        self._plan = plan
        self.trainable = self.frozen = self.trainable_bytes = self.frozen_bytes = 0
        self._other_bytes = self._saved_bytes = 0
        for i, (leaf, region) in enumerate(zip(plan.view.leaves, plan.direct, strict=True)):
            if not is_counted(leaf, region):
                self._other_bytes += leaf.size * _itemsize(leaf)
                continue
            live = 0 if region is None else region.size
            frozen = (leaf.quantised_weights or leaf.size) - live
            stored = (leaf.size - live) * _itemsize(leaf)
            if in_eight_bits and leaf.address in in_eight_bits:
                stored = in_eight_bits[leaf.address] * frozen // leaf.size
            live += plan.adapters[i].size if i in plan.adapters else 0
            self.trainable += live
            self.frozen += frozen
            self.trainable_bytes += live * _itemsize(leaf)
            self.frozen_bytes += stored
            self._saved_bytes += max(0, 4 * frozen - stored)

    def __str__(self) -> str:
        return "\n".join([*table([_HEADER, *self._cells()], right=_SIZE), "", *self._footer()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "".join(
                f'<{tag} style="text-align:{"right" if i == _SIZE else "left"}">'
                f"<code>{html.escape(cell)}</code></{tag}>"
                for i, cell in enumerate(cells)
            )

        rows, footer = self._cells(), self._footer()
        if rest := rows[_MOST_HTML_ROWS:]:
            footer = [f"... and {len(rest):,} more rows, which print() shows", "", *footer]
        body = "".join(f"<tr>{line('td', cells)}</tr>" for cells in rows[:_MOST_HTML_ROWS])
        totals = html.escape("\n".join(footer))
        head = f"<thead><tr>{line('th', _HEADER)}</tr></thead>"
        return f"{strip(self._plan)}<table>{head}<tbody>{body}</tbody></table><pre>{totals}</pre>"

    def _cells(self) -> list[tuple[str, ...]]:
        rules = self._plan.rules.rules
        texts = {None: "(default)"} | {i: _shortened(str(rule)) for i, rule in enumerate(rules)}
        changes = [_shortened(str(change)) for change in self._plan.rules.changes]
        rows = [
            (
                row,
                "; ".join([texts[row.rule], *(changes[i] for i in row.changes)])
                if row.rates
                else "",
            )
            for row in parameter_rows(self._plan)
        ]
        rows += [(row, "") for row in other_rows(self._plan)]
        return [
            tuple(map(printable, (row.path, _group(row), row.kind, f"{row.size:,}", rule)))
            for row, rule in rows
        ]

    def _footer(self) -> list[str]:
        lines = [f"    {printable(line)}" for line in pins(self._plan)]
        heading = ["", "Inferred from names and shapes alone. To pin it, add to the spec:"]
        return [*self._totals(), *(heading if lines else ()), *lines]

    def _totals(self) -> list[str]:
        total = max(1, self.trainable + self.frozen)
        width = len(f"{total:,}")
        lines = [
            f"{name:<9}  {count:>{width},}  {count / total:6.1%}  {in_units(stored)}"
            for name, count, stored in (
                ("trainable", self.trainable, self.trainable_bytes),
                ("frozen", self.frozen, self.frozen_bytes),
            )
        ]
        if self._saved_bytes:
            lines[1] += f" ({in_units(self._saved_bytes)} saved against float32)"
        if self._other_bytes:
            lines.append(f"state and fixed leaves: {in_units(self._other_bytes)}")
        return lines


def summary(params: Any, spec: SpecLike, *, backend: str | None = None) -> Summary:
    """A table of each layer's group, kind, size and deciding rule, with repeats folded.

    Print it once before every run, to see that the spec does what you meant. A notebook also
    draws the model as a strip of its layers, coloured by group.

    Examples:
        >>> import jax.numpy as jnp, unifreeze
        >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
        >>> print(unifreeze.summary(params, "train @head"))
        path         group   kind    size  rule
        body.weight  frozen  linear    16  (default)
        head.weight  train   linear     8  train @head
        <BLANKLINE>
        trainable   8   33.3%  32 B
        frozen     16   66.7%  64 B
        <BLANKLINE>
        Inferred from names and shapes alone. To pin it, add to the spec:
            @head = head

    Args:
        params: The model, in any framework. Only its shapes are read.
        spec: What trains.
        backend: The framework of plain dicts, in place of a guess.

    Returns:
        A `Summary`, which also has the totals as numbers.
    """
    model, stored = _model_of(Halves(*params), backend) if are_halves(params) else (params, None)
    _, plan = bind_whole_or_half(model, spec, backend, shapes_only=True, takes_lora=True)
    return Summary(plan, stored)


def _model_of(halves: Halves, backend: str | None) -> tuple[Any, dict[Path, int]]:
    """The shapes of the whole model, and the bytes of each of its arrays that is in 8 bits."""
    shapes = [pair.shape() for pair in halves.pairs]
    stored = {
        id(shape): base.values.size + base.scale.size * base.scale.dtype.itemsize
        for pair, shape in zip(halves.pairs, shapes, strict=True)
        if isinstance(base := pair.base, EightBits)
    }
    flat = flatten(model := halves.rebuild(shapes), backend)
    leaves = zip(flat.view.leaves, flat.values, strict=True)
    return model, {leaf.address: stored[id(x)] for leaf, x in leaves if id(x) in stored}


def _group(row: Row) -> str:
    text = row.group
    if row.rates - {1.0}:
        low, high = min(row.rates), max(row.rates)
        text += f" x{low:.3g}" if high == low else f" x{low:.3g}..{high:.3g}"
    return f"{text} {row.stage}".rstrip()


def _itemsize(leaf: Leaf) -> int:
    return 0 if leaf.dtype is None else leaf.dtype.itemsize


def _shortened(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."
