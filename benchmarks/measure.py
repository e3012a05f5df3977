"""Times recipes side by side."""

import gc
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import unifreeze


def clock():
    """Process time on a CPU, where it is steadier on a shared machine, and else wall time."""
    return time.process_time() if jax.default_backend() == "cpu" else time.perf_counter()


def peak_bytes(compiled):
    """By XLA's count: arguments, results that reuse no donated argument, and temporary memory."""
    found = compiled.memory_analysis()
    results = found.output_size_in_bytes - found.alias_size_in_bytes
    return found.argument_size_in_bytes + results + found.temp_size_in_bytes


def _megabytes(*trees):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(trees)) / 1e6


class Compiled:
    """A recipe with its own copy of what it donates. A call takes one step and gives the loss."""

    def __init__(self, recipe):
        self.step = jax.jit(recipe.step, donate_argnums=recipe.donated, keep_unused=True)
        self.params, self.state = jax.tree.map(jnp.array, (recipe.params, recipe.state))
        self.batch, self.held = jax.device_put((recipe.batch, recipe.held))
        self.compile_s = math.inf

    def compile(self):
        jax.clear_caches()
        gc.collect()
        start = clock()
        self.compiled = self.step.lower(self.params, self.state, self.batch, *self.held).compile()
        self.compile_s = min(self.compile_s, clock() - start)

    def __call__(self):
        results = self.compiled(self.params, self.state, self.batch, *self.held)
        self.params, self.state, metrics = results
        return metrics[0]

    def figures(self):
        return {
            "compile_s": self.compile_s,
            "peak_mb": peak_bytes(self.compiled) / 1e6,
            "temp_mb": self.compiled.memory_analysis().temp_size_in_bytes / 1e6,
            "weights_mb": _megabytes(self.params, self.held),
            "state_mb": _megabytes(self.state),
        }


def times(calls, seconds, summary=min):
    """Each call's first three losses, and a `summary` of its times in rounds of taking turns.

    Each runs for about `seconds`, and at least three rounds.
    """
    losses = {name: [float(call()) for _ in range(3)] for name, call in calls.items()}
    step_ms, spent = {name: [] for name in calls}, dict.fromkeys(calls, 0.0)
    while due := [name for name in calls if len(step_ms[name]) < 3 or spent[name] < seconds]:
        for name in due:
            count, start = math.ceil(50 / min(step_ms[name], default=50)), clock()
            jax.block_until_ready([calls[name]() for _ in range(count)])
            took = clock() - start
            step_ms[name].append(took / count * 1e3)
            spent[name] += took
    return {
        name: {"step_ms": summary(step_ms[name]), "first_losses": losses[name]} for name in calls
    }


def steps(recipes, compared, seconds):
    """Time and memory for each recipe. The `compared` ones compile twice."""
    calls = {name: Compiled(recipe) for name, recipe in recipes.items()}
    for name in [*calls, *compared]:
        calls[name].compile()
    return {name: found | calls[name].figures() for name, found in times(calls, seconds).items()}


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
