"""Turns results into Markdown tables and a chart."""

import re

from cases import TARGETS, TITLES

FIGURES = {
    "step_ms": "step, ms",
    "compile_s": "compile, s",
    "temp_mb": "temporary MB",
    "state_mb": "state MB",
}
NOUNS = {
    "step_ms": "step time",
    "compile_s": "compile time",
    "temp_mb": "temporary memory",
    "state_mb": "state",
    "build_s": "time",
}


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _verdict(target, cases):
    if target.case not in cases:
        return ""
    over, under = (cases[target.case][name][target.figure] for name in (target.over, target.under))
    ratio = over / under
    met = ratio >= target.at_least if target.at_least else ratio <= target.at_most
    return _number(ratio) if met else f"**{_number(ratio)}, missed**"


def targets(results):
    sizes = results["sizes"]
    rows = [
        [
            TITLES[target.case],
            f"{NOUNS[target.figure]}: {target.over} / {target.under}",
            f"at least {target.at_least}" if target.at_least else f"at most {target.at_most}",
            *(_verdict(target, cases) for cases in sizes.values()),
        ]
        for target in TARGETS
        if any(target.case in cases for cases in sizes.values())
    ]
    return _table(["case", "ratio", "target", *(f"{size} model" for size in sizes)], rows)


def figures(cases):
    rows = [
        ["" if i else TITLES[case], name, *(_number(found[figure]) for figure in FIGURES)]
        for case, recipes in cases.items()
        if case != "building"
        for i, (name, found) in enumerate(recipes.items())
    ]
    parts = [_table(["case", "recipe", *FIGURES.values()], rows)] if rows else []
    if "building" in cases:
        rows = [[name, _number(found["build_s"])] for name, found in cases["building"].items()]
        parts.append(_table([TITLES["building"], "seconds"], rows))
    return "\n\n".join(parts)


def markdown(results):
    parts = ["{device}, jax {jax}, optax {optax}. Times are {clock}.".format(**results)]
    for size, cases in results["sizes"].items():
        parts += [f"#### The {size} model", figures(cases)]
    return "\n\n".join([*parts, "#### Targets", targets(results)])


def update_page(page, results):
    """Replaces what the page has between `<!-- cpu -->` and `<!-- /cpu -->`, or `gpu`."""
    start, end = f"<!-- {results['platform']} -->", f"<!-- /{results['platform']} -->"
    text, count = re.subn(
        f"{start}.*{end}",
        lambda _: f"{start}\n\n{markdown(results)}\n\n{end}",
        page.read_text("utf-8"),
        flags=re.DOTALL,
    )
    if not count:
        raise SystemExit(f"{page} has no {start} ... {end} to put the tables in")
    page.write_text(text, "utf-8")


def chart(path, results):
    from matplotlib.figure import Figure

    size, cases = next(iter(results["sizes"].items()))
    shown = [
        c for c in ("listed", "clipped", "stacked", "embedding", "precompute-head") if c in cases
    ]
    if not shown:
        return
    bars = [len(cases[case]) for case in shown]
    figure = Figure(figsize=(9, 0.9 + 0.26 * sum(bars) + 0.4 * len(bars)), layout="constrained")
    grid = figure.subplots(len(shown), 2, squeeze=False, height_ratios=bars)
    for case, row in zip(shown, grid, strict=True):
        names = list(cases[case])
        colours = ["#0b6bcb" if name.startswith("unifreeze") else "#a9b1ba" for name in names]
        for axes, key, unit in zip(row, ("step_ms", "temp_mb"), ("ms", "MB"), strict=True):
            values = [cases[case][name][key] for name in names]
            labels = [f"{_number(value)} {unit}" for value in values]
            axes.bar_label(axes.barh(names, values, color=colours), labels, padding=3, fontsize=9)
            axes.set(xticks=[], xlim=(0, 1.25 * max(values)))
            axes.invert_yaxis()
            axes.tick_params(length=0, labelleft=axes is row[0])
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].set_title(TITLES[case], loc="left", fontsize=10, fontweight="bold")
    figure.suptitle("Time (left) and temporary memory (right) of one AdamW step")
    note = f"{results['device']}, {size} model, {results['clock']}. Each panel has its own scale."
    figure.supxlabel(note, fontsize=8)
    figure.savefig(path, dpi=130)
