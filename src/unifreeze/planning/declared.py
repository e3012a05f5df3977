"""A model's outline under a spec's `stacked` lines."""

from unifreeze.planning.cursor import NoMatch, Refusal
from unifreeze.planning.match_errors import MatchErrors
from unifreeze.planning.select import Matcher
from unifreeze.spec.rules import Rules
from unifreeze.spec.syntax import Stacked
from unifreeze.view.outline import Outline
from unifreeze.view.stack_names import counted_by_name
from unifreeze.view.stacks import Stack
from unifreeze.view.view import View


def declared_outline(view: View, rules: Rules) -> Outline:
    errors = MatchErrors(Matcher(Outline(view), rules.definitions))
    declared = {}
    lines = (line for line in rules.statements if isinstance(line, Stacked))
    for selector, axis in ((selector, line.axis) for line in lines for selector in line.selectors):
        try:
            nodes = [cursor.node for cursor in errors.matcher.nodes(selector)]
        except (NoMatch, Refusal) as failure:
            errors.report(selector, failure)
            continue
        for node in nodes:
            examples = {view.leaf(n).shape[axis:][:1]: n for n in view.parameters(node)}
            if len(examples) == 1 and (length := next(iter(examples))) and length[0]:
                counts = counted_by_name(node) or "layers"
                declared[node] = Stack(axis, length[0], node, counts, "declared")
                continue
            shapes = [f"'{n}' is {view.leaf(n).shape}" for n in list(examples.values())[:3]]
            problem = (
                f"the parameters of '{str(node) or '**'}' have no common length on axis {axis}"
            )
            errors.add(problem, selector.span, f"{', '.join(shapes) or 'It has none'}.")
    errors.raise_any()
    return Outline(view, declared)
