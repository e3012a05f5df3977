import functools

import jax
import jax.numpy as jnp
from flax import nnx

from zoo import layout
from zoo import reference as ref


class Attention(nnx.Module):
    def __init__(self, rngs):
        self.query = nnx.Linear(ref.WIDTH, ref.WIDTH, rngs=rngs)
        self.key = nnx.Linear(ref.WIDTH, ref.WIDTH, use_bias=False, rngs=rngs)
        self.value = nnx.Linear(ref.WIDTH, ref.WIDTH, rngs=rngs)
        self.out = nnx.Linear(ref.WIDTH, ref.WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.out(ref.attend(self.query(x), self.key(x), self.value(x)))


class FeedForward(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(ref.WIDTH, ref.HIDDEN, rngs=rngs)
        self.down = nnx.Linear(ref.HIDDEN, ref.WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.gelu(self.up(x)))


class DenseBlock(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(ref.WIDTH, ref.WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.linear(x))


class ConvBlock(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(ref.WIDTH, ref.WIDTH, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(ref.WIDTH, momentum=ref.MOMENTUM, epsilon=ref.EPSILON, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.norm(self.conv(x)))


class AttentionBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm1 = nnx.LayerNorm(ref.WIDTH, epsilon=ref.EPSILON, rngs=rngs)
        self.attn = Attention(rngs)
        self.norm2 = nnx.LayerNorm(ref.WIDTH, epsilon=ref.EPSILON, rngs=rngs)
        self.mlp = FeedForward(rngs)

    def __call__(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def make_blocks(block, stacked, rngs):
    if stacked:
        return nnx.vmap(lambda key: block(nnx.Rngs(key)))(jax.random.split(rngs(), ref.DEPTH))
    return nnx.List([block(rngs) for _ in range(ref.DEPTH)])


def run_blocks(blocks, x):
    if not isinstance(blocks, nnx.List):
        scan = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(x, blocks)
    for block in blocks:
        x = block(x)
    return x


class MLP(nnx.Module):
    def __init__(self, stacked, rngs):
        self.stem = nnx.Linear(ref.FEATURES, ref.WIDTH, rngs=rngs)
        self.blocks = make_blocks(DenseBlock, stacked, rngs)
        self.head = nnx.Linear(ref.WIDTH, ref.CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(run_blocks(self.blocks, self.stem(x)))


class ConvNet(nnx.Module):
    def __init__(self, stacked, rngs):
        self.stem = nnx.Conv(ref.CHANNELS, ref.WIDTH, (3, 3), rngs=rngs)
        self.blocks = make_blocks(ConvBlock, stacked, rngs)
        self.head = nnx.Linear(ref.WIDTH, ref.CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(run_blocks(self.blocks, self.stem(x)).mean((1, 2)))


class Transformer(nnx.Module):
    def __init__(self, stacked, rngs):
        self.embed = nnx.Embed(ref.VOCABULARY, ref.WIDTH, rngs=rngs)
        self.blocks = make_blocks(AttentionBlock, stacked, rngs)
        self.norm = nnx.LayerNorm(ref.WIDTH, epsilon=ref.EPSILON, rngs=rngs)
        self.head = nnx.Linear(ref.WIDTH, ref.CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(run_blocks(self.blocks, self.embed(x))).mean(1))


def name_of(keys):
    *layer, leaf, _ = keys  # the last key is the variable's own `value`
    return layout.dotted(*layer, layout.FLAX_LEAVES[leaf])


def forward(module, x, train):
    # A copy, so that this is a pure function like the other frameworks' and leaves modes alone.
    running = nnx.merge(*nnx.split(module), copy=True)
    if not train:
        running.eval()
    logits = running(x)
    return logits, running if train else module


@functools.cache
def define(model, stacked):
    module = {"mlp": MLP, "convnet": ConvNet, "transformer": Transformer}[model]
    graph, shapes = nnx.split(nnx.eval_shape(lambda: module(stacked, nnx.Rngs(0))))
    return (
        forward,
        lambda tree: layout.dump(tree, name_of),
        lambda flat: nnx.merge(graph, layout.load(shapes, flat, name_of)),
    )
