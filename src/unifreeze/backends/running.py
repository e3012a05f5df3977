"""What each framework calls a norm layer's running statistics, and what it keeps beside them."""

import sys
from typing import Any, NamedTuple

import jax

from unifreeze.backends.layouts import instances
from unifreeze.view.leaf import Path

MEAN, VAR = "running_mean", "running_var"

WARM = 10**9
"""Haiku and Equinox divide their averages by `1 - momentum**count`, which by this count is 1."""


class Statistic(NamedTuple):
    of: str
    """`MEAN` or `VAR`: what another framework fills it from."""
    usable: bool = True
    """Whether another framework can be filled from it."""
    constant: int | None = None
    """For bookkeeping, what says that the statistics are settled."""
    debiased_by: Path = ()
    """The layer's count, if inference corrects the stored value with it and the momentum."""


STATISTICS: dict[Path, Statistic] = {
    ("running_mean",): Statistic(MEAN),
    ("running_var",): Statistic(VAR),
    ("num_batches_tracked",): Statistic(MEAN, False, WARM),
    ("mean",): Statistic(MEAN),
    ("var",): Statistic(VAR),
    ("moving_mean",): Statistic(MEAN),
    ("moving_variance",): Statistic(VAR),
    ("mean_ema", "average"): Statistic(MEAN),
    ("mean_ema", "hidden"): Statistic(MEAN, False),
    ("mean_ema", "counter"): Statistic(MEAN, False, WARM),
    ("var_ema", "average"): Statistic(VAR),
    ("var_ema", "hidden"): Statistic(VAR, False),
    ("var_ema", "counter"): Statistic(VAR, False, WARM),
    ("ema_state_index", "0"): Statistic(MEAN),
    ("ema_state_index", "1"): Statistic(VAR),
    ("ema_first_time_index",): Statistic(MEAN, False, 0),
    ("batch_state_index", "0"): Statistic(MEAN, debiased_by=("batch_counter",)),
    ("batch_state_index", "1"): Statistic(VAR, debiased_by=("batch_counter",)),
    ("batch_counter",): Statistic(MEAN, False, WARM),
}


def split_statistic(home: Path) -> tuple[Path, Path]:
    """The layer, and the key into `STATISTICS`, which is empty for any other leaf."""
    # Outside `make_with_state`, an Equinox layer holds its first statistics under `init`.
    plain = (*home[:-2], *(segment for segment in home[-2:] if segment != "init"))
    for length in (2, 1):
        if len(plain) >= length and plain[-length:] in STATISTICS:
            return plain[:-length], plain[-length:]
    return home[:-1], ()


def momenta(tree: Any) -> dict[int, float]:
    """The momentum of each statistic that needs it to be read, by the array's `id`."""
    found = {}
    if eqx := sys.modules.get("equinox"):
        stored = {}
        for state in instances(tree, eqx.nn.State):
            values, markers = state.tree_flatten()
            stored.update(zip(markers, values, strict=True))
        for layer in instances(tree, eqx.nn.BatchNorm):
            if (index := layer.batch_state_index) is not None:
                arrays = jax.tree.leaves((index.init, stored.get(index.marker)))
                found |= {id(array): float(layer.momentum) for array in arrays}
    return found
