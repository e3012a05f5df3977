"""ResNet-18 in Flax NNX. The model is the module, statistics included."""

from flax import nnx


def conv(inputs, outputs, size, stride, rngs):
    # "SAME" pads unevenly at stride 2, where PyTorch pads both sides alike.
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
    )


def norm(width, rngs):
    return nnx.BatchNorm(width, momentum=0.9, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs, width, stride, rngs):
        self.conv1 = conv(inputs, width, 3, stride, rngs)
        self.bn1 = norm(width, rngs)
        self.conv2 = conv(width, width, 3, 1, rngs)
        self.bn2 = norm(width, rngs)
        self.downsample = nnx.List(
            [conv(inputs, width, 1, stride, rngs), norm(width, rngs)] if stride > 1 else []
        )

    def __call__(self, x):
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


def stage(inputs, width, stride, rngs):
    return nnx.List([Block(inputs, width, stride, rngs), Block(width, width, 1, rngs)])


class ResNet(nnx.Module):
    def __init__(self, classes, rngs):
        self.conv1 = conv(3, 64, 7, 2, rngs)
        self.bn1 = norm(64, rngs)
        self.layer1 = stage(64, 64, 1, rngs)
        self.layer2 = stage(64, 128, 2, rngs)
        self.layer3 = stage(128, 256, 2, rngs)
        self.layer4 = stage(256, 512, 2, rngs)
        self.fc = nnx.Linear(512, classes, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in [*self.layer1, *self.layer2, *self.layer3, *self.layer4]:
            x = block(x)
        return self.fc(x.mean((1, 2)))


def apply(model, images, train=False):
    # A copy, so that `apply` is a pure function here as it is in the other frameworks.
    running = nnx.merge(*nnx.split(model), copy=True)
    if not train:
        running.eval()
    return running(images), running if train else model


def build(classes, seed):
    return ResNet(classes, nnx.Rngs(seed)), apply
