"""Fine-tune StyleGAN2 with its first blocks frozen: one line for each network (Flax linen).

`freeze_g = n` freezes the mapping networks and the generator's first n blocks. `freeze_d = n`
freezes the n discriminator blocks with the highest numbers, which see the image first. Zero
freezes nothing, and a number past the end is an error. The networks here are toys with the real
ones' names.
"""

import argparse
import logging

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.core import freeze

import unifreeze

BLOCKS, WIDTH = 12, 8
log = logging.getLogger("stylegan2")


def generator_spec(n):
    return f"freeze mapping*, synthesis.SynthesisBlock[:{n}]" if n else ""


def discriminator_spec(n):
    return f"freeze DiscriminatorBlock[-{n}:]"


class SynthesisBlock(nn.Module):
    @nn.compact
    def __call__(self, x, style):
        return x + 0.1 * nn.leaky_relu(nn.Dense(WIDTH)(x * style))


class Synthesis(nn.Module):
    @nn.compact
    def __call__(self, style):
        x = self.param("const", nn.initializers.ones, (WIDTH,))
        for _ in range(BLOCKS):
            x = SynthesisBlock()(x, style)
        return x


class Generator(nn.Module):
    @nn.compact
    def __call__(self, noise):
        style = nn.Dense(WIDTH, name="mapping_out")(nn.tanh(nn.Dense(WIDTH, name="mapping")(noise)))
        return Synthesis(name="synthesis")(style)


class DiscriminatorBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + 0.1 * nn.leaky_relu(nn.Dense(WIDTH)(x))


class Discriminator(nn.Module):
    @nn.compact
    def __call__(self, x):
        for i in reversed(range(BLOCKS)):
            x = DiscriminatorBlock(name=f"DiscriminatorBlock_{i}")(x)
        return nn.Dense(WIDTH, name="score")(x).mean(-1)


def generator_loss(g, d, noise):
    return nn.softplus(-Discriminator().apply(d, Generator().apply(g, noise))).mean()


def discriminator_loss(d, g, noise, real):
    fake_score = Discriminator().apply(d, Generator().apply(g, noise))
    return (nn.softplus(fake_score) + nn.softplus(-Discriminator().apply(d, real))).mean()


def make_networks():
    key, x = jax.random.key(0), np.zeros((1, WIDTH), np.float32)
    return freeze(Generator().init(key, x)), freeze(Discriminator().init(key, x))


def make_trainer(name, params, spec, loss_fn):
    """One network's training step, and its first optimizer state."""
    summary = unifreeze.summary(params, spec)
    log.info("%s: %d parameters train, %d are frozen", name, summary.trainable, summary.frozen)
    tx = unifreeze.optimizer(params, spec, optax.adam(2e-3, b1=0, b2=0.99))

    @jax.jit
    def step(params, state, *others):
        grads = unifreeze.grad(loss_fn, spec)(params, *others)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step, tx.init(params)


def fine_tune(g, d, freeze_g, freeze_d, steps=20):
    g_step, g_state = make_trainer("generator", g, generator_spec(freeze_g), generator_loss)
    d_step, d_state = make_trainer(
        "discriminator", d, discriminator_spec(freeze_d), discriminator_loss
    )
    for noise, real in np.random.default_rng(0).standard_normal((steps, 2, 16, WIDTH), np.float32):
        d, d_state = d_step(d, d_state, g, noise, real)
        g, g_state = g_step(g, g_state, d, noise)
    return g, d


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--freeze-g", type=int, default=2)
    parser.add_argument("--freeze-d", type=int, default=3)
    args = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    return fine_tune(*make_networks(), args.freeze_g, args.freeze_d)


if __name__ == "__main__":
    main()
