"""The steps that the LoRA benchmark compares with hand-written ones."""

from dataclasses import replace
from functools import partial
from operator import itemgetter

import jax
import llama
import loops
import lora_by_hand
import model
from lora_settings import EIGHT_BITS, OURS, RULE, factor

CONFIG = replace(llama.SMOLLM2, depth=8, vocabulary=model.VOCABULARY)
TIED = replace(llama.SMOLLM2, depth=1)
BATCH = (2, 64)


def with_first_factors(halves):
    """unifreeze's halves, with the factors that every contender starts from."""

    def start(path, like):
        return factor(jax.tree_util.keystr(path, simple=True, separator="."), like.shape)

    return halves._replace(trainable=jax.tree.map_with_path(start, halves.trainable))


def ours(loss, params, spec, bits=None):
    return with_first_factors(loops.ours(loss, params, spec, key=jax.random.key(0), bits=bits))


def matrices_mb(frozen):
    """Everything in a frozen half but its norms. That includes the scales of 8-bit matrices."""
    leaves = jax.tree.leaves_with_path(frozen)
    return sum(x.nbytes for path, x in leaves if "norm" not in jax.tree_util.keystr(path)) / 1e6


def _layers(stack, count):
    return [jax.tree.map(itemgetter(i), stack) for i in range(count)]


def _split_by_hand(factors, weights, count):
    """The last layers as a stack of their own, and each in arrays of its own."""
    for name, unroll in [("by hand", False), ("by hand, unrolled", True)]:
        first, last = model.split_stack(weights["blocks"], count, unroll)
        own = _layers(factors["blocks"], count) if unroll else [factors["blocks"]]
        yield name, ({"blocks": [{}, *own]}, weights | {"blocks": first + last})


def _recipes(config, weights, spec, with_bits, split=None):
    loss = partial(llama.loss, config)
    halves = {OURS: ours(loss, weights, spec)}
    parts = lora_by_hand.factors_in(halves[OURS].trainable), weights
    for name, own in _split_by_hand(*parts, split) if split else [("by hand", parts)]:
        halves[name] = lora_by_hand.halves(config, *own)
    if with_bits:
        halves[EIGHT_BITS] = ours(loss, weights, spec, bits=8)
    return {name: loops.plain(one, llama.batch(config, *BATCH)) for name, one in halves.items()}


def _blocks(scanned, last, attention):
    weights = llama.random(CONFIG)
    if not scanned:
        weights["blocks"] = _layers(weights["blocks"], CONFIG.depth)
    selector = (f"blocks[-{last}:]" if last else "blocks[:]") + ".attention" * attention
    return _recipes(CONFIG, weights, f"train {selector} {RULE}", not attention, scanned and last)


def _tied():
    return _recipes(TIED, llama.random(TIED), f"train embed {RULE}", with_bits=True)


def _flax(scanned):
    import lora_qwix

    return lora_qwix.recipes(scanned)


# unifreeze writes out a loop over up to 4 adapted layers, so one case has more.
CASES = {
    "Scanned, all layers, attention": partial(_blocks, True, None, True),
    "Scanned, all layers, all linear": partial(_blocks, True, None, False),
    "Scanned, last 3, attention": partial(_blocks, True, 3, True),
    "Scanned, last 3, all linear": partial(_blocks, True, 3, False),
    "Scanned, last 6, all linear": partial(_blocks, True, 6, False),
    "Listed, all layers, attention": partial(_blocks, False, None, True),
    "Listed, all layers, all linear": partial(_blocks, False, None, False),
    "Listed, last 3, attention": partial(_blocks, False, 3, True),
    "Listed, last 3, all linear": partial(_blocks, False, 3, False),
    "Tied table": _tied,
    "Flax, scanned": partial(_flax, True),
    "Flax, listed": partial(_flax, False),
}
