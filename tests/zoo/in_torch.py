"""The three models in PyTorch. It is not among `FRAMEWORKS`, which are those that JAX runs."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from zoo import reference as ref


class DenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(ref.WIDTH, ref.WIDTH)

    def forward(self, x):
        return x + torch.tanh(self.linear(x))


class ConvBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(ref.WIDTH, ref.WIDTH, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(ref.WIDTH, ref.EPSILON)

    def forward(self, x):
        return x + torch.tanh(self.norm(self.conv(x)))


class AttentionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        names = ("query", "key", "value", "out")
        self.norm1 = nn.LayerNorm(ref.WIDTH, ref.EPSILON)
        self.attn = nn.ModuleDict({n: nn.Linear(ref.WIDTH, ref.WIDTH, n != "key") for n in names})
        self.norm2 = nn.LayerNorm(ref.WIDTH, ref.EPSILON)
        up, down = nn.Linear(ref.WIDTH, ref.HIDDEN), nn.Linear(ref.HIDDEN, ref.WIDTH)
        self.mlp = nn.ModuleDict({"up": up, "down": down})

    def forward(self, x):
        *inputs, out = self.attn.values()
        heads = [f(self.norm1(x)).unflatten(-1, (ref.HEADS, -1)).transpose(1, 2) for f in inputs]
        x = x + out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp.down(functional.gelu(self.mlp.up(self.norm2(x)), approximate="tanh"))


class Network(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.kind = model
        if model == "mlp":
            self.stem, block = nn.Linear(ref.FEATURES, ref.WIDTH), DenseBlock
        elif model == "convnet":
            self.stem, block = nn.Conv2d(ref.CHANNELS, ref.WIDTH, 3, padding=1), ConvBlock
        else:
            self.embed, block = nn.Embedding(ref.VOCABULARY, ref.WIDTH), AttentionBlock
            self.norm = nn.LayerNorm(ref.WIDTH, ref.EPSILON)
        self.blocks = nn.Sequential(*(block() for _ in range(ref.DEPTH)))
        self.head = nn.Linear(ref.WIDTH, ref.CLASSES)

    def forward(self, x):
        x = torch.tensor(np.asarray(x))
        if self.kind == "mlp":
            return self.head(self.blocks(self.stem(x)))
        if self.kind == "convnet":
            return self.head(self.blocks(self.stem(x.permute(0, 3, 1, 2))).mean((2, 3)))
        return self.head(self.norm(self.blocks(self.embed(x))).mean(1))

    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]), torch.tensor(np.asarray(batch[1])).long())


def _axes(name, rank):
    """The reference's axes in PyTorch's order."""
    return (
        (3, 2, 0, 1) if rank == 4 else (1, 0) if rank == 2 and "embed" not in name else range(rank)
    )


def build(model, seed=0):
    """The module in evaluation mode, holding `weights(model, seed)`."""
    module = Network(model).eval()
    state = module.state_dict()
    for name, array in ref.weights(model, seed).items():
        state[name].copy_(torch.tensor(array).permute(*_axes(name, array.ndim)))
    return module


def to_reference(module):
    return {
        name: tensor.numpy().transpose(np.argsort(_axes(name, tensor.ndim))).copy()
        for name, tensor in module.state_dict().items()
        if tensor.is_floating_point()
    }
