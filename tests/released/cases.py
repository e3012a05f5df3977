"""What was stored in `fixtures/`. Release 0.1 (commit 479151c) wrote each file from these.

The tests make the same things with today's code and compare. Never change a case, and never write
a fixture again.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import unifreeze

SPEC_TEXT = """
@top = head, re"ste.*"
stacked blocks axis 0
train @top, {blocks}[-2:].w[::2, -1] except "head".b lr 0.5
train @blocks[:2].**.b*, missing? as slow decay 0.8 from 2
"""
SPEC_DICT = {"stem": "frozen", "*.w": "slow"}
SLICED = "train head, @blocks[-2:], stem.w[0], stem.w[:, 1]"
STATES = {
    "plain": "train head",
    "staged": "train head; train stem from 1; train blocks from 3",
    "sliced": SLICED,
}


def noise(shapes, seed):
    rng = np.random.default_rng(seed)
    return {
        layer: {name: rng.normal(size=shape).astype(np.float32) for name, shape in arrays.items()}
        for layer, arrays in shapes.items()
    }


def params(seed=0):
    blocks = {"w": (4, 3, 3), "b": (4, 3)}
    return noise({"stem": {"w": (2, 3)}, "blocks": blocks, "head": {"w": (3, 2), "b": (2,)}}, seed)


def train(spec, steps, saved=None):
    """`(params, optimizer state)` after the steps in the range `steps`."""
    tx = unifreeze.optimizer(params(), spec, optax.adamw(0.1))
    model, state = saved or (params(), tx.init(params()))
    for step in steps:
        updates, state = tx.update(params(step + 1), state, model)
        model = unifreeze.apply_updates(model, updates)
    return jax.device_get((model, state))


def loss(model, x):
    hidden = jnp.tanh(x @ model["stem"]["w"])
    return jnp.sum(hidden @ model["head"]["w"])


BATCH = np.arange(10, dtype=np.float32).reshape(5, 2) / 10

# A transposed convolution from 3 to 2 channels, and a head, as each framework stores them.
DECODERS = {
    "haiku": {"deconv": {"w": (4, 4, 2, 3)}, "head": {"w": (2, 5)}},
    "linen": {"deconv": {"kernel": (4, 4, 3, 2)}, "head": {"kernel": (2, 5)}},
    "torch": {"deconv": {"weight": (3, 2, 4, 4), "bias": (2,)}, "head": {"weight": (5, 2)}},
    "equinox": {"deconv": {"weight": (2, 3, 4, 4), "bias": (2, 1, 1)}, "head": {"weight": (5, 2)}},
}
DECODER_SPEC = "train head, deconv.weight[:1]"


def decoder(framework):
    return noise(DECODERS[framework], 0)
