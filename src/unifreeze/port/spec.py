"""The public `Spec`."""

from typing import Any, Self

from unifreeze.port.masks import rules_from_mask
from unifreeze.spec.rules import Rules


class Spec(Rules):
    """What trains, as an immutable value. `Spec.parse(str(spec)) == spec`."""

    @classmethod
    def from_mask(cls, params: Any, tree: Any, *, backend: str | None = None) -> Self:
        """A short spec with the effect of an optax mask or label tree, or an Equinox filter tree.

        `tree` is shaped like `params` or a prefix of it, or is a function that makes such a tree
        from `params`. Its leaves are `True` where something trains, labels (`"frozen"` and
        `"freeze"` freeze, any other is a group), tests of one array, or the factors that updates
        are multiplied by: zeros become frozen slices, and other numbers rates.
        """
        return cls.parse(rules_from_mask(params, tree, backend))
