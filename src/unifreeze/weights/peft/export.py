"""Writing the adapters of a partition as a PEFT folder."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unifreeze.errors import CheckpointError
from unifreeze.spec.peft_config import (
    CONFIG_FILE,
    TIED_NAMES,
    PeftConfig,
    ends_with,
    modules_around,
)
from unifreeze.weights import writing
from unifreeze.weights.options import Declared
from unifreeze.weights.pairing.pieces import overlapping, unpaired
from unifreeze.weights.peft.base import Base, refuse
from unifreeze.weights.peft.experts import check_mixtures, in_mixtures
from unifreeze.weights.peft.layers import PREFIX, WEIGHTS_FILE, Layer, Update, added
from unifreeze.weights.peft.links import Link, link
from unifreeze.weights.peft.saved_modules import saved_modules
from unifreeze.weights.peft.tuned import Tuned
from unifreeze.weights.rename import Renames
from unifreeze.weights.report import listed
from unifreeze.weights.tensor_file import Tensor, write_tensors
from unifreeze.weights.values.tiles import whole


def export_peft(
    path: str | os.PathLike[str],
    halves: tuple[Any, Any],
    like: Any,
    *,
    rename: Renames | None = None,
    layouts: Mapping[str, Declared] | None = None,
    backend: str | None = None,
    source_backend: str | None = None,
) -> None:
    """Write what trains as a folder that PEFT's `PeftModel.from_pretrained` loads onto `like`.

    Use it to share or serve adapters without their base. It takes the `rename`, `layouts` and
    backends of `transfer(like, params, ...)` as they are. Layers that train whole go to
    `modules_to_save`. What PEFT cannot express is an error, after which `path` is as it was.

    Examples:
        >>> import jax, jax.numpy as jnp, tempfile, unifreeze
        >>> from safetensors.numpy import load_file
        >>> params, like = {"head": {"kernel": jnp.ones((4, 3))}}, {"fc.weight": jnp.ones((3, 4))}
        >>> halves = unifreeze.partition(params, "train head lora 2", key=jax.random.key(0))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     unifreeze.export_peft(folder, halves, like, rename={"fc": "head"})
        ...     tensors = load_file(f"{folder}/adapter_model.safetensors")
        >>> tensors["base_model.model.fc.lora_A.weight"].shape
        (2, 4)

    Args:
        path: A folder. An adapter that is there is replaced, and other files stay.
        halves: `(trainable, frozen)`, from a spec with `lora`.
        like: The base model: the path of its checkpoint, or its PyTorch module.
        rename: Paths of `like` to paths of the model, as in `transfer`.
        layouts: Selectors on the model to how their weights are stored, as in `transfer`.
        backend: The framework of the model's plain dicts, in place of a guess.
        source_backend: The same for `like`.
    """
    folder = _destination(path)
    ours = Tuned(halves, layouts, backend)
    base = Base(like, source_backend, ours, rename)
    left = unpaired(ours.parts, [pair.target for pair in base.pairs])
    if lost := [x.text(ours.parts) for x in left if ours.has_adapter(x) or ours.trains_directly(x)]:
        refuse(
            f"like has no place for these, which train:\n{listed(lost)}\nPass the rename= that "
            "loaded the model, and for new layers a like that has them."
        )
    updates, tied = _updates(ours, base)
    adapted, checkpoint = [layer.name for layer in updates], [] if base.is_module else base.names
    saved, experts = saved_modules(ours, base, adapted), in_mixtures(adapted, checkpoint)
    tensors = {k: x for layer, update in updates.items() for k, x in layer.tensors(update).items()}
    modules = [name for name, _ in like.named_modules()] if hasattr(like, "named_modules") else []
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": getattr(like, "name_or_path", None) or None,
        "inference_mode": True,
        **_lora_options(updates, [*modules, *modules_around(base.names)], experts),
        **saved.options,
    }
    if any(ends_with(name, TIED_NAMES) for name in (*tied, *saved.tied)):
        config["ensure_weight_tying"] = True  # For other names PEFT would warn, and not tie them.
    check_mixtures(PeftConfig(config), experts, in_mixtures(saved.tensors, checkpoint))
    with writing.draft_folder(folder, [WEIGHTS_FILE, CONFIG_FILE]) as draft:
        named = [_tensor(PREFIX + name, x) for name, x in (tensors | saved.tensors).items()]
        write_tensors(draft / WEIGHTS_FILE, named, {"format": "pt"})
        (draft / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _destination(path: str | os.PathLike[str]) -> Path:
    writing.refuse_url(path, "export_peft")
    folder = Path(os.path.realpath(path))
    if folder.is_file() or folder.suffix == ".safetensors":
        raise CheckpointError(f"{path} names a file, and an adapter of PEFT is a folder")
    if (folder / "config.json").exists():
        raise CheckpointError(
            f"{path} holds a whole model, and transformers would load the adapter with it from "
            "now on. Give the adapter a folder of its own."
        )
    return folder


def _updates(ours: Tuned, base: Base) -> tuple[dict[Layer, Update], list[str]]:
    """That of each layer of the base, and the names of the layers that are tied."""
    needed = {pair.source.part for pair in base.pairs if ours.has_adapter(pair.target)}
    layers = {j: base.layer(j) for j in sorted(needed)}
    sources = Counter(pair.source for pair in base.pairs if pair.source.part in needed)
    if twice := [x for x, count in sources.items() if count > 1] + overlapping(base.parts, sources):
        refuse(
            f"'{twice[0].text(base.parts)}' of like has filled several arrays of the model, so "
            "PEFT has no place for an adapter on one of them."
        )
    links: dict[Layer, list[Link]] = defaultdict(list)
    for conversion in ours.conversions(base.pairs, base.parts, needed):
        if ours.has_adapter(conversion.target):
            layer = layers[conversion.source.part]
            links[layer].append(link(layer, conversion, base.parts, ours))
    adapted, updates = {i: ours.adapted(i) for i in ours.adapters}, {}
    for layer, found in links.items():
        shares = []
        for own in sorted(found, key=lambda x: x.their_outputs[0]):
            adapter, inside = adapted[own.part][own.position]
            a, b = (ours.factor(own.part, name)[inside] for name in adapter.names)
            shares.append(own.to_theirs(Update(a, b, adapter.scale), layer.outputs))
        updates[layer] = added(shares)
    return updates, [layer.name for j, layer in layers.items() if base.is_tied_table(j)]


def _lora_options(
    updates: Mapping[Layer, Update], modules: Sequence[str], experts: Sequence[str]
) -> dict[str, Any]:
    sizes = {x.name: (y.rank, _plain(y.alpha)) for x, y in updates.items()}
    [((rank, alpha), _)] = Counter(sizes[name] for name in experts or sizes).most_common(1)
    exactly = {name: f"^{re.escape(name)}" for name in sizes}
    return {
        "target_modules": _targets(list(sizes), modules),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {exactly[name]: x for name, (x, _) in sizes.items() if x != rank},
        "alpha_pattern": {exactly[name]: x for name, (_, x) in sizes.items() if x != alpha},
        "lora_dropout": 0.0,
        "fan_in_fan_out": any(x.output_axis == 1 and not x.is_table for x in updates),
    }


def _targets(names: Sequence[str], modules: Sequence[str]) -> list[str] | str:
    """The shortest end of each name that catches no other module, or else a regular expression.

    A bare number would also catch what has no weights in another `Sequential`.
    """
    others = {end for module in set(modules).difference(names) for end in _ends(module)}
    others |= {end for name in names for end in _ends(name) if end.isdigit()}
    ends = [next((end for end in _ends(name) if end not in others), "") for name in names]
    return sorted(set(ends)) if all(ends) else "|".join(map(re.escape, names))


def _ends(name: str) -> list[str]:
    segments = name.split(".")
    return [".".join(segments[start:]) for start in reversed(range(len(segments)))]


def _plain(alpha: float) -> float:
    return int(alpha) if alpha.is_integer() else alpha


def _tensor(name: str, values: np.ndarray) -> Tensor:
    return Tensor(name, values.shape, values.dtype, lambda: [(whole(values.shape), values)])
