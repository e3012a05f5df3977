"""Ctrl-C ends the command with code 130 and in silence, whenever it comes."""

import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs signals")

ROOT = Path(__file__).parents[2]
ENTRY = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["unifreeze"]
SCRIPT = "import sys; from {} import {} as entry; sys.exit(entry())".format(*ENTRY.split(":"))
START = """
import atexit, signal, sys, traceback, types
signal.signal(signal.SIGINT, signal.default_int_handler)
def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)
"""
# A stand-in for the command spares most cases the second that JAX takes to load.
STAND_IN = "\nsys.modules['unifreeze.cli.main'] = types.SimpleNamespace(main=command)\n"
MOMENTS = {
    "turned into another error": """
def command():
    try:
        ctrl_c()
    except KeyboardInterrupt:
        traceback.print_exc()
        return 70
""",
    "in a finaliser": """
def command():
    type("Garbage", (), {"__del__": ctrl_c})()
    print("went on", flush=True)
""",
    "twice": """
def command():
    try:
        ctrl_c()
    finally:
        ctrl_c()
""",
    "as Python exits": """
def command():
    atexit.register(ctrl_c)
""",
}


def python(code, *argv):
    ran = subprocess.run([sys.executable, "-c", START + code, *argv], capture_output=True)
    return ran.returncode, ran.stdout, ran.stderr


def test_while_jax_loads():
    hook = "sys.addaudithook(lambda event, x: event == 'import' and x[0] == 'jax' and ctrl_c())\n"
    assert python(hook + SCRIPT, "show", "a.safetensors") == (130, b"", b"")


@pytest.mark.parametrize("moment", MOMENTS)
def test_at_an_awkward_moment(moment):
    assert python(MOMENTS[moment] + STAND_IN + SCRIPT) == (130, b"", b"")


def test_an_ignored_signal_stays_ignored():
    code = "signal.signal(signal.SIGINT, signal.SIG_IGN)\ncommand = lambda: ctrl_c() or 5"
    assert python(code + STAND_IN + SCRIPT) == (5, b"", b"")


def test_a_running_command_removes_its_drafts_and_importing_changes_nothing():
    code = """
import os, runpy, numpy, unifreeze.cli.main
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
os.fsync = ctrl_c
unifreeze.cli.main._run = lambda _: unifreeze.save("new", {"w": numpy.ones(2, "f")}, "train w")
runpy.run_module("unifreeze", run_name="__main__")
"""
    assert python(code) == (130, b"", b"")
    assert os.listdir() == ["a.safetensors"]


def test_a_program_that_calls_main_keeps_its_handler(run):
    before = signal.getsignal(signal.SIGINT)
    assert run("show", "a.safetensors").code == 0
    assert signal.getsignal(signal.SIGINT) is before
