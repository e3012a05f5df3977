"""SmolLM2's step in JAX. Each function gives a call that takes one step and returns its loss."""

from functools import partial

import jax
import llama
import loops
import numpy as np
from measure import Compiled
from safetensors.numpy import load_file

CONFIG = llama.SMOLLM2
LOSS = partial(llama.loss, CONFIG)


def _load(folder, new_rows):
    """Float32 weights. The new rows start as copies of those from 1,000 on."""
    saved = {k: v.astype(np.float32) for k, v in load_file(folder / "model.safetensors").items()}

    def stack(name):
        return np.stack([saved[f"model.layers.{i}.{name}.weight"].T for i in range(CONFIG.depth)])

    attention = {name: {"kernel": stack(f"self_attn.{name}_proj")} for name in "qkvo"}
    mlp = {name: {"kernel": stack(f"mlp.{name}_proj")} for name in ("gate", "up", "down")}
    blocks = {"attention": attention, "mlp": mlp}
    blocks["norm1"] = {"scale": stack("input_layernorm")}
    blocks["norm2"] = {"scale": stack("post_attention_layernorm")}
    table = saved["model.embed_tokens.weight"]
    embed = {"embedding": np.concatenate([table, table[1000 : 1000 + new_rows]])}
    return {"embed": embed, "blocks": blocks, "norm": {"scale": saved["model.norm.weight"]}}


def step_of(halves, batch):
    step = Compiled(loops.plain(halves, batch))
    step.compile()
    return lambda: float(jax.block_until_ready((step(), step.params))[0])


def ours(folder, new_rows, batch):
    return step_of(
        loops.ours(LOSS, _load(folder, new_rows), llama.spec(CONFIG, 2, new_rows)), batch
    )


def by_hand(folder, new_rows, batch):
    halves = llama.split(_load(folder, new_rows), 2, new_rows, unroll=True)
    return step_of(loops.by_hand(LOSS, halves, llama.join), batch)
