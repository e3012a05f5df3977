"""A scanned Llama in plain JAX, and the way a user would split one by hand.

The loss also takes the split model, whose blocks are a list and whose tables are `(old, new)`.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from model import NEW_ROWS, split_stack


@dataclass(frozen=True)
class Config:
    depth: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    theta: float
    tied: bool = True
    remat: bool = False


SMOLLM2 = Config(30, 576, 1536, 9, 3, 49_152, 1e5)
LLAMA_8B = Config(32, 4096, 14_336, 32, 8, 128_256, 5e5, tied=False, remat=True)


def shapes(config, dtype):
    def array(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    width, hidden, kv = config.width, config.hidden, config.width // config.heads * config.kv_heads
    matrices = {"q": (width, width), "k": (width, kv), "v": (width, kv), "o": (width, width)}
    matrices |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    blocks = {name: {"kernel": array(config.depth, *shape)} for name, shape in matrices.items()}
    blocks |= {name: {"scale": array(config.depth, width)} for name in ("norm1", "norm2")}
    names = ["embed"] if config.tied else ["embed", "unembed"]
    tables = {name: {"embedding": array(config.vocabulary, width)} for name in names}
    return {"blocks": blocks, "norm": {"scale": array(width)}, **tables}


def random(config, dtype=np.float32):
    rng = np.random.default_rng(0)

    def draw(path, like):
        noise = rng.standard_normal(like.shape, np.float32) * np.float32(0.02)
        return (noise + (path[-1].key == "scale")).astype(dtype)

    return jax.tree.map_with_path(draw, shapes(config, dtype))


def batch(config, rows, length):
    """Random tokens, among them the last of the vocabulary, and the token after each."""
    tokens = np.random.default_rng(1).integers(config.vocabulary, size=(rows, length + 1))
    tokens[0, 1 : 1 + NEW_ROWS] = np.arange(config.vocabulary - NEW_ROWS, config.vocabulary)
    return tokens[:, :-1].astype(np.int32), tokens[:, 1:].astype(np.int32)


def _norm(layer, x):
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return unit.astype(x.dtype) * layer["scale"]


def _rotate(x, theta):
    _, length, _, width = x.shape
    angles = np.arange(length)[:, None, None] * theta ** -(np.arange(0, width, 2) / width)
    cos, sin = (jnp.asarray(f(angles), x.dtype) for f in (np.cos, np.sin))
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _block(config, place, x, block):
    def dense(name, x):
        return place(x @ block[name]["kernel"])

    h = _norm(block["norm1"], x)
    q, k, v = (dense(n, h).reshape(*x.shape[:2], -1, config.width // config.heads) for n in "qkv")
    q, k = _rotate(q, config.theta), _rotate(k, config.theta)
    x = x + dense("o", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
    h = _norm(block["norm2"], x)
    return x + dense("down", jax.nn.silu(dense("gate", h)) * dense("up", h))


def _look_up(table, tokens):
    if not isinstance(table, tuple):
        return table[tokens]
    old, new = table
    return jnp.where((tokens < len(old))[..., None], old[tokens], new[tokens - len(old)])


def loss(config, params, batch, place=lambda x: x):
    """The mean cross-entropy. `place` gives an activation its sharding."""
    tokens, labels = batch
    block = partial(_block, config, place)
    block = jax.checkpoint(block) if config.remat else block
    x = place(_look_up(params["embed"]["embedding"], tokens))
    for run in params["blocks"] if isinstance(params["blocks"], list) else [params["blocks"]]:
        if run["norm1"]["scale"].ndim == 1:
            x = block(x, run)
        else:
            x = jax.lax.scan(lambda x, layer: (block(x, layer), None), x, run)[0]
    x = _norm(params["norm"], x)
    table = params["embed" if config.tied else "unembed"]["embedding"]
    parts = [place(jnp.einsum("btd,vd->btv", x, rows)) for rows in jax.tree.leaves(table)]
    logits = jnp.concatenate(parts, -1).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def spec(config, blocks, new_rows):
    tables = ["embed"] if config.tied else ["embed", "unembed"]
    rows = [f"{name}.embedding[-{NEW_ROWS}:]" for name in tables if new_rows]
    return "train " + ", ".join([f"blocks[-{blocks}:]"] * bool(blocks) + rows)


def split(params, blocks, new_rows, unroll=False):
    """By hand: `(trained, frozen)`, with what trains in float32."""
    trained, frozen = {}, dict(params)
    if blocks:
        frozen["blocks"], trained["blocks"] = split_stack(params["blocks"], blocks, unroll)
    for name in ("embed", "unembed"):
        if new_rows and name in params:
            table = params[name]["embedding"]
            frozen[name], trained[name] = table[:-NEW_ROWS], table[-NEW_ROWS:]
    return jax.tree.map(lambda x: x.astype(np.float32), trained), frozen


def join(trained, frozen):
    """The two results of `split` as the model that `loss` takes. It copies no frozen array."""
    model, dtype = dict(frozen), frozen["norm"]["scale"].dtype
    for name, part in jax.tree.map(lambda x: x.astype(dtype), trained).items():
        is_table = name != "blocks"
        model[name] = {"embedding": (frozen[name], part)} if is_table else frozen[name] + part
    return model
