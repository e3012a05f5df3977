"""A spec picks the same elements however a random model is stacked, or it is refused.

Each element holds a number of its own, which stacking carries along. So what a spec picks in any
form is a set of those numbers, each with its rate, and the listed form says what is right.
"""

import itertools
import random
from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import numpy as np
import pytest

import unifreeze
from unifreeze import SpecError
from unifreeze.regions.intervals import positions


@dataclass(frozen=True)
class Architecture:
    width: int
    hidden: int
    layers: int
    experts: int
    members: int
    outputs_first: bool
    has_bias: bool
    has_norm: bool
    has_mlp: bool
    attention: str
    has_ends: bool
    name: str

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        sizes = rng.sample([2, 3, 4, 6], rng.choice([1, 2, 2, 3]))
        width, hidden, layers, experts, members = (rng.choice(sizes) for _ in range(5))
        flags = [rng.random() < chance for chance in (0.3, 0.6, 0.7, 0.8)]
        attention = rng.choice(["", "flat", "heads"] if flags[-1] else ["flat", "heads"])
        name = rng.choice(["layers", "layers", "blocks", "h", "encoder"])
        experts *= rng.random() < 0.5
        return cls(
            width, hidden, layers, experts, members, *flags, attention, rng.random() < 0.8, name
        )


def listed(arch):
    numbers = itertools.count()

    def array(*shape):
        return np.fromiter(numbers, float, np.prod(shape)).reshape(shape)

    def linear(takes, gives):
        if arch.outputs_first:
            weight = {"weight": array(np.prod(gives), np.prod(takes))}
            gives = [np.prod(gives)]
        else:
            weight = {"kernel": array(*takes, *gives)}
        return weight | ({"bias": array(*gives)} if arch.has_bias else {})

    def mlp():
        width, hidden = [arch.width], [arch.hidden]
        return {"up": linear(width, hidden), "down": linear(hidden, width)}

    def block():
        width, parts = [arch.width], {}
        if arch.has_norm:
            parts["norm"] = {"weight" if arch.outputs_first else "scale": array(arch.width)}
        if arch.attention:
            heads = {"heads": [arch.layers, 2], "other heads": [2, arch.layers]}
            inner = heads.get(arch.attention, width)
            parts["attn"] = {"query": linear(width, inner), "out": linear(inner, width)}
        if arch.has_mlp:
            parts["mlp"] = mlp()
        if arch.experts:
            parts["router"] = linear(width, [arch.experts])
            parts["experts"] = [mlp() for _ in range(arch.experts)]
        return parts

    model = {arch.name: [block() for _ in range(arch.layers)]}
    if arch.has_ends:
        table = "weight" if arch.outputs_first else "embedding"
        model |= {"embed": {table: array(arch.layers, arch.width)}}
        model |= {"head": linear([arch.width], [arch.members])}
    return model


def stack(trees, axis):
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis), *trees)


def form(arch, model, *, layers, experts, ensemble):
    """`layers` is the axis of their stack, or `None` for a list."""
    blocks = model[arch.name]
    if experts:
        blocks = [block | {"experts": stack(block["experts"], 0)} for block in blocks]
    model = model | {arch.name: blocks if layers is None else stack(blocks, layers)}
    return stack([model] * arch.members, 0) if ensemble else model


def picked(params, spec):
    """The rate of each number that trains, or `None` for a refusal. Members must all agree."""
    try:
        plan = unifreeze.plan(params, spec)
    except SpecError:
        return None
    found = set()
    for array, pieces in zip(jax.tree.leaves(params), plan.pieces, strict=True):
        for piece in pieces:
            rate = piece.rate if piece.label != "frozen" else 0
            for box in piece.region.boxes:
                numbers = array[np.ix_(*map(positions, box))]
                found |= {(n, rate) for n in numbers.ravel().tolist()}
    return found


def specs(arch):
    name = arch.name
    found = ["train @blocks[-1]", "train ** decay 0.5", f"train {name}[1:]"]
    found += ["train @blocks[:1].@linear except @bias", "train @blocks[:] decay 0.5"]
    if arch.experts:
        found += ["train **.experts[1]", f"train {name}[:].experts[-1]"]
        found += ["train @blocks[-1].experts[0].up", f"@x = {name}[:].experts[0]; train @x[-1]"]
    return found


def shapes(tree):
    return jax.tree.map(np.shape, tree)


def boxed(arch, params, axis, experts):
    """With the names that `nn.scan` and `nn.vmap` would give, which know nothing of an ensemble."""

    def box(path, array, rank):
        names = [None] * rank
        if experts and "experts" in jax.tree_util.keystr(path):
            names.insert(0, "expert")
        names.insert(axis % (len(names) + 1), "layers")
        return nn.Partitioned(array, tuple(names))

    one = listed(arch)[arch.name][0]
    one = one | {"experts": one["experts"][0]} if experts else one
    blocks = jax.tree.map_with_path(box, params[arch.name], jax.tree.map(np.ndim, one))
    return params | {arch.name: blocks}


def outcomes(seed):
    """Each form and spec, with whether it was `right`, `refused`, `exempt` or `wrong`."""
    arch = Architecture.draw(seed)
    model = listed(arch)
    expected = {spec: picked(model, spec) for spec in specs(arch)}
    twins = [model, listed(replace(arch, attention="other heads"))]
    assert None not in expected.values()
    for axis, experts, ensemble in itertools.product(
        [None, 0, 1, -1], {False, bool(arch.experts)}, [False, True]
    ):
        params = form(arch, model, layers=axis, experts=experts, ensemble=ensemble)
        ordinary = (form(arch, x, layers=0, experts=experts, ensemble=ensemble) for x in twins)
        is_exempt = axis in (1, -1) and shapes(params) in map(shapes, ordinary)
        variants = [("inferred", params, "")]
        if axis is not None:
            line = f"stacked {arch.name} axis {axis + (ensemble and axis >= 0)};"
            variants += [("declared", params, line)]
            variants += [("boxed", boxed(arch, params, axis, experts), "")]
        for (how, tree, line), spec in itertools.product(variants, expected):
            found = picked(tree, line + spec)
            verdict = (
                "refused" if found is None else "right" if found == expected[spec] else "wrong"
            )
            if verdict == "wrong" and is_exempt and how == "inferred":
                verdict = "exempt"
            yield verdict, how, axis, experts, ensemble, spec


@pytest.mark.halved
@pytest.mark.parametrize("seed", [*range(8), 62, 77, 204, 241, 379])
def test_a_spec_picks_the_same_in_every_form_or_is_refused(seed):
    for verdict, how, *case in outcomes(seed):
        assert verdict != "wrong", (how, *case)
