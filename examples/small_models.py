"""One small residual network for 8 x 8 images, in Haiku, Flax linen, Flax NNX and Equinox."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
from flax import nnx

PIXELS, WIDTH, DEPTH, CLASSES, EPSILON = 64, 64, 4, 10, 1e-5


class HaikuBlock(hk.Module):
    def __call__(self, x):
        y = hk.LayerNorm(-1, create_scale=True, create_offset=True, eps=EPSILON, name="norm")(x)
        return x + jax.nn.gelu(hk.Linear(WIDTH, name="linear")(y))


@hk.without_apply_rng
@hk.transform
def haiku_net(x):
    x = hk.Linear(WIDTH, name="stem")(x)
    for i in range(DEPTH):
        x = HaikuBlock(name=f"blocks_{i}")(x)
    return hk.Linear(CLASSES, name="head")(x)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.LayerNorm(EPSILON, name="norm")(x)
        return x + jax.nn.gelu(nn.Dense(WIDTH, name="linear")(y))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(WIDTH, name="stem")(x)
        for i in range(DEPTH):
            x = LinenBlock(name=f"blocks_{i}")(x)
        return nn.Dense(CLASSES, name="head")(x)


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, epsilon=EPSILON, rngs=rngs)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + jax.nn.gelu(self.linear(self.norm(x)))


class NNXNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Linear(PIXELS, WIDTH, rngs=rngs)
        self.blocks = nnx.List([NNXBlock(rngs) for _ in range(DEPTH)])
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class EquinoxBlock(eqx.Module):
    norm: eqx.nn.LayerNorm
    linear: eqx.nn.Linear

    def __init__(self, key):
        self.norm = eqx.nn.LayerNorm(WIDTH, eps=EPSILON)
        self.linear = eqx.nn.Linear(WIDTH, WIDTH, key=key)

    def __call__(self, x):
        return x + jax.nn.gelu(self.linear(self.norm(x)))


class EquinoxNet(eqx.Module):
    stem: eqx.nn.Linear
    blocks: list[EquinoxBlock]
    head: eqx.nn.Linear

    def __init__(self, key):
        stem, *blocks, head = jax.random.split(key, DEPTH + 2)
        self.stem = eqx.nn.Linear(PIXELS, WIDTH, key=stem)
        self.blocks = [EquinoxBlock(key) for key in blocks]
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=head)

    def __call__(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)
