"""The bounds that the figures are held to."""

from typing import NamedTuple

import jax
import llama
from cases import DEEP, LOOP_CASES

BY_HAND = ("by hand", "by hand, unrolled")
SPLIT = ("stack split by hand", "stack split by hand, unrolled")


class Target(NamedTuple):
    """A bound on `figure` of `over` divided by that of `under`.

    `under` may be several recipes, of which the best counts, or a number.
    """

    case: str
    figure: str
    over: str
    under: str | tuple | float
    at_least: float | None = None
    at_most: float | None = None

    def recipes(self, found):
        """The names in `found` that are compared, `over` first."""
        under = self.under if isinstance(self.under, tuple) else (self.under,)
        return [name for name in (self.over, *under) if name in found]

    def ratio(self, found):
        over, *under = (found[name][self.figure] for name in self.recipes(found))
        return over / (min(under) if under else self.under)


def _master_bound_mb():
    """2 bytes for each parameter of the bfloat16 stack's model, and 4 for each trained one."""
    shapes = llama.shapes(DEEP, "bfloat16")
    every, blocks = (sum(x.size for x in jax.tree.leaves(t)) for t in (shapes, shapes["blocks"]))
    return (2 * every + 4 * (2 * blocks // DEEP.depth)) / 1e6


def _like_by_hand(case, own):
    bounds = {"step_ms": 1.05, "temp_mb": 1.05, "compile_s": 1.3}
    return [Target(case, figure, "unifreeze", own, at_most=most) for figure, most in bounds.items()]


def _host(case, own):
    for suffix in ("", ", compact"):
        whole = f"unifreeze, whole trees{suffix}"
        yield Target(case, "step_ms", whole, own, at_most=1.1)
        yield Target(case, "step_ms", f"unifreeze, halves{suffix}", whole, at_most=0.6)


TARGETS = [
    *(Target(case, "peak_mb", "unifreeze", BY_HAND, at_most=1.1) for case in LOOP_CASES),
    Target("tied", "peak_mb", "unifreeze", BY_HAND, at_most=1.1),
    Target("tied", "step_ms", "unifreeze", BY_HAND, at_most=1.1),
    Target("experts", "peak_mb", "unifreeze", BY_HAND, at_most=1.15),
    Target("experts", "step_ms", "unifreeze", BY_HAND, at_most=1.2),
    Target("ragged", "peak_mb", "unifreeze", BY_HAND, at_most=1.15),
    Target("ragged", "step_ms", "unifreeze", BY_HAND, at_most=1.2),
    Target("bfloat16", "weights_mb", "unifreeze", _master_bound_mb(), at_most=1),
    *_like_by_hand("listed", "partitioned by hand"),
    *_like_by_hand("nnx", "nnx.DiffState"),
    *_like_by_hand("equinox", "eqx.partition"),
    Target("stacked", "temp_mb", "unifreeze", "masked updates", at_most=0.3),
    Target("stacked", "step_ms", "unifreeze", SPLIT, at_most=1.1),
    Target("stacked", "state_mb", "unifreeze", SPLIT, at_most=1.001),
    Target("stacked", "compile_s", "unifreeze", SPLIT, at_most=2),
    Target("stacked", "temp_mb", "unifreeze, its apply_updates", "unifreeze", at_most=1),
    Target("embedding", "step_ms", "masked updates", "unifreeze", at_least=50),
    Target("embedding", "compile_s", "unifreeze", "masked updates", at_most=1.3),
    Target("precompute-head", "step_ms", "unifreeze", "unifreeze, precomputed", at_least=100),
    Target("precompute-blocks", "step_ms", "unifreeze", "unifreeze, precomputed", at_least=2),
    *_host("host-haiku", "multi_transform"),
    *_host("host-linen", "multi_transform"),
    *_host("host-nnx", "nnx.DiffState"),
    *_host("host-equinox", "eqx.partition"),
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
