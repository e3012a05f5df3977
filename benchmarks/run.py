"""Measures unifreeze beside hand-written recipes, and prints each target with its result.

A full run also rewrites the tables in docs/performance.md and the chart in docs/img/.
"""

import argparse
import json
import math
import os
import platform
import sys
from pathlib import Path

import cases
import jax
import measure
import model
import optax
import report

ROOT = Path(__file__).resolve().parents[1]

# These optimize something else on purpose, so only their first loss has to agree.
UNLIKE = {("listed", "nothing frozen"), ("clipped", "multi_transform")}


def run_case(case, size, seconds):
    if case == "building":
        return measure.building()
    targets = [t for t in cases.TARGETS if t.case == case and t.figure == "compile_s"]
    compared = [name for target in targets for name in (target.over, target.under)]
    found = measure.steps(cases.STEP_CASES[case](model.SIZES[size]), compared, seconds)
    for name, figures in found.items():
        losses = zip(figures["first_losses"], found["unifreeze"]["first_losses"], strict=True)
        for theirs, ours in list(losses)[: 1 if (case, name) in UNLIKE else None]:
            if not math.isclose(theirs, ours, rel_tol=1e-2):
                raise SystemExit(f"{case}: {name} has loss {theirs} where unifreeze has {ours}")
    return found


def describe_machine():
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    cpu = f"CPU ({os.cpu_count()} cores, {platform.machine()})"
    return {
        "platform": device.platform,
        "device": cpu if on_cpu else device.device_kind,
        "clock": "process CPU time" if on_cpu else "wall time",
        "jax": jax.__version__,
        "optax": optax.__version__,
    }


def save(folder, results):
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(results, indent=1)
    (folder / f"{results['platform']}.json").write_text(text + "\n", "utf-8")


def publish(results):
    save(ROOT / "benchmarks/results", results)
    report.update_page(ROOT / "docs/performance.md", results)
    (ROOT / "docs/img").mkdir(exist_ok=True)
    report.chart(ROOT / f"docs/img/benchmark-{results['platform']}.png", results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=cases.TITLES, help="only these; the docs are left alone")
    add("--sizes", nargs="+", choices=model.SIZES, help="only these; the docs are left alone")
    add("--seconds", type=float, default=8, help="how long to time each recipe (default 8)")
    add("--out", type=Path, help="write the JSON into this folder, and leave the docs alone")
    add("--publish", type=Path, metavar="JSON", help="put an earlier run in the docs, and stop")
    args = parser.parse_args()
    if args.publish:
        return publish(json.loads(args.publish.read_text("utf-8")))

    results = describe_machine() | {"sizes": {}}
    for i, size in enumerate(args.sizes or model.SIZES):
        for case in args.cases or cases.TITLES:
            if case == "building" and i:
                continue
            print(f"{size} model: {cases.TITLES[case]}", file=sys.stderr, flush=True)
            results["sizes"].setdefault(size, {})[case] = run_case(case, size, args.seconds)
            if args.out:
                save(args.out, results)
    print(report.markdown(results))
    if not (args.cases or args.sizes or args.out):
        publish(results)


if __name__ == "__main__":
    main()
