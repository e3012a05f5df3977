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
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from weights_formats import FORMATS

import unifreeze

LAYERS, LAYER_BYTES, OUTPUTS = 16, 2**26, 8192
LAST, ALL = "train layers[-1]", "train layers"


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
        "`save` of all but one, from halves": Case("save", "halves", spec="train layers[1:]"),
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


def _arrays(form, dtype, tuned=()):
    """A model of this form on the host. The layers that are `tuned` have other values."""
    dtype = jnp.dtype(dtype)
    shape = LAYER_BYTES // dtype.itemsize // OUTPUTS, OUTPUTS
    first = np.random.default_rng(0).random(shape, np.float32).astype(dtype)
    first = np.ascontiguousarray(first.T) if form == "torch" else first
    bits, stack = first.view(f"u{dtype.itemsize}"), np.empty((LAYERS, *first.shape), dtype)
    for k in range(LAYERS):
        np.bitwise_xor(bits, k + LAYERS * (k in tuned), out=stack[k].view(bits.dtype))
    if form in ("stack", "halves"):
        return {"layers.dense.kernel": stack}
    name = "weight" if form == "torch" else "kernel"
    return {f"layers.{k}.dense.{name}": layer for k, layer in enumerate(stack)}


def _model(case, tuned=()):
    params = jax.tree.map(jnp.array, _arrays(case.model, case.dtype, tuned))
    return unifreeze.partition(params, case.spec) if case.model == "halves" else params


def _prepare(case, checkpoint, out):
    """The call to measure, which gives the model that it makes, and a check of what it did."""
    from safetensors.numpy import load_file

    trained = range({LAST: LAYERS - 1, ALL: 0}.get(case.spec, 1), LAYERS)

    def is_model(params, tuned=()):
        params = unifreeze.combine(*params) if case.model == "halves" else params
        return _equal(params, _arrays(case.model, case.dtype, tuned))

    def is_saved(_):
        saved = _arrays("listed", case.dtype, trained).values()
        [found] = load_file(out).values()
        layers = found.reshape(len(trained), -1, OUTPUTS)
        return _equal(dict(enumerate(layers)), dict(enumerate([*saved][trained.start :])))

    if case.job == "transfer":
        arrays = _arrays(case.model, case.dtype)
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
        if case.format == "Orbax":
            importlib.import_module("tensorstore")
        return lambda: unifreeze.transfer(checkpoint, shapes)[0], is_model
    if case.job == "restore":
        unifreeze.save(out, _model(case, trained), case.spec)
        base = _model(case)
        return lambda: unifreeze.restore(out, base), lambda found: is_model(found, trained)
    params = _model(case, trained)
    if case.job == "export":
        return (
            lambda: unifreeze.export(out, params, checkpoint),
            lambda _: _equal(load_file(out), _arrays(case.form, case.dtype, trained)),
        )
    base = (checkpoint or _model(case)) if case.job == "save on a base" else None
    return lambda: unifreeze.save(out, params, case.spec, base=base), is_saved


def _equal(found, expected):
    return found.keys() == expected.keys() and all(
        np.array_equal(np.asarray(found[name]).view("u2"), x.view("u2"))
        for name, x in expected.items()
    )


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
        call, is_right = _prepare(case, checkpoint, Path(folder, "out.safetensors"))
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
        if not is_right(result):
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
    # Memory does not depend on what else runs, so a large machine takes several at once.
    workers = max(1, min(len(os.sched_getaffinity(0)) // 2, 6))

    def run(form, format, dtype):
        with tempfile.TemporaryDirectory() as folder:
            if checkpoint := form and Path(folder, "weights.safetensors").with_suffix(
                ".safetensors" if format == "safetensors" else ""
            ):
                FORMATS[format].write(checkpoint, _arrays(form, dtype))
            own = by_checkpoint[form, format, dtype]
            print(f"memory: {len(own)} cases, {format} {form} {dtype}", file=sys.stderr, flush=True)
            jobs = {case: processes.submit(_in_a_new_process, case, checkpoint) for case in own}
            return {case: job.result() for case, job in jobs.items()}

    with ThreadPoolExecutor(workers) as processes, ThreadPoolExecutor(workers) as files:
        groups = files.map(lambda key: run(*key), by_checkpoint)
        found = {case: peak for group in groups for case, peak in group.items()}
    return {
        model: {name: found[case] for name, case in own.items() if case in found}
        for model, own in MODELS.items()
    }
