import functools

import haiku as hk
import jax
import jax.numpy as jnp

from zoo import layout
from zoo import reference as ref


class Attention(hk.Module):
    def __call__(self, x):
        query = hk.Linear(ref.WIDTH, name="query")(x)
        key = hk.Linear(ref.WIDTH, with_bias=False, name="key")(x)
        value = hk.Linear(ref.WIDTH, name="value")(x)
        return hk.Linear(ref.WIDTH, name="out")(ref.attend(query, key, value))


class FeedForward(hk.Module):
    def __call__(self, x):
        x = jax.nn.gelu(hk.Linear(ref.HIDDEN, name="up")(x))
        return hk.Linear(ref.WIDTH, name="down")(x)


def layer_norm(name):
    return hk.LayerNorm(-1, True, True, eps=ref.EPSILON, name=name)


def repeat(block, x, stacked):
    if stacked:
        return hk.layer_stack(ref.DEPTH, name="blocks")(block)(x)
    for i in range(ref.DEPTH):
        x = hk.to_module(block)(name=f"blocks_{i}")(x)
    return x


class MLP(hk.Module):
    def __call__(self, x, stacked, train):
        def block(x):
            return x + jnp.tanh(hk.Linear(ref.WIDTH)(x))

        x = repeat(block, hk.Linear(ref.WIDTH, name="stem")(x), stacked)
        return hk.Linear(ref.CLASSES, name="head")(x)


class ConvNet(hk.Module):
    def __call__(self, x, stacked, train):
        def block(x):
            y = hk.Conv2D(ref.WIDTH, 3, with_bias=False, name="conv")(x)
            norm = hk.BatchNorm(True, True, ref.MOMENTUM, eps=ref.EPSILON, name="norm")
            return x + jnp.tanh(norm(y, is_training=train))

        x = repeat(block, hk.Conv2D(ref.WIDTH, 3, name="stem")(x), stacked)
        return hk.Linear(ref.CLASSES, name="head")(x.mean((1, 2)))


class Transformer(hk.Module):
    def __call__(self, x, stacked, train):
        def block(x):
            x = x + Attention(name="attn")(layer_norm("norm1")(x))
            return x + FeedForward(name="mlp")(layer_norm("norm2")(x))

        x = repeat(block, hk.Embed(ref.VOCABULARY, ref.WIDTH, name="embed")(x), stacked)
        return hk.Linear(ref.CLASSES, name="head")(layer_norm("norm")(x).mean(1))


def name_of(keys):
    *_, module, leaf = keys
    layer = module.split("/")[1:]
    if "~" in layer:
        statistic = "running_" + layer[-1].removesuffix("_ema")
        suffix = {"average": "", "hidden": ".copy", "counter": ".counter"}[leaf]
        return layout.dotted(*layer[:-2], statistic + suffix)
    return layout.dotted(*layer, "bias" if leaf in ("b", "offset") else "weight")


def restore(name, array):
    return array.ravel() if array.shape[:-1] == (1, 1, 1) else array


@functools.cache
def define(model, stacked):
    module = {"mlp": MLP, "convnet": ConvNet, "transformer": Transformer}[model]
    net = hk.transform_with_state(lambda x, train: module(name="net")(x, stacked, train))
    params, state = jax.eval_shape(
        lambda x: net.init(jax.random.key(0), x, True), ref.batch(model)[0]
    )
    shapes = {"params": params, "state": state} if state else params

    def forward(tree, x, train):
        if not state:
            return net.apply(tree, {}, None, x, train)[0], tree
        logits, advanced = net.apply(tree["params"], tree["state"], None, x, train)
        return logits, {**tree, "state": advanced}

    return (
        forward,
        lambda tree: layout.dump(tree, name_of, restore),
        lambda flat: layout.load(shapes, flat, name_of),
    )
