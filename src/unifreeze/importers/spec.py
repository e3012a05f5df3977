"""The public `Spec`."""

import os
from typing import Any, Self

from unifreeze.backends.flat import flatten
from unifreeze.importers.dialects import translate
from unifreeze.importers.masks import rules_from_mask
from unifreeze.planning.plan import Plan, SpecLike
from unifreeze.spec.rules import Rules, load, parse


class Spec(Rules):
    """What trains, as an immutable value. `Spec(text)` is `Spec.parse(text)`.

    Every function takes a spec as text too. Make a `Spec` to check its syntax early, to keep it in
    a configuration, or for its methods. `Spec.parse(str(spec)) == spec`.
    """

    def __init__(self, spec: SpecLike = "") -> None:
        rules = spec.rules if isinstance(spec, Plan) else parse(spec)
        super().__init__(rules.statements, rules.entries, rules.idle_groups)

    @classmethod
    def parse(cls, spec: SpecLike) -> Self:
        """Read a spec, and check its syntax.

        Use it to find a mistake before there is a model.

        Examples:
            >>> import unifreeze
            >>> print(unifreeze.Spec.parse(["TRAIN head  # new", "train body lr 0.10"]))
            train head; train body lr 0.1

        Args:
            spec: Text, a list of texts and `Spec`s, a dict of `{selector: label}`, a `Spec` or a
                `Plan`.

        Returns:
            The spec.
        """
        return cls(spec)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a spec from a file.

        Use it for a recipe that is kept beside a run's other settings. A file without rules trains
        everything, and gets a warning.

        Examples:
            >>> import pathlib, tempfile, unifreeze
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     file = pathlib.Path(folder, "recipe.txt")
            ...     _ = file.write_text("train @head")
            ...     print(unifreeze.Spec.load(file))
            train @head

        Args:
            path: A UTF-8 text file.

        Returns:
            The spec.
        """
        return cls(load(path))

    def at(self, step: int) -> Self:
        """The spec in force at `step`, with what starts later or has stopped frozen.

        Give it to `value_and_grad` and `hold_norms`, so that a rule costs nothing while it does not
        run. It is equal for all steps between two changes, so as a static argument of `jax.jit` it
        compiles once for each change.

        Examples:
            >>> import unifreeze
            >>> spec = unifreeze.Spec("train head; train body from 100")
            >>> print(spec.at(99), "|", spec.at(100))
            train head; freeze body | train head; train body

        Args:
            step: How many updates have been made, as a Python number.

        Returns:
            A spec without `from` and `until`. It takes the same dict of optimizers as this one.
        """
        return type(self)(super().at(step))

    @classmethod
    def from_mask(cls, params: Any, tree: Any, *, backend: str | None = None) -> Self:
        """A short spec with the effect of an optax mask or label tree, or an Equinox filter tree.

        Use it to bring an existing recipe over, or to read what a mask really does.

        Examples:
            >>> import jax.numpy as jnp, unifreeze
            >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones(4)}}
            >>> print(unifreeze.Spec.from_mask(params, {"body": False, "head": True}))
            train head

        Args:
            params: The model, in any framework. Only its shapes are read.
            tree: Shaped like `params` or a prefix of it, or a function that makes such a tree from
                `params`. Its leaves are `True` where something trains, labels (`"frozen"` and
                `"freeze"` freeze, any other is a group), tests of one array, or the factors that
                updates are multiplied by: zeros become frozen slices, and other numbers rates.
            backend: The framework of plain dicts, in place of a guess.

        Returns:
            The spec.
        """
        return cls.parse(rules_from_mask(params, tree, backend))

    @classmethod
    def from_dialect(
        cls, name: str, setting: Any, params: Any, *, backend: str | None = None
    ) -> Self:
        """A short spec with the effect that another tool's freeze setting has on `params`.

        Use it to repeat a published recipe. The tool's own rule is applied, quirks included, to its
        own spelling of each path. A pattern that catches nothing, or more than it seems to, gets a
        warning.

        Examples:
            >>> import jax.numpy as jnp, unifreeze
            >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones(4)}}
            >>> print(unifreeze.Spec.from_dialect("octo", ["body.*"], params))
            train head

        Args:
            name: `big_vision`, `octo`, `maxtext`, `apax`, `axolotl`, `llama_factory` or `peft`.
            setting: The value in that tool's configuration. For MaxText and LLaMA-Factory, which
                have several, it may be a dict of them. For PEFT it is a `LoraConfig`, its dict,
                or the path of an adapter's folder or of its `adapter_config.json`.
            params: The model, in any framework. Only its shapes are read.
            backend: The framework of plain dicts, in place of a guess.

        Returns:
            The spec.
        """
        return cls.parse(translate(name, setting, flatten(params, backend).view))
