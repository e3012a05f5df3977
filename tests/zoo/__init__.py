"""Three tiny models, each written in four frameworks and loaded from the same NumPy weights.

Nothing here imports unifreeze: this is what the tests compare it with.

    model = zoo.build("transformer", "linen", stacked=True)
    model.params                       # what a user of that framework holds
    model.batch                        # (inputs, labels), the same for every framework
    model.logits(params, inputs)
    model.loss(params, batch)          # a scalar; BatchNorm uses its running statistics
    model.train_loss(params, batch)    # (loss, params with the statistics advanced)
    model.to_reference(tree)           # params or gradients -> {name: NumPy array}
    model.from_reference(flat)         # and back

    zoo.weights("transformer", seed=0)             # {name: NumPy array}
    zoo.reference.loss("transformer", flat, batch) # plain jax.numpy on that dict

The names, in the reference and (in their own spelling) in every framework:

    mlp          stem, blocks.{0..3}.linear, head
    convnet      stem, blocks.{0..3}.{conv,norm}, head
    transformer  embed, blocks.{0..3}.{norm1,attn.{query,key,value,out},norm2,mlp.{up,down}},
                 norm, head

The reference always lists the blocks. Its leaves are `weight`, `bias`, `running_mean` and
`running_var`; linear weights are (in, out) and convolutions (height, width, in, out).

`params` is a dict for Haiku, `{"params": ...}` for linen, and the module for NNX and Equinox. The
convnet also has statistics: `batch_stats` in linen, and `{"params": ..., "state": ...}` in Haiku
and Equinox, where it has integer leaves and non-arrays too. `equinox.filter_jit` and
`equinox.filter_grad` accept all of these. `CASES` lists every (model, framework, stacked).
"""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from zoo import reference
from zoo.reference import DEPTH, batch, weights

__all__ = ["CASES", "DEPTH", "FRAMEWORKS", "MODELS", "batch", "build", "reference", "weights"]

MODELS = ("mlp", "convnet", "transformer")
FRAMEWORKS = ("haiku", "linen", "nnx", "equinox")
CASES = [
    (model, framework, stacked)
    for model in MODELS
    for framework in FRAMEWORKS
    for stacked in ([False] if model == "convnet" else [False, True])
]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    params: Any
    batch: tuple
    forward: Callable  # (params, inputs, train) -> (logits, params)
    to_reference: Callable
    from_reference: Callable

    def logits(self, params, inputs):
        return self.forward(params, inputs, False)[0]

    def loss(self, params, batch):
        return reference.cross_entropy(self.logits(params, batch[0]), batch[1])

    def train_loss(self, params, batch):
        logits, params = self.forward(params, batch[0], True)
        return reference.cross_entropy(logits, batch[1]), params


def build(model, framework, stacked=False, seed=0):
    """The model in that framework, holding fresh copies of `weights(model, seed)`."""
    if (model, framework, stacked) not in CASES:
        raise ValueError(f"the zoo has no {(model, framework, stacked)}")
    module = importlib.import_module(f"zoo.in_{framework}")
    forward, to_reference, from_reference = module.define(model, stacked)
    params = from_reference(weights(model, seed))
    return Model(params, batch(model), forward, to_reference, from_reference)
