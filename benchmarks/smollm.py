"""Fine-tunes SmolLM2-135M with unifreeze, with JAX by hand and with PyTorch, on the CPU.

Each runs in a process of its own, which imports only its own framework. This needs Linux, torch
and transformers, and rewrites its table in docs/measurements.md.
"""

import argparse
import math
import os
from importlib.metadata import version
from pathlib import Path

import numpy as np
import page
import processes
from huggingface_hub import snapshot_download

MODEL, VOCABULARY, NEW_ROWS, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152, 16, (2, 128)
CASES = {"Last 2 blocks": 0, "Last 2 blocks and 16 new tokens": NEW_ROWS}
CONTENDERS = {
    "unifreeze": ("smollm_jax", "ours"),
    "JAX by hand": ("smollm_jax", "by_hand"),
    "PyTorch": ("smollm_torch", "frozen"),
}


def _batch(new_rows):
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=(BATCH[0], BATCH[1] + 1))
    tokens[0, 1 : 1 + new_rows] = VOCABULARY + np.arange(new_rows)
    return tokens[:, :-1].copy(), tokens[:, 1:].copy()


def run_case(folder, new_rows, rounds, steps, cores):
    found = processes.in_turn(
        CONTENDERS, (Path(folder), new_rows, _batch(new_rows)), rounds, steps, cores
    )
    for name, figures in found.items():
        theirs, ours = figures["first_losses"], found["unifreeze"]["first_losses"]
        if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(theirs, ours, strict=True)):
            raise SystemExit(f"{name} has losses {theirs} where unifreeze has {ours}")
    return found


def markdown(results):
    columns = {"step_ms": "step, ms", "peak_mb": "peak MB"}
    columns |= {"idle_mb": "before the steps, MB", "imports_mb": "after imports, MB"}
    cores, rows, ratios = results["cores"], [], []
    clock = "process CPU time on one core" if cores == 1 else f"wall time on {cores} cores"
    for case, found in results["cases"].items():
        for i, (name, figures) in enumerate(found.items()):
            losses = ", ".join(f"{loss:.4f}" for loss in figures["first_losses"])
            rows.append(
                ["" if i else case, name, *(page.number(figures[c]) for c in columns), losses]
            )
        both = (found["unifreeze"][key] / found["PyTorch"][key] for key in ("step_ms", "peak_mb"))
        ratios.append([case, *(f"{r:.2f}" if r < 1 else f"**{r:.2f}, missed**" for r in both)])
    return "\n\n".join(
        [
            "{device}, jax {jax}, torch {torch}, transformers {transformers}. ".format(**results)
            + f"Times are {clock}.",
            page.table(["unifreeze / PyTorch, target below 1", "step time", "peak memory"], ratios),
            page.table(["case", "recipe", *columns.values(), "first losses"], rows),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="processes for each (default 2)")
    parser.add_argument("--steps", type=int, default=4, help="timed in each process (default 4)")
    parser.add_argument("--cores", type=int, default=1, help="more than 1 needs an idle machine")
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    folder = snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    results = {"device": page.CPU, "cores": args.cores} | {
        name: version(name) for name in ("jax", "torch", "transformers")
    }
    results["cases"] = {
        case: run_case(folder, rows, args.rounds, args.steps, args.cores)
        for case, rows in CASES.items()
    }
    print(markdown(results))
    page.publish("smollm", results, markdown(results))


if __name__ == "__main__":
    main()
