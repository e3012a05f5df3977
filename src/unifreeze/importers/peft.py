"""The adapters and the trained layers of a `LoraConfig`, as PEFT would choose them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unifreeze.errors import SpecError, warn
from unifreeze.importers.names import Named, torch_names
from unifreeze.planning.pieces import Piece
from unifreeze.planning.tied_tables import check_one_use
from unifreeze.regions.intervals import merged
from unifreeze.regions.region import Region
from unifreeze.spec.peft_config import HEAD, TOKEN_TABLES, PeftConfig, ends_with, modules_around
from unifreeze.spec.syntax import TRAIN, Lora
from unifreeze.text import quoted
from unifreeze.view.leaf import Kind
from unifreeze.view.outline import Outline
from unifreeze.view.paths import dotted

_OF_EXPERTS = ("w1", "w2", "w3", "gate", "gate_proj", "up_proj", "down_proj")


def peft(setting: Any, outline: Outline) -> list[list[Piece]]:
    """The pieces of each leaf."""
    config, view = PeftConfig(setting), outline.view
    _check(config)
    names = torch_names(outline)
    names += [
        x._replace(name=dotted(alias)) for x in names for alias in view.leaves[x.leaf].aliases
    ]
    adapted = _adapted(config, outline, names)
    chosen: dict[Named, Lora | None] = dict.fromkeys(_whole(config, names, adapted))
    chosen |= {named: config.lora(_module(named)) for named in adapted}
    by_leaf: dict[int, dict[Region, Lora | None]] = defaultdict(dict)
    for named, lora in chosen.items():
        leaf = view.leaves[named.leaf]
        if len(leaf.shape) > 1 and not named.layer and not config.ties(_module(named)):
            check_one_use(outline, view.node(named.leaf), config.predicts_tokens)
        region = Region.of_layer(leaf.shape, named.layer)
        if by_leaf[named.leaf].setdefault(region, lora) != lora:
            raise SpecError(f"this peft setting treats the uses of '{named.name}' differently")
    for i, rows in _trained_rows(config, outline, names):
        if by_leaf[i]:
            raise SpecError(
                f"'{view.path(i)}' has trainable_token_indices, and trains otherwise too"
            )
        by_leaf[i][rows] = None
    _warn_of_differences(config, names)
    return [
        [Piece(region, TRAIN, lora=lora) for region, lora in by_leaf[i].items()]
        for i in range(len(view.leaves))
    ]


def _check(config: PeftConfig) -> None:
    if not (targets := config["target_modules"]):
        raise SpecError(
            "this peft setting has no target_modules, and PEFT's default depends on the model's "
            "type. Name them, as the adapter_config.json that PEFT saves does."
        )
    if isinstance(targets, str) and config["layers_to_transform"] is not None:
        raise SpecError("layers_to_transform needs a list as target_modules, and no string")


def _module(named: Named) -> str:
    return named.name.rpartition(".")[0]


def _kind(outline: Outline, named: Named) -> Kind | None:
    """That of its layer. A tied array has one for each name."""
    paths = outline.view.paths_of(outline.view.node(named.leaf))
    return outline.kinds.of(next((x for x in paths if dotted(x.path) == named.name), paths[0]))


def _adapted(config: PeftConfig, outline: Outline, names: Sequence[Named]) -> list[Named]:
    weights = {_module(x): x for x in names if x.name.endswith(".weight")}
    kinds = {module: _kind(outline, named) for module, named in weights.items()}
    modules = modules_around(named.name for named in names)
    if config.is_all_linear:
        tables = [weights[x].leaf for x, kind in kinds.items() if kind == "embedding"]
        shapes = [sorted(outline.view.leaves[i].shape) for i in tables]
        vocabulary = max(shapes, key=max, default=None)
        modules = [
            module
            for module, named in weights.items()
            if kinds[module] == "linear"
            and not ends_with(module, [HEAD])
            and (
                _is_numbered(module) or sorted(outline.view.leaves[named.leaf].shape) != vocabulary
            )
        ]
    is_module = any(leaf.backend == "torch" and leaf.kind for leaf in outline.view.leaves)
    if not (targets := [x for x in modules if config.targets(x, "" if is_module else "model.")]):
        raise SpecError(
            f"target_modules={config['target_modules']!r:.200} leaves no module to adapt. Their "
            f"names look like {quoted(weights)}. If this model has other names than the one in "
            "PyTorch, make the spec for that one, and port it."
        )
    if others := [x for x in targets if kinds.get(x) not in ("linear", "conv", "embedding")]:
        raise SpecError(
            f"target_modules takes {quoted(others)}, but only a linear layer, a convolution or a "
            "table can have an adapter"
        )
    for module in targets:
        info = outline.view.leaves[weights[module].leaf].info
        if info.groups > 1 or info.transposed:
            raise SpecError(
                f"'{module}' is a grouped or transposed convolution, where PEFT lacks our adapter"
            )
    return [weights[module] for module in targets]


def _is_numbered(module: str) -> bool:
    return any(char.isdigit() for char in module)


def _whole(config: PeftConfig, names: Sequence[Named], adapted: Sequence[Named]) -> Iterator[Named]:
    beside = {f"{_module(named)}.bias" for named in adapted if config["bias"] == "lora_only"}
    for named in names:
        is_saved = any(ends_with(x, config.saved) for x in modules_around([named.name]))
        is_bias = config["bias"] == "all" and ends_with(named.name, ["bias"])
        if is_saved or is_bias or named.name in beside:
            yield named


def _trained_rows(
    config: PeftConfig, outline: Outline, names: Sequence[Named]
) -> Iterator[tuple[int, Region]]:
    setting = config["trainable_token_indices"] or {}
    choices = setting.items() if isinstance(setting, Mapping) else [(None, setting)]
    tables = [named for named in names if _kind(outline, named) == "embedding"]
    for key, rows in choices:
        found = [x.leaf for x in tables if ends_with(_module(x), [key] if key else TOKEN_TABLES)]
        shape = outline.view.leaves[found[0]].shape if len(set(found)) == 1 else ()
        if len(shape) != 2 or not all(isinstance(x, int) and 0 <= x < shape[0] for x in rows):
            raise SpecError(
                f"trainable_token_indices must be rows of one table, which {key or 'a list'} does "
                f"not give. The tables are: {quoted(map(_module, tables))}."
            )
        yield found[0], Region.along(shape, 0, merged((row, row + 1) for row in rows))


def _warn_of_differences(config: PeftConfig, names: Sequence[Named]) -> None:
    targets, modules = config["target_modules"], modules_around(named.name for named in names)
    ends = [*([] if isinstance(targets, str) else targets), *config["modules_to_save"]]
    idle = [end for end in sorted(ends) if not any(ends_with(x, [end]) for x in modules)]
    known = {HEAD} if config["ensure_weight_tying"] else set()
    if idle := [end for end in idle if end not in known and end not in config.heads]:
        warn(f"no module of the model is called {quoted(idle)}, which this peft setting names.")
    fused = [x.name for x in names if _module(x).endswith("experts") and x.name.endswith("_proj")]
    if fused and (isinstance(targets, str) or any(ends_with(x, _OF_EXPERTS) for x in targets)):
        warn(
            f"PEFT may also adapt the fused experts {quoted(fused)}, which the spec leaves frozen."
        )
    if dropout := config["lora_dropout"]:
        warn(
            f"a spec has no lora_dropout={dropout}. That changes nothing for an adapter that is "
            "only loaded, but training here goes without it."
        )
    if (start := config["init_lora_weights"]) is not True:
        warn(f"a spec has no init_lora_weights={start!r}, so new factors start in the default way.")
