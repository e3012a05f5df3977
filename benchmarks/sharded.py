"""Compiles a step of an 8-billion-parameter Llama for 8 simulated devices, from shapes alone.

Nothing is allocated or run. It rewrites its tables in docs/measurements.md.
"""

import math
from dataclasses import replace
from functools import partial

import collectives
import jax
import jax.numpy as jnp
import llama
import loops
import measure
import page
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from model import NEW_ROWS

DEVICES, BLOCKS, BATCH = 8, 4, (8, 512)
CONFIG = replace(llama.LLAMA_8B, vocabulary=llama.LLAMA_8B.vocabulary + NEW_ROWS)


def _elements(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def contenders(dtype):
    """Recipes of shapes. Weights and state are split on their last axis, the batch by row."""
    mesh = jax.make_mesh((DEVICES,), ("data",), (AxisType.Auto,))
    by_row = NamedSharding(mesh, PartitionSpec("data"))

    def shard(like):
        axes = [None] * (like.ndim - 1) + ["data"] if like.ndim else []
        return like.update(sharding=NamedSharding(mesh, PartitionSpec(*axes)))

    params = jax.tree.map(shard, llama.shapes(CONFIG, dtype))
    loss = partial(llama.loss, CONFIG, place=lambda x: jax.lax.with_sharding_constraint(x, by_row))
    halves = {"unifreeze": loops.ours(loss, params, llama.spec(CONFIG, BLOCKS, True), jnp.float32)}
    for name, unroll in (("by hand", False), ("by hand, unrolled", True)):
        split = jax.eval_shape(
            partial(llama.split, blocks=BLOCKS, new_rows=True, unroll=unroll), params
        )
        halves[name] = loops.by_hand(loss, jax.tree.map(shard, split), llama.join)
    batch = (jax.ShapeDtypeStruct(BATCH, jnp.int32, sharding=by_row),) * 2
    for name, one in halves.items():
        recipe = loops.plain(one, batch)
        yield name, recipe._replace(state=jax.tree.map(shard, recipe.state))


def figures(recipe):
    layout = jax.tree.map(lambda like: like.sharding, (recipe.params, recipe.state))
    step = jax.jit(recipe.step, donate_argnums=recipe.donated, out_shardings=(*layout, None))
    compiled = step.lower(recipe.params, recipe.state, recipe.batch, *recipe.held).compile()
    memory, found = compiled.memory_analysis(), collectives.count(compiled.as_text())
    trained, summed = _elements(recipe.params), collectives.summed_elements(found, DEVICES)
    if summed > 1.001 * trained:
        raise SystemExit(f"{summed:,} numbers are summed over devices, and {trained:,} train")
    largest = sorted(found.items(), key=lambda item: -math.prod(item[0][2]))
    return {
        "arguments_mb": memory.argument_size_in_bytes / 1e6,
        "temp_mb": memory.temp_size_in_bytes / 1e6,
        "peak_mb": measure.peak_bytes(compiled) / 1e6,
        "trained": trained,
        "summed": summed,
        "collectives": [[*key, times] for key, times in largest],
    }


def _must_hold_mb(dtype, trained):
    """On one device: the frozen weights, and the trained ones and Adam's moments in float32."""
    frozen = _elements(llama.shapes(CONFIG, dtype)) - trained
    return (frozen * jnp.dtype(dtype).itemsize + trained * 12) / DEVICES / 1e6


def markdown(results):
    rows = []
    for dtype, recipes in results["dtypes"].items():
        for i, (name, found) in enumerate(recipes.items()):
            sizes = [_must_hold_mb(dtype, found["trained"])]
            sizes += [found[key] for key in ("arguments_mb", "temp_mb", "peak_mb")]
            summed = f"{found['summed'] / found['trained']:.4f}"
            gathers = [one for one in found["collectives"] if one[0] == "all-gather"]
            gathered = f"{sum(math.prod(shape) * n for *_, shape, n in gathers) / 1e9:.1f}"
            rows.append(["" if i else dtype, name, *map(page.number, sizes), summed, gathered])
    header = ["weights", "recipe", "must hold, MB", "arguments MB", "temporary MB", "peak MB"]
    made = results["dtypes"]["bfloat16"]["unifreeze"]["collectives"]
    largest = [
        [kind, f"`{dtype}{list(shape)}`", str(times)]
        for wanted in dict.fromkeys(one[0] for one in made)
        for kind, dtype, shape, times in [one for one in made if one[0] == wanted][:3]
    ]
    return "\n\n".join(
        [
            "{devices} simulated CPU devices, jax {jax}. Sizes are for one device.".format(
                **results
            ),
            page.table([*header, "summed / trained", "gathered, billions"], rows),
            "The largest collectives of each kind in unifreeze's bfloat16 step:",
            page.table(["collective", "result on one device", "times in a step"], largest),
        ]
    )


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    dtypes = {
        dtype: {name: figures(recipe) for name, recipe in contenders(dtype)}
        for dtype in ("bfloat16", "float32")
    }
    results = {"devices": DEVICES, "jax": jax.__version__, "dtypes": dtypes}
    print(markdown(results))
    page.publish("sharded", results, markdown(results))


if __name__ == "__main__":
    main()
