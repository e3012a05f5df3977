"""Measures unifreeze beside hand-written recipes, and prints each target with its result.

A full run also rewrites its tables in docs/measurements.md and the chart in docs/img/.
"""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path

import jax
import measure
import model
import optax
import page
import report
from cases import BUILDING, CASES, HOST
from targets import TARGETS

# These optimize something else on purpose, so only their first loss has to agree.
UNLIKE = {("listed", "nothing frozen"), ("clipped", "multi_transform")}


def check_losses(case, found):
    first, *_ = found
    tolerance = 2e-3 if case == "bfloat16" else 1e-4
    for name, figures in found.items():
        losses = zip(figures["first_losses"], found[first]["first_losses"], strict=True)
        for theirs, ours in list(losses)[: 1 if (case, name) in UNLIKE else None]:
            if not math.isclose(theirs, ours, rel_tol=tolerance):
                raise SystemExit(f"{case}: {name} has loss {theirs} where {first} has {ours}")


def run_case(case, size, seconds):
    section, _, contenders, _ = CASES[case]
    if section == BUILDING:
        return measure.building()
    if section == HOST:
        # The least of these rounds is a lucky one, and leaves out garbage collection.
        found = measure.times(contenders(), 2 * seconds, statistics.median)
    else:
        recipes = contenders(model.SIZES[size])
        timed = [t for t in TARGETS if t.case == case and t.figure == "compile_s"]
        found = measure.steps(
            recipes, [name for t in timed for name in t.recipes(recipes)], seconds
        )
    check_losses(case, found)
    return found


def describe_machine():
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    return {
        "platform": device.platform,
        "device": page.CPU if on_cpu else device.device_kind,
        "clock": "process CPU time" if on_cpu else "wall time",
        "jax": jax.__version__,
        "optax": optax.__version__,
    }


def publish(results):
    page.publish(results["platform"], results, report.markdown(results))
    report.chart(page.ROOT / f"docs/img/benchmark-{results['platform']}.png", results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, help="only these; the docs are left alone")
    add("--sizes", nargs="+", choices=model.SIZES, help="only these; the docs are left alone")
    add("--seconds", type=float, default=2, help="how long to time each recipe (default 2)")
    add("--out", type=Path, help="write the JSON into this folder, and leave the docs alone")
    add("--publish", type=Path, metavar="JSON", help="put an earlier run in the docs, and stop")
    args = parser.parse_args()
    if args.publish:
        return publish(json.loads(args.publish.read_text("utf-8")))

    results = describe_machine() | {"sizes": {}}
    for size in args.sizes or model.SIZES:
        for case in args.cases or CASES:
            if size not in CASES[case].sizes:
                continue
            print(f"{case}, {size}", file=sys.stderr, flush=True)
            results["sizes"].setdefault(size, {})[case] = run_case(case, size, args.seconds)
            if args.out:
                page.save(results["platform"], results, args.out)
    print(report.markdown(results))
    if not (args.cases or args.sizes or args.out):
        publish(results)


if __name__ == "__main__":
    main()
