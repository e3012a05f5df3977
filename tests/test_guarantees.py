"""The five guarantees, over random models, containers and specs.

A case is drawn as plain NumPy: layers, and rules with the elements that each one means. The
reference is plain optax on those elements, with no unifreeze in it.
"""

import random

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import freeze

import unifreeze

pytestmark = pytest.mark.optimised

OPTIMIZERS = {
    "train": lambda: optax.adamw(0.1, weight_decay=0.5),
    "slow": lambda: optax.sgd(0.1, momentum=0.9),
}
MOMENTS = {"train": 2, "slow": 1}
STEPS = 3


class Case:
    """`arrays` maps `(layer, leaf)` to an array; those of `blocks` have the depth as axis 0."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        values = np.random.default_rng(seed)
        self.depth = rng.randint(2, 4)
        self.arrays = {}
        for layer in ("stem", "blocks.up", "blocks.down", "head"):
            lead = (self.depth,) * layer.startswith("blocks")
            width = rng.randint(5, 6)
            for leaf, shape in (("weight", (7, width)), ("bias", (width,))):
                array = values.normal(size=lead + shape).astype("float32")
                array.flat[:2] = -0.0, 1e-42
                self.arrays[layer, leaf] = array
        self.grads = {
            key: values.normal(size=x.shape).astype("f") for key, x in self.arrays.items()
        }
        self.rules = [("train head.bias[:1]", self.where("head", "bias", 0), ("train", 1.0, 0))]
        self.rules += [self.rule() for _ in range(rng.randint(1, 4))]
        rng.shuffle(self.rules)
        self.spec = "; ".join(text for text, _, _ in self.rules)

    def where(self, layers, leaves, index=...):
        masks = {key: np.zeros(array.shape, bool) for key, array in self.arrays.items()}
        for (layer, leaf), mask in masks.items():
            if layer.startswith(layers) and leaf.startswith(leaves):
                mask[index] = True
        return masks

    def selector(self):
        low = self.rng.randint(0, self.depth)
        high = self.rng.randint(low, self.depth)
        return self.rng.choice(
            [
                ("@head", self.where("head", "")),
                ("@bias", self.where("", "bias")),
                ("{stem,absent}.weight", self.where("stem", "weight")),
                ("**.up", self.where("blocks.up", "")),
                (f"@blocks[-{low}:]", self.where("blocks", "", np.s_[self.depth - low :])),
                (f"blocks[{low}:{high}].down", self.where("blocks.down", "", np.s_[low:high])),
                ("@blocks[::2]", self.where("blocks", "", np.s_[::2])),
                (f"stem.bias[{low}:]", self.where("stem", "bias", np.s_[low:])),
                ("blocks[-1].up.bias[1:4]", self.where("blocks.up", "bias", np.s_[-1, 1:4])),
            ]
        )

    def rule(self):
        text, masks = self.selector()
        if self.rng.random() < 0.3:
            other, spared = self.selector()
            text, masks = f"{text} except {other}", {k: masks[k] & ~spared[k] for k in masks}
        if self.rng.random() < 0.3:
            return f"freeze {text}", masks, None
        how = [self.rng.choice(x) for x in (["train", "slow"], [1.0, 1.0, 0.5], [0, 0, 2])]
        return "train {} as {} lr {} from {}".format(text, *how), masks, tuple(how)

    def treatments(self):
        """For each (group, rate, start), the elements that get it."""
        found = {} if self.rules[0][2] else {("train", 1.0, 0): self.where("", "")}
        for _, masks, how in self.rules:
            found = {h: {k: m[k] & ~masks[k] for k in m} for h, m in found.items()}
            if how:
                found[how] = {k: masks[k] | found.get(how, masks)[k] for k in masks}
        return found

    def expected(self):
        result = {key: array.copy() for key, array in self.arrays.items()}
        for (group, rate, start), masks in self.treatments().items():
            tx = optax.chain(OPTIMIZERS[group](), optax.scale(rate))
            trained = train(tx, self.arrays, self.grads, STEPS - start, optax.apply_updates)[0]
            for key, mask in masks.items():
                result[key][mask] = np.asarray(trained[key])[mask]
        return result


def train(tx, params, grads, steps, apply):
    @jax.jit
    def run(params, grads):
        def step(carry, _):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (apply(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0]

    return run(params, grads)


class Layers(eqx.Module):
    parts: dict


def nested(flat):
    root = {}
    for (*parents, last), value in flat.items():
        node = root
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = value
    return root


def renamed(flat, weight, bias, box=lambda x: x):
    return {(*k[:-1], weight if k[-1] == "weight" else bias): box(v) for k, v in flat.items()}


def haiku(flat):
    flat = renamed(flat, "w", "b")
    return nested({("net/~/" + "/".join(k[:-1]), k[-1]): v for k, v in flat.items()})


def boxed(array):
    return nn.Partitioned(array, (None,) * array.ndim)


def nnx_module(node):
    if not isinstance(node, dict):
        return node
    return nnx.Dict({key: nnx_module(child) for key, child in node.items()})


CONTAINERS = {
    "haiku": haiku,
    "linen": lambda flat: {"params": nested(renamed(flat, "kernel", "bias"))},
    "boxed": lambda flat: freeze(nested(renamed(flat, "kernel", "bias", boxed))),
    "nnx": lambda flat: nnx_module(nested(renamed(flat, "kernel", "bias", nnx.Param))),
    "state": lambda flat: nnx.State(nested(renamed(flat, "kernel", "bias", nnx.Param))),
    "equinox": lambda flat: Layers(nested(flat)),
    "torch": lambda flat: {".".join(keys): value for keys, value in flat.items()},
}


def build(arrays, container, stacked):
    flat = {}
    for (layer, leaf), array in arrays.items():
        first, *rest = layer.split(".")
        if rest and not stacked:
            flat |= {(first, str(i), *rest, leaf): jnp.asarray(x) for i, x in enumerate(array)}
        else:
            flat[first, *rest, leaf] = jnp.asarray(array)
    return CONTAINERS[container](flat)


@pytest.mark.halved
@pytest.mark.filterwarnings("ignore:nothing trains", "ignore:.* does nothing")
@pytest.mark.parametrize("seed", range(14))
def test_the_guarantees(seed):
    case, container = Case(seed), list(CONTAINERS)[seed % len(CONTAINERS)]
    treatments, expected = case.treatments(), case.expected()
    live = {key: sum(masks[key] for masks in treatments.values()) > 0 for key in case.arrays}
    poisoned = {key: np.where(live[key], grad, np.nan) for key, grad in case.grads.items()}
    groups = {how[0] for _, _, how in case.rules if how}

    for stacked in (False, True):  # 5: every form agrees with the one reference
        params, grads, wanted, moves = (
            build(arrays, container, stacked) for arrays in (case.arrays, poisoned, expected, live)
        )
        tx = unifreeze.optimizer(params, case.spec, {name: OPTIMIZERS[name]() for name in groups})
        after, state = train(tx, params, grads, STEPS, unifreeze.apply_updates)

        assert jax.tree.structure(after) == jax.tree.structure(params), case.spec  # 4
        for leaves in zip(*map(jax.tree.leaves, (after, params, wanted, moves)), strict=True):
            new, old, right, moving = map(np.asarray, leaves)
            assert new.dtype == old.dtype  # 4
            assert new[~moving].tobytes() == old[~moving].tobytes(), case.spec  # 1
            np.testing.assert_allclose(new, right, atol=1e-5, err_msg=case.spec)  # 2
        moments = sum(x.size for x in jax.tree.leaves(state) if x.dtype == jnp.float32)
        assert moments == sum(  # 3
            MOMENTS[group] * mask.sum()
            for (group, _, _), masks in treatments.items()
            for mask in masks.values()
        ), case.spec
