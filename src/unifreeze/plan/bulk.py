"""Making many small objects that all stay alive."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def in_bulk() -> Iterator[None]:
    """Put off garbage collection, which would scan them over and over and find nothing to free.

    At 100,000 leaves that is a third of the time of building an optimizer.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
