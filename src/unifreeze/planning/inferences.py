"""A record of the stacks and built-in roles that a spec's selectors have relied on."""

from collections import defaultdict
from dataclasses import dataclass, field

from unifreeze.view.blocks import Run
from unifreeze.view.node import Node
from unifreeze.view.stacks import Stack


@dataclass
class Inferences:
    """Its dicts stand for sets that keep their order."""

    stacks: dict[Stack, None] = field(default_factory=dict)
    runs: dict[tuple[Node, str], Run] = field(default_factory=dict)
    heads: dict[Node, None] = field(default_factory=dict)
    stem: dict[Node, None] = field(default_factory=dict)
    kinds: dict[str, dict[Node, None]] = field(default_factory=lambda: defaultdict(dict))
    parts: dict[str, dict[Node, None]] = field(default_factory=lambda: defaultdict(dict))

    def add_run(self, run: Run) -> None:
        self.runs[run.parent, run.stem] = run
        self.stacks |= dict.fromkeys(run.stacks)
