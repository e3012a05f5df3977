"""The public `Spec`."""

from unifreeze.spec.rules import Rules


class Spec(Rules):
    """What trains, as an immutable value. `Spec.parse(str(spec)) == spec`."""
