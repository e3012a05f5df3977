"""A whole backend for Keras 3, written with unifreeze's public names alone.

Running it fine-tunes the head of a small network while its frozen BatchNorm keeps its statistics.
"""

import contextlib
import dataclasses
import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import keras
import numpy as np
import optax
from keras import layers

import unifreeze
from unifreeze import Contents, Entry, EntryInfo, Statistic

CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
NORMS = (layers.BatchNormalization, layers.LayerNormalization, layers.GroupNormalization)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    """A Keras model as a value. Its own variables cannot hold tracers, labels or `None`."""

    values: list
    model: keras.Model = dataclasses.field(metadata={"static": True})
    held: tuple = dataclasses.field(default=(), metadata={"static": True})
    """The BatchNorm layers that `hold_norms` has marked."""

    @classmethod
    def of(cls, model):
        return cls([variable.value for _, _, variable in distinct(model)], model)

    def __call__(self, x, training=False):
        """The output, and the weights with their statistics and random state advanced."""
        variables = [variable for _, _, variable in distinct(self.model)]
        with keras.StatelessScope(list(zip(variables, self.values, strict=True))) as scope:
            output = self.model(x, training=training)
        return output, dataclasses.replace(self, values=[*map(scope.get_current_value, variables)])


def places(layer, keys=()):
    """Each variable with its keys and its layer. A shared one comes more than once."""
    held = getattr(layer, "layers", None) or keras.tree.flatten(list(vars(layer).values()))
    inner = dict.fromkeys(x for x in held if isinstance(x, layers.Layer))
    for child in inner:
        yield from places(child, (*keys, child.name))
    of_children = {id(variable) for child in inner for variable in child.variables}
    for variable in layer.variables:
        if id(variable) not in of_children:
            own = f"/{variable.path}".rpartition(f"/{layer.name}/")[2]
            yield (*keys, *own.strip("/").split("/")), layer, variable


def distinct(model):
    first = {}
    for place in places(model):
        first.setdefault(id(place[2]), place)
    return list(first.values())


def describe(layer, variable):
    """The kind of `layer`, and what the axes of its weight mean."""
    window = len(variable.shape) - 2
    for types, kind, info in [
        (layers.Dense, "linear", EntryInfo(("in", "out"))),
        (CONVOLUTIONS, "conv", EntryInfo(("window",) * window + ("in", "out"))),
        (TRANSPOSED, "conv", EntryInfo(("flipped",) * window + ("out", "in"), transposed=True)),
        (layers.Embedding, "embedding", EntryInfo(("out", "in"))),
        (NORMS, "norm", EntryInfo()),
    ]:
        if isinstance(layer, types):
            return kind, info if variable.name in ("kernel", "embeddings") else EntryInfo()
    return None, EntryInfo(transient=variable.name == "seed_generator_state")


class Keras(unifreeze.Backend):
    name = "keras"
    layout = "in_out"
    weight_name = "kernel"
    bare_is_first = True
    running_statistics = (
        Statistic(("moving_mean",), "mean"),
        Statistic(("moving_variance",), "var"),
    )

    def types(self):
        return (Weights,)

    def read(self, weights):
        entries, info, holders = [], {}, {}
        model, held = weights.model, weights.held
        for (keys, layer, variable), value in zip(distinct(model), weights.values, strict=True):
            kind, info[keys] = describe(layer, variable)
            # A layer that Keras has frozen still has parameters: the spec says what trains.
            is_state = variable.name.startswith("moving_") or info[keys].transient
            is_state = is_state or isinstance(layer, layers.Normalization)
            is_state = is_state or (layer.trainable and not variable.trainable)
            entries.append(Entry(keys, value, kind, state=is_state))
            holders[id(variable)] = keys
        ties = {keys: holders[id(v)] for keys, _, v in places(model) if keys != holders[id(v)]}
        return Contents(entries, lambda values: Weights(values, model, held), ties, info=info)

    def mark_norms(self, node, keys, norm_layers):
        if not isinstance(node, Weights):
            return None
        held = [
            layer
            for own, layer, variable in distinct(node.model)
            if variable.name == "moving_mean" and norm_layers.held(keys + own[:-1])
        ]
        return dataclasses.replace(node, held=tuple(held))

    def unmark_norms(self, node):
        return dataclasses.replace(node, held=()) if isinstance(node, Weights) else None

    @contextlib.contextmanager
    def intercept_norms(self, marked):
        """A Keras BatchNorm that is not `trainable` uses its running statistics."""
        nodes = jax.tree.leaves(marked, is_leaf=lambda node: isinstance(node, Weights))
        held = {layer: layer.trainable for node in nodes for layer in getattr(node, "held", ())}
        try:
            for layer in held:
                layer.trainable = False
            yield
        finally:
            for layer, trainable in held.items():
                layer.trainable = trainable


def main():
    unifreeze.register_backend(Keras())
    keras.utils.set_random_seed(0)
    body = [layers.Dense(16, name="stem"), layers.BatchNormalization(name="norm"), layers.ReLU()]
    start = Weights.of(keras.Sequential([keras.Input((4,)), *body, layers.Dense(1, name="head")]))
    x = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
    spec = "train @head"
    print(unifreeze.summary(start, spec))

    def loss_fn(weights):
        output, weights = weights(x, training=True)
        return ((output[:, 0] - x[:, 0]) ** 2).mean(), weights

    value_and_grad = unifreeze.value_and_grad(
        unifreeze.hold_norms(loss_fn, spec), spec, has_aux=True
    )
    tx = unifreeze.optimizer(start, spec, optax.adam(0.05))

    @jax.jit
    def step(weights, state):
        (loss, weights), grads = value_and_grad(weights)
        updates, state = tx.update(grads, state, weights)
        return unifreeze.apply_updates(weights, updates), state, loss

    weights, state, losses = start, tx.init(start), []
    for _ in range(100):
        weights, state, loss = step(weights, state)
        losses.append(loss)
    print(f"Loss: {losses[0]:.3f} before, {losses[-1]:.3f} after")
    return start, weights


if __name__ == "__main__":
    main()
