"""SmolLM2's step in PyTorch, with PEFT's adapters on all its linear layers."""

import os

import peft
import torch
from lora_settings import ALPHA, RANK, factor
from torch.nn import functional
from transformers import LlamaForCausalLM


def _set_first_factors(layers):
    for ours, theirs in [("attention", "self_attn"), ("mlp", "mlp")]:
        for name, _ in getattr(layers[0], theirs).named_children():
            if not name.endswith("_proj"):
                continue
            linears = [layer.get_submodule(f"{theirs}.{name}") for layer in layers]
            for side in "AB":
                weights = [getattr(one, f"lora_{side}")["default"].weight for one in linears]
                path = f"blocks.{ours}.{name.removesuffix('_proj')}.kernel.lora_{side.lower()}"
                stack = factor(path, (len(weights), *weights[0].T.shape))
                for weight, values in zip(weights, stack, strict=True):
                    weight.data.copy_(torch.from_numpy(values.T))


def step(folder, batch):
    """A call that takes one step and returns its loss."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    base = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    model = peft.get_peft_model(base, config)
    _set_first_factors(base.model.layers)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, weight_decay=1e-4, fused=True)
    tokens, labels = map(torch.from_numpy, batch)

    def call():
        logits = model(tokens, use_cache=False).logits
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return call
