"""Measures the time and memory of loading and saving weights, and prints each target's result.

It runs on JAX's default device, and needs Linux and safetensors. A full run also rewrites its
tables in docs/measurements.md.
"""

import argparse
import json
import os
from pathlib import Path

import jax
import page
import weights_memory
import weights_time
from weights_formats import FORMATS
from weights_time import COUNTS, OURS, REALISTIC, SWEPT, TINY

PARTS = ("formats", "llama", "memory")
MOST_TIME, MOST_GROWTH, MOST_LAYERS = 2, 1.5, 2


def _verdict(value, most):
    return f"{value:.2f}, met" if value <= most else f"**{value:.2f}, missed**"


def _best_other(seconds):
    return min((name for name in seconds if name != OURS), key=seconds.get)


def _ratio(seconds):
    return seconds[OURS] / seconds[_best_other(seconds)]


def _race_cells(seconds):
    other = _best_other(seconds)
    times = (page.number(seconds[name] * 1e3) for name in (OURS, other))
    return [*times, other, _verdict(_ratio(seconds), MOST_TIME)]


_RACE = ["unifreeze, ms", "by hand, ms", "best by hand", f"ratio, at most {MOST_TIME}"]


def _formats_tables(runs):
    found = {(x["format"], x["kib"], x["count"]): x["seconds"] for x in runs}
    races, growths, sweeps, sizes = [], [], [], sorted(COUNTS)
    for name in dict.fromkeys(x["format"] for x in runs):
        for size in (REALISTIC, TINY):
            each = []
            for count in COUNTS[size]:
                seconds = found[name, size, count]
                races.append([name, f"{count:,} of {size:,} KiB", *_race_cells(seconds)])
                each.append(seconds[OURS] / count * 1e6)
            growth = _verdict(each[-1] / min(each[:-1]), MOST_GROWTH)
            growths.append([name, f"{size:,} KiB", " / ".join(map(page.number, each)), growth])
        ratios = [_ratio(found[name, size, SWEPT]) for size in sizes]
        met = (f"{x:,} KiB" for i, x in enumerate(sizes) if max(ratios[i:]) <= MOST_TIME)
        sweeps.append([name, *(f"{ratio:.2f}" for ratio in ratios), next(met, "**none**")])
    growth = f"at the most arrays / at the cheaper other count, at most {MOST_GROWTH}"
    return [
        page.table(["format", "arrays", *_RACE], races),
        page.table(["format", "size", "µs for each array, at the three counts", growth], growths),
        page.table(
            [f"ratio for {SWEPT} arrays", *(f"{x:,} KiB" for x in sizes), "met from"], sweeps
        ),
    ]


def _llama_table(models):
    rows = [
        ["" if i else model, job, *_race_cells(seconds)]
        for model, jobs in models.items()
        for i, (job, seconds) in enumerate(jobs.items())
    ]
    return page.table(["scanned model", "job", *_RACE], rows)


def _memory_table(models):
    rows, peaks = [], {}
    for model, cases in models.items():
        for i, (name, peaks) in enumerate(cases.items()):
            verdicts = (_verdict(max(x, 0), MOST_LAYERS) for x in peaks.values())
            rows.append(["" if i else model, name, *verdicts])
    return page.table(
        ["model", "job", *(f"{x}, layers, at most {MOST_LAYERS}" for x in peaks)], rows
    )


def markdown(results):
    notes = ["{device}, jax {jax}. Times are wall time.".format(**results)]
    notes += [f"{name} was skipped, for want of {x}." for name, x in results["skipped"].items()]
    if results["polled"]:
        notes.append("This system keeps no peak of resident memory, so that was polled.")
    blocks = [" ".join(notes)]
    if "formats" in results:
        blocks += _formats_tables(results["formats"])
    if "llama" in results:
        blocks.append(_llama_table(results["llama"]))
    if "memory" in results:
        blocks.append(_memory_table(results["memory"]))
    return "\n\n".join(blocks)


def describe_machine():
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "device": page.CPU if device.platform == "cpu" else device.device_kind,
        "jax": jax.__version__,
        "skipped": {name: " and ".join(x.missing) for name, x in FORMATS.items() if x.missing},
        "polled": not weights_memory.has_high_water_mark(),
    }


def publish(results):
    page.publish(f"weights-{results['platform']}", results, markdown(results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, help="only these; the docs are left alone")
    add("--rounds", type=int, default=3, help="how often to time each contender (default 3)")
    add("--out", type=Path, help="write the JSON into this folder, and leave the docs alone")
    add("--publish", nargs="+", type=Path, metavar="JSON", help="put earlier parts in the docs")
    args = parser.parse_args()
    if args.publish:
        runs = [json.loads(file.read_text("utf-8")) for file in args.publish]
        if len({run["device"] for run in runs}) > 1:
            raise SystemExit("These ran on different devices. Publish each device's by themselves.")
        return publish({key: value for run in runs for key, value in run.items()})
    if FORMATS["safetensors"].missing:
        raise SystemExit("This needs safetensors, which writes the checkpoints and checks ours.")

    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.1")  # Seven processes share a GPU.
    results = describe_machine()
    formats = [name for name in FORMATS if name not in results["skipped"]]
    parts = {
        "formats": lambda: weights_time.one_to_one(formats, args.rounds),
        "llama": lambda: {x: weights_time.llama(x, args.rounds) for x in weights_time.LLAMAS},
        "memory": lambda: weights_memory.peaks(formats),
    }
    for part in args.parts or PARTS:
        results[part] = parts[part]()
        if args.out:
            page.save(f"weights-{results['platform']}", results, args.out)
    print(markdown(results))
    if not (args.parts or args.out):
        publish(results)


if __name__ == "__main__":
    main()
