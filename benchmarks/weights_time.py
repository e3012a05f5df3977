"""Times `transfer` and `export` beside the same jobs done with each format's own library."""

import ctypes
import gc
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from weights_formats import FORMATS

import unifreeze

OURS = "unifreeze"
TINY, REALISTIC, SWEPT = 1, 4096, 128
COUNTS = {REALISTIC: (8, 32, SWEPT), TINY: (SWEPT, 512, 2048)}
COUNTS |= dict.fromkeys((16, 64, 256, 1024), (SWEPT,))
"""For a size of array in KiB, how many of them a file has."""

LAYERS, WIDTH, HIDDEN, KEYS, VOCABULARY = 30, 576, 1536, 192, 49_152
BLOCK = {
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEYS, WIDTH),
    "self_attn.v_proj": (KEYS, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}
STACKS = {x: f"model.layers.{x}.{'kernel' if BLOCK[x][1:] else 'scale'}" for x in BLOCK}
OUTSIDE = {
    "model.embed_tokens.weight": ("model.embed_tokens.embedding", (VOCABULARY, WIDTH)),
    "model.norm.weight": ("model.norm.scale", (WIDTH,)),
}


def race(contenders, expected, rounds, outcome=lambda result: result):
    """The least seconds of each, once its `outcome` has been found equal to what is `expected`."""
    for name, run in contenders.items():
        found = outcome(run())
        if found.keys() != expected.keys() or not all(_equal(found[x], expected[x]) for x in found):
            raise SystemExit(f"{name} gives other arrays than it should")
        del found
    seconds = {name: [] for name in contenders}
    for name in [*contenders] * rounds:
        # Users load once, so nothing is compiled yet and no freed memory is waiting.
        jax.clear_caches()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        start = time.perf_counter()
        result = jax.block_until_ready(contenders[name]())
        seconds[name].append(time.perf_counter() - start)
        del result
    return {name: min(found) for name, found in seconds.items()}


def _equal(first, second):
    return first.dtype == second.dtype and np.array_equal(first, second)


def _random(shapes, dtype):
    generator = np.random.default_rng(0)
    return {x: generator.random(shapes[x], np.float32).astype(dtype, copy=False) for x in shapes}


def _shapes(arrays):
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}


def _transfer(path, shapes):
    return unifreeze.transfer(path, shapes)[0]


def one_to_one(names, rounds):
    """Files whose arrays have the names and layouts of the model's."""
    found = []
    for size, count in ((size, count) for size in COUNTS for count in COUNTS[size]):
        print(f"time: {count} arrays of {size} KiB", file=sys.stderr, flush=True)
        keys = [f"layers_{i // 4}.dense_{i % 4}.kernel" for i in range(count)]
        arrays = _random(dict.fromkeys(keys, (size * 2, 128)), np.float32)
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                FORMATS[name].write(path := Path(folder, "weights"), arrays)
                loaders = {OURS: _transfer} | FORMATS[name].loaders
                contenders = {x: partial(loaders[x], path, _shapes(arrays)) for x in loaders}
                seconds = race(contenders, arrays, rounds)
            found.append({"format": name, "kib": size, "count": count, "seconds": seconds})
    return found


def _layers(module):
    return [f"model.layers.{k}.{module}.weight" for k in range(LAYERS)]


def _scanned(get, stack):
    """A scanned model's arrays from those that `get` gives for torch's names."""
    params = {ours: jax.device_put(get(theirs)) for theirs, (ours, _) in OUTSIDE.items()}
    return params | {STACKS[x]: stack([get(name) for name in _layers(x)]) for x in BLOCK}


def _stacked_on_host(layers):
    return jax.device_put(np.stack([layer.T for layer in layers]))


@jax.jit
def _stacked_on_device(layers):
    return jnp.stack([layer.T for layer in layers])


def _load(path, stack):
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return _scanned(file.get_tensor, stack)


def _transposed_on_host(stack):
    return [np.ascontiguousarray(layer.T) for layer in np.asarray(stack)]


def _transposed_on_device(stack):
    return np.asarray(stack.mT if stack.ndim == 3 else stack)


def _export_by_hand(path, params, unstack, sync):
    # A new handle, since off the CPU an array keeps its copy on the host for the next round.
    params = {name: jax.device_put(x, x.sharding) for name, x in params.items()}
    arrays = {theirs: np.asarray(params[ours]) for theirs, (ours, _) in OUTSIDE.items()}
    for module in BLOCK:
        arrays |= zip(_layers(module), unstack(params[STACKS[module]]), strict=True)
    FORMATS["safetensors"].write(path, arrays)
    if sync:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def llama(dtype, rounds):
    """A torch file with SmolLM2-135M's shapes, into a scanned model and out again."""
    from safetensors.numpy import load_file

    print(f"time: a Llama in {dtype}", file=sys.stderr, flush=True)
    shapes = {name: BLOCK[module] for module in BLOCK for name in _layers(module)}
    arrays = _random(shapes | {x: shape for x, (_, shape) in OUTSIDE.items()}, jnp.dtype(dtype))
    params = _scanned(arrays.get, _stacked_on_host)
    with tempfile.TemporaryDirectory() as folder:
        FORMATS["safetensors"].write(like := Path(folder, "torch.safetensors"), arrays)
        loaders = {
            OURS: partial(_transfer, like, _shapes(params)),
            "stacked on the host": partial(_load, like, _stacked_on_host),
            "stacked on the device": partial(_load, like, _stacked_on_device),
        }
        found = {"transfer": race(loaders, params, rounds)}

        def written(write):
            """Each writes a new file, which goes when the result does, after the timing."""
            place = tempfile.TemporaryDirectory(dir=folder)
            write(Path(place.name, like.name))
            return place

        def read(place):
            return load_file(Path(place.name, like.name))

        for job, sync in (("export", False), ("export, with fsync by hand too", True)):
            by_hand = partial(_export_by_hand, params=params, sync=sync)
            writers = {
                OURS: partial(unifreeze.export, params=params, like=like),
                "transposed on the host": partial(by_hand, unstack=_transposed_on_host),
                "transposed on the device": partial(by_hand, unstack=_transposed_on_device),
            }
            contenders = {name: partial(written, write) for name, write in writers.items()}
            found[job] = race(contenders, arrays, rounds, read)
    return [{"job": job, "dtype": dtype, "seconds": seconds} for job, seconds in found.items()]
