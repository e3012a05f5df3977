"""Writes results into benchmarks/results/, and their tables into docs/measurements.md."""

import json
import os
import platform
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE, RESULTS = ROOT / "docs/measurements.md", ROOT / "benchmarks/results"
CPU = f"CPU ({os.cpu_count()} cores, {platform.machine()})"


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def save(name, results, folder=RESULTS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n", "utf-8")


def publish(name, results, markdown):
    """Saves `results`, and replaces what the page has between `<!-- name -->` and its end."""
    save(name, results)
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    text, count = re.subn(
        f"{start}.*{end}",
        lambda _: f"{start}\n\n{markdown}\n\n{end}",
        PAGE.read_text("utf-8"),
        flags=re.DOTALL,
    )
    if not count:
        raise SystemExit(f"{PAGE} has no {start} ... {end} to put the tables in")
    PAGE.write_text(text, "utf-8")
