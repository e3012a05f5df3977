"""Fine-tune the last two blocks and the head of an ImageNet ResNet-18 on handwritten digits.

The first run downloads timm/resnet18.a1_in1k (47 MB) from the Hugging Face hub.
"""

import argparse

import digits
import finetuning
import jax
import numpy as np
import optax
from tqdm import tqdm

import unifreeze

SPEC = "train @blocks[-2:], @head"


def count_changed(before, after):
    """How many elements differ in any bit, of how many, in the float32 arrays of two trees."""
    changed = total = 0
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        if getattr(old, "dtype", None) == np.float32:
            changed += np.sum(np.asarray(old).view(np.int32) != np.asarray(new).view(np.int32))
            total += old.size
    return changed, total


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    finetuning.add_options(parser, steps=90)
    args = parser.parse_args(argv)

    data, held_out = digits.load()
    start, run = finetuning.load_model(args.framework, args.size)
    print(f"\n{unifreeze.summary(start, SPEC)}\n", flush=True)

    adamw = optax.adamw(optax.cosine_decay_schedule(2e-3, args.steps))
    tx = unifreeze.optimizer(start, SPEC, adamw)
    step = finetuning.make_step(run, tx, SPEC)
    model, state = start, tx.init(start)
    progress = tqdm(digits.batches(data, args.batch, args.steps), "Fine-tuning", args.steps)
    for batch in progress:
        model, state, loss = step(model, state, batch)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    before, after = (finetuning.accuracy(run, x, held_out) for x in (start, model))
    print(f"Accuracy on {len(held_out[1])} held-out digits: {before:.1%} before, {after:.1%} after")
    for name, spec in [("Trained", SPEC), ("Frozen", "train ** except @blocks[-2:], @head")]:
        changed, total = count_changed(*(unifreeze.partition(x, spec)[0] for x in (start, model)))
        print(f"{name} weights that moved: {changed:,} of {total:,}")
    return start, model


if __name__ == "__main__":
    main()
