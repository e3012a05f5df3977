"""The warning for checkpoints whose names are not those that a PyTorch tool would see."""

import re
from collections.abc import Sequence

from unifreeze.errors import warn
from unifreeze.importers.names import Named
from unifreeze.view.view import View

# Signs of the layouts that transformers 5 converts as it loads them, each with what it does.
_SIGNS = {
    r"^(?:language_model|vision_tower|vision_model|visual|audio_tower|multi_modal_projector)\.": (
        "moves the parts of a multimodal model, mostly under 'model.'"
    ),
    r"\.experts\.[0-9]+\.": "joins numbered experts into one array",
    r"\.block_sparse_moe\.": "renames the layers of a mixture of experts",
    r"\.attention\.attention\.": "renames the layers of a vision transformer",
    r"^embed_out\.|LayerNorm\.(?:gamma|beta)$": "renames some layers of older models",
}
_ADVICE = "For the tool's own result, pass the loaded module to Spec.from_dialect."


def renaming_hint(view: View) -> str:
    """For a pattern that matches nothing: a sentence with a space before it, or nothing."""
    if not _is_torch_checkpoint(view):
        return ""
    return f" transformers 5 also renames many checkpoints as it loads them. {_ADVICE}"


def warn_if_renamed(tool: str, view: View, names: Sequence[Named]) -> None:
    """Warn if `names` come from a checkpoint, and show that its module will have others."""
    for sign, change in _SIGNS.items() if _is_torch_checkpoint(view) else ():
        if found := next((x.name for x in names if re.search(sign, x.name)), None):
            return warn(
                f"{tool} reads the names of the loaded module, and these are a checkpoint's, such "
                f"as {found!r}. As it loads one, transformers 5 {change}. So this spec may train "
                f"other parameters than {tool} does. {_ADVICE}"
            )


def _is_torch_checkpoint(view: View) -> bool:
    """Whether it has PyTorch's names, and neither a module's layers nor its `nn.Parameter`s."""
    named = [leaf for leaf in view.leaves if leaf.backend == "torch" and leaf.can_train]
    return bool(named) and not any(leaf.info.trains for leaf in named)
