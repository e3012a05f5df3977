"""Finding the freeze setting in another tool's YAML or JSON configuration."""

import difflib
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unifreeze.cli.outcome import Exit, Failure
from unifreeze.errors import MissingExtraError, import_extra, warn
from unifreeze.importers.jax_tools import MAXTEXT_DEFAULTS
from unifreeze.importers.torch_tools import LLAMA_FACTORY_DEFAULTS
from unifreeze.spec.peft_config import CONFIG_FILE

Config = dict[Any, Any]

# Where each tool keeps its setting. The key alone at the top will do too.
_KEYS = {
    "big_vision": ("", "schedule"),
    "octo": ("optimizer", "frozen_keys"),
    "maxtext": ("", "trainable_parameters_mask"),
    "apax": ("transfer_learning", "freeze_layers"),
    "axolotl": ("", "unfrozen_parameters"),
    "llama_factory": ("peft_config", "freeze_trainable_layers"),
}
# Other keys that change what trains, or how fast.
_NOT_IMPORTED = {"big_vision": ("lr_mults",), "axolotl": ("adapter", "freeze_mm_modules")}
_APAX_LEAST_RATE = 1e-7
_MAX_BYTES = 2**23
_TRUTHS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
# What a line that is not YAML may hold, and the advice for it. The first that fits is given.
_HINTS = {
    r"^```": "Remove the code fence",
    r"^ *\t": "Indent with spaces, not tabs",
    "\xa0": "Replace the no-break space here or on the line above with a plain one",
    r"(?:^|[-:,\[])\s*[*@%]|\[[^\]]*\[": "Put the pattern in quotes, as in '**.bias'",
}


def read_setting(dialect: str, path: str) -> Any:
    """What `Spec.from_dialect` takes, out of the whole configuration."""
    if dialect == "peft":
        return _read(Path(path, CONFIG_FILE) if Path(path).is_dir() else Path(path))
    config = _read(Path(path))
    parent, key = _KEYS[dialect]
    nested = config.get(parent)
    section = nested if parent and isinstance(nested, dict) else config
    if section is not config and key in config:
        if key in section:
            raise _bad(path, f"'{key}' is both at the top and under '{parent}'; remove one")
        section = config
    if dialect == "llama_factory":
        return _llama_factory(path, section, "finetuning_type" if section is config else "name")
    if dialect == "maxtext":
        return _maxtext(path, config, key)
    if key not in section:
        raise _missing(path, config, f"{parent}.{key}".removeprefix("."))
    for other in _NOT_IMPORTED.get(dialect, ()):
        if _truth(config.get(other)):
            warn(f"'{other}' also decides how parameters train, and is not imported.")
    if dialect == "octo" and (tuned := _octo_fine_tuning(Path(path))):
        warn(
            f"Octo's config.json keeps the frozen_keys of the pretraining. Those of this "
            f"fine-tuning run are in {tuned}: pass that file."
        )
    elif dialect == "octo" and section[key] is None:
        warn("frozen_keys is null. Octo's finetune.py then takes the pretrained model's list.")
    if dialect == "apax" and isinstance(config.get("optimizer"), dict):
        for name, rate in config["optimizer"].items():
            if (
                str(name).endswith("_lr")
                and type(rate) in (int, float)
                and rate <= _APAX_LEAST_RATE
            ):
                warn(f"apax also freezes what has {name}: {rate}, and that is not imported.")
    return section[key]


def _octo_fine_tuning(path: Path) -> Path | None:
    """The file with a fine-tuning run's own settings, if `path` is the one beside it."""
    beside = path.with_name("finetune_config.json")
    return beside if path.name == "config.json" and beside.is_file() else None


def _maxtext(path: str, config: Config, mask_key: str) -> Config:
    options = {key: config[key] for key in MAXTEXT_DEFAULTS if key in config}
    if not options:
        raise _missing(path, config, mask_key)
    # A default stands in for a missing key, so a misspelt one would pass unseen.
    for key in config.keys() - options.keys():
        if near := difflib.get_close_matches(str(key), MAXTEXT_DEFAULTS, 1, 0.9):
            raise _bad(path, f"MaxText has no {key!r}. Did you mean '{near[0]}'?")
    base = Path(str(config.get("base_config") or "base.yml"))
    if base.name != "base.yml" and (unset := [k for k in MAXTEXT_DEFAULTS if k not in options]):
        warn(
            f"base_config is not followed, so MaxText's defaults stand in for {', '.join(unset)}. "
            f"If {base} sets one of them, copy it into this file."
        )
    return {key: value if key == mask_key else _truth(value) for key, value in options.items()}


def _llama_factory(path: str, section: Config, method_key: str) -> Config:
    options = {key: section[key] for key in LLAMA_FACTORY_DEFAULTS if key in section}
    method = section.get(method_key)
    if method is None:
        if "freeze_trainable_layers" not in options:
            raise _missing(path, section, "freeze_trainable_layers")
        warn(f"LLaMA-Factory ignores this setting without '{method_key}: freeze'.")
    elif method != "freeze":
        raise _bad(path, f"{method_key} is {method!r}, not 'freeze', so no freeze setting applies")
    # A default stands in for a missing key, so a misspelt one would pass unseen.
    for key in section.keys() - options.keys():
        if near := difflib.get_close_matches(str(key), LLAMA_FACTORY_DEFAULTS, 1, 0.85):
            raise _bad(path, f"LLaMA-Factory has no {key!r}. Did you mean '{near[0]}'?")
    for key in ("freeze_language_model", "freeze_multi_modal_projector"):
        if key in section and _truth(section[key]) != (key == "freeze_multi_modal_projector"):
            warn(f"'{key}' also decides how parameters train, and is not imported.")
    return {
        key: _truth(value) if isinstance(LLAMA_FACTORY_DEFAULTS[key], bool) else value
        for key, value in options.items()
    }


def _truth(value: Any) -> Any:
    """These tools read YAML 1.1, where `yes` and `no` are booleans."""
    return _TRUTHS.get(value.lower(), value) if isinstance(value, str) else value


def _read(path: Path) -> Config:
    if path.suffix == ".py":
        raise _bad(path, "this is a program, and is never run. Pass its configuration as JSON")
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MAX_BYTES + 1)
        if len(text) > _MAX_BYTES:
            raise _bad(path, "this is too large to be a configuration")
        is_json = path.suffix.lower() == ".json"
        config = json.loads(text, object_pairs_hook=_unique) if is_json else _yaml(path, text)
    except MissingExtraError:
        raise
    except OSError as error:
        raise _bad(path, f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise _bad(path, "this is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise _bad(path, "this nests too deeply") from None
    except (ValueError, TypeError) as error:
        raise _bad(path, f"cannot read it: {error}") from None
    if not isinstance(config, dict):
        raise _bad(path, "this is not a configuration: it has no keys at the top")
    return config


def _unique(pairs: list[tuple[str, Any]]) -> Config:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"found duplicate key {key!r}")
    return dict(pairs)


def _yaml(path: Path, text: str) -> Any:
    yaml = import_extra("ruamel.yaml", "cli")

    class Plain(yaml.SafeConstructor):
        """Dumped configurations have tags such as `!!python/tuple`. Only the data is kept."""

        def construct_undefined(self, node: Any) -> Any:
            if node.id == "mapping":
                return self.construct_mapping(node)
            return self.construct_sequence(node) if node.id == "sequence" else node.value

    Plain.add_constructor(None, Plain.construct_undefined)
    reader = yaml.YAML(typ="safe", pure=True)
    reader.Constructor = Plain
    try:
        with warnings.catch_warnings(action="ignore"):
            return reader.load(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        if mark is None:
            raise _bad(path, f"this is not YAML: {error}") from None
        cause = ", ".join(filter(None, (error.context, error.problem)))
        nearby = "\n".join(text.split("\n")[max(0, mark.line - 1) : mark.line + 1])
        hints = [hint for sign, hint in _HINTS.items() if re.search(sign, nearby, re.MULTILINE)]
        if hints and "duplicate" not in cause:
            cause += f". {hints[0]}"
        raise _bad(path, f"line {mark.line + 1}: {cause}") from None


def _missing(path: str, config: Config, wanted: str) -> Failure:
    places = dict(_places(config, 3))
    near = difflib.get_close_matches(wanted.rpartition(".")[2], places, 1, 0.8)
    hint = f" Did you mean '{places[near[0]]}'? The tool does not look there." if near else ""
    if "base_config" in config and not near:
        hint = " If it comes from base_config, pass that file."
    return _bad(path, f"there is no '{wanted}' in it.{hint}")


def _places(config: Config, depth: int) -> Iterator[tuple[str, str]]:
    """Each key, with the way to it."""
    for key, value in config.items():
        yield str(key), str(key)
        if isinstance(value, dict) and depth > 1:
            yield from ((name, f"{key}.{way}") for name, way in _places(value, depth - 1))


def _bad(path: str | Path, problem: str) -> Failure:
    return Failure(Exit.FILE, f"{path}: {problem}")
