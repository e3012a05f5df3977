"""Set up a virtual environment in this folder and run the tests, an example or the benchmarks.

    python run.py test [pytest's arguments]
    python run.py demo
    python run.py pretrained
    python run.py llm
    python run.py benchmark
    python run.py setup

It needs nothing but Python 3.11 or later.
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv-{}.{}".format(*sys.version_info)
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
COMMANDS = {
    "test": ["-m", "pytest", "-n", "auto", "--dist", "worksteal"],
    "demo": ["examples/quickstart.py"],
    "pretrained": ["examples/pretrained.py"],
    "llm": ["examples/llm.py"],
    "benchmark": ["benchmarks/run.py"],
    "setup": ["-m", "pip", "check"],
}


def set_up():
    installed, wanted = ENVIRONMENT / "installed.toml", (ROOT / "pyproject.toml").read_bytes()
    if installed.exists() and installed.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT.name}; this takes a minute or two, once.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True)
    install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-e", ".[test]"]
    if subprocess.call([PYTHON, *install], cwd=ROOT):
        sys.exit("The installation failed; pip's reason is above.")
    installed.write_bytes(wanted)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS or sys.version_info[:2] < (3, 11):
        sys.exit(__doc__)
    set_up()
    sys.exit(subprocess.call([PYTHON, *COMMANDS[sys.argv[1]], *sys.argv[2:]], cwd=ROOT))
