"""ResNet-18 in Flax linen. The model is `{"params": ..., "batch_stats": ...}`."""

import flax.linen as nn
import jax
import jax.numpy as jnp


def conv(width, size, stride, name):
    # "SAME" pads unevenly at stride 2, where PyTorch pads both sides alike.
    return nn.Conv(width, (size, size), stride, padding=size // 2, use_bias=False, name=name)


def norm(name, train):
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, name=name)


class Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x, train):
        y = nn.relu(norm("bn1", train)(conv(self.width, 3, self.stride, "conv1")(x)))
        y = norm("bn2", train)(conv(self.width, 3, 1, "conv2")(y))
        if self.stride > 1:
            x = norm("downsample_1", train)(conv(self.width, 1, self.stride, "downsample_0")(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(norm("bn1", train)(conv(64, 7, 2, "conv1")(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, width in enumerate([64, 128, 256, 512], start=1):
            x = Block(width, 1 if stage == 1 else 2, name=f"layer{stage}_0")(x, train)
            x = Block(width, 1, name=f"layer{stage}_1")(x, train)
        return nn.Dense(self.classes, name="fc")(x.mean((1, 2)))


def build(classes, seed):
    net = ResNet(classes)

    def apply(variables, images, train=False):
        logits, statistics = net.apply(variables, images, train, mutable=["batch_stats"])
        return logits, {**variables, **statistics}

    return net.lazy_init(
        jax.random.key(seed), jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32), False
    ), apply
