"""Fine-tune one model in Haiku, Flax linen, Flax NNX and Equinox from one spec. Needs no network.

A small network learns handwritten digits. Each framework then gets a copy of it, and teaches its
last two blocks and its head to read the digits upside down.
"""

import argparse

import digits
import equinox as eqx
import jax
import numpy as np
import optax
from flax import nnx
from small_models import PIXELS, EquinoxNet, LinenNet, NNXNet, haiku_net
from tqdm import tqdm

import unifreeze

SPEC = "train @blocks[-2:], @head"


def train(apply, params, spec, data, steps, title):
    """The same loop for every framework."""
    tx = unifreeze.optimizer(params, spec, optax.adamw(optax.cosine_decay_schedule(5e-3, steps)))

    def loss_fn(params, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(apply(params, images), labels).mean()

    @jax.jit
    def step(params, state, batch):
        loss, grads = unifreeze.value_and_grad(loss_fn, spec)(params, *batch)
        updates, state = tx.update(grads, state, params)
        return unifreeze.apply_updates(params, updates), state, loss

    state = tx.init(params)
    progress = tqdm(digits.batches(data, 64, steps), f"{title:<11}", steps)
    for batch in progress:
        params, state, loss = step(params, state, batch)
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return params


def empty_models():
    """Each framework's function to run the model, and the shapes of its parameters."""
    key, image = jax.random.key(0), np.zeros((1, PIXELS), np.float32)
    return {
        "Haiku": (haiku_net.apply, jax.eval_shape(haiku_net.init, key, image)),
        "Flax linen": (LinenNet().apply, jax.eval_shape(LinenNet().init, key, image)),
        "Flax NNX": (lambda net, x: net(x), nnx.eval_shape(lambda: NNXNet(nnx.Rngs(0)))),
        "Equinox": (lambda net, x: jax.vmap(net)(x), eqx.filter_eval_shape(EquinoxNet, key)),
    }


def frozen_bytes(params):
    _, frozen = unifreeze.partition(params, SPEC)
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(frozen)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="training steps in each run")
    steps = parser.parse_args(argv).steps

    (images, labels), (held_images, held_labels) = digits.load()
    upright = images.reshape(-1, PIXELS)
    flipped, held_flipped = (x[:, ::-1].reshape(-1, PIXELS) for x in (images, held_images))

    base = LinenNet().init(jax.random.key(0), upright[:1])
    base = train(LinenNet().apply, base, "train **", (upright, labels), steps, "Pretraining")
    print(f"\n{unifreeze.summary(base, SPEC)}\n", flush=True)

    rows, outputs = [], []
    for name, (apply, shapes) in empty_models().items():
        start, _ = unifreeze.transfer(base, shapes)
        tuned = train(apply, start, SPEC, (flipped, labels), steps, name)
        predict = jax.jit(apply)
        logits = [predict(params, held_flipped) for params in (start, tuned)]
        before, after = (digits.accuracy(x, held_labels) for x in logits)
        frozen = "unchanged" if frozen_bytes(tuned) == frozen_bytes(start) else "MOVED"
        rows.append(f"{name:<11} {before:>7.1%} {after:>7.1%}   {frozen}")
        outputs.append(logits[1])

    print(f"\nAccuracy on {len(held_labels)} held-out digits, upside down")
    print(f"{'':<11} {'before':>7} {'after':>7}   frozen weights", *rows, sep="\n")
    difference = np.ptp(outputs, axis=0).max()
    print(f"\nLargest difference between the frameworks' logits: {difference:.1e}")


if __name__ == "__main__":
    main()
