"""ResNet-18 in Haiku. The model is `{"params": ..., "state": ...}`."""

import haiku as hk
import jax
import jax.numpy as jnp


def conv(width, size, stride, name):
    # "SAME" pads unevenly at stride 2, where PyTorch pads both sides alike.
    padding = [(size // 2, size // 2)] * 2
    return hk.Conv2D(width, size, stride, padding=padding, with_bias=False, name=name)


def norm(name):
    return hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.9, name=name)


class Block(hk.Module):
    def __call__(self, x, width, stride, train):
        y = jax.nn.relu(norm("bn1")(conv(width, 3, stride, "conv1")(x), train))
        y = norm("bn2")(conv(width, 3, 1, "conv2")(y), train)
        if stride > 1:
            x = norm("downsample_1")(conv(width, 1, stride, "downsample_0")(x), train)
        return jax.nn.relu(x + y)


class ResNet(hk.Module):
    def __call__(self, x, classes, train):
        x = jax.nn.relu(norm("bn1")(conv(64, 7, 2, "conv1")(x), train))
        x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])  # after a ReLU, zero is the minimum
        x = hk.max_pool(x, (1, 3, 3, 1), (1, 2, 2, 1), "VALID")
        for stage, width in enumerate([64, 128, 256, 512], start=1):
            x = Block(name=f"layer{stage}_0")(x, width, 1 if stage == 1 else 2, train)
            x = Block(name=f"layer{stage}_1")(x, width, 1, train)
        return hk.Linear(classes, name="fc")(x.mean((1, 2)))


def build(classes, seed):
    net = hk.transform_with_state(lambda x, train: ResNet(name="resnet")(x, classes, train))

    def apply(model, images, train=False):
        logits, state = net.apply(model["params"], model["state"], None, images, train)
        return logits, {**model, "state": state}

    params, state = net.init(jax.random.key(seed), jnp.zeros((1, 32, 32, 3)), True)
    return {"params": params, "state": state}, apply
