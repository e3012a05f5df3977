"""What is compared with what, and the targets."""

from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import model
import recipes


@cache
def _weights(make, *args):
    return make(*args)


def _contenders(weights, batch, makers):
    # Each has its own copy, because the steps donate their parameters.
    return {name: make(jax.tree.map(jnp.array, weights), batch) for name, make in makers.items()}


def _on_listed(size, makers):
    return _contenders(_weights(model.transformer, size), model.batch(), makers)


def listed(size):
    makers = {
        "unifreeze": recipes.ours,
        "partitioned by hand": recipes.by_hand,
        "multi_transform": recipes.multi_transform,
        "nothing frozen": recipes.nothing_frozen,
    }
    return _on_listed(size, makers)


def nnx(size):
    make = recipes.in_nnx
    makers = {
        "unifreeze": partial(make, by_hand=False),
        "nnx.DiffState": partial(make, by_hand=True),
    }
    return _on_listed(size, makers)


def equinox(size):
    make = recipes.in_equinox
    makers = {
        "unifreeze": partial(make, by_hand=False),
        "eqx.partition": partial(make, by_hand=True),
    }
    return _on_listed(size, makers)


def clipped(size):
    makers = {
        "unifreeze": partial(recipes.ours, clip=True),
        "multi_transform": partial(recipes.multi_transform, clip=True),
    }
    return _on_listed(size, makers)


def stacked(size):
    makers = {
        "unifreeze": recipes.ours,
        "stack split by hand": recipes.by_hand,
        "masked updates": recipes.masked_stack,
    }
    return _contenders(model.transformer(size, stacked=True), model.batch(), makers)


def embedding(size):
    makers = {
        "unifreeze": partial(recipes.ours, spec=f"train embed.weight[-{model.NEW_ROWS}:]"),
        "masked updates": recipes.masked_rows,
    }
    return _contenders(model.table(size), model.batch(size.rows), makers)


def _precomputed(size, spec):
    makers = {
        "unifreeze, precomputed": partial(recipes.precomputed, spec=spec),
        "unifreeze": partial(recipes.ours, spec=spec),
    }
    return _on_listed(size, makers)


STEP_CASES = {
    "listed": listed,
    "nnx": nnx,
    "equinox": equinox,
    "clipped": clipped,
    "stacked": stacked,
    "embedding": embedding,
    "precompute-head": partial(_precomputed, spec="train head"),
    "precompute-blocks": partial(_precomputed, spec=recipes.LAST_TWO),
}

TITLES = {
    "listed": "Listed blocks, last 2 of 12",
    "nnx": "The same in NNX",
    "equinox": "The same in Equinox",
    "clipped": "With clipping and a logged norm",
    "stacked": "Stacked blocks, last 2 of 12",
    "embedding": "16 new rows of an embedding",
    "precompute-head": "Stored trunk, head only",
    "precompute-blocks": "Stored trunk, last 2 blocks",
    "building": "Building an optimizer with 20 groups",
}


class Target(NamedTuple):
    """A bound on `figure` of `over` divided by that of `under`."""

    case: str
    figure: str
    over: str
    under: str
    at_least: float | None = None
    at_most: float | None = None


TARGETS = [
    Target("listed", "step_ms", "unifreeze", "partitioned by hand", at_most=1.05),
    Target("listed", "temp_mb", "unifreeze", "partitioned by hand", at_most=1.05),
    Target("listed", "compile_s", "unifreeze", "partitioned by hand", at_most=1.3),
    Target("nnx", "step_ms", "unifreeze", "nnx.DiffState", at_most=1.05),
    Target("nnx", "temp_mb", "unifreeze", "nnx.DiffState", at_most=1.05),
    Target("nnx", "compile_s", "unifreeze", "nnx.DiffState", at_most=1.3),
    Target("equinox", "step_ms", "unifreeze", "eqx.partition", at_most=1.05),
    Target("equinox", "temp_mb", "unifreeze", "eqx.partition", at_most=1.05),
    Target("equinox", "compile_s", "unifreeze", "eqx.partition", at_most=1.3),
    Target("clipped", "step_ms", "multi_transform", "unifreeze", at_least=3),
    Target("stacked", "step_ms", "masked updates", "unifreeze", at_least=3),
    Target("stacked", "temp_mb", "unifreeze", "masked updates", at_most=0.3),
    Target("stacked", "step_ms", "unifreeze", "stack split by hand", at_most=1.1),
    Target("stacked", "state_mb", "unifreeze", "stack split by hand", at_most=1.001),
    Target("stacked", "compile_s", "unifreeze", "stack split by hand", at_most=2),
    Target("embedding", "step_ms", "masked updates", "unifreeze", at_least=50),
    Target("embedding", "compile_s", "unifreeze", "masked updates", at_most=1.3),
    Target("precompute-head", "step_ms", "unifreeze", "unifreeze, precomputed", at_least=100),
    Target("precompute-blocks", "step_ms", "unifreeze", "unifreeze, precomputed", at_least=2),
    Target(
        "building",
        "build_s",
        "multi_transform, 10,000 leaves",
        "unifreeze, 10,000 leaves",
        at_least=1,
    ),
    Target(
        "building", "build_s", "unifreeze, 100,000 leaves", "unifreeze, 10,000 leaves", at_most=12
    ),
]
