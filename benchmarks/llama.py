"""The examples' Llama with random weights, and the way a user would split one by hand.

The loss also takes the split model, whose blocks are a list and whose tables are `(old, new)`.
"""

from dataclasses import asdict, dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from from_examples import llama_model
from model import NEW_ROWS, split_stack


@dataclass(frozen=True)
class Config(llama_model.Config):
    tied: bool = True
    remat: bool = False


SMOLLM2 = Config(**asdict(llama_model.SMOLLM2))
LLAMA_8B = Config(32, 4096, 14_336, 32, 8, 128_256, 5e5, tied=False, remat=True)


def shapes(config, dtype):
    params = llama_model.shapes(config, dtype)
    return params if config.tied else params | {"unembed": dict(params["embed"])}


def drawn(shapes):
    rng = np.random.default_rng(0)

    def draw(path, like):
        noise = rng.standard_normal(like.shape, np.float32) * np.float32(0.02)
        return (noise + (path[-1].key == "scale")).astype(like.dtype)

    return jax.tree.map_with_path(draw, shapes)


def random(config, dtype=np.float32):
    return drawn(shapes(config, dtype))


def batch(config, rows, length):
    """Random tokens, among them the last of the vocabulary, and the token after each."""
    tokens = np.random.default_rng(1).integers(config.vocabulary, size=(rows, length + 1))
    tokens[0, 1 : 1 + NEW_ROWS] = np.arange(config.vocabulary - NEW_ROWS, config.vocabulary)
    return tokens[:, :-1].astype(np.int32), tokens[:, 1:].astype(np.int32)


def through_blocks(config, blocks, x, linear):
    """`blocks` is a stack, or a list of stacks and single layers."""
    block = partial(llama_model.block, config, linear=linear)
    block = jax.checkpoint(block) if config.remat else block
    for run in blocks if isinstance(blocks, list) else [blocks]:
        if run["norm1"]["scale"].ndim == 1:
            x = block(run, x)
        else:
            x = jax.lax.scan(lambda x, layer: (block(layer, x), None), x, run)[0]
    return x


def _look_up(table, tokens):
    if not isinstance(table, tuple):
        return table[tokens]
    old, new = table
    return jnp.where((tokens < len(old))[..., None], old[tokens], new[tokens - len(old)])


def loss(config, params, batch, place=lambda x: x):
    """The mean cross-entropy. `place` gives an activation its sharding."""
    tokens, labels = batch
    x = place(_look_up(params["embed"]["embedding"], tokens))
    x = through_blocks(config, params["blocks"], x, lambda layer, x: place(x @ layer["kernel"]))
    x = llama_model.norm(params["norm"], x)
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
