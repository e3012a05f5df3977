"""SmolLM2's step in PyTorch, with transformers' model and `requires_grad=False`."""

import os

import torch
from torch.nn import functional
from transformers import LlamaForCausalLM


def frozen(folder, new_rows, batch):
    """A call that takes one step and returns its loss.

    The new rows are a parameter of their own, so that the table gets no gradient and no state.
    """
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    trained = list(model.model.layers[-2:].requires_grad_().parameters())
    table = model.get_input_embeddings().weight
    new = torch.nn.Parameter(table[1000 : 1000 + new_rows].clone())
    trained += [new] if new_rows else []
    optimizer = torch.optim.AdamW(trained, lr=1e-4, weight_decay=1e-4, fused=True)
    tokens, labels = map(torch.from_numpy, batch)

    def logits():
        if not new_rows:
            return model(tokens, use_cache=False).logits
        is_new = tokens >= len(table)
        x = table[tokens.clamp(max=len(table) - 1)]
        x = torch.where(is_new[..., None], new[(tokens - len(table)).clamp(min=0)], x)
        x = model.model(inputs_embeds=x, use_cache=False).last_hidden_state
        return torch.cat([functional.linear(x, table), functional.linear(x, new)], -1)

    def step():
        loss = functional.cross_entropy(logits().flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
