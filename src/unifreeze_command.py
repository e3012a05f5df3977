"""The `unifreeze` command as a process, which Ctrl-C ends quietly at any moment.

It lies outside the package so that it runs before `import unifreeze`, which takes a second.
"""

import os
import signal
import sys
from typing import NoReturn

_INTERRUPTED = 130


def main() -> int:
    """Run the command line. This takes over SIGINT, so programs call `unifreeze.cli.main.main`."""
    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_ours:
        signal.signal(signal.SIGINT, _exit)
    from unifreeze.cli.main import main as run

    if not is_ours:  # A job in the background ignores Ctrl-C.
        return run()
    try:
        signal.signal(signal.SIGINT, _unwind)
        return run()
    finally:
        if signal.signal(signal.SIGINT, _exit) is not _unwind:
            _exit()


def _exit(*_: object) -> NoReturn:
    """End at once. Before and after the command there is nothing to clean up."""
    os._exit(_INTERRUPTED)


def _unwind(*_: object) -> NoReturn:
    """Interrupt the command, so that it removes its drafts, and let nothing more be printed.

    A library may log the interrupt, or turn it into another error. Python itself reports and drops
    one that lands in a finaliser or in JAX's callback for the garbage collector.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.unraisablehook = _exit
    raise KeyboardInterrupt
