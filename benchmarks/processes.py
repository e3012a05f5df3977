"""Times each contender in a process of its own, and reads that process's memory from Linux."""

import ctypes
import gc
import importlib
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def _resident_mb(field):
    status = Path("/proc/self/status").read_text("utf-8")
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024 / 1e6


def _measure(module, name, args, steps):
    # Waiting threads spin, so CPU time is fair only on one core. There it ignores other programs.
    clock = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter
    make = getattr(importlib.import_module(module), name)
    imports = _resident_mb("VmRSS")
    step = make(*args)
    losses = [step()]
    at_start = _resident_mb("VmHWM")

    # Give back what loading and compiling have freed, and start the high-water mark again.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5", "utf-8")
    idle, seconds = _resident_mb("VmRSS"), []
    for _ in range(steps):
        start = clock()
        losses.append(step())
        seconds.append(clock() - start)
    memory = {"peak_mb": _resident_mb("VmHWM"), "idle_mb": idle, "imports_mb": imports}
    return {
        "step_ms": min(seconds) * 1e3,
        **memory,
        "start_mb": at_start,
        "first_losses": losses[:3],
    }


def in_turn(contenders, args, rounds, steps, cores):
    """Each contender's least figures. It is `(module, function)`, which makes a step of `args`."""
    runs, allowed = {name: [] for name in contenders}, os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[-cores:])
    for name in [*contenders] * rounds:
        print(name, file=sys.stderr, flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name].append(process.submit(_measure, *contenders[name], args, steps).result())
    os.sched_setaffinity(0, allowed)
    return {name: {key: min(r[key] for r in own) for key in own[0]} for name, own in runs.items()}
