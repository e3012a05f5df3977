"""The models that are measured: a transformer classifier, and a large embedding table."""

from dataclasses import dataclass
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

DEPTH, VOCABULARY, CLASSES, BATCH, HEAD_WIDTH, NEW_ROWS = 12, 2000, 10, (8, 64), 64, 16


@dataclass(frozen=True)
class Size:
    width: int
    rows: int
    """Of the large embedding table, which is 256 wide."""


SIZES = {"1x": Size(256, 57_545), "10x": Size(832, 575_450)}


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32) * np.float32(0.02)


def _linear(rng, inputs, outputs):
    return {"kernel": _normal(rng, inputs, outputs), "bias": np.zeros(outputs, np.float32)}


def _norm(width):
    return {"scale": np.ones(width, np.float32), "bias": np.zeros(width, np.float32)}


def transformer(size, stacked=False):
    """NumPy parameters, the same numbers whether the blocks are listed or stacked."""
    rng, width = np.random.default_rng(0), size.width
    blocks = [
        {
            "norm1": _norm(width),
            "qkv": _linear(rng, width, 3 * width),
            "out": _linear(rng, width, width),
            "norm2": _norm(width),
            "up": _linear(rng, width, 4 * width),
            "down": _linear(rng, 4 * width, width),
        }
        for _ in range(DEPTH)
    ]
    return {
        "embed": {"embedding": _normal(rng, VOCABULARY, width)},
        "blocks": jax.tree.map(lambda *layers: np.stack(layers), *blocks) if stacked else blocks,
        "head": _linear(rng, width, CLASSES),
    }


def table(size):
    """A model with no blocks, so that the table is what costs."""
    rng = np.random.default_rng(0)
    embed = {"embedding": _normal(rng, size.rows, 256)}
    return {"embed": embed, "head": _linear(rng, 256, CLASSES)}


def batch(vocabulary=VOCABULARY):
    rng = np.random.default_rng(1)
    tokens = rng.integers(vocabulary, size=BATCH, dtype=np.int32)
    tokens[:, :2] = np.arange(vocabulary - NEW_ROWS, vocabulary).reshape(-1, 2)
    return tokens, rng.integers(CLASSES, size=BATCH[0], dtype=np.int32)


def split_stack(blocks, last, unroll):
    """Two lists for `_run`: the frozen stack, and the last layers as a stack or one by one."""
    parts = range(-last, 0) if unroll else [np.s_[-last:]]
    frozen, *trained = (jax.tree.map(itemgetter(part), blocks) for part in [np.s_[:-last], *parts])
    return [frozen], trained


def split(params, unroll=False):
    """By hand: the last two blocks and the head, and the rest. A stack no longer fits its file."""
    blocks = params["blocks"]
    listed = isinstance(blocks, list)
    first, last = (blocks[:-2], blocks[-2:]) if listed else split_stack(blocks, 2, unroll)
    return {"blocks": last, "head": params["head"]}, {"embed": params["embed"], "blocks": first}


def join(trained, frozen):
    return frozen | trained | {"blocks": frozen["blocks"] + trained["blocks"]}


def _dense(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def _layer_norm(layer, x):
    return jax.nn.standardize(x) * layer["scale"] + layer["bias"]


def _block(x, block):
    qkv = _dense(block["qkv"], _layer_norm(block["norm1"], x))
    q, k, v = (part.reshape(*x.shape[:2], -1, HEAD_WIDTH) for part in jnp.split(qkv, 3, -1))
    attention = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / HEAD_WIDTH**0.5)
    x = x + _dense(block["out"], jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape))
    hidden = jax.nn.gelu(_dense(block["up"], _layer_norm(block["norm2"], x)))
    return x + _dense(block["down"], hidden)


def _run(blocks, x):
    """`blocks` is one block, a stack of them, or a list of either."""
    if isinstance(blocks, list):
        for part in blocks:
            x = _run(part, x)
        return x
    if blocks["up"]["bias"].ndim == 1:
        return _block(x, blocks)
    return jax.lax.scan(lambda x, block: (_block(x, block), None), x, blocks)[0]


def loss(params, batch):
    tokens, labels = batch
    x = _run(params.get("blocks", []), jnp.take(params["embed"]["embedding"], tokens, axis=0))
    log_probabilities = jax.nn.log_softmax(_dense(params["head"], x.mean(1)))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()
