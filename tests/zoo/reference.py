"""The weights, the data, and each model as a plain function of a flat dict."""

import jax
import jax.numpy as jnp
import numpy as np

DEPTH = 4
WIDTH = 8
HIDDEN = 12
HEADS = 2
CLASSES = 3
FEATURES = 6
CHANNELS = 2
VOCABULARY = 11
EPSILON = 1e-5
MOMENTUM = 0.9


def weights(model, seed=0):
    """Random values for every array, none left at a default that could hide a mix-up."""
    rng = np.random.default_rng(seed)
    flat = {}

    def linear(name, *shape, bias=True):
        flat[f"{name}.weight"] = rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
        if bias:
            flat[f"{name}.bias"] = rng.normal(0, 0.1, shape[-1])

    def norm(name):
        flat[f"{name}.weight"] = rng.normal(1, 0.1, WIDTH)
        flat[f"{name}.bias"] = rng.normal(0, 0.1, WIDTH)

    # A bias that softmax or BatchNorm cancels has only rounding noise for a gradient. Adam would
    # scale that up to whole steps, so those layers have no bias.
    blocks = [f"blocks.{i}" for i in range(DEPTH)]
    if model == "mlp":
        linear("stem", FEATURES, WIDTH)
        for block in blocks:
            linear(f"{block}.linear", WIDTH, WIDTH)
    elif model == "convnet":
        linear("stem", 3, 3, CHANNELS, WIDTH)
        for block in blocks:
            linear(f"{block}.conv", 3, 3, WIDTH, WIDTH, bias=False)
            norm(f"{block}.norm")
            flat[f"{block}.norm.running_mean"] = rng.normal(0, 0.1, WIDTH)
            flat[f"{block}.norm.running_var"] = rng.uniform(0.5, 1.5, WIDTH)
    else:
        flat["embed.weight"] = rng.normal(size=(VOCABULARY, WIDTH))
        for block in blocks:
            norm(f"{block}.norm1")
            for name in ("query", "key", "value", "out"):
                linear(f"{block}.attn.{name}", WIDTH, WIDTH, bias=name != "key")
            norm(f"{block}.norm2")
            linear(f"{block}.mlp.up", WIDTH, HIDDEN)
            linear(f"{block}.mlp.down", HIDDEN, WIDTH)
        norm("norm")
    linear("head", WIDTH, CLASSES)
    return {name: value.astype(np.float32) for name, value in flat.items()}


def batch(model, seed=0):
    rng = np.random.default_rng(seed + 1000)
    size = 7
    if model == "transformer":
        inputs = rng.integers(VOCABULARY, size=(size, 5), dtype=np.int32)
    else:
        shape = (FEATURES,) if model == "mlp" else (5, 4, CHANNELS)
        inputs = rng.normal(size=(size, *shape)).astype(np.float32)
    return jnp.asarray(inputs), jnp.asarray(rng.integers(CLASSES, size=size, dtype=np.int32))


def cross_entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES)).sum(-1).mean()


def attend(query, key, value):
    """Multi-head attention over arrays of shape (..., tokens, width)."""
    q, k, v = (x.reshape(*x.shape[:-1], HEADS, -1) for x in (query, key, value))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) / q.shape[-1] ** 0.5
    return jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(scores), v).reshape(query.shape)


def forward(model, flat, x, train=False):
    """The logits, and `flat` with its running statistics advanced if `train`."""
    flat = dict(flat)

    def linear(name, x):
        return x @ flat[f"{name}.weight"] + flat.get(f"{name}.bias", 0.0)

    def conv(name, x):
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(
            x, flat[f"{name}.weight"], (1, 1), "SAME", dimension_numbers=layout
        )
        return x + flat.get(f"{name}.bias", 0.0)

    def normalise(name, x, mean, var):
        return (x - mean) / jnp.sqrt(var + EPSILON) * flat[f"{name}.weight"] + flat[f"{name}.bias"]

    def layer_norm(name, x):
        return normalise(name, x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True))

    def batch_norm(name, x):
        keys = f"{name}.running_mean", f"{name}.running_var"
        if not train:
            return normalise(name, x, *(flat[key] for key in keys))
        moments = x.mean((0, 1, 2)), x.var((0, 1, 2))
        for key, moment in zip(keys, moments, strict=True):
            flat[key] = MOMENTUM * flat[key] + (1 - MOMENTUM) * moment
        return normalise(name, x, *moments)

    blocks = [f"blocks.{i}" for i in range(DEPTH)]
    if model == "mlp":
        x = linear("stem", x)
        for block in blocks:
            x = x + jnp.tanh(linear(f"{block}.linear", x))
    elif model == "convnet":
        x = conv("stem", x)
        for block in blocks:
            x = x + jnp.tanh(batch_norm(f"{block}.norm", conv(f"{block}.conv", x)))
        x = x.mean((1, 2))
    else:
        x = jnp.asarray(flat["embed.weight"])[x]
        for block in blocks:
            y = layer_norm(f"{block}.norm1", x)
            y = attend(*(linear(f"{block}.attn.{name}", y) for name in ("query", "key", "value")))
            x = x + linear(f"{block}.attn.out", y)
            y = linear(f"{block}.mlp.up", layer_norm(f"{block}.norm2", x))
            x = x + linear(f"{block}.mlp.down", jax.nn.gelu(y))
        x = layer_norm("norm", x).mean(1)
    return linear("head", x), flat


def loss(model, flat, batch):
    return cross_entropy(forward(model, flat, batch[0])[0], batch[1])


def train_loss(model, flat, batch):
    logits, flat = forward(model, flat, batch[0], train=True)
    return cross_entropy(logits, batch[1]), flat
