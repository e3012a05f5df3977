"""Teach SmolLM2-135M to answer in JSON with LoRA, and write an adapter that PEFT loads.

The first run downloads HuggingFaceTB/SmolLM2-135M (270 MB) from the Hugging Face hub.
"""

import argparse
import functools
import random

import jax
import llama_model
import numpy as np
import optax
import trips
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import trange

import unifreeze

MODEL = "HuggingFaceTB/SmolLM2-135M"
SPEC = "train @blocks lora 8 alpha 16"
BATCH, LENGTH = 6, 36
END = 0  # The token that ends a text. It also pads.

logits = functools.partial(llama_model.logits, llama_model.SMOLLM2)


def encode(tokenizer, examples):
    """Padded tokens, and which of them belong to an answer."""
    tokens = np.full((len(examples), LENGTH), END)
    is_answer = np.zeros(tokens.shape, bool)
    for row, (prompt, answer) in enumerate(examples):
        asked = tokenizer.encode(prompt).ids
        whole = [*asked, *tokenizer.encode(answer).ids, END]
        tokens[row, : len(whole)] = whole
        is_answer[row, len(asked) : len(whole)] = True
    return tokens, is_answer


@jax.jit
@unifreeze.on_parts
def loss(params, tokens, is_answer):
    scores = logits(params, tokens[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:])
    return losses.mean(where=is_answer[:, 1:])


@jax.jit
@unifreeze.on_parts
def likeliest(params, tokens):
    return logits(params, tokens).argmax(-1)


def complete(trainable, frozen, tokenizer, prompt):
    tokens = tokenizer.encode(prompt).ids
    start = len(tokens)
    while len(tokens) < LENGTH and tokens[-1] != END:
        padded = np.array([tokens + [END] * (LENGTH - len(tokens))])
        tokens.append(int(likeliest(trainable, frozen, padded)[0, len(tokens) - 1]))
    return tokenizer.decode(tokens[start:])


def show(when, trainable, frozen, tokenizer):
    held_out = loss(trainable, frozen, *encode(tokenizer, trips.HELD_OUT[:16]))
    prompt, _ = trips.HELD_OUT[0]
    answer = complete(trainable, frozen, tokenizer, prompt)
    print(f"\n{when}: held-out loss {held_out:.3f}\n  {prompt}  {answer!r}\n", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--bits", type=int, choices=[8], help="keep frozen matrices in 8 bits")
    parser.add_argument("--out", default="smollm2-adapter", help="the folder for the adapter")
    args = parser.parse_args(argv)

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    weights = hf_hub_download(MODEL, "model.safetensors")
    shapes = llama_model.shapes(llama_model.SMOLLM2)
    empty = unifreeze.partition(shapes, SPEC, key=jax.random.key(0), bits=args.bits)
    (trainable, frozen), _ = unifreeze.transfer(weights, empty, rename=llama_model.RENAME)
    print(unifreeze.summary((trainable, frozen), SPEC))
    show("Before", trainable, frozen, tokenizer)

    adamw = optax.adamw(optax.cosine_decay_schedule(1e-3, args.steps))
    tx = unifreeze.optimizer(shapes, SPEC, adamw)

    @jax.jit
    def step(trainable, state, frozen, batch):
        value, grads = jax.value_and_grad(loss)(trainable, frozen, *batch)
        updates, state = tx.update(grads, state, trainable)
        return optax.apply_updates(trainable, updates), state, value

    state, progress = tx.init(trainable), trange(args.steps, desc="Fine-tuning")
    for i in progress:
        examples = random.Random(i).sample(trips.TRAINING, BATCH)
        trainable, state, value = step(trainable, state, frozen, encode(tokenizer, examples))
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    show("After", trainable, frozen, tokenizer)

    unifreeze.export_peft(args.out, (trainable, frozen), weights, rename=llama_model.RENAME)
    print(f"Wrote {args.out}, for peft.PeftModel.from_pretrained(model, {args.out!r})")
    return trainable, frozen


if __name__ == "__main__":
    main()
