"""Measures LoRA and 8-bit weights on the CPU, beside code by hand, qwix and PEFT.

It needs Linux, qwix, torch, transformers and peft. A full run rewrites its tables in
docs/measurements.md.
"""

import argparse
import math
import os
import sys
from importlib.metadata import distributions
from pathlib import Path

import lora_report
import numpy as np
import page
import processes
from huggingface_hub import snapshot_download
from lora_settings import EIGHT_BITS, OURS

PARTS = ("steps", "peft", "text")
LIBRARIES = ("jax", "qwix", "torch", "transformers", "peft")
MODEL, VOCABULARY, BATCH = "HuggingFaceTB/SmolLM2-135M", 49_152, (2, 128)
CONTENDERS = {
    OURS: ("lora_smollm", "step"),
    EIGHT_BITS: ("lora_smollm", "step_in_8_bits"),
    "JAX by hand": ("lora_smollm", "step_by_hand"),
    "PEFT": ("lora_peft", "step"),
}


def check_losses(title, found):
    for name, figures in found.items():
        theirs, ours = figures["first_losses"], found[OURS]["first_losses"]
        tolerance = 1e-2 if name == EIGHT_BITS else 1e-5
        if not all(math.isclose(*x, rel_tol=tolerance) for x in zip(theirs, ours, strict=True)):
            raise SystemExit(f"{title}: {name} has losses {theirs} where unifreeze has {ours}")


def download():
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(MODEL, allow_patterns=files))


# JAX is imported inside these functions, since PEFT's process imports this file too.
def steps(words, seconds):
    import lora_cases
    import measure

    cases = {}
    for title, make in lora_cases.CASES.items():
        if all(word.lower() in title.lower() for word in words):
            print(title, file=sys.stderr, flush=True)
            recipes = make()
            cases[title] = measure.steps(recipes, [], seconds)
            check_losses(title, cases[title])
            for name, recipe in recipes.items():
                cases[title][name]["matrices_mb"] = lora_cases.matrices_mb(recipe.held)
    return cases


def on_text():
    import lora_smollm

    return lora_smollm.on_text(download())


def beside_peft(rounds):
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=(BATCH[0], BATCH[1] + 1))
    batch = tokens[:, :-1].copy(), tokens[:, 1:].copy()
    found = processes.in_turn(CONTENDERS, (download(), batch), rounds, steps=4, cores=1)
    check_losses("SmolLM2", found)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, help="only these; the docs are left alone")
    add("--cases", nargs="+", default=[], metavar="WORD", help="only steps with all these words")
    add("--seconds", type=float, default=2, help="how long to time each recipe (default 2)")
    add("--rounds", type=int, default=1, help="processes for each on SmolLM2 (default 1)")
    add("--out", type=Path, help="write the JSON into this folder, and leave the docs alone")
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"

    installed = {x.name: x.version for x in distributions()}
    versions = {name: installed[name] for name in LIBRARIES if name in installed}
    results = {"device": page.CPU, "versions": versions}
    run = {
        "steps": lambda: steps(args.cases, args.seconds),
        "peft": lambda: beside_peft(args.rounds),
        "text": on_text,
    }
    for part in args.parts or (["steps"] if args.cases else PARTS):
        results[part] = run[part]()
        if args.out:
            page.save("lora", results, args.out)
    print(markdown := lora_report.markdown(results))
    if not (args.parts or args.cases or args.out):
        page.publish("lora", results, markdown)


if __name__ == "__main__":
    main()
