"""ResNet-18 in Equinox. The model is `{"params": module, "state": state}`."""

import equinox as eqx
import jax


def conv(inputs, outputs, size, stride, key):
    return eqx.nn.Conv2d(inputs, outputs, size, stride, size // 2, use_bias=False, key=key)


def norm(width):
    return eqx.nn.BatchNorm(width, axis_name="batch", momentum=0.9, mode="batch")


class Block(eqx.Module):
    conv1: eqx.nn.Conv2d
    bn1: eqx.nn.BatchNorm
    conv2: eqx.nn.Conv2d
    bn2: eqx.nn.BatchNorm
    downsample: tuple[eqx.nn.Conv2d, eqx.nn.BatchNorm] | None

    def __init__(self, inputs, width, stride, key):
        keys = jax.random.split(key, 3)
        self.conv1 = conv(inputs, width, 3, stride, keys[0])
        self.bn1 = norm(width)
        self.conv2 = conv(width, width, 3, 1, keys[1])
        self.bn2 = norm(width)
        self.downsample = (
            (conv(inputs, width, 1, stride, keys[2]), norm(width)) if stride > 1 else None
        )

    def __call__(self, x, state):
        y, state = self.bn1(self.conv1(x), state)
        y, state = self.bn2(self.conv2(jax.nn.relu(y)), state)
        if self.downsample:
            x, state = self.downsample[1](self.downsample[0](x), state)
        return jax.nn.relu(x + y), state


def stage(inputs, width, stride, key):
    first, second = jax.random.split(key)
    return [Block(inputs, width, stride, first), Block(width, width, 1, second)]


class ResNet(eqx.Module):
    conv1: eqx.nn.Conv2d
    bn1: eqx.nn.BatchNorm
    layer1: list[Block]
    layer2: list[Block]
    layer3: list[Block]
    layer4: list[Block]
    fc: eqx.nn.Linear

    def __init__(self, classes, key):
        keys = jax.random.split(key, 6)
        self.conv1 = conv(3, 64, 7, 2, keys[0])
        self.bn1 = norm(64)
        self.layer1 = stage(64, 64, 1, keys[1])
        self.layer2 = stage(64, 128, 2, keys[2])
        self.layer3 = stage(128, 256, 2, keys[3])
        self.layer4 = stage(256, 512, 2, keys[4])
        self.fc = eqx.nn.Linear(512, classes, key=keys[5])

    def __call__(self, x, state):
        x, state = self.bn1(self.conv1(x), state)
        x = eqx.nn.MaxPool2d(3, 2, padding=1)(jax.nn.relu(x))
        for block in [*self.layer1, *self.layer2, *self.layer3, *self.layer4]:
            x, state = block(x, state)
        return self.fc(x.mean((1, 2))), state


def apply(model, images, train=False):
    module = model["params"] if train else eqx.nn.inference_mode(model["params"])
    batched = jax.vmap(module, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
    logits, state = batched(images.transpose(0, 3, 1, 2), model["state"])
    return logits, {**model, "state": state}


def build(classes, seed):
    module, state = eqx.nn.make_with_state(ResNet)(classes, jax.random.key(seed))
    return {"params": module, "state": state}, apply
