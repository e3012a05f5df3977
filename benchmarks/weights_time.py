"""Times `transfer` and `export` beside the same jobs done with each format's own library."""

import ctypes
import gc
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from weights_formats import FORMATS

import unifreeze

OURS, SYNCED = "unifreeze", ", with fsync"
TINY, REALISTIC, SWEPT = 1, 4096, 128
COUNTS = {REALISTIC: (8, 32, SWEPT), TINY: (SWEPT, 512, 2048)}
COUNTS |= dict.fromkeys((16, 64, 256, 1024), (SWEPT,))
"""For a size of array in KiB, how many of them a file has."""


class Llama(NamedTuple):
    layers: int
    width: int
    hidden: int
    keys: int
    vocabulary: int

    @property
    def block(self):
        """The shapes of one block's weights in torch."""
        return {
            "input_layernorm": (self.width,),
            "post_attention_layernorm": (self.width,),
            "self_attn.q_proj": (self.width, self.width),
            "self_attn.k_proj": (self.keys, self.width),
            "self_attn.v_proj": (self.keys, self.width),
            "self_attn.o_proj": (self.width, self.width),
            "mlp.gate_proj": (self.hidden, self.width),
            "mlp.up_proj": (self.hidden, self.width),
            "mlp.down_proj": (self.width, self.hidden),
        }

    @property
    def stacks(self):
        """For each stack of the scanned model, torch's names for its layers."""
        return {
            f"model.layers.{module}.{'kernel' if shape[1:] else 'scale'}": [
                f"model.layers.{k}.{module}.weight" for k in range(self.layers)
            ]
            for module, shape in self.block.items()
        }

    @property
    def torch_shapes(self):
        stacks = zip(self.stacks.values(), self.block.values(), strict=True)
        outside = zip(OUTSIDE.values(), [(self.vocabulary, self.width), (self.width,)], strict=True)
        return {name: shape for names, shape in stacks for name in names} | dict(outside)


OUTSIDE = {
    "model.embed_tokens.embedding": "model.embed_tokens.weight",
    "model.norm.scale": "model.norm.weight",
}
LLAMAS = {
    "SmolLM2-135M": Llama(30, 576, 1536, 192, 49_152),
    "4 blocks of Llama 3.2 1B": Llama(4, 2048, 8192, 512, 8192),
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
    for size, count in ((kib, n) for kib, counts in COUNTS.items() for n in counts):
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


def _scanned(model, get, stack):
    """A scanned model's arrays from those that `get` gives for torch's names."""
    params = {ours: jax.device_put(get(theirs)) for ours, theirs in OUTSIDE.items()}
    return params | {ours: stack(list(map(get, names))) for ours, names in model.stacks.items()}


def _stacked_on_host(layers):
    return jax.device_put(np.stack([layer.T for layer in layers]))


@jax.jit
def _stacked_on_device(layers):
    return jnp.stack([layer.T for layer in layers])


def _load(model, path, stack):
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return _scanned(model, file.get_tensor, stack)


def _transposed_on_host(stack):
    return [np.ascontiguousarray(layer.T) for layer in np.asarray(stack)]


def _transposed_on_device(stack):
    return np.asarray(stack.mT if stack.ndim == 3 else stack)


def _export_by_hand(path, model, params, unstack, sync):
    # A new handle, since off the CPU an array keeps its copy on the host for the next round.
    params = {name: jax.device_put(x, x.sharding) for name, x in params.items()}
    arrays = {theirs: np.asarray(params[ours]) for ours, theirs in OUTSIDE.items()}
    for ours, names in model.stacks.items():
        arrays |= zip(names, unstack(params[ours]), strict=True)
    FORMATS["safetensors"].write(path, arrays)
    if sync:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def llama(title, rounds):
    """A torch file of random bfloat16 weights, into a scanned model and out again."""
    from safetensors.numpy import load_file

    print(f"time: {title}", file=sys.stderr, flush=True)
    model = LLAMAS[title]
    arrays = _random(model.torch_shapes, jnp.bfloat16)
    params = _scanned(model, arrays.get, _stacked_on_host)
    with tempfile.TemporaryDirectory() as folder:
        FORMATS["safetensors"].write(like := Path(folder, "torch.safetensors"), arrays)
        loaders = {
            OURS: partial(_transfer, like, _shapes(params)),
            "stacked on the host": partial(_load, model, like, _stacked_on_host),
            "stacked on the device": partial(_load, model, like, _stacked_on_device),
        }
        found = {"transfer": race(loaders, params, rounds)}

        def written(write):
            """Each writes a new file, which goes when the result does, after the timing."""
            place = tempfile.TemporaryDirectory(dir=folder)
            write(Path(place.name, like.name))
            return place

        def read(place):
            return load_file(Path(place.name, like.name))

        by_hand = partial(_export_by_hand, model=model, params=params)
        ways = {"on the host": _transposed_on_host, "on the device": _transposed_on_device}
        writers = {OURS: partial(unifreeze.export, params=params, like=like)} | {
            f"transposed {place}{SYNCED * sync}": partial(by_hand, unstack=unstack, sync=sync)
            for place, unstack in ways.items()
            for sync in (False, True)
        }
        contenders = {name: partial(written, write) for name, write in writers.items()}
        found["export"] = seconds = race(contenders, arrays, rounds, read)
    found["export, both with fsync"] = {
        name: x for name, x in seconds.items() if name == OURS or name.endswith(SYNCED)
    }
    return found
