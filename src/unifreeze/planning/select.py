"""Matching selectors against a view."""

import re
from collections.abc import Mapping, Sequence

from unifreeze.planning import roles
from unifreeze.planning.brackets import Brackets, DefinedMembers, Members, refuse_slicing_twice
from unifreeze.planning.cursor import (
    BlockPosition,
    Cursor,
    NoMatch,
    Refusal,
    any_of,
    descendants,
    narrow,
    outermost,
    unique,
)
from unifreeze.planning.inferences import Inferences
from unifreeze.planning.part_roles import PARTS, parts
from unifreeze.planning.placement import Said
from unifreeze.planning.stem import stem_at
from unifreeze.regions.intervals import cuts_in_rank
from unifreeze.spec.selectors import MAX_DEPTH
from unifreeze.spec.syntax import (
    Choice,
    Deep,
    Index,
    Name,
    Regex,
    Role,
    Selection,
    Selector,
    Step,
)
from unifreeze.text import did_you_mean, first_few
from unifreeze.view.leaf import LeafType
from unifreeze.view.node import Node, number
from unifreeze.view.outline import Outline


class Matcher:
    """Steps work on sets of cursors, so no pattern costs more than its length times the tree."""

    def __init__(self, outline: Outline, definitions: Mapping[str, Selection]) -> None:
        self.outline = outline
        self._view = outline.view
        self.inferences = Inferences()
        self._brackets = Brackets(outline, self.inferences)
        self.definitions = definitions
        self._defined: dict[str, list[Cursor]] = {}
        self._defining: list[str] = []
        self._seeking_stem = False

    def leaves(self, selector: Selector) -> list[Cursor]:
        """A cursor on each leaf that `selector` matches. Raises `NoMatch` or `Refusal`."""
        found = (c.to(leaf) for c in self.nodes(selector) for leaf in c.node.leaves())
        return unique(self._counting_from_front(c) if c.cuts else c for c in found)

    def _counting_from_front(self, cursor: Cursor) -> Cursor:
        rank = len(self._view.leaf(cursor.node).shape)
        return cursor._replace(cuts=cuts_in_rank(cursor.cuts, rank))

    def nodes(self, selector: Selector) -> list[Cursor]:
        """A cursor on each subtree that `selector` matches."""
        steps = list(selector.steps)
        while len(steps) > 1 and isinstance(steps[-1], Deep):
            steps.pop()
        if steps == [Deep()]:
            return [Cursor(self._view.root)]
        return self._expand(self._from_roots(steps, selector.optional), steps[-1])

    def _from_roots(self, steps: Sequence[Step], optional: bool) -> list[Cursor]:
        failures: list[NoMatch | Refusal] = []
        for root in self._view.roots:
            try:
                return self._follow([Cursor(root)], steps, indexed=False)
            except (NoMatch, Refusal) as failure:
                if isinstance(failure, Refusal) and not failure.missing:
                    raise
                failures.append(failure)
                if isinstance(steps[0], (Deep, Role)):
                    break
        if optional:
            return []
        # Report the try that got furthest, and of those the one that left out the most.
        raise max(reversed(failures), key=lambda f: f.step.span.start if f.step.span else 0)

    def _follow(self, cursors: list[Cursor], steps: Sequence[Step], indexed: bool) -> list[Cursor]:
        """`indexed` says that brackets come after the last of `steps`."""
        wild, i = False, 0
        while i < len(steps):
            step = steps[i]
            after = steps[i + 1] if i + 1 < len(steps) else None
            before_index = indexed if after is None else isinstance(after, Index)
            if not isinstance(step, Index):
                cursors = self._expand(cursors, steps[max(i - 1, 0)])
            elif before_index:
                refuse_slicing_twice(cursors, step)
            if isinstance(step, Role) and self._is_run(step, after):
                index = after if isinstance(after, Index) else None
                found, i = self._run(cursors, step, index), i + (index is not None)
            else:
                found = self._step(cursors, step, before_index, wild)
            if not found:
                raise NoMatch(step, [cursor.node for cursor in cursors])
            cursors = unique(found)
            wild = isinstance(step, Name) and step.is_glob
            i += 1
        return cursors

    def _step(self, cursors: list[Cursor], step: Step, indexed: bool, wild: bool) -> list[Cursor]:
        match step:
            case Name():
                return [found for c in cursors for found in self._name(c, step, indexed)]
            case Deep():
                return descendants(cursors)
            case Choice():
                return any_of(step.options, lambda steps: self._follow(cursors, steps, indexed))
            case Index() if wild:
                return any_of(cursors, lambda cursor: self._brackets.apply(cursor, step))
            case Index():
                # A `**` also finds the state that mirrors the model, which has fewer members.
                cursors = [cursor for cursor in cursors if cursor.node.arrays] or cursors
                return [found for c in cursors for found in self._brackets.apply(c, step)]
            case Regex():
                return [found for c in cursors for found in self._regex(c, step)]
            case Role():
                return self._role(outermost(cursors), step)

    def _name(self, cursor: Cursor, name: Name, indexed: bool) -> list[Cursor]:
        node = cursor.node
        if cursor.by_kind:
            return [cursor.to(node)] if name.matches(node.name, node.own) else []
        if name.is_glob:
            return self._glob(cursor, name, indexed)
        child = node.child(name.text)
        if child is None and name.text == "tree" and self._is_wrapped(node):
            return [cursor]  # Specs written for release 0.1 spell the wrapper's field.
        as_child = [] if child is None else [cursor.to(child, naming=True)]
        if not name.text or name.text not in node.families or (name.exact and not indexed):
            return as_child
        is_member = child is not None and child.name == f"{name.text}_0"
        if child is None or is_member or (indexed and not self._has_members(as_child[0])):
            return [cursor._replace(stem=name.text)]
        return as_child

    def _is_wrapped(self, node: Node) -> bool:
        types = {self._view.leaf(leaf).type for leaf in self._view.parameters(node)}
        return types == {LeafType.WRAPPED}

    def _glob(self, cursor: Cursor, name: Name, indexed: bool) -> list[Cursor]:
        naming = name.text != "*"
        found = []
        for child in cursor.node.children.values():
            stem, _ = (indexed and number(child.name)) or ("", 0)
            onto = cursor.to(child, naming=naming)
            matches = name.matches(child.name, child.own)
            if stem and name.matches(stem) and not (matches and self._has_members(onto)):
                found.append(cursor._replace(stem=stem))
            elif matches:
                found.append(onto)
        return found

    def _has_members(self, cursor: Cursor) -> bool:
        return "" in cursor.node.families or cursor.node in self.outline.stacks.declared

    def _regex(self, cursor: Cursor, regex: Regex) -> list[Cursor]:
        pattern, skip = re.compile(regex.pattern), len(cursor.node.path)
        spelt = regex.pattern.lstrip("^").replace("\\", "")
        words = set(re.findall(r"(?<![\w\\])\w+", regex.pattern))
        found = []
        for node in cursor.node.leaves():
            path = node.path[skip:]
            # `.*(kernel|bias)` would otherwise match the biases alone.
            if path and node.own in words and node.name not in words:
                path = (*path[:-1], node.own)
            if pattern.fullmatch(".".join(path)):
                collection = ".".join(path[: self._view.leaf(node).collection - skip])
                found.append(cursor.to(node)._replace(named=spelt.startswith(collection)))
        return found

    def _expand(self, cursors: list[Cursor], step: Step) -> list[Cursor]:
        """Replace each cursor that means a family by its members."""
        expanded = []
        for cursor in cursors:
            if cursor.stem is None:
                expanded.append(cursor)
                continue
            if (stem := cursor.stem) in cursor.node.children:
                raise Refusal(
                    step,
                    f"'{stem}' is both a family and its first member",
                    f"Write '{stem}[:]' for all of them, or '{stem}[0]' for the first.",
                )
            expanded += [cursor.to(n, naming=True) for ns in cursor.family.values() for n in ns]
        return expanded

    def defines(self, role: Role) -> bool:
        """Inside its own definition, a role has its built-in meaning."""
        return role.name in self.definitions and self._defining[-1:] != [role.name]

    def _is_run(self, role: Role, after: Step | None) -> bool:
        return role.name == "blocks" or (self.defines(role) and isinstance(after, Index))

    def _run(self, cursors: list[Cursor], role: Role, index: Index | None) -> list[Cursor]:
        def within(cursor: Cursor) -> list[Cursor]:
            if self.defines(role):
                members = self._defined_members(cursor, role)
            else:
                run, members = roles.blocks(self.outline, cursor, role)
                self.inferences.add_run(run)
            return members.every(cursor) if index is None else members.picked(cursor, index)

        return any_of(outermost(cursors), within)

    def _role(self, cursors: list[Cursor], role: Role) -> list[Cursor]:
        if self.defines(role):
            defined = self._expand(self._definition(role), role)
            return [found for cursor in cursors for found in narrow(defined, cursor)]
        if role.name in roles.KINDS:
            found = [found for c in cursors for found in roles.of_kind(self.outline, c, role)]
            self.inferences.kinds[role.name] |= dict.fromkeys(cursor.node for cursor in found)
            return found
        if role.name in PARTS:
            found = any_of(cursors, lambda cursor: parts(self.outline, cursor, role))
            self.inferences.parts[role.name] |= dict.fromkeys(c.node for c in found)
            return found
        if role.name == "head":
            found = any_of(cursors, lambda c: [*map(c.to, roles.heads(self.outline, c.node, role))])
            self.inferences.heads |= dict.fromkeys(cursor.node for cursor in found)
            return found
        if role.name == "stem":
            said = self._said_of_stem(role)
            found = any_of(cursors, lambda cursor: stem_at(self.outline, cursor, role, said))
            self.inferences.stem |= dict.fromkeys(cursor.node for cursor in found)
            return found
        known = sorted(f"@{name}" for name in {*roles.BUILT_IN, *self.definitions} - {role.name})
        advice = f"There are: {first_few(known, 30)}.{did_you_mean(str(role), known)}"
        raise Refusal(role, f"there is no role {role}", advice)

    def _said_of_stem(self, role: Role) -> Said:
        """What the definitions say without relying on the built-in `@stem` themselves."""
        if self._seeking_stem:
            raise Refusal(role, f"{role} cannot be worked out", "It depends on itself.")
        self._seeking_stem = True
        try:
            return Said(self.definitions, self.leaves)
        finally:
            self._seeking_stem = False

    def _definition(self, role: Role) -> list[Cursor]:
        if role.name in self._defining or len(self._defining) >= MAX_DEPTH:
            chain = " -> ".join(f"@{name}" for name in (*self._defining[-6:], role.name))
            advice = f"Roles may use each other {MAX_DEPTH} deep, and not in a circle: {chain}."
            raise Refusal(role, f"{role} cannot be worked out", advice)
        if role.name not in self._defined:
            self._defining.append(role.name)
            try:
                self._defined[role.name] = self._evaluate(self.definitions[role.name], role)
            finally:
                self._defining.pop()
        return self._defined[role.name]

    def _evaluate(self, selection: Selection, role: Role) -> list[Cursor]:
        found: list[Cursor] = []
        excepted: list[Cursor] = []
        for i, selector in enumerate((*selection.selectors, *selection.excepted)):
            try:
                if i < len(selection.selectors):
                    found += self._from_roots(selector.steps, selector.optional)
                else:
                    excepted += (cursor for cursor in self.leaves(selector) if not cursor.void)
            except NoMatch as failure:
                failure.selector = failure.selector or selector
                raise
        found = unique(found)
        if not selection.excepted:
            return found
        if any(cursor.cuts for cursor in excepted) or role.name == "blocks":
            advice = "List what it holds, or put the 'except' in the rule that uses it."
            raise Refusal(role, f"the definition of {role} cannot except blocks or slices", advice)
        gone = {cursor.node for cursor in excepted}
        return [
            cursor.to(leaf)._replace(by_kind=True, void=cursor.void or leaf in gone)
            for cursor in self._expand(found, role)
            for leaf in cursor.node.leaves()
        ]

    def _defined_members(self, scope: Cursor, role: Role) -> Members:
        """A defined role as a run: its matches in order, with lists and stacks opened."""
        blocks: dict[object, list[Cursor]] = {}
        for cursor in self._definition(role):
            for found in narrow(self._opened(cursor, role), scope):
                if found.void:
                    continue
                is_slice = found.cuts and not found.place
                if found.node.leaf is not None and (found.by_kind or is_slice):
                    raise Refusal(role, f"{role} has no blocks to count", "It is made of arrays.")
                key = (found.place, *found.inner_places) if found.place else found.node
                blocks.setdefault(key, []).append(found)
        if not blocks:
            raise NoMatch(role, [scope.node])
        # If it only names one run, `decay` counts it as that run.
        matches = list(blocks.values())
        run = place.run if (place := matches[0][0].place) else None
        is_that_run = list(blocks) == [(BlockPosition(run, i),) for i in range(len(blocks))]
        return DefinedMembers(str(role), run if is_that_run else role.name, matches)

    def _opened(self, cursor: Cursor, role: Role) -> list[Cursor]:
        """The members of the list or stack that a definition names, or else that match itself."""
        if cursor.place:
            return [cursor]
        stack = None if self._brackets.is_listed(cursor) else self._brackets.stack(cursor, role)
        if stack and stack.node.arrays > cursor.node.arrays:
            if not stack.may_count_layers:
                return [cursor]
            if stack.counts is None and stack.node.arrays == self._view.root.arrays:
                raise Refusal(
                    role,
                    f"it is in doubt whether '{cursor.node}' is one block of {role} or several",
                    f"For {stack.length}, add the line 'stacked {cursor.node} axis {stack.axis}'. "
                    "If that axis counts an ensemble, pick each block with brackets: NAME[:].",
                )
        members = self._brackets.members(cursor, role)
        return members.every(cursor) if members else [cursor]
