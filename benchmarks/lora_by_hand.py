"""LoRA as a user would write it into the Llama."""

import jax.numpy as jnp
import llama
import loops
import optax
from from_examples import llama_model
from lora_settings import ALPHA, RANK

SCALE = ALPHA / RANK


def _linear(layer, x):
    y = x @ layer["kernel"]
    return y + SCALE * (x @ layer["lora_a"]) @ layer["lora_b"] if "lora_a" in layer else y


def _loss(config, params, batch):
    (tokens, labels), table = batch, params["embed"]
    x = table["embedding"][tokens]
    if "lora_a" in table:
        x += SCALE * table["lora_a"][tokens] @ table["lora_b"]
    x = llama_model.norm(params["norm"], llama.through_blocks(config, params["blocks"], x, _linear))
    logits = jnp.einsum("btd,vd->btv", x, table["embedding"])
    if "lora_a" in table:
        logits += SCALE * (x @ table["lora_b"].T) @ table["lora_a"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def factors_in(trainable):
    """unifreeze's trainable half, with each pair of factors in the place of its matrix's layer."""
    if isinstance(trainable, list):
        return [factors_in(layer) for layer in trainable]
    if trainable is None:
        return {}
    if matrix := trainable.get("kernel") or trainable.get("embedding"):
        return matrix
    return {name: found for name, part in trainable.items() if (found := factors_in(part))}


def _join(factors, weights):
    if isinstance(factors, list):
        return list(map(_join, factors, weights))
    if "lora_a" in factors:
        return weights | factors
    return weights | {name: _join(part, weights[name]) for name, part in factors.items()}


def halves(config, factors, weights):
    return loops.by_hand(lambda *args: _loss(config, *args), (factors, weights), _join)
