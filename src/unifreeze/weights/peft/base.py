"""The model that PEFT will put an adapter on, as far as a module or a checkpoint shows it."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from unifreeze.errors import MismatchError
from unifreeze.planning.matrices import Matrices
from unifreeze.spec.peft_config import HEAD, TOKEN_TABLES, ends_with, read_json
from unifreeze.view.paths import dotted
from unifreeze.weights.file_array import FileArray
from unifreeze.weights.files import read_checkpoint
from unifreeze.weights.model import Model, ModelArray
from unifreeze.weights.pairing.pieces import Pair
from unifreeze.weights.pairing.ties import find_copies
from unifreeze.weights.peft.layers import Layer, module_of
from unifreeze.weights.peft.tuned import Tuned
from unifreeze.weights.rename import Renames

_DECODER = re.compile(r"(ForCausalLM|LMHeadModel)$")
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
_PASS_THE_MODULE = "Pass the module as like; one on the meta device will do."


def refuse(problem: str) -> NoReturn:
    """Raise the error for what a PEFT folder cannot hold."""
    raise MismatchError(f"{problem} To write the merged weights instead, use export.")


class Base:
    """It has a part for each use of a tied array, since PEFT adapts modules and not arrays.

    `pairs` says which of its parts have filled which of ours.
    """

    def __init__(self, like: Any, backend: str | None, ours: Tuned, rename: Renames | None) -> None:
        file = Path(like) if isinstance(like, str | os.PathLike) else None
        tree = read_checkpoint(file, ours.model.names) if file else like
        self.model = model = Model(tree, backend, "like")
        self._ours, self._config, view = ours, _config_of(like, file), model.flat.view
        self.pairs: list[Pair] = []
        self.is_module = any(leaf.kind for leaf in view.leaves)
        self._matrices = Matrices(model.outline)
        self.parts = list(model.parts)
        self.names = [
            value.name if isinstance(value, FileArray) else dotted(view.leaves[leaf].keys)
            for value, leaf in zip(model.values, model.leaves, strict=True)
        ]
        self.origins = list(range(len(self.parts)))
        """For each part, that of `model` which has its values."""
        self._nodes = [view.node(leaf) for leaf in model.leaves]
        for j, leaf in enumerate(model.leaves):
            for alias in view.leaves[leaf].aliases:
                self._add_use(j, dotted(alias), view.find(alias))
        self._add_missing_head()
        self.pairs = self._by_use(ours.paired(model.parts, rename))
        self._refuse_missing_prefix()

    def layer(self, j: int) -> Layer:
        """The layer whose weight is part `j`. It is an error if PEFT cannot adapt that."""
        name, shape, node = module_of(self.names[j]), self.parts[j].shape, self._nodes[j]
        leaf = self.model.flat.view.leaf(node)
        if not self.names[j].endswith(".weight") or (self.is_module and not leaf.info.axes):
            refuse(
                f"'{self.names[j]}' has an adapter, and is not the weight of a linear layer, a "
                "convolution or a table. For experts that the module has fused, pass its "
                "checkpoint as like."
            )
        if leaf.info.transposed or leaf.info.groups > 1:
            refuse(
                f"'{name}' is a transposed or grouped convolution, where PEFT lacks our adapter."
            )
        if any(f"{module_of(name)}.{x}_proj_weight".lstrip(".") in self.names for x in ("in", "q")):
            refuse(f"'{name}' is in a MultiheadAttention, which would not run an adapter on it.")
        if self._is_table(j):
            return Layer(name, shape, 1, is_table=True)
        matrix = self._matrices.likeliest(node)
        is_reversed = len(shape) == 2 and matrix.outputs == (1,) and not matrix.is_table
        return Layer(name, shape, int(is_reversed), is_table=False)

    def can_have_trained_rows(self, j: int) -> bool:
        """Whether PEFT would share some rows of part `j` with a head exactly if we do."""
        is_tied = bool(self.other_uses(j))
        ties = self._config.get("tie_word_embeddings", is_tied and bool(self._config))
        if not self._is_token_table(j) or ties != is_tied:
            return False
        return is_tied or self.is_module or not self._may_have_copy(j)

    def _may_have_copy(self, j: int) -> bool:
        """A state dict shows a tie only by having the same values twice."""
        model, own = self.model, self.origins[j]
        return any(
            not (model.has_value(own) and model.has_value(k))
            or np.array_equal(model.arrays.get(own).read(), model.arrays.get(k).read())
            for other, k in enumerate(self.origins)
            if other != j and self.parts[other].shape == self.parts[j].shape
        )

    def _is_token_table(self, j: int) -> bool:
        """Whether it has one of the names that transformers gives the embedding of tokens."""
        return ends_with(module_of(self.names[j]), TOKEN_TABLES) and len(self.parts[j].shape) == 2

    def is_tied_table(self, j: int) -> bool:
        """Whether part `j` is a table that is also an output layer. Doubt is an error."""
        if not (uses := self.other_uses(j)):
            if self._is_table(j) and not (self.is_module or self._has_own_head(j)):
                refuse(
                    f"'{self.names[j]}' trains, and like does not show whether other layers use "
                    f"this table too. {_PASS_THE_MODULE}"
                )
            return False
        if sum(map(self._is_table, (j, *uses))) != 1 or len(uses) > 1:
            refuse(
                f"'{self.names[j]}' trains and is tied to '{self.names[uses[0]]}', but PEFT ties "
                "only one table and one output layer."
            )
        if head := self._our_spare_head(j):
            raise MismatchError(
                f"'{self.names[j]}' trains and is also the output layer in like, which has no "
                f"place for '{head}'. If that is the model's own head, send the table to both in "
                "rename=."
            )
        return True

    def other_uses(self, j: int) -> list[int]:
        """The parts that are paired with the very same piece of ours."""
        own = {pair.target for pair in self.pairs if pair.source.part == j}
        return sorted({pair.source.part for pair in self.pairs if pair.target in own} - {j})

    def _is_table(self, j: int) -> bool:
        if ends_with(module_of(self.names[j]), [HEAD]) or len(self.parts[j].shape) != 2:
            return False
        if self.model.outline.kinds.of(self._nodes[j]) == "embedding":
            return True
        is_ours_a_table = any(
            self._ours.is_table(x.target) for x in self.pairs if x.source.part == j
        )
        return is_ours_a_table and not self.is_module and not self.other_uses(j)

    def _our_spare_head(self, j: int) -> ModelArray | None:
        """A matrix of ours that has the shape of table `j`, and no counterpart."""
        paired, shape = {pair.target.part for pair in self.pairs}, sorted(self.parts[j].shape)
        spare = (x for i, x in enumerate(self._ours.parts) if i not in paired and x.can_train)
        return next((x for x in spare if sorted(x.shape) == shape), None)

    def _has_own_head(self, j: int) -> bool:
        """Another matrix may have the table's shape by chance, so those in blocks do not count."""
        others = (k for k, x in enumerate(self.parts) if k != j and x.shape == self.parts[j].shape)
        twins = [module_of(self.names[k]) for k in others if not self._is_table(k)]
        if self._config.get("is_encoder_decoder"):
            return False
        if self._config.get("tie_word_embeddings"):
            return any(ends_with(name, [HEAD]) for name in twins)
        return not all(map(_IN_A_BLOCK.search, twins))

    @property
    def _is_decoder(self) -> bool:
        return any(map(_DECODER.search, self._config.get("architectures") or ()))

    def _add_use(self, j: int, name: str, node: Any) -> None:
        self.parts.append(self.parts[j]._replace(path=tuple(name.split("."))))
        self.names.append(name)
        self.origins.append(j)
        self._nodes.append(node or self._nodes[j])

    def _add_missing_head(self) -> None:
        """transformers leaves a tied head out of its files, so that of a decoder is put back."""
        if self._is_decoder and f"{HEAD}.weight" not in self.names:
            j = next(filter(self._is_token_table, self.origins), None)
            if j is not None and not self._has_own_head(j):
                self._add_use(j, f"{HEAD}.weight", None)

    def _by_use(self, pairs: list[Pair]) -> list[Pair]:
        """Each use gets the pairs of its array, or of the array that it copies.

        Where we have the table and the head apart, it gets only those of its own kind.
        """
        copies = find_copies([Pair(*pair[::-1]) for pair in pairs], self._ours.parts, self.model)
        arrays = [copies.get(origin, origin) for origin in self.origins]
        by_array, found = defaultdict(list), []
        for pair in pairs:
            by_array[pair.source.part].append(pair)
        for j, array in enumerate(arrays):
            own = by_array[array]
            if arrays.count(array) > 1:
                own = [x for x in own if self._ours.is_table(x.target) == self._is_table(j)] or own
            found += [Pair(theirs._replace(part=j), ours) for theirs, ours in own]
        return found

    def _refuse_missing_prefix(self) -> None:
        bare = next((name for name in self.names if re.match(r"(h|layers)\.0\.", name)), None)
        if bare and self._is_decoder:
            raise MismatchError(
                f"like has '{bare}', to which transformers adds a prefix as it loads, and PEFT "
                f"needs the module's names. {_PASS_THE_MODULE}"
            )


def _config_of(like: Any, file: Path | None) -> dict[str, Any]:
    """What transformers says of the model. A module shows all by itself but for one setting."""
    if file is None:
        ties = getattr(getattr(like, "config", None), "tie_word_embeddings", False)
        return {"tie_word_embeddings": ties}
    config = (file if file.is_dir() else file.parent) / "config.json"
    found = read_json(config) if config.is_file() else {}
    return found if isinstance(found, dict) else {}
