"""A PEFT folder, opened as the part of its base model that it has something for."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from unifreeze.backends.layouts import LayerType
from unifreeze.errors import CheckpointError, MismatchError
from unifreeze.spec.peft_config import HEAD, PeftConfig, ends_with
from unifreeze.view.paths import common_prefix, dotted
from unifreeze.weights.file_array import FileArray
from unifreeze.weights.formats import open_safetensors
from unifreeze.weights.model import Model, ModelArray
from unifreeze.weights.peft.layers import (
    FACTORS,
    PREFIX,
    TABLE_FACTORS,
    TRAINED_ROWS,
    WEIGHTS_FILE,
    Layer,
    Update,
    module_of,
)
from unifreeze.weights.rename import Renames, checked, matching

_BRACKETS = re.compile(r"\[[^\[]*\]\s*$")


class Folder:
    """`parts[j]` is called `names[j]`. It is in `updates`, `rows` or `whole`, or in several."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not Path(path, WEIGHTS_FILE).is_file():
            raise CheckpointError(
                f"{path} is not a local folder with an {WEIGHTS_FILE}. Download it first, or if "
                "it has an adapter_model.bin, load that in PEFT and save it again."
            )
        self.config = PeftConfig(path)
        tree, factors, rows = _sorted_out(open_safetensors(Path(path, WEIGHTS_FILE))[0])
        whole = set(tree)
        updates = {f"{name}.weight": self._update(name, found) for name, found in factors.items()}
        for name, (layer, _) in updates.items():
            tree.setdefault(name, jax.ShapeDtypeStruct(layer.shape, np.float32))
        self.model = Model(rows | tree, None, "adapter")
        leaves = self.model.flat.view.leaves
        self.names = [dotted(leaves[i].keys) for i in self.model.leaves]
        numbered = list(enumerate(self.names))
        self.updates = {j: updates[name] for j, name in numbered if name in updates}
        self.rows = {j: self._rows(name, rows[name]) for j, name in numbered if name in rows}
        """For a table, which of its rows have trained, and their values."""
        self.whole = {j for j, name in numbered if name in whole}
        self.parts = [
            _typed(part, self.updates[j][0]) if j in self.updates else part
            for j, part in enumerate(self.model.parts)
        ]
        for j, name in numbered:
            if module_of(name) == HEAD:
                # As with a tied head in the base, the other names keep the prefix that they share.
                self.parts[j] = self.parts[j]._replace(purpose="extra")

    def own_entries(self, rename: Renames | None) -> dict[str, list[str]]:
        """Those of a `rename` for the whole base that apply to what is here."""
        names = [part.names for part in self.parts]
        shared = common_prefix(x.path[:-1] for x in self.parts if x.purpose == "parameter")
        entries = checked(rename).items()
        return {old: new for old, new in entries if matching(without_brackets(old), names, shared)}

    def _update(self, name: str, factors: dict[str, FileArray]) -> tuple[Layer, Update]:
        is_table = set(factors) == set(TABLE_FACTORS)
        if not is_table and set(factors) != set(FACTORS):
            raise CheckpointError(f"the adapter has no pair of factors for '{name}'")
        if not (self.config.targets(name) or self.config.ties(name)):
            raise MismatchError(f"the adapter has factors for '{name}', which it does not target")
        a, b = (factors[end].read() for end in (TABLE_FACTORS if is_table else FACTORS))
        rank, alpha, _ = self.config.lora(name)
        if a.ndim < 2 or len(a) != rank or b.shape[1:] != (rank, *[1] * (a.ndim - 2)):
            raise MismatchError(
                f"'{name}' has the rank {rank} by its configuration, and factors of {a.shape} and "
                f"{b.shape}. Is it a grouped convolution, or the configuration of another adapter?"
            )
        if is_table or (self.config["fan_in_fan_out"] and a.ndim == 2 and name != HEAD):
            layer = Layer(name, (a.shape[1], len(b)), 1, is_table)
        else:
            layer = Layer(name, (len(b), *a.shape[1:]), 0, is_table)
        return layer, Update(a.reshape(rank, -1).T, b.reshape(-1, rank).T, alpha / rank)

    def _rows(self, name: str, values: FileArray) -> tuple[list[int], np.ndarray]:
        rows = self.config["trainable_token_indices"] or []
        if isinstance(rows, dict):
            rows = next((x for key, x in rows.items() if ends_with(module_of(name), [key])), [])
        if values.shape[:-1] != (len(rows),):
            raise MismatchError(f"the rows of '{name}' do not fit trainable_token_indices")
        return list(rows), values.read()


def without_brackets(path: str) -> str:
    return _BRACKETS.sub("", path)


def _sorted_out(
    tensors: dict[str, FileArray],
) -> tuple[dict[str, Any], dict[str, dict[str, FileArray]], dict[str, FileArray]]:
    """Whole arrays, each module's factors, and the rows of tables, under the base's names."""
    whole, factors, rows = {}, defaultdict(dict), {}
    for name, array in tensors.items():
        name = name.removeprefix(PREFIX)
        if end := next((x for x in (*FACTORS, *TABLE_FACTORS) if name.endswith(f".{x}")), None):
            factors[name.removesuffix(f".{end}")][end] = array
        elif name.endswith(f".{TRAINED_ROWS}"):
            rows[f"{name.removesuffix(TRAINED_ROWS)}weight"] = array
        elif not re.search(r"\.(original_module|modules_to_save)\.", name):  # These are copies.
            whole[re.sub(r"\.(token_adapter\.)?base_layer\.", ".", name)] = array
    return whole, factors, rows


def _typed(part: ModelArray, layer: Layer) -> ModelArray:
    """With what its factors show, which is as much as its module would."""
    layout = part.layout._replace(stack=None, depth=0, spare=(), mates=None, may_be_reversed=False)
    if layer.is_table:
        layout = layout._replace(category="table", order="out_in")
    else:
        window = ["window"] * (len(layer.shape) - 2)
        axes: Any = ("in", "out") if layer.output_axis else ("out", "in", *window)
        layout = layout._replace(
            category="matrix",
            order="in_out" if layer.output_axis else "out_in",
            layer="conv" if window else "linear",
            typed=True,
            guessed=False,
            types=(LayerType(axes, groups=1),),
        )
    return part._replace(layout=layout, stack=None, stacks=())
