"""Which leaves a selector names exactly, so that they train although a guess holds them still."""

from collections.abc import Iterator, Mapping, Sequence

from unifreeze.planning.cursor import Cursor
from unifreeze.planning.select import Matcher
from unifreeze.spec.syntax import Choice, Index, Name, Role, Selection, Selector, Step
from unifreeze.view.node import Node


def named_exactly(
    matcher: Matcher, selector: Selector, hits: list[Cursor], definitions: Mapping[str, Selection]
) -> set[Node]:
    """Those of the selector's `hits` that train only if named, and that it does name.

    It must end in the leaf's own name. If it has a wildcard or a role, it must also find no
    ordinary parameter of that name: `**.scale` means the norms in a model that has some.
    """
    view = matcher.outline.view
    held = {hit.node for hit in hits if view.leaf(hit.node).trains_if_named}
    names = set(_last_names(selector.steps, definitions)) if held else set()
    if names and not _is_spelt_out(selector.steps, definitions):
        names -= {hit.node.own for hit in hits if view.leaf(hit.node).is_ordinary}
    if not (held := {node for node in held if names & _own_names(node)}):
        return held
    return held & {cursor.node for cursor in matcher.nodes(selector)}


def ends_in_own_name(selector: Selector, node: Node, definitions: Mapping[str, Selection]) -> bool:
    """Whether the selector spells out the last name of the leaf at `node`."""
    return not (_own_names(node) | {node.name}).isdisjoint(_last_names(selector.steps, definitions))


def naming_steps(node: Node) -> tuple[Step, ...]:
    """The steps of a selector that names the leaf at `node` exactly."""
    return tuple(map(Name.literal, (*node.path[:-1], node.own)))


def _own_names(node: Node) -> set[str]:
    """A member of a list also goes by the list's name, with brackets after it."""
    return {node.own, node.parent.own} if node.parent and node.own.isdecimal() else {node.own}


def _last_names(steps: Sequence[Step], definitions: Mapping[str, Selection]) -> Iterator[str]:
    last = next((step for step in reversed(steps) if not isinstance(step, Index)), None)
    if isinstance(last, Name) and not last.is_glob:
        yield last.text
    options, rest = _options(last, definitions)
    for option in options:
        yield from _last_names(option, rest)


def _is_spelt_out(steps: Sequence[Step], definitions: Mapping[str, Selection]) -> bool:
    def is_plain(step: Step) -> bool:
        options, rest = _options(step, definitions)
        if options:
            return all(_is_spelt_out(option, rest) for option in options)
        return isinstance(step, Index) or (isinstance(step, Name) and not step.is_glob)

    return all(map(is_plain, steps))


def _options(
    step: Step | None, definitions: Mapping[str, Selection]
) -> tuple[Sequence[Sequence[Step]], Mapping[str, Selection]]:
    """What braces or a defined role stand for, with the definitions that hold inside them."""
    if isinstance(step, Role) and step.name in definitions:
        rest = {name: found for name, found in definitions.items() if name != step.name}
        return [selector.steps for selector in definitions[step.name].selectors], rest
    return step.options if isinstance(step, Choice) else (), definitions
