"""A Llama in plain JAX, whose layers are stacked for `scan`. It knows nothing of adapters."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Config:
    depth: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    theta: float


SMOLLM2 = Config(
    depth=30, width=576, hidden=1536, heads=9, kv_heads=3, vocabulary=49_152, theta=1e5
)

# From the names in transformers' files to those here.
RENAME = {
    "model.embed_tokens": "embed",
    "model.layers.*.input_layernorm": "blocks.*.norm1",
    "model.layers.*.self_attn.*_proj": "blocks.*.attention.*",
    "model.layers.*.post_attention_layernorm": "blocks.*.norm2",
    "model.layers.*.mlp.*_proj": "blocks.*.mlp.*",
    "model.norm": "norm",
}


def shapes(config, dtype=jnp.float32):
    """The parameters, without values."""

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    def kernels(**sizes):
        return {name: {"kernel": array(config.depth, *size)} for name, size in sizes.items()}

    width, hidden, kv = config.width, config.hidden, config.width // config.heads * config.kv_heads
    blocks = {
        "norm1": {"scale": array(config.depth, width)},
        "attention": kernels(q=(width, width), k=(width, kv), v=(width, kv), o=(width, width)),
        "norm2": {"scale": array(config.depth, width)},
        "mlp": kernels(gate=(width, hidden), up=(width, hidden), down=(hidden, width)),
    }
    embed = {"embedding": array(config.vocabulary, width)}
    return {"embed": embed, "blocks": blocks, "norm": {"scale": array(width)}}


def linear(layer, x):
    return x @ layer["kernel"]


def norm(layer, x):
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return unit.astype(x.dtype) * layer["scale"]


def rotate(x, theta):
    _, length, _, width = x.shape
    angles = np.arange(length)[:, None, None] * theta ** -(np.arange(0, width, 2) / width)
    cos, sin = (jnp.asarray(f(angles), x.dtype) for f in (np.cos, np.sin))
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attend(config, q, k, v):
    by_head = (*q.shape[:2], -1, config.width // config.heads)
    queries, keys = (rotate(x.reshape(by_head), config.theta) for x in (q, k))
    mixed = jax.nn.dot_product_attention(queries, keys, v.reshape(by_head), is_causal=True)
    return mixed.reshape(q.shape)


def block(config, layer, x, linear=linear):
    attention, mlp = layer["attention"], layer["mlp"]
    h = norm(layer["norm1"], x)
    x = x + linear(attention["o"], attend(config, *(linear(attention[n], h) for n in "qkv")))
    h = norm(layer["norm2"], x)
    return x + linear(mlp["down"], jax.nn.silu(linear(mlp["gate"], h)) * linear(mlp["up"], h))


def logits(config, params, tokens):
    """For each of the (rows, length) `tokens`, a score for every token that could follow it."""
    table = params["embed"]["embedding"]
    x, _ = jax.lax.scan(
        lambda x, one: (block(config, one, x), None), table[tokens], params["blocks"]
    )
    return jnp.einsum("btd,vd->btv", norm(params["norm"], x), table)
