"""The freeze settings of axolotl and LLaMA-Factory."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from unifreeze.errors import SpecError, warn
from unifreeze.importers.jax_tools import TrainedSlice
from unifreeze.importers.names import Named, holders, row_axis, torch_names
from unifreeze.importers.patterns import Pattern, regex, texts
from unifreeze.importers.renamed_on_load import renaming_hint, warn_if_renamed
from unifreeze.text import quoted
from unifreeze.view.blocks import Run, competing
from unifreeze.view.outline import Outline

_ROWS = re.compile(r"(.+)\[([0-9]{0,18})(:[0-9]{0,18})?\]")

LLAMA_FACTORY_DEFAULTS = {
    "freeze_trainable_layers": 2,
    "freeze_trainable_modules": "all",
    "freeze_extra_modules": None,
    "use_llama_pro": False,
    "freeze_vision_tower": True,
}
_TOWERS = frozenset({"vision_tower", "vision_model", "visual", "audio_tower"})


def axolotl(setting: Any, outline: Outline) -> list[TrainedSlice]:
    names = torch_names(outline)
    written = texts([setting] if isinstance(setting, str) else setting, "unfrozen_parameters")
    whole = dict.fromkeys(() if written else names, "")
    by_rows: dict[Named, list[TrainedSlice]] = defaultdict(list)
    if written:
        warn_if_renamed("axolotl", outline.view, names)
    other_cause = renaming_hint(outline.view) + _doubt_hint(outline)
    for text in written:
        rows = _ROWS.fullmatch(text)
        caught = _axolotl_pattern(text, rows[1] if rows else text, other_cause).catch(names)
        if not rows:
            whole |= dict.fromkeys(caught, text)
            continue
        for named in caught:
            by_rows[named].append(_rows(outline, named, rows))
        if len({named.name.rpartition(".")[0] for named in caught}) > 1 and not rows[3]:
            warn(
                f"the brackets that end {text!r} pick a row in each of "
                f"{quoted([named.name for named in caught])}; they do not pick layers."
            )
    if narrowed := [named for named in by_rows if named in whole]:
        warn(
            f"{whole[narrowed[0]]!r} matches all of {quoted([x.name for x in narrowed])}, but "
            "axolotl trains only the rows that another pattern gives."
        )
    trained = [TrainedSlice(named.leaf, named.cuts) for named in whole if named not in by_rows]
    return trained + [rows for found in by_rows.values() for rows in found]


def _doubt_hint(outline: Outline) -> str:
    run = next((run for run in outline.runs.main(outline.view.root) if run.doubt), None)
    return f" Also, {_in_doubt(run)}" if run else ""


def _in_doubt(run: Run) -> str:
    return (
        f"it is in doubt what the blocks of '{str(run) or '**'}' are. Write a spec instead, such "
        "as 'train @blocks[-2:]', whose error lists the readings."
    )


def _axolotl_pattern(text: str, name: str, other_cause: str) -> Pattern:
    source = ".+".join(part.replace(".", r"\.") for part in name.split(".+"))
    if "\\." in name:
        hint = "axolotl escapes the dots itself: leave out the backslashes."
    elif ".*" in name.removesuffix(".*"):
        hint = "To axolotl '.*' means any number of dots; write '.+' for any text."
    else:
        hint = "axolotl's patterns must match from the start of the name."
    return Pattern(text, regex(text, source).match, hint + other_cause)


def _rows(outline: Outline, named: Named, rows: re.Match[str]) -> TrainedSlice:
    text, (_, first, rest) = rows.string, rows.groups("")
    shape, axis = outline.view.leaves[named.leaf].shape, row_axis(outline, named)
    if axis is None:
        raise SpecError(
            f"{text!r} picks rows of {named.name!r}, but no one axis of its shape {list(shape)} "
            "holds PyTorch's rows. Write that slice in a spec."
        )
    start = int(first or 0)
    stop = start + 1 if first and not rest else int(rest[1:] or shape[axis])
    if not start < stop <= shape[axis]:
        raise SpecError(
            f"{text!r} picks rows {start}:{stop} of {named.name!r}, which has 0:{shape[axis]}. "
            "axolotl refuses a range that is empty or past the end."
        )
    return TrainedSlice(named.leaf, tuple(sorted((*named.cuts, (axis, ((start, stop),))))))


def llama_factory(setting: Any, outline: Outline) -> list[TrainedSlice]:
    options = _options(setting)
    names = torch_names(outline)
    towers = {named for named in names if _TOWERS.intersection(named.name.split("."))}
    run = _layers(outline)
    inside = _places(outline, run, names)
    layers = _trained_layers(options, len(run.blocks))
    modules = _modules(options, "freeze_trainable_modules")
    _check_known(modules, {"all"} | {rest.split(".")[0] for _, rest in inside.values()})
    prefixes = tuple("" if module == "all" else module for module in modules)
    chosen = {x for x, (k, rest) in inside.items() if k in layers and rest.startswith(prefixes)}

    # The tool knows no blocks: it looks for a layer's number anywhere in the name.
    if all(f".{k}.{rest}" in named.name for named, (k, rest) in inside.items()):
        wanted = [f".{k}.{prefix}" for k in layers for prefix in prefixes]
        caught = [x for x in names if x not in chosen and any(w in x.name for w in wanted)]
        if held := [x.name for x in caught if x in towers and options["freeze_vision_tower"]]:
            warn(
                f"{quoted(held)} are taken to be in the vision or audio tower and stay frozen. "
                "LLaMA-Factory decides that by the model's type, which weights do not record."
            )
        if others := [x for x in caught if not (x in towers and options["freeze_vision_tower"])]:
            warn(
                f"freeze_trainable_layers also catches {quoted([x.name for x in others])}: "
                "LLaMA-Factory looks for a layer's number anywhere in the name."
                + renaming_hint(outline.view)
            )
        chosen.update(others)

    extras = _modules(options, "freeze_extra_modules")
    outside = (x.name for x in names if x not in inside and not re.search(r"\.\d+\.", x.name))
    _check_known(extras, {part for name in outside for part in name.split(".")[-2:-1]})
    free = [x for x in names if not (x in towers and options["freeze_vision_tower"])]
    for text in extras:
        chosen.update(Pattern(text, re.compile(re.escape(text)).search).catch(free))
    return [TrainedSlice(named.leaf, named.cuts) for named in names if named in chosen]


def _options(setting: Any) -> dict[str, Any]:
    given = setting if isinstance(setting, Mapping) else {"freeze_trainable_layers": setting}
    for key, value in given.items():
        if key not in LLAMA_FACTORY_DEFAULTS:
            raise SpecError(f"{key!r} is none of {', '.join(LLAMA_FACTORY_DEFAULTS)}")
        kind = type(LLAMA_FACTORY_DEFAULTS[key])
        if kind in (int, bool) and type(value) is not kind:
            expected = "a whole number" if kind is int else "true or false"
            raise SpecError(f"{key} is {expected}, not {repr(value)[:80]}")
    return {**LLAMA_FACTORY_DEFAULTS, **given}


def _layers(outline: Outline) -> Run:
    """The run whose length the tool would read from the model's configuration."""
    found = outline.runs.under(outline.view.root)
    runs = competing([run for run in found if not _TOWERS.intersection(run.parent.path)])
    if not runs:
        raise SpecError("freeze_trainable_layers counts blocks, and this model has no run of them")
    if doubtful := next((run for run in runs if run.doubt), None):
        raise SpecError(_in_doubt(doubtful))
    if len({len(run.blocks) for run in runs}) > 1:
        counts = " and ".join(f"'{run}' ({len(run.blocks)})" for run in runs)
        raise SpecError(
            f"freeze_trainable_layers could count the blocks of {counts}. Write a spec instead, "
            f"such as 'train {runs[0]}[-2:]'."
        )
    return runs[0]


def _places(outline: Outline, run: Run, names: list[Named]) -> dict[Named, tuple[int, str]]:
    """For each parameter in the blocks, its block's position and its name in that block."""
    depths = {
        (node.leaf, block.layer and block.layer.position): (
            k,
            len(holder.path) + (block.layer is not None),
        )
        for k, block in enumerate(run.blocks)
        for holder in holders(block)
        for node in holder.leaves()
    }
    places = {}
    for named in names:
        position = named.layer and named.layer.position
        if found := depths.get((named.leaf, position)) or depths.get((named.leaf, None)):
            places[named] = found[0], ".".join(named.name.split(".")[found[1] :])
    return places


def _trained_layers(options: Mapping[str, Any], total: int) -> Sequence[int]:
    count = options["freeze_trainable_layers"]
    if options["use_llama_pro"]:
        if count <= 0 or total % count:
            raise SpecError(
                f"with use_llama_pro, freeze_trainable_layers must be a positive divisor of the "
                f"{total} blocks, not {count}"
            )
        return range(total)[total // count - 1 :: total // count]
    if abs(count) > total:
        warn(f"freeze_trainable_layers is {count}, but there are only {total} blocks: all train.")
    return range(total)[-count:] if count > 0 else range(total)[:-count]


def _modules(options: Mapping[str, Any], key: str) -> list[str]:
    value = options[key]
    return [x.strip() for x in value.split(",")] if isinstance(value, str) else texts(value, key)


def _check_known(modules: list[str], known: set[str]) -> None:
    for module in modules:
        if module not in known:
            raise SpecError(f"there is no module {module!r}. There are: {', '.join(sorted(known))}")
