"""Turns the results of lora.py into Markdown tables, each figure beside its target."""

from lora_settings import EIGHT_BITS, OURS
from page import number, table

STEP_COLUMNS = {
    "peak_mb": "peak MB",
    "temp_mb": "temporary MB",
    "weights_mb": "weights MB",
    "step_ms": "step, ms",
    "compile_s": "compile, s",
}
PROCESS_COLUMNS = {
    "step_ms": "step, ms",
    "peak_mb": "peak MB",
    "idle_mb": "before the steps, MB",
    "imports_mb": "after imports, MB",
    "start_mb": "peak while starting, MB",
}


def _ratio(found, key, over, under, at_most=None):
    """`over` divided by the best of `under`."""
    ratio = found[over][key] / min(found[name][key] for name in under)
    return f"**{ratio:.3f}, missed**" if at_most and ratio > at_most else f"{ratio:.3f}"


def _by_hand(cases):
    rows = [
        [title, name, *(_ratio(found, key, OURS, [name], 1.05) for key in ("step_ms", "peak_mb"))]
        for title, found in cases.items()
        for name in found
        if name.startswith("by hand")
    ]
    return ["unifreeze / by hand, at most 1.05", "against", "step time", "peak memory"], rows


def _qwix(cases):
    rows = [
        [
            title,
            _ratio(found, "step_ms", OURS, ["qwix"], 1),
            _ratio(found, "peak_mb", OURS, ["qwix"]),
        ]
        for title, found in cases.items()
        if "qwix" in found
    ]
    return ["unifreeze / qwix", "step time, at most 1", "peak memory"], rows


def _eight_bits(cases):
    bounds = {"matrices_mb": 0.27, "temp_mb": 1.2, "peak_mb": None, "step_ms": None}
    rows = [
        [title, *(_ratio(found, key, EIGHT_BITS, [OURS], most) for key, most in bounds.items())]
        for title, found in cases.items()
        if EIGHT_BITS in found
    ]
    header = ["frozen matrices, at most 0.27", "temporary memory, at most 1.2"]
    return ["8 bits / float32", *header, "peak memory", "step time"], rows


def _steps(cases):
    rows = [
        ["" if i else title, name, *(number(figures[key]) for key in STEP_COLUMNS)]
        for title, found in cases.items()
        for i, (name, figures) in enumerate(found.items())
    ]
    return ["case", "recipe", *STEP_COLUMNS.values()], rows


def _peft(found):
    rows = [
        [
            name,
            *(_ratio(found, key, name, ["PEFT"]) for key in ("step_ms", "peak_mb")),
            *(number(figures[key]) for key in PROCESS_COLUMNS),
            ", ".join(f"{loss:.4f}" for loss in figures["first_losses"]),
        ]
        for name, figures in found.items()
    ]
    header = ["SmolLM2-135M", "time / PEFT's", "peak / PEFT's"]
    return [*header, *PROCESS_COLUMNS.values(), "first losses"], rows


def _text(found):
    row = [f"{found['tokens']:,} tokens", f"{found['float32']:.4f}", f"{found['8 bits']:.4f}"]
    header = ["SmolLM2-135M on a text", "loss in float32", "in 8 bits", "same likeliest token"]
    return header, [[*row, f"{found['same_choice']:.1%}"]]


def markdown(results):
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    cases = results.get("steps", {})
    tables = [_by_hand(cases), _qwix(cases), _eight_bits(cases)]
    tables += [
        make(results[part]) for part, make in [("peft", _peft), ("text", _text)] if part in results
    ]
    tables += [_steps(cases)]
    first = f"{results['device']}, {versions}. Times are process CPU time."
    return "\n\n".join([first, *(table(header, rows) for header, rows in tables if rows)])
