import gc
import os
import tempfile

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


def pytest_configure(config):
    """Many tests compile the same small programs, so the workers of one run share them."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="compiled-")
        config.add_cleanup(folder.cleanup)
        os.environ["UNIFREEZE_TESTS_COMPILED"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["UNIFREEZE_TESTS_COMPILED"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail what would be skipped")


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


@pytest.fixture
def own_registry(monkeypatch):
    """Backends that a test registers are gone after it."""
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
