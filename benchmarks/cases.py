"""What is compared with what."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import experts
import host
import jax.numpy as jnp
import llama
import loops
import model
import recipes

import unifreeze

WHOLE, HALVES, HOST, BUILDING = "Whole trees", "Halves", "Host time", "Building an optimizer"


class Case(NamedTuple):
    section: str
    title: str
    contenders: Callable | None
    """Gives recipes by name, for a `model.Size`; for host time, calls by name."""
    sizes: tuple = ("1x",)


_transformer = cache(model.transformer)


def _on_transformer(stacked, makers):
    def contenders(size):
        weights = _transformer(size, stacked)
        return {name: make(weights, model.batch()) for name, make in makers.items()}

    return contenders


def _in(framework, own):
    makers = {"unifreeze": partial(framework, by_hand=False), own: partial(framework, by_hand=True)}
    return _on_transformer(False, makers)


def _precomputed(spec):
    makers = {
        "unifreeze, precomputed": partial(recipes.precomputed, spec=spec),
        "unifreeze": partial(recipes.ours, spec=spec),
    }
    return _on_transformer(False, makers)


def _embedding(size):
    weights, batch = model.table(size), model.batch(size.rows)
    return {
        "unifreeze": recipes.ours(weights, batch, f"train embed.weight[-{model.NEW_ROWS}:]"),
        "masked updates": recipes.masked_rows(weights, batch),
    }


def _halves(loop, stacked, size):
    weights = _transformer(size, stacked)
    halves = {
        "unifreeze": loops.ours(model.loss, weights, recipes.LAST_TWO),
        "by hand": loops.by_hand(model.loss, model.split(weights), model.join),
    }
    if stacked:
        unrolled = model.split(weights, unroll=True)
        halves["by hand, unrolled"] = loops.by_hand(model.loss, unrolled, model.join)
    return {name: loop(one, model.batch()) for name, one in halves.items()}


def _llama(config, dtype, blocks, new_rows, _):
    weights, loss = llama.random(config, dtype), partial(llama.loss, config)
    split = partial(llama.split, weights, blocks, new_rows)
    halves = {
        "unifreeze": loops.ours(loss, weights, llama.spec(config, blocks, new_rows), jnp.float32),
        "by hand": loops.by_hand(loss, split(), llama.join),
    }
    if blocks:
        halves["by hand, unrolled"] = loops.by_hand(loss, split(unroll=True), llama.join)
    return {name: loops.plain(one, llama.batch(config, 2, 64)) for name, one in halves.items()}


def _experts(mix, _):
    weights, loss = experts.weights(), partial(experts.loss, mix)
    halves = {
        "unifreeze": loops.ours(loss, weights, experts.SPEC),
        "by hand": loops.by_hand(loss, experts.split(weights), experts.join),
    }
    return {name: loops.plain(one, experts.batch()) for name, one in halves.items()}


LOOPS = {
    "plain": ("donated", loops.plain),
    "not-donated": ("not donated", loops.not_donated),
    "microbatches": ("4 microbatches in a scan", loops.microbatches),
    "multi-steps": ("MultiSteps", loops.multi_steps),
    "loss-scaled": ("loss-scaled", loops.loss_scaled),
    "dpo": ("DPO", loops.dpo),
    "per-example": ("per-example gradients", loops.per_example),
}
LOOP_CASES = {
    f"{layout}-{name}": Case(
        HALVES,
        f"{layout.title()}, {title}",
        partial(_halves, loop, layout == "stacked"),
        ("1x", "10x") if (layout, name) == ("stacked", "plain") else ("1x",),
    )
    for layout in ("listed", "stacked")
    for name, (title, loop) in LOOPS.items()
}
TIED = replace(llama.SMOLLM2, depth=1, vocabulary=llama.SMOLLM2.vocabulary + model.NEW_ROWS)
DEEP = replace(llama.SMOLLM2, vocabulary=model.VOCABULARY)
_LISTED = {
    "unifreeze": recipes.ours,
    "partitioned by hand": recipes.by_hand,
    "multi_transform": recipes.multi_transform,
    "nothing frozen": recipes.nothing_frozen,
}
_CLIPPED = {
    "unifreeze": partial(recipes.ours, clip=True),
    "multi_transform": partial(recipes.multi_transform, clip=True),
}
_STACKED = {
    "unifreeze": recipes.ours,
    "unifreeze, its apply_updates": partial(recipes.ours, apply=unifreeze.apply_updates),
    "stack split by hand": recipes.by_hand,
    "stack split by hand, unrolled": partial(recipes.by_hand, unroll=True),
    "masked updates": recipes.masked_stack,
}

CASES = LOOP_CASES | {
    "tied": Case(HALVES, "16 rows of a tied table", partial(_llama, TIED, jnp.float32, 0, True)),
    "experts": Case(HALVES, "2 of 16 experts, einsum", partial(_experts, experts.dense)),
    "ragged": Case(HALVES, "2 of 16 experts, ragged_dot", partial(_experts, experts.ragged)),
    "bfloat16": Case(
        HALVES, "bfloat16 stack, last 2 of 30", partial(_llama, DEEP, jnp.bfloat16, 2, False)
    ),
    "listed": Case(WHOLE, "Listed blocks, last 2 of 12", _on_transformer(False, _LISTED)),
    "nnx": Case(WHOLE, "The same in NNX", _in(recipes.in_nnx, "nnx.DiffState")),
    "equinox": Case(WHOLE, "The same in Equinox", _in(recipes.in_equinox, "eqx.partition")),
    "clipped": Case(WHOLE, "With clipping and a logged norm", _on_transformer(False, _CLIPPED)),
    "stacked": Case(WHOLE, "Stacked blocks, last 2 of 12", _on_transformer(True, _STACKED)),
    "embedding": Case(WHOLE, "16 new rows of an embedding", _embedding),
    "precompute-head": Case(WHOLE, "Stored trunk, head only", _precomputed("train head")),
    "precompute-blocks": Case(WHOLE, "Stored trunk, last 2 blocks", _precomputed(recipes.LAST_TWO)),
    "host-haiku": Case(HOST, "1,000 arrays in Haiku", host.in_haiku),
    "host-linen": Case(HOST, "1,000 arrays in linen", host.in_linen),
    "host-nnx": Case(HOST, "1,000 arrays in NNX", host.in_nnx),
    "host-equinox": Case(HOST, "1,000 arrays in Equinox", host.in_equinox),
    "building": Case(BUILDING, "An optimizer with 20 groups", None),
}
