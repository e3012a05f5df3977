import gc
from collections import Counter

import jax
import pytest

from unifreeze.backends import registry

jax.config.update("jax_num_cpu_devices", 8)
# A GPU multiplies float32 in fewer bits by default, which would hide real disagreements.
jax.config.update("jax_default_matmul_precision", "highest")
# These three save a fifth of the suite's time, and change no result. Source lines in compiled
# programs are only for profilers, and full collections would go over all the imported libraries.
jax.config.update("jax_include_full_tracebacks_in_locations", False)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 50, 100)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail what would be skipped")
    parser.addoption(
        "--half",
        choices=["first", "second", "both"],
        default="first",
        help="which cases of `halved` tests to run",
    )


def pytest_collection_modifyitems(config, items):
    """Leave out half the cases of each `halved` test, unless tests were chosen by name.

    The parity of a case's bits gives a chequerboard. Taking every other case would drop all the
    stacked models, say.
    """
    wanted = config.getoption("--half")
    if wanted == "both" or config.option.keyword or "::" in "".join(config.args):
        return
    seen, kept, left_out = Counter(), [], []
    for item in items:
        half = wanted
        if item.get_closest_marker("halved"):
            half = ("first", "second")[seen[item.function].bit_count() % 2]
            seen[item.function] += 1
        (kept if half == wanted else left_out).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def without_skips(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return without_skips((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return without_skips((yield), collector.config)


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Most tests run a tiny program once, so its machine code is not worth optimising.

    XLA still fuses the program and lays out its memory as it does for a user.
    """
    marks = {mark.name for mark in request.node.iter_markers()}
    jax.config.update("jax_disable_most_optimizations", not marks & {"optimised", "pretrained"})


@pytest.fixture
def own_registry(monkeypatch):
    """Backends that a test registers are gone after it."""
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
