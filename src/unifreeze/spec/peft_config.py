"""PEFT's way to say rules: what a `LoraConfig` means for a module of a given name."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from unifreeze.errors import CheckpointError, SpecError
from unifreeze.spec.syntax import Lora

CONFIG_FILE = "adapter_config.json"
HEAD = "lm_head"
"""What transformers calls the output layer of a language model."""
TOKEN_TABLES = ("embed_tokens", "wte", "word_embeddings")
"""What it calls the embedding of tokens."""
TIED_NAMES = ("embed_tokens", HEAD)
"""`ensure_weight_tying` works only if a setting names one of these."""

_LISTS = (list, tuple, set)
# Each option that is understood, with its default and the types that it may have.
_OPTIONS: dict[str, tuple[Any, tuple[type, ...]]] = {
    "r": (8, (int,)),
    "lora_alpha": (8, (int, float)),
    "lora_dropout": (0, (int, float)),
    "use_rslora": (False, (bool,)),
    "rank_pattern": ({}, (Mapping,)),
    "alpha_pattern": ({}, (Mapping,)),
    "target_modules": (None, (str, *_LISTS)),
    "exclude_modules": (None, (str, *_LISTS)),
    "layers_to_transform": (None, (int, *_LISTS)),
    "layers_pattern": (None, (str, *_LISTS)),
    "modules_to_save": ((), _LISTS),
    "trainable_token_indices": (None, (Mapping, *_LISTS)),
    "bias": ("none", (str,)),
    "fan_in_fan_out": (False, (bool,)),
    "ensure_weight_tying": (False, (bool,)),
    "init_lora_weights": (True, (bool, str)),
    "task_type": (None, (str,)),
    "auto_mapping": ({}, (Mapping,)),
}
# These change nothing, or only together with an option that is refused.
_IGNORED = frozenset(
    {"peft_type", "peft_version", "base_model_name_or_path", "revision", "inference_mode"}
    | {"megatron_core", "qalora_group_size", "runtime_config", "loftq_config", "eva_config"}
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_HEADS_BY_TASK = {
    "SEQ_CLS": ("classifier", "score", "pre_classifier"),
    "TOKEN_CLS": ("classifier", "score", "pre_classifier"),
    "QUESTION_ANS": ("qa_outputs",),
}
_MERGE = "To use such an adapter, merge it in PEFT and load the result with transfer."


class PeftConfig:
    """A dict, a `LoraConfig`, or the path of its file or folder. What we lack is an error."""

    def __init__(self, setting: Any) -> None:
        given = _as_dict(setting)
        _refuse_what_we_lack(given)
        self._options = {
            key: _checked(key, given[key], types) if given.get(key) is not None else default
            for key, (default, types) in _OPTIONS.items()
        }
        if self["bias"] not in ("none", "all", "lora_only"):
            raise SpecError(f"PEFT's bias is 'none', 'all' or 'lora_only', not {self['bias']!r}")

    def __getitem__(self, key: str) -> Any:
        return self._options[key]

    @property
    def heads(self) -> tuple[str, ...]:
        """The names of the heads that train because of the task."""
        return next((x for task, x in _HEADS_BY_TASK.items() if task == self["task_type"]), ())

    @property
    def saved(self) -> list[str]:
        """The ends of the names of the modules that train whole."""
        return [*self["modules_to_save"], *self.heads]

    @property
    def is_all_linear(self) -> bool:
        targets = self["target_modules"]
        return isinstance(targets, str) and targets.lower() == "all-linear"

    @property
    def predicts_tokens(self) -> bool | None:
        """Whether the model has an output for each token, or `None` if nothing says."""
        if task := self["task_type"]:
            return task.endswith("_LM")
        model = self["auto_mapping"].get("base_model_class", "")
        return bool(re.search("LM|Generation", model)) or None

    def excludes(self, module: str) -> bool:
        inside_saved = (rf"(.*\.)?{name}(\..*)?" for name in self.saved)
        return _takes(self["exclude_modules"] or (), module) or any(
            _matches(pattern, module) for pattern in inside_saved
        )

    def targets(self, module: str, prefix: str = "") -> bool:
        """Whether it gets an adapter. For `all-linear`, that is if it is a linear layer.

        PEFT finds a layer's number only under some `prefix`, which the name may lack.
        """
        targets = self["target_modules"] or ()
        if self.excludes(module) or not (self.is_all_linear or _takes(targets, module)):
            return False
        is_exact = isinstance(targets, str) or module in targets
        return is_exact or self._is_in_chosen_layer(prefix + module)

    def ties(self, module: str) -> bool:
        """Whether it is a table or a head that PEFT is told to change alike in both uses."""
        is_named = ends_with(module, TIED_NAMES) or self.targets(HEAD) or HEAD in self.saved
        is_one = ends_with(module, (*TOKEN_TABLES, HEAD))
        return self["ensure_weight_tying"] and is_named and is_one

    def lora(self, module: str) -> Lora:
        """Its rank, and the alpha that gives its scale when divided by that."""
        rank = _by_pattern(self["rank_pattern"], module, self["r"])
        alpha = _by_pattern(self["alpha_pattern"], module, self["lora_alpha"])
        if type(rank) is not int or rank < 1 or not isinstance(alpha, int | float) or alpha <= 0:
            raise SpecError(
                f"PEFT's setting gives '{module}' the rank {rank!r} and the alpha {alpha!r}. They "
                "must be a whole number and a number, both above 0."
            )
        return Lora(rank, alpha * math.sqrt(rank) if self["use_rslora"] else float(alpha))

    def _is_in_chosen_layer(self, module: str) -> bool:
        if not (layers := _as_list(self["layers_to_transform"])):
            return True
        lists = [rf"(?:^|.*?\.){name}" for name in _as_list(self["layers_pattern"] or None)]
        found = (_matches(rf"{x}\.(?P<layer>\d+)\..*", module) for x in lists or [r".*?\.[^.]*"])
        first = next(filter(None, found), None)
        return first is not None and int(first["layer"]) in layers


def ends_with(module: str, names: Iterable[str]) -> bool:
    """Whether one of `names` is the module's name, or its last segments."""
    return any(f".{module}".endswith(f".{name}") for name in names)


def modules_around(names: Iterable[str]) -> list[str]:
    """Every module that holds one of these tensors, however deep."""
    found = (name[:at] for name in names for at, char in enumerate(name) if char == ".")
    return list(dict.fromkeys(found))


def _takes(setting: str | Iterable[str], module: str) -> bool:
    return bool(
        _matches(setting, module) if isinstance(setting, str) else ends_with(module, setting)
    )


def _by_pattern(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    found = (x for key, x in patterns.items() if _matches(rf"(.*\.)?({key})", module))
    return next(found, patterns.get(module, default))


def _matches(pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise SpecError(f"PEFT reads {pattern!r} as a regular expression: {error}") from None


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, _LISTS) else [value]


def _checked(key: str, value: Any, types: tuple[type, ...]) -> Any:
    item = int if key in ("layers_to_transform", "trainable_token_indices") else str
    items = value if isinstance(value, (*_LISTS, Mapping)) else ()
    wanted = str if isinstance(value, Mapping) else item
    if not isinstance(value, types) or not all(isinstance(x, wanted) for x in items):
        raise SpecError(f"PEFT's {key} cannot be {value!r:.80}")
    return value


def _refuse_what_we_lack(given: Mapping[str, Any]) -> None:
    if (method := given.get("peft_type") or "LORA") != "LORA":
        raise SpecError(f"peft_type is {method!r}, and unifreeze has only 'LORA'. {_MERGE}")
    if (start := given.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
        raise SpecError(
            f"unifreeze has no init_lora_weights={start!r}, which changes the base model or what "
            f"trains. {_MERGE}"
        )
    for key, value in given.items():
        if value and key not in _OPTIONS and key not in _IGNORED:
            raise SpecError(f"unifreeze lacks PEFT's option {key}={value!r:.80}. {_MERGE}")


def _as_dict(setting: Any) -> Mapping[str, Any]:
    if isinstance(setting, str | os.PathLike):
        file = Path(setting, CONFIG_FILE) if os.path.isdir(setting) else Path(setting)
        setting = read_json(file)
    elif hasattr(setting, "to_dict"):
        setting = setting.to_dict()
    if not isinstance(setting, Mapping):
        raise SpecError(
            f"PEFT's setting is a LoraConfig, the dict in {CONFIG_FILE}, or the path of that file "
            f"or its folder, and not {setting!r:.80}"
        )
    return setting


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())  # From bytes it finds the encoding, and skips a BOM.
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{file}: cannot read it as JSON: {error}") from None
