"""Turns the results of run.py into Markdown tables and a chart."""

from cases import CASES
from page import number, table
from targets import TARGETS

COLUMNS = {
    "peak_mb": "peak MB",
    "temp_mb": "temporary MB",
    "weights_mb": "weights MB",
    "state_mb": "state MB",
    "step_ms": "step, ms",
    "compile_s": "compile, s",
    "build_s": "seconds",
}
NOUNS = {
    "peak_mb": "peak memory",
    "temp_mb": "temporary memory",
    "weights_mb": "stored weights",
    "state_mb": "state",
    "step_ms": "step time",
    "compile_s": "compile time",
    "build_s": "time",
}
CHARTED = ("listed", "clipped", "stacked", "embedding", "stacked-microbatches", "tied", "experts")


def _title(case, size):
    return CASES[case].title + ("" if size == "1x" else f", {size}")


def _verdict(target, found):
    ratio, (over, *under) = target.ratio(found), target.recipes(found)
    best = min(under, key=lambda name: found[name][target.figure], default=None)
    met = ratio >= target.at_least if target.at_least else ratio <= target.at_most
    shown = f"{ratio:.3f}" if ratio < 10 else number(ratio)
    return [
        f"{NOUNS[target.figure]}: {over} / {best or f'{number(target.under)} MB'}",
        f"at least {target.at_least}" if target.at_least else f"at most {target.at_most}",
        shown if met else f"**{shown}, missed**",
    ]


def _targets(runs):
    rows = [
        [_title(case, size), *_verdict(target, found)]
        for case, size, found in runs
        for target in TARGETS
        if target.case == case and target.over in found
    ]
    return table(["case", "ratio", "target", "result"], rows)


def _figures(runs):
    columns = [key for key in COLUMNS if key in next(iter(runs[0][2].values()))]
    rows = [
        ["" if i else _title(case, size), name, *(number(figures[key]) for key in columns)]
        for case, size, found in runs
        for i, (name, figures) in enumerate(found.items())
    ]
    return table(["case", "recipe", *(COLUMNS[key] for key in columns)], rows)


def markdown(results):
    sections = {}
    for case in CASES:
        for size, cases in results["sizes"].items():
            if case in cases:
                sections.setdefault(CASES[case].section, []).append((case, size, cases[case]))
    parts = ["{device}, jax {jax}, optax {optax}. Times are {clock}.".format(**results)]
    for section, runs in sections.items():
        parts += [f"### {section}", _targets(runs), _figures(runs)]
    return "\n\n".join(parts)


def chart(path, results):
    from matplotlib.figure import Figure

    cases = results["sizes"].get("1x", {})
    shown = [case for case in CHARTED if case in cases]
    if not shown:
        return
    memory = "peak_mb" if "peak_mb" in cases[shown[0]]["unifreeze"] else "temp_mb"
    bars = [len(cases[case]) for case in shown]
    figure = Figure(figsize=(9, 0.9 + 0.26 * sum(bars) + 0.4 * len(bars)), layout="constrained")
    grid = figure.subplots(len(shown), 2, squeeze=False, height_ratios=bars)
    for case, row in zip(shown, grid, strict=True):
        names = list(cases[case])
        colours = ["#0b6bcb" if name.startswith("unifreeze") else "#a9b1ba" for name in names]
        for axes, key, unit in zip(row, (memory, "step_ms"), ("MB", "ms"), strict=True):
            values = [cases[case][name][key] for name in names]
            labels = [f"{number(value)} {unit}" for value in values]
            axes.bar_label(axes.barh(names, values, color=colours), labels, padding=3, fontsize=9)
            axes.set(xticks=[], xlim=(0, 1.25 * max(values)))
            axes.invert_yaxis()
            axes.tick_params(length=0, labelleft=axes is row[0])
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        title = f"{CASES[case].section}: {CASES[case].title}"
        row[0].set_title(title, loc="left", fontsize=10, fontweight="bold")
    figure.suptitle(f"{NOUNS[memory].capitalize()} (left) and time (right) of one AdamW step")
    note = f"{results['device']}, {results['clock']}. Each panel has its own scale."
    figure.supxlabel(note, fontsize=8)
    figure.savefig(path, dpi=130)
