"""Lists, `until`, `set` and `layerwise` keep their effect in a model with other names."""

import jax
import numpy as np
import optax
import pytest

import unifreeze


def ones(*shape):
    return np.ones(shape, np.float32)


LISTED = {
    "embed.weight": ones(30, 4),
    **{f"blocks.{i}.mlp.weight": ones(6, 4) for i in range(4)},
    **{f"blocks.{i}.norm.weight": ones(4) for i in range(4)},
    "fc.weight": ones(7, 4),
}
STACKED = {
    "tok_embed": {"embedding": ones(30, 4)},
    "layers": {"mlp": {"kernel": ones(4, 4, 6)}, "norm": {"scale": ones(4, 4)}},
    "head": {"kernel": ones(4, 7)},
}


def as_listed(tree):
    layers = tree["layers"]
    return {
        "embed.weight": tree["tok_embed"]["embedding"],
        **{f"blocks.{i}.mlp.weight": layers["mlp"]["kernel"][i].T for i in range(4)},
        **{f"blocks.{i}.norm.weight": layers["norm"]["scale"][i] for i in range(4)},
        "fc.weight": tree["head"]["kernel"].T,
    }


def updates_by_step(params, spec):
    rates = {"train": 1.0, "plain": 7.0}
    groups = {name: optax.sgd(rates[name]) for name in unifreeze.plan(params, spec).groups}
    tx = unifreeze.optimizer(params, spec, groups)

    def step(state, _):
        return tx.update(params, state)[::-1]

    updates = jax.jit(lambda: jax.lax.scan(step, tx.init(params), length=3)[1])()
    return [jax.tree.map(lambda x, n=n: np.asarray(x)[n], updates) for n in range(3)]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("train fc.weight[[1, 2, 6]] until 2; train blocks[[0, 3]] from 1", ["[1, 2, 6]", "until"]),
        (
            "train ** except fc layerwise 0.5; set blocks[1:] lr 3; set @norm as plain",
            ["layerwise"],
        ),
        ("train embed, blocks layerwise 0.5; set embed.weight[[3, 8]] as plain", ["[3, 8]"]),
    ],
)
def test_port(spec, words):
    ported = unifreeze.port(spec, LISTED, STACKED)
    assert [word for word in words if word not in str(ported)] == []
    for ours, theirs in zip(
        updates_by_step(STACKED, ported), updates_by_step(LISTED, spec), strict=True
    ):
        np.testing.assert_equal(as_listed(ours), theirs)
