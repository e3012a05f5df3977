"""SmolLM2 in JAX: a step with adapters on all its linear layers, and its loss on a text."""

from functools import partial

import jax
import llama
import loops
import lora_by_hand
import numpy as np
import optax
from from_examples import llama_model
from lora_cases import with_first_factors
from lora_settings import RULE
from recipes import ADAMW
from smollm_jax import step_of

import unifreeze

CONFIG, SPEC = llama.SMOLLM2, f"train @blocks {RULE}"
SHAPES = llama_model.shapes(CONFIG)


def _load(folder, bits):
    empty = unifreeze.partition(SHAPES, SPEC, key=jax.random.key(0), bits=bits)
    return unifreeze.transfer(folder / "model.safetensors", empty, rename=llama_model.RENAME)[0]


def _ours(halves):
    loss = unifreeze.on_parts(partial(llama.loss, CONFIG))
    optimizer = partial(unifreeze.optimizer, SHAPES, SPEC, ADAMW)
    return with_first_factors(loops.Halves(*halves, loss, optimizer))


def step(folder, batch, bits=None):
    return step_of(_ours(_load(folder, bits)), batch)


step_in_8_bits = partial(step, bits=8)


def step_by_hand(folder, batch):
    weights, _ = unifreeze.transfer(folder / "model.safetensors", SHAPES, rename=llama_model.RENAME)
    factors = lora_by_hand.factors_in(_ours(unifreeze.partition(SHAPES, SPEC)).trainable)
    return step_of(lora_by_hand.halves(CONFIG, factors, weights), batch)


def on_text(folder):
    """How 8 bits change the model, before any training.

    The text is the start of "Naming and binding" in Python's language reference, which comes with
    the interpreter.
    """
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    text = " ".join(topics["naming"].split()[:700])
    tokens = np.array([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids])
    logits_of = jax.jit(unifreeze.on_parts(partial(llama_model.logits, CONFIG)))
    wide, narrow = (logits_of(*_load(folder, bits), tokens[:, :-1]) for bits in (None, 8))

    def loss(logits):
        return float(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean())

    return {
        "tokens": tokens.size - 1,
        "float32": loss(wide),
        "8 bits": loss(narrow),
        "same_choice": float((wide.argmax(-1) == narrow.argmax(-1)).mean()),
    }
