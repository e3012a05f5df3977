"""Times recipes side by side."""

import gc
import itertools
import math
import time

import jax
import numpy as np
import optax

import unifreeze


def clock():
    """Process time on a CPU, where it is steadier on a shared machine, and else wall time."""
    return time.process_time() if jax.default_backend() == "cpu" else time.perf_counter()


class _Contender:
    def __init__(self, recipe):
        self.step, self.params, self.state, batch = recipe
        self.batch = jax.device_put(batch)
        self.compile_s = self.step_s = math.inf

    def compile(self):
        jax.clear_caches()
        gc.collect()
        start = clock()
        step = jax.jit(self.step, donate_argnums=(0, 1))
        self.compiled = step.lower(self.params, self.state, self.batch).compile()
        self.compile_s = min(self.compile_s, clock() - start)

    def run(self, steps):
        start = clock()
        for _ in range(steps):
            self.params, self.state, metrics = self.compiled(self.params, self.state, self.batch)
        jax.block_until_ready((self.params, self.state, metrics))
        self.step_s = min(self.step_s, (clock() - start) / steps)
        return float(metrics[0])


def steps(recipes, compared, seconds):
    """Figures for each recipe: the least of several rounds, in which the recipes take turns.

    The `compared` ones compile twice. Each runs for about `seconds`, and at least three rounds.
    """
    contenders = {name: _Contender(recipe) for name, recipe in recipes.items()}
    for name in [*contenders, *compared]:
        contenders[name].compile()
    losses = {name: [one.run(1), one.run(1)] for name, one in contenders.items()}

    spent = dict.fromkeys(contenders, 0.0)
    for round_number in itertools.count():
        due = [name for name in contenders if round_number < 3 or spent[name] < seconds]
        if not due:
            break
        for name in due:
            start = clock()
            contenders[name].run(math.ceil(0.05 / contenders[name].step_s))
            spent[name] += clock() - start

    return {
        name: {
            "step_ms": one.step_s * 1e3,
            "compile_s": one.compile_s,
            "temp_mb": one.compiled.memory_analysis().temp_size_in_bytes / 1e6,
            "state_mb": sum(leaf.nbytes for leaf in jax.tree.leaves(one.state)) / 1e6,
            "first_losses": losses[name],
        }
        for name, one in contenders.items()
    }


GROUPS = 20


def _ours(params, transforms):
    spec = [f"train {name} as {name}" for name in params]
    return unifreeze.optimizer(params, spec, transforms).init(params)


def _multi_transform(params, transforms):
    labels = {name: jax.tree.map(lambda _, n=name: n, part) for name, part in params.items()}
    return optax.multi_transform(transforms, labels).init(params)


def building():
    """Seconds to make and initialise an optimizer with 20 groups, for a tree not seen before.

    The groups use SGD, which has no state: allocating Adam's takes the same, far longer, time in
    both, and would hide the difference.
    """
    contenders = {
        "unifreeze, 10,000 leaves": (_ours, 10_000),
        "multi_transform, 10,000 leaves": (_multi_transform, 10_000),
        "unifreeze, 100,000 leaves": (_ours, 100_000),
    }
    least = dict.fromkeys(contenders, math.inf)
    for trial, (name, (build, leaves)) in enumerate([*contenders.items()] * 3):
        params = {
            f"part{trial}{chr(ord('a') + group)}": {
                f"layer_{i}": {"kernel": np.ones((2, 2), "f"), "bias": np.ones(2, "f")}
                for i in range(leaves // GROUPS // 2)
            }
            for group in range(GROUPS)
        }
        transforms = {group: optax.sgd(1e-4) for group in params}
        gc.collect()
        start = clock()
        build(params, transforms)
        least[name] = min(least[name], clock() - start)
    return {name: {"build_s": seconds} for name, seconds in least.items()}
