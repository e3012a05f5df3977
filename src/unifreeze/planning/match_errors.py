"""The messages for selectors that fail, with the nearest thing that would work."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import replace

from unifreeze.errors import SelectorError
from unifreeze.planning.cursor import Cursor, NoMatch, Refusal
from unifreeze.planning.select import Matcher
from unifreeze.spec.syntax import Bound, Deep, Index, Name, Regex, Role, Selector, Span, Step, brief
from unifreeze.text import first_few
from unifreeze.view.leaf import LeafType
from unifreeze.view.node import Node, number

_MOST_REPORTED = 20
_MOST_COMPARED = 2000


class MatchErrors:
    """Matches selectors, and gathers their failures so that one error can list them all."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self._messages: list[str] = []

    def leaves(self, selector: Selector) -> list[Cursor]:
        try:
            return self.matcher.leaves(selector)
        except (NoMatch, Refusal) as failure:
            self.report(selector, failure)
            return []

    def report(self, selector: Selector, failure: NoMatch | Refusal) -> None:
        span = failure.step.span or selector.span
        if isinstance(failure, Refusal):
            self.add(failure.problem, span, failure.advice)
            return
        selector = failure.selector or selector
        self.add(f"nothing matches '{selector}'", span, self._advice(selector, failure))

    def add(self, problem: str, span: Span | None, advice: str) -> None:
        where = f" (line {span.line})\n{span.underlined()}" if span else ""
        message = f"{brief(problem)[:400]}{where}\n{brief(advice)[:2000]}".rstrip()
        if message not in self._messages:
            self._messages.append(message)
        if len(self._messages) >= _MOST_REPORTED:
            self._messages.append("There may be more; the rest of the spec was not checked.")
            self.raise_any()

    @property
    def has_any(self) -> bool:
        return bool(self._messages)

    def raise_any(self) -> None:
        if self._messages:
            raise SelectorError("\n\n".join(self._messages))

    def _advice(self, selector: Selector, failure: NoMatch) -> str:
        view = self.matcher.outline.view
        if not view.leaves:
            return "The tree has no leaves."
        if isinstance(failure.step, Role):
            return "No leaf there is of that kind; unifreeze.summary shows each leaf's kind."
        if isinstance(failure.step, Regex):
            return (
                f"It must match a whole path, such as '{view.path(view.ordered[-1])}'; put '.*' "
                "around a part of one. unifreeze.paths lists them."
            )
        under = failure.under
        names = self._names(under)
        if len(under) == 1 and not under[0].children:
            advice = f"'{under[0]}' is an array, with nothing under it."
        else:
            place = f"Under '{under[0]}'" if under[0].parent else "At the top"
            place = place if len(under) == 1 else "At that point"
            listed = [f"{name} ({count})" if count else name for name, count in names.items()]
            advice = f"{place} there are: {first_few(listed, 16)}."
        guess = self._repaired(selector, failure, tries=2)
        return advice if guess is None else f"{advice} Did you mean '{guess}'?"

    def _names(self, nodes: Iterable[Node]) -> dict[str, int]:
        """The children's names, with each family as one name and its size."""
        view = self.matcher.outline.view
        names: dict[str, int] = {}
        for node in nodes:
            for child in node.children.values():
                if child.leaf is not None and view.leaf(child).type is LeafType.SETTING:
                    continue
                stem, _ = number(child.name) or (None, 0)
                if stem is not None and len(family := node.families[stem]) > 2:
                    names[stem or "numbered members"] = len(family)
                else:
                    names[child.name] = len(child.families.get("", ()))
        return names

    def _repaired(self, selector: Selector, failure: NoMatch, tries: int) -> Selector | None:
        """A selector like this one whose names all exist."""
        for guess in self._guesses(selector, failure):
            try:
                self.matcher.nodes(guess)
            except Refusal:
                pass
            except NoMatch as later:
                is_later = later.step is not failure.step and later.step.span is not None
                guess = self._repaired(guess, later, tries - 1) if tries and is_later else None
            if guess is not None:
                return guess
        return None

    def _guesses(self, selector: Selector, failure: NoMatch) -> Iterator[Selector]:
        steps, under = selector.steps, failure.under
        at = next((i for i, step in enumerate(steps) if step is failure.step), None)
        if at is None or not isinstance(step := failure.step, Name):
            return

        def with_steps(*new: Step) -> Selector:
            return replace(selector, steps=(*steps[:at], *new, *steps[at + 1 :]))

        if not any(isinstance(earlier, Deep) for earlier in steps[:at]):
            places = [n for node in under for n in node.walk() if n.child(step.text)]
            if len(places) == len(under) == 1:
                between = places[0].path[len(under[0].path) :]
                yield with_steps(*map(Name.literal, between), step)
            yield with_steps(Deep(), step)
        if len(steps) > 1 and step.text in ("params", "value"):
            yield with_steps()
        if found := number(step.text):
            stem, count = found
            index = Index((Bound(count),))
            yield with_steps(Name.literal(stem), index) if stem else with_steps(index)
        for name in _closest(
            step.text, (child for node in under for child in node.children.values())
        ):
            yield with_steps(Name.literal(name))
        for name in _closest(step.text, self.matcher.outline.view.root.walk()):
            yield replace(selector, steps=(Deep(), Name.literal(name), *steps[at + 1 :]))


def _closest(text: str, nodes: Iterable[Node]) -> list[str]:
    names = {}
    for node in nodes:
        stem, _ = number(node.name) or ("", 0)
        names |= {name.lower()[:64]: name for name in (stem, node.own, node.name) if name}
        if len(names) > _MOST_COMPARED:
            break
    return [names[name] for name in difflib.get_close_matches(text.lower()[:64], names)]
