"""A progress bar for long loads and writes."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator

from unifreeze.errors import import_extra

Advance = Callable[[int], object]
"""It is told how many more bytes are done."""

DELAY_SECONDS = 1.0


@contextlib.contextmanager
def progress(verb: str, total_bytes: int) -> Iterator[Advance]:
    """The bar shows only on a terminal, once the work has taken a while, and only with tqdm."""
    if not (sys.stderr and sys.stderr.isatty() and importlib.util.find_spec("tqdm")):
        yield lambda count: None
        return
    tqdm = import_extra("tqdm", "files").tqdm
    units = {"unit": "B", "unit_scale": True}
    with tqdm(desc=verb, total=total_bytes, delay=DELAY_SECONDS, leave=False, **units) as bar:
        yield bar.update
