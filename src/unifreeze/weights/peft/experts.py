"""What PEFT can do with a mixture of experts that transformers fuses and renames as it loads."""

import re
from collections.abc import Iterable, Sequence

from unifreeze.spec.peft_config import PeftConfig
from unifreeze.weights.peft.base import refuse

_EXPERT = re.compile(r"(.*\.)experts\.\d+\.")
_FUSED = ({"w1", "w3"}, {"gate_proj", "up_proj"})


def in_mixtures(names: Iterable[str], checkpoint: Sequence[str]) -> list[str]:
    """Those of `names` that are beside or in the numbered experts of the checkpoint."""
    mixtures = tuple({found[1] for found in map(_EXPERT.match, checkpoint) if found})
    return [name for name in names if f"{name}.".startswith(mixtures)]


def check_mixtures(config: PeftConfig, adapted: Sequence[str], saved: Sequence[str]) -> None:
    """PEFT follows these layers only by their last names, and with its default rank and alpha."""
    if saved:
        refuse(f"'{saved[0]}' trains whole, and PEFT would not find it among the fused experts.")
    last_names = {name.rpartition(".")[2] for name in adapted}
    if (
        any(config.lora(name)[:2] != (config["r"], config["lora_alpha"]) for name in adapted)
        or not last_names <= set(config["target_modules"])
        or any(len(last_names & pair) == 1 for pair in _FUSED)
    ):
        refuse(
            "transformers fuses experts as it loads them, and PEFT follows it only if all the "
            "experts of all layers have adapters of one rank and alpha, with the gate and the up "
            "projection both or neither. That goes for routers too."
        )
