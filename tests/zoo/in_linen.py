import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from zoo import layout
from zoo import reference as ref


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        query = nn.Dense(ref.WIDTH, name="query")(x)
        key = nn.Dense(ref.WIDTH, use_bias=False, name="key")(x)
        value = nn.Dense(ref.WIDTH, name="value")(x)
        return nn.Dense(ref.WIDTH, name="out")(ref.attend(query, key, value))


class FeedForward(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(ref.WIDTH, name="down")(nn.gelu(nn.Dense(ref.HIDDEN, name="up")(x)))


class DenseBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(ref.WIDTH, name="linear")(x)), None


class ConvBlock(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        y = nn.Conv(ref.WIDTH, (3, 3), use_bias=False, name="conv")(x)
        y = nn.BatchNorm(not train, momentum=ref.MOMENTUM, epsilon=ref.EPSILON, name="norm")(y)
        return x + jnp.tanh(y), None


class AttentionBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x + Attention(name="attn")(nn.LayerNorm(ref.EPSILON, name="norm1")(x))
        return x + FeedForward(name="mlp")(nn.LayerNorm(ref.EPSILON, name="norm2")(x)), None


def repeat(block, x, stacked, train=None):
    if stacked:
        scanned = nn.scan(
            block, variable_axes={"params": 0}, split_rngs={"params": True}, length=ref.DEPTH
        )
        return scanned(name="blocks")(x, None)[0]
    for i in range(ref.DEPTH):
        x, _ = block(name=f"blocks_{i}")(x, train)
    return x


class MLP(nn.Module):
    stacked: bool

    @nn.compact
    def __call__(self, x, train):
        x = repeat(DenseBlock, nn.Dense(ref.WIDTH, name="stem")(x), self.stacked)
        return nn.Dense(ref.CLASSES, name="head")(x)


class ConvNet(nn.Module):
    stacked: bool

    @nn.compact
    def __call__(self, x, train):
        x = repeat(ConvBlock, nn.Conv(ref.WIDTH, (3, 3), name="stem")(x), self.stacked, train)
        return nn.Dense(ref.CLASSES, name="head")(x.mean((1, 2)))


class Transformer(nn.Module):
    stacked: bool

    @nn.compact
    def __call__(self, x, train):
        x = nn.Embed(ref.VOCABULARY, ref.WIDTH, name="embed")(x)
        x = nn.LayerNorm(ref.EPSILON, name="norm")(repeat(AttentionBlock, x, self.stacked))
        return nn.Dense(ref.CLASSES, name="head")(x.mean(1))


def name_of(keys):
    *layer, leaf = keys[1:] if keys[0] in ("params", "batch_stats") else keys
    return layout.dotted(*layer, layout.FLAX_LEAVES[leaf])


@functools.cache
def define(model, stacked):
    net = {"mlp": MLP, "convnet": ConvNet, "transformer": Transformer}[model](stacked)
    shapes = jax.eval_shape(lambda x: net.init(jax.random.key(0), x, False), ref.batch(model)[0])

    def forward(variables, x, train):
        if not (train and "batch_stats" in variables):
            return net.apply(variables, x, train), variables
        logits, advanced = net.apply(variables, x, train, mutable=["batch_stats"])
        return logits, {**variables, **advanced}

    return (
        forward,
        lambda tree: layout.dump(tree, name_of),
        lambda flat: layout.load(shapes, flat, name_of),
    )
