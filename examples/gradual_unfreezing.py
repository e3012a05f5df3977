"""Unfreeze an ImageNet ResNet-18 in stages, with lower rates for earlier blocks, and plot the run.

One optimizer serves the whole run: what already trains keeps its moments, and what joins starts
with fresh ones. The first run downloads timm/resnet18.a1_in1k (47 MB) from the Hugging Face hub.
"""

import argparse

import digits
import finetuning
import optax
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from tqdm import tqdm

import unifreeze

# The last rule that matches wins, so the last block keeps its earlier start.
SPEC = """
train @head
train @blocks[-4:] lr 0.05 decay 0.7 from {second}
train @blocks[-1] lr 0.05 from {first}
"""


def plot(losses, shares, stages, path):
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.plot(losses)
    top.set(ylabel="Training loss", title="Gradual unfreezing of ResNet-18 on handwritten digits")
    bottom.fill_between(range(len(shares) + 1), [*shares, shares[-1]], step="post", alpha=0.4)
    bottom.set(xlabel="Step", ylabel="Share trained", xlim=(0, len(shares)), ylim=(0, 1.25))
    bottom.set_yticks([0, 0.5, 1])
    bottom.yaxis.set_major_formatter(PercentFormatter(1))
    top.set_ylim(bottom=0)
    for start, name in stages.items():
        top.axvline(start, color="grey", linestyle=":")
        label = f"{name}: {shares[start]:.2%}"
        bottom.annotate(label, (start, shares[start]), (4, 4), textcoords="offset points")
    figure.savefig(path, dpi=120)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    finetuning.add_options(parser, steps=90)
    parser.add_argument("--plot", default="gradual-unfreezing.png", help="where to save the plot")
    args = parser.parse_args(argv)
    if args.steps < 3:
        parser.error("three stages need --steps 3 or more")

    first, second = args.steps // 3, 2 * args.steps // 3
    stages = {0: "head", first: "+ last block", second: "+ 3 more blocks"}
    spec = unifreeze.Spec.parse(SPEC.format(first=first, second=second))

    data, held_out = digits.load()
    start, run = finetuning.load_model(args.framework, args.size)
    print(f"\n{unifreeze.summary(start, spec)}\n", flush=True)

    tx = unifreeze.optimizer(start, spec, optax.adamw(5e-3))
    model, state, losses, shares = start, tx.init(start), [], []
    progress = tqdm(digits.batches(data, args.batch, args.steps), "Fine-tuning", args.steps)
    for i, batch in enumerate(progress):
        if i in stages:
            # The optimizer needs no help. This lets the gradient skip what is still frozen.
            # BatchNorm keeps ImageNet's statistics throughout: switching a block to the batch's
            # as it joins would change what the later layers see, and the loss would jump.
            step = finetuning.make_step(run, tx, spec.at(i), batch_statistics=False)
            now = unifreeze.summary(model, spec.at(i))
        model, state, loss = step(model, state, batch)
        losses.append(float(loss))
        shares.append(now.trainable / (now.trainable + now.frozen))
        progress.set_postfix(loss=f"{loss:.3f}", trained=f"{shares[-1]:.2%}", refresh=False)

    accuracy = finetuning.accuracy(run, model, held_out)
    print(f"Accuracy on {len(held_out[1])} held-out digits: {accuracy:.1%}")
    plot(losses, shares, stages, args.plot)
    print(f"Saved the plot to {args.plot}")
    return start, model, losses, shares


if __name__ == "__main__":
    main()
