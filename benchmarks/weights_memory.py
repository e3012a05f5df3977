"""Measures what loading and saving need above the model, each case in a process of its own."""

import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from weights_formats import FORMATS

import unifreeze

LAYERS, LAYER_BYTES, OUTPUTS = 16, 2**26, 8192
LAST, MOST, ALL = "train layers[-1]", "train layers[1:]", "train layers"
TRAINED = {LAST: range(LAYERS - 1, LAYERS), MOST: range(1, LAYERS), ALL: range(LAYERS)}


class Case(NamedTuple):
    job: str
    model: str = "stack"
    """A "stack", "listed" layers, or the "halves" of a stack."""
    form: str = ""
    """That of the checkpoint, if the job has one: "stack", "listed", or listed as in "torch"."""
    format: str = "safetensors"
    spec: str = LAST
    dtype: str = "float32"


def _cases(dtype, formats):
    cases = {
        f"`transfer`, {name}, {text}": Case("transfer", form=form, format=name)
        for name in formats
        for form, text in (("stack", "stacked"), ("torch", "listed and transposed"))
    }
    cases |= {
        "`save` of one layer": Case("save"),
        "`save` of one layer, from halves": Case("save", "halves"),
        "`save` of all": Case("save", spec=ALL),
        "`save` of all but one, from halves": Case("save", "halves", spec=MOST),
        "`save(base=model)`": Case("save on a base"),
        "`save(base=path)`": Case("save on a base", form="stack"),
        "`restore` of one layer": Case("restore"),
        "`restore` of one layer, onto halves": Case("restore", "halves"),
        "`restore` of all": Case("restore", spec=ALL),
        "`export`, stacked": Case("export", form="stack"),
        "`export`, listed and transposed": Case("export", form="torch"),
    }
    return {name: case._replace(dtype=dtype) for name, case in cases.items()}


_FEW = ("`transfer`", "`save` of one layer", "`restore` of one", "`export`, listed")
MODELS = {
    "one stack": _cases("float32", FORMATS),
    "one stack, bfloat16": {
        name: case
        for name, case in _cases("bfloat16", ["safetensors"]).items()
        if name.startswith(_FEW)
    },
    "listed layers": {
        "`transfer`, safetensors, stacked": Case("transfer", "listed", "stack"),
        "`transfer`, safetensors, listed": Case("transfer", "listed", "listed"),
        "`transfer`, safetensors, listed and transposed": Case("transfer", "listed", "torch"),
        "`save` of one layer": Case("save", "listed"),
        "`restore` of one layer": Case("restore", "listed"),
        "`export`, listed and transposed": Case("export", "listed", "torch"),
    },
}


def _shapes(form, dtype):
    shape = LAYER_BYTES // jnp.dtype(dtype).itemsize // OUTPUTS, OUTPUTS
    if form in ("stack", "halves"):
        return {"layers.dense.kernel": jax.ShapeDtypeStruct((LAYERS, *shape), dtype)}
    name, shape = ("weight", shape[::-1]) if form == "torch" else ("kernel", shape)
    return {f"layers.{k}.dense.{name}": jax.ShapeDtypeStruct(shape, dtype) for k in range(LAYERS)}


def _bits(form, dtype, tuned):
    """The bits of each layer in turn. Those that are `tuned` have other values."""
    first = np.random.default_rng(0).random(LAYER_BYTES // jnp.dtype(dtype).itemsize, np.float32)
    first = first.astype(dtype).view(f"u{jnp.dtype(dtype).itemsize}").reshape(-1, OUTPUTS)
    first = np.ascontiguousarray(first.T) if form == "torch" else first
    layer = np.empty_like(first)
    return (np.bitwise_xor(first, k + LAYERS * (k in tuned), out=layer) for k in range(LAYERS))


def _layers(arrays):
    return [x for array in map(np.asarray, arrays) for x in array.reshape(-1, *array.shape[-2:])]


def _arrays(form, dtype, tuned=()):
    """A model of this form on the host."""
    arrays = {name: np.empty(x.shape, x.dtype) for name, x in _shapes(form, dtype).items()}
    for layer, bits in zip(_layers(arrays.values()), _bits(form, dtype, tuned), strict=True):
        layer[...] = bits.view(layer.dtype)
    return arrays


def _model(case, tuned=()):
    params = jax.tree.map(jnp.array, _arrays(case.model, case.dtype, tuned))
    return unifreeze.partition(params, case.spec) if case.model == "halves" else params


def _prepare(case, checkpoint, out):
    """The call to measure."""
    if case.job == "transfer":
        if case.format == "Orbax":
            importlib.import_module("tensorstore")
        return lambda: unifreeze.transfer(checkpoint, _shapes(case.model, case.dtype))[0]
    params = _model(case, TRAINED[case.spec])
    if case.job == "export":
        return partial(unifreeze.export, out, params, checkpoint)
    if case.job == "restore":
        unifreeze.save(out, params, case.spec)
        del params
        return partial(unifreeze.restore, out, _model(case))
    base = (checkpoint or _model(case)) if case.job == "save on a base" else None
    return partial(unifreeze.save, out, params, case.spec, base=base)


def _is_right(case, result, out):
    from safetensors.numpy import load_file

    tuned = () if case.job == "transfer" else TRAINED[case.spec]
    form = case.form if case.job == "export" else case.model
    expected = _bits(form, case.dtype, tuned)
    if case.job.startswith("save"):
        arrays, expected = load_file(out).values(), islice(expected, tuned.start, None)
    else:
        result = load_file(out) if case.job == "export" else result
        result = unifreeze.combine(*result) if form == "halves" else result
        arrays = [result[name] for name in _shapes(form, case.dtype)]
    pairs = zip(_layers(arrays), expected, strict=True)
    return all(np.array_equal(layer.view(bits.dtype), bits) for layer, bits in pairs)


def _resident(field):
    status = Path("/proc/self/status").read_text("utf-8")
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024


def _with_host_peak(call):
    """What `call` gives, and the most by which resident memory rose meanwhile."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = peak = _resident("VmRSS")
    if has_high_water_mark():
        return call(), _resident("VmHWM") - before
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(call)
        while not job.done():
            peak = max(peak, _resident("VmRSS"))
    return job.result(), peak - before


def has_high_water_mark():
    """Starts it again. Some sandboxes have none, and there resident memory is polled."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5", "utf-8")
        return "VmHWM" in Path("/proc/self/status").read_text("utf-8")
    return False


def _measure(case, checkpoint):
    device = jax.devices()[0]
    jax.jit(jnp.sin)(np.ones(4)).block_until_ready()
    with tempfile.TemporaryDirectory() as folder:
        call = _prepare(case, checkpoint, out := Path(folder, "out.safetensors"))
        gc.collect()
        jax.block_until_ready(jax.live_arrays())
        if stats := device.platform != "cpu" and device.memory_stats():
            # A device's peak cannot be started again, so its memory is filled up to that.
            gap = stats["peak_bytes_in_use"] - stats["bytes_in_use"]
            _ballast = jax.device_put(np.zeros(gap, np.uint8)).block_until_ready()
            stats = device.memory_stats()
        result, host = _with_host_peak(lambda: jax.block_until_ready(call()))
        made = sum(x.nbytes for x in jax.tree.leaves(result) if isinstance(x, jax.Array))
        found = {"host": host - made * (device.platform == "cpu")}
        if stats:
            peak = device.memory_stats()["peak_bytes_in_use"]
            found["device"] = peak - stats["bytes_in_use"] - made
        if not _is_right(case, result, out):
            raise SystemExit(f"{case} gives other arrays than it should")
    return {place: count / LAYER_BYTES for place, count in found.items()}


def _in_a_new_process(case, checkpoint):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, case, checkpoint).result()


def peaks(formats):
    """For each model and case, the layers' worth of memory above the models that must exist."""
    cases = {x for own in MODELS.values() for x in own.values() if x.format in formats}
    by_checkpoint = {}
    for case in sorted(cases):
        by_checkpoint.setdefault((case.form, case.format, case.dtype), []).append(case)
    # Memory does not depend on what else runs, so several are measured at once.
    workers = min(len(os.sched_getaffinity(0)), 6)

    def run(form, format, dtype):
        with tempfile.TemporaryDirectory() as folder:
            if checkpoint := form and Path(folder, "weights"):
                FORMATS[format].write(checkpoint, _arrays(form, dtype))
            own = by_checkpoint[form, format, dtype]
            print("memory:", dtype, form and f"{format}, {form}", file=sys.stderr, flush=True)
            jobs = {case: processes.submit(_in_a_new_process, case, checkpoint) for case in own}
            return {case: job.result() for case, job in jobs.items()}

    with ThreadPoolExecutor(workers) as processes, ThreadPoolExecutor(workers) as files:
        groups = files.map(lambda key: run(*key), by_checkpoint)
        found = {case: peak for group in groups for case, peak in group.items()}
    return {
        model: {name: found[case] for name, case in own.items() if case in found}
        for model, own in MODELS.items()
    }
