import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from zoo import layout
from zoo import reference as ref


class Attention(eqx.Module):
    query: eqx.nn.Linear
    key: eqx.nn.Linear
    value: eqx.nn.Linear
    out: eqx.nn.Linear

    def __init__(self, key):
        self.query = eqx.nn.Linear(ref.WIDTH, ref.WIDTH, key=key)
        self.key = eqx.nn.Linear(ref.WIDTH, ref.WIDTH, use_bias=False, key=key)
        self.value = eqx.nn.Linear(ref.WIDTH, ref.WIDTH, key=key)
        self.out = eqx.nn.Linear(ref.WIDTH, ref.WIDTH, key=key)

    def __call__(self, x):
        projected = (jax.vmap(layer)(x) for layer in (self.query, self.key, self.value))
        return jax.vmap(self.out)(ref.attend(*projected))


class FeedForward(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key):
        self.up = eqx.nn.Linear(ref.WIDTH, ref.HIDDEN, key=key)
        self.down = eqx.nn.Linear(ref.HIDDEN, ref.WIDTH, key=key)

    def __call__(self, x):
        return self.down(jax.nn.gelu(self.up(x)))


class DenseBlock(eqx.Module):
    linear: eqx.nn.Linear

    def __init__(self, key):
        self.linear = eqx.nn.Linear(ref.WIDTH, ref.WIDTH, key=key)

    def __call__(self, x):
        return x + jnp.tanh(self.linear(x))


class ConvBlock(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm

    def __init__(self, key):
        self.conv = eqx.nn.Conv2d(ref.WIDTH, ref.WIDTH, 3, padding=1, use_bias=False, key=key)
        self.norm = eqx.nn.BatchNorm(
            ref.WIDTH, "batch", eps=ref.EPSILON, momentum=ref.MOMENTUM, mode="batch"
        )

    def __call__(self, x, state):
        y, state = self.norm(self.conv(x), state)
        return x + jnp.tanh(y), state


class AttentionBlock(eqx.Module):
    norm1: eqx.nn.LayerNorm
    attn: Attention
    norm2: eqx.nn.LayerNorm
    mlp: FeedForward

    def __init__(self, key):
        self.norm1 = eqx.nn.LayerNorm(ref.WIDTH, eps=ref.EPSILON)
        self.attn = Attention(key)
        self.norm2 = eqx.nn.LayerNorm(ref.WIDTH, eps=ref.EPSILON)
        self.mlp = FeedForward(key)

    def __call__(self, x):
        x = x + self.attn(jax.vmap(self.norm1)(x))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm2)(x))


def make_blocks(block, stacked, key):
    keys = jax.random.split(key, ref.DEPTH)
    return eqx.filter_vmap(block)(keys) if stacked else [block(key) for key in keys]


def run_blocks(blocks, x):
    if not isinstance(blocks, list):
        arrays, static = eqx.partition(blocks, eqx.is_array)
        return jax.lax.scan(lambda x, block: (eqx.combine(block, static)(x), None), x, arrays)[0]
    for block in blocks:
        x = block(x)
    return x


class MLP(eqx.Module):
    stem: eqx.nn.Linear
    blocks: list[DenseBlock] | DenseBlock
    head: eqx.nn.Linear

    def __init__(self, stacked, key):
        self.stem = eqx.nn.Linear(ref.FEATURES, ref.WIDTH, key=key)
        self.blocks = make_blocks(DenseBlock, stacked, key)
        self.head = eqx.nn.Linear(ref.WIDTH, ref.CLASSES, key=key)

    def __call__(self, x):
        return self.head(run_blocks(self.blocks, self.stem(x)))


class ConvNet(eqx.Module):
    stem: eqx.nn.Conv2d
    blocks: list[ConvBlock]
    head: eqx.nn.Linear

    def __init__(self, stacked, key):
        self.stem = eqx.nn.Conv2d(ref.CHANNELS, ref.WIDTH, 3, padding=1, key=key)
        self.blocks = make_blocks(ConvBlock, stacked, key)
        self.head = eqx.nn.Linear(ref.WIDTH, ref.CLASSES, key=key)

    def __call__(self, x, state):
        x = self.stem(x.transpose(2, 0, 1))
        for block in self.blocks:
            x, state = block(x, state)
        return self.head(x.mean((1, 2))), state


class Transformer(eqx.Module):
    embed: eqx.nn.Embedding
    blocks: list[AttentionBlock] | AttentionBlock
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, stacked, key):
        self.embed = eqx.nn.Embedding(ref.VOCABULARY, ref.WIDTH, key=key)
        self.blocks = make_blocks(AttentionBlock, stacked, key)
        self.norm = eqx.nn.LayerNorm(ref.WIDTH, eps=ref.EPSILON)
        self.head = eqx.nn.Linear(ref.WIDTH, ref.CLASSES, key=key)

    def __call__(self, tokens):
        x = run_blocks(self.blocks, jax.vmap(self.embed)(tokens))
        return self.head(jax.vmap(self.norm)(x).mean(0))


def name_of(keys):
    return ".".join(keys)


def store(name, array):
    if array.ndim == 4:
        return array.transpose(3, 2, 0, 1)
    return array if name == "embed.weight" else array.T


def restore(name, array):
    if array.ndim == 4:
        return array.transpose(2, 3, 1, 0)
    if name.endswith("bias"):
        return array.ravel()
    return array if name == "embed.weight" else array.T


def define_convnet():
    shapes, empty = eqx.filter_eval_shape(eqx.nn.make_with_state(ConvNet), False, jax.random.key(0))
    norms = [
        (block.norm, (f"blocks.{i}.norm.running_mean", f"blocks.{i}.norm.running_var"))
        for i, block in enumerate(shapes.blocks)
    ]

    def forward(tree, x, train):
        module = tree["params"] if train else eqx.nn.inference_mode(tree["params"])
        batched = jax.vmap(module, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        logits, state = batched(x, jax.tree.map(lambda leaf: leaf, tree["state"]))
        return logits, {**tree, "state": state}

    def to_reference(tree):
        flat = layout.dump(tree["params"], name_of, restore)
        for norm, names in norms:
            values = zip(names, tree["state"].get(norm.batch_state_index), strict=True)
            flat.update({name: np.array(value) for name, value in values if value is not None})
        return flat

    def from_reference(flat):
        state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), empty)
        for norm, names in norms:
            state = state.set(norm.batch_state_index, tuple(jnp.array(flat[n]) for n in names))
            state = state.set(norm.batch_counter, jnp.int32(layout.WARM_COUNTER))
        return {"params": layout.load(shapes, flat, name_of, store), "state": state}

    return forward, to_reference, from_reference


@functools.cache
def define(model, stacked):
    if model == "convnet":
        return define_convnet()
    module = {"mlp": MLP, "transformer": Transformer}[model]
    shapes = eqx.filter_eval_shape(module, stacked, jax.random.key(0))
    return (
        lambda module, x, train: (jax.vmap(module)(x), module),
        lambda tree: layout.dump(tree, name_of, restore),
        lambda flat: layout.load(shapes, flat, name_of, store),
    )
