"""The public `Spec`."""

import os
from typing import Any, Self

from unifreeze.backends.flat import flatten
from unifreeze.importers.dialects import translate
from unifreeze.importers.masks import rules_from_mask
from unifreeze.planning.plan import Plan, SpecLike
from unifreeze.spec.rules import Rules, load, parse


class Spec(Rules):
    """What trains, as an immutable value. `Spec.parse(str(spec)) == spec`."""

    def __init__(self, spec: SpecLike = "") -> None:
        rules = spec.rules if isinstance(spec, Plan) else parse(spec)
        super().__init__(rules.statements, rules.entries)

    @classmethod
    def parse(cls, spec: SpecLike) -> Self:
        """Read a spec from text, a list of texts, or a dict of `{selector: label}`."""
        return cls(spec)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a spec from a UTF-8 text file."""
        return cls(load(path))

    def at(self, step: int) -> Self:
        """The spec in force at `step`."""
        return type(self)(super().at(step))

    @classmethod
    def from_mask(cls, params: Any, tree: Any, *, backend: str | None = None) -> Self:
        """A short spec with the effect of an optax mask or label tree, or an Equinox filter tree.

        `tree` is shaped like `params` or a prefix of it, or is a function that makes such a tree
        from `params`. Its leaves are `True` where something trains, labels (`"frozen"` and
        `"freeze"` freeze, any other is a group), tests of one array, or the factors that updates
        are multiplied by: zeros become frozen slices, and other numbers rates.
        """
        return cls.parse(rules_from_mask(params, tree, backend))

    @classmethod
    def from_dialect(
        cls, name: str, setting: Any, params: Any, *, backend: str | None = None
    ) -> Self:
        """A short spec with the effect that another tool's freeze setting has on `params`.

        `name` is `big_vision`, `octo`, `maxtext`, `apax`, `axolotl` or `llama_factory`. The tool's
        own rule is applied, quirks included, to its own spelling of each path. A pattern that
        catches nothing, or more than it seems to, gets a warning.
        """
        return cls.parse(translate(name, setting, flatten(params, backend).view))
